"""The Ray actor that runs jobs, and the values that it returns to the driver."""

import gc
import logging
import re
import socket
import traceback
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import ray

from agespan.common import heartbeat
from agespan.common.errors import InputError, WorkError
from agespan.common.gc_control import pause_gc
from agespan.common.storage.files import is_disk_full, make_disk_full_error

# Values of `JobFailure.reason`. Manifests store them, so they must not change.
OUT_OF_MEMORY = "out of memory"
WORKER_DIED = "worker died"
NODE_LOST = "node lost"
TIMED_OUT = "timed out"
INPUT_ERROR = "bad input"
WORK_ERROR = "work refused"
DISK_FULL = "disk full"

_REASON_BY_ERROR_TYPE = {InputError: INPUT_ERROR, WorkError: WORK_ERROR}
# torch, cuDNN and onnxruntime raise different exception types, and importing those would take seconds.
_OUT_OF_MEMORY_PATTERN = re.compile(
    r"out of memory|can't allocate memory|failed to allocate memory|ALLOC_FAILED|bad_alloc", re.IGNORECASE
)
# A second thread, on which the actor answers heartbeat requests while a job runs.
_HEARTBEAT_CONCURRENCY_GROUP = "heartbeat"


@dataclass(frozen=True)
class JobFailure:
    """A picklable description of why a job failed."""

    reason: str
    """One of this module's constants, or an exception's type name. It contains no name or path, so it is shareable."""
    detail: str = ""
    """The exception's message, which may contain names and paths."""
    stack_trace: str = ""
    during_setup: bool = False
    """Whether the actor's `check` or `setup` failed, so that the job did not start."""

    @classmethod
    def from_exception(cls, error: Exception, *, during_setup: bool = False) -> Self:
        """Classify `error`, and record its message and stack trace."""
        if isinstance(error, MemoryError) or _OUT_OF_MEMORY_PATTERN.search(str(error)):
            reason = OUT_OF_MEMORY
        elif is_disk_full(error):
            reason = DISK_FULL
        else:
            reason = _REASON_BY_ERROR_TYPE.get(type(error), type(error).__name__)
        stack_trace = "".join(traceback.format_exception(error))
        return cls(reason, str(error).strip(), stack_trace, during_setup)

    def __str__(self) -> str:
        summary = self.detail.partition("\n")[0].removesuffix(".")
        if self.reason in (INPUT_ERROR, WORK_ERROR):
            return summary
        return f"{self.reason}: {summary}" if summary else self.reason

    def with_node_name(self, node_name: str) -> Self:
        """Return a copy whose `detail` starts with `node_name`."""
        return replace(self, detail=f"On the node {node_name}: {self.detail}")

    def to_exception(self) -> Exception:
        """Return the InputError or WorkError with which the driver reports this failure."""
        if self.reason == INPUT_ERROR:
            return InputError(self.detail)
        if self.reason == WORK_ERROR:
            return WorkError(self.detail)
        if self.reason == DISK_FULL:
            return make_disk_full_error(self.detail)
        return WorkError(f"A worker failed ({self}). Finished work is kept.\n{self.stack_trace}".strip())


class NodeInfo(NamedTuple):
    """The node on which an actor runs."""

    node_id: str
    node_name: str
    """The hostname and IP address, for messages."""


class ActorReply(NamedTuple):
    """The return value of `WorkerActor.execute_job`."""

    result: Any
    """The job's return value, or a `JobFailure`."""
    warnings: list[str]
    """The warnings logged since the previous reply. The driver does not receive a worker's output from Ray."""


class _WarningBuffer(logging.Handler):
    """Collects the messages that are logged at level WARNING or above."""

    def __init__(self) -> None:
        super().__init__(logging.WARNING)
        self._messages: list[str] = []

    def emit(self, record: logging.LogRecord) -> None:
        self._messages.append(record.getMessage())

    def pop_messages(self) -> list[str]:
        messages = self._messages
        self._messages = []
        return messages


@ray.remote(concurrency_groups={_HEARTBEAT_CONCURRENCY_GROUP: 1})  # type: ignore[call-overload]
class WorkerActor:
    """Runs one job at a time, and keeps a state, such as loaded models, between jobs."""

    def __init__(self) -> None:
        self._state: Any = None
        self._warnings = _WarningBuffer()
        logging.getLogger("agespan").addHandler(self._warnings)

    def get_node_info(self) -> NodeInfo:
        node_name = f"{socket.gethostname()} ({ray.util.get_node_ip_address()})"
        return NodeInfo(ray.get_runtime_context().get_node_id(), node_name)

    def execute_job(
        self,
        function: Callable[..., Any],
        job: Any,
        is_stateful: bool,
        check: Callable[[], None] | None,
        setup: Callable[[], Any] | None,
    ) -> ActorReply:
        """Call `function(state, job)` if `is_stateful`, otherwise `function(job)`.

        First call `check`, and replace the state with the result of `setup`, unless they are None. An exception is
        returned as a `JobFailure`, since many exceptions cannot be pickled.
        """
        result = self._prepare_actor(check, setup)
        if result is None:
            result = self._run_job(function, job, is_stateful)
        return ActorReply(result, self._warnings.pop_messages())

    @ray.method(concurrency_group=_HEARTBEAT_CONCURRENCY_GROUP)
    def get_idle_seconds(self) -> float:
        """Return the seconds since the current job last made progress."""
        return heartbeat.get_idle_seconds()

    def _prepare_actor(self, check: Callable[[], None] | None, setup: Callable[[], Any] | None) -> JobFailure | None:
        """Run `check` and `setup`. Return their failure, or None if they succeed."""
        heartbeat.reset_heartbeat()
        try:
            if check:
                check()
            if setup:
                self._replace_state(setup)
        except Exception as error:
            return JobFailure.from_exception(error, during_setup=True)
        return None

    def _replace_state(self, setup: Callable[[], Any]) -> None:
        """Free the current state, and then store the result of `setup`."""
        heartbeat.record_progress(heartbeat.LONG_CALL_GRACE_SECONDS)
        self._state = None
        gc.unfreeze()
        gc.collect()
        with pause_gc():  # The collector would repeatedly traverse the modules of torch and diffusers.
            self._state = setup()
            gc.freeze()

    def _run_job(self, function: Callable[..., Any], job: Any, is_stateful: bool) -> Any:
        heartbeat.reset_heartbeat()
        try:
            return function(self._state, job) if is_stateful else function(job)
        except Exception as error:
            return JobFailure.from_exception(error)
