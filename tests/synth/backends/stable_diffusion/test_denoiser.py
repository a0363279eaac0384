"""Test the denoiser on a U-Net with Stable Diffusion's block types, which the demo's generator lacks."""

from dataclasses import replace

import pytest
import torch
from diffusers import UNet2DConditionModel

from agespan.synth.backends.stable_diffusion.denoiser import Denoiser

# A latent size of 10 does not halve evenly down to the lowest resolution.
pytestmark = pytest.mark.parametrize(("layers_per_block", "latent_size"), [(1, 8), (2, 10)])

TIMESTEP = torch.tensor(400)
PROMPT_PAIRS = [("", "photo of a sks person as old"), ("", "photo of a sks person as child"), ("", "photo")]


@pytest.fixture
def unet(layers_per_block):
    torch.manual_seed(0)
    return UNet2DConditionModel(
        layers_per_block=layers_per_block,
        cross_attention_dim=64,
        block_out_channels=(8, 8, 16, 16),
        norm_num_groups=2,
        attention_head_dim=2,
    )


@pytest.fixture
def denoiser(components, unet):
    return Denoiser(replace(components, unet=unet))


@pytest.fixture
def latents(latent_size):
    return torch.randn(len(PROMPT_PAIRS), 4, latent_size, latent_size, generator=torch.Generator().manual_seed(0))


def test_prediction_matches_diffusers_unet(denoiser, unet, latents):
    context = denoiser.encode_prompts(PROMPT_PAIRS)
    prediction = denoiser.predict_noise(latents, TIMESTEP, context)
    expected = unet(torch.cat([latents] * 2), TIMESTEP, context).sample
    torch.testing.assert_close(torch.cat(prediction.noise_by_prompt), expected)


def test_deep_features_replace_lower_layers(denoiser, latents):
    context = denoiser.encode_prompts(PROMPT_PAIRS)
    expected = denoiser.predict_noise(latents, TIMESTEP, context)
    denoiser.unet.mid_block = torch.nn.Identity()
    denoiser.unet.down_blocks[1] = torch.nn.Identity()
    prediction = denoiser.predict_noise(latents, TIMESTEP, context, expected.deep_features)
    torch.testing.assert_close(prediction.noise_by_prompt, expected.noise_by_prompt)
