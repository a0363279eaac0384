"""Read and write insightface's RecordIO files without MXNet. The photo in a record is named `FILE.rec#OFFSET`.

A record consists of one or more parts. Each has a `_PART_HEADER` and data, padded to a multiple of four bytes. Joined
by the magic number, the parts' data is the payload: a `_PAYLOAD_HEADER`, optional float32 labels, and an encoded image.
"""

import io
import math
import re
import struct
from collections.abc import Iterable, Iterator, Sequence
from typing import BinaryIO, NamedTuple

from agespan.common.errors import InputError
from agespan.common.storage.files import read_limited_bytes
from agespan.common.storage.listing import ListingCache
from agespan.common.storage.paths import StoragePath, get_file_size, parse_path

MAX_INDEX_BYTES = 500_000_000
MAX_RECORD_BYTES = 32_000_000

_MAGIC = struct.pack("<I", 0xCED7230A)
_ALIGNMENT_BYTES = 4
_PART_HEADER = struct.Struct("<4sI")
"""The magic number, and a word with the part type in its high bits and the data size in the low `_SIZE_BIT_COUNT`."""
_SIZE_BIT_COUNT = 29
_ONLY_PART, _FIRST_PART, _MIDDLE_PART, _LAST_PART = range(4)
_MAX_PART_COUNT = 1000

_PAYLOAD_HEADER = struct.Struct("<IfQQ")
"""The number of labels after this header, the label if that number is 0, the record's key, and an unused word."""
_LABEL = struct.Struct("<f")
_MAX_LABEL = 2**24  # float32 cannot represent every larger integer, so identities would be merged.

_RECORD_NAME_PATTERN = re.compile(r"(?is)(?P<path>.*\.rec)#[0-9]+")
_INDEX_LINE_PATTERN = re.compile(r"\s*[0-9]{1,18}\s+(?P<offset>[0-9]{1,18})\s*")


class CorruptRecordError(Exception):
    """A record cannot be parsed. The message becomes part of the photo's skip reason."""


class _Record(NamedTuple):
    label: float
    """The first label, if there are several."""
    image: bytes
    """Empty in a metadata record."""


def strip_record_offset(photo_name: str) -> str:
    """Return the path of the file that contains the photo: `photo_name` itself, unless it is `FILE.rec#OFFSET`."""
    if "#" not in photo_name:  # This is faster than the pattern.
        return photo_name
    match = _RECORD_NAME_PATTERN.fullmatch(photo_name)
    return match["path"] if match else photo_name


class RecordVersionCache(ListingCache):
    """A ListingCache for record names, in which each record has the version of its `.rec` file."""

    def __init__(self) -> None:
        super().__init__()
        self._versions_by_record_file: dict[str, str | None] = {}

    def get_version(self, file: str) -> str | None:
        path = strip_record_offset(file)
        if path not in self._versions_by_record_file:
            self._versions_by_record_file[path] = super().get_version(path)
        return self._versions_by_record_file[path]

    def is_readable(self, file: str) -> bool:
        """Return True, since the `.rec` file was already read when its records were listed."""
        return True


def read_record_image(record_name: str) -> bytes:
    """Return the encoded image of the record `FILE.rec#OFFSET`. Raise CorruptRecordError if it cannot be parsed."""
    path, _, offset = record_name.rpartition("#")
    with parse_path(path).open("rb") as file:
        return _parse_payload(_read_payload(file, int(offset))).image


def iter_record_labels(path: StoragePath) -> Iterator[tuple[str, int | CorruptRecordError]]:
    """Yield the name of each image record in `path`, with its identity label or the error from parsing it.

    Metadata records are skipped. Raise InputError if the `.idx` file beside `path` is missing or invalid.
    """
    offsets = _read_record_offsets(path)
    file_size = get_file_size(path)
    with path.open("rb") as file:
        for offset, next_offset in zip(offsets, [*offsets[1:], file_size], strict=True):
            record_name = f"{path}#{offset}"
            # Limiting each record to its own extent keeps the total read size within the file size.
            max_bytes = min(next_offset, file_size) - offset
            try:
                record = _parse_payload(_read_payload(file, offset, max_bytes))
                if record.image:
                    yield record_name, _convert_to_identity(record.label)
            except CorruptRecordError as error:
                yield record_name, error.with_traceback(None)


def _convert_to_identity(label: float) -> int:
    if not (math.isfinite(label) and label.is_integer() and 0 <= label <= _MAX_LABEL):
        raise CorruptRecordError(f"its label, {label:g}, is not a person's number")
    return int(label)


def _read_record_offsets(path: StoragePath) -> list[int]:
    """Return the distinct byte offsets, in ascending order, from the `.idx` file of the `.rec` file at `path`."""
    index_path = path.parent / f"{path.stem}.idx"
    text = read_limited_bytes(index_path, MAX_INDEX_BYTES, "a RecordIO index").decode("utf-8-sig", errors="replace")
    offsets = set[int]()
    for line_number, line in enumerate(io.StringIO(text, newline=None), 1):
        if match := _INDEX_LINE_PATTERN.fullmatch(line):
            offsets.add(int(match["offset"]))
        elif line.strip():
            raise InputError(f"{index_path}, line {line_number}: {line.strip()!r:.60} is not a key and an offset.")
    if not offsets:
        raise InputError(f"{index_path} lists no records.")
    return sorted(offsets)


