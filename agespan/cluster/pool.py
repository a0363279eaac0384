"""Map a function over jobs on Ray actors, with retries."""

import logging
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import partial
from itertools import batched
from typing import Any

import ray
from ray.exceptions import RayError, RayTaskError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from agespan.cluster.actor import DISK_FULL, INPUT_ERROR, NODE_LOST, OUT_OF_MEMORY, WORK_ERROR, JobFailure
from agespan.cluster.actor_manager import ActorManager
from agespan.cluster.actor_state import ActorState
from agespan.cluster.capacity import ResourceRequest, get_live_nodes
from agespan.cluster.settings import ClusterSettings
from agespan.common.errors import InputError

log = logging.getLogger(__name__)

MAX_OOM_LEVEL = 3
"""The OOM level of a node is the number of times that its workers halve their batch sizes to fit in memory."""

_MAX_SETUP_FAILURE_NODES = 3
_MAX_CONSECUTIVE_NODE_FAILURES = 3
# A job seldom causes the loss of its node, but one that does must not be retried indefinitely.
_NODE_LOSS_ATTEMPT_WEIGHT = 0.25


@dataclass(eq=False)
class _PendingBatch:
    """The jobs of one actor call, and the history of their attempts."""

    jobs: tuple[Any, ...]
    failed_attempts: float = 0
    oom_level: int = 0
    """The level at which the latest attempt ran."""
    original_oom_levels: dict[str | None, int] = field(default_factory=dict)
    """By node id, the OOM level before this batch raised it."""
    failed_node_ids: set[str | None] = field(default_factory=set)


@dataclass(frozen=True)
class _MapFunctions:
    """The functions of one `WorkerPool.map_jobs` call."""

    function: Callable[..., Any]
    setup: Callable[[int], Any] | None
    check: Callable[[], None] | None
    is_batched: bool
    """Whether `function` takes a tuple of jobs and returns a list of results."""

    @property
    def is_stateful(self) -> bool:
        return self.setup is not None


