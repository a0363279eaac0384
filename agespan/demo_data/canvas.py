"""Rasterize shapes that are defined in frame coordinates.

The frame is the generator's: the 112-unit ArcFace crop with an 8-unit margin. x is measured from the face's midline,
and y from the top of the frame.
"""

from collections.abc import Sequence
from functools import cache

import numpy as np
from numpy.typing import ArrayLike, NDArray
from PIL import Image, ImageDraw

from agespan.demo_data.parameters import Colour, Point, RenderOptions

FloatArray = NDArray[np.float64]

FRAME_SIZE = 128

_SUPERSAMPLING_FACTOR = 3
_SAMPLES_PER_SPLINE_SEGMENT = 6
_CIRCLE_ANGLES = np.linspace(0, 2 * np.pi, 33)
_UNIT_CIRCLE = np.stack([np.cos(_CIRCLE_ANGLES), np.sin(_CIRCLE_ANGLES)], axis=1)


class Canvas:
    """A square image of `size` pixels, with the framing, brightness and background of `options`.

    The drawing methods take frame coordinates. With `mirror`, they also draw the shape's reflection in the midline.
    """

    def __init__(self, options: RenderOptions, size: int) -> None:
        self.pixels_per_unit = options.scale * size / FRAME_SIZE
        cosine = np.cos(options.tilt_radians)
        sine = np.sin(options.tilt_radians)
        self._frame_to_pixels = self.pixels_per_unit * np.array([[cosine, sine], [-sine, cosine]])
        frame_centre = np.array([0, FRAME_SIZE / 2])
        self._origin = size * (0.5 + np.array(options.shift)) - frame_centre @ self._frame_to_pixels
        self._brightness = options.brightness
        supersampled_size = size * _SUPERSAMPLING_FACTOR
        background_colour = self._apply_brightness(options.background_colour)
        self._image = Image.new("RGB", (supersampled_size, supersampled_size), background_colour)
        self._image_draw = ImageDraw.Draw(self._image, "RGBA")

    def transform_points(self, points: ArrayLike) -> FloatArray:
        """Convert `points` from frame coordinates to pixel coordinates."""
        return np.asarray(points, dtype=np.float64) @ self._frame_to_pixels + self._origin

    def fill_spline(self, points: Sequence[Point], colour: Colour, alpha: float = 1) -> None:
        """Fill the closed, smooth curve through `points`."""
        outline = _compute_spline_matrix(len(points), closed=True) @ np.array(points)
        self._fill_polygon(outline, colour, alpha, mirror=False)

    def fill_ellipse(
        self, centre: Point, radii: Point, colour: Colour, alpha: float = 1, *, mirror: bool = False
    ) -> None:
        self._fill_polygon(_UNIT_CIRCLE * radii + centre, colour, alpha, mirror=mirror)

    def draw_stroke(
        self, points: Sequence[Point], width: float, colour: Colour, alpha: float = 1, *, mirror: bool = False
    ) -> None:
        """Draw a smooth curve through `points` that is `width` wide in the middle and tapers towards its ends."""
        curve = _compute_spline_matrix(len(points), closed=False) @ np.array(points)
        tangents = np.gradient(curve, axis=0)
        normals = tangents[:, ::-1] * (1, -1)
        taper = 0.45 + 0.55 * np.sin(np.linspace(0, np.pi, len(curve)))
        normal_scales = width / 2 * taper / np.hypot(*tangents.T)
        offsets = normals * normal_scales[:, None]
        outline = np.vstack([curve + offsets, (curve - offsets)[::-1]])
        self._fill_polygon(outline, colour, alpha, mirror=mirror)

    def draw_mirrored_rings(self, centre: Point, radii: Point, width: float, colour: Colour, roundness: float) -> None:
        """Outline a superellipse and its reflection. A `roundness` of 1 gives an ellipse, and 0 a rectangle."""
        unit_ring = np.sign(_UNIT_CIRCLE) * np.abs(_UNIT_CIRCLE) ** roundness
        outer_edge = unit_ring * np.add(radii, width / 2)
        inner_edge = unit_ring * np.subtract(radii, width / 2)
        outline = np.vstack([outer_edge, inner_edge[::-1]])
        self._fill_polygon(outline + centre, colour, alpha=1, mirror=True)

    def render_image(self) -> Image.Image:
        """Return the image, antialiased by downsampling it to `size`."""
        return self._image.reduce(_SUPERSAMPLING_FACTOR)

    def _fill_polygon(self, vertices: FloatArray, colour: Colour, alpha: float, *, mirror: bool) -> None:
        polygons = [vertices]
        if mirror:
            polygons.append(vertices * (-1, 1))
        rgba = (*self._apply_brightness(colour), round(255 * alpha))
        for polygon in polygons:
            pixel_vertices = self.transform_points(polygon) * _SUPERSAMPLING_FACTOR
            self._image_draw.polygon(pixel_vertices.ravel().tolist(), rgba)

    def _apply_brightness(self, colour: Colour) -> tuple[int, ...]:
        return tuple(min(round(channel * self._brightness), 255) for channel in colour)


@cache
def _compute_spline_matrix(point_count: int, *, closed: bool) -> FloatArray:
    """Return the matrix that maps `point_count` control points to samples of the Catmull-Rom spline through them."""
    t = np.linspace(0, 1, _SAMPLES_PER_SPLINE_SEGMENT)[:, None]
    basis = np.hstack([t * ((2 - t) * t - 1), t * t * (3 * t - 5) + 2, t * ((4 - 3 * t) * t + 1), t * t * (t - 1)]) / 2
    # The segment from point i to point i + 1 depends on points i - 1 to i + 2.
    neighbour_offsets = np.arange(-1, 3)
    if closed:
        segment_indices = (np.arange(point_count)[:, None] + neighbour_offsets) % point_count
    else:
        segment_indices = (np.arange(point_count - 1)[:, None] + neighbour_offsets).clip(0, point_count - 1)
    return np.vstack([basis @ np.eye(point_count)[indices] for indices in segment_indices])
