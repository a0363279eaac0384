"""Find faces with insightface's SCRFD models."""

import math
import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import batched
from typing import NamedTuple

import cv2
import numpy as np
import onnxruntime as ort

from agespan.biometrics.align import Face, Points, get_image_size
from agespan.biometrics.preprocessing import FloatArray, Preprocessing
from agespan.biometrics.runtime import InferenceRuntime, create_probe_images
from agespan.common.errors import wrap_input_errors
from agespan.config.models import DetectorSettings
from agespan.manifests.images import Pixels

# SCRFD misses a face that fills the image, so each image is padded by this fraction of its longer side. A first attempt
# without padding could detect only a bystander.
_BORDER_FRACTION = 0.25
_NMS_IOU_THRESHOLD = 0.4
_MAX_BATCH_SIZE = 8  # Callers hold a whole batch of full-size photos in memory.
# Neighbouring anchors agree on the landmarks of an upright face to about 0.4% of its size, and on those of a sideways
# or inverted one to about 5%. Their scores separate the two far less.
_MAX_UPRIGHT_SPREAD = 0.015
_MIN_SPREAD_RATIO = 2  # A rotation is accepted only if it reduces the landmark spread by this factor.
_PREPROCESSING = Preprocessing(mean=127.5, std=128)


class _AnchorLayout(NamedTuple):
    """The anchors of an SCRFD model."""

    strides: tuple[int, ...]
    """The cell size of each level, in pixels."""
    anchors_per_cell: int


_ANCHOR_LAYOUTS_BY_OUTPUT_COUNT = {9: _AnchorLayout((8, 16, 32), 2), 15: _AnchorLayout((8, 16, 32, 64, 128), 1)}


class _NetworkInput(NamedTuple):
    """An image that was reduced by `reduction` along each axis, padded by `border`, and then resized by `scale`."""

    pixels: Pixels
    reduction: Points
    border: int
    scale: float

    def to_image_coordinates(self, padded_points: Points) -> Points:
        """Convert points in the padded image to points in the original image."""
        return (padded_points - self.border) * self.reduction


class _Predictions(NamedTuple):
    """The outputs of some anchors, in coordinates of the padded image."""

    scores: FloatArray
    corners: Points
    """The top left and bottom right corner of each box."""
    landmarks: Points


class _Detection(NamedTuple):
    """The faces in one image, in descending order of confidence."""

    faces: list[Face]
    score: float = 0
    """The confidence of the first face."""
    landmark_spread: float = math.inf
    """The standard deviation of the first face's landmarks among its anchors, as a fraction of its size."""

    @property
    def is_plausibly_upright(self) -> bool:
        return self.landmark_spread <= _MAX_UPRIGHT_SPREAD

    @property
    def is_clearly_upright(self) -> bool:
        """Whether the spread is far enough below the limit to skip the search. A few rotated faces are just below."""
        return self.landmark_spread <= _MAX_UPRIGHT_SPREAD / _MIN_SPREAD_RATIO


