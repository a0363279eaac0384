"""Read a photo collection in any supported layout, and select the identities to use. No photo is decoded."""

import logging
import os
from collections.abc import Container, Iterable, Mapping
from dataclasses import dataclass, field, replace

from pydantic import PositiveInt, field_validator

from agespan.common.errors import InputError
from agespan.common.gc_control import pause_gc
from agespan.common.grouping import group_by
from agespan.common.hashing import derive_seed
from agespan.common.settings import Settings
from agespan.common.storage.listing import ListingCache
from agespan.common.storage.paths import PathLikeOrUrl, StoragePath
from agespan.manifests.formats.recordio import RecordVersionCache
from agespan.manifests.readers.layout_detection import detect_layout
from agespan.manifests.readers.layouts import LAYOUTS
from agespan.manifests.readers.layouts.base import CollectionRoot, LayoutResult, has_image_suffix
from agespan.manifests.readers.layouts.calfw import CALFW_PAIR_FILE_NAMES
from agespan.manifests.readers.layouts.celeba import CELEBA_ANNOTATION_DIRECTORY_NAME, CELEBA_IDENTITY_FILE_NAME
from agespan.manifests.readers.photo_tables import UNSUPPORTED_TYPE_REASON, resolve_source_path
from agespan.manifests.schema import Split

log = logging.getLogger(__name__)

NO_IDENTITY_DIRECTORY_REASON = "not in a person's folder"


class PhotoSettings(Settings):
    """The `photos` section of a recipe."""

    layout: str | None = None
    """A key of `LAYOUTS`. None detects the layout."""
    people: PositiveInt | None = None
    """The size of a seeded subset of the identities. None uses all."""
    min_photos: PositiveInt = 1
    """Identities with fewer photos are excluded."""
    aligned: bool = False
    """Whether the photos are aligned ArcFace crops."""
    nested: bool = False
    """Whether each top-level directory is one identity, regardless of its subdirectories."""
    drop_strangers: bool = False
    """Whether to exclude outliers: photos that do not match the other photos of their identity."""
    verify: bool = True
    """Whether to check the labels and the alignment on a sample of the photos."""

    @field_validator("layout")
    @classmethod
    def _normalize_layout(cls, layout: str | None) -> str | None:
        """Return the key of `LAYOUTS` for a spelling such as 'FG-NET'. CPLFW has the layout of CALFW."""
        if layout is None:
            return None
        key = layout.lower().replace("-", "").replace("cplfw", "calfw")
        if key not in LAYOUTS:
            raise ValueError(f"choose from {', '.join(LAYOUTS)}")
        return key


@dataclass(frozen=True)
class SkippedFile:
    """An input file that is not used, and the reason that is reported for it."""

    path: str
    reason: str


@dataclass(frozen=True)
class PhotoCollection:
    """The photos of each identity, and their labels. Paths are strings, which need a third of the memory of objects."""

    root: StoragePath
    """The directory of the photos, or the file that lists or contains them."""
    layout: str
    """A key of `LAYOUTS`."""
    paths_by_name: dict[str, list[str]]
    skipped_files: list[SkippedFile]
    listing: ListingCache
    """The source of each photo's size and version."""
    is_aligned: bool = False
    ages_by_path: dict[str, float] = field(default_factory=dict)
    """Only photos with an age label are present."""
    extra_columns_by_path: dict[str, dict[str, str]] = field(default_factory=dict)
    """Labels other than the identity and the age, such as a table's further columns."""
    exclusion_reasons_by_name: dict[str, str] = field(default_factory=dict)
    """The identities that are absent from `paths_by_name` because they have too few photos."""
    splits_by_name: dict[str, Split] = field(default_factory=dict)
    """Only identities with a non-empty `split` cell are present."""

    @property
    def requested_splits(self) -> dict[str, Split]:
        """`splits_by_name` with escaped names, as a dataset stores them."""
        return {escape_path(name): split for name, split in self.splits_by_name.items()}

    @property
    def is_centred(self) -> bool:
        """Whether the central face of a photo with several faces is the labelled identity."""
        return LAYOUTS[self.layout].is_centred

    def log_summary(self) -> None:
        """Log the layout and the numbers of identities and photos."""
        identity_count = len(self.paths_by_name)
        photo_count = sum(map(len, self.paths_by_name.values()))
        log.info("Reading %s as '%s': %d identities, %d photos.", self.root, self.layout, identity_count, photo_count)


