"""Open the input of `finetune` and `evaluate`: a dataset, or a collection of real photos."""

from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Self

from agespan.common.errors import InputError
from agespan.common.hashing import compute_file_sha256, compute_fingerprint
from agespan.common.storage.output_directory import flatten_mapping
from agespan.common.storage.paths import (
    PathLikeOrUrl,
    StoragePath,
    is_subpath,
    map_concurrently,
    parse_path,
    resolve_path,
)
from agespan.config.recipe import Overrides, Recipe, load_recipe
from agespan.evaluation.aligner import FaceAligner
from agespan.evaluation.breakdowns import TableCells, select_columns
from agespan.evaluation.identity_overlap import IdentityTemplates, find_duplicate_identities
from agespan.manifests.audit.opening import open_audited_dataset
from agespan.manifests.build_state.store import BuildStateStore
from agespan.manifests.dataset import Dataset
from agespan.manifests.face_set import FaceSet
from agespan.manifests.formats.recordio import strip_record_offset
from agespan.manifests.readers.collection import PhotoCollection, PhotoSettings, escape_path, read_collection
from agespan.manifests.splits import assign_splits
from agespan.weights import resolver

# A dataset's recipe describes the photos and the machines of its build, so these keys are reset to their defaults.
_BUILD_SPECIFIC_DEFAULTS = {
    "workers": None,
    "cluster.gpu_share": 1,
    "photos.aligned": False,
    "photos.nested": False,
    "photos.layout": None,
}
_KEYS_FIXED_BY_BUILD = (
    "photos.people",
    "photos.min_photos",
    "split.test",
    "split.validation",
    "split.gallery",
    "split.protocol",
)
_DATASET_MARKER_FILES = ("dataset.json", "manifest.parquet", "dataset/dataset.json")


def load_source_recipe(source: PathLikeOrUrl, recipe: PathLikeOrUrl | None, overrides: Overrides | None) -> Recipe:
    """Load `recipe` with `overrides`. It defaults to the recipe of `source` if that is a dataset, else to `paper`.

    Raise InputError if an override changes how the identities of a dataset were selected or split.
    """
    if not _is_dataset(source):
        return load_recipe(recipe or "paper", overrides)
    dataset = Dataset.open(source)
    build_recipe = dataset.read_info().recipe
    build_values = dict(flatten_mapping(build_recipe))
    for key, value in flatten_mapping(overrides or {}):
        if key in _KEYS_FIXED_BY_BUILD and value != build_values[key]:
            raise InputError(f"{key} cannot change: the identities of {source} were selected and split by its build.")
    if recipe:
        return load_recipe(recipe, overrides)
    stored_recipe = dataset.recipe_path if dataset.recipe_path.exists() else build_recipe
    return load_recipe(stored_recipe, {**_BUILD_SPECIFIC_DEFAULTS, **(overrides or {})})


def check_model_specified(recipe: Recipe, role: str) -> None:
    """Raise InputError if the model `role` is the placeholder that a shared dataset has in place of a local path."""
    if Path(getattr(recipe.models, role).source).name == resolver.LOCAL_SOURCE:
        raise InputError(f"This dataset was built with a local {role} model. Name one: --set models.{role}=FILE.")


