"""Reading insightface's `.bin` verification sets, including malformed and malicious ones."""

import codecs
import io
import os
import pickle
import struct
import tracemalloc
from contextlib import suppress

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from agespan import InputError
from agespan.manifests.formats import verification_bin
from agespan.manifests.images import InvalidImageError

IMAGES = [b"\xff\xd8" + bytes([length]) * length for length in range(10)] * 2
LABELS = [True, False] * 5
IMAGE_ARRAYS = [np.frombuffer(image, np.uint8).copy() for image in IMAGES]
REPRESENTATIONS = {
    "bytes": (IMAGES, LABELS),
    "bytearrays": [[bytearray(image) for image in IMAGES], [int(label) for label in LABELS]],
    "arrays": (IMAGE_ARRAYS, np.array(LABELS)),
    "columns": ([array[:, None] for array in IMAGE_ARRAYS], list(np.array(LABELS))),
    "objects": (np.array(IMAGE_ARRAYS, object), np.array(LABELS, ">i8")),
    "floats": (tuple(IMAGES), np.array(LABELS, np.float32)),
}


class PickledCall:
    """An object that the standard unpickler would load by calling `function(*arguments)`."""

    def __init__(self, function, *arguments):
        self.function = function
        self.arguments = arguments

    def __reduce__(self):
        return self.function, self.arguments


LONG_TEXT = "x" * 100_000
EIGHT_GIB = 1 << 33
RESOURCE_EXHAUSTING_CONTENTS = {
    "memo": b"]r\xff\xff\xff\x7f.",
    "bytes": pickle.BINBYTES8 + struct.pack("<Q", EIGHT_GIB),
    "bytearray": pickle.BYTEARRAY8 + struct.pack("<Q", EIGHT_GIB),
    "frame": pickle.FRAME + struct.pack("<Q", EIGHT_GIB),
    "zeros": ([PickledCall(bytearray, EIGHT_GIB)], LABELS),
    "array": ([PickledCall(np.ndarray, (EIGHT_GIB,))], LABELS),
    "copies": ([PickledCall(codecs.encode, LONG_TEXT, "latin1") for _ in range(1000)], LABELS),
    "hash": b"})" + b"q\x00h\x00\x86" * 60 + b"Ns.",
    "opcodes": pickle.EMPTY_LIST * 200_000,
}


@pytest.fixture(scope="module")
def bin_path(tmp_path_factory):
    return tmp_path_factory.mktemp("verification") / "lfw.bin"


def write_and_read(path, content):
    """Write `content` to `path`, pickled unless it is bytes, and return the images and labels that are read back."""
    path.write_bytes(content if isinstance(content, bytes) else pickle.dumps(content))
    verification_set = verification_bin.read_verification_set(path)
    assert verification_set.is_genuine.dtype == np.bool_
    return verification_set.encoded_images, verification_set.is_genuine.tolist()


def encode_png(size, mode="RGB"):
    buffer = io.BytesIO()
    colour = "grey" if mode == "L" else (200, 100, 0)
    Image.new(mode, size, colour).save(buffer, "PNG")
    return buffer.getvalue()


@pytest.mark.parametrize("protocol", range(6))
@pytest.mark.parametrize("representation", REPRESENTATIONS)
def test_every_representation_gives_the_same_pairs(bin_path, representation, protocol):
    assert write_and_read(bin_path, pickle.dumps(REPRESENTATIONS[representation], protocol)) == (IMAGES, LABELS)


def test_python_2_strings_are_read(bin_path):
    pickled_images = b"".join(b"S" + repr(image)[1:].encode() + b"\na" for image in IMAGES)
    pickled_labels = b"I01\naI00\na" * 5
    assert write_and_read(bin_path, b"((l" + pickled_images + b"(l" + pickled_labels + b"t.") == (IMAGES, LABELS)


