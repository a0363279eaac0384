"""Read a table that lists photos: resolve each row's path, and parse its identity, age and other columns."""

# os.path is faster than pathlib, and returns False for a name that is too long, where pathlib raises.
# ruff: noqa: PTH113, PTH114, PTH118, PTH122, PTH206

import logging
import os
import re
import unicodedata
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import NamedTuple

from agespan.common.errors import InputError
from agespan.common.storage.listing import ListingCache, list_entry_names
from agespan.common.storage.paths import (
    PathLikeOrUrl,
    StoragePath,
    Url,
    is_url,
    normalize_url,
    parse_path,
    resolve_local_path,
    resolve_path,
)
from agespan.manifests.images import IMAGE_SUFFIXES
from agespan.manifests.readers.normalization import normalize_nfc
from agespan.manifests.readers.placeholders import describe_invalid_name, is_missing_value
from agespan.manifests.readers.tables import RequiredColumns, TableRow, iter_table_rows

log = logging.getLogger(__name__)

MAX_AGE = 120
UNSUPPORTED_TYPE_REASON = "not a supported image type"
MISSING_FILE_REASON = "listed in the table, but there is no such file"

_STANDARD_COLUMNS = ("path", "identity", "age")
_AGE_LIKE_COLUMN = re.compile(r"age(\b|_)")
# No age has a thousands separator, so a comma or a point can only be the decimal mark.
_NUMBER = re.compile(r"[+-]?([0-9]+([.,][0-9]*)?|[.,][0-9]+)(e[+-]?[0-9]+)?")
_ROUNDED_NUMBER = re.compile(r"[0-9][.,][0-9]+[Ee]\+[0-9]+")  # A spreadsheet saves 123456789012 as 1.23457E+11.


@dataclass(frozen=True, slots=True)
class PhotoTableEntry:
    """One listed file and its labels. `identity` and `age` are None if their cells are empty or absent."""

    row: TableRow
    path: StoragePath
    identity: str | None
    age: float | None
    extra_columns: dict[str, str]
    skip_reason: str | None
    """None if the file exists and has a supported image suffix."""

    def get_validated_identity(self) -> str:
        """Return `identity`. Raise `InputError` for an empty cell or a placeholder, which would merge identities."""
        if self.identity is None:
            raise self.row.make_error("the identity is empty. Fill it in, or remove the row.")
        if cause := describe_invalid_name(self.identity):
            raise self.row.make_error(
                f"the identity {self.identity!r:.60} {cause}, so it may merge different identities. "
                "Correct it, or remove the row."
            )
        return self.identity


def resolve_source_path(location: PathLikeOrUrl) -> StoragePath:
    """Return the absolute path of a directory or a table.

    A symbolic link to a table is not resolved, because the table's paths are relative to the directory of the link.
    """
    path = resolve_path(location)
    if isinstance(path, Url) or is_url(str(location)) or not os.path.isfile(path):
        return path
    unresolved_path = Path(str(location))
    return resolve_local_path(unresolved_path.parent) / unresolved_path.name


def list_names_by_nfc(directory: str) -> dict[str, str]:
    """Return the stored name of each entry of `directory` by its NFC form. An unreadable local directory has none."""
    try:
        return {normalize_nfc(name): name for name in sorted(list_entry_names(parse_path(directory)))}
    except OSError:
        if is_url(directory):
            raise
        return {}


def read_photo_table(
    table_path: StoragePath, required_columns: RequiredColumns, listing: ListingCache | None = None
) -> list[PhotoTableEntry]:
    """Return one entry per distinct file, in the order of the rows. `listing` caches the requests for remote files.

    Raise `MissingHeaderError` if the table lacks `required_columns`, and `InputError` if a cell is invalid, two rows
    label one file differently, or no listed file is usable.
    """
    resolver = _PathResolver(str(table_path.parent), listing or ListingCache())
    entries_by_file: dict[str, PhotoTableEntry] = {}
    for row in iter_table_rows(table_path, required_columns):
        file = resolver.resolve_file(_parse_path_cell(row))
        entry = PhotoTableEntry(
            row=row,
            path=parse_path(file.path),
            identity=_parse_identity(row),
            age=_parse_age(row),
            extra_columns=_get_extra_columns(row),
            skip_reason=file.skip_reason,
        )
        first_entry = entries_by_file.setdefault(file.canonical_path, entry)
        if entry is not first_entry:
            _check_same_labels(first_entry, entry)

    entries = list(entries_by_file.values())
    _check_any_usable(table_path, entries)
    _warn_about_misnamed_age_column(entries[0])
    return entries


class _ResolvedFile(NamedTuple):
    """The file to which a `path` cell refers."""

    path: str
    canonical_path: str
    """The same for all paths that lead to one file through symbolic links."""
    skip_reason: str | None


