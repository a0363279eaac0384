"""Oversized tables are rejected before they are expanded in the calling process."""

import tracemalloc
import zipfile

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import xlsxwriter

from agespan import InputError
from agespan.manifests.readers.table_converter import MAX_BYTES, MAX_CELLS, MAX_ROWS
from agespan.manifests.readers.tables import iter_table_rows

HEADER = b"path,identity\n"


def assert_rejected(path, message, max_allocated_bytes=20_000_000):
    """Assert that reading the table raises InputError with `message`, below `max_allocated_bytes` of peak memory."""
    tracemalloc.start()
    try:
        with pytest.raises(InputError, match=message):
            list(iter_table_rows(path, [("path",), ("identity",)]))
        _, peak_bytes = tracemalloc.get_traced_memory()
        assert peak_bytes < max_allocated_bytes
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("fragment", "repeat_count", "message"),
    [
        (b",", MAX_CELLS + 1, "25,000,000 cells"),
        (b",", 10_000_000, "line 2: the line has more than 1,000,000 characters"),
        (b'"\n"' + b"," * 1000, 10_000, "row 2: it has more than 1,000,000 characters"),
        (b"x,y\n", MAX_ROWS + 100, "1,000,000 rows"),
    ],
    ids=["cells", "line", "multi-line row", "rows"],
)
def test_oversized_text_table_is_rejected(tmp_path, fragment, repeat_count, message):
    path = tmp_path / "photos.csv"
    path.write_bytes(HEADER + fragment * repeat_count)
    assert_rejected(path, message, max_allocated_bytes=50_000_000)


def test_oversized_file_is_rejected_before_reading(tmp_path):
    path = tmp_path / "photos.csv"
    with path.open("wb") as file:
        file.write(HEADER)
        file.truncate(MAX_BYTES + 1)
    assert_rejected(path, "100,000,000 bytes")


def test_too_many_columns_are_rejected(tmp_path):
    path = tmp_path / "photos.csv"
    path.write_text("path,identity," + ",".join(map(str, range(300))))
    assert_rejected(path, "256 columns")


@pytest.mark.parametrize(
    ("row_count", "value_length", "message"),
    [(MAX_ROWS + 1, 1, "1,000,000 rows"), (1000, 101_000, "bytes when unpacked"), (1000, 5_000_000, "of memory")],
)
def test_parquet_file_that_expands_is_rejected(tmp_path, row_count, value_length, message):
    column = pa.DictionaryArray.from_arrays(pa.repeat(0, row_count), ["x" * value_length])
    table = pa.table({"path": pa.repeat("x", row_count), "identity": column})
    path = tmp_path / "photos.parquet"
    pq.write_table(table, path, compression="zstd", dictionary_pagesize_limit=2**30)
    assert_rejected(path, message)


def test_workbook_that_inflates_is_rejected(tmp_path):
    path = tmp_path / "photos.xlsx"
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        archive.writestr("xl/worksheets/sheet1.xml", bytes(MAX_BYTES + 1))
    assert_rejected(path, "bytes when unpacked")


def test_workbook_with_a_distant_cell_is_rejected(tmp_path):
    path = tmp_path / "photos.xlsx"
    with xlsxwriter.Workbook(path) as workbook:
        sheet = workbook.add_worksheet()
        sheet.write_row("A1", ["path", "identity"])
        sheet.write("CA1000000", "x")
    assert_rejected(path, "that a table may have")
