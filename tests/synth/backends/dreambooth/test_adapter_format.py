"""Saved adapters, against diffusers' own loader."""

import pytest
import torch
from diffusers import StableDiffusionPipeline

from agespan.synth.backends.dreambooth import adapter_format
from agespan.synth.backends.dreambooth.lora import BatchedLora
from agespan.synth.backends.stable_diffusion.denoiser import Denoiser
from agespan.synth.backends.stable_diffusion.pipeline import load_diffusion_components
from tests.support.common import DEMO_MODELS

PROMPT = "photo of a sks person"
IDENTITY_INDEX = 1

pytestmark = [
    pytest.mark.parametrize("layer_selection", ["attention", "all"]),
    pytest.mark.parametrize("trains_text_encoder", [False, True]),
]


@pytest.fixture
def components():
    return load_diffusion_components({"generator": DEMO_MODELS.generator.source}, torch.device("cpu"))


@pytest.fixture
def denoiser(components):
    return Denoiser(components)


@pytest.fixture
def lora(components, denoiser, layer_selection, trains_text_encoder):
    """Random adapters for two identities. `denoiser` copies the models before they are wrapped."""
    models = [components.unet, components.text_encoder] if trains_text_encoder else [components.unet]
    lora = BatchedLora(models, 4, layer_selection)
    lora.reset_parameters(2).master.normal_(std=0.05, generator=torch.Generator().manual_seed(0))
    return lora


@torch.no_grad()
def test_diffusers_predicts_the_noise_of_the_merged_weights(components, denoiser, lora, tmp_path):
    latents = torch.randn(1, *components.latent_shape, generator=torch.Generator().manual_seed(0))
    timestep = torch.tensor(500)
    pipeline = StableDiffusionPipeline.from_pretrained(DEMO_MODELS.generator.source, safety_checker=None).to(
        torch.float32
    )

    def predict_with_diffusers():
        context = pipeline.text_encoder(components.tokenize_prompts([PROMPT])).last_hidden_state
        return pipeline.unet(latents, timestep, context).sample

    base_noise = predict_with_diffusers()
    (tmp_path / "000000.safetensors").write_bytes(adapter_format.serialize_adapters(lora, IDENTITY_INDEX))
    pipeline.load_lora_weights(tmp_path, weight_name="000000.safetensors")
    denoiser.load_weights(lora.get_tuned_weights(IDENTITY_INDEX))
    [expected] = denoiser.predict_noise(latents, timestep, denoiser.encode_prompts([[PROMPT]])).noise_by_prompt
    assert (expected - base_noise).abs().max() > 1e-3
    torch.testing.assert_close(predict_with_diffusers(), expected, rtol=0, atol=2e-5)


def test_loaded_adapters_merge_to_the_trained_weights(lora):
    content = adapter_format.serialize_adapters(lora, IDENTITY_INDEX)
    loaded_weights = list(map(dict, adapter_format.merge_serialized_adapters(lora, content)))
    expected = list(map(dict, lora.get_tuned_weights(IDENTITY_INDEX)))
    torch.testing.assert_close(loaded_weights, expected, rtol=0, atol=0)
