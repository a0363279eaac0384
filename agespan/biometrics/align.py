"""Align faces by their five landmarks. Real and generated images go through the same warp."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import cv2
import numpy as np
from insightface.utils.face_align import arcface_dst
from numpy.typing import NDArray
from skimage.transform import SimilarityTransform

from agespan.biometrics.framing import CROP_FRAMING, CROP_SIZE, DEFAULT_FACE_BOX, FRAMINGS, Framing
from agespan.manifests.build_state.detections import FaceDetection
from agespan.manifests.images import Pixels

Points = NDArray[np.floating[Any]]

# Limits on the scale from an image to its frame. `cv2.warpAffine` does not filter, so outside this range the larger
# of the two is first reduced by area averaging.
_MIN_UNFILTERED_SCALE = 0.95
_MAX_UNFILTERED_SCALE = 1.05
# An image that needs less enlargement than this to become a head frame is already a portrait.
_MAX_PORTRAIT_SCALE = 1.25


class WarpedFrame(NamedTuple):
    """The values of a frame, warped back to the coordinates of its image."""

    region: tuple[slice, slice]
    """The rows and columns of the image that the frame covers."""
    values: Points
    """One value for each pixel of `region`, and 0 for those outside the frame."""


@dataclass(frozen=True)
class Face:
    """One face in an image."""

    image: Pixels
    box: Points
    """The left, top, right and bottom coordinates."""
    landmarks: Points
    """The x and y coordinates of both eyes, the nose and both corners of the mouth."""

    @classmethod
    def from_aligned(cls, image: Pixels, framing: Framing = CROP_FRAMING) -> Face:
        """Return the face in a square `image` that is already aligned to `framing`, without running a detector."""
        crop_x, crop_y = framing.crop_origin
        box = np.add(DEFAULT_FACE_BOX, (crop_x, crop_y, crop_x, crop_y))
        scale = len(image) / framing.side_length
        return cls(image, box * scale, _compute_template_landmarks(framing, len(image)))

    @classmethod
    def from_detection(cls, image: Pixels, detection: FaceDetection) -> Face:
        """Return the face that a stored `detection` locates in `image`."""
        return cls(image, np.array(detection.box), np.array(detection.landmarks))

    def is_center_in_box(self, box: Points) -> bool:
        """Return whether the mean of the landmarks lies strictly inside `box`."""
        centre = self.landmarks.mean(0)
        return bool((box[:2] < centre).all() and (centre < box[2:]).all())

    def rotate_image(self, quarter_turns: int) -> Face:
        """Return the same face in its image rotated counterclockwise by `quarter_turns` × 90°."""
        face = self
        for _ in range(quarter_turns % 4):
            width = face.image.shape[1]
            points = np.vstack([face.box.reshape(2, 2), face.landmarks])
            rotated_points = np.column_stack([points[:, 1], width - 1 - points[:, 0]])
            box = np.sort(rotated_points[:2], axis=0).ravel()
            face = Face(np.rot90(face.image), box, landmarks=rotated_points[2:])
        return face

    def rotate_upright(self) -> Face:
        """Return the same face in its image rotated by quarter turns, so that the mouth is below the eyes."""
        eye_centre = self.landmarks[:2].mean(0)
        mouth_centre = self.landmarks[3:].mean(0)
        x, y = mouth_centre - eye_centre
        return self.rotate_image(round(math.atan2(-x, y) / (math.pi / 2)))

    def extract_crop(self) -> Pixels:
        """Return the 112 × 112 aligned crop that matchers take."""
        return self.extract_frame(CROP_FRAMING, CROP_SIZE)

    def extract_frame(self, framing: Framing, size: int) -> Pixels:
        """Return the face aligned to `framing`, at `size` × `size`. Edge pixels fill the part outside the image."""
        transform = self._estimate_transform(framing, size)
        image = self.image
        matrix = transform.params[:2]
        if transform.scale < _MIN_UNFILTERED_SCALE:
            image, to_original = _downscale_image(image, transform.scale)
            matrix = matrix @ to_original
        frame = cv2.warpAffine(image, matrix, (size, size), flags=cv2.INTER_CUBIC, borderMode=cv2.BORDER_REPLICATE)
        return frame.view(np.uint8)

    def to_framed_face(self, framing: Framing, size: int) -> Face:
        """Return the same face with `extract_frame(framing, size)` as its image."""
        landmarks = self._estimate_transform(framing, size)(self.landmarks)
        return Face(self.extract_frame(framing, size), self.compute_box_in_frame(framing, size), landmarks)

    def compute_box_in_frame(self, framing: Framing, size: int) -> Points:
        """Return `box` in the coordinates of `extract_frame(framing, size)`, with its sides parallel to the axes."""
        transform = self._estimate_transform(framing, size)
        centre = transform(self.box.reshape(2, 2).mean(0))[0]
        upright_box = self.rotate_upright().box
        half_size = (upright_box[2:] - upright_box[:2]) / 2 * transform.scale
        return np.concatenate([centre - half_size, centre + half_size])

    def warp_frame_to_image(self, framing: Framing, values: Points) -> WarpedFrame:
        """Invert `extract_frame` for a square array of per-pixel `values`, such as a mask."""
        size = len(values)
        scale = self._estimate_transform(framing, size).scale
        if scale > _MAX_UNFILTERED_SCALE:
            size = max(round(size / scale), 1)
            values = cv2.resize(values, (size, size), interpolation=cv2.INTER_AREA).view(values.dtype)
        to_image = self._estimate_transform(framing, size).inverse
        corners = to_image(np.array([[-1, -1], [-1, size], [size, -1], [size, size]]))
        corners = np.round(corners).astype(int).clip(0, get_image_size(self.image))
        left, top = corners.min(0).tolist()
        right, bottom = corners.max(0).tolist()
        matrix = to_image.params[:2] - [[0, 0, left], [0, 0, top]]
        warped = cv2.warpAffine(values, matrix, (right - left, bottom - top), flags=cv2.INTER_CUBIC)
        return WarpedFrame((slice(top, bottom), slice(left, right)), warped.view(values.dtype))

    def extract_portrait(self) -> Pixels:
        """Return the square image unchanged if the head nearly fills it, and otherwise a head frame of its size."""
        size = len(self.image)
        if self._estimate_transform(FRAMINGS["head"], size).scale < _MAX_PORTRAIT_SCALE:
            return self.image
        return self.extract_frame(FRAMINGS["head"], size)

    def _estimate_transform(self, framing: Framing, size: int) -> SimilarityTransform:
        """Return the least-squares similarity transform from the image to its frame of `size` × `size`."""
        template = _compute_template_landmarks(framing, size)
        return SimilarityTransform.from_estimate(self.landmarks.astype(np.float64), template)


def get_image_size(image: Pixels) -> NDArray[np.int64]:
    """Return the width and height of `image`, in the order of x and y coordinates."""
    height, width = image.shape[:2]
    return np.array([width, height])


def _downscale_image(image: Pixels, scale: float) -> tuple[Pixels, Points]:
    """Return `image` reduced to about `scale`, and the 3 × 3 matrix from its new coordinates to its original ones."""
    original_size = get_image_size(image)
    reduced_size = np.maximum(np.round(original_size * scale), 1).astype(int)
    reduced = cv2.resize(image, reduced_size.tolist(), interpolation=cv2.INTER_AREA).view(np.uint8)
    step_x, step_y = original_size / reduced_size
    return reduced, np.array([[step_x, 0, (step_x - 1) / 2], [0, step_y, (step_y - 1) / 2], [0, 0, 1]])


def _compute_template_landmarks(framing: Framing, size: int) -> Points:
    """Return ArcFace's landmark template in a frame of `size` × `size`. Integer coordinates are pixel centres."""
    return (arcface_dst + framing.crop_origin + 0.5) * size / framing.side_length - 0.5