class Detector:
    """Locates faces and their five landmarks."""

    def __init__(self, settings: DetectorSettings, runtime: InferenceRuntime) -> None:
        """Load `settings.source`. Raise InputError unless it is an SCRFD model with landmarks."""
        self._threshold = settings.threshold
        with wrap_input_errors(f"Cannot load the detector {settings.source}"):
            session = runtime.create_session(settings.source)
            anchor_layout = _ANCHOR_LAYOUTS_BY_OUTPUT_COUNT.get(len(session.get_outputs()))
            if anchor_layout is None:
                raise ValueError("it is not an SCRFD model with five landmarks")
            self._height, self._width = _get_input_size(session, settings.size)
            self._anchors = _create_anchors(self._height, self._width, anchor_layout)
            probe_batch = _PREPROCESSING(create_probe_images(self._height, self._width))
            self.model = runtime.load_model(settings.source, session, probe_batch, f"detector {settings.source}")
        # A CPU gains nothing from batches, except that callers can decode a photo on each thread.
        thread_count = runtime.thread_count or os.cpu_count() or 1
        self.batch_size = _MAX_BATCH_SIZE if self.model.is_on_gpu else min(thread_count, _MAX_BATCH_SIZE)

    def __call__(self, image: Pixels) -> list[Face]:
        """Return every face, in descending order of confidence."""
        return next(self.detect_faces([image]))

    def detect_faces(self, images: Iterable[Pixels], *, try_rotations: bool = False) -> Iterator[list[Face]]:
        """Yield the faces of each image, in descending order of confidence. It reads `batch_size` images ahead.

        With `try_rotations`, an image without a clearly upright face is also searched at 90°, 180° and 270°.
        Coordinates are always those of the unrotated image.
        """
        for batch in batched(images, self.batch_size):
            for image, detection in zip(batch, self._detect_batch(batch), strict=True):
                needs_rotation = try_rotations and not detection.is_clearly_upright
                yield self._search_rotations(image, detection) if needs_rotation else detection.faces

    def _search_rotations(self, image: Pixels, unrotated: _Detection) -> list[Face]:
        """Return the faces of the best rotation of `image`, or those of `unrotated` if none is clearly better."""
        detections = self._detect_batch([np.rot90(image, quarter_turns) for quarter_turns in (1, 2, 3)])
        candidates = {
            turns: detection for turns, detection in enumerate(detections, 1) if detection.is_plausibly_upright
        }
        if not candidates:
            return unrotated.faces
        quarter_turns = max(candidates, key=lambda turns: candidates[turns].score)
        best = candidates[quarter_turns]
        if unrotated.landmark_spread < _MIN_SPREAD_RATIO * best.landmark_spread:
            return unrotated.faces
        return [replace(face.rotate_image(-quarter_turns), image=image) for face in best.faces]

    def _detect_batch(self, images: Sequence[Pixels]) -> list[_Detection]:
        inputs = [self._prepare_input(image) for image in images]
        batch = np.stack([network_input.pixels for network_input in inputs])
        outputs = self.model.run_batch(_PREPROCESSING(batch))
        return [
            self._decode_faces(image, network_input, image_outputs)
            for image, network_input, *image_outputs in zip(images, inputs, *outputs, strict=True)
        ]

    def _prepare_input(self, image: Pixels) -> _NetworkInput:
        """Pad `image` with a black border and fit it into the top left corner of the model's input."""
        image_size = get_image_size(image)
        max_side_length = max(self._height, self._width) / (1 + 2 * _BORDER_FRACTION)
        reduction_scale = min(1, max_side_length / image_size.max())
        reduced_size = np.maximum(np.round(image_size * reduction_scale), 1).astype(int)
        reduced = cv2.resize(image, reduced_size.tolist(), interpolation=cv2.INTER_AREA)
        border = round(reduced_size.max() * _BORDER_FRACTION)
        padded = np.pad(reduced, ((border, border), (border, border), (0, 0)))

        aspect_ratio = padded.shape[0] / padded.shape[1]
        if aspect_ratio > self._height / self._width:
            height = self._height
            width = int(height / aspect_ratio)
        else:
            width = self._width
            height = int(width * aspect_ratio)
        pixels = np.zeros((self._height, self._width, 3), np.uint8)
        pixels[:height, :width] = cv2.resize(padded, (width, height))
        return _NetworkInput(pixels, reduction=image_size / reduced_size, border=border, scale=height / len(padded))

    def _decode_faces(self, image: Pixels, network_input: _NetworkInput, outputs: list[FloatArray]) -> _Detection:
        """Convert the model's `outputs` for one image to faces."""
        predictions = self._decode_anchors(outputs, network_input.scale)
        face_indices = _select_face_indices(predictions, self._threshold)
        if not face_indices:
            return _Detection([])
        scores, corners, landmarks = predictions
        faces = [
            Face(
                image,
                box=network_input.to_image_coordinates(corners[index]).ravel(),
                landmarks=network_input.to_image_coordinates(landmarks[index]),
            )
            for index in face_indices
        ]
        best_index = face_indices[0]
        confident_landmarks = landmarks[scores >= scores[best_index] / 2]
        spread = _compute_landmark_spread(corners[best_index], confident_landmarks)
        return _Detection(faces, float(scores[best_index]), spread)

    def _decode_anchors(self, outputs: list[FloatArray], scale: float) -> _Predictions:
        """Return the predictions that score at least half the threshold, with coordinates divided by `scale`.

        `outputs` has each level's scores, then its box offsets, then its landmark offsets, in units of strides.
        """
        level_count = len(outputs) // 3
        scores, box_offsets, landmark_offsets = (np.concatenate(levels) for levels in batched(outputs, level_count))
        # Anchors below the threshold give no face, but they count towards the landmark spread.
        indices = np.flatnonzero(scores >= self._threshold / 2)
        centres = self._anchors[indices, None, :2]
        strides = self._anchors[indices, None, 2:]
        corner_signs = np.array([[-1], [1]], np.float32)
        corners = centres + corner_signs * box_offsets.reshape(-1, 2, 2)[indices] * strides
        landmarks = centres + landmark_offsets.reshape(-1, 5, 2)[indices] * strides
        return _Predictions(scores[indices], corners / scale, landmarks / scale)


def _select_face_indices(predictions: _Predictions, threshold: float) -> list[int]:
    """Return the indices that reach `threshold` and survive non-maximum suppression, in descending order of score."""
    scores, corners, landmarks = predictions
    rectangles = np.hstack([corners[:, 0], corners[:, 1] - corners[:, 0] + 1])
    inclusive_threshold = float(np.nextafter(np.float32(threshold), 0))
    indices = cv2.dnn.NMSBoxes(rectangles.tolist(), scores.tolist(), inclusive_threshold, _NMS_IOU_THRESHOLD)
    # Landmarks that span one pixel or less define no alignment.
    return [index for index in indices if np.ptp(landmarks[index], axis=0).min() > 1]


def _compute_landmark_spread(corners: Points, landmarks: Points) -> float:
    """Return the standard deviation among the sets of `landmarks` inside the box, as a fraction of its size."""
    centres = landmarks.mean(1)
    is_inside = ((corners[0] < centres) & (centres < corners[1])).all(1)
    if not is_inside.any():
        return math.inf
    box_size = np.sqrt((corners[1] - corners[0]).prod())
    return float(landmarks[is_inside].std(0).mean() / box_size)


def _get_input_size(session: ort.InferenceSession, default_size: int) -> tuple[int, int]:
    """Return the height and width that the model declares, or else `default_size` for both."""
    height, width = session.get_inputs()[0].shape[2:]
    if isinstance(height, int) and isinstance(width, int):
        return height, width
    return default_size, default_size


def _create_anchors(height: int, width: int, layout: _AnchorLayout) -> FloatArray:
    """Return the x, y and stride of every anchor, in the order of the model's outputs."""
    levels = []
    for stride in layout.strides:
        rows, columns = np.mgrid[: height // stride, : width // stride].reshape(2, -1)
        cells = np.column_stack([columns, rows, np.ones_like(rows)]) * stride
        levels.append(cells.repeat(layout.anchors_per_cell, axis=0))
    return np.concatenate(levels).astype(np.float32)
