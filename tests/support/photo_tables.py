"""Builders for photo collections and their tables, and one example table with the labels expected from it."""

from pathlib import Path
from typing import NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq
import xlsxwriter

from agespan.manifests.readers.collection import PhotoSettings, read_collection


class PhotoLabels(NamedTuple):
    """The labels of one photo of a collection. `path` is relative to the table."""

    identity: str
    path: str
    age: float | None
    extra_columns: dict[str, str] | None


EXAMPLE_PATHS = ["a/1.jpg", "a/2.jpg", "Zoë/é.png", "n.jpg"]
EXAMPLE_HEADER = "path,identity,age,skin_tone\n"
EXAMPLE_ROWS = ["a/1.jpg,007,34.5,II\n", "a/2.jpg,007,,II\n", "Zoë/é.png,Zoë,0,\n", "n.jpg,NA,61,NA\n"]
EXAMPLE_CSV = EXAMPLE_HEADER + "".join(EXAMPLE_ROWS)
EXAMPLE_LABELS = [
    PhotoLabels("007", "a/1.jpg", 34.5, {"skin_tone": "II"}),
    PhotoLabels("007", "a/2.jpg", None, {"skin_tone": "II"}),
    PhotoLabels("NA", "n.jpg", 61, {"skin_tone": "NA"}),
    PhotoLabels("Zoë", "Zoë/é.png", 0, {"skin_tone": ""}),
]

_FIRST_ROW_INDEX = 2
_FIRST_COLUMN_INDEX = 1


def create_empty_files(root, relative_paths):
    """Create an empty file, and its parent directories, at each of `relative_paths`. Return `root`."""
    for relative_path in relative_paths:
        path = root / relative_path
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()
    return root


def write_workbook(path, rows_by_sheet_name, hidden_sheet_names=()):
    """Write each sheet's rows from cell B3 on, and return `path`. A value such as '#N/A' becomes a formula's error."""
    with xlsxwriter.Workbook(path) as workbook:
        for sheet_name, rows in rows_by_sheet_name.items():
            sheet = workbook.add_worksheet(sheet_name)
            if sheet_name in hidden_sheet_names:
                sheet.hide()
            for row_index, row in enumerate(rows, _FIRST_ROW_INDEX):
                for column_index, value in enumerate(row, _FIRST_COLUMN_INDEX):
                    if str(value).startswith("#"):
                        sheet.write_formula(row_index, column_index, "=NA()", None, value)
                    else:
                        sheet.write(row_index, column_index, value)
    return path


def read_photos(location, seed=0, **settings):
    """Return the collection at `location`. `settings` are fields of `PhotoSettings`."""
    return read_collection(location, PhotoSettings(**settings), seed)


def read_text_table(directory, content, file_name="photos.csv", **settings):
    """Write `content`, which is text or bytes, to a table in `directory`, and return the collection that it lists."""
    path = directory / file_name
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return read_photos(path, **settings)


def read_parquet_table(directory, columns):
    """Write `columns` to photos.parquet in `directory`, and return the collection that it lists."""
    path = directory / "photos.parquet"
    pq.write_table(pa.table(columns), path)
    return read_photos(path)


def list_photo_labels(collection):
    """Return the `PhotoLabels` of each photo of a `collection` that was read from a table."""
    return [
        PhotoLabels(
            identity=name,
            path=str(Path(path).relative_to(collection.root.parent)),
            age=collection.ages_by_path.get(path),
            extra_columns=collection.extra_columns_by_path.get(path),
        )
        for name, paths in collection.paths_by_name.items()
        for path in paths
    ]


def count_photos_by_name(collection):
    return {name: len(paths) for name, paths in collection.paths_by_name.items()}
