"""The work of one identity, which agespan and diffusers' scripts both do."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from agespan.config.recipe import Recipe, load_recipe
from agespan.synth.backends.stable_diffusion import prompts

PHOTO_COUNT = 20
CLASS_IMAGE_COUNT = 200

# Each trains what diffusers' script trains, with its clipping, and generates eight images for each of seven prompts.
_COMMON_OVERRIDES = {"personalize.losses.contrastive": 0, "personalize.max_grad_norm": 1, "sample.keep": 8}
ROWS = {"full": ("paper", _COMMON_OVERRIDES | {"personalize.text_encoder": False}), "fast": ("fast", _COMMON_OVERRIDES)}


def load_row_recipe(row: str, overrides: dict[str, Any]) -> Recipe:
    preset, row_overrides = ROWS[row]
    return load_recipe(preset, row_overrides | overrides)


@dataclass(frozen=True)
class IdentityWorkload:
    """The generator, recipe and random photos of one row of the benchmark."""

    generator_path: Path
    resolution: int
    directory: Path
    recipe: Recipe

    @property
    def photo_directory(self) -> Path:
        return self.directory / "photos"

    @property
    def class_directory(self) -> Path:
        return self.directory / "class images"

    @property
    def prompts(self) -> list[str]:
        return [prompts.make_instance_prompt(self.recipe.personalize, target) for target in self.recipe.sample.targets]

    def write_photos(self) -> None:
        self.photo_directory.mkdir(parents=True)
        self.class_directory.mkdir()
        shape = (PHOTO_COUNT, self.resolution, self.resolution, 3)
        for index, pixels in enumerate(np.random.default_rng(0).integers(0, 256, shape, dtype=np.uint8)):
            Image.fromarray(pixels).save(self.photo_directory / f"{index}.jpg")
        for index in range(CLASS_IMAGE_COUNT):
            (self.class_directory / f"{index}.jpg").hardlink_to(self.photo_directory / f"{index % PHOTO_COUNT}.jpg")
