"""Prepare a build's regularization set once, and check that it shows none of the build's identities."""

from collections.abc import Callable, Mapping, Sequence
from itertools import batched
from typing import Any, NamedTuple

import numpy as np

from agespan.cluster.executor import Executor
from agespan.common.errors import InputError
from agespan.common.hashing import compute_file_sha256, compute_fingerprint
from agespan.common.storage.files import describe_os_error, remove_tree, write_bytes
from agespan.common.storage.listing import ListingCache
from agespan.common.storage.paths import StoragePath, get_file_size, is_subpath, map_concurrently, parse_path
from agespan.config.recipe import Recipe
from agespan.evaluation.labelled_age import LabelledAge
from agespan.manifests.build_state.detections import IdentityDetections, stack_mean_embeddings
from agespan.manifests.dataset import Dataset
from agespan.manifests.readers.age_sets import read_age_set
from agespan.manifests.readers.collection import PhotoCollection, escape_path
from agespan.synth.backends.registry import get_regularization_groups
from agespan.synth.jobs import RegularizationJob, get_latents_path, get_regularization_directory, read_regularization

# The image settings that the set depends on: recipe keys, then the hashes of models, which begin with their role.
_SETTING_PREFIXES = (
    *("seed", "engine", "threads", "regularization", "sample.groups", "sample.batch"),
    *(f"models.{role}" for role in ("generator", "detector", "matcher", "gate_matcher", "age")),
    *("generator", "safety_checker", "detector", "matcher", "gate_matcher", "age"),
)
_FILES_PER_HASH_JOB = 1000


class _FileDigest(NamedTuple):
    sha256: str
    size_bytes: int


class RegularizationSet:
    """The class images of each age group: the user's photos in `regularization.source`, or generated ones."""

    def __init__(self, recipe: Recipe, dataset: Dataset) -> None:
        self._settings = recipe.regularization
        self._dataset = dataset
        self.age_groups = get_regularization_groups(recipe)
        source = self._settings.source
        self._photos_by_group = read_age_set(source, self.age_groups, recipe.seed) if source else {}
        self._photos = [photo for photos in self._photos_by_group.values() for photo in photos]
        for photo in self._photos:
            if is_subpath(photo.path, dataset.root):
                raise InputError(f"{escape_path(photo.path)} lies inside --out, where the build would overwrite it.")

    def validate_and_hash_photos(self, subjects: PhotoCollection, executor: Executor) -> str | None:
        """Return a fingerprint of the user's photos and their ages, or None for a generated set.

        Raise InputError if a photo is a file of `subjects`, or is labelled with one of their names.
        """
        if not self._photos_by_group:
            return None
        digests = _hash_files(executor, [str(photo.path) for photo in self._photos])
        subject_names_by_hash = _hash_subject_files(subjects, {file.size_bytes for file in digests.values()}, executor)
        for photo in self._photos:
            sha256 = digests[str(photo.path)].sha256
            if sha256 in subject_names_by_hash:
                raise _make_overlap_error(photo.path, "is one of the photos of", subject_names_by_hash[sha256])
            # Two collections may both number their identities, so only a name without digits is evidence.
            if photo.identity in subjects.paths_by_name and not any(map(str.isdigit, photo.identity)):
                raise _make_overlap_error(photo.path, "is labelled as", photo.identity)
        return compute_fingerprint(
            {
                group: [(digests[str(photo.path)].sha256, photo.age) for photo in photos]
                for group, photos in self._photos_by_group.items()
            }
        )

    def prepare_latents(
        self,
        image_settings: Mapping[str, Any],
        cached_datasets: Sequence[Dataset],
        run_jobs: Callable[[list[RegularizationJob]], object],
    ) -> None:
        """Store each group's latents for `image_settings`, from one of `cached_datasets` or else through `run_jobs`."""
        settings = {key: value for key, value in image_settings.items() if key.startswith(_SETTING_PREFIXES)}
        marker_name = f".{compute_fingerprint(settings)}"
        directory = get_regularization_directory(self._dataset)
        if self.age_groups and not (directory / marker_name).exists():
            remove_tree(directory)
            write_bytes(directory / marker_name, b"")
            for cached_directory in map(get_regularization_directory, cached_datasets):
                if cached_directory != directory and (cached_directory / marker_name).exists():
                    _copy_directory(cached_directory, directory)
                    break

        jobs = []
        for group in self.age_groups:
            if not get_latents_path(self._dataset, group).exists():
                photo_paths = [photo.path for photo in self._photos_by_group.get(group, [])]
                jobs.append(RegularizationJob(group, photo_paths or None))
        run_jobs(jobs)

    def check_no_subject_faces(self, detections_by_name: Mapping[str, IdentityDetections]) -> None:
        """Raise InputError if one of the user's photos matches an identity at `regularization.same_person`."""
        if not self._photos_by_group:
            return
        names, subject_embeddings = stack_mean_embeddings(detections_by_name)
        for group, photos in self._photos_by_group.items():
            stored = read_regularization(self._dataset, group)
            scores = stored["embeddings"] @ subject_embeddings.T
            if scores.max() >= self._settings.same_person:
                face_index, name_index = np.unravel_index(scores.argmax(), scores.shape)
                evidence = f"matches (cosine {scores.max():.2f}, at or above regularization.same_person) the face of"
                raise _make_overlap_error(photos[stored["numbers"][face_index]].path, evidence, names[name_index])

    def read_labelled_ages(self) -> list[LabelledAge]:
        """Return the labelled and estimated age of each of the user's photos in use, to calibrate the estimator."""
        labelled_ages = []
        for group, photos in self._photos_by_group.items():
            stored = read_regularization(self._dataset, group)
            for estimated_age, photo_index in zip(stored["ages"], stored["numbers"], strict=True):
                labelled_ages.append(LabelledAge(group, photos[photo_index].age, float(estimated_age)))
        return labelled_ages


