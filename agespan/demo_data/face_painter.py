"""The geometry and colours of a cartoon face at one age, in the frame coordinates of `canvas`."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from agespan.demo_data.canvas import Canvas
from agespan.demo_data.parameters import SKIN_COLOURS, CartoonIdentity, Colour, Point, RenderOptions, interpolate_colour

_WHITE = (250, 250, 250)
_OUTLINE_COLOUR = (44, 28, 30)
_BLUSH_COLOUR = (226, 84, 96)
_EAR_COVERING_HAIRSTYLES = {"bob", "long"}


class _Wrinkle(NamedTuple):
    """A line that fades in between two ages."""

    points: Sequence[Point]
    start_age: float
    end_age: float


class FacePainter:
    """Draws `identity` at `age` on `canvas`. Faces are symmetric, so that mirroring a photo preserves its identity."""

    def __init__(self, canvas: Canvas, identity: CartoonIdentity, age: float, options: RenderOptions) -> None:
        self._canvas = canvas
        self._identity = identity
        self._age = age
        self._options = options
        # The weights of a child's and of an old adult's proportions, in [0, 1]. Both are 0 from age 30 to 42.
        self._child_weight = (1 - _compute_ramp(age, 3, 30)) ** 1.4
        self._old_weight = _compute_ramp(age, 42, 85)

        self.half_width = 38.5 + 3 * identity.face_width + 5.5 * self._child_weight
        self.chin_y = 121 - 8 * self._child_weight + 1.5 * self._old_weight
        self._eye_x = 17.6 + 1.3 * identity.eye_spacing + 1.2 * self._child_weight
        self._eye_y = 59.6 + 3.5 * self._child_weight
        self._nose_y = 79.7 + self._old_weight
        self._mouth_corner_x = 14.4 + 2 * identity.mouth_width - 3 * self._child_weight
        self._mouth_y = 100.3 - 4 * self._child_weight

        base_skin_colour = _get_skin_colour(identity.skin_tone)
        self._skin_colour = interpolate_colour(base_skin_colour, (200, 184, 176), 0.12 * self._old_weight)
        self._shadow_colour = interpolate_colour(self._skin_colour, (110, 52, 40), 0.3)
        self._wrinkle_colour = interpolate_colour(self._skin_colour, (58, 26, 20), 0.62)
        grey = interpolate_colour((150, 150, 156), (246, 246, 246), _compute_ramp(age, 52, 76))
        self._hair_colour = interpolate_colour(identity.hair_colour, grey, _compute_ramp(age, 37, 68))

    def get_landmarks(self) -> list[Point]:
        """Return the eye centres, the nose tip and the mouth corners, in insightface's order."""
        return [
            (-self._eye_x, self._eye_y),
            (self._eye_x, self._eye_y),
            (0, self._nose_y),
            (-self._mouth_corner_x, self._mouth_y),
            (self._mouth_corner_x, self._mouth_y),
        ]

    def draw_face(self) -> None:
        """Draw every part, from back to front."""
        self._draw_back_hair()
        self._draw_body()
        if self._identity.hairstyle not in _EAR_COVERING_HAIRSTYLES:
            self._draw_ears()
        self._draw_head()
        self._draw_wrinkles()
        self._draw_forehead_lines()
        self._draw_eyes()
        self._draw_nose()
        self._draw_mouth()
        self._draw_front_hair()
        self._draw_brows()
        if self._identity.glasses != "none":
            self._draw_glasses()

    def _draw_back_hair(self) -> None:
        width = self.half_width
        hairstyle = self._identity.hairstyle
        shaded_colour = interpolate_colour(self._hair_colour, _OUTLINE_COLOUR, 0.16)
        if hairstyle == "curls":
            radius = 13 - 2 * self._old_weight
            for angle in np.linspace(-0.15, np.pi / 2, 6):
                centre = ((width + 1) * np.cos(angle), 54 - 38 * np.sin(angle))
                self._canvas.fill_ellipse(centre, (radius, radius), self._hair_colour, mirror=True)
        elif hairstyle in _EAR_COVERING_HAIRSTYLES:
            end_y = 104 if hairstyle == "bob" else 140 - 16 * self._child_weight
            top_points = [(0, 9), (width - 8, 16), (width + 8, 46)]
            bottom_points = [(width + 12, end_y - 18), (width + 4, end_y), (0, end_y - 2)]
            self._canvas.fill_spline(_mirror_outline([*top_points, *bottom_points]), shaded_colour)
        elif hairstyle == "bun":
            self._canvas.fill_ellipse((0, 12), (17, 11), shaded_colour)
        elif hairstyle == "bunches":
            self._canvas.fill_ellipse((width + 1, 22), (14, 14), shaded_colour, mirror=True)

    def _draw_body(self) -> None:
        neck_x = 18 - 6 * self._child_weight
        shoulder_x = 62 - 22 * self._child_weight
        collar_y = 119 - 3 * self._child_weight
        shoulder_points = [(0, collar_y - 3), (neck_x + 8, collar_y), (shoulder_x, collar_y + 14)]
        torso_points = [(shoulder_x + 14, 180), (shoulder_x, 240), (0, 240)]
        self._canvas.fill_spline(_mirror_outline([*shoulder_points, *torso_points]), self._options.shirt_colour)
        self._canvas.fill_ellipse((0, collar_y - 4), (neck_x, 20), self._shadow_colour)

    def _draw_ears(self) -> None:
        x = self.half_width + 1.5
        y = 69 + 2 * self._child_weight
        radii = (6 + self._old_weight, 8.5 + 3 * self._old_weight - self._child_weight)
        colour = interpolate_colour(self._skin_colour, self._shadow_colour, 0.4)
        self._canvas.fill_ellipse((x, y), radii, colour, mirror=True)
        self._canvas.fill_ellipse((x + 1, y), (2.5, 4.5), self._shadow_colour, mirror=True)

    def _draw_head(self) -> None:
        width = self.half_width
        child_weight = self._child_weight
        old_weight = self._old_weight
        jaw_x = width * (0.74 + 0.07 * self._identity.jaw_width + 0.02 * child_weight + 0.07 * old_weight)
        right_half = [
            (0, 15),
            (width * 0.66, 21),
            (width * 0.96, 40),
            (width, 62),
            (width * (0.96 + 0.05 * child_weight - 0.02 * old_weight), 84),
            (jaw_x, self.chin_y - 16 + 2 * child_weight + 2 * old_weight),
            (15 + 2 * self._identity.jaw_width + 2 * child_weight, self.chin_y - 3),
            (0, self.chin_y),
        ]
        enlarged_half = [(x * 1.03, y + (y - 62) * 0.02) for x, y in right_half]
        self._canvas.fill_spline(_mirror_outline(enlarged_half), self._shadow_colour)
        self._canvas.fill_spline(_mirror_outline(right_half), self._skin_colour)
        blush_radii = (7 + 2.5 * child_weight, 5 + 2.5 * child_weight)
        blush_alpha = 0.08 + 0.36 * child_weight
        self._canvas.fill_ellipse((width - 13, 83), blush_radii, _BLUSH_COLOUR, blush_alpha, mirror=True)

    def _draw_wrinkles(self) -> None:
        eye_x = self._eye_x
        eye_y = self._eye_y
        mouth_x = self._mouth_corner_x
        mouth_y = self._mouth_y
        nasolabial_fold = [(10.5, 79), (mouth_x + 3.5, 88), (mouth_x + 6, 98)]
        under_eye_line = [(eye_x - 6, eye_y + 8), (eye_x + 1, eye_y + 11), (eye_x + 9, eye_y + 8)]
        jowl_line = [(mouth_x + 4.5, mouth_y + 1), (mouth_x + 5, mouth_y + 8), (mouth_x + 2, mouth_y + 15)]
        cheek_line = [(self.half_width - 7, 78), (self.half_width - 8, 88), (self.half_width - 11, 97)]
        wrinkles = [
            _Wrinkle(nasolabial_fold, start_age=24, end_age=62),
            _Wrinkle(under_eye_line, start_age=34, end_age=72),
            _Wrinkle(jowl_line, start_age=52, end_age=78),
            _Wrinkle(cheek_line, start_age=62, end_age=85),
        ]
        for y_offset in (-1.2, 1.4):
            eye_corner_line = [(eye_x + 10.5, eye_y + y_offset), (eye_x + 16.5, eye_y + 3 * y_offset)]
            wrinkles.append(_Wrinkle(eye_corner_line, start_age=44, end_age=76))
        for wrinkle in wrinkles:
            alpha = 0.8 * _compute_ramp(self._age, wrinkle.start_age, wrinkle.end_age)
            self._canvas.draw_stroke(wrinkle.points, 2.2, self._wrinkle_colour, alpha, mirror=True)

    def _draw_forehead_lines(self) -> None:
        for y, half_length, start_age in ((39, 21, 36), (33, 18, 46), (27, 14, 60)):
            points = [(-half_length, y + 1.5), (0, y - 0.5), (half_length, y + 1.5)]
            alpha = 0.7 * _compute_ramp(self._age, start_age, start_age + 24)
            self._canvas.draw_stroke(points, 2.2, self._wrinkle_colour, alpha)

    def _draw_eyes(self) -> None:
        x = self._eye_x
        y = self._eye_y
        x_radius = 7.6 + 0.9 * self._identity.eye_size + 2 * self._child_weight
        y_radius = 5.2 + 0.9 * self._identity.eye_size + 4.2 * self._child_weight - 1.5 * self._old_weight
        iris_radius = min(y_radius, 0.74 * x_radius)
        self._canvas.fill_ellipse((x, y), (x_radius, y_radius), _WHITE, mirror=True)
        self._canvas.fill_ellipse((x, y), (iris_radius + 0.3, y_radius * 0.94), self._identity.eye_colour, mirror=True)
        self._canvas.fill_ellipse((x, y), (iris_radius * 0.52, y_radius * 0.52), _OUTLINE_COLOUR, mirror=True)
        highlight_radius = iris_radius * 0.22
        for highlight_x in (-x, x):
            self._canvas.fill_ellipse((highlight_x, y - y_radius * 0.4), (highlight_radius, highlight_radius), _WHITE)
        eyelid = [(x + x_radius * np.cos(angle), y - y_radius * np.sin(angle)) for angle in np.linspace(0, np.pi, 5)]
        self._canvas.draw_stroke(eyelid, 2, _OUTLINE_COLOUR, mirror=True)

    def _draw_brows(self) -> None:
        x = self._eye_x
        y = 48 - 1.5 * self._child_weight + 1.5 * self._old_weight - self._options.smile
        slant = 1.8 * self._identity.brow_slant - self._old_weight
        points = [(x - 8.5, y + slant), (x, y - 2), (x + 9.5, y + 1.5 - slant)]
        thickness = (3.4 + 1.3 * self._identity.brow_weight) * (1 - 0.5 * self._child_weight)
        colour = interpolate_colour(self._hair_colour, _OUTLINE_COLOUR, 0.35 - 0.3 * self._old_weight)
        self._canvas.draw_stroke(points, thickness, colour, mirror=True)

    def _draw_nose(self) -> None:
        y = self._nose_y
        child_weight = self._child_weight
        radius = (6.8 + 2 * self._identity.nose_width) * (1 - 0.42 * child_weight + 0.2 * self._old_weight)
        bridge_points = [(0, y - 17 + 11 * child_weight), (radius * 0.45, y - 7 + 3 * child_weight)]
        tip_points = [(radius, y + 0.5), (0, y + 4)]
        self._canvas.fill_spline(_mirror_outline([*bridge_points, *tip_points]), self._shadow_colour, 0.5)
        self._canvas.draw_stroke([(-radius, y + 1), (0, y + 4), (radius, y + 1)], 2.2, self._wrinkle_colour, 0.8)

    def _draw_mouth(self) -> None:
        corner_x = self._mouth_corner_x
        smile = self._options.smile
        lip_height = (2.3 + self._identity.lip_thickness) * (1 - 0.5 * self._old_weight - 0.25 * self._child_weight)
        top_y = self._mouth_y + 3.4 - 1.6 * smile
        bottom_y = self._mouth_y + 4 + 4 * smile
        lips = self._compute_mouth_outline(top_y - lip_height, bottom_y + 1.3 * lip_height, corner_x + 0.5)
        opening = self._compute_mouth_outline(top_y, bottom_y, corner_x)
        teeth = self._compute_mouth_outline(top_y + 0.3, top_y + 4 * smile, corner_x - 3)
        self._canvas.fill_spline(lips, interpolate_colour(self._skin_colour, (196, 52, 72), 0.62))
        self._canvas.fill_spline(opening, (96, 30, 40))
        self._canvas.fill_spline(teeth, _WHITE, _compute_ramp(smile, 0.2, 0.6))

    def _compute_mouth_outline(self, top_y: float, bottom_y: float, corner_x: float) -> list[Point]:
        upper_edge = [(0, top_y), (corner_x * 0.55, top_y - 0.6)]
        corner = (corner_x, self._mouth_y - 0.5)
        lower_edge = [(corner_x * 0.6, bottom_y - 1.6), (0, bottom_y)]
        return _mirror_outline([*upper_edge, corner, *lower_edge])

    def _draw_front_hair(self) -> None:
        width = self.half_width
        hair_loss = _compute_ramp(self._age, 32, 80)
        temple = [(width + 2.5, 38), (width + 2.5, 57), (width - 1, 65)]
        right_half = [*self._compute_crown(hair_loss), *temple, *self._compute_hairline(hair_loss)]
        self._canvas.fill_spline(_mirror_outline(right_half), self._hair_colour)
        # The temples turn grey before the rest of the hair.
        grey_streak = [(width - 4, 36), (width - 0.5, 48), (width, 62)]
        streak_alpha = 0.85 * _compute_ramp(self._age, 34, 56)
        self._canvas.draw_stroke(grey_streak, 5.5, (232, 232, 234), streak_alpha, mirror=True)

    def _compute_crown(self, hair_loss: float) -> list[Point]:
        """Return the top edge of the hair, from the midline to the right temple. `hair_loss` is in [0, 1]."""
        match self._identity.hairstyle:
            case "crop":
                return [(0, 10 + 3 * hair_loss), (self.half_width * 0.66, 15 + 2 * hair_loss)]
            case "quiff":
                tufts = [(0, 2 + 6 * hair_loss), (8, 9 + 3 * hair_loss), (17, 4 + 7 * hair_loss)]
                return [*tufts, (22, 13), (33, 12 + 7 * hair_loss)]
            case "bob" | "curls":
                return [(0, 9), (self.half_width * 0.72, 15)]
            case _:
                return [(0, 11), (self.half_width * 0.7, 16)]

    def _compute_hairline(self, hair_loss: float) -> list[Point]:
        """Return the bottom edge of the hair, from the right temple to the midline. `hair_loss` is in [0, 1]."""
        width = self.half_width
        match self._identity.hairstyle:
            case "crop" | "quiff":
                y = 31 + 4 * self._child_weight - 17 * hair_loss
                return [(width - 4, 48), (width - 10, y + 3 + 7 * hair_loss), (width * 0.4, y), (0, y + 2)]
            case "bob":
                y = 39 - 15 * hair_loss
                return [(width - 4, 54), (width - 8, y + 2 + 6 * hair_loss), (width * 0.4, y), (0, y)]
            case "curls":
                y = 31 + 3 * self._child_weight - 9 * hair_loss
                return [(width - 5, 46), (width - 11, y + 6), (20, y), (13, y + 2), (6, y - 2), (0, y)]
            case _:
                y = 32 + 3 * self._child_weight - 8 * hair_loss
                return [(width - 4, 50), (width - 13, y + 5), (9, y - 3), (0, y - 10 + 3 * hair_loss)]

    def _draw_glasses(self) -> None:
        x = self._eye_x
        y = self._eye_y
        colour = self._identity.glasses_colour
        is_round = self._identity.glasses == "round"
        adult_y_radius = 12 if is_round else 9
        roundness = 1.0 if is_round else 0.45
        lens_radii = (13, adult_y_radius + 2 * self._child_weight)
        self._canvas.draw_mirrored_rings((x + 0.5, y + 0.5), lens_radii, 2.4, colour, roundness)
        bridge = [(12.5 - x, y - 2), (0, y - 3.5), (x - 12.5, y - 2)]
        self._canvas.draw_stroke(bridge, 2.6, colour)
        temple_arm = [(x + 13, y - 2), (self.half_width + 1, y - 3)]
        self._canvas.draw_stroke(temple_arm, 2.8, colour, mirror=True)


def _get_skin_colour(skin_tone: float) -> Colour:
    """Interpolate SKIN_COLOURS, from the first at a `skin_tone` of -1 to the last at 1."""
    position = (skin_tone + 1) / 2 * (len(SKIN_COLOURS) - 1)
    index = min(int(position), len(SKIN_COLOURS) - 2)
    return interpolate_colour(SKIN_COLOURS[index], SKIN_COLOURS[index + 1], position - index)


def _compute_ramp(value: float, start: float, end: float) -> float:
    """Return 0 for a `value` up to `start` and 1 from `end`, and interpolate linearly between them."""
    return min(max((value - start) / (end - start), 0.0), 1.0)


def _mirror_outline(right_half: Sequence[Point]) -> list[Point]:
    """Complete a symmetric outline from its `right_half`, without repeating the points on the midline."""
    left_half = [(-x, y) for x, y in reversed(right_half) if x != 0]
    return [*right_half, *left_half]
