"""Test `BatchTrainer` and `BatchSampler` together: compilation, its fallback, and the memory trials."""

import copy

import numpy as np
import pytest
import torch

from agespan.config.synthesis import PersonalizeSettings, SampleSettings
from agespan.synth.backends.dreambooth.batch_sampler import BatchSampler
from agespan.synth.backends.dreambooth.batch_trainer import BatchTrainer
from agespan.synth.backends.dreambooth.trainer import IdentityTrainingData
from agespan.synth.backends.stable_diffusion.sampler import SampleRequest
from agespan.torch_utils.conversion import to_pixels
from agespan.torch_utils.execution import StageRunner
from agespan.torch_utils.memory import MemoryBudget

pytestmark = pytest.mark.gpu

HAS_GPU = torch.cuda.is_available()
UNCOMPILED_TRAINING_PATH = "CUDA graph" if HAS_GPU else "eager"
COMPILED_TRAINING_PATH = "compiled, CUDA graph" if HAS_GPU else "compiled"
TRAINING_SETTINGS = PersonalizeSettings(steps=3, lora_rank=4, text_encoder=False, learning_rate=1e-3)
SAMPLE_SETTINGS = SampleSettings(steps=3, guidance=3, groups=["old"], keep=2, identity_guidance=0.1)
WHOLE_GPU_BUDGET = MemoryBudget()


class TrainerAndSampler:
    """A trainer and a sampler on a copy of the models, connected as in `DreamBoothBackend`."""

    def __init__(self, components, budget=WHOLE_GPU_BUDGET, identity_count=2, is_compiled=False):
        components = copy.deepcopy(components)
        self._latents = torch.full((2, 2, *components.latent_shape), 0.1)
        self.runner = StageRunner(components.device)
        self.sampler = BatchSampler(components, SAMPLE_SETTINGS, budget, self.runner)
        regularization_latents = {"old": torch.ones_like(self._latents)}
        self.trainer = BatchTrainer(
            components, TRAINING_SETTINGS, regularization_latents, budget, self.runner, identity_count=identity_count
        )
        if is_compiled:
            self.trainer.compile_models()
            self.sampler.compile_models()

    def generate_images(self, identity_count=2, image_count=2):
        """Train `identity_count` identities, and return the first batch of images of the first."""
        training_data = [IdentityTrainingData(self._latents)] * identity_count
        identities = self.trainer.train_identities(training_data, range(identity_count))
        requests = [SampleRequest("photo of a sks person", seed) for seed in range(image_count)]
        frames = next(self.sampler.generate_identity_images(identities[0], requests))
        return np.array(to_pixels(frames), float)


def test_compiled_stages_match_eager_and_compile_once_for_all_sizes(device_components, compile_counter):
    eager = TrainerAndSampler(device_components)
    compiled = TrainerAndSampler(device_components, is_compiled=True)
    assert np.abs(compiled.generate_images() - eager.generate_images()).mean() < 0.5
    assert eager.runner.paths == {"training": UNCOMPILED_TRAINING_PATH, "sampling": "eager"}
    assert compiled.runner.paths == {"training": COMPILED_TRAINING_PATH, "sampling": "compiled"}

    compilation_count = compile_counter.frame_count
    compiled.generate_images(identity_count=1, image_count=3)
    assert compiled.runner.paths == {"training": UNCOMPILED_TRAINING_PATH, "sampling": "compiled"}
    assert compile_counter.frame_count == compilation_count


@pytest.mark.usefixtures("broken_compiler")
def test_compiler_error_falls_back_to_eager_images(device_components):
    compiled = TrainerAndSampler(device_components, is_compiled=True)
    expected = TrainerAndSampler(device_components).generate_images()
    assert np.abs(compiled.generate_images() - expected).mean() < 0.1
    assert compiled.runner.paths == {"training": UNCOMPILED_TRAINING_PATH, "sampling": "eager"}


def test_memory_trials_do_not_change_outputs(device_components, trial_budget):
    expected = TrainerAndSampler(device_components).generate_images()
    images = TrainerAndSampler(device_components, trial_budget).generate_images()
    assert np.abs(images - expected).max() <= (1 if HAS_GPU else 0)


def test_sampling_trial_includes_identity_guidance_and_decoding(
    components, face_embedder, trial_budget, decoder_gradient_modes
):
    sampler = BatchSampler(components, SAMPLE_SETTINGS, trial_budget, StageRunner(components.device), face_embedder)
    assert not list(sampler.generate_class_images(SAMPLE_SETTINGS, []))
    assert True in decoder_gradient_modes
    assert decoder_gradient_modes[-1] is False


@pytest.mark.parametrize(("oom_level", "expected_size"), [(0, 8), (1, 4), (2, 2), (3, 1)])
def test_each_oom_level_halves_identity_batch_size(device_components, oom_level, expected_size):
    stages = TrainerAndSampler(device_components, MemoryBudget(oom_level=oom_level), identity_count=8)
    assert stages.trainer.identities_per_batch == expected_size
