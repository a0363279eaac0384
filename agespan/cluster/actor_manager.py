"""Start, monitor and kill actors, so that their number follows the pending jobs and the cluster's size."""

import logging
import math
import time
from collections.abc import Container
from typing import Any, NamedTuple

import ray
from ray.exceptions import OutOfMemoryError, RayError

from agespan.cluster.actor import NODE_LOST, OUT_OF_MEMORY, TIMED_OUT, WORKER_DIED, JobFailure, WorkerActor
from agespan.cluster.actor_state import ActorState
from agespan.cluster.capacity import ResourceRequest, get_live_nodes
from agespan.cluster.settings import ClusterSettings
from agespan.common.errors import WorkError

log = logging.getLogger(__name__)

_POLL_INTERVAL_SECONDS = 0.5
_MAX_IDLE_SECONDS = 60  # A surplus actor is then killed, so that the autoscaler can remove its node.
_BACKOFF_SECONDS = 60
_WAIT_WARNING_SECONDS = 15
_BASE_STARTUP_DELAY_SECONDS = 0.25  # It doubles with each startup failure, up to `_BACKOFF_SECONDS`.
_STARTUP_FAILURE_RESET_SECONDS = 2 * _BACKOFF_SECONDS
_MAX_STARTUP_FAILURES = 4
_MAX_ACTORS_PER_SLOT = 2  # An autoscaler adds nodes only while more actors are requested than fit.


class ActorResult(NamedTuple):
    """The end of one call of `WorkerActor.execute_job`."""

    actor_state: ActorState
    result: Any
    """The job's return value, or a `JobFailure`."""