def _read_payload(file: BinaryIO, offset: int, max_bytes: int = MAX_RECORD_BYTES) -> bytes:
    """Return the joined parts of the record at `offset`. Raise CorruptRecordError if it exceeds `max_bytes`."""
    end_offset = offset + min(max_bytes, MAX_RECORD_BYTES)
    parts: list[bytes] = []
    while len(parts) < _MAX_PART_COUNT:
        data_offset = offset + _PART_HEADER.size
        header = b""
        if data_offset <= end_offset and file.seek(offset) == offset:
            header = file.read(_PART_HEADER.size)
        if len(header) < _PART_HEADER.size:
            raise CorruptRecordError("the record is cut off")

        magic, type_and_size = _PART_HEADER.unpack(header)
        part_type, size = divmod(type_and_size, 1 << _SIZE_BIT_COUNT)
        expected_types = (_MIDDLE_PART, _LAST_PART) if parts else (_ONLY_PART, _FIRST_PART)
        if magic != _MAGIC or part_type not in expected_types:
            raise CorruptRecordError("there is no record where the index says")

        part = file.read(size) if data_offset + size <= end_offset else b""
        if len(part) < size:
            raise CorruptRecordError(f"the record is cut off, or has more than {MAX_RECORD_BYTES:,} bytes")
        parts.append(part)
        if part_type in (_ONLY_PART, _LAST_PART):
            return _MAGIC.join(parts)
        offset = data_offset + size + _get_padding_size(size)
    raise CorruptRecordError("the record has too many parts")


def _parse_payload(payload: bytes) -> _Record:
    if len(payload) < _PAYLOAD_HEADER.size:
        raise CorruptRecordError("the record has no header")
    label_count, label, *_ = _PAYLOAD_HEADER.unpack_from(payload)
    image_offset = _PAYLOAD_HEADER.size + label_count * _LABEL.size
    if image_offset > len(payload):
        raise CorruptRecordError("the record has fewer labels than it says")
    if label_count:
        [label] = _LABEL.unpack_from(payload, _PAYLOAD_HEADER.size)
    return _Record(label, payload[image_offset:])


def write_recordio(record_file: BinaryIO, index_file: BinaryIO, images_per_identity: Iterable[Sequence[bytes]]) -> None:
    """Write encoded images in the layout of insightface's training sets. Identities are labelled in order, from 0.

    The images have the keys from 1. They are followed by one record per identity with the key range of its images.
    Record 0 has the key range of those identity records.
    """

    def write_record(key: int, payload: bytes) -> None:
        index_file.write(f"{key}\t{record_file.tell()}\n".encode())
        record_file.write(_encode_record(payload))

    def write_key_range(key: int, key_range: range) -> None:
        labels = _LABEL.pack(key_range.start) + _LABEL.pack(key_range.stop)
        write_record(key, _PAYLOAD_HEADER.pack(2, 0, key, 0) + labels)

    next_key = 1
    image_key_ranges = []
    for label, images in enumerate(images_per_identity):
        image_keys = range(next_key, next_key + len(images))
        for key, image in zip(image_keys, images, strict=True):
            write_record(key, _PAYLOAD_HEADER.pack(0, label, key, 0) + image)
        image_key_ranges.append(image_keys)
        next_key = image_keys.stop

    identity_keys = range(next_key, next_key + len(image_key_ranges))
    for key, image_keys in zip(identity_keys, image_key_ranges, strict=True):
        write_key_range(key, image_keys)
    write_key_range(0, identity_keys)


def _encode_record(payload: bytes) -> bytes:
    """Split `payload` into parts and add their headers.

    MXNet searches for the magic number at every aligned offset, so the payload is split wherever it has one there.
    """
    parts = []
    part_start = 0
    for match in re.finditer(re.escape(_MAGIC), payload):
        if match.start() % _ALIGNMENT_BYTES == 0:
            parts.append(payload[part_start : match.start()])
            part_start = match.end()
    parts.append(payload[part_start:])

    middle_types = [_MIDDLE_PART] * (len(parts) - 2)
    part_types = [_ONLY_PART] if len(parts) == 1 else [_FIRST_PART, *middle_types, _LAST_PART]
    chunks = []
    for part_type, part in zip(part_types, parts, strict=True):
        type_and_size = (part_type << _SIZE_BIT_COUNT) + len(part)
        chunks.append(_PART_HEADER.pack(_MAGIC, type_and_size) + part)
    return b"".join(chunks) + bytes(_get_padding_size(len(payload)))


def _get_padding_size(data_size: int) -> int:
    """Return the number of bytes from `data_size` to the next multiple of `_ALIGNMENT_BYTES`."""
    return -data_size % _ALIGNMENT_BYTES
