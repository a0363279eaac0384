"""A script that converts a Parquet file or a workbook on standard input to JSON lines of text cells.

A few kilobytes of either format can make its parser allocate gigabytes before any size is known, and the workbook
parser aborts when an allocation fails. The parsers therefore run in this process, under a memory limit. It imports
nothing from agespan, so that it starts quickly.

Each output line is `[sheet_name, rows]`. A Parquet file has one unnamed sheet, whose first row is the column names.
"""

import io
import json
import resource
import sys
import zipfile
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import batched
from typing import Any

MAX_BYTES = 100_000_000
MAX_ROWS = 1_000_000
MAX_CELLS = 25_000_000
MAX_MEMORY_BYTES = 380_000_000
MAX_HEADER_ROWS = 50

BYTE_LIMIT_DESCRIPTION = f"{MAX_BYTES:,} bytes"
UNPACKED_LIMIT_DESCRIPTION = f"{MAX_BYTES:,} bytes when unpacked"
ROW_LIMIT_DESCRIPTION = f"{MAX_ROWS:,} rows"
CELL_LIMIT_DESCRIPTION = f"{MAX_CELLS:,} cells"
MEMORY_LIMIT_DESCRIPTION = f"{MAX_MEMORY_BYTES:,} bytes of memory when unpacked"

# With these exit statuses, the last line of standard error is the exceeded limit or the parser's message.
EXIT_LIMIT_EXCEEDED = 3
EXIT_CORRUPT = 4
EXIT_ENCRYPTED = 5

_BATCH_ROW_COUNT = 256
_MAX_EXACT_INTEGER = 10**15  # Excel keeps 15 significant digits.
_MIN_OFFSET_BYTES = 4  # Arrow stores an offset for each variable-length value.
_PANDAS_INDEX_PREFIX = "__index_level_"

type _Batches = Iterator[tuple[str, Iterable[Iterable[str]]]]
"""The sheet name and the rows of each batch."""


class _LimitError(Exception):
    """The table exceeds a limit. The message is one of the `*_LIMIT_DESCRIPTION` constants."""


def _check_limit(value: int, max_value: int, description: str) -> None:
    if value > max_value:
        raise _LimitError(description)


def _convert_parquet(data: bytes) -> _Batches:
    """Yield the column names and then the rows of a Parquet file, without the index that pandas adds."""
    import pyarrow.parquet

    file = pyarrow.parquet.ParquetFile(pyarrow.BufferReader(data), pre_buffer=False)
    _check_parquet_size(file)
    column_names = [name for name in file.schema_arrow.names if not name.startswith(_PANDAS_INDEX_PREFIX)]
    yield "", [column_names]
    for batch in file.iter_batches(_BATCH_ROW_COUNT, use_threads=False):
        columns = [_format_column(batch.column(name)) for name in column_names]
        yield "", zip(*columns, strict=True)


def _check_parquet_size(file: Any) -> None:
    """Raise `_LimitError` if the `ParquetFile` has too many rows, cells or decoded bytes."""
    import pyarrow.types

    metadata = file.metadata
    _check_limit(metadata.num_rows, MAX_ROWS, ROW_LIMIT_DESCRIPTION)
    row_groups = [metadata.row_group(index) for index in range(metadata.num_row_groups)]
    _check_limit(sum(group.total_byte_size for group in row_groups), MAX_BYTES, UNPACKED_LIMIT_DESCRIPTION)
    value_count = sum(group.column(index).num_values for group in row_groups for index in range(group.num_columns))
    _check_limit(value_count, MAX_CELLS, CELL_LIMIT_DESCRIPTION)
    # total_byte_size counts a repeated value once, so the decoded columns are measured too.
    byte_count = 0
    for batch in file.iter_batches(_BATCH_ROW_COUNT, use_threads=False):
        for column in batch.columns:
            values = column.dictionary_decode() if pyarrow.types.is_dictionary(column.type) else column
            if not pyarrow.types.is_primitive(values.type):
                byte_count += values.nbytes - _MIN_OFFSET_BYTES * len(values)
        _check_limit(byte_count, MAX_BYTES, UNPACKED_LIMIT_DESCRIPTION)