@pause_gc()
def read_collection(location: PathLikeOrUrl, settings: PhotoSettings, seed: int) -> PhotoCollection:
    """Read the directory, table or RecordIO file at `location`, and apply `select_identities` to it.

    Raise `InputError` if the layout is unknown or ambiguous, a label is invalid, or there are too few identities.
    """
    root = CollectionRoot(_resolve_root_path(location), settings.nested, has_explicit_layout=bool(settings.layout))
    layout, result = detect_layout(root, settings.layout)
    paths_by_name = group_by(result.names_by_path, result.names_by_path.__getitem__)
    names_without_photos = result.names_with_skipped_files - paths_by_name.keys()
    collection = PhotoCollection(
        root=root.path,
        layout=layout,
        paths_by_name=paths_by_name,
        skipped_files=_list_skipped_files(root, layout, result),
        listing=RecordVersionCache() if layout == "recordio" else root.listing,
        is_aligned=settings.aligned or LAYOUTS[layout].is_aligned,
        ages_by_path=result.ages_by_path,
        extra_columns_by_path=result.extra_columns_by_path,
        exclusion_reasons_by_name=dict.fromkeys(names_without_photos, "no file in a supported image format"),
        splits_by_name=result.splits_by_name,
    )
    return select_identities(collection, settings, seed)


def select_identities(
    collection: PhotoCollection, settings: PhotoSettings, seed: int, preferred_names: Container[str] = ()
) -> PhotoCollection:
    """Return `collection` restricted to the identities with at least `settings.min_photos` photos, sorted by name.

    If `settings.people` is set, keep that many: first `preferred_names`, then others in an order that depends on
    `seed`. Raise `InputError` if there are too few.
    """
    paths_by_name = collection.paths_by_name
    eligible_names = {name for name, paths in paths_by_name.items() if len(paths) >= settings.min_photos}
    required_count = settings.people or 1
    if len(eligible_names) < required_count:
        raise InputError(
            f"Too few identities: {required_count} are needed, and {len(eligible_names)} of the {len(paths_by_name)} "
            f"in {collection.root} have at least {settings.min_photos} photo(s)."
        )

    selected_names = list(eligible_names)
    if settings.people:  # A larger subset contains every smaller one, so raising --people extends a dataset.
        selected_names.sort(key=lambda name: (name not in preferred_names, derive_seed(seed, "subset", name)))
        del selected_names[settings.people :]
    selected_names.sort()
    selected_paths = [path for name in selected_names for path in paths_by_name[name]]
    ineligible_names = paths_by_name.keys() - eligible_names
    exclusion_reasons = dict.fromkeys(ineligible_names, f"fewer than {settings.min_photos} photos (--min-photos)")
    return replace(
        collection,
        paths_by_name=_select_keys(paths_by_name, selected_names),
        ages_by_path=_select_keys(collection.ages_by_path, selected_paths),
        extra_columns_by_path=_select_keys(collection.extra_columns_by_path, selected_paths),
        exclusion_reasons_by_name=collection.exclusion_reasons_by_name | exclusion_reasons,
        splits_by_name=_select_keys(collection.splits_by_name, selected_names),
    )


def escape_path(path: str | StoragePath) -> str:
    """Return `path` as valid Unicode, as Parquet and HTML require. Bytes that are not UTF-8 become `\\xNN` escapes."""
    return os.fsencode(str(path)).decode(errors="backslashreplace")


def _select_keys[Value](mapping: Mapping[str, Value], keys: Iterable[str]) -> dict[str, Value]:
    """Return the items of `mapping` for those of `keys` that it has, in the order of `keys`."""
    return {key: mapping[key] for key in keys if key in mapping}


def _resolve_root_path(location: PathLikeOrUrl) -> StoragePath:
    """Return the absolute path of `location`. A label file of CelebA or CALFW resolves to its download's directory."""
    path = resolve_source_path(location)
    if not path.is_dir() and not path.is_file():
        raise InputError(f"There is no directory or table of photos at {location}.")
    file_name = path.name.lower()
    if file_name == CELEBA_IDENTITY_FILE_NAME and path.parent.name.lower() == CELEBA_ANNOTATION_DIRECTORY_NAME.lower():
        return path.parent.parent
    if file_name == CELEBA_IDENTITY_FILE_NAME or file_name in CALFW_PAIR_FILE_NAMES:
        return path.parent
    return path


def _list_skipped_files(root: CollectionRoot, layout: str, result: LayoutResult) -> list[SkippedFile]:
    """Return the files that are neither labelled photos nor label files. A reason in `result` takes precedence."""
    prefix = str(root.path).rstrip("/")
    label_paths = set(map(str, result.label_files))
    non_image_paths = ("/".join((prefix, *parts)) for parts in root.file_parts if not has_image_suffix(parts))
    unsupported_paths = (path for path in non_image_paths if path not in label_paths)
    reasons_by_path = dict.fromkeys(unsupported_paths, UNSUPPORTED_TYPE_REASON)

    unlabelled_paths = (path for path in root.photo_parts_by_path if path not in result.names_by_path)
    reason = NO_IDENTITY_DIRECTORY_REASON if layout == "folders" else f"not labelled by the layout '{layout}'"
    reasons_by_path |= dict.fromkeys(unlabelled_paths, reason)
    reasons_by_path |= result.skip_reasons_by_path
    return [SkippedFile(path, reason) for path, reason in reasons_by_path.items()]
