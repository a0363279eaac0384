"""Find resized, recompressed and rotated copies among one identity's photos."""

from collections.abc import Sequence
from functools import cache
from itertools import batched
from typing import NamedTuple, Self

import cv2
import numpy as np
from numpy.typing import NDArray

from agespan.biometrics.align import Face, get_image_size
from agespan.common.array_types import BoolArray
from agespan.common.grouping import group_by
from agespan.manifests.images import Pixels

_THUMBNAIL_SIZE = 96
_FRAME_DESCRIPTOR_SIZE = 24
_FACE_DESCRIPTOR_SIZE = 8
# Root mean square differences in grey levels. Resizing and recompression stay below them; a new exposure does not.
_MAX_FRAME_DIFFERENCE = 2.5
_MAX_FACE_DIFFERENCE = 4
_MAX_LOG_ASPECT_DIFFERENCE = 0.03
_BLOCK_SIZE = 1024  # Thumbnails are compared in blocks, which bounds the memory of a large identity.
_FACE_BATCH_SIZE = 256
_MID_GREY = 128

Descriptors = NDArray[np.float32]
Region = tuple[int, int, int, int]
"""The left, top, right and bottom pixel of a face in its thumbnail, inclusive."""


class Thumbnail(NamedTuple):
    """A small square copy of a photo, rotated so that the face is upright and a rotated copy matches."""

    pixels: Pixels
    face_region: Region
    image_shape: tuple[int, ...]
    """The height and width of the upright photo."""

    @classmethod
    def from_face(cls, face: Face) -> Self:
        """Return the thumbnail of the whole image that contains `face`."""
        upright = face.rotate_upright()
        corners = np.reshape(upright.box, (2, 2)) / get_image_size(upright.image) * _THUMBNAIL_SIZE
        left, top, right, bottom = corners.clip(0, _THUMBNAIL_SIZE - 1).astype(int).ravel().tolist()
        pixels = _resize_square(upright.image, _THUMBNAIL_SIZE).view(np.uint8)
        return cls(pixels, (left, top, right, bottom), upright.image.shape[:2])


def find_duplicates(thumbnails: Sequence[Thumbnail]) -> dict[int, int]:
    """Map the index of each duplicate to that of its original: the largest copy, or the first of equal size."""
    order = sorted(range(len(thumbnails)), key=lambda index: -np.prod(thumbnails[index].image_shape))
    ordered = [thumbnails[index] for index in order]
    frames = _FrameIndex(ordered)
    is_duplicate = np.zeros(len(ordered), bool)
    originals = {}
    # Each row is a possible duplicate, and each column a possible original that precedes it in `ordered`.
    for start in range(0, len(ordered), _BLOCK_SIZE):
        end = min(start + _BLOCK_SIZE, len(ordered))
        rows = np.arange(start, end)
        columns = np.flatnonzero(~is_duplicate[:end])
        matches = frames.match_earlier_frames(rows, columns)
        _clear_different_faces(matches, ordered[start:end], [ordered[column] for column in columns])
        for row, row_matches in zip(rows, matches, strict=True):
            candidates = columns[row_matches & ~is_duplicate[columns]]
            if len(candidates):
                is_duplicate[row] = True
                originals[order[row]] = order[candidates[0]]
    return originals