class _PathResolver:
    """Resolves the `path` cells of one table, and caches its directory lookups."""

    def __init__(self, base_directory: str, listing: ListingCache) -> None:
        self._base_directory = base_directory
        self._is_remote_table = is_url(base_directory)
        self._listing = listing
        self._list_names_by_nfc = cache(list_names_by_nfc)
        self._resolve_directory = cache(os.path.realpath)

    def resolve_file(self, cell: str) -> _ResolvedFile:
        """Resolve `cell`, which is a URL, an absolute local path, or a path relative to the base directory."""
        is_remote = is_url(cell) or (self._is_remote_table and not cell.startswith("/"))
        if is_remote:
            path = self._find_url(cell)
            exists = self._listing.get_version(path) is not None
        else:
            path = self._find_local_path(cell)
            exists = os.path.isfile(path)

        if not exists:
            return _ResolvedFile(path, path, MISSING_FILE_REASON)
        if os.path.splitext(path)[1].lower() not in IMAGE_SUFFIXES:
            return _ResolvedFile(path, path, UNSUPPORTED_TYPE_REASON)
        canonical_path = path if is_remote else self._resolve_links(path)
        return _ResolvedFile(path, canonical_path, None)

    def _find_url(self, cell: str) -> str:
        """Return the URL of `cell` in the Unicode normalization form in which it exists, or in NFC if it does not."""
        prefix = "" if is_url(cell) else f"{self._base_directory}/"
        spellings = (cell, normalize_nfc(cell), unicodedata.normalize("NFD", cell))
        urls = [normalize_url(prefix + spelling) for spelling in spellings]
        _, nfc_url, _ = urls
        return next(filter(self._listing.get_version, urls), nfc_url)

    def _find_local_path(self, cell: str) -> str:
        """Return the path of `cell`, with each component in the Unicode normalization form that is on disk."""
        path = os.path.normpath(os.path.join(self._base_directory, cell))
        if path.isascii() or os.path.isfile(path):
            return path
        nfc_path = normalize_nfc(path)
        stored_path = os.sep
        for name in nfc_path.split(os.sep):
            if not os.path.lexists(stored_path):
                return nfc_path
            stored_name = name if name.isascii() else self._list_names_by_nfc(stored_path).get(name, name)
            stored_path = os.path.join(stored_path, stored_name)
        return stored_path

    def _resolve_links(self, path: str) -> str:
        """Return `os.path.realpath(path)`, but resolve each directory only once."""
        if os.path.islink(path):
            return os.path.realpath(path)
        directory, file_name = os.path.split(path)
        return os.path.join(self._resolve_directory(directory), file_name)


def _get_single_line_cell(row: TableRow, column: str) -> str:
    """Return the cell of `column`. Raise `InputError` if it has several lines, as two unmatched quotes produce."""
    cell = row.cells.get(column, "")
    if "\n" in cell or "\r" in cell or "\0" in cell:
        raise row.make_error(
            f"the {column} {cell!r:.60} contains a line break or a null character. Check for an unmatched quote."
        )
    return cell


def _parse_path_cell(row: TableRow) -> str:
    """Return the `path` cell with forward slashes. Raise `InputError` if it is empty."""
    if not row.cells["path"]:
        raise row.make_error("the path is empty. Fill it in, or remove the row.")
    return _get_single_line_cell(row, "path").replace("\\", "/")


def _parse_identity(row: TableRow) -> str | None:
    """Return the `identity` cell in NFC and with single spaces, or None if it is empty."""
    cell = normalize_nfc(_get_single_line_cell(row, "identity"))
    name = " ".join(cell.split())
    if _ROUNDED_NUMBER.fullmatch(name):
        raise row.make_error(
            f"the identity {name!r} is a rounded number, which may merge identities. Save the column as text."
        )
    return name or None


def _parse_age(row: TableRow) -> float | None:
    """Return the `age` cell in years, or None for a missing value. Raise `InputError` for anything else."""
    cell = unicodedata.normalize("NFKC", row.cells.get("age", ""))  # East Asian keyboards type full-width digits.
    if is_missing_value(cell):
        return None
    if not _NUMBER.fullmatch(cell.lower()):
        raise row.make_error(f"the age {cell!r:.60} is not a number. Use years, such as 34 or 34.5, or leave it empty.")
    age = float(cell.replace(",", "."))
    if not 0 <= age <= MAX_AGE:
        raise row.make_error(f"the age {cell!r:.60} is not between 0 and {MAX_AGE}. Leave an unknown age empty.")
    return age


def _get_extra_columns(row: TableRow) -> dict[str, str]:
    return {column: normalize_nfc(cell) for column, cell in row.cells.items() if column not in _STANDARD_COLUMNS}


def _get_labels(entry: PhotoTableEntry) -> dict[str, str | float | None]:
    return {"identity": entry.identity, "age": entry.age, **entry.extra_columns}


def _check_same_labels(first_entry: PhotoTableEntry, duplicate_entry: PhotoTableEntry) -> None:
    """Raise `InputError` if two entries for the same file differ in any label."""
    first_labels = _get_labels(first_entry)
    for column, value in _get_labels(duplicate_entry).items():
        if value != first_labels[column]:
            raise duplicate_entry.row.make_error(
                f"{duplicate_entry.path} has the {column} {value!r}, but {first_labels[column]!r} in row "
                f"{first_entry.row.number}. Remove the wrong row."
            )


def _check_any_usable(table_path: StoragePath, entries: list[PhotoTableEntry]) -> None:
    """Raise `InputError` unless at least one of `entries` is an existing image file."""
    if not entries:
        raise InputError(f"{table_path} lists no photos below its header.")
    if all(entry.skip_reason for entry in entries):
        first_entry = entries[0]
        raise InputError(
            f"None of the {len(entries):,} file(s) in {table_path} can be read. Row {first_entry.row.number} names "
            f"{first_entry.path}: {first_entry.skip_reason}. Paths are relative to the table's directory."
        )


def _warn_about_misnamed_age_column(entry: PhotoTableEntry) -> None:
    """Log a warning if the table of `entry` has no column `age`, but one such as `age_years`."""
    if "age" in entry.row.cells:
        return
    if column := next(filter(_AGE_LIKE_COLUMN.match, entry.extra_columns), None):
        log.warning(
            "%s: the column %r is not read as ages. Name it 'age' if it holds years.", entry.row.table_path, column
        )