class WorkerPool:
    """Runs jobs on up to `max_workers` actors, and calls `on_poll` about twice a second while it waits for them."""

    def __init__(
        self,
        resource_request: ResourceRequest,
        max_workers: int | None,
        settings: ClusterSettings,
        on_poll: Callable[[], None] = lambda: None,
    ) -> None:
        self.actor_manager = ActorManager(resource_request, max_workers, settings)
        self._settings = settings
        self._on_poll = on_poll
        self._oom_levels_by_node = defaultdict[str | None, int](int)
        self._has_any_job_succeeded = False
        self._has_stateful_job_succeeded = False
        self._setup_failure_node_ids = set[str | None]()
        self._consecutive_failures_by_node: dict[str | None, set[_PendingBatch]] = {}
        """The batches that have failed since each node's last success. An empty set means that the node is healthy."""

    def map_jobs[Job](
        self,
        function: Callable[..., Any],
        jobs: Iterable[Job],
        job_count: int,
        *,
        setup: Callable[[int], Any] | None = None,
        check: Callable[[], None] | None = None,
        jobs_per_call: int | None = None,
    ) -> Iterator[tuple[Job, Any]]:
        """Yield each of the `job_count` `jobs` with its result, or with its last `JobFailure`, in order of completion.

        Each actor calls `check()` once, before its first job. With `setup`, it stores `setup(oom_level)` as its state
        and calls `function(state, job)`. Otherwise it calls `function(job)`.

        With `jobs_per_call`, `function` takes a tuple of up to that many jobs and returns a list of results. The jobs
        of a batch that keeps failing are retried individually, so that one invalid job does not fail the others.

        Raise InputError or WorkError if no retry can help: for invalid input, a full disk, a setup that fails on
        several nodes and succeeds on none, or a cluster on which no actor starts.
        """
        functions = _MapFunctions(function, setup, check, is_batched=bool(jobs_per_call))
        batch_size = jobs_per_call or 1
        new_batches = (_PendingBatch(batch_jobs) for batch_jobs in batched(jobs, batch_size))
        retry_queue: list[_PendingBatch] = []
        finished_jobs: list[tuple[Job, Any]] = []
        pending_batch_count = math.ceil(job_count / batch_size)
        self.actor_manager.reset_wait_timer()
        while True:
            self._on_poll()
            self._dispatch_batches(functions, retry_queue, new_batches)
            yield from finished_jobs  # This follows the dispatch, so that no actor is idle while the caller runs.
            if pending_batch_count == 0:
                return
            finished_jobs = []
            for state, result in self.actor_manager.poll_results(pending_batch_count):
                batch: _PendingBatch = state.batch
                if not isinstance(result, JobFailure):
                    self._record_success(state, functions.is_stateful)
                    results = result if functions.is_batched else [result]
                    finished_jobs += zip(batch.jobs, results, strict=True)
                    pending_batch_count -= 1
                elif self._handle_failure(state, result, functions.is_stateful):
                    retry_queue.append(batch)
                elif len(batch.jobs) > 1:
                    retry_queue += [_PendingBatch((job,)) for job in batch.jobs]
                    pending_batch_count += len(batch.jobs) - 1
                else:
                    finished_jobs.append((batch.jobs[0], result))
                    pending_batch_count -= 1

    def close(self) -> None:
        self.actor_manager.close()

    def _dispatch_batches(
        self, functions: _MapFunctions, retry_queue: list[_PendingBatch], new_batches: Iterator[_PendingBatch]
    ) -> None:
        """Submit a batch to each idle actor, from `retry_queue` if possible and otherwise from `new_batches`."""
        active_actors = self.actor_manager.active_actors
        for state in active_actors:
            if state.is_busy:
                continue
            batch = _pop_retry_batch(retry_queue, state, active_actors)
            if batch is None:
                batch = next(new_batches, None)
            if batch is not None:
                self._submit_batch(state, batch, functions)

    def _submit_batch(self, state: ActorState, batch: _PendingBatch, functions: _MapFunctions) -> None:
        """Start `batch` on the actor of `state`, with `check` and `setup` only if the actor still needs them."""
        batch.oom_level = self._oom_levels_by_node[state.node_id]
        check = None
        if functions.check and not state.is_checked:
            check = functions.check
            state.is_checked = True
        setup = None
        if functions.setup and state.oom_level != batch.oom_level:
            setup = partial(functions.setup, batch.oom_level)
            state.oom_level = batch.oom_level
        argument = batch.jobs if functions.is_batched else batch.jobs[0]
        result_ref = state.actor.execute_job.remote(functions.function, argument, functions.is_stateful, check, setup)
        state.assign_batch(batch, result_ref)

    def _record_success(self, state: ActorState, is_stateful: bool) -> None:
        """Mark the actor of `state` and its node as healthy."""
        state.backoff_until = None
        self._consecutive_failures_by_node[state.node_id] = set()
        self._has_any_job_succeeded = True
        if is_stateful:
            self._has_stateful_job_succeeded = True

    def _handle_failure(self, state: ActorState, failure: JobFailure, is_stateful: bool) -> bool:
        """Recover from `failure` on the actor of `state`, and return whether to retry its batch.

        Raise the failure's exception if all other jobs would fail in the same way.
        """
        batch: _PendingBatch = state.batch
        if failure.reason == OUT_OF_MEMORY and is_stateful and batch.oom_level < MAX_OOM_LEVEL:
            self._increase_oom_level(state, batch)
            return True
        if failure.during_setup:
            self._setup_failure_node_ids.add(state.node_id)
            if self._may_setup_succeed(is_stateful):
                self.actor_manager.back_off_actor(state, failure)
                return True
        if failure.during_setup or failure.reason in (INPUT_ERROR, DISK_FULL):
            if state.node_name and len(get_live_nodes()) > 1:
                failure = failure.with_node_name(state.node_name)
            raise failure.to_exception()
        if failure.reason == WORK_ERROR:
            return False
        self.actor_manager.kill_actor(state)  # A CUDA error persists in the process after the job ends.
        self._record_node_failure(state, batch)
        return self._consume_attempt(state, batch, failure)

    def _increase_oom_level(self, state: ActorState, batch: _PendingBatch) -> None:
        """Kill the actor of `state`, and make its node run at a higher OOM level than `batch` did."""
        log.warning("A worker on %s ran out of memory. Halving its batch sizes.", state.node_name)
        batch.original_oom_levels.setdefault(state.node_id, batch.oom_level)
        current_level = self._oom_levels_by_node[state.node_id]
        self._oom_levels_by_node[state.node_id] = max(current_level, batch.oom_level + 1)
        self.actor_manager.kill_actor(state)

    def _may_setup_succeed(self, is_stateful: bool) -> bool:
        """Return whether the setup failures so far could be faults of individual nodes.

        Setup fails faster than it loads the models, so an early failure does not show that it fails on every node.
        """
        has_succeeded = self._has_stateful_job_succeeded if is_stateful else self._has_any_job_succeeded
        max_failed_nodes = min(len(self.actor_manager.eligible_node_ids), _MAX_SETUP_FAILURE_NODES)
        return has_succeeded or len(self._setup_failure_node_ids) < max_failed_nodes

    def _record_node_failure(self, state: ActorState, batch: _PendingBatch) -> None:
        """Back off the node of `state` if it keeps failing different batches while another node is healthy."""
        failed_batches = self._consecutive_failures_by_node.setdefault(state.node_id, set())
        failed_batches.add(batch)
        has_healthy_node = any(
            self._consecutive_failures_by_node.get(node_id) == set() for node_id in self.actor_manager.eligible_node_ids
        )
        if len(failed_batches) >= _MAX_CONSECUTIVE_NODE_FAILURES and has_healthy_node:
            self.actor_manager.back_off_node(state, len(failed_batches))

    def _consume_attempt(self, state: ActorState, batch: _PendingBatch, failure: JobFailure) -> bool:
        """Count `failure` towards `cluster.attempts`, and return whether `batch` has an attempt remaining."""
        batch.failed_node_ids.add(state.node_id)
        batch.failed_attempts += _NODE_LOSS_ATTEMPT_WEIGHT if failure.reason == NODE_LOST else 1
        if batch.failed_attempts < self._settings.attempts:
            log.warning("A job on %s failed (%s). Retrying it.", state.node_name, failure)
            return True
        # Smaller batch sizes did not help, so the job itself was too large. Other jobs need not run with them.
        self._oom_levels_by_node.update(batch.original_oom_levels)
        return False


