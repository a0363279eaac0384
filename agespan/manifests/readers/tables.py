"""Parse text tables, workbooks and Parquet files into rows of text cells, and enforce size limits on them."""

import csv
import io
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, islice
from typing import NamedTuple

from agespan.common.errors import InputError
from agespan.common.storage.files import read_limited_bytes
from agespan.common.storage.paths import StoragePath
from agespan.common.text import MAX_LINE_LENGTH, decode_text, iter_lines, read_text_prefix
from agespan.manifests.readers.binary_tables import describe_exceeded_limit, read_parquet_column_names, read_sheets
from agespan.manifests.readers.normalization import normalize_nfc
from agespan.manifests.readers.table_converter import (
    CELL_LIMIT_DESCRIPTION,
    MAX_BYTES,
    MAX_CELLS,
    MAX_HEADER_ROWS,
    MAX_ROWS,
    ROW_LIMIT_DESCRIPTION,
)

TEXT_SUFFIXES = (".csv", ".tsv", ".tab", ".txt")
WORKBOOK_SUFFIXES = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")
TABLE_SUFFIXES = (*TEXT_SUFFIXES, *WORKBOOK_SUFFIXES, ".parquet")
MAX_COLUMNS = 256

_DELIMITERS = ",;\t| "
_HEADER_BYTES = 128_000  # Below the csv module's field size limit, so that parsing this prefix cannot fail.

type RequiredColumns = Sequence[tuple[str, ...]]
"""The alternative names of each required column. The header is the first row that has one name from each tuple."""
type TablePreview = list[list[str]]
"""The first rows of a sheet, or of a text file as one delimiter splits it."""
type _Records = Iterator[tuple[int, list[str]]]
"""The row number and the unprocessed cells of the header, and then of each row below it."""


class MissingHeaderError(InputError):
    """The file lacks the required columns. `previews` lets the caller decide whether it is an unrelated table."""

    def __init__(self, message: str, previews: Sequence[TablePreview] = ()) -> None:
        super().__init__(message)
        self.previews = previews


@dataclass(frozen=True, slots=True)
class TableRow:
    """The cells of one row by column name, and its position for error messages."""

    table_path: StoragePath
    number: int
    """The row number that a spreadsheet shows."""
    cells: dict[str, str]

    def make_error(self, cause: str) -> InputError:
        """Return an error whose message is the table's path, the row number and `cause`."""
        return _make_row_error(self.table_path, self.number, cause)


class _TextHeader(NamedTuple):
    """The delimiter of a text table, and the number of rows above its header."""

    delimiter: str
    row_index: int


def iter_table_rows(path: StoragePath, required_columns: RequiredColumns) -> Iterator[TableRow]:
    """Yield the non-empty rows below the header, with stripped cells under normalized column names.

    Raise `MissingHeaderError` if no row has `required_columns`, and `InputError` for a malformed or oversized table.
    """
    records = _read_records(path, required_columns)
    _, header_record = next(records)
    header = [cell.strip() for cell in header_record]
    columns = _parse_header(path, header)
    for row_count, (row_number, record) in enumerate(records, 1):
        if not any(record):
            continue
        if row_count * len(columns) > MAX_CELLS:
            raise InputError(describe_exceeded_limit(path, CELL_LIMIT_DESCRIPTION))
        values = [cell.strip() for cell in record]
        if any(values[len(columns) :]):
            cause = "it has more cells than the header. Quote cells that contain the delimiter."
            raise _make_row_error(path, row_number, cause)
        cells = dict.fromkeys(columns, "")  # A row may be shorter than the header.
        cells.update(zip(columns, values, strict=False))
        cells.pop("", None)  # A data frame's index has no name.
        if any(cells.values()) and values != header:  # Concatenated files repeat the header.
            yield TableRow(path, row_number, cells)


def normalize_column_name(cell: str) -> str:
    """Return a header cell such as ' Skin Tone' as 'skin_tone'."""
    return "_".join(normalize_nfc(cell).lower().split())


def _parse_header(path: StoragePath, header: list[str]) -> list[str]:
    """Return the normalized column names, without trailing empty ones. Raise `InputError` for a duplicate name."""
    columns = [normalize_column_name(cell) for cell in header]
    while not columns[-1]:
        columns.pop()
    if len(columns) > MAX_COLUMNS:
        raise InputError(describe_exceeded_limit(path, f"{MAX_COLUMNS} columns"))
    if duplicates := [column for column, count in Counter(columns).items() if column and count > 1]:
        raise InputError(f"{path}: the header has the column {duplicates[0]!r} twice. Rename or remove one.")
    return columns


def _read_records(path: StoragePath, required_columns: RequiredColumns) -> _Records:
    """Return the records of `path`, in the format that its suffix indicates."""
    suffix = path.suffix.lower()
    if suffix in TEXT_SUFFIXES:
        return _read_text_records(path, required_columns)
    if suffix in WORKBOOK_SUFFIXES:
        return _read_workbook_records(path, required_columns)
    if suffix == ".parquet":
        return _read_parquet_records(path, required_columns)
    raise InputError(f"{path} is neither a directory nor a table. Save a table as one of {' '.join(TABLE_SUFFIXES)}.")


