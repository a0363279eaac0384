"""The values that the stages of a build pass to each other."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from agespan.cluster.executor import Executor, ModelWorkers
from agespan.common.hashing import compute_fingerprint
from agespan.common.storage.lease import Lease
from agespan.evaluation.labelled_age import LabelledAge
from agespan.manifests.dataset import Dataset
from agespan.manifests.schema import DatasetInfo
from agespan.synth.driver.job_planner import JobPlanner
from agespan.synth.driver.status_tracker import StatusTracker
from agespan.synth.results import BuildReport
from agespan.weights.resolver import METRIC_MODEL_ROLES, LocalModel

type ReportWriter = Callable[[Dataset, DatasetInfo, Mapping[str, str], Sequence[LabelledAge], str | None], BuildReport]
"""Writes a dataset's reports, given the reason for each skipped file, real faces of known age, and any warning."""


class BuildTasks(Protocol):
    """The functions that a build runs on its workers. `agespan.synth.worker.tasks` implements and documents them."""

    def start_worker(self, config: Any, /) -> Any: ...
    def detect_identity_faces(self, worker: Any, job: Any, /) -> Any: ...
    def check_photos(self, worker: Any, job: Any, /) -> None: ...
    def prepare_regularization(self, worker: Any, job: Any, /) -> None: ...
    def build_identities(self, worker: Any, jobs: Any, /, workload: Any, shared_jobs: Any = ...) -> Any: ...
    def check_scorers(self, worker: Any, job: None, /) -> None: ...
    def compute_dataset_metrics(self, worker: Any, job: None, /) -> Any: ...


@dataclass(frozen=True)
class ResolvedModels:
    """A build's models as local files, and the workers that will load them."""

    models_by_role: Mapping[str, LocalModel]
    dataset_info: DatasetInfo
    """The `dataset.json` of the unfinished dataset: its recipe and its models' hashes."""
    workers: ModelWorkers
    tasks: BuildTasks

    @property
    def executor(self) -> Executor:
        return self.workers.executor

    def compute_models_fingerprint(self) -> str:
        return compute_fingerprint({role: model.info.sha256 for role, model in self.models_by_role.items()})

    def load_models(self) -> None:
        """Load every model on the workers, and raise for any that is unusable."""
        self.workers.load_models()
        if self.models_by_role.keys() & METRIC_MODEL_ROLES:
            self.workers.map_or_raise("Checking the measuring models", self.tasks.check_scorers, [None])


@dataclass(frozen=True)
class BuildPlan:
    """The identities of a build with their faces and splits, and the lease on its dataset."""

    models: ResolvedModels
    lease: Lease
    status_tracker: StatusTracker
    job_planner: JobPlanner
    read_errors_by_name: Mapping[str, str]
    """The identities whose face detection job failed."""
    skip_reasons_by_path: Mapping[str, str]
    replaces_stored_build: bool

    def stop_workers(self, next_stage: str) -> None:
        """Release the workers but keep the lease, and show `next_stage` in the build's status."""
        self.models.executor.stop_workers()
        self.models.executor.start_stage(next_stage)
        self.status_tracker.save_status()
