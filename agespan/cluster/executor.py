"""Run labelled stages of jobs on a pool of workers, on an external cluster or on the local machine."""

import logging
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

from agespan.cluster import session
from agespan.cluster.actor import JobFailure
from agespan.cluster.hardware import HardwareRequest
from agespan.cluster.node_check import NodeCheck
from agespan.cluster.placement import PlacementPlanner
from agespan.cluster.pool import WorkerPool, check_nodes
from agespan.common import progress

log = logging.getLogger(__name__)

type WorkerSetup = Callable[[int], Any]
"""Loads a worker's models, given how often its node has run out of memory."""


class Executor:
    """Maps functions over jobs, and times each stage. Workers start with the first job that needs them."""

    def __init__(
        self,
        hardware: HardwareRequest,
        cleanup: ExitStack,
        max_workers: int,
        *,
        count_local_gpus: Callable[[], int],
        get_cpu_memory_bytes: Callable[[], float],
        resuming: bool,
    ) -> None:
        """Plan the placement of at most `max_workers` workers, which stop when `cleanup` closes.

        `count_local_gpus` is called only without an external cluster. See PlacementPlanner for the other arguments.
        """
        self._settings = hardware.cluster
        self._cleanup = cleanup.enter_context(ExitStack())
        self._pool: WorkerPool | None = None
        self._check_node: Callable[[], None] | None = None
        self._poll_callback: Callable[[], None] = lambda: None
        self._stage = "Starting"
        self._stage_start_time = time.monotonic()
        self._seconds_by_stage = defaultdict[str, float](float)

        self.is_local = not session.has_external_cluster()
        if self.is_local:
            self._local_resources = session.get_local_resources() | {"GPU": count_local_gpus()}
        else:
            self._local_resources = {}
            self._cleanup.enter_context(session.connect_external_cluster())
        planner = PlacementPlanner(hardware, self._local_resources if self.is_local else None, resuming=resuming)
        self.placement = planner.plan_pool(get_cpu_memory_bytes)
        self.max_workers = min(self.placement.max_workers or max_workers, max_workers)

    @property
    def current_stage(self) -> str:
        return self._stage

    @property
    def worker_count(self) -> int:
        return len(self._pool.actor_manager.active_actors) if self._pool else 0

    @property
    def total_worker_seconds(self) -> float:
        """The time for which workers have held their resources, summed over workers."""
        return self._pool.actor_manager.actor_seconds if self._pool else 0

    def start_stage(self, label: str) -> None:
        """End the timing of the current stage, and begin that of `label`."""
        now = time.monotonic()
        self._seconds_by_stage[self._stage] += now - self._stage_start_time
        self._stage = label
        self._stage_start_time = now

    def get_stage_seconds(self) -> dict[str, float]:
        """Return the time of each stage so far, by its label in lower case."""
        self.start_stage(self._stage)
        return {label.lower(): seconds for label, seconds in self._seconds_by_stage.items()}

    def register_checks(self, node_check: NodeCheck, poll_callback: Callable[[], None]) -> None:
        """Require every node to pass `node_check` from now on, and call `poll_callback` often while jobs run."""
        self._check_node = node_check.check_storage_access
        self._poll_callback = poll_callback
        if not self.is_local:
            check_nodes(node_check.check_storage_access, self.placement.resource_request, self._settings.timeout)

    def map_on_workers[Job](
        self,
        task: Callable[..., Any],
        jobs: Iterable[Job],
        job_count: int,
        setup: WorkerSetup | None = None,
        jobs_per_call: int | None = None,
    ) -> Iterator[tuple[Job, Any]]:
        """Yield each job with its result or its JobFailure, in order of completion. See WorkerPool.map_jobs."""
        pool = self._start_pool()
        return pool.map_jobs(task, jobs, job_count, setup=setup, check=self._check_node, jobs_per_call=jobs_per_call)

    def map_tasks[Job, Result](
        self, label: str, task: Callable[[Job], Result], jobs: Sequence[Job]
    ) -> list[tuple[Job, Result]]:
        """Run the stage `label`, whose `jobs` need no model, and raise the first failure.

        On the local machine they run in this process, unless workers have already started.
        """
        self.start_stage(label)
        if self.is_local and not self._pool:
            results = self._map_in_process(task, jobs)
        else:
            results = _raise_failures(self.map_on_workers(task, jobs, len(jobs)))
        return list(progress.track_progress(results, len(jobs), label))

    def run_task[Result](self, label: str, task: Callable[..., Result], *arguments: Any) -> Result:
        """Return `task(*arguments)`, run as the only job of the stage `label`."""
        [(_, result)] = self.map_tasks(label, partial(_call_with_arguments, task), [arguments])
        return result

    def stop_workers(self) -> None:
        self._cleanup.close()

    def _map_in_process[Job, Result](
        self, task: Callable[[Job], Result], jobs: Sequence[Job]
    ) -> Iterator[tuple[Job, Result]]:
        for job in jobs:
            self._poll_callback()
            yield job, task(job)

    def _start_pool(self) -> WorkerPool:
        """Return the pool, which the first call starts, with an embedded cluster if there is no external one."""
        if self._pool:
            return self._pool
        request = self.placement.resource_request
        count_text = str(self.max_workers) if self.placement.max_workers else "the cluster's"
        log.info("Starting %s %s worker(s).", count_text, "GPU" if request.gpus else "CPU")
        if self.is_local:
            gpu_count = int(self._local_resources["GPU"]) if request.gpus else 0
            self._cleanup.enter_context(session.start_embedded_cluster(self.max_workers * request.cpus, gpu_count))
        # The lambda sees a callback that is registered later.
        self._pool = WorkerPool(request, self.max_workers, self._settings, lambda: self._poll_callback())
        self._cleanup.callback(self._pool.close)
        return self._pool


