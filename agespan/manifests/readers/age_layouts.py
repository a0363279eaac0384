"""The layouts of a regularization set: the conventions by which it assigns photos to ages or age groups.

To add one, write a generator function like `_iter_group_prefix_labels`, and register it in `LAYOUTS` at the end of this
module. `age_sets` calls every function on every set, so each labels the photos that it recognizes and ignores the rest.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property

from agespan.common.errors import InputError
from agespan.common.storage.listing import ListingCache
from agespan.common.storage.paths import StoragePath
from agespan.manifests.age_groups import AGE_RANGES, get_age_group
from agespan.manifests.images import IMAGE_SUFFIXES
from agespan.manifests.readers.adjacent_tables import find_table_candidates
from agespan.manifests.readers.ambiguity import AmbiguousLayoutError, is_serial_numbering
from agespan.manifests.readers.binary_tables import UnreadableTableError, has_table_signature
from agespan.manifests.readers.photo_tables import MAX_AGE, PhotoTableEntry, read_photo_table
from agespan.manifests.readers.tables import TABLE_SUFFIXES, MissingHeaderError, TableRow, iter_table_rows

_AGE_TABLE_COLUMNS = [("path",), ("age", "group")]
_GROUP_PREFIX = re.compile(r"(\D+)[ _(-]\d")
_NUMBER_PREFIX = re.compile(r"([0-9]+)_")
_AGEDB_FILE_NAME = re.compile(r"\d+_[^\d_][^_]*_\d+_[fm]\s*\.", re.IGNORECASE)

_CELEBA_DIALOG_FILE_NAME = "combined_annotation.txt"
_CELEBA_DIALOG_COLUMNS = [("img_name",), ("young",)]
_CELEBA_DIALOG_IMAGE_DIRECTORY_NAMES = ("image", "img_align_celeba")
_CELEBA_DIALOG_GROUP_BY_LEVEL = {str(level): group for level, group in enumerate(AGE_RANGES)}


@dataclass(frozen=True, slots=True)
class AgeLabel:
    """The labels that one layout assigns to one file."""

    path: StoragePath
    group: str | None
    """None for a listed file that is skipped: it is missing or unsupported, or has neither an age nor a group."""
    age: float | None = None
    identity: str | None = None


@dataclass(frozen=True)
class AgeSetRoot:
    """A directory of photos, or one file of labels. All layouts share its cached listing."""

    path: StoragePath

    @cached_property
    def file_paths(self) -> list[StoragePath]:
        """All visible files below `path`, or `path` itself if it is not a directory."""
        if not self.path.is_dir():
            return [self.path]
        return [self.path.joinpath(*parts) for parts in ListingCache().list_files(self.path)]

    @cached_property
    def photo_paths(self) -> list[StoragePath]:
        """The files below `path` that have a supported image suffix."""
        if not self.path.is_dir():
            return []
        return [path for path in self.file_paths if path.suffix.lower() in IMAGE_SUFFIXES]


def parse_entry_age_group(entry: PhotoTableEntry) -> str | None:
    """Return the age group from the `group` or `age` cell of `entry`, or None if both are empty.

    Raise `InputError` if the group is unknown or contradicts the age.
    """
    group_from_age = None if entry.age is None else get_age_group(entry.age)
    cell = entry.extra_columns.get("group")
    if not cell:
        return group_from_age
    group = _parse_group_name(cell)
    if group is None:
        raise entry.row.make_error(
            f"the group {cell!r:.60} is none of {', '.join(AGE_RANGES)}. Correct it, or rename the column."
        )
    if group_from_age not in (None, group):
        raise entry.row.make_error(
            f"the age {entry.age:g} is in the group {group_from_age}, not {group}. Remove the wrong one."
        )
    return group


def _parse_group_name(text: str) -> str | None:
    """Return the key of `AGE_RANGES` for a spelling such as 'Young Adults', or None if there is none."""
    name = re.sub(r"[\s_-]", "", text.lower())
    return name if name in AGE_RANGES else None


def _iter_table_labels(root: AgeSetRoot) -> Iterator[AgeLabel]:
    """Yield the labels in every table that has the columns `path` and either `age` or `group`."""
    for table_path in _find_tables(root):
        is_explicit = table_path == root.path
        try:
            entries = read_photo_table(table_path, _AGE_TABLE_COLUMNS)
        except MissingHeaderError as error:
            if is_explicit:  # It may still be CelebA-Dialog's annotation file.
                raise AmbiguousLayoutError(str(error)) from None
            continue
        except UnreadableTableError:
            if is_explicit or has_table_signature(table_path):
                raise
            continue
        for entry in entries:
            group = parse_entry_age_group(entry)  # Skipped rows are validated too.
            yield AgeLabel(entry.path, None if entry.skip_reason else group, entry.age, entry.identity)


def _find_tables(root: AgeSetRoot) -> list[StoragePath]:
    """Return `root.path` if it is a file, and otherwise the files in it that may be tables."""
    if root.file_paths == [root.path]:
        return [root.path]
    root_depth = len(root.path.parts)
    relative_paths = [path.parts[root_depth:] for path in root.file_paths]
    candidates = set(find_table_candidates(root.path, relative_paths))
    table_paths = [path for path in root.file_paths if path.suffix.lower() in TABLE_SUFFIXES]
    # A .txt file among photos is usually a caption, so it is opened only if it is a candidate.
    return [path for path in table_paths if path.suffix.lower() != ".txt" or path in candidates]


def _iter_age_prefix_labels(root: AgeSetRoot) -> Iterator[AgeLabel]:
    """Yield the ages in names such as `34_anything.jpg`. Raise `AmbiguousLayoutError` if they may be serial numbers."""
    ages_by_path = {}
    ages_by_directory = defaultdict(list)
    for path in root.photo_paths:
        if match := _NUMBER_PREFIX.match(path.name):
            age = _parse_age_prefix(path, match[1])
            ages_by_path[path] = age
            ages_by_directory[path.parent].append(age)
    if not ages_by_path:
        return
    if is_serial_numbering(ages_by_path.values()) or all(map(is_serial_numbering, ages_by_directory.values())):
        first_path = next(iter(ages_by_path))
        raise _make_age_prefix_error(first_path, "the numbers count the files one by one")
    for path, age in ages_by_path.items():
        yield AgeLabel(path, get_age_group(age), float(age))


def _parse_age_prefix(path: StoragePath, digits: str) -> int:
    """Return the leading `digits` of `path` as an age. Raise `AmbiguousLayoutError` if they may be a serial number."""
    if _AGEDB_FILE_NAME.match(path.name):
        raise _make_age_prefix_error(path, "the name matches AgeDB's pattern, which begins with a serial number")
    age = int(digits)
    if digits != str(age):
        raise _make_age_prefix_error(path, "its number is padded with zeros, as serial numbers are")
    if age > MAX_AGE:
        raise _make_age_prefix_error(path, f"its number is above {MAX_AGE}")
    return age


def _make_age_prefix_error(path: StoragePath, cause: str) -> AmbiguousLayoutError:
    return AmbiguousLayoutError(
        f"{path} may not begin with an age: {cause}. List the photos in a table with 'path' and 'age'."
    )


def _iter_celeba_dialog_labels(root: AgeSetRoot) -> Iterator[AgeLabel]:
    """Yield the groups in CelebA-Dialog's annotation file, which is `root` itself or is below it."""
    for path in root.file_paths:
        if path == root.path or path.name.lower() == _CELEBA_DIALOG_FILE_NAME:
            with suppress(MissingHeaderError):
                yield from _iter_annotation_labels(path, root)


