import pytest
import torch
from diffusers import AutoencoderKL, UNet2DConditionModel
from torch.utils.flop_counter import FlopCounterMode

from agespan.weights.generator_size import estimate_generator_flops
from tests.support.common import DEMO_MODELS

PROMPT_TOKEN_COUNT = 24


def count_flops(function, *arguments):
    with FlopCounterMode(display=False) as counter:
        function(*arguments)
    return counter.get_total_flops()


def test_estimated_flops_are_close_to_those_that_torch_counts():
    source = DEMO_MODELS.generator.source
    unet = UNet2DConditionModel.from_pretrained(source, subfolder="unet")
    vae = AutoencoderKL.from_pretrained(source, subfolder="vae")
    latents = torch.zeros(1, unet.config.in_channels, unet.config.sample_size, unet.config.sample_size)
    prompt_embedding = torch.zeros(1, PROMPT_TOKEN_COUNT, unet.config.cross_attention_dim)
    unet_flops = count_flops(unet, latents, 0, prompt_embedding)
    decoder_flops = count_flops(vae.decode, latents)
    assert estimate_generator_flops(source) == pytest.approx((unet_flops, decoder_flops), rel=0.25)
