"""Turn detected faces into identity jobs: number and split the identities, and hold out their gallery photos."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from agespan.common.gc_control import pause_gc
from agespan.common.hashing import derive_seed
from agespan.config.recipe import Recipe
from agespan.manifests.build_state.detections import IdentityDetections, stack_mean_embeddings
from agespan.manifests.build_state.reconciliation import Reconciliation
from agespan.manifests.schema import Split
from agespan.manifests.splits import IdentityEntry, assign_splits
from agespan.synth.jobs import IdentityJob, compute_job_fingerprint

_OUTLIER_SKIP_REASON = "looks like someone else"


@pause_gc()
def assign_identities(
    photo_counts: Mapping[str, int],
    reconciliation: Reconciliation,
    placeholders: Sequence[IdentityEntry],
    recipe: Recipe,
    detections_by_name: Mapping[str, IdentityDetections],
    requested_splits: Mapping[str, Split],
) -> list[IdentityEntry]:
    """Number and split the names in `photo_counts` that `reconciliation` did not match to an identity."""
    stored_entries = reconciliation.identity_entries
    return assign_splits(
        dict(photo_counts),
        recipe.split,
        recipe.seed,
        stored_entries,
        _find_duplicate_names(detections_by_name, stored_entries),
        training_names=reconciliation.training_names,
        placeholders=placeholders,
        requested_splits=requested_splits,
    )


def _find_duplicate_names(
    detections_by_name: Mapping[str, IdentityDetections], stored_entries: Sequence[IdentityEntry]
) -> list[tuple[str, str]]:
    """Return pairs of names whose faces match. Only new names are queried, so a resumed build searches nothing."""
    new_names = {name for name, detections in detections_by_name.items() if detections.mean_embedding}
    new_names -= {entry.name for entry in stored_entries}
    if not new_names:
        return []
    from agespan.evaluation.identity_overlap import find_duplicate_identities  # It loads onnxruntime.

    names, embeddings = stack_mean_embeddings(detections_by_name)
    query_indices = [index for index, name in enumerate(names) if name in new_names]
    return [(names[first], names[second]) for first, second in find_duplicate_identities(embeddings, query_indices)]


@dataclass(frozen=True)
class JobPlanner:
    """Creates identity jobs on demand, since a resumed build needs few of them."""

    identities: Sequence[IdentityEntry]
    detections_by_name: Mapping[str, IdentityDetections]
    """It lacks any identity whose photos this command could not read."""
    ages_by_path: Mapping[str, float]
    recipe: Recipe
    build_fingerprints: Sequence[str]
    """One for each version of the recipe, oldest first."""

    def iter_identities_with_detections(self) -> Iterator[IdentityEntry]:
        return (entry for entry in self.identities if entry.name in self.detections_by_name)

    def compute_fingerprint(self, entry: IdentityEntry) -> str:
        """Return the fingerprint of the job of `entry`, without the cost of creating the job."""
        return self._compute_job_fingerprint(entry, self.build_fingerprints[-1])

    def has_same_photos(self, entry: IdentityEntry, fingerprint: str) -> bool:
        """Return whether `fingerprint` is that of the job of `entry`, now or before an extension."""
        return any(self._compute_job_fingerprint(entry, build) == fingerprint for build in self.build_fingerprints)

    def _compute_job_fingerprint(self, entry: IdentityEntry, build_fingerprint: str) -> str:
        detections = self._get_usable_detections(entry)
        photos = zip(detections.pixel_hashes, map(self.ages_by_path.get, detections.paths), strict=True)
        return compute_job_fingerprint(build_fingerprint, entry.identity, entry.split, photos)

    def create_job(self, entry: IdentityEntry) -> IdentityJob:
        """Divide the photos of `entry` into source and gallery photos, in a seeded order that ignores file names."""
        faces = self._get_usable_detections(entry).face_detections
        photos = [face._replace(age=self.ages_by_path.get(face.path)) for face in faces]
        photos.sort(key=lambda photo: derive_seed(self.recipe.seed, "gallery", photo.pixel_hash))
        gallery_indices = set(self.recipe.split.select_gallery_indices(entry.split, [photo.age for photo in photos]))
        source_photos = [photo for index, photo in enumerate(photos) if index not in gallery_indices]
        gallery_photos = [photo for index, photo in enumerate(photos) if index in gallery_indices]
        *earlier_fingerprints, build_fingerprint = self.build_fingerprints
        return IdentityJob(
            entry.identity, entry.split, source_photos, gallery_photos, build_fingerprint, tuple(earlier_fingerprints)
        )

    def iter_held_out_jobs(self) -> Iterator[IdentityJob]:
        """Yield the jobs of the validation and test identities."""
        for entry in self.iter_identities_with_detections():
            if entry.split != "train":
                yield self.create_job(entry)

    def iter_photo_keys(self) -> Iterator[tuple[str, str]]:
        """Yield the path and the manifest key of each photo in use."""
        for entry in self.iter_identities_with_detections():
            for key, photo in self.create_job(entry).get_real_photos().items():
                yield photo.path, key

    def get_skip_reasons(self) -> dict[str, str]:
        """Return the reason for each photo that was read but is not used, by path."""
        detections_by_name = dict(self.detections_by_name)
        for entry in self.iter_identities_with_detections():
            detections_by_name[entry.name] = self._get_usable_detections(entry)
        skip_reasons: dict[str, str] = {}
        for detections in detections_by_name.values():
            skip_reasons |= detections.skip_reasons_by_path
        return skip_reasons

    def _get_usable_detections(self, entry: IdentityEntry) -> IdentityDetections:
        """Apply `photos.drop_strangers` to a training identity.

        Held-out identities keep their outliers: a childhood photo looks like one, and is what a test is for.
        """
        detections = self.detections_by_name[entry.name]
        outlier_paths = detections.outlier_paths
        drops_outliers = self.recipe.photos.drop_strangers and entry.split == "train"
        if not (drops_outliers and 0 < len(outlier_paths) < len(detections.paths)):
            return detections
        outlier_hashes = {face.face_hash for face in detections.face_detections if face.path in outlier_paths}
        return detections.exclude_faces(outlier_hashes, _OUTLIER_SKIP_REASON)
