"""The parameters of a cartoon face: the traits of an identity, and the options that vary between its photos."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

Point = tuple[float, float]
Colour = tuple[float, float, float]

SKIN_COLOURS = ((255, 226, 203), (243, 196, 156), (214, 156, 108), (172, 114, 74), (126, 82, 56))
HAIR_COLOURS = ((38, 33, 42), (92, 56, 36), (146, 92, 48), (200, 84, 36), (232, 184, 78), (122, 36, 48))
EYE_COLOURS = ((88, 52, 28), (48, 122, 204), (52, 142, 84), (168, 118, 38))
GLASSES_COLOURS = ((44, 44, 60), (196, 44, 60), (28, 104, 176))
HAIRSTYLES = ("crop", "quiff", "curls", "bob", "long", "bun", "bunches")
GLASSES_STYLES = ("none", "round", "square")

_GLASSES_STYLE_PROBABILITIES = (0.6, 0.2, 0.2)
_NUMERIC_TRAIT_COUNT = 10


def interpolate_colour(start: Sequence[float], end: Sequence[float], fraction: float) -> Colour:
    """Return the RGB colour that is `start` at a `fraction` of 0 and `end` at 1."""
    red, green, blue = (first + (last - first) * fraction for first, last in zip(start, end, strict=True))
    return red, green, blue


@dataclass(frozen=True)
class CartoonIdentity:
    """The traits of a face that do not depend on age. Each numeric trait is in [-1, 1]."""

    hairstyle: str
    glasses: str
    hair_colour: Colour
    eye_colour: Colour
    glasses_colour: Colour
    skin_tone: float
    face_width: float
    jaw_width: float
    eye_spacing: float
    eye_size: float
    nose_width: float
    mouth_width: float
    lip_thickness: float
    brow_weight: float
    brow_slant: float

    @classmethod
    def from_seed(cls, *seed: int) -> CartoonIdentity:
        """Sample every trait at random. The same `seed` integers give the same identity."""
        rng = np.random.default_rng(seed)
        hairstyle = HAIRSTYLES[rng.integers(len(HAIRSTYLES))]
        glasses = GLASSES_STYLES[rng.choice(len(GLASSES_STYLES), p=_GLASSES_STYLE_PROBABILITIES)]
        hair_colour = HAIR_COLOURS[rng.integers(len(HAIR_COLOURS))]
        eye_colour = EYE_COLOURS[rng.integers(len(EYE_COLOURS))]
        glasses_colour = GLASSES_COLOURS[rng.integers(len(GLASSES_COLOURS))]
        numeric_traits = rng.uniform(-1, 1, _NUMERIC_TRAIT_COUNT).tolist()
        return cls(hairstyle, glasses, hair_colour, eye_colour, glasses_colour, *numeric_traits)


@dataclass(frozen=True)
class RenderOptions:
    """The framing, expression and colours of one photo. With the defaults, the generator's frame fills the image."""

    scale: float = 1.0
    tilt_radians: float = 0.0
    shift: Point = (0.0, 0.0)
    """The frame's offset from the image centre, as a fraction of the image size."""
    smile: float = 0.5
    """From 0 (neutral) to 1."""
    brightness: float = 1.0
    background_colour: Colour = (140, 186, 224)
    shirt_colour: Colour = (84, 120, 168)

    @classmethod
    def sample_portrait(cls, rng: np.random.Generator) -> RenderOptions:
        """Sample the expression, brightness and colours, and keep the default framing."""
        return cls(
            smile=rng.uniform(0, 1),
            brightness=rng.uniform(0.94, 1.04),
            background_colour=interpolate_colour((140, 186, 224), (146, 204, 190), rng.uniform()),
            shirt_colour=interpolate_colour((52, 112, 176), (196, 88, 84), rng.uniform()),
        )

    @classmethod
    def sample_snapshot(cls, rng: np.random.Generator) -> RenderOptions:
        """Sample as `sample_portrait` does, and also make the head smaller, tilted and off centre."""
        shift = (rng.uniform(-0.06, 0.06), rng.uniform(-0.05, 0.06))
        portrait_options = cls.sample_portrait(rng)
        scale = rng.uniform(0.62, 0.78)
        tilt_radians = rng.uniform(-0.18, 0.18)
        return replace(portrait_options, scale=scale, tilt_radians=tilt_radians, shift=shift)
