"""Transfer edits and masks between an aligned frame and the photo that it came from."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache

import cv2
import numpy as np
from numpy.typing import NDArray

from agespan.biometrics.align import Face, Points
from agespan.biometrics.framing import Framing
from agespan.manifests.images import Pixels

# An ellipse around the hair, ears and chin, in pixels of the aligned crop.
_HEAD_CENTER = np.array([56, 46])
_HEAD_RADII = np.array([62, 82])
_FEATHER_WIDTH = 8

_OTHER_FACE_GREY = 128


def blend_edit(face: Face, framing: Framing, reconstruction: Pixels, edit: Pixels) -> Pixels:
    """Return the photo of `face`, plus the difference from the frame `reconstruction` to `edit` within the head.

    Adding the difference, instead of pasting `edit`, keeps the detail that is finer than the frame's pixels.
    """
    weights = compute_head_blend_weights(framing, len(reconstruction))
    frame_difference = (edit.astype(np.float32) - reconstruction) * weights[..., None]
    region, photo_difference = face.warp_frame_to_image(framing, frame_difference)
    photo = face.image.copy()
    photo[region] = (photo_difference + photo[region]).round().clip(0, 255)
    return photo


def mask_other_faces(face: Face, detected_faces: Sequence[Face]) -> Face:
    """Return `face` with all other `detected_faces` in its photo filled with grey, as an edit would preserve them."""
    other_faces = [candidate for candidate in detected_faces if not candidate.is_center_in_box(face.box)]
    if not other_faces:
        return face
    image = face.image.copy()
    for other_face in other_faces:
        image[_convert_box_to_slices(other_face.box)] = _OTHER_FACE_GREY
    face_region = _convert_box_to_slices(face.box)
    image[face_region] = face.image[face_region]  # Another face's box may overlap it.
    return replace(face, image=image)


def warp_mask_to_photo(face: Face, framing: Framing, mask: NDArray[np.float32]) -> Pixels:
    """Return a frame's `mask`, with values from 0 to 1, as a grey RGB image of the size of the photo of `face`."""
    region, warped_mask = face.warp_frame_to_image(framing, mask)
    grey_image = np.zeros(face.image.shape[:2], np.uint8)
    grey_image[region] = (warped_mask * 255).round().clip(0, 255)
    return cv2.cvtColor(grey_image, cv2.COLOR_GRAY2RGB).view(np.uint8)


@cache
def compute_head_blend_weights(framing: Framing, size: int) -> NDArray[np.float32]:
    """Return `size` × `size` weights that are 1 on the head, and fall to 0 at its outline and at the frame's edge."""
    pixel_centers = (np.arange(size) + 0.5) * framing.side_length / size
    points = np.stack(np.meshgrid(pixel_centers, pixel_centers), -1)
    elliptical_radius = np.linalg.norm((points - framing.crop_origin - _HEAD_CENTER) / _HEAD_RADII, axis=-1)
    outline_distance = (1 - elliptical_radius) * _HEAD_RADII.min()
    edge_distance = np.minimum(points, framing.side_length - points).min(-1) - pixel_centers[0]
    return (np.minimum(outline_distance, edge_distance) / _FEATHER_WIDTH).clip(0, 1).astype(np.float32)


def _convert_box_to_slices(box: Points) -> tuple[slice, slice]:
    left, top, right, bottom = box.round().astype(int).clip(0)
    return slice(top, bottom), slice(left, right)
