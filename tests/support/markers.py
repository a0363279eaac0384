"""Search files for marker strings and bytes, in every encoding and container that agespan could write them in."""

import base64
import binascii
import html
import io
import json
import re
import tarfile
import zipfile
from contextlib import suppress
from urllib.parse import unquote_plus

import pyarrow.parquet as pq
from PIL import Image, UnidentifiedImageError

ENCODINGS = ("utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be", "latin-1")
_BASE64_PATTERN = re.compile(rb"(?<![A-Za-z0-9+/])[A-Za-z0-9+/]{24,}={0,2}")
_JSON_ESCAPE_PATTERN = re.compile(r"(?:\\u[0-9a-fA-F]{4}|\\/)+")
_TAR_MAGIC_OFFSET = 257


def find_markers(root, markers, excluded_directories=()):
    """Return (relative path, marker) for each file below `root` that contains a marker, or has one in its path.

    Text is matched without regard to ASCII case. ONNX, RecordIO, pickle and JPEG files store strings and images
    uncompressed, so their raw bytes are searched.
    """
    encoded_markers = {marker: _encode_marker(marker) for marker in markers}
    matches = []
    for path in sorted(root.rglob("*")):
        relative_path = path.relative_to(root)
        is_excluded = any(name in excluded_directories for name in relative_path.parent.parts)
        if is_excluded or not path.is_file():
            continue
        contents = [data.lower() for data in (bytes(relative_path), *_extract_contents(path.read_bytes()))]
        for marker, encoded_forms in encoded_markers.items():
            if any(encoded_form in data for data in contents for encoded_form in encoded_forms):
                matches.append((str(relative_path), marker))
    return matches


def _encode_marker(marker):
    """Return the lower-case byte strings that represent `marker`."""
    if isinstance(marker, bytes):
        return [marker.lower()]
    return [marker.encode(encoding, "replace").lower() for encoding in ENCODINGS]


def _extract_contents(data):
    """Yield `data`, and recursively every byte string that it encodes or contains.

    Each `_read_*` function yields nothing unless `data` has its format.
    """
    yield data
    for read_parts in (_read_text, _read_tar, _read_zip, _read_parquet, _read_safetensors_metadata, _read_png_text):
        for part in read_parts(data):
            yield from _extract_contents(part)


def _read_text(data):
    """Yield the base64 payloads of UTF-8 text, and the text with its HTML, JSON or URL escapes decoded."""
    try:
        text = data.decode()
    except UnicodeDecodeError:
        return
    for match in _BASE64_PATTERN.finditer(data):
        with suppress(binascii.Error):
            yield base64.b64decode(match[0])
    text = re.sub(r"base64,[A-Za-z0-9+/=]+", "", text)
    unescaped_text = _JSON_ESCAPE_PATTERN.sub(lambda match: json.loads(f'"{match[0]}"'), html.unescape(text))
    for decoded_text in {unescaped_text, unquote_plus(text)}:
        if decoded_text != text:
            yield decoded_text.encode(errors="replace")


def _read_tar(data):
    """Yield the content of each file in a tar archive."""
    if data.startswith(b"ustar", _TAR_MAGIC_OFFSET):
        with tarfile.open(fileobj=io.BytesIO(data)) as archive:
            yield from (archive.extractfile(member).read() for member in archive if member.isfile())


def _read_safetensors_metadata(data):
    """Yield the metadata values of a safetensors file, which starts with a 64-bit header size and a JSON header."""
    if data[4:10] == b'\0\0\0\0{"':
        header_size = int.from_bytes(data[:8], "little")
        with suppress(ValueError):
            header = json.loads(data[8 : 8 + header_size])
            yield from (value.encode() for value in header.get("__metadata__", {}).values())


def _read_zip(data):
    """Yield the content of each file in a zip archive."""
    if data.startswith(b"PK\3\4"):
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            yield from map(archive.read, archive.namelist())


def _read_parquet(data):
    """Yield the schema metadata, the binary cells and the text of each column of a Parquet file."""
    if data.startswith(b"PAR1"):
        table = pq.read_table(io.BytesIO(data)).flatten()
        yield from (table.schema.metadata or {}).values()
        for column in table.columns:
            values = column.to_pylist()
            yield from (value for value in values if isinstance(value, bytes))
            yield "\n".join(value for value in values if isinstance(value, str)).encode()


def _read_png_text(data):
    """Yield the text chunks of a PNG file, which may be compressed."""
    if data.startswith(b"\x89PNG"):
        with suppress(UnidentifiedImageError), Image.open(io.BytesIO(data)) as image:
            yield "\n".join(image.text.values()).encode()
