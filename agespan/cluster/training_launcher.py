"""Run a training loop in the calling process, or on several Ray Train workers."""

import tempfile
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from agespan.cluster import session
from agespan.cluster.capacity import wait_for_free_slots
from agespan.cluster.driver_gpu import DriverGpu
from agespan.cluster.hardware import HardwareRequest
from agespan.cluster.node_check import NodeCheck
from agespan.cluster.placement import PlacementPlanner, TrainingPlacement
from agespan.cluster.pool import check_nodes
from agespan.common import progress
from agespan.common.errors import WorkError
from agespan.common.generators import check_each_item, consume_generator
from agespan.common.storage.lease import RENEW_INTERVAL_SECONDS, Lease, has_lease_token
from agespan.common.storage.paths import StoragePath, get_file_size, parse_path

_CHECKED_SHARD_COUNT = 4


class WorkerContext(NamedTuple):
    """The environment in which one worker runs the training loop."""

    use_gpu: bool
    loader_count: int
    is_cluster_node: bool
    """Whether the worker is on an external cluster, where the driver's downloaded files may not exist."""


class TrainingTask(NamedTuple):
    """A resumable training loop and its inputs."""

    label: str
    training_loop: Callable[[WorkerContext], Iterator[int]]
    """Resumes from its last checkpoint, yields the number of each finished step, and may return a small result."""
    completed_steps: int
    total_steps: int
    shard_paths: list[str]
    rendezvous_directory: StoragePath
    """Shared storage through which the workers of an external cluster form their process group."""


class TrainingLauncher:
    """Places and runs TrainingTasks."""

    def __init__(
        self, hardware: HardwareRequest, local_gpu_count: int, batch_size: int, *, resuming: bool = False
    ) -> None:
        """Raise InputError if `hardware` cannot be provided, unless `resuming` on a cluster that has lost nodes."""
        self._hardware = hardware
        self._batch_size = batch_size
        self._resuming = resuming
        self._is_local = not session.has_external_cluster()
        self.driver_gpu = DriverGpu(local_gpu_count)
        """`run_training` must be called inside its `open_scope`."""
        self.has_gpus = bool(self._plan_placement(lambda: local_gpu_count > 0).resource_request.gpus)

    def run_training(self, task: TrainingTask, lease: Lease) -> Any:
        """Train until the last checkpoint is written. Return what rank 0's loop returns, or None if no step remains."""
        if task.completed_steps == task.total_steps:
            return None
        placement = self._plan_placement(self.driver_gpu.acquire)
        context = WorkerContext(
            use_gpu=bool(placement.resource_request.gpus),
            loader_count=placement.loader_count,
            is_cluster_node=not self._is_local and not placement.is_in_process,
        )
        if placement.is_in_process:
            steps = check_each_item(task.training_loop(context), lease.check_ownership)
            return consume_generator(steps, partial(_report_progress, task))
        return self._run_on_workers(task, lease, placement, context)

    def _plan_placement(self, can_use_driver_gpu: Callable[[], bool]) -> TrainingPlacement:
        with ExitStack() as cleanup:
            if self._is_local:
                local_resources = session.get_local_resources() | {"GPU": self.driver_gpu.local_gpu_count}
            else:
                local_resources = None
                cleanup.enter_context(session.connect_external_cluster())
            planner = PlacementPlanner(self._hardware, local_resources, resuming=self._resuming)
            return planner.plan_training(self._batch_size, int(self.driver_gpu.is_reserved), can_use_driver_gpu)

    def _run_on_workers(
        self, task: TrainingTask, lease: Lease, placement: TrainingPlacement, context: WorkerContext
    ) -> Any:
        from agespan.cluster.training import run_distributed_training  # Ray Train takes seconds to import.

        if context.use_gpu:
            self.driver_gpu.release()
        shard_sizes = {path: get_file_size(parse_path(path)) for path in task.shard_paths[:_CHECKED_SHARD_COUNT]}
        node_check = NodeCheck(lease.path, lease.token, shard_sizes)
        request = placement.resource_request
        settings = self._hardware.cluster
        rendezvous_directory = task.rendezvous_directory
        with ExitStack() as cleanup:
            if self._is_local:
                gpu_count = placement.worker_count if context.use_gpu else 0
                cleanup.enter_context(session.start_embedded_cluster(placement.worker_count * request.cpus, gpu_count))
                rendezvous_directory = Path(cleanup.enter_context(tempfile.TemporaryDirectory()))
            else:
                cleanup.enter_context(session.connect_external_cluster())
                wait_for_free_slots(request, placement.worker_count, settings.wait)
                check_nodes(node_check.check_storage_access, request, settings.timeout)
            return run_distributed_training(
                partial(_run_while_leased, partial(task.training_loop, context), node_check),
                partial(_report_progress, task),
                rendezvous_directory,
                worker_count=placement.worker_count,
                cpus_per_worker=request.cpus,
                gpu=context.use_gpu,
                timeout_seconds=settings.wait,
            )


def _run_while_leased(training_loop: Callable[[], Iterator[int]], node_check: NodeCheck) -> Iterator[int]:
    """Run `training_loop` on a worker, and raise WorkError if another command takes the lease.

    Workers continue while their driver is stalled, so the driver's own check is not enough.
    """
    node_check.check_storage_access()
    last_check_time = time.monotonic()

    def check_lease() -> None:
        nonlocal last_check_time
        if time.monotonic() - last_check_time > RENEW_INTERVAL_SECONDS:
            if not has_lease_token(node_check.lease_file, node_check.lease_token):
                raise WorkError(f"Another agespan command took over {node_check.lease_file.parent}.")
            last_check_time = time.monotonic()

    return check_each_item(training_loop(), check_lease)


def _report_progress(task: TrainingTask, steps: Iterator[int]) -> None:
    """Consume `steps`, and advance the progress display once for each new one."""
    new_steps = _skip_repeated_steps(steps, task.completed_steps)
    deque(progress.track_progress(new_steps, task.total_steps - task.completed_steps, task.label), maxlen=0)


def _skip_repeated_steps(steps: Iterator[int], highest_step: int) -> Iterator[int]:
    """Yield only steps above every earlier one, since restarted workers repeat those after their checkpoint."""
    for step in steps:
        if step > highest_step:
            highest_step = step
            yield step
