"""Create a worker on a node with the same models as the driver, and skip the jobs that are already complete."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from agespan.config.recipe import Recipe
from agespan.manifests.build_state.store import BuildStateStore
from agespan.manifests.dataset import Dataset
from agespan.synth.backends.registry import resolve_build_models
from agespan.synth.jobs import IdentityJob, JobResult, WorkerConfig
from agespan.weights import resolver


@dataclass(frozen=True)
class WorkerFactory:
    """A picklable function that the executor calls once in each worker process."""

    start_worker: Callable[[WorkerConfig], Any]
    recipe: Recipe
    dataset: Dataset
    driver_models: Mapping[str, resolver.LocalModel]
    """The models as the driver resolved them on its machine, by role."""
    use_gpu: bool
    thread_count: int
    is_local: bool
    """Whether workers run on the driver's machine, and so can read `driver_models`."""

    def __call__(self, oom_level: int) -> Any:
        """Return the result of `start_worker` on this node. Raise InputError if a model differs from the driver's."""
        node_models = self.driver_models if self.is_local else self._resolve_node_models()
        model_paths = {role: str(model.path) for role, model in node_models.items()}
        config = WorkerConfig(self.recipe, self.dataset, model_paths, self.use_gpu, self.thread_count, oom_level)
        return self.start_worker(config)

    def _resolve_node_models(self) -> Mapping[str, resolver.LocalModel]:
        """Download the models to this node, and compare their hashes with the driver's."""
        if self.use_gpu:
            from agespan.torch_utils.devices import check_gpu_supported  # The driver need not import torch.

            check_gpu_supported()  # Fail before any download.
        node_models = resolve_build_models(self.recipe)
        for role, driver_model in self.driver_models.items():
            node_sha256 = node_models[role].info.sha256 if role in node_models else None
            resolver.check_same_model(role, node_sha256, driver_model.info.sha256, driver_model.path)
        return node_models


def run_unrecorded_jobs(
    task: Callable[[Any, list[IdentityJob]], list[JobResult]],
    store: BuildStateStore | None,
    worker: Any,
    jobs: list[IdentityJob],
) -> list[JobResult]:
    """Return a result for each of `jobs`, running `task` only on those without a completed record in `store`.

    A driver may crash before it receives a result, or lose its journal. Without a `store`, all jobs run.
    """
    records = [store.read_completed_record(job.identity, job.fingerprint) if store else None for job in jobs]
    new_jobs = [job for job, record in zip(jobs, records, strict=True) if not record]
    new_results = iter(task(worker, new_jobs) if new_jobs else ())
    return [JobResult(record.to_summary(), None) if record else next(new_results) for record in records]