@dataclass(frozen=True)
class ModelWorkers:
    """Runs stages whose tasks take the result of `setup` as their first argument. Each worker calls `setup` once."""

    executor: Executor
    setup: WorkerSetup

    def load_models(self) -> None:
        """Call `setup` on the workers now, so that its errors precede any change to stored results."""
        self.executor.start_stage("Loading the models")
        job_count = self.executor.max_workers if self.executor.placement.max_workers else 1
        list(_raise_failures(self.executor.map_on_workers(_do_nothing, range(job_count), job_count, self.setup)))

    def map_jobs[Job](
        self,
        label: str,
        task: Callable[[Any, Any], Any],
        jobs: Iterable[Job],
        job_count: int,
        eta_callback: progress.EtaCallback = None,
        jobs_per_call: int | None = None,
    ) -> Iterator[tuple[Job, Any]]:
        """Run the stage `label`, and yield each job with its result or its JobFailure, in order of completion."""
        if job_count:
            self.executor.start_stage(label)
            results = self.executor.map_on_workers(task, jobs, job_count, self.setup, jobs_per_call)
            yield from progress.track_progress(results, job_count, label, eta_callback, jobs_per_call or 1)

    def map_or_raise[Job, Result](
        self, label: str, task: Callable[[Any, Job], Result], jobs: Sequence[Job]
    ) -> list[Result]:
        """Run the stage `label`, and return its results in order of completion, or raise the first failure."""
        return [result for _, result in _raise_failures(self.map_jobs(label, task, jobs, len(jobs)))]


def _raise_failures[Job, Result](results: Iterable[tuple[Job, Result | JobFailure]]) -> Iterator[tuple[Job, Result]]:
    for job, result in results:
        if isinstance(result, JobFailure):
            raise result.to_exception()
        yield job, result


def _do_nothing(*_: object) -> None:
    """A task whose only effect is that its worker is set up."""


def _call_with_arguments(task: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
    return task(*arguments)
