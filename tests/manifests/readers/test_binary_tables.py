"""Workbooks and Parquet files give the same labels as the equivalent CSV file."""

import pyarrow as pa
import pytest

from agespan import InputError
from tests.support.photo_tables import (
    EXAMPLE_LABELS,
    EXAMPLE_PATHS,
    PhotoLabels,
    list_photo_labels,
    read_parquet_table,
    read_photos,
    write_workbook,
)

HEADER = ["Path", "Identity", "Age", "Skin tone"]
ROWS = [
    ["a/1.jpg", "007", 34.5, "II"],
    ["a/2.jpg", "007", None, "II"],
    ["Zoë/é.png", "Zoë", 0, None],
    ["n.jpg", "NA", 61, "NA"],
]


def read_workbook(directory, rows_by_sheet_name, hidden_sheet_names=()):
    """Write photos.xlsx in `directory`, and return the collection that it lists."""
    return read_photos(write_workbook(directory / "photos.xlsx", rows_by_sheet_name, hidden_sheet_names))


def test_visible_sheet_with_the_required_columns_is_read(example_directory):
    sheets = {
        "Notes": [["Collected in 2024"]],
        "Empty": [],
        "Old": [HEADER, ROWS[0]],
        "Photos": [["Title"], HEADER, *ROWS],
    }
    collection = read_workbook(example_directory, sheets, hidden_sheet_names=["Old"])
    assert list_photo_labels(collection) == EXAMPLE_LABELS


def test_numeric_workbook_identity_is_formatted_as_in_csv(example_directory):
    collection = read_workbook(example_directory, {"Photos": [HEADER, ["n.jpg", 123456789012]]})
    assert list(collection.paths_by_name) == ["123456789012"]


@pytest.mark.parametrize(
    ("sheets", "message"),
    [
        ({"Photos": [HEADER, ROWS[0], ["n.jpg", "#N/A"]]}, "row 5: the identity '#N/A' is a spreadsheet error value"),
        ({"Photos": [HEADER, ["n.jpg", "Ada", "#VALUE!"]]}, "row 4: the age '#VALUE!' is not a number"),
        ({"Photos": [HEADER, ["n.jpg", 12345678901234567]]}, "row 4: .* is a rounded number"),
        ({"Train": [HEADER, ROWS[0]], "Test": [HEADER, ROWS[3]]}, "the sheets 'Train' and 'Test'"),
        ({"Photos": [["file", "person"]]}, "needs a header .* 'file, person'"),
    ],
)
def test_invalid_workbook_is_rejected(example_directory, sheets, message):
    with pytest.raises(InputError, match=message):
        read_workbook(example_directory, sheets)


def test_parquet_file_from_pandas_gives_the_same_labels_as_csv(example_directory):
    columns = {
        "Path": EXAMPLE_PATHS,
        "identity": pa.array(["007", "007", "Zoë", "NA"]).dictionary_encode(),
        "age": [34.5, float("nan"), 0, 61],
        "skin tone": ["II", "II", None, "NA"],
        "__index_level_0__": [4, 5, 6, 7],
    }
    assert list_photo_labels(read_parquet_table(example_directory, columns)) == EXAMPLE_LABELS


def test_typed_parquet_columns_are_formatted_as_text(example_directory):
    columns = {"path": ["n.jpg"], "identity": [7.0], "age": pa.array([34.1], pa.float32()), "box": [[1, 2]]}
    collection = read_parquet_table(example_directory, columns)
    assert list_photo_labels(collection) == [PhotoLabels("7", "n.jpg", 34.1, {"box": "[1, 2]"})]


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"path": ["n.jpg", "a/1.jpg"], "identity": ["Ada", None]}, "row 2: the identity is empty"),
        ({"path": ["n.jpg"]}, "needs a header"),
    ],
)
def test_invalid_parquet_error_names_file_and_cause(example_directory, columns, message):
    with pytest.raises(InputError, match=message) as raised:
        read_parquet_table(example_directory, columns)
    assert str(example_directory / "photos.parquet") in str(raised.value)
