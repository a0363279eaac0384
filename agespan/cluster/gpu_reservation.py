"""Reserve a GPU of the driver's node, so that Ray assigns it to no other job."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import ray
from ray._private.ray_constants import KV_NAMESPACE_JOB
from ray._private.runtime_env.constants import RAY_JOB_CONFIG_JSON_ENV_VAR
from ray.dashboard.modules.job.common import JOB_ID_METADATA_KEY, JobInfoStorageClient
from ray.experimental.internal_kv import _internal_kv_get
from ray.util import placement_group, remove_placement_group
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from agespan.cluster.capacity import get_live_nodes, get_local_node_selector

# Long enough for Ray to reclaim the GPUs of workers that have just been stopped.
_RESERVATION_TIMEOUT_SECONDS = 5


@contextmanager
def reserve_local_gpu() -> Iterator[str | None]:
    """Yield the reserved GPU's id as `CUDA_VISIBLE_DEVICES` would list it, or None if the node has no free GPU.

    Ray ends the reservation if the driver dies.
    """
    local_resources = get_live_nodes()[ray.get_runtime_context().get_node_id()]
    if not local_resources.get("GPU"):
        yield None
        return
    group = placement_group([{"GPU": 1}], bundle_label_selector=[get_local_node_selector()])
    try:
        if group.wait(_RESERVATION_TIMEOUT_SECONDS):
            task: Any = ray.remote(num_cpus=0, num_gpus=1)(_get_assigned_gpu_id)
            gpu_id_ref = task.options(scheduling_strategy=PlacementGroupSchedulingStrategy(group)).remote()
            yield ray.get(gpu_id_ref)
            return
    finally:
        remove_placement_group(group)
    yield None  # The group is removed first, since a pending one would take the next GPU that becomes free.


def has_inherited_gpu() -> bool:
    """Return whether Ray has assigned this process a GPU: as a task, an actor or a job's entrypoint."""
    if ray.get_runtime_context().worker.mode == ray.WORKER_MODE:
        return bool(ray.get_gpu_ids())
    job_config = json.loads(os.environ.get(RAY_JOB_CONFIG_JSON_ENV_VAR, "{}"))
    submission_id = job_config.get("metadata", {}).get(JOB_ID_METADATA_KEY)
    if not submission_id:
        return False
    job_key = JobInfoStorageClient.JOB_DATA_KEY.format(job_id=submission_id)
    job_info = json.loads(_internal_kv_get(job_key, namespace=KV_NAMESPACE_JOB) or "{}")
    return bool(job_info.get("entrypoint_num_gpus"))


def _get_assigned_gpu_id() -> str:
    return str(ray.get_gpu_ids()[0])