def _iter_annotation_labels(annotation_path: StoragePath, root: AgeSetRoot) -> Iterator[AgeLabel]:
    """Yield a label for each row of the annotation file, which has file names without directories."""
    rows = []
    groups = []
    for row in iter_table_rows(annotation_path, _CELEBA_DIALOG_COLUMNS):
        rows.append(row)
        groups.append(_parse_annotation_group(row))
    paths_by_file_name = _index_annotated_photos(annotation_path, root)
    if not any(row.cells["img_name"] in paths_by_file_name for row in rows):
        raise InputError(
            f"None of the photos that {annotation_path} lists exist. "
            "Pass a directory that contains both that file and the photos."
        )
    for row, group in zip(rows, groups, strict=True):
        file_name = row.cells["img_name"]
        paths = sorted(paths_by_file_name.get(file_name, ()))
        if len(paths) > 1:
            raise row.make_error(f"it could refer to {paths[0]} or {paths[1]}. Keep one copy of the photos in the set.")
        if paths:
            yield AgeLabel(paths[0], group)
        else:
            yield AgeLabel(annotation_path.parent / file_name, None)


def _parse_annotation_group(row: TableRow) -> str:
    """Return the age group for the `Young` level of `row`, which runs from 0 (child) to 5 (old)."""
    level = row.cells["young"]
    if level not in _CELEBA_DIALOG_GROUP_BY_LEVEL:
        raise row.make_error(f"Young is {level!r:.60}. Use CelebA-Dialog's levels, from 0 to 5.")
    return _CELEBA_DIALOG_GROUP_BY_LEVEL[level]


def _index_annotated_photos(annotation_path: StoragePath, root: AgeSetRoot) -> dict[str, set[StoragePath]]:
    """Return the photos to which the annotation file may refer, by file name.

    The images are a separate download. If `root` is the file itself, search its directory and the usual siblings.
    """
    if root.path.is_dir():
        search_roots = [root]
    else:
        directory = annotation_path.parent
        siblings = [directory.parent / name for name in _CELEBA_DIALOG_IMAGE_DIRECTORY_NAMES]
        search_roots = [AgeSetRoot(path) for path in (directory, *siblings)]
    paths_by_file_name = defaultdict(set)
    for search_root in search_roots:
        for path in search_root.photo_paths:
            paths_by_file_name[path.name].add(path)
    return paths_by_file_name


def _iter_group_directory_labels(root: AgeSetRoot) -> Iterator[AgeLabel]:
    """Yield the groups in paths such as `child/1.jpg`. `child/old/1.jpg` gets both, and is rejected by the caller."""
    root_depth = len(root.path.parts)
    for path in root.photo_paths:
        for directory_name in path.parts[root_depth:-1]:
            if group := _parse_group_name(directory_name):
                yield AgeLabel(path, group)


def _iter_group_prefix_labels(root: AgeSetRoot) -> Iterator[AgeLabel]:
    """Yield the groups in file names such as `child_001.jpg`."""
    for path in root.photo_paths:
        match = _GROUP_PREFIX.match(path.name)
        if match is None:
            continue
        if group := _parse_group_name(match[1]):
            yield AgeLabel(path, group)


# Among layouts that label equally many photos the first is selected, so those with exact ages come first.
LAYOUTS: dict[str, Callable[[AgeSetRoot], Iterator[AgeLabel]]] = {
    "table": _iter_table_labels,
    "age in the name": _iter_age_prefix_labels,
    "CelebA-Dialog": _iter_celeba_dialog_labels,
    "directory per group": _iter_group_directory_labels,
    "group in the name": _iter_group_prefix_labels,
}
