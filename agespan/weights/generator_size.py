"""Approximate a generator's floating-point operations from its configuration, without torch or a download."""

import json
from typing import NamedTuple

from agespan.common.errors import wrap_input_errors
from agespan.common.storage.paths import parse_path
from agespan.common.storage.strict_yaml import JsonObject
from agespan.config.recipe import is_remote_source

_STABLE_DIFFUSION_UNET = {
    "sample_size": 64,
    "block_out_channels": [320, 640, 1280, 1280],
    "layers_per_block": 2,
    "down_block_types": ["CrossAttnDownBlock2D"] * 3 + ["DownBlock2D"],
}
_STABLE_DIFFUSION_VAE = {"block_out_channels": [128, 256, 512, 512], "layers_per_block": 2}

_FLOPS_PER_MULTIPLY_ADD = 2

# Multiply-adds for each pixel, in units of the squared channel count.
_RESIDUAL_BLOCK = 18
_RESIDUAL_BLOCK_WITH_SKIP = 29
_TRANSFORMER_BLOCK = 20
_UPSAMPLER = 36


class GeneratorFlops(NamedTuple):
    """The floating-point operations of one forward pass on one image."""

    unet: float
    decoder: float


def estimate_generator_flops(source: str) -> GeneratorFlops:
    """Estimate the operations of the generator `source`. A hub id or a single file counts as Stable Diffusion 1.5.

    Raise InputError if `source` is a directory without valid U-Net and VAE configurations.
    """
    path = parse_path(source)
    if is_remote_source(source) or path.is_file():
        return _count_flops(_STABLE_DIFFUSION_UNET, _STABLE_DIFFUSION_VAE)
    with wrap_input_errors(f"The generator {source} is not a diffusers directory"):
        unet_config = json.loads((path / "unet" / "config.json").read_bytes())
        vae_config = json.loads((path / "vae" / "config.json").read_bytes())
        return _count_flops(unet_config, vae_config)


def _count_flops(unet_config: JsonObject, vae_config: JsonObject) -> GeneratorFlops:
    return GeneratorFlops(
        unet=_FLOPS_PER_MULTIPLY_ADD * _count_unet_multiply_adds(unet_config),
        decoder=_FLOPS_PER_MULTIPLY_ADD * _count_decoder_multiply_adds(vae_config, unet_config["sample_size"]),
    )


def _count_unet_multiply_adds(config: JsonObject) -> float:
    """Sum over the U-Net's resolution levels, each of which has a quarter of the previous level's pixels."""
    layer_count = config["layers_per_block"]
    last_level = len(config["block_out_channels"]) - 1
    total = 0.0
    for level, channels in enumerate(config["block_out_channels"]):
        pixel_count = config["sample_size"] ** 2 / 4**level
        factor = layer_count * _RESIDUAL_BLOCK + (layer_count + 1) * _RESIDUAL_BLOCK_WITH_SKIP
        transformer_count = 2 * layer_count + 1 if "Attn" in config["down_block_types"][level] else 0
        if level > 0:
            factor += _UPSAMPLER
        if level == last_level:  # The middle block.
            factor += 2 * _RESIDUAL_BLOCK
            transformer_count += 1
        total += (factor + transformer_count * _TRANSFORMER_BLOCK) * pixel_count * channels**2
        total += transformer_count * 2 * pixel_count**2 * channels  # Self-attention.
    return total


def _count_decoder_multiply_adds(config: JsonObject, latent_size: int) -> float:
    """Sum over the VAE decoder's resolution levels, starting at `latent_size` × `latent_size` pixels."""
    last_level = len(config["block_out_channels"]) - 1
    total = 0.0
    for level, channels in enumerate(reversed(config["block_out_channels"])):
        factor = (config["layers_per_block"] + 1) * _RESIDUAL_BLOCK
        if level == 0:  # The middle block.
            factor += 2 * _RESIDUAL_BLOCK
        if level < last_level:
            factor += _UPSAMPLER
        total += factor * latent_size**2 * 4**level * channels**2
    return total
