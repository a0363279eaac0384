"""The editor's losses."""

import math

import pytest
import torch

from agespan.biometrics.age_kinds import AGE_MODEL_SPECS
from agespan.biometrics.age_network import AgeNetwork
from agespan.biometrics.framing import FRAMINGS
from agespan.synth.backends.editing.cusp.losses import compute_age_loss


def test_age_loss_applies_softmax_once():
    age_estimator = AgeNetwork(torch.nn.Identity(), AGE_MODEL_SPECS["dlib"], FRAMINGS["head"], 64)
    logits = torch.full((1, 81), -99.0)
    logits[0, [20, 40]] = 0  # Two equally likely ages, with mean 30 and variance 100.
    cross_entropy = math.log(2)
    mean_loss = 0.2 * (30 - 40) ** 2 / 2
    variance_loss = 0.05 * 100
    loss = compute_age_loss(age_estimator, logits, target_ages=torch.tensor([40]))
    assert loss.item() == pytest.approx(cross_entropy + mean_loss + variance_loss)