def test_python_2_arrays_are_read(bin_path):
    pickled_images = b"".join(
        b"cnumpy.core.multiarray\n_reconstruct\ncnumpy\nndarray\nK\x00\x85U\x01b\x87R(K\x01K%cK\x01\x86" % len(image)
        + b"cnumpy\ndtype\nU\x02u1K\x00K\x01\x87R(K\x03U\x01|NNNJ\xff\xff\xff\xffJ\xff\xff\xff\xffK\x00tb"
        + b"\x89U%c%btb" % (len(image), image)
        for image in IMAGES
    )
    pickled_labels = (pickle.NEWTRUE + pickle.NEWFALSE) * 5
    content = b"\x80\x02](" + pickled_images + b"e](" + pickled_labels + b"e\x86."
    assert write_and_read(bin_path, content) == (IMAGES, LABELS)


@pytest.mark.parametrize(
    ("content", "expected_message"),
    [
        (b"", "empty"),
        (pickle.dumps((IMAGES, LABELS))[:60], "truncated"),
        (b"\xff\xd8\xff", "not a pickle"),
        ((IMAGES, LABELS, LABELS), "two parts"),
        ((IMAGES[:19], LABELS), "19 images for 10 pairs"),
        ((IMAGES[:18], LABELS[:9]), "at least 10"),
        ((IMAGES, [True] * 10), "only genuine"),
        ((IMAGES, [1, -1] * 5), "issame of pair 1"),
        ((["a.jpg"] * 20, LABELS), "image 0 is not an encoded"),
        (([np.zeros((4, 4, 3), np.uint8)] * 20, LABELS), "image 0 is not an encoded"),
        ((np.zeros((20, 4)), LABELS), "an array that is neither"),
        ((IMAGES, np.ones(verification_bin.MAX_PAIR_COUNT + 1, bool)), "more than 30,000"),
    ],
)
def test_error_names_file_and_cause(bin_path, content, expected_message):
    with pytest.raises(InputError, match=rf"lfw\.bin.*{expected_message}"):
        write_and_read(bin_path, content)


def test_pickled_call_is_not_executed(bin_path, tmp_path):
    marker_path = tmp_path / "executed"
    with pytest.raises(InputError, match="may not run code"):
        write_and_read(bin_path, ([PickledCall(os.mkdir, str(marker_path))], LABELS))
    assert not marker_path.exists()


@pytest.mark.parametrize("content_name", RESOURCE_EXHAUSTING_CONTENTS)
def test_small_file_cannot_allocate_much_memory(bin_path, monkeypatch, content_name):
    monkeypatch.setattr(verification_bin, "MAX_OPCODE_COUNT", 10_000)
    tracemalloc.start()
    try:
        with pytest.raises(InputError):
            write_and_read(bin_path, RESOURCE_EXHAUSTING_CONTENTS[content_name])
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak_bytes < 5_000_000


@given(st.sampled_from(list(REPRESENTATIONS)), st.integers(0, 5), st.integers(0, 3000), st.binary(max_size=3))
@pytest.mark.filterwarnings("ignore:invalid escape")
def test_corrupt_file_raises_only_input_error(bin_path, representation, protocol, offset, replacement):
    data = pickle.dumps(REPRESENTATIONS[representation], protocol)
    offset %= len(data)
    with suppress(InputError):
        write_and_read(bin_path, data[:offset] + replacement + data[offset + 1 :])


@pytest.mark.parametrize(
    ("side_length", "mode", "expected_colour"), [(112, "RGB", [200, 100, 0]), (160, "L", [128, 128, 128])]
)
def test_image_is_decoded_to_rgb_crop(side_length, mode, expected_colour):
    crop = verification_bin.decode_verification_image(encode_png((side_length, side_length), mode))
    assert np.array_equal(crop, np.full((112, 112, 3), expected_colour))


@pytest.mark.parametrize(
    ("data", "expected_reason"),
    [
        pytest.param(b"", "not an image", id="empty"),
        pytest.param(encode_png((96, 112)), "square", id="not square"),
        pytest.param(encode_png((1025, 1025), "L"), "at most", id="too large"),
        pytest.param(encode_png((112, 112))[:100], "unreadable", id="truncated"),
    ],
)
def test_invalid_image_raises_with_skip_reason(data, expected_reason):
    with pytest.raises(InvalidImageError, match=expected_reason):
        verification_bin.decode_verification_image(data)
