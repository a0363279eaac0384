"""The CPU workers of each preset."""

from functools import partial

import pytest

from agespan import InputError
from agespan.cluster import placement
from agespan.cluster.capacity import ClusterCapacity, ResourceRequest
from agespan.cluster.placement import PlacementPlanner, PoolPlacement
from agespan.config.recipe import load_recipe
from agespan.synth.driver.placement import get_cpu_worker_memory_bytes

GPU_MACHINE = {"CPU": 16, "GPU": 4, "memory": 64e9}


def plan_pool(recipe, local_resources):
    planner = PlacementPlanner(recipe.hardware, local_resources)
    return planner.plan_pool(partial(get_cpu_worker_memory_bytes, recipe))


def test_demo_generator_needs_3_gb_per_worker():
    assert get_cpu_worker_memory_bytes(load_recipe("demo")) == 3e9


def test_demo_has_one_worker_per_core():
    assert plan_pool(load_recipe("demo"), GPU_MACHINE).max_workers == 16


def test_full_size_generator_has_one_cpu_worker_in_64_gb():
    expected = PoolPlacement(ResourceRequest(1), thread_count=1, max_workers=1, initial_worker_count=1)
    assert plan_pool(load_recipe("paper", {"device": "cpu"}), GPU_MACHINE) == expected


def test_full_size_generator_is_rejected_on_a_cluster_without_gpus(monkeypatch):
    monkeypatch.setattr(placement, "wait_for_capacity", lambda *_: ClusterCapacity([{"memory": 8e9}, {"CPU": 64}]))
    with pytest.raises(InputError, match="There is no GPU"):
        plan_pool(load_recipe("paper"), local_resources=None)
