"""The messages between the driver and its workers: picklable jobs, results and configuration."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import safetensors.numpy
from numpy.typing import NDArray

from agespan.common.hashing import compute_fingerprint, derive_seed
from agespan.common.storage.paths import StoragePath
from agespan.config.recipe import Recipe
from agespan.config.synthesis import ModelsByRole
from agespan.manifests.build_state.detections import FaceDetection
from agespan.manifests.build_state.store import JobSummary
from agespan.manifests.dataset import Dataset
from agespan.manifests.schema import Split, get_key_prefix

_JOB_FINGERPRINT_LENGTH = 32


@dataclass(frozen=True)
class WorkerConfig:
    """Everything that a worker needs to load its models and run the jobs of one build."""

    recipe: Recipe
    dataset: Dataset
    model_paths: Mapping[str, str]
    """The local path of each model that the build uses, by role."""
    use_gpu: bool
    thread_count: int
    oom_level: int = 0
    """The number of out-of-memory errors on this node so far. Each halves the batch sizes."""

    @property
    def local_models(self) -> ModelsByRole:
        """The recipe's `models`, with `model_paths` as their sources."""
        return self.recipe.models.replace_sources(self.model_paths)


class Workload(NamedTuple):
    """The work that one worker can expect. It determines the identity batch size, and whether to compile."""

    identity_count: int = 1
    """The identities for this worker in the whole build."""
    jobs_per_call: int = 1


class JobResult(NamedTuple):
    """A worker's result for one `IdentityJob`."""

    summary: JobSummary
    stage_seconds: dict[str, float] | None
    """The seconds spent in each stage, or None if an earlier command had completed the job."""
    execution_paths: Mapping[str, str] = {}
    """The result of `Worker.get_execution_paths`."""


@dataclass(frozen=True)
class DetectionJob:
    """A request to detect the faces in one identity's photos."""

    job_index: int
    paths: list[str]
    """The photos that the driver could open."""
    is_aligned: bool = False
    is_centered: bool = False


@dataclass(frozen=True)
class PhotoCheckJob:
    """A request to check the alignment and the identity labels of a sample of a photo collection."""

    source: str
    """The collection's name in error messages."""
    photos_by_name: dict[str, list[FaceDetection]]
    aligned_photos: list[FaceDetection]
    """Empty unless the collection is read as aligned crops."""


@dataclass(frozen=True)
class IdentityJob:
    """A request to generate, score and store all images of one identity."""

    identity: int
    split: Split
    source_photos: list[FaceDetection]
    """The photos that a backend may train on or edit."""
    gallery_photos: list[FaceDetection]
    """The photos that are held out for evaluation."""
    build_fingerprint: str
    """The hash of the recipe and the models."""
    earlier_build_fingerprints: tuple[str, ...] = ()
    """`build_fingerprint` before each extension of the dataset, oldest first."""

    @property
    def fingerprint(self) -> str:
        """The hash of all inputs that determine the job's images."""
        return self._compute_fingerprint(self.build_fingerprint)

    @property
    def earlier_fingerprints(self) -> list[str]:
        """The fingerprints of the jobs that this one extends. Their rows are a subset of its own."""
        return list(map(self._compute_fingerprint, self.earlier_build_fingerprints))

    @property
    def training_fingerprint(self) -> str:
        """The job's fingerprint before any extension, since none of them changes the training."""
        return [*self.earlier_fingerprints, self.fingerprint][0]

    def _compute_fingerprint(self, build_fingerprint: str) -> str:
        photos = [(photo.pixel_hash, photo.age) for photo in self.source_photos + self.gallery_photos]
        return compute_job_fingerprint(build_fingerprint, self.identity, self.split, photos)

    def derive_identity_seed(self, run_seed: int) -> int:
        """Return a seed that depends only on `run_seed` and the pixels of the source photos.

        The identity's number depends on the rest of the collection, and its name could be recovered from a seed.
        """
        return derive_seed(run_seed, [photo.pixel_hash for photo in self.source_photos])

    def make_row_key(self, series: str, index: int) -> str:
        """Return the manifest key of the image at `index` in `series`, which is `real` or an age target's name."""
        return f"{get_key_prefix(self.identity)}{series}_{index:03d}"

    def get_real_photos(self) -> dict[str, FaceDetection]:
        """Return the source photos and then the gallery photos, by manifest key."""
        photos = self.source_photos + self.gallery_photos
        return {self.make_row_key("real", index): photo for index, photo in enumerate(photos)}


@dataclass(frozen=True)
class SharedJobs:
    """The jobs of another build with the same training. A worker that has trained an identity also runs these."""

    dataset: Dataset
    start_worker: Callable[[int], Any]
    """That build's `WorkerFactory`."""
    jobs: Sequence[IdentityJob]


def compute_job_fingerprint(
    build_fingerprint: str, identity: int, split: Split, photos: Iterable[tuple[str, float | None]]
) -> str:
    """Return the fingerprint of an `IdentityJob`. `photos` has each photo's pixel hash and age label.

    `photos` may be in any order, because the arguments determine the job's order and which photos it holds out.
    """
    return compute_fingerprint(build_fingerprint, identity, split, sorted(photos))[:_JOB_FINGERPRINT_LENGTH]


@dataclass(frozen=True)
class RegularizationJob:
    """A request to prepare the regularization set of one age group."""

    group: str
    photos: list[StoragePath] | None
    """The user's candidate photos, or None to generate images with the base model."""


def get_regularization_directory(dataset: Dataset) -> StoragePath:
    return dataset.private_directory / "regularization"


def get_latents_path(dataset: Dataset, group: str) -> StoragePath:
    return get_regularization_directory(dataset) / f"{group}.safetensors"


def read_regularization(dataset: Dataset, group: str) -> dict[str, NDArray[Any]]:
    """Return the arrays that the `RegularizationJob` of `group` wrote.

    There are always `latents`. The user's photos also have `embeddings`, `signatures`, `ages` and `numbers`, which
    are their indices in the job's `photos`.
    """
    return safetensors.numpy.load(get_latents_path(dataset, group).read_bytes())