@dataclass(frozen=True)
class FaceSource:
    """A dataset or a photo collection. Opening one reads no photo and loads no model."""

    content: Dataset | PhotoCollection

    @classmethod
    def from_path(cls, path: PathLikeOrUrl, recipe: Recipe, *, is_additional: bool = False) -> Self:
        """Open `path`. Raise InputError for a dataset that fails its audit.

        The `photos` settings of `recipe` describe the primary source. With `is_additional`, only `nested` applies.
        """
        if _is_dataset(path):
            return cls(open_audited_dataset(path))
        settings = PhotoSettings(nested=recipe.photos.nested) if is_additional else recipe.photos
        return cls(read_collection(path, settings, recipe.seed))

    @property
    def dataset(self) -> Dataset | None:
        return self.content if isinstance(self.content, Dataset) else None

    @property
    def has_splits(self) -> bool:
        """Whether it is a dataset, or a table with a split column."""
        return isinstance(self.content, Dataset) or bool(self.content.splits_by_name)

    @property
    def name(self) -> str:
        return escape_path(self.content.root.name)

    def compute_fingerprint(self, recipe: Recipe) -> str:
        """Return a hash of the files and the settings that determine its faces."""
        if isinstance(self.content, Dataset):
            return self.content.compute_fingerprint()
        collection = self.content
        split_settings = recipe.split.model_dump()
        if collection.splits_by_name:
            split_settings["table"] = collection.splits_by_name
        return compute_fingerprint(
            _list_photo_hashes_and_ages(collection),
            split_settings,
            collection.is_aligned,
            collection.is_centred,
            recipe.models.detector.model_dump(),
        )

    def compute_settings_fingerprint(self, recipe: Recipe) -> str:
        """Return a hash of the settings that determine its faces, without the content of its files."""
        if isinstance(self.content, Dataset):
            return compute_fingerprint(self.content.has_real_photos)
        return compute_fingerprint(
            recipe.photos.model_dump(), recipe.split.model_dump(), recipe.models.detector.model_dump()
        )

    def read_cells(self) -> TableCells:
        """Return the cells of the extra table columns: by row key for a dataset, and by path for a collection."""
        if isinstance(self.content, Dataset):
            return BuildStateStore(self.content).read_extra_columns()
        return self.content.extra_columns_by_path

    def compute_columns_fingerprint(self, breakdown: Sequence[str]) -> str:
        """Return a hash of the cells of the columns in `breakdown`, which affect a report but not a matcher."""
        cells = select_columns(self.read_cells(), breakdown)
        return compute_fingerprint(cells if self.dataset else list(cells.values()))

    def read_identity_names(self) -> set[str]:
        if isinstance(self.content, Dataset):
            return {entry.name for entry in BuildStateStore(self.content).read_identities()}
        return {escape_path(name) for name in self.content.paths_by_name}

    def check_has_real_photos(self) -> None:
        """Raise InputError for a dataset whose real photos were removed."""
        if self.dataset and not self.dataset.has_real_photos:
            raise InputError(f"{self.content.root} has no real photos to match against.")

    def check_output_outside(self, output_directory: StoragePath) -> None:
        """Raise InputError if `output_directory` is inside the source."""
        if is_subpath(output_directory, self.content.root):
            raise InputError(
                f"{output_directory} lies inside {self.content.root}, and would become part of it. "
                "Choose another --out."
            )

    def check_split(self, recipe: Recipe) -> None:
        """Raise InputError if the file listing of a collection already shows that `recipe` cannot split it."""
        if isinstance(self.content, PhotoCollection):
            photo_counts = {name: len(paths) for name, paths in self.content.paths_by_name.items()}
            assign_splits(photo_counts, recipe.split, recipe.seed, [], requested_splits=self.content.splits_by_name)

    def load_all_splits(self, aligner: FaceAligner, recipe: Recipe) -> FaceSet:
        """Return the faces of every split. The identities of a collection are split as a build would split them."""
        if isinstance(self.content, Dataset):
            return FaceSet.from_dataset(self.content)
        all_faces = aligner.align_collection(self.content)
        get_name = all_faces.get_identity_name
        photo_counts = Counter(get_name(row.identity) for row in all_faces.rows if row.shard)
        faces = all_faces.filter_rows(lambda row: get_name(row.identity) in photo_counts)
        templates = IdentityTemplates.from_faces(faces, aligner.matcher)
        duplicate_names = [
            (templates.names[first_index], templates.names[second_index])
            for first_index, second_index in find_duplicate_identities(templates.mean_embeddings)
        ]
        entries = assign_splits(
            photo_counts, recipe.split, recipe.seed, [], duplicate_names, requested_splits=self.content.requested_splits
        )
        split_by_name = {entry.name: entry.split for entry in entries}
        return replace(faces, rows=[replace(row, split=split_by_name[get_name(row.identity)]) for row in faces.rows])

    def load_split(self, aligner: FaceAligner, split: str) -> FaceSet:
        """Return the faces of `split`. For a collection, that is every identity that its table assigns no other."""
        if isinstance(self.content, Dataset):
            return FaceSet.from_dataset(self.content).select_split(split)
        collection = self.content
        paths_by_name = {
            name: paths
            for name, paths in collection.paths_by_name.items()
            if collection.splits_by_name.get(name, split) == split
        }
        if not paths_by_name:
            raise InputError(f"The split column of {self.name} assigns no identity to {split}.")
        return aligner.align_collection(replace(collection, paths_by_name=paths_by_name))


def _is_dataset(path: PathLikeOrUrl) -> bool:
    """Return whether `path` is a dataset, part of one or its parent, whose files must not be read as photos."""
    root = resolve_path(path)
    return any((root / name).is_file() for name in _DATASET_MARKER_FILES)


def _list_photo_hashes_and_ages(collection: PhotoCollection) -> dict[str, list[tuple[str | None, float | None]]]:
    """Return the file hash and the labelled age of each photo, by identity name."""
    hash_file_once = cache(_hash_readable_file)

    def hash_photos(paths: list[str]) -> Iterable[str | None]:
        files = map(strip_record_offset, paths)
        if collection.layout == "recordio":  # Concurrent threads would each miss the cache and download the one file.
            return map(hash_file_once, files)
        return map_concurrently(_hash_readable_file, files, storage_path=collection.root)

    return {
        name: list(zip(hash_photos(paths), map(collection.ages_by_path.get, paths), strict=True))
        for name, paths in collection.paths_by_name.items()
    }


def _hash_readable_file(path: str) -> str | None:
    """Return the SHA-256 of `path`, or None for a missing or unreadable photo, which is skipped."""
    with suppress(FileNotFoundError, PermissionError):
        return compute_file_sha256(parse_path(path))
    return None
