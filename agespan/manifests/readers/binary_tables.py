"""Read Parquet files and workbooks by running `table_converter` in a subprocess with a memory limit."""

import io
import json
import os
import signal
import subprocess
import sys
from collections.abc import Iterator
from itertools import groupby
from operator import itemgetter

from agespan.common.errors import InputError, WorkError
from agespan.common.storage.files import describe_os_error, read_limited_bytes
from agespan.common.storage.paths import StoragePath, get_file_size
from agespan.manifests.readers import table_converter

_TIMEOUT_SECONDS = 120
# Thread stacks and the arenas of Arrow's default allocator would count against the converter's memory limit.
_CONVERTER_ENVIRONMENT = {"ARROW_DEFAULT_MEMORY_POOL": "system", "OPENBLAS_NUM_THREADS": "1", "OMP_NUM_THREADS": "1"}
_SIGNATURES = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0", b"PAR1")  # Zip, OLE and Parquet.
_SIGNATURE_BYTES = 4


class UnreadableTableError(InputError):
    """The file is corrupt, encrypted or over a limit, so its content is unknown."""


def has_table_signature(path: StoragePath) -> bool:
    """Return whether the file starts with the magic number of a workbook or a Parquet file."""
    with path.open("rb") as file:
        return file.read(_SIGNATURE_BYTES) in _SIGNATURES


def read_sheets(path: StoragePath) -> Iterator[tuple[str, Iterator[list[str]]]]:
    """Yield the name and the rows of each visible sheet. The rows are valid until the next sheet is requested."""
    output_lines = io.BytesIO(_run_converter(path))
    batches = map(json.loads, output_lines)
    for sheet_name, sheet_batches in groupby(batches, itemgetter(0)):
        yield sheet_name, (row for _, rows in sheet_batches for row in rows)


def read_parquet_column_names(path: StoragePath) -> list[str]:
    """Return the column names, reading only the footer. Raise `UnreadableTableError` if that is corrupt."""
    import pyarrow.parquet  # Recipes import this module where only training is installed.

    try:
        with path.open("rb") as file:
            return pyarrow.parquet.read_schema(file).names
    except (pyarrow.ArrowException, OSError, ValueError) as error:
        if isinstance(error, OSError) and error.errno:  # Arrow reports corrupt data as an OSError without an errno.
            raise InputError(f"Cannot read {path}: {describe_os_error(error)}.") from None
        first_line = str(error).strip().partition("\n")[0]
        raise _make_corrupt_error(path, first_line) from None


def describe_exceeded_limit(path: StoragePath, limit_description: str) -> str:
    """Return the error message for a table that exceeds a limit such as '256 columns'."""
    return f"{path} has more than the {limit_description} that a table may have. Remove unneeded rows or columns."


def _run_converter(path: StoragePath) -> bytes:
    """Return the converter's output for `path`.

    Raise `UnreadableTableError` if the file is the cause of a failure, and `WorkError` for any other failure.
    """
    if get_file_size(path) > table_converter.MAX_BYTES:
        raise UnreadableTableError(describe_exceeded_limit(path, table_converter.BYTE_LIMIT_DESCRIPTION))
    data = read_limited_bytes(path, table_converter.MAX_BYTES, "a table")
    try:
        process = subprocess.run(
            [sys.executable, "-P", table_converter.__file__, path.suffix.lower()],
            input=data,
            capture_output=True,
            env=os.environ | _CONVERTER_ENVIRONMENT,
            timeout=_TIMEOUT_SECONDS,
        )
    except subprocess.TimeoutExpired:
        raise UnreadableTableError(f"Reading {path} timed out after {_TIMEOUT_SECONDS} s. Save it as CSV.") from None
    message = process.stderr.decode(errors="replace").strip().rpartition("\n")[2]
    match process.returncode:
        case 0:
            return process.stdout
        case table_converter.EXIT_LIMIT_EXCEEDED:
            raise UnreadableTableError(describe_exceeded_limit(path, message))
        case table_converter.EXIT_CORRUPT:
            raise _make_corrupt_error(path, message)
        case table_converter.EXIT_ENCRYPTED:
            raise UnreadableTableError(f"{path} is password-protected. Save a copy without a password.")
        case status if status == -signal.SIGABRT:  # Native code aborts when an allocation fails.
            raise UnreadableTableError(describe_exceeded_limit(path, table_converter.MEMORY_LIMIT_DESCRIPTION))
    raise WorkError(f"The process that reads {path} exited with status {process.returncode}: {message}")


def _make_corrupt_error(path: StoragePath, cause: str) -> UnreadableTableError:
    format_name = "Parquet" if path.suffix.lower() == ".parquet" else "a workbook"
    return UnreadableTableError(f"Cannot read {path} as {format_name}: {cause}")