class ActorManager:
    """Maintains up to `max_workers` actors of `resource_request` each, while nodes join and leave.

    It has no thread: all monitoring happens in `poll_results`.
    """

    def __init__(self, resource_request: ResourceRequest, max_workers: int | None, settings: ClusterSettings) -> None:
        self.eligible_node_ids = set[str]()
        """The live nodes that are large enough for an actor."""
        self.actor_seconds = 0.0
        """The time for which actors have held resources, summed over all actors."""
        self._resource_request = resource_request
        self._max_workers = max_workers or math.inf
        self._settings = settings
        self._actor_states: list[ActorState] = []
        self._slot_count = 0
        """The number of actors that the live nodes could hold if no other job used them."""
        self._last_monitor_time = -math.inf
        self._last_healthy_time = time.monotonic()
        """When there last was an actor with no backoff. `cluster.wait` counts from this time."""
        self._has_logged_wait = False
        self._last_node_error: str | None = None
        self._backoff_seconds_by_node: dict[str | None, float] = {}
        """The backoff for the next actor that starts on each node."""
        self._startup_failure_count = 0
        self._has_logged_startup_failure = False
        self._next_start_time = -math.inf
        self._logged_warnings = set[str]()

    @property
    def active_actors(self) -> list[ActorState]:
        """The actors that have started and are not backing off, whether busy or idle."""
        now = time.monotonic()
        return [state for state in self._started_actors if not state.is_backing_off(now)]

    @property
    def _started_actors(self) -> list[ActorState]:
        return [state for state in self._actor_states if state.is_started]

    def reset_wait_timer(self) -> None:
        """Restart the `cluster.wait` timeout, so that the time between two stages does not count towards it."""
        self._last_healthy_time = time.monotonic()

    def poll_results(self, pending_job_count: int) -> list[ActorResult]:
        """Wait up to `_POLL_INTERVAL_SECONDS`, and return the calls that have finished, failed or timed out.

        Start or kill actors to suit `pending_job_count`, which includes running jobs. Raise WorkError if no actor can
        start, or if none has been usable for `cluster.wait` seconds.
        """
        if time.monotonic() - self._last_monitor_time > _POLL_INTERVAL_SECONDS:
            timeouts = self._monitor_actors(pending_job_count)
            if timeouts:
                return timeouts
        self._scale_actors(pending_job_count)
        states_by_ref = {state.result_ref: state for state in self._actor_states if state.is_busy}
        if not states_by_ref:
            time.sleep(_POLL_INTERVAL_SECONDS)
            return []
        ready_refs, _ = ray.wait(list(states_by_ref), timeout=_POLL_INTERVAL_SECONDS)
        results = []
        for result_ref in ready_refs:
            state = states_by_ref[result_ref]
            if state.is_started:
                results.append(ActorResult(state, self._receive_job_result(state)))
            else:
                self._receive_node_info(state)
        return results

    def back_off_actor(self, state: ActorState, failure: JobFailure) -> None:
        """Give the actor no job for `_BACKOFF_SECONDS` after a setup `failure`, and then repeat its check and setup.

        The actor is not killed, because Ray would start its replacement on the same faulty node.
        """
        node_error = f"The node {state.node_name} cannot work: {failure}."
        if node_error != self._last_node_error:
            log.warning("%s It is temporarily excluded.", node_error)
        self._last_node_error = node_error
        state.backoff_until = time.monotonic() + _BACKOFF_SECONDS
        state.is_checked = False
        state.oom_level = None

    def back_off_node(self, state: ActorState, failure_count: int) -> None:
        """Delay the next actor on the node of `state` by `failure_count * _BACKOFF_SECONDS`."""
        self._last_node_error = f"The node {state.node_name} failed {failure_count} jobs in a row."
        log.warning("%s It is temporarily excluded.", self._last_node_error)
        self._backoff_seconds_by_node[state.node_id] = failure_count * _BACKOFF_SECONDS

    def kill_actor(self, state: ActorState) -> None:
        """Kill the actor of `state`, unless it has already been killed."""
        if state in self._actor_states:
            self._actor_states.remove(state)
            ray.kill(state.actor)

    def close(self) -> None:
        for state in list(self._actor_states):
            self.kill_actor(state)

    def _receive_job_result(self, state: ActorState) -> Any:
        """Return the result of the actor's finished job, or a `JobFailure` if the actor died."""
        try:
            reply = state.pop_result()
        except RayError as error:
            self.kill_actor(state)
            return JobFailure(_classify_actor_death(error, state.node_id), stack_trace=str(error))
        for message in reply.warnings:
            if message not in self._logged_warnings:  # The workers of a build tend to log the same warnings.
                self._logged_warnings.add(message)
                log.warning("On the node %s: %s", state.node_name, message)
        return reply.result

    def _receive_node_info(self, state: ActorState) -> None:
        """Record the node on which a new actor has started, or that it failed to start."""
        try:
            state.node_id, state.node_name = state.pop_result()
        except RayError as error:
            self.kill_actor(state)
            self._record_startup_failure(error)
            return
        backoff_seconds = self._backoff_seconds_by_node.pop(state.node_id, None)
        if backoff_seconds is not None:
            state.backoff_until = time.monotonic() + backoff_seconds

    def _record_startup_failure(self, error: RayError) -> None:
        """Delay new actors exponentially. After `_MAX_STARTUP_FAILURES`, warn, or raise if no actor ever started.

        The node was either lost or cannot run the actor at all, and Ray would try the same node again immediately.
        """
        if time.monotonic() >= self._next_start_time:  # Actors that were started together count as one failure.
            self._startup_failure_count += 1
            delay_seconds = min(_BASE_STARTUP_DELAY_SECONDS * 2**self._startup_failure_count, _BACKOFF_SECONDS)
            self._next_start_time = time.monotonic() + delay_seconds
        if self._startup_failure_count < _MAX_STARTUP_FAILURES:
            return
        message = f"Ray cannot start a worker. Is agespan installed on every node?\n{error}"
        has_any_actor_started = self.actor_seconds > 0
        # A faulty node fails faster than a healthy one starts, so a pending actor may still succeed.
        if not has_any_actor_started and not self._actor_states:
            raise WorkError(message)
        if has_any_actor_started and not self._has_logged_startup_failure:
            log.warning("%s", message)
            self._has_logged_startup_failure = True

    def _scale_actors(self, pending_job_count: int) -> None:
        """Request or cancel actors that have not started, until there are as many actors as the jobs can use."""
        max_actor_count = _MAX_ACTORS_PER_SLOT * max(self._slot_count, 1)
        target_count = int(min(pending_job_count, self._max_workers, max_actor_count))
        missing_count = max(target_count - len(self.active_actors), 0)
        pending_actors = [state for state in self._actor_states if not state.is_started]
        for state in pending_actors[missing_count:]:
            self.kill_actor(state)
        if time.monotonic() >= self._next_start_time:
            for _ in range(missing_count - len(pending_actors)):
                actor = self._start_actor()
                self._actor_states.append(ActorState(actor, actor.get_node_info.remote()))

    def _start_actor(self) -> Any:
        """Return the handle of a new actor, which Ray starts once a node has the resources."""
        request = self._resource_request
        actor_class = WorkerActor.options(  # type: ignore[attr-defined]
            num_cpus=request.cpus, num_gpus=request.gpus, memory=request.memory_bytes or None
        )
        return actor_class.remote()

    def _monitor_actors(self, pending_job_count: int) -> list[ActorResult]:
        """Update the cluster's size, kill unneeded and hung actors, and return a failure for each hung one."""
        now = time.monotonic()
        live_nodes = get_live_nodes()
        self.actor_seconds += sum(now - self._last_monitor_time for _ in self._started_actors)
        self._last_monitor_time = now
        slots_by_node = {node_id: self._resource_request.count_slots(node) for node_id, node in live_nodes.items()}
        self._slot_count = sum(slots_by_node.values())
        self.eligible_node_ids = {node_id for node_id, slot_count in slots_by_node.items() if slot_count}
        if now > self._next_start_time + _STARTUP_FAILURE_RESET_SECONDS:
            self._startup_failure_count = 0
            self._has_logged_startup_failure = False
        self._kill_idle_actors(now, live_nodes, pending_job_count)
        self._check_wait_timeout(now)
        return self._kill_hung_actors(now)

    def _kill_idle_actors(self, now: float, live_node_ids: Container[str], pending_job_count: int) -> None:
        """Kill each idle actor whose node was lost, or that is surplus and has been idle for `_MAX_IDLE_SECONDS`."""
        for state in self._started_actors:
            if state.is_busy:
                continue
            is_expired = now - state.last_heartbeat_time > _MAX_IDLE_SECONDS
            if state.node_id not in live_node_ids or (is_expired and pending_job_count < len(self.active_actors)):
                self.kill_actor(state)

    def _kill_hung_actors(self, now: float) -> list[ActorResult]:
        """Kill each actor whose job has made no progress for `cluster.timeout` seconds, and return its failure."""
        timeout_seconds = self._settings.timeout
        timeouts = []
        for state in self._started_actors:
            if state.is_busy and state.poll_for_timeout(now, timeout_seconds):
                self.kill_actor(state)
                failure = JobFailure(TIMED_OUT, f"no progress for {timeout_seconds:g} s (cluster.timeout)")
                timeouts.append(ActorResult(state, failure))
        return timeouts

    def _check_wait_timeout(self, now: float) -> None:
        """Raise WorkError if no actor has been usable for `cluster.wait` seconds. Log one warning before that."""
        active_actors = self.active_actors
        if any(state.backoff_until is None for state in active_actors):
            self._last_healthy_time = now
            self._has_logged_wait = False
            return
        if any(state.is_busy for state in active_actors):  # Its backoff has ended, and its node may have recovered.
            return
        waited_seconds = now - self._last_healthy_time
        max_wait_seconds = self._settings.wait
        if waited_seconds > max_wait_seconds:
            cause = self._describe_wait_cause()
            raise WorkError(f"No worker could start for {max_wait_seconds:g} s (cluster.wait). {cause}")
        if waited_seconds > _WAIT_WARNING_SECONDS and not self._has_logged_wait:
            log.warning("Waiting for a node with %s free, for up to %g s.", self._resource_request, max_wait_seconds)
            self._has_logged_wait = True

    def _describe_wait_cause(self) -> str:
        if self._started_actors and self._last_node_error:
            return self._last_node_error
        if self._slot_count:
            return f"Other jobs hold the nodes with {self._resource_request}."
        return f"No node has {self._resource_request}."


def _classify_actor_death(error: RayError, node_id: str | None) -> str:
    """Return the `JobFailure.reason` for an actor on `node_id` whose call raised `error`."""
    if isinstance(error, OutOfMemoryError):
        return OUT_OF_MEMORY
    if node_id not in get_live_nodes():
        return NODE_LOST
    return WORKER_DIED
