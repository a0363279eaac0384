"""Read insightface's `.bin` verification sets, which are pickles of `(encoded images, issame labels)`."""

import io
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from agespan.common.errors import InputError, wrap_input_errors
from agespan.common.storage.files import read_limited_bytes
from agespan.common.storage.paths import StoragePath
from agespan.manifests.formats.restricted_pickle import PickledArray, load_restricted_pickle
from agespan.manifests.images import InvalidImageError, Pixels, open_image, read_photo

CROP_SIDE_LENGTH = 112
MAX_SIDE_LENGTH = 1024
MIN_PAIR_COUNT = 10  # One for each fold.
MAX_PAIR_COUNT = 30_000
MAX_VERIFICATION_SET_BYTES = 1_000_000_000
MAX_OPCODE_COUNT = 2_500_000  # An image in a NumPy array takes about 30 pickle instructions.

_NUMERIC_TYPE_CODES = ("b1", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "f2", "f4", "f8")


@dataclass(frozen=True)
class VerificationSet:
    """The pairs of a `.bin` file."""

    encoded_images: list[bytes]
    """Pair `i` consists of the images `2 * i` and `2 * i + 1`. An image may occur in many pairs."""
    is_genuine: NDArray[np.bool_]


def read_verification_set(path: StoragePath) -> VerificationSet:
    """Read the file at `path` without decoding its images. Raise InputError if it is invalid or too small to score."""
    data = read_limited_bytes(path, MAX_VERIFICATION_SET_BYTES, "a verification set")
    with wrap_input_errors(f"Cannot read {path} as an insightface verification set of (images, issame)"):
        images, labels = _load_images_and_labels(data)
        encoded_images = [_parse_image(image, index) for index, image in enumerate(images)]
        is_genuine = np.array([_parse_label(label, index) for index, label in enumerate(labels)], np.bool_)

    pair_count = len(is_genuine)
    if len(encoded_images) != 2 * pair_count:
        raise InputError(f"{path} has {len(encoded_images):,} images for {pair_count:,} pairs. Each pair needs two.")
    if pair_count < MIN_PAIR_COUNT:
        raise InputError(f"{path} has {pair_count} pair(s). Ten folds need at least {MIN_PAIR_COUNT}.")
    if is_genuine.all() or not is_genuine.any():
        pair_kind = "genuine" if is_genuine[0] else "impostor"
        raise InputError(f"{path} has only {pair_kind} pairs. It needs both kinds.")
    return VerificationSet(encoded_images, is_genuine)


def decode_verification_image(data: bytes) -> Pixels:
    """Decode an aligned crop and resize it to 112×112. Raise InvalidImageError if it cannot be one."""
    file = io.BytesIO(data)
    with open_image(file) as image:
        width, height = image.size
    if width != height:
        raise InvalidImageError(f"{width}×{height} pixels, but an aligned face is square")
    if width > MAX_SIDE_LENGTH:
        raise InvalidImageError(f"{width}×{height} pixels, but an aligned face has at most {MAX_SIDE_LENGTH} a side")
    crop = Image.fromarray(read_photo(file))
    return np.asarray(crop.resize((CROP_SIDE_LENGTH, CROP_SIDE_LENGTH), Image.Resampling.BICUBIC))


def _load_images_and_labels(data: bytes) -> tuple[Any, Any]:
    """Unpickle `data` into two sequences whose elements are not yet validated."""
    content = load_restricted_pickle(data, MAX_OPCODE_COUNT)
    if not isinstance(content, tuple | list) or len(content) != 2:
        raise ValueError("it does not contain those two parts.")
    images, labels = (_get_elements(part) if isinstance(part, PickledArray) else part for part in content)
    if not isinstance(images, tuple | list) or not isinstance(labels, tuple | list | np.ndarray):
        raise ValueError("it should contain a list of encoded images and a list of labels.")
    if max(len(images) // 2, len(labels)) > MAX_PAIR_COUNT:
        raise ValueError(f"it has more than {MAX_PAIR_COUNT:,} pairs.")
    return images, labels


def _get_elements(array: PickledArray) -> list[Any] | NDArray[Any]:
    """Return the elements of a flat array of objects or numbers. Raise ValueError for any other array."""
    if array.is_flat() and isinstance(array.data, list):
        return array.data
    if not array.is_flat() or array.dtype.type_code not in _NUMERIC_TYPE_CODES:
        raise ValueError("it contains an array that is neither a list of encoded images nor a list of labels.")
    return np.frombuffer(array.data, array.dtype.byte_order + array.dtype.type_code)


def _parse_image(image: object, image_index: int) -> bytes:
    """Return the encoded file in `image`, which must be bytes or a flat uint8 array."""
    if isinstance(image, PickledArray) and image.dtype.type_code == "u1" and image.is_flat():
        image = image.data
    if not isinstance(image, bytes):
        raise ValueError(f"image {image_index} is not an encoded file, as bytes or a flat uint8 array.")
    return image


def _parse_label(label: Any, pair_index: int) -> bool:
    """Return whether `label`, which must equal 0 or 1 and may be a NumPy scalar, marks a genuine pair."""
    if isinstance(label, PickledArray):
        elements = _get_elements(label)
        if len(elements) == 1:
            label = elements[0]
    if not isinstance(label, int | float | np.generic) or label not in (0, 1):
        raise ValueError(f"issame of pair {pair_index} is neither true nor false.")
    return bool(label == 1)