def _format_column(column: Any) -> list[str]:
    """Return the values of an Arrow array as text, with null and NaN as empty cells.

    Arrow's string cast is used where one exists, because it formats 7.0 as '7', as a spreadsheet does.
    """
    import pyarrow

    nan_text = "nan" if pyarrow.types.is_floating(column.type) else None
    with suppress(pyarrow.ArrowNotImplementedError):
        column = column.cast(pyarrow.string())
    return ["" if value is None or value == nan_text else str(value) for value in column.to_pylist()]


def _convert_workbook(data: bytes) -> _Batches:
    """Yield the rows of each visible, non-empty sheet, after checking the sheet against the limits."""
    from python_calamine import SheetVisibleEnum, load_workbook

    _check_archive_size(data)
    workbook = load_workbook(io.BytesIO(data))
    cell_count = 0
    character_count = 0
    for metadata in workbook.sheets_metadata:
        if metadata.visible != SheetVisibleEnum.Visible:
            continue
        sheet: Any = workbook.get_sheet_by_name(metadata.name, load_merged_cells=False)
        if sheet.end is None:
            continue
        row_count = sheet.end[0] + 1
        _check_limit(row_count - MAX_HEADER_ROWS, MAX_ROWS, ROW_LIMIT_DESCRIPTION)
        cell_count += row_count * sheet.width
        _check_limit(cell_count, MAX_CELLS, CELL_LIMIT_DESCRIPTION)
        for row in sheet.iter_rows():
            character_count += sum(len(value) for value in filter(None, row) if isinstance(value, str))
            _check_limit(character_count, MAX_BYTES, UNPACKED_LIMIT_DESCRIPTION)
        for rows in batched(sheet.iter_rows(preserve_errors=True), _BATCH_ROW_COUNT):
            yield metadata.name, [map(_format_cell, row) for row in rows]


def _check_archive_size(data: bytes) -> None:
    """Raise `_LimitError` if `data` is a zip archive, as all workbooks but `.xls` are, and inflates past the limit."""
    if not zipfile.is_zipfile(io.BytesIO(data)):
        return
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        unpacked_bytes = sum(member.file_size for member in archive.infolist())
        _check_limit(unpacked_bytes, MAX_BYTES, UNPACKED_LIMIT_DESCRIPTION)
        corrupt_member_name = archive.testzip()  # The parser would inflate past a false file_size.
        if corrupt_member_name is not None:
            raise ValueError(f"the checksum of {corrupt_member_name} is wrong")


def _format_cell(value: Any) -> str:
    """Format `value` as Excel writes it to CSV."""
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, int | float):
        return f"{value:.15g}" if abs(value) < _MAX_EXACT_INTEGER else f"{value:.14E}"
    return str(getattr(value, "value", value))  # A CellError's value is its text, such as '#N/A'.


def _write_batches(batches: _Batches) -> None:
    """Write each batch to standard output as one JSON line."""
    for sheet_name, rows in batches:
        line = json.dumps([sheet_name, [list(row) for row in rows]], ensure_ascii=False, separators=(",", ":"))
        sys.stdout.buffer.write(f"{line}\n".encode())


def main() -> int:
    """Convert standard input, whose file suffix is the only argument, and return the exit status."""
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # A core dump would contain the table.
    with suppress(ValueError):  # The hard limit is already lower.
        resource.setrlimit(resource.RLIMIT_DATA, (MAX_MEMORY_BYTES, MAX_MEMORY_BYTES))
    convert = _convert_parquet if sys.argv[1] == ".parquet" else _convert_workbook
    try:
        _write_batches(convert(sys.stdin.buffer.read()))
    except _LimitError as error:
        print(error, file=sys.stderr)
        return EXIT_LIMIT_EXCEEDED
    except MemoryError:
        print(MEMORY_LIMIT_DESCRIPTION, file=sys.stderr)
        return EXIT_LIMIT_EXCEEDED
    except ImportError, KeyboardInterrupt:
        raise
    except BaseException as error:  # A Rust panic is not an Exception.
        error_name = type(error).__name__
        first_line = str(error).strip().partition("\n")[0]
        print(first_line or error_name, file=sys.stderr)
        return EXIT_ENCRYPTED if error_name == "PasswordError" else EXIT_CORRUPT
    return 0


if __name__ == "__main__":
    sys.exit(main())
