"""Decide how many workers a command starts, and which resources each one reserves."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from agespan.cluster.capacity import (
    ClusterCapacity,
    ResourceRequest,
    Resources,
    get_free_capacity,
    is_fixed_size_cluster,
    wait_for_capacity,
)
from agespan.cluster.hardware import HardwareRequest

_MAX_LOADER_COUNT = 12


@dataclass(frozen=True)
class PoolPlacement:
    """The workers of an actor pool, which run independent jobs."""

    resource_request: ResourceRequest
    thread_count: int
    max_workers: int | None
    """None means as many as the cluster has capacity for at any time."""
    initial_worker_count: int
    """The number of workers that can start now."""


@dataclass(frozen=True)
class TrainingPlacement:
    """The workers that train one network together."""

    resource_request: ResourceRequest
    worker_count: int
    loader_count: int
    """Data loader processes of each worker."""
    is_in_process: bool
    """Whether the only worker is the calling process."""


def get_loader_count(cpu_count: int) -> int:
    """Return the number of data loader processes for a GPU worker that has `cpu_count` cores."""
    return min(cpu_count - 1, _MAX_LOADER_COUNT)


class PlacementPlanner:
    """Fits a HardwareRequest to the local machine, or to the external cluster that the process is connected to."""

    def __init__(self, hardware: HardwareRequest, local_resources: Resources | None, *, resuming: bool = False) -> None:
        """Pass None as `local_resources` for an external cluster.

        Requesting more workers than fit raises InputError, unless `resuming` on a cluster that may have lost nodes.
        """
        self._hardware = hardware
        self._local_resources = local_resources
        self._is_local = local_resources is not None
        self._resuming = resuming
        self._capacity_by_request: dict[tuple[ResourceRequest, int], ClusterCapacity] = {}

    def plan_pool(self, get_cpu_memory_bytes: Callable[[], float]) -> PoolPlacement:
        """Plan an actor pool. `get_cpu_memory_bytes` is called only for CPU workers, and gives each one's memory."""
        request = ResourceRequest(1, self._hardware.cluster.gpu_share)
        if not self._should_use_gpu(request):
            request = self._make_cpu_request(get_cpu_memory_bytes())
        if self._local_resources is None:
            return self._plan_cluster_pool(request)
        return self._plan_local_pool(request, self._local_resources)

    def plan_training(
        self, batch_size: int, driver_gpu_count: int, can_use_driver_gpu: Callable[[], bool]
    ) -> TrainingPlacement:
        """Plan data-parallel training with at least one sample of `batch_size` for each worker.

        `driver_gpu_count` GPUs are reserved by the caller, which releases them before any worker starts.
        `can_use_driver_gpu` is called only if one GPU worker is enough.
        """
        use_gpu = self._should_use_gpu(ResourceRequest(1, 1))
        if self._local_resources is None:
            free_capacity = get_free_capacity(driver_gpu_count)
        else:
            free_capacity = ClusterCapacity([self._local_resources])

        # The nodes of a cluster may differ, so a worker there reserves only its minimum.
        min_request = ResourceRequest(1, 1) if use_gpu else ResourceRequest(self._hardware.thread_count, 0)
        worker_count = min(self._count_training_workers(free_capacity, use_gpu=use_gpu), batch_size)
        if self._resuming and not self._is_local:
            slot_count = self._wait_for_capacity(min_request).count_slots(min_request)
            worker_count = min(worker_count, max(slot_count, 1))

        is_in_process = worker_count == 1 and (not use_gpu or can_use_driver_gpu())
        cpu_count = max(free_capacity.count_slots(ResourceRequest(1)) // worker_count, 1)
        request = ResourceRequest(cpu_count, min_request.gpus) if self._is_local else min_request
        if not is_in_process:
            if not self._is_local:
                self._wait_for_capacity(request, worker_count).check_worker_count(request, worker_count)
            elif use_gpu:
                free_capacity.check_worker_count(ResourceRequest(0, 1), worker_count)
        loader_count = get_loader_count(cpu_count) if use_gpu else 0
        return TrainingPlacement(request, worker_count, loader_count, is_in_process)

    def _wait_for_capacity(self, request: ResourceRequest, worker_count: int = 1) -> ClusterCapacity:
        """Return the total capacity, after an autoscaler has had time to add nodes for `worker_count` workers."""
        if self._local_resources is not None:
            return ClusterCapacity([self._local_resources])
        key = (request, worker_count)
        if key not in self._capacity_by_request:
            self._capacity_by_request[key] = wait_for_capacity(request, worker_count, self._hardware.cluster.wait)
        return self._capacity_by_request[key]

    def _should_use_gpu(self, gpu_request: ResourceRequest) -> bool:
        if self._hardware.device == "cpu":
            return False
        return self._hardware.should_use_gpu(self._wait_for_capacity(gpu_request).gpu_count)

    def _make_cpu_request(self, memory_bytes: float) -> ResourceRequest:
        """Reserve memory only to limit an automatic worker count, and never more than the largest node has."""
        request = ResourceRequest(self._hardware.thread_count)
        if self._hardware.worker_count:
            return request
        nodes = self._wait_for_capacity(request).nodes
        max_node_bytes = max((node.get("memory", 0) for node in nodes if request.count_slots(node)), default=0)
        return ResourceRequest(request.cpus, memory_bytes=int(min(memory_bytes, max_node_bytes)))

    def _plan_cluster_pool(self, request: ResourceRequest) -> PoolPlacement:
        capacity = self._wait_for_capacity(request)
        slot_count = capacity.count_slots(request)
        requested_count = self._hardware.worker_count
        if requested_count and requested_count > slot_count and not self._resuming and is_fixed_size_cluster():
            capacity.check_worker_count(request, requested_count)
        capacity.check_worker_count(request, 1)

        thread_count = self._hardware.thread_count
        if request.gpus:
            # A GPU worker reserves one core so that it fits any node, and uses its share of the smallest node.
            eligible_nodes = [node for node in capacity.nodes if request.count_slots(node)]
            thread_count = min(int(node["CPU"]) // request.count_slots(node) for node in eligible_nodes)
        return PoolPlacement(request, thread_count, requested_count, requested_count or slot_count)

    def _plan_local_pool(self, request: ResourceRequest, resources: Resources) -> PoolPlacement:
        """Local workers may outnumber the cores, but not the GPU shares."""
        requested_count = self._hardware.worker_count
        if request.gpus:
            gpu_request = ResourceRequest(0, request.gpus)
            ClusterCapacity([resources]).check_worker_count(gpu_request, requested_count or 1)
            worker_count = requested_count or gpu_request.count_slots(resources)
            thread_count = max(int(resources["CPU"]) // worker_count, 1)
        else:
            worker_count = requested_count or max(request.count_slots(resources), 1)
            thread_count = self._hardware.thread_count
        return PoolPlacement(ResourceRequest(request.cpus, request.gpus), thread_count, worker_count, worker_count)

    def _count_training_workers(self, free_capacity: ClusterCapacity, *, use_gpu: bool) -> int:
        requested_count = self._hardware.worker_count
        if not use_gpu:
            return requested_count or 1
        if requested_count:
            # `workers` counts a build's GPU shares, but each training worker needs a whole GPU.
            return math.ceil(requested_count * self._hardware.cluster.gpu_share)
        cpu_count = 0 if self._is_local else 1
        return max(free_capacity.count_slots(ResourceRequest(cpu_count, 1)), 1)
