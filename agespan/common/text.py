"""Decode the text files that users provide."""

import logging
import re
from collections.abc import Iterator

from agespan.common.errors import InputError
from agespan.common.storage.files import describe_os_error, read_limited_bytes
from agespan.common.storage.paths import StoragePath

MAX_LINE_LENGTH = 1_000_000

_LINE_PATTERN = re.compile(rf"[^\r\n]{{1,{MAX_LINE_LENGTH + 1}}}(?:\r\n?|\n)?|\r\n?|\n")

logging.getLogger("bs4.dammit").setLevel(logging.ERROR)  # It warns of undecodable characters in an empty file.


def decode_text(data: bytes) -> str:
    """Decode `data` as its byte-order mark specifies, otherwise as UTF-8 if valid, otherwise as Windows-1252."""
    from bs4.dammit import UnicodeDammit  # The import takes 0.1 s, and most workers decode no text.

    # Latin-1 accepts every byte, so the library never reaches its statistical detector, which misreads short files.
    return UnicodeDammit(data, user_encodings=["utf-8", "windows-1252", "latin-1"]).unicode_markup or ""


def read_text(path: StoragePath, max_bytes: int, description: str) -> str:
    """Read `path` with `read_limited_bytes`, and decode it with `decode_text`."""
    return decode_text(read_limited_bytes(path, max_bytes, description))


def read_text_prefix(path: StoragePath, byte_count: int) -> str:
    """Decode the first `byte_count` bytes of `path`. If they end inside a character, non-ASCII text may be wrong."""
    try:
        with path.open("rb") as file:
            return decode_text(file.read(byte_count))
    except OSError as error:
        raise InputError(f"Cannot read {path}: {describe_os_error(error)}.") from None


def iter_lines(text: str, path: StoragePath) -> Iterator[str]:
    """Yield each line of `text` with its terminator. Raise InputError, naming `path`, above `MAX_LINE_LENGTH`."""
    # `io.StringIO` would copy `text` at four bytes per character.
    for line_number, match in enumerate(_LINE_PATTERN.finditer(text), 1):
        line = match[0]
        if len(line) > MAX_LINE_LENGTH:
            raise make_line_error(path, line_number, f"the line has more than {MAX_LINE_LENGTH:,} characters.")
        yield line


def make_line_error(path: StoragePath, line_number: int, cause: str) -> InputError:
    return InputError(f"{path}, line {line_number}: {cause}")