def _read_text_records(path: StoragePath, required_columns: RequiredColumns) -> _Records:
    """Yield the records of a delimited text file."""
    delimiter, header_index = _find_text_header(path, required_columns)
    lines = iter_lines(_read_table_text(path, delimiter), path)
    row_number = 1
    row_length = 0

    def iter_checked_lines() -> Iterator[str]:
        """Yield `lines`, and limit the length of a row, which quoted line breaks let span any number of lines."""
        nonlocal row_length
        for line in lines:
            row_length += len(line)
            if row_length > MAX_LINE_LENGTH:
                raise _make_row_error(path, row_number, f"it has more than {MAX_LINE_LENGTH:,} characters.")
            yield line

    # Without strict=True, an unclosed quote turns the rest of the file into one cell.
    reader = csv.reader(iter_checked_lines(), delimiter=delimiter, skipinitialspace=True, strict=True)
    try:
        for record in reader:
            if row_number > header_index:
                yield row_number, record
            row_number += 1
            row_length = 0
    except csv.Error as error:
        raise _make_row_error(path, row_number, f"{error}. Close each quote, and double those inside a cell.") from None


def _read_table_text(path: StoragePath, delimiter: str) -> str:
    """Return the decoded file, after checking its numbers of bytes, cells and rows without parsing it."""
    data = read_limited_bytes(path, MAX_BYTES, "a table")
    if delimiter != " " and data.count(delimiter.encode()) > MAX_CELLS:  # Repeated spaces are one delimiter.
        raise InputError(describe_exceeded_limit(path, CELL_LIMIT_DESCRIPTION))
    text = decode_text(data)
    line_count = max(text.count("\n"), text.count("\r"))
    if line_count - MAX_HEADER_ROWS > MAX_ROWS:
        raise InputError(describe_exceeded_limit(path, ROW_LIMIT_DESCRIPTION))
    return text


def _find_text_header(path: StoragePath, required_columns: RequiredColumns) -> _TextHeader:
    """Find the delimiter and the row that yield `required_columns`. Raise `MissingHeaderError` if there are none.

    Each delimiter is tried in turn, because title rows would mislead a choice by frequency.
    """
    text = read_text_prefix(path, _HEADER_BYTES)
    previews = []
    for delimiter in _DELIMITERS:
        reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True)
        preview = list(islice(reader, MAX_HEADER_ROWS))
        index = _find_header_index(preview, required_columns)
        if index is not None and (delimiter != " " or _has_equal_width_below(preview, index)):
            return _TextHeader(delimiter, index)
        previews.append(preview)
    raise _make_header_error(path, required_columns, previews)


def _has_equal_width_below(preview: TablePreview, header_index: int) -> bool:
    """Return whether the next row is as wide as the header, unlike after a sentence that has the column names."""
    widths = [_count_non_empty_cells(record) for record in preview[header_index:] if any(record)]
    return len(widths) > 1 and widths[1] == widths[0]


def _count_non_empty_cells(record: list[str]) -> int:
    return sum(1 for cell in record if cell)


def _read_workbook_records(path: StoragePath, required_columns: RequiredColumns) -> _Records:
    """Yield the records of the visible sheet that has `required_columns`. Raise `InputError` if several have them."""
    previews = []
    table_sheet_name = None
    for sheet_name, rows in read_sheets(path):
        preview = list(islice(rows, MAX_HEADER_ROWS))
        previews.append(preview)
        header_index = _find_header_index(preview, required_columns)
        if header_index is None:
            continue
        if table_sheet_name is not None:
            raise InputError(
                f"{path}: the sheets {table_sheet_name!r} and {sheet_name!r} both have the required columns. "
                "Merge them, or hide one."
            )
        table_sheet_name = sheet_name
        yield from enumerate(chain(preview[header_index:], rows), header_index + 1)
    if table_sheet_name is None:
        raise _make_header_error(path, required_columns, previews)


def _read_parquet_records(path: StoragePath, required_columns: RequiredColumns) -> _Records:
    """Yield the column names as row 0, and then the rows. The names are checked before the data is fetched."""
    header = read_parquet_column_names(path)
    preview = [header]
    if _find_header_index(preview, required_columns) is None:
        raise _make_header_error(path, required_columns, [preview])
    _parse_header(path, header)  # The converter selects columns by name, so reject duplicates first.
    for _, rows in read_sheets(path):
        yield from enumerate(rows)


def _find_header_index(preview: TablePreview, required_columns: RequiredColumns) -> int | None:
    """Return the index of the first row of `preview` that has `required_columns`, or None."""
    for index, record in enumerate(preview):
        columns = {normalize_column_name(cell) for cell in record}
        if all(columns.intersection(alternatives) for alternatives in required_columns):
            return index
    return None


def _make_header_error(
    path: StoragePath, required_columns: RequiredColumns, previews: list[TablePreview]
) -> MissingHeaderError:
    """Return an error that contrasts `required_columns` with the widest row of `previews`, the probable header."""
    column_descriptions = [" or ".join(map(repr, alternatives)) for alternatives in required_columns]
    expected = " and ".join(column_descriptions)
    widest_row = max(chain.from_iterable(previews), key=_count_non_empty_cells, default=[])
    if not any(widest_row):
        actual = "it is empty"
    elif any("\0" in cell for cell in widest_row):
        actual = "it has null characters, as binary data and UTF-16 without a byte-order mark do. Save it as UTF-8"
    else:
        actual = f"it has {', '.join(widest_row)!r:.120}"
    return MissingHeaderError(f"{path} needs a header with the columns {expected}, but {actual}.", previews)


def _make_row_error(table_path: StoragePath, row_number: int, cause: str) -> InputError:
    return InputError(f"{table_path}, row {row_number}: {cause}")
