"""The size and the resources of a build's worker pool."""

import pytest

from agespan import InputError
from agespan.cluster import placement
from agespan.cluster.capacity import ClusterCapacity, ResourceRequest
from agespan.cluster.placement import PlacementPlanner, PoolPlacement
from agespan.config.recipe import load_recipe

HEAD_NODE = {"memory": 8e9}
GPU_NODE = {"CPU": 16, "GPU": 4, "memory": 64e9}
CPU_WORKER_BYTES = 3e9


def plan_pool(overrides, local_resources=None, *, resuming=False):
    """Plan the pool of the default recipe with `overrides`. Without `local_resources`, it is on a cluster."""
    hardware = load_recipe("paper", overrides).hardware
    return PlacementPlanner(hardware, local_resources, resuming=resuming).plan_pool(lambda: CPU_WORKER_BYTES)


def mock_cluster(monkeypatch, worker_nodes, *, is_fixed_size=True):
    """Make the planner see a cluster of HEAD_NODE and `worker_nodes`."""
    monkeypatch.setattr(placement, "wait_for_capacity", lambda *_: ClusterCapacity([HEAD_NODE, *worker_nodes]))
    monkeypatch.setattr(placement, "is_fixed_size_cluster", lambda: is_fixed_size)


class TestLocalMachine:
    def test_each_gpu_has_one_worker(self):
        expected = PoolPlacement(ResourceRequest(1, 1), thread_count=4, max_workers=4, initial_worker_count=4)
        assert plan_pool({}, GPU_NODE) == expected

    def test_gpu_share_divides_each_gpu_between_workers(self):
        expected = PoolPlacement(ResourceRequest(1, 0.4), thread_count=2, max_workers=8, initial_worker_count=8)
        assert plan_pool({"cluster.gpu_share": 0.4}, GPU_NODE) == expected

    def test_cores_limit_the_cpu_workers(self):
        assert plan_pool({"device": "cpu"}, GPU_NODE).max_workers == 16

    def test_memory_limits_the_cpu_workers(self):
        assert plan_pool({"device": "cpu"}, GPU_NODE | {"memory": 8e9}).max_workers == 2

    def test_more_workers_than_gpus_are_rejected(self):
        with pytest.raises(InputError, match="5 workers need 1 GPU each"):
            plan_pool({"workers": 5}, GPU_NODE)


class TestCluster:
    def test_smallest_node_limits_the_threads_of_gpu_workers(self, monkeypatch):
        mock_cluster(monkeypatch, [GPU_NODE, {"CPU": 2, "GPU": 1}])
        expected = PoolPlacement(ResourceRequest(1, 1), thread_count=2, max_workers=None, initial_worker_count=5)
        assert plan_pool({}) == expected

    def test_cpu_worker_reserves_its_memory(self, monkeypatch):
        mock_cluster(monkeypatch, [GPU_NODE])
        assert plan_pool({"device": "cpu"}).resource_request == ResourceRequest(1, memory_bytes=CPU_WORKER_BYTES)

    def test_cpu_worker_reserves_at_most_the_memory_of_the_largest_eligible_node(self, monkeypatch):
        mock_cluster(monkeypatch, [{"CPU": 2, "memory": 2e9}])
        assert plan_pool({"device": "cpu"}).resource_request == ResourceRequest(1, memory_bytes=2e9)

    def test_worker_that_fits_no_node_is_rejected(self, monkeypatch):
        mock_cluster(monkeypatch, [GPU_NODE])
        with pytest.raises(InputError, match=r"needs 17 CPU, .* The nodes have: 16 CPU, 4 GPU, 64 GB; no CPU, 8 GB"):
            plan_pool({"device": "cpu", "threads": 17})

    def test_new_build_may_not_exceed_a_fixed_size_cluster(self, monkeypatch):
        mock_cluster(monkeypatch, [GPU_NODE, GPU_NODE])
        with pytest.raises(InputError, match="capacity for 8"):
            plan_pool({"workers": 9})

    def test_resumed_build_may_exceed_a_fixed_size_cluster(self, monkeypatch):
        mock_cluster(monkeypatch, [GPU_NODE, GPU_NODE])
        assert plan_pool({"workers": 9}, resuming=True).max_workers == 9

    def test_new_build_may_exceed_an_autoscaling_cluster(self, monkeypatch):
        mock_cluster(monkeypatch, [GPU_NODE], is_fixed_size=False)
        assert plan_pool({"workers": 9}).max_workers == 9
