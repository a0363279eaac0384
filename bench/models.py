"""The models and photos of `bench.gpu`: full-size random weights, or the demo's for a scaled-down run."""

import os
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from diffusers import StableDiffusionPipeline
from PIL import Image
from transformers import CLIPImageProcessor

from agespan.biometrics.networks.adapter import MatcherAdapter
from agespan.biometrics.networks.to_onnx import serialize_matcher_to_onnx
from agespan.biometrics.preprocessing import INSIGHTFACE_PREPROCESSING
from agespan.config.recipe import load_recipe
from agespan.demo_data.faces import write_photos
from bench import networks
from bench.measurement import DEVICE

_TESTBED_RECIPE = Path(__file__).with_name("testbed.yaml")


@dataclass(frozen=True)
class BenchmarkModels:
    """Files are written under `directory` on first use."""

    directory: Path
    is_small: bool

    @property
    def resolution(self) -> int:
        return 64 if self.is_small else 512

    @cached_property
    def generator_path(self) -> Path:
        path = self.directory / "generator"
        if self.is_small:  # The demo's weights are float16, which the peers' scripts cannot train from.
            demo_source = load_recipe("demo").models.generator.source
            pipeline = StableDiffusionPipeline.from_pretrained(demo_source, dtype=torch.float32)
            pipeline.register_modules(safety_checker=networks.create_safety_checker(layer_count=1, width=32))
            pipeline.register_modules(feature_extractor=CLIPImageProcessor())
        else:
            with DEVICE:  # A GPU initializes a billion random weights far faster.
                pipeline = networks.create_full_size_pipeline(with_safety_checker=True)
        pipeline.save_pretrained(path)
        del pipeline
        torch.cuda.empty_cache()
        return path

    @cached_property
    def photo_directory(self) -> Path:
        """A directory for each identity."""
        if not self.is_small:
            return Path(os.environ["AGESPAN_TESTBED"], "orl-fit")
        write_photos(self.directory / "photos", identity_count=8, photos_per_identity=4, seed=0)
        return self.directory / "photos"

    @cached_property
    def replacement_directory(self) -> Path:
        """Other photos, so that the `no_copy` gate passes them."""
        if not self.is_small:
            return Path(os.environ["AGESPAN_TESTBED"], "orl-unseen")
        write_photos(self.directory / "replacements", identity_count=4, photos_per_identity=2, seed=1)
        return self.directory / "replacements"

    @cached_property
    def recipe_overrides(self) -> dict[str, Any]:
        """A detector with random weights would find no face, so the small face models are real ones."""
        recipe = load_recipe("demo" if self.is_small else _TESTBED_RECIPE)
        models = recipe.models.model_dump(include={"detector", "age", "matcher"})
        models["generator"] = {"source": self.generator_path}
        models["quality"] = models["matcher"]
        if not self.is_small:
            models["matcher"] = {"source": self._write_matcher()}
        # The replacements show other identities, and the substitute quality scorer has its own scale.
        limits = {"similarity": -1, "quality": 0, "no_copy": recipe.limits.no_copy}
        return {"models": models, "limits": limits}

    def _write_matcher(self) -> Path:
        """BatchNorm is fitted to the photos. Otherwise all embeddings coincide, and all identities are merged."""
        photos = [
            Image.open(path).convert("RGB").resize((112, 112)) for path in sorted(self.photo_directory.glob("*/*"))
        ]
        layers = networks.create_iresnet_50().to(DEVICE)
        torch.optim.swa_utils.update_bn([torch.from_numpy(INSIGHTFACE_PREPROCESSING(np.array(photos)))], layers, DEVICE)
        path = self.directory / "matcher.onnx"
        path.write_bytes(
            serialize_matcher_to_onnx(MatcherAdapter(layers.cpu(), INSIGHTFACE_PREPROCESSING, requires_host_sync=False))
        )
        torch.cuda.empty_cache()
        return path
