"""The driver's record of one actor: its node, its current call and its heartbeat."""

import time
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import ray
from ray.exceptions import RayError

# The fraction of the timeout after which a heartbeat is requested, and within which the actor must reply.
_HEARTBEAT_INTERVAL_FRACTION = 0.25


class _HeartbeatRequest(NamedTuple):
    """A pending call of `WorkerActor.get_idle_seconds`."""

    result_ref: Any
    send_time: float


@dataclass(eq=False)
class ActorState:
    """What the driver knows about one `WorkerActor`. Times are values of `time.monotonic`."""

    actor: Any
    """Ray's actor handle."""
    result_ref: Any
    """The ObjectRef of the current call, which at first is `get_node_info`. None while the actor is idle."""
    node_id: str | None = None
    """None until Ray has started the actor on a node."""
    node_name: str | None = None
    batch: Any = None
    """The pool's record of the jobs that were assigned last."""
    is_checked: bool = False
    """Whether the actor has been sent the pool's `check`."""
    oom_level: int | None = None
    """The argument of the `setup` call that created the actor's state, or None if it has no state."""
    last_heartbeat_time: float = field(default_factory=time.monotonic)
    heartbeat_request: _HeartbeatRequest | None = None
    backoff_until: float | None = None
    """The actor gets no job before this time. It stays set after that, until a job succeeds."""

    @property
    def is_started(self) -> bool:
        return self.node_id is not None

    @property
    def is_busy(self) -> bool:
        return self.result_ref is not None

    def is_backing_off(self, now: float) -> bool:
        return self.backoff_until is not None and now < self.backoff_until

    def assign_batch(self, batch: Any, result_ref: Any) -> None:
        """Record that the actor is running `batch` in the call `result_ref`."""
        self.batch = batch
        self.result_ref = result_ref
        self.last_heartbeat_time = time.monotonic()

    def pop_result(self) -> Any:
        """Mark the actor as idle, and return the result of its call. Raise RayError if the actor died."""
        result_ref = self.result_ref
        self.result_ref = None
        self.heartbeat_request = None
        self.last_heartbeat_time = time.monotonic()
        return ray.get(result_ref)

    def poll_for_timeout(self, now: float, timeout_seconds: float) -> bool:
        """Send or receive a heartbeat request, and return whether the job has made no progress for `timeout_seconds`.

        The actor always has a full heartbeat interval to reply, so a driver that was busy causes no timeout.
        """
        interval_seconds = timeout_seconds * _HEARTBEAT_INTERVAL_FRACTION
        heartbeat_age_seconds = now - self.last_heartbeat_time
        request = self.heartbeat_request
        if request is None:
            if heartbeat_age_seconds > interval_seconds:
                self.heartbeat_request = _HeartbeatRequest(self.actor.get_idle_seconds.remote(), now)
            return False
        ready_refs, _ = ray.wait([request.result_ref], timeout=0)
        if not ready_refs:
            return heartbeat_age_seconds > timeout_seconds and now - request.send_time > interval_seconds
        self.heartbeat_request = None
        try:
            idle_seconds = ray.get(request.result_ref)
        except RayError:  # The actor died, which the result of its job will report.
            return False
        self.last_heartbeat_time = max(self.last_heartbeat_time, request.send_time - idle_seconds)
        return idle_seconds > timeout_seconds
