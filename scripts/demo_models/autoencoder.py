"""Train the generator's autoencoder, which maps 64 × 64 images to 8 × 8 latents and back."""

from pathlib import Path

import torch
from diffusers import AutoencoderKL
from torch import Tensor

from scripts.demo_models.images import (
    MAX_AGE,
    MIN_AGE,
    PORTRAIT_SIZE,
    normalize_images,
    render_aligned_portrait,
    sample_identity,
    stack_images,
)
from scripts.demo_models.training import seed_generators, train_model

LATENT_CHANNEL_COUNT = 8
PORTRAIT_COUNT = 8000
STEP_COUNT = 7000
BATCH_SIZE = 4
# Noise on the latents replaces the KL term, and makes the decoder robust to the errors of a small U-Net.
LATENT_NOISE_SCALE = 0.2

_CALIBRATION_PORTRAIT_COUNT = 256
_POSTERIOR_LOG_VARIANCE = -12


def train_autoencoder(pipeline_directory: Path) -> None:
    """Train the autoencoder, and write it to `vae/` in `pipeline_directory`."""
    rng = seed_generators(4)
    portraits = [
        render_aligned_portrait(sample_identity(rng), rng.uniform(MIN_AGE, MAX_AGE), rng) for _ in range(PORTRAIT_COUNT)
    ]
    model = AutoencoderKL(
        down_block_types=("DownEncoderBlock2D",) * 4,
        up_block_types=("UpDecoderBlock2D",) * 4,
        block_out_channels=(8, 16, 32, 64),
        latent_channels=LATENT_CHANNEL_COUNT,
        norm_num_groups=2,
        sample_size=PORTRAIT_SIZE,
        mid_block_add_attention=False,
    )

    def compute_loss() -> Tensor:
        indices = rng.integers(PORTRAIT_COUNT, size=BATCH_SIZE)
        images = normalize_images(stack_images([portraits[index] for index in indices]))
        latents = model.encode(images).latent_dist.mean
        latent_rms = latents.square().mean().sqrt()
        noisy_latents = latents + LATENT_NOISE_SCALE * latent_rms * torch.randn_like(latents)
        return _compute_reconstruction_loss(model.decode(noisy_latents).sample - images)

    train_model(model, compute_loss, STEP_COUNT, learning_rate=4e-3)
    calibration_images = normalize_images(stack_images(portraits[:_CALIBRATION_PORTRAIT_COUNT]))
    _standardize_latents(model, calibration_images)
    model.half().save_pretrained(pipeline_directory / "vae")


def _compute_reconstruction_loss(error: Tensor) -> Tensor:
    """Return the L1 and L2 loss of the pixel `error`, plus terms for edges and hue.

    Wrinkles, glasses and irises cover few pixels, so the pixel terms alone would neglect them.
    """
    edge_loss = error.diff(dim=2).abs().mean() + error.diff(dim=3).abs().mean()
    hue_error = error - error.mean(dim=1, keepdim=True)
    pixel_loss = error.abs().mean() + 2 * error.square().mean()
    return pixel_loss + edge_loss + hue_error.abs().mean() + 20 * hue_error.square().mean()


@torch.no_grad()
def _standardize_latents(model: AutoencoderKL, images: Tensor) -> None:
    """Modify `model` so that the scaled latents of `images` have zero mean and unit variance.

    Also set the posterior variance so low that sampling a latent is nearly deterministic.
    """
    latents = model.encode(images).latent_dist.mean
    channel_means = latents.mean(dim=(0, 2, 3))
    # The outputs of `quant_conv` are the posterior's means, followed by its log variances.
    model.quant_conv.bias[:LATENT_CHANNEL_COUNT] -= channel_means
    model.post_quant_conv.bias += model.post_quant_conv.weight.flatten(1) @ channel_means
    model.quant_conv.weight[LATENT_CHANNEL_COUNT:] = 0
    model.quant_conv.bias[LATENT_CHANNEL_COUNT:] = _POSTERIOR_LOG_VARIANCE
    latent_std = (latents - channel_means[:, None, None]).std().item()
    model.register_to_config(scaling_factor=round(1 / latent_std, 4))
