"""Train a Stable Diffusion pipeline for 64 × 64 cartoon faces, one component at a time."""

import json
from pathlib import Path

from scripts.demo_models import autoencoder, denoiser, text_encoder

MODEL_INDEX = {
    "_class_name": "StableDiffusionPipeline",
    "scheduler": ["diffusers", "DDIMScheduler"],
    "text_encoder": ["transformers", "CLIPTextModel"],
    "tokenizer": ["transformers", "CLIPTokenizer"],
    "unet": ["diffusers", "UNet2DConditionModel"],
    "vae": ["diffusers", "AutoencoderKL"],
    "feature_extractor": [None, None],
    "image_encoder": [None, None],
    "safety_checker": [None, None],
    "requires_safety_checker": False,
}


def train_generator(output_directory: Path) -> None:
    """Train every component, and write the pipeline to `generator/` in `output_directory`."""
    pipeline_directory = output_directory / "generator"
    autoencoder.train_autoencoder(pipeline_directory)
    text_encoder.train_text_encoder(pipeline_directory)
    denoiser.train_denoiser(pipeline_directory)
    # StableDiffusionPipeline.save_pretrained would record the local path in each component's config.
    (pipeline_directory / "model_index.json").write_text(json.dumps(MODEL_INDEX, indent=2) + "\n")
