"""Count how many workers a cluster can hold, and wait for more. A slot is the resources of one worker."""

import logging
import time
from collections.abc import Mapping
from dataclasses import dataclass

import ray
from ray._private.state import state as global_state
from ray.util import placement_group, remove_placement_group

from agespan.cluster.autoscaler import AutoscalerState, get_autoscaler_state
from agespan.common.errors import InputError, WorkError

log = logging.getLogger(__name__)

_AUTOSCALER_RESPONSE_SECONDS = 30
_WAIT_WARNING_SECONDS = 15
_POLL_INTERVAL_SECONDS = 0.5
_ROUNDING_TOLERANCE = 1e-6

Resources = Mapping[str, float]
"""Amounts by Ray's resource names: `CPU`, `GPU`, and `memory` in bytes."""


@dataclass(frozen=True)
class ResourceRequest:
    """The resources that one worker reserves. `gpus` is at most 1, and an amount of 0 reserves nothing."""

    cpus: int
    gpus: float = 0
    memory_bytes: float = 0

    def count_slots(self, node: Resources) -> int:
        """Return how many such workers fit on `node`."""
        slot_limits = []
        if self.cpus:
            slot_limits.append(node.get("CPU", 0) // self.cpus)
        if self.memory_bytes:
            slot_limits.append(node.get("memory", 0) // self.memory_bytes)
        if self.gpus:  # A worker's fraction cannot span two GPUs.
            workers_per_gpu = int(1 / self.gpus + _ROUNDING_TOLERANCE)
            slot_limits.append(int(node.get("GPU", 0)) * workers_per_gpu)
        return int(min(slot_limits))

    @property
    def bundle(self) -> dict[str, float]:
        """The non-zero amounts, as a bundle of a Ray placement group."""
        amounts = {"CPU": self.cpus, "GPU": self.gpus, "memory": self.memory_bytes}
        return {name: amount for name, amount in amounts.items() if amount}

    def __str__(self) -> str:
        return _describe_resources(self.bundle)


@dataclass(frozen=True)
class ClusterCapacity:
    """The total or the free resources of each node."""

    nodes: list[Resources]

    @property
    def gpu_count(self) -> int:
        return self.count_slots(ResourceRequest(cpus=0, gpus=1))

    def count_slots(self, resource_request: ResourceRequest) -> int:
        """Return how many workers of `resource_request` fit on all nodes together."""
        return sum(resource_request.count_slots(node) for node in self.nodes)

    def check_worker_count(self, resource_request: ResourceRequest, worker_count: int) -> None:
        """Raise InputError unless `worker_count` workers fit, and at least one. Ray would wait indefinitely."""
        slot_count = self.count_slots(resource_request)
        if slot_count == 0:
            node_types = "; ".join(sorted({_describe_resources(node) for node in self.nodes}))
            raise InputError(f"A worker needs {resource_request}, and no node has that. The nodes have: {node_types}.")
        if worker_count > slot_count:
            raise InputError(
                f"{worker_count} workers need {resource_request} each, and there is capacity for {slot_count}."
            )


def get_live_nodes() -> dict[str, Resources]:
    """Return the total resources of each live node, by node id."""
    return {node["NodeID"]: node["Resources"] for node in ray.nodes() if node["Alive"]}


def get_local_node_selector() -> dict[str, str]:
    """Return the label selector that matches only this process's node."""
    return {"ray.io/node-id": ray.get_runtime_context().get_node_id()}


def get_free_capacity(driver_gpu_count: int = 0) -> ClusterCapacity:
    """Return the resources that no job holds now, plus the `driver_gpu_count` GPUs that this process reserved."""
    nodes = global_state.available_resources_per_node()
    if driver_gpu_count:
        local_node = nodes[ray.get_runtime_context().get_node_id()]
        local_node["GPU"] = local_node.get("GPU", 0) + driver_gpu_count
    return ClusterCapacity(list(nodes.values()))


def wait_for_capacity(resource_request: ResourceRequest, worker_count: int, timeout_seconds: float) -> ClusterCapacity:
    """Ask the autoscaler for nodes that hold `worker_count` workers, and return the total capacity, even if too small.

    Wait up to `timeout_seconds` if the autoscaler starts a node, up to `_AUTOSCALER_RESPONSE_SECONDS` if it does not,
    and not at all if there is no autoscaler.
    """
    start_time = time.monotonic()
    capacity = _get_total_capacity()
    if capacity.count_slots(resource_request) >= worker_count:
        return capacity
    pending_group = placement_group([resource_request.bundle] * worker_count)  # The autoscaler responds to this.
    has_launch_started = False
    try:
        while capacity.count_slots(resource_request) < worker_count:
            autoscaler_state = get_autoscaler_state()
            if autoscaler_state is AutoscalerState.LAUNCHING and not has_launch_started:
                message = "Waiting for the autoscaler to start a node with %s, for up to %g s."
                log.info(message, resource_request, timeout_seconds)
                has_launch_started = True
            max_wait_seconds = timeout_seconds if has_launch_started else _AUTOSCALER_RESPONSE_SECONDS
            if autoscaler_state is AutoscalerState.ABSENT or time.monotonic() - start_time > max_wait_seconds:
                break
            time.sleep(_POLL_INTERVAL_SECONDS)
            capacity = _get_total_capacity()
    finally:
        remove_placement_group(pending_group)
    return capacity


def wait_for_free_slots(resource_request: ResourceRequest, worker_count: int, timeout_seconds: float) -> None:
    """Wait until `worker_count` workers can start simultaneously. Raise WorkError after `timeout_seconds`."""
    start_time = time.monotonic()
    has_logged_wait = False
    while (free_count := get_free_capacity().count_slots(resource_request)) < worker_count:
        shortage = (
            f"{worker_count} workers need {resource_request} each, and other jobs leave capacity for {free_count}"
        )
        waited_seconds = time.monotonic() - start_time
        if waited_seconds > timeout_seconds:
            raise WorkError(f"{shortage}, after {timeout_seconds:g} s (cluster.wait).")
        if waited_seconds > _WAIT_WARNING_SECONDS and not has_logged_wait:
            log.warning("%s. Waiting up to %g s.", shortage, timeout_seconds)
            has_logged_wait = True
        time.sleep(_POLL_INTERVAL_SECONDS)


def is_fixed_size_cluster() -> bool:
    """Return whether the cluster is known to have no autoscaler. This may wait for the autoscaler's first report."""
    deadline = time.monotonic() + _AUTOSCALER_RESPONSE_SECONDS
    autoscaler_state = get_autoscaler_state()
    while autoscaler_state is AutoscalerState.UNKNOWN and time.monotonic() < deadline:
        time.sleep(_POLL_INTERVAL_SECONDS)
        autoscaler_state = get_autoscaler_state()
    return autoscaler_state is AutoscalerState.ABSENT


def _get_total_capacity() -> ClusterCapacity:
    return ClusterCapacity(list(get_live_nodes().values()))


def _describe_resources(resources: Resources) -> str:
    """Return text such as `4 CPU, 1 GPU, 16 GB`."""
    parts = [f"{resources[name]:g} {name}" for name in ("CPU", "GPU") if resources.get(name)]
    if not parts:
        parts.append("no CPU")
    if resources.get("memory"):
        parts.append(f"{resources['memory'] / 1e9:.0f} GB")
    return ", ".join(parts)
