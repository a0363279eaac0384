"""The editor's trainer, at the size of the paper's model."""

import pytest
import torch

from agespan.biometrics.age_network import AgeNetwork
from agespan.biometrics.framing import FRAMINGS
from agespan.config.editing import EditorSettings
from agespan.synth.backends.editing.cusp.losses import EditorBatch
from agespan.synth.backends.editing.cusp.train import EditorTrainer
from tests.support.common import DEMO_MODELS

FRAME_SIZE = 224


@pytest.fixture(scope="module")
def full_size_trainer():
    age_estimator = AgeNetwork.from_settings(DEMO_MODELS.age, FRAMINGS["head"], FRAME_SIZE)
    return EditorTrainer(EditorSettings(batch=1), age_estimator, seed=0, device=torch.device("cpu"))


@pytest.fixture
def random_frames():
    return torch.rand(1, 3, FRAME_SIZE, FRAME_SIZE) * 2 - 1


def test_encoder_outputs_have_the_papers_shapes(full_size_trainer, random_frames):
    encoding = full_size_trainer.ema_generator.encode_frames(random_frames)
    assert [tensor.shape[1:] for tensor in encoding] == [(512, 7, 7), (128, 56, 56), (512,)]


def test_decoder_has_the_papers_channel_counts(full_size_trainer):
    assert [len(block.styled.bias) for block in full_size_trainer.generator.blocks] == [512, 512, 512, 292, 146]


def test_step_updates_every_parameter_with_finite_losses(full_size_trainer, random_frames):
    trainer = full_size_trainer
    models = torch.nn.ModuleList([trainer.generator, trainer.discriminator, trainer.ema_generator])
    initial_weights = {name: weight.clone() for name, weight in models.named_parameters()}
    batch = EditorBatch(
        random_frames,
        source_ages=torch.tensor([30]),
        target_ages=torch.tensor([60]),
        blur_sigmas=torch.rand(3, 1, 2) * 9,
        noise=torch.randn(3, 1, 2, FRAME_SIZE, FRAME_SIZE),
    )
    losses = trainer.run_step(batch, step=2)
    assert losses.isfinite().all()
    assert [name for name, weight in models.named_parameters() if weight.equal(initial_weights[name])] == []
