"""Decode a JPEG that has all of its pixel data but no end-of-image marker."""

import io
import re

from PIL import Image

_START_OF_SCAN_CODE = 0xDA
_PROGRESSIVE_FRAME_CODES = (0xC2, 0xCA)
_FRAME_CODES = (0xC0, 0xC1, 0xC9, *_PROGRESSIVE_FRAME_CODES)
_RESTART_CODES = range(0xD0, 0xD8)
_END_OF_IMAGE_MARKER = b"\xff\xd9"
# Entropy-coded data escapes 0xFF as FF 00, and may contain the restart markers FF D0 to FF D7.
_MARKER_PATTERN = re.compile(rb"\xff[^\x00\xd0-\xd7\xff]")

_MARKER_BYTES = 2
_LENGTH_FIELD_BYTES = 2
_MIN_HEADER_BYTES = 6  # Of a frame header or a scan header.
_PADDING_BYTES = 32
_COEFFICIENT_COUNT = 64


def decode_unterminated_jpeg(data: bytes) -> Image.Image | None:
    """Decode the JPEG `data`, whose end marker may be absent. Return None if pixel data is missing.

    libjpeg silently fills in whatever is missing before an end-of-image marker. The data is therefore decoded with two
    different paddings before that marker: the results are equal only if the decoder needed neither.
    """
    end_offset = _find_end_of_last_scan(data)
    if end_offset is None:
        return None
    content = data[:end_offset].rstrip(b"\0")
    if content.endswith(b"\xff"):  # The stripped zero was part of an escaped 0xFF.
        content += b"\0"
    first_image = _open_with_padding(content, b"\0")
    second_image = _open_with_padding(content, b"\xaa")
    return first_image if first_image.tobytes() == second_image.tobytes() else None


def _open_with_padding(content: bytes, fill_byte: bytes) -> Image.Image:
    """Open `content` followed by runs of `fill_byte` and an end-of-image marker.

    The padding includes every restart marker, for data that was truncated exactly where the decoder expects one.
    """
    padding = fill_byte * _PADDING_BYTES
    restart_intervals = b"".join(padding + bytes([0xFF, code]) for code in _RESTART_CODES)
    return Image.open(io.BytesIO(content + restart_intervals + padding + _END_OF_IMAGE_MARKER), formats=["JPEG"])


def _find_end_of_last_scan(data: bytes) -> int | None:
    """Return the end offset of the scan that completes every coefficient, or None if there is no such scan."""
    offset = _MARKER_BYTES  # Skip the start-of-image marker.
    is_progressive = False
    remaining_coefficient_count = 0
    while marker := _MARKER_PATTERN.search(data, offset):
        marker_code = marker[0][1]
        segment_start = marker.end() + _LENGTH_FIELD_BYTES
        offset = marker.end() + int.from_bytes(data[marker.end() : segment_start])
        segment = data[segment_start:offset]
        if len(segment) < _MIN_HEADER_BYTES:
            continue
        if marker_code in _FRAME_CODES:
            is_progressive = marker_code in _PROGRESSIVE_FRAME_CODES
            component_count = segment[5]
            remaining_coefficient_count = component_count * _COEFFICIENT_COUNT
        elif marker_code == _START_OF_SCAN_CODE:
            remaining_coefficient_count -= _count_completed_coefficients(segment, is_progressive)
            if remaining_coefficient_count == 0:
                next_marker = _MARKER_PATTERN.search(data, offset)
                return next_marker.start() if next_marker else len(data)
    return None


def _count_completed_coefficients(scan_header: bytes, is_progressive: bool) -> int:
    """Return the number of DCT coefficients, summed over components, whose lowest bit is in this scan."""
    component_count = scan_header[0]
    if not is_progressive:
        return component_count * _COEFFICIENT_COUNT
    first_index, last_index, bit_positions = scan_header[-3:]
    lowest_bit = bit_positions & 0x0F
    if lowest_bit > 0:
        return 0
    return component_count * (last_index - first_index + 1)
