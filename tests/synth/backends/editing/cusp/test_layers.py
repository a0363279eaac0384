"""The optimized StyleGAN2 layers, against their definitions."""

import math

import pytest
import torch
from torch.nn import functional as F

from agespan.synth.backends.editing.cusp.layers import ModulatedConv2d, apply_antialias_filter


def test_modulating_features_equals_modulating_and_demodulating_weights():
    layer = ModulatedConv2d(in_channels=4, out_channels=5, code_size=6)
    inputs = torch.randn(2, 4, 8, 8)
    codes = torch.randn(2, 6)
    outputs = layer(inputs, codes, noise=torch.zeros(2, 1, 8, 8))
    for features, code, output in zip(inputs, codes, outputs, strict=True):
        modulated_weight = layer.weight * layer.affine(code)[:, None, None]
        demodulated_weight = modulated_weight / modulated_weight.square().sum((1, 2, 3), keepdim=True).sqrt()
        expected = F.leaky_relu(F.conv2d(features, demodulated_weight, padding=1), 0.2) * math.sqrt(2)
        torch.testing.assert_close(output, expected, atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("padding", [1, 2])
def test_antialias_filter_has_correct_first_and_second_derivatives(padding):
    features = torch.randn(1, 2, 5, 5, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(apply_antialias_filter, (features, padding))
    assert torch.autograd.gradgradcheck(apply_antialias_filter, (features, padding))
