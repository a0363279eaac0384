"""Create a job's manifest rows before its images exist. No model is needed, so the driver can record a failure."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

from agespan.common.hashing import derive_seed
from agespan.config.recipe import Recipe
from agespan.manifests.age_groups import AgeTarget
from agespan.manifests.build_state.detections import FaceDetection
from agespan.manifests.schema import ManifestRow, Role, Split
from agespan.synth.backends.registry import get_backend_spec
from agespan.synth.jobs import IdentityJob


@dataclass(frozen=True)
class RowPlanner:
    """Assigns the keys, roles and seeds of the rows of `job`. Workers fill in the scores and hashes."""

    job: IdentityJob
    recipe: Recipe

    @property
    def identity_seed(self) -> int:
        return self.job.derive_identity_seed(self.recipe.seed)

    def make_photo_rows(self) -> list[tuple[ManifestRow, FaceDetection]]:
        """Return a row for each real photo, paired with that photo. Source photos precede gallery photos."""
        job = self.job
        rows_and_photos = []
        for index, (key, photo) in enumerate(job.get_real_photos().items()):
            role: Role = "source" if index < len(job.source_photos) else "gallery"
            row = ManifestRow(key, job.identity, job.split, "real", role, labelled_age=photo.age)
            rows_and_photos.append((row, photo))
        return rows_and_photos

    def make_sample_row(self, target: AgeTarget, sample_index: int) -> ManifestRow:
        """Return the row of the generated image at `sample_index` among those for `target`."""
        job = self.job
        row = ManifestRow(
            key=job.make_row_key(target.name, sample_index),
            identity=job.identity,
            split=job.split,
            kind="synthetic",
            role="sample" if job.split == "train" else "probe",
            group=target.group,
            target_age=target.age,
            exact_age=target.years is not None,
            seed=derive_seed(self.identity_seed, target.name, sample_index),
        )
        return get_backend_spec(self.recipe.engine).fill_sample_row(self.recipe, job, row, target, sample_index)

    def make_failed_sample_rows(self, reason: str) -> list[ManifestRow]:
        """Return every quota's rows, rejected for `reason`, so that evaluation counts them as failures to acquire."""
        return [
            replace(self.make_sample_row(target, sample_index), reason=reason)
            for target, quota in self.recipe.sample.get_quotas(self.job.split).items()
            for sample_index in range(quota)
        ]

    def make_failed_job_rows(self, reason: str) -> list[ManifestRow]:
        """Return the rows of all real and generated images, rejected for `reason`."""
        photo_rows = [replace(row, reason=reason) for row, _ in self.make_photo_rows()]
        return photo_rows + self.make_failed_sample_rows(reason)

    def make_missing_sample_rows(self, generated_rows: Sequence[ManifestRow]) -> list[ManifestRow]:
        """Return the rows to generate after `generated_rows`."""
        rows = [*(row for row, _ in self.make_photo_rows()), *generated_rows]
        return [self.make_sample_row(*sample) for sample in list_missing_samples(self.recipe, self.job.split, rows)]


def list_missing_samples(recipe: Recipe, split: Split, rows: Sequence[ManifestRow]) -> list[tuple[AgeTarget, int]]:
    """Return the target and the index of each image that an identity with `rows` generates in its next round.

    Only the training split replaces rejected images. The rows of lower quotas are always the first ones of higher
    quotas, so an extension ends with the rows of a new build.
    """
    source_count = len([row for row in rows if row.role == "source"][: recipe.personalize.photos])
    attempt_counts = Counter[AgeTarget]()
    filled_counts = Counter[AgeTarget]()
    for row in rows:
        if row.kind == "real":
            continue
        attempt_counts[row.target] += 1
        # Another attempt at an edit that copies its photo would do the same.
        is_retry_redundant = row.is_unchanged and (source_count == 1 or not row.target.age)
        if not row.reason or is_retry_redundant:
            filled_counts[row.target] += 1

    attempts_per_image = recipe.sample.tries if split == "train" else 1
    samples = []
    for target, quota in recipe.sample.get_quotas(split).items():
        missing_count = quota - filled_counts[target]
        remaining_attempts = quota * attempts_per_image - attempt_counts[target]
        for offset in range(min(missing_count, remaining_attempts)):
            samples.append((target, attempt_counts[target] + offset))
    return samples
