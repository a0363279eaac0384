"""The interface of a layout: `Layout.read_labels` receives a `CollectionRoot` and returns a `LayoutResult`."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from itertools import islice

from agespan.common.storage.listing import ListingCache, PathParts
from agespan.common.storage.paths import StoragePath
from agespan.manifests.images import IMAGE_SUFFIXES
from agespan.manifests.readers.adjacent_tables import AdjacentTables, read_adjacent_tables
from agespan.manifests.schema import Split

IDENTITY_TABLE_COLUMNS = [("path",), ("identity",)]
"""The required columns of a table that labels a collection."""

_IMAGE_SUFFIXES = tuple(IMAGE_SUFFIXES)
_DETECTION_SAMPLE_SIZE = 5000


def has_image_suffix(parts: PathParts) -> bool:
    """Return whether the last of `parts` ends with the suffix of a supported image format."""
    return parts[-1].lower().endswith(_IMAGE_SUFFIXES)


@dataclass(frozen=True)
class CollectionRoot:
    """A directory of photos, or one file that lists or contains them. All layouts share its cached listing."""

    path: StoragePath
    is_nested: bool
    """The setting `photos.nested`: each top-level directory is one identity, regardless of its subdirectories."""
    has_explicit_layout: bool
    """Whether the user set `--layout`, in which case the layout skips its plausibility checks."""
    listing: ListingCache = field(default_factory=ListingCache)

    @cached_property
    def file_parts(self) -> list[PathParts]:
        """The sorted relative paths of all visible files below `path`. Empty if `path` is a file."""
        return self.listing.list_files(self.path) if self.path.is_dir() else []

    @cached_property
    def photo_parts_by_path(self) -> dict[str, PathParts]:
        """The relative path of each photo, by its absolute path."""
        prefix = str(self.path).rstrip("/")
        return {"/".join((prefix, *parts)): parts for parts in self.file_parts if has_image_suffix(parts)}

    @cached_property
    def adjacent_tables(self) -> AdjacentTables:
        """The tables that are stored among the photos."""
        return read_adjacent_tables(self.path, self.file_parts, IDENTITY_TABLE_COLUMNS, self.listing)

    def filter_photos(self, predicate: Callable[[PathParts], object]) -> dict[str, PathParts]:
        """Return the items of `photo_parts_by_path` whose relative path satisfies `predicate`.

        During detection, return nothing if no photo in an evenly spaced sample does. The layout could not be selected
        with so few matches, and this spares a large collection one full pass per layout.
        """
        stride = len(self.photo_parts_by_path) // _DETECTION_SAMPLE_SIZE
        if stride % 2 == 0:  # An even stride would visit only one of two alternating kinds of file.
            stride += 1
        sample = islice(self.photo_parts_by_path.values(), 0, None, stride)
        if not self.has_explicit_layout and not any(map(predicate, sample)):
            return {}
        return {path: parts for path, parts in self.photo_parts_by_path.items() if predicate(parts)}

    def find_files_by_suffix(self, *suffixes: str) -> list[StoragePath]:
        """Return the files below `path`, or `path` itself, whose lower-case name ends with one of `suffixes`."""
        if not self.file_parts:
            return [self.path] if self.path.name.lower().endswith(suffixes) else []
        return [self.path.joinpath(*parts) for parts in self.file_parts if parts[-1].lower().endswith(suffixes)]


@dataclass
class LayoutResult:
    """The labels that one layout reads. Paths are absolute, like the keys of `CollectionRoot.photo_parts_by_path`."""

    names_by_path: dict[str, str] = field(default_factory=dict)
    """The identity name of each recognized photo. All other fields are optional."""
    ages_by_path: dict[str, float] = field(default_factory=dict)
    extra_columns_by_path: dict[str, dict[str, str]] = field(default_factory=dict)
    """Further labels, such as `sex`."""
    skip_reasons_by_path: dict[str, str] = field(default_factory=dict)
    """Specific reasons for skipping files. Other unlabelled files get a generic reason."""
    label_files: list[StoragePath] = field(default_factory=list)
    """The files that hold the labels, which are therefore not reported as skipped."""
    names_with_skipped_files: set[str] = field(default_factory=set)
    """The identities that have a missing or unsupported file."""
    splits_by_name: dict[str, Split] = field(default_factory=dict)


@dataclass(frozen=True)
class Layout:
    """An entry of `LAYOUTS`: the function that reads the labels, and the properties of collections in that layout."""

    read_labels: Callable[[CollectionRoot], LayoutResult]
    is_aligned: bool = False
    """Whether the photos are aligned ArcFace crops."""
    is_centred: bool = False
    """Whether each photo is cropped around its identity, who is therefore the central one of several faces."""
    is_authoritative: bool = False
    """Whether a table or a pair list confirms the layout, so that it is a candidate however few photos it labels."""
    terms: str | None = None
    """The terms of use, which a dataset built from the collection inherits."""
