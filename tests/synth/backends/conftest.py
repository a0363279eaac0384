"""Fixtures with the demo's models. They are function-scoped, because trainers and engines modify the models."""

from dataclasses import replace
from pathlib import Path

import pytest
import torch

from agespan.biometrics.framing import FRAMINGS
from agespan.biometrics.networks.backbone import Backbone
from agespan.synth.backends.stable_diffusion.latent_embedder import LatentFaceEmbedder
from agespan.synth.backends.stable_diffusion.pipeline import DiffusionComponents
from agespan.torch_utils.devices import get_device
from agespan.torch_utils.memory import MemoryBudget
from tests.support.common import DEMO_MODELS


@pytest.fixture
def components():
    return DiffusionComponents.from_pretrained(Path(DEMO_MODELS.generator.source), torch.device("cpu"))


@pytest.fixture
def device_components(components):
    """The generator on the GPU if there is one, and otherwise on the CPU."""
    return replace(components, device=get_device(torch.cuda.is_available()))


@pytest.fixture
def face_embedder(components):
    network = Backbone(DEMO_MODELS.matcher).requires_grad_(False)
    return LatentFaceEmbedder(components, FRAMINGS["tight"], network, requires_host_sync=network.requires_host_sync)


@pytest.fixture
def decoder_gradient_modes(components):
    """Records whether gradients are enabled, at each call of the VAE's decoder."""
    gradient_modes = []
    components.vae.decoder.register_forward_hook(lambda *_: gradient_modes.append(torch.is_grad_enabled()))
    return gradient_modes


@pytest.fixture
def trial_budget():
    """A memory budget that runs each trial once on any device. The real one runs trials only on a GPU."""

    class TrialBudget(MemoryBudget):
        def estimate_batch_size(self, run_trial, max_batch_size, device):
            run_trial(2)
            return max_batch_size

    return TrialBudget()