class _FrameIndex:
    """Compares thumbnails as whole images, by their aspect ratios and their low-resolution pixels."""

    def __init__(self, thumbnails: Sequence[Thumbnail]) -> None:
        self._descriptors = np.empty((len(thumbnails), 3 * _FRAME_DESCRIPTOR_SIZE**2), np.float32)
        for descriptor, thumbnail in zip(self._descriptors, thumbnails, strict=True):
            descriptor[:] = _resize_square(thumbnail.pixels, _FRAME_DESCRIPTOR_SIZE).ravel()
        image_shapes = (thumbnail.image_shape for thumbnail in thumbnails)
        self._log_aspects = np.log([height / width for height, width in image_shapes])

    def match_earlier_frames(self, rows: NDArray[np.intp], columns: NDArray[np.intp]) -> BoolArray:
        """Return, for each pair of thumbnail indices, whether the column precedes the row and matches it."""
        matches = columns < rows[:, None]
        row_descriptors = self._descriptors[rows]
        for start in range(0, len(columns), _BLOCK_SIZE):
            tile = slice(start, start + _BLOCK_SIZE)
            aspect_differences = abs(self._log_aspects[rows, None] - self._log_aspects[columns[tile]])
            matches[:, tile] &= aspect_differences < _MAX_LOG_ASPECT_DIFFERENCE
            matches[:, tile] &= _are_close(row_descriptors, self._descriptors[columns[tile]], _MAX_FRAME_DIFFERENCE)
        return matches


def _clear_different_faces(matches: BoolArray, rows: Sequence[Thumbnail], columns: Sequence[Thumbnail]) -> None:
    """Clear each match that differs in the row's face region. Exposures from a fixed camera differ nowhere else."""
    matched_rows: list[int] = np.flatnonzero(matches.any(1)).tolist()
    for region, row_indices in group_by(matched_rows, lambda row: rows[row].face_region).items():
        row_descriptors = _compute_region_descriptors(rows, row_indices, region)
        column_indices = np.flatnonzero(matches[row_indices].any(0)).tolist()
        column_descriptors = _compute_region_descriptors(columns, column_indices, region)
        is_close = _are_close(row_descriptors, column_descriptors, _MAX_FACE_DIFFERENCE)
        matches[np.ix_(row_indices, column_indices)] &= is_close


def _compute_region_descriptors(thumbnails: Sequence[Thumbnail], indices: list[int], region: Region) -> Descriptors:
    """Return `region` of each thumbnail at `indices`, resized to `_FACE_DESCRIPTOR_SIZE` and flattened."""
    left, top, right, bottom = region
    row_weights, column_weights = _compute_resize_weights(bottom - top + 1, right - left + 1)
    descriptors = []
    for batch in batched(indices, _FACE_BATCH_SIZE):
        faces = np.array([thumbnails[index].pixels[top : bottom + 1, left : right + 1] for index in batch])
        resized_rows = row_weights @ faces.reshape(*faces.shape[:2], -1).astype(np.float32)
        resized = resized_rows.reshape(-1, len(column_weights)) @ column_weights
        descriptors.append(resized.reshape(len(batch), -1))
    return np.concatenate(descriptors)


@cache
def _compute_resize_weights(height: int, width: int) -> tuple[Descriptors, Descriptors]:
    """Return `_resize_square` as two matrices, which resize a whole batch of shape (height, width × 3) at once."""

    def resize_line(line: Descriptors) -> Descriptors:
        return _resize_square(np.broadcast_to(line, (height, width)).copy(), _FACE_DESCRIPTOR_SIZE)

    row_weights = np.array([resize_line(row[:, None])[:, 0] for row in np.eye(height, dtype=np.float32)])
    column_weights = np.array([resize_line(column)[0] for column in np.eye(width, dtype=np.float32)])
    return row_weights.T, np.kron(column_weights, np.eye(3, dtype=np.float32))


def _are_close(left: Descriptors, right: Descriptors, max_difference: float) -> BoolArray:
    """Return whether the root mean square difference of each pair of rows is below `max_difference`."""
    left = left - _MID_GREY  # Smaller sums lose less precision in float32.
    right = right - _MID_GREY
    squared_distances = np.vecdot(left, left)[:, None] + np.vecdot(right, right) - 2 * (left @ right.T)
    return squared_distances < max_difference**2 * left.shape[1]


def _resize_square[Scalar: np.generic](image: NDArray[Scalar], size: int) -> NDArray[Scalar]:
    return cv2.resize(image, (size, size), interpolation=cv2.INTER_AREA).view(image.dtype)  # type: ignore[arg-type]
