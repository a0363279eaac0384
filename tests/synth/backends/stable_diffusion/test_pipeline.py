"""Test loading a generator from a diffusers directory, and decoding with it."""

import json
import math
import shutil

import pytest
import safetensors.torch
import torch
from diffusers import StableDiffusionPipeline

from agespan import InputError
from agespan.synth.backends.stable_diffusion.pipeline import DiffusionComponents
from agespan.torch_utils.conversion import to_pixels
from tests.support.common import DEMO_MODELS

CPU = torch.device("cpu")


@pytest.fixture
def generator_directory(tmp_path):
    """A writable copy of the demo's generator."""
    return shutil.copytree(DEMO_MODELS.generator.source, tmp_path / "generator")


def update_json_file(path, changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def delete_vocabulary(generator_directory):
    for path in (generator_directory / "tokenizer").iterdir():
        if path.name != "tokenizer_config.json":
            path.unlink()


def delete_one_tensor(generator_directory):
    path = generator_directory / "text_encoder/model.safetensors"
    tensors = safetensors.torch.load(path.read_bytes())
    del tensors[next(iter(tensors))]
    safetensors.torch.save_file(tensors, path)


def set_v_prediction(generator_directory):
    update_json_file(generator_directory / "scheduler/scheduler_config.json", {"prediction_type": "v_prediction"})


@pytest.mark.parametrize(
    ("corrupt_generator", "message"),
    [(delete_vocabulary, "no vocabulary"), (delete_one_tensor, "lacks 1 tensors"), (set_v_prediction, "1.x")],
)
def test_generator_that_would_produce_noise_is_rejected(generator_directory, corrupt_generator, message):
    corrupt_generator(generator_directory)
    with pytest.raises(InputError, match=message):
        DiffusionComponents.from_pretrained(generator_directory, CPU)


def test_legacy_sample_size_is_corrected_as_in_diffusers(generator_directory):
    update_json_file(generator_directory / "unet/config.json", {"_diffusers_version": "0.6.0", "sample_size": 32})
    expected_size = StableDiffusionPipeline.from_pretrained(generator_directory).unet.config.sample_size
    assert DiffusionComponents.from_pretrained(generator_directory, CPU).latent_shape[1] == expected_size == 64


def test_non_finite_latent_decodes_to_none(components):
    latents = torch.zeros(2, *components.latent_shape)
    latents[0] = math.nan
    non_finite_image, finite_image = to_pixels(components.decode_latents(latents))
    assert non_finite_image is None
    assert finite_image.shape == (components.resolution, components.resolution, 3)
