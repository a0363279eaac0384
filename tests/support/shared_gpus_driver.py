"""A Ray job that trains on logical GPUs, and writes what it observed to DIRECTORY/observations.json.

    python -m tests.support.shared_gpus_driver DIRECTORY

The driver's node has two GPUs, of which another job reserves the first, and a second node has one. torch has no GPU,
so the selected device is only recorded, and the ranks use the gloo backend.
"""

import json
import logging
import os
import sys
from contextlib import contextmanager
from functools import partial
from logging.handlers import BufferingHandler
from pathlib import Path
from unittest.mock import patch

import ray
import torch
from ray._private.state import actors
from torch import distributed

from agespan import WorkError
from agespan.cluster import gpu_reservation, session, training
from agespan.cluster.capacity import get_free_capacity, get_local_node_selector
from agespan.cluster.training_launcher import TrainingLauncher, TrainingTask
from agespan.common.storage.lease import acquire_lease
from agespan.config.recipe import load_recipe
from tests.support.local_cluster import wait_until

_DRIVER_NODE_GPU_COUNT = 2
_CLUSTER_GPU_COUNT = 3
_SHORT_TIMEOUT_SECONDS = 0.5


def count_free_gpus():
    return sum(node.get("GPU", 0) for node in get_free_capacity().nodes)


def wait_for_free_gpus(expected_count):
    wait_until(lambda: count_free_gpus() == expected_count, timeout_seconds=30)


@contextmanager
def reserve_gpu(node_selector):
    """Reserve one GPU on a node that matches the label selector `node_selector`, as another job would."""
    free_count = count_free_gpus()
    placement_group = ray.util.placement_group([{"GPU": 1}], bundle_label_selector=[node_selector])
    wait_for_free_gpus(free_count - 1)
    yield
    ray.util.remove_placement_group(placement_group)
    wait_for_free_gpus(free_count)


def run_training(output_directory, training_loop, wait_seconds=120):
    """Run `training_loop`, and acquire the driver's GPU before and after it, as `finetune` does.

    Return whether the driver had a GPU, what it did with that GPU, and the loop's result or error message.
    """
    recipe = load_recipe("demo", {"device": "cuda", "cluster.wait": wait_seconds})
    launcher = TrainingLauncher(recipe.hardware, _DRIVER_NODE_GPU_COUNT, batch_size=8)
    task = TrainingTask(
        "Training",
        training_loop,
        completed_steps=0,
        total_steps=1,
        shard_paths=[],
        rendezvous_directory=output_directory,
    )
    events = []
    with (
        patch.object(torch.cuda, "set_device", lambda index: events.append(f"select GPU {index}")),
        acquire_lease(output_directory) as lease,
        launcher.driver_gpu.open_scope(lambda: events.append("unload models")),
    ):
        has_gpu = launcher.driver_gpu.acquire()
        try:
            result = launcher.run_training(task, lease)
        except WorkError as error:
            result = str(error)
        launcher.driver_gpu.acquire()
    return {"driver_has_gpu": has_gpu, "events": events, "result": result}


def train_in_driver(driver_process_id, worker_context):
    """Yield one step, and return where it ran."""
    yield 1
    return {
        "in_driver": os.getpid() == driver_process_id,
        "gpu": worker_context.use_gpu,
        "free_gpus": count_free_gpus(),
    }


def train_through_node_loss(directory, driver_node_id, worker_context):
    """Log two warnings, wait on the first attempt until a node is killed, yield one step, and return where it ran.

    The test kills the second node once `directory` has the file `started`, and then creates the file `killed`.
    """
    training_log = logging.getLogger("agespan.training")
    training_log.warning("Compilation failed")
    training_log.warning("Rank %d is slow", distributed.get_rank())
    distributed.barrier()
    is_restart = (directory / "killed").exists()
    if not is_restart:
        (directory / "started").touch()
        wait_until((directory / "killed").exists)
    distributed.barrier()
    yield 1
    [queue_actor] = [actor for actor in actors().values() if actor["ActorClassName"] == "_QueueActor"]
    return {
        "rank": distributed.get_rank(),
        "world_size": distributed.get_world_size(),
        "is_restart": is_restart,
        "assigned_gpu_count": len(ray.get_gpu_ids()),
        "queue_on_driver_node": queue_actor["Address"]["NodeID"] == driver_node_id,
    }


def observe_scenarios(directory):
    """Train with one, no and two free GPUs. Return each result of `run_training`, and the driver's warnings."""
    driver_node_selector = get_local_node_selector()
    other_node_selector = {label: f"!{value}" for label, value in driver_node_selector.items()}
    driver_loop = partial(train_in_driver, os.getpid())
    distributed_loop = partial(train_through_node_loss, directory, ray.get_runtime_context().get_node_id())
    log_buffer = BufferingHandler(capacity=1000)
    logging.getLogger("agespan").addHandler(log_buffer)

    observations = {}
    wait_for_free_gpus(_CLUSTER_GPU_COUNT)
    with reserve_gpu(driver_node_selector):
        with reserve_gpu(other_node_selector):
            observations["one_free"] = run_training(directory / "one", driver_loop)
            wait_for_free_gpus(1)
            with (
                reserve_gpu(driver_node_selector),
                patch.object(gpu_reservation, "_RESERVATION_TIMEOUT_SECONDS", _SHORT_TIMEOUT_SECONDS),
            ):
                observations["none_free"] = run_training(directory / "none", driver_loop, _SHORT_TIMEOUT_SECONDS)
        observations["two_free"] = run_training(directory / "two", distributed_loop)
        observations["warnings"] = [record.getMessage() for record in log_buffer.buffer]
        wait_for_free_gpus(2)
    return observations


def main():
    directory = Path(sys.argv[1])
    with session.connect_external_cluster(), patch.object(training, "_GPU_BACKEND", "gloo"):
        observations = observe_scenarios(directory)
        (directory / "observations.json").write_text(json.dumps(observations))


if __name__ == "__main__":
    main()
