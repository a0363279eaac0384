"""Decide from its first rows whether a table without the required columns still holds labels of the photos.

Such a table must be reported, because ignoring it would silently use wrong identities or lose ages and splits.
Unrelated tables, such as lists of landmarks or pairs, must not be.
"""

import posixpath
import re
from collections.abc import Mapping
from functools import cached_property
from typing import NamedTuple

from agespan.common.grouping import group_by
from agespan.manifests.images import IMAGE_SUFFIXES
from agespan.manifests.readers.normalization import normalize_nfc
from agespan.manifests.readers.tables import TablePreview, normalize_column_name

_IMAGE_SUFFIXES = tuple(IMAGE_SUFFIXES)
_MAX_HEADERLESS_COLUMNS = 4  # Wider rows without a header are landmarks, boxes or attributes.

_PATH_COLUMN = re.compile(r".*(path|file|filename|file_name)|image|img|photo")
_IDENTITY_COLUMN = re.compile(r"(identity|person|subject|individual|participant|label|class)([_-]?(id|name))?")
_UNNAMED_COLUMN = ""
_GENERIC_COLUMNS = ("id", "name", _UNNAMED_COLUMN)  # They hold identities only if their values repeat.
_LABEL_COLUMNS = ("age", "split")
_DECIMAL = re.compile(r"[+-]?[0-9]*[.,][0-9]+(e[+-]?[0-9]+)?")


class IdentityIndex:
    """Looks up the identities of photos by a partial path. The index is built on first use."""

    def __init__(self, names_by_path: Mapping[str, str]) -> None:
        self._names_by_path = names_by_path

    @cached_property
    def _paths_by_file_name(self) -> dict[str, list[str]]:
        return group_by(self._names_by_path, lambda path: _normalize_path(posixpath.basename(path)))

    def find_names(self, partial_path: str) -> set[str]:
        """Return the identity names of all photos whose paths end with the components of `partial_path`."""
        path_suffix = "/" + _normalize_path(partial_path).lstrip("./")
        paths = self._paths_by_file_name.get(posixpath.basename(path_suffix), [])
        return {self._names_by_path[path] for path in paths if _normalize_path(path).endswith(path_suffix)}


class _PhotoRow(NamedTuple):
    """A row that names one photo, and the identities of the photos that match that name."""

    cells: list[str]
    identity_names: set[str]


def has_unused_labels(preview: TablePreview, identity_index: IdentityIndex) -> bool:
    """Return whether `preview` gives photos an age or a split, or groups them differently from `identity_index`."""
    rows = [[cell.strip() for cell in row] for row in preview if any(row)]
    photo_rows = []
    for row in rows:
        photo_names = list(filter(_is_photo_name, row))
        if len(photo_names) == 1:  # A row with two photos is a verification pair.
            photo_rows.append(_PhotoRow(row, identity_index.find_names(photo_names[0])))
    if not photo_rows:  # The preview of a Parquet file has only the header.
        return len(rows) == 1 and _is_label_header(rows[0])
    if not any(row.identity_names for row in photo_rows):
        return False

    columns = _infer_column_names(rows, photo_rows[0].cells)
    if any(column in _LABEL_COLUMNS for column in columns):
        return True
    return any(
        _has_different_grouping(photo_rows, index, must_repeat=column in _GENERIC_COLUMNS)
        for index, column in enumerate(columns)
        if column in _GENERIC_COLUMNS or _IDENTITY_COLUMN.fullmatch(column)
    )


def _is_label_header(header: list[str]) -> bool:
    """Return whether `header` has both a column of paths and a column of identities, ages or splits."""
    columns = [normalize_column_name(cell) for cell in header]
    has_label_column = any(column in _LABEL_COLUMNS or _IDENTITY_COLUMN.fullmatch(column) for column in columns)
    return has_label_column and any(map(_PATH_COLUMN.fullmatch, columns))


def _infer_column_names(rows: list[list[str]], first_photo_row: list[str]) -> list[str]:
    """Return the names in the row above `first_photo_row`.

    Without a header, only the first column other than the path may hold identities. Later columns are omitted.
    """
    index = rows.index(first_photo_row)
    if index > 0 and len(rows[index - 1]) >= len(first_photo_row):
        return [normalize_column_name(cell) for cell in rows[index - 1]]
    if len(first_photo_row) > _MAX_HEADERLESS_COLUMNS:
        return []
    if _is_photo_name(first_photo_row[0]):
        return ["path", _UNNAMED_COLUMN]
    return [_UNNAMED_COLUMN]


def _has_different_grouping(photo_rows: list[_PhotoRow], column_index: int, *, must_repeat: bool) -> bool:
    """Return whether the column's values, read as identities, do not correspond one-to-one to the known identities.

    Decimal numbers are not identities. With `must_repeat`, neither are values that are all distinct.
    """
    name_value_pairs = [
        (next(iter(row.identity_names)), row.cells[column_index])
        for row in photo_rows
        if len(row.identity_names) == 1 and column_index < len(row.cells)
    ]
    names = {name for name, _ in name_value_pairs}
    values = {value for _, value in name_value_pairs}
    if any(map(_DECIMAL.fullmatch, values)):
        return False
    if must_repeat and len(values) == len(name_value_pairs):
        return False
    return len(set(name_value_pairs)) > min(len(names), len(values))


def _is_photo_name(cell: str) -> bool:
    return cell.lower().endswith(_IMAGE_SUFFIXES)


def _normalize_path(path: str) -> str:
    return normalize_nfc(path).replace("\\", "/")
