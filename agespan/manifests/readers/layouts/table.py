"""The table layout: a file with the columns `path` and `identity`, and optionally `age`, `split` and others."""

from agespan.common.storage.paths import StoragePath
from agespan.manifests.readers.layouts.base import IDENTITY_TABLE_COLUMNS, CollectionRoot, LayoutResult
from agespan.manifests.readers.photo_tables import PhotoTableEntry, read_photo_table
from agespan.manifests.readers.split_column import parse_splits


def read_table_labels(root: CollectionRoot) -> LayoutResult:
    """Read `root` as a table if it is a file. Otherwise read the table that is stored among its photos, if any."""
    if root.path.is_file():
        entries = read_photo_table(root.path, IDENTITY_TABLE_COLUMNS, root.listing)
        return _convert_entries(root.path, entries)
    adjacent_tables = root.adjacent_tables
    if adjacent_tables.table_path is None:
        return LayoutResult()
    return _convert_entries(adjacent_tables.table_path, adjacent_tables.entries)


def _convert_entries(table_path: StoragePath, entries: list[PhotoTableEntry]) -> LayoutResult:
    """Return the labels in `entries`. Raise `InputError` for an invalid identity or split."""
    for entry in entries:  # Validate in the table's order, so that the error names the first invalid row.
        entry.get_validated_identity()
    result = LayoutResult(label_files=[table_path], splits_by_name=parse_splits(entries))
    # Use the order of a directory listing, so that reordering the rows does not change the dataset.
    for entry in sorted(entries, key=lambda entry: entry.path.parts):
        path = str(entry.path)
        name = entry.get_validated_identity()
        if entry.skip_reason:
            result.skip_reasons_by_path[path] = entry.skip_reason
            result.names_with_skipped_files.add(name)
            continue
        result.names_by_path[path] = name
        if entry.age is not None:
            result.ages_by_path[path] = entry.age
        if entry.extra_columns:
            result.extra_columns_by_path[path] = entry.extra_columns
    return result
