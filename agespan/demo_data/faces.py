"""Render cartoon faces with a stable identity and a visible age, and write the demo's photos."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image

from agespan.demo_data.canvas import FRAME_SIZE, Canvas, FloatArray
from agespan.demo_data.face_painter import FacePainter
from agespan.demo_data.parameters import CartoonIdentity, RenderOptions

__all__ = [
    "PHOTO_SIZE",
    "CartoonIdentity",
    "RenderOptions",
    "RenderedFace",
    "compute_landmarks",
    "render_face",
    "write_photos",
]

PHOTO_SIZE = 200

_FACE_BOX_TOP = 28  # In frame coordinates.
# The first seed integer of the demo's identities. The bundled models are trained on identities with another one.
_DEMO_SEED_PREFIX = 0


@dataclass(frozen=True)
class RenderedFace:
    """An image of one face, with the pixel coordinates that a perfect detector would return."""

    image: Image.Image
    landmarks: FloatArray
    """Five (x, y) points, in insightface's order."""
    box: FloatArray
    """Left, top, right and bottom."""


def write_photos(output_directory: Path, identity_count: int, photos_per_identity: int, seed: int) -> None:
    """Write one directory of JPEG files per identity, starting with `person-01/01.jpg`.

    The photos of an identity are within two years of one adult age.
    """
    for identity_number in range(1, identity_count + 1):
        identity = CartoonIdentity.from_seed(_DEMO_SEED_PREFIX, seed, identity_number)
        rng = np.random.default_rng((seed, identity_number))
        mean_age = rng.uniform(26, 40)
        identity_directory = output_directory / f"person-{identity_number:02d}"
        identity_directory.mkdir(parents=True, exist_ok=True)
        for photo_number in range(1, photos_per_identity + 1):
            age = mean_age + rng.uniform(-2, 2)
            face = render_face(identity, age, RenderOptions.sample_snapshot(rng), PHOTO_SIZE)
            face.image.save(identity_directory / f"{photo_number:02d}.jpg", quality=92)


def render_face(identity: CartoonIdentity, age: float, options: RenderOptions, size: int) -> RenderedFace:
    """Render `identity` at an `age` from 3 to 85, in a square image of `size` pixels."""
    canvas = Canvas(options, size)
    painter = FacePainter(canvas, identity, age, options)
    painter.draw_face()
    [box_centre] = canvas.transform_points([(0, (_FACE_BOX_TOP + painter.chin_y) / 2)])
    box_half_size = np.array([painter.half_width, (painter.chin_y - _FACE_BOX_TOP) / 2]) * canvas.pixels_per_unit
    box = np.concatenate([box_centre - box_half_size, box_centre + box_half_size])
    return RenderedFace(canvas.render_image(), _get_pixel_landmarks(canvas, painter), box)


def compute_landmarks(identity: CartoonIdentity, age: float) -> FloatArray:
    """Return the landmarks that `render_face` gives with default options and a `size` of FRAME_SIZE."""
    options = RenderOptions()
    canvas = Canvas(options, FRAME_SIZE)
    return _get_pixel_landmarks(canvas, FacePainter(canvas, identity, age, options))


def _get_pixel_landmarks(canvas: Canvas, painter: FacePainter) -> FloatArray:
    """Return the landmarks with their origin at the centre of the first pixel, as OpenCV's warps expect."""
    return canvas.transform_points(painter.get_landmarks()) - 0.5