def _copy_directory(source: StoragePath, destination: StoragePath) -> None:
    for parts in ListingCache().list_files(source):
        write_bytes(destination.joinpath(*parts), source.joinpath(*parts).read_bytes())


def _hash_subject_files(subjects: PhotoCollection, sizes: set[int], executor: Executor) -> dict[str, str]:
    """Return the name for the SHA-256 of each file of `subjects`. Only files with one of `sizes` are read."""
    if subjects.layout == "recordio":
        return {}
    names_by_path = {
        path: name
        for name, paths in subjects.paths_by_name.items()
        for path in paths
        if subjects.listing.get_size(path) in sizes
    }
    return {file.sha256: names_by_path[path] for path, file in _hash_files(executor, list(names_by_path)).items()}


def _hash_files(executor: Executor, paths: list[str]) -> dict[str, _FileDigest]:
    if not paths:
        return {}
    batches = list(batched(paths, _FILES_PER_HASH_JOB))
    digests_by_path: dict[str, _FileDigest] = {}
    for batch, digests in executor.map_tasks("Reading regularization photos", _hash_file_batch, batches):
        digests_by_path.update(zip(batch, digests, strict=True))
    return digests_by_path


def _hash_file_batch(paths: tuple[str, ...]) -> list[_FileDigest]:
    return list(map_concurrently(_hash_file, map(parse_path, paths), parse_path(paths[0])))


def _hash_file(path: StoragePath) -> _FileDigest:
    try:
        return _FileDigest(compute_file_sha256(path), get_file_size(path))
    except (FileNotFoundError, PermissionError) as error:
        raise InputError(f"Cannot read {escape_path(path)}: {describe_os_error(error)}.") from None


def _make_overlap_error(path: StoragePath, evidence: str, name: str) -> InputError:
    return InputError(
        f"The regularization set shares an identity with the subjects: {escape_path(path)} {evidence} "
        f"'{escape_path(name)}'. Training would separate that identity from its own face. Remove it from either set."
    )
