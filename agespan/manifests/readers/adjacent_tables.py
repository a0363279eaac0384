"""Find the table in a directory of photos, and report tables that may label the photos but cannot be used."""

import posixpath
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from agespan.common.errors import InputError
from agespan.common.grouping import group_by
from agespan.common.storage.listing import ListingCache, PathParts
from agespan.common.storage.paths import StoragePath
from agespan.common.text import read_text_prefix
from agespan.manifests.images import IMAGE_SUFFIXES
from agespan.manifests.readers.binary_tables import UnreadableTableError, has_table_signature
from agespan.manifests.readers.photo_tables import PhotoTableEntry, read_photo_table
from agespan.manifests.readers.table_previews import IdentityIndex, has_unused_labels
from agespan.manifests.readers.tables import TABLE_SUFFIXES, MissingHeaderError, RequiredColumns

# More files of one type at one depth are per-photo or per-identity annotations, each of which would cost a request.
_MAX_FILES_PER_DEPTH = 32
_UNSUPPORTED_SUFFIXES = (".json", ".jsonl", ".ndjson", ".feather", ".arrow", ".psv", ".dat", ".lst")
_IMAGE_SUFFIXES = tuple(IMAGE_SUFFIXES)
_EXCEL_LOCK_FILE_PREFIX = "~$"
_PREFIX_BYTES = 8192


@dataclass(frozen=True)
class AdjacentTables:
    """The result of searching a directory for a table."""

    table_path: StoragePath | None
    """The table that has the required columns, if any."""
    entries: list[PhotoTableEntry]
    errors_by_path: dict[StoragePath, InputError]
    """The reason why each other candidate was not read."""

    def check_no_ignored_labels(self, names_by_path: Mapping[str, str], suggested_fix: str) -> None:
        """Raise `InputError` if an unread table may add to or contradict `names_by_path`, the directory names."""
        identity_index = IdentityIndex(names_by_path)
        for path, error in self.errors_by_path.items():
            if _may_contain_labels(error, identity_index):
                cause = str(error).rstrip(".")
                raise InputError(f"{path.name} may label the photos, but: {cause}. {suggested_fix}")


def read_adjacent_tables(
    root: StoragePath, file_parts: Sequence[PathParts], required_columns: RequiredColumns, listing: ListingCache
) -> AdjacentTables:
    """Read the least deeply nested table with `required_columns` among `file_parts`, the listing of `root`.

    Raise `InputError` if another such table at the same depth has different labels.
    """
    table_path: StoragePath | None = None
    table_entries: list[PhotoTableEntry] = []
    errors_by_path: dict[StoragePath, InputError] = {}
    for path in find_table_candidates(root, file_parts):
        if table_path is not None and len(path.parts) > len(table_path.parts):
            break
        if not listing.is_readable(str(path)):
            continue
        if path.suffix.lower() in _UNSUPPORTED_SUFFIXES:
            if _mentions_columns(path, required_columns):
                errors_by_path[path] = InputError(f"{path} must be saved as one of {' '.join(TABLE_SUFFIXES)}.")
            continue
        try:
            entries = read_photo_table(path, required_columns, listing)
        except (MissingHeaderError, UnreadableTableError) as error:
            if isinstance(error, MissingHeaderError) or has_table_signature(path):
                errors_by_path[path] = error
            continue
        if table_path is None:
            table_path = path
            table_entries = entries
        elif _index_labels(entries) != _index_labels(table_entries):
            raise InputError(
                f"Both {table_path} and {path} list photos, and they differ. Pass the path of the one to read."
            )
    return AdjacentTables(table_path, table_entries, errors_by_path)


def find_table_candidates(root: StoragePath, file_parts: Sequence[PathParts]) -> list[StoragePath]:
    """Return the files that may be tables, by increasing depth. Captions and per-photo annotations are excluded."""
    suffixes = (*TABLE_SUFFIXES, *_UNSUPPORTED_SUFFIXES)
    candidates = [
        parts
        for parts in file_parts
        if parts[-1].lower().endswith(suffixes) and not parts[-1].startswith(_EXCEL_LOCK_FILE_PREFIX)
    ]
    if not candidates:
        return []
    top_level_photo_stems = {
        _get_stem(parts) for parts in file_parts if len(parts) == 1 and parts[0].lower().endswith(_IMAGE_SUFFIXES)
    }
    groups = group_by(candidates, lambda parts: (len(parts), posixpath.splitext(parts[-1])[1].lower()))
    selected = []
    for (depth, suffix), group in sorted(groups.items()):
        if depth == 1 and suffix == ".txt":  # 1.txt beside 1.jpg is a caption.
            selected += [parts for parts in group if _get_stem(parts) not in top_level_photo_stems]
        elif depth == 1 or len(group) <= _MAX_FILES_PER_DEPTH:
            selected += group
    return [root.joinpath(*parts) for parts in selected]


def _get_stem(parts: PathParts) -> str:
    return posixpath.splitext(parts[-1])[0]


def _mentions_columns(path: StoragePath, required_columns: RequiredColumns) -> bool:
    """Return whether the beginning of the file has the names of `required_columns` as words, in any format."""
    text = read_text_prefix(path, _PREFIX_BYTES).lower()
    words = set(re.findall(r"[a-z]+", text))
    return all(words.intersection(alternatives) for alternatives in required_columns)


def _index_labels(entries: list[PhotoTableEntry]) -> dict[StoragePath, object]:
    """Return the labels by photo, as a value that is equal for two tables regardless of format and row order."""
    return {entry.path: (entry.identity, entry.age, entry.extra_columns) for entry in entries}


def _may_contain_labels(error: InputError, identity_index: IdentityIndex) -> bool:
    """Return whether the table that raised `error` may have unused labels. One without a preview is assumed to."""
    if not isinstance(error, MissingHeaderError):
        return True
    return any(has_unused_labels(preview, identity_index) for preview in error.previews)
