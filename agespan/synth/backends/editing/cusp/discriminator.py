"""StyleGAN2's residual discriminator, conditioned on age by projection. Submodule names are keys of `state.pt`."""

import math
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from agespan.config.editing import ArchitectureSettings
from agespan.synth.backends.editing.cusp.generator import scale_channel_counts
from agespan.synth.backends.editing.cusp.layers import (
    EqualizedConv2d,
    EqualizedLinear,
    apply_activation,
    apply_antialias_filter,
)

_PAPER_CHANNELS = (64, 128, 256, 512, 512, 512)
_EPSILON = 1e-8
# These map the ages from 0 to 100 onto [−2, 2].
_AGE_SCALE_YEARS = 25
_AGE_OFFSET = 2


class Discriminator(nn.Module):
    """Distinguishes real frames of an age from edits to that age."""

    def __init__(self, architecture: ArchitectureSettings) -> None:
        super().__init__()
        channel_counts = scale_channel_counts(architecture, _PAPER_CHANNELS)
        width = architecture.width
        bottleneck_size = architecture.size // 2**architecture.downsampling_count
        self.from_rgb = EqualizedConv2d(3, channel_counts[0], kernel_size=1)
        self.blocks = nn.Sequential(
            *(_ResidualBlock(in_channels, out_channels) for in_channels, out_channels in pairwise(channel_counts))
        )
        self.last = EqualizedConv2d(width + 1, width)
        self.features = EqualizedLinear(width * bottleneck_size**2, width)
        self.age = EqualizedLinear(1, width)
        self.direction = EqualizedLinear(width, width, initial_bias=1)

    def forward(self, frames: Tensor, ages: Tensor) -> Tensor:
        """Return the logit that each of `frames` is a real face of the corresponding age."""
        features = self.blocks(apply_activation(self.from_rgb(frames)))
        features = apply_activation(self.last(_append_minibatch_deviation(features)))
        normalized_ages = ages[:, None] / _AGE_SCALE_YEARS - _AGE_OFFSET
        age_embeddings = self.direction(apply_activation(self.age(normalized_ages)))
        image_embeddings = apply_activation(self.features(features.flatten(1)))
        projections = (image_embeddings * age_embeddings).sum(1).float()
        return projections / math.sqrt(age_embeddings.size(1))


class _ResidualBlock(nn.Module):
    """Halves the resolution."""

    def __init__(self, in_channels: int, out_channels: int) -> None:
        super().__init__()
        self.first = EqualizedConv2d(in_channels, in_channels)
        self.second = EqualizedConv2d(in_channels, out_channels, stride=2, padding=0)
        self.shortcut = EqualizedConv2d(in_channels, out_channels, kernel_size=1)

    def forward(self, features: Tensor) -> Tensor:
        residual = apply_activation(self.first(features))
        residual = apply_antialias_filter(residual, padding=2)
        residual = apply_activation(self.second(residual))
        shortcut = self.shortcut(F.avg_pool2d(features, 2))
        return (residual + shortcut) / math.sqrt(2)


def _append_minibatch_deviation(features: Tensor) -> Tensor:
    """Append a channel with the mean standard deviation across the batch, which exposes a lack of variety."""
    deviation = (features.var(0, correction=0) + _EPSILON).sqrt().mean()
    deviation_channel = deviation.expand_as(features[:, :1]).to(features.dtype)
    return torch.cat([features, deviation_channel], 1)