def _pop_retry_batch(
    retry_queue: list[_PendingBatch], state: ActorState, active_actors: list[ActorState]
) -> _PendingBatch | None:
    """Remove and return the first batch in `retry_queue` that the actor of `state` may run, or return None.

    A batch returns to a node where it failed only if it has failed on the nodes of all `active_actors`. One faulty
    node therefore cannot consume all of its attempts.
    """
    for batch in retry_queue:
        has_failed_everywhere = all(other.node_id in batch.failed_node_ids for other in active_actors)
        if state.node_id not in batch.failed_node_ids or has_failed_everywhere:
            retry_queue.remove(batch)
            return batch
    return None


def check_nodes(check: Callable[[], None], resource_request: ResourceRequest, timeout_seconds: float) -> None:
    """Run `check` on every node that could hold a worker. Raise InputError, naming the node, if it fails.

    A node that is lost, or that does not reply within `timeout_seconds`, is skipped.
    """
    remote_check: Any = ray.remote(num_cpus=0, max_retries=0)(_run_check)
    node_names_by_ref = {}
    for node in ray.nodes():
        if node["Alive"] and resource_request.count_slots(node["Resources"]):
            strategy = NodeAffinitySchedulingStrategy(node["NodeID"], soft=False)
            result_ref = remote_check.options(scheduling_strategy=strategy).remote(check)
            node_names_by_ref[result_ref] = f"{node['NodeManagerHostname']} ({node['NodeManagerAddress']})"
    if not node_names_by_ref:
        return
    ready_refs, _ = ray.wait(list(node_names_by_ref), num_returns=len(node_names_by_ref), timeout=timeout_seconds)
    for result_ref in ready_refs:
        try:
            failure = ray.get(result_ref)
        except RayTaskError as error:
            last_line = str(error).strip().splitlines()[-1]
            failure = f"it cannot load agespan ({last_line})"
        except RayError:  # Each actor repeats the check before its first job.
            continue
        if failure:
            raise InputError(f"The node {node_names_by_ref[result_ref]} cannot work: {failure}.")


def _run_check(check: Callable[[], None]) -> JobFailure | None:
    """Return the failure of `check`, or None if it passes."""
    try:
        check()
    except Exception as error:
        return JobFailure.from_exception(error)
    return None
