"""The CUSP generator: a content encoder, a style encoder and a StyleGAN2 decoder.

The decoder receives the source's structure through one skip connection, which is blurred where the age may change it.
The names of submodules are keys of stored editors.
"""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from agespan.config.editing import REFERENCE_FRAME_SIZE, ArchitectureSettings
from agespan.synth.backends.editing.blur import apply_gaussian_blur, apply_masked_blur
from agespan.synth.backends.editing.cusp.layers import (
    EqualizedConv2d,
    EqualizedLinear,
    MappingNetwork,
    ModulatedConv2d,
    ToRgb,
    apply_activation,
)

AGE_CLASS_COUNT = 101
"""The generator is conditioned on whole years from 0 to 100."""

# The paper's model. Channel counts are ordered from the full resolution to the bottleneck.
_PAPER_ENCODER_CHANNELS = (64, 128, 256, 512, 512)
_PAPER_DECODER_CHANNELS = (146, 292, 512, 512, 512)
_PAPER_WIDTH = 512
_PAPER_DOWNSAMPLING_COUNT = 5
_PAPER_SKIP_SIZE = 56

# The skip connection has 8 times the resolution of the bottleneck.
_SKIP_ENCODER_INDEX = -4
_SKIP_DECODER_INDEX = 3

_AGE_SMOOTHING_SIGMA_YEARS = 10.0


class EncoderOutput(NamedTuple):
    """The encoding of source frames, which does not depend on the target age."""

    bottleneck: Tensor
    skip: Tensor
    """The content encoder's features for the skip connection, before blurring."""
    style: Tensor
    """The style code."""


class CuspGenerator(nn.Module):
    """Edits frames to a target age. Frames are N × 3 × size × size RGB in [−1, 1]."""

    def __init__(self, architecture: ArchitectureSettings) -> None:
        super().__init__()
        self.architecture = architecture
        code_size = architecture.width
        self.content = _Encoder(architecture)
        self.style = _Encoder(architecture)
        self.style_code = MappingNetwork(code_size, code_size)
        self.age_code = MappingNetwork(AGE_CLASS_COUNT, code_size)

        output_channel_counts = scale_channel_counts(architecture, _PAPER_DECODER_CHANNELS)[::-1]
        input_channel_counts = [code_size, *output_channel_counts[:-1]]
        input_channel_counts[_SKIP_DECODER_INDEX] += _compute_encoder_channel_counts(architecture)[_SKIP_ENCODER_INDEX]
        self.blocks = nn.ModuleList(
            _DecoderBlock(in_channels, out_channels, code_size)
            for in_channels, out_channels in zip(input_channel_counts, output_channel_counts, strict=True)
        )
        _smooth_age_weights(self.age_code.layers[0])

    def encode_frames(self, frames: Tensor) -> EncoderOutput:
        """Run both encoders. One encoding serves any number of `decode_features` calls."""
        content_features = self.content(frames)
        pooled_style_features = self.style(frames)[-1].mean((2, 3))
        return EncoderOutput(
            bottleneck=content_features[-1],
            skip=content_features[_SKIP_ENCODER_INDEX],
            style=self.style_code(pooled_style_features),
        )

    def decode_features(
        self, source: EncoderOutput, masks: Tensor, blur_sigmas: Tensor, target_ages: Tensor, noise: Tensor
    ) -> Tensor:
        """Return the frames that `source` encodes, at `target_ages`.

        Args:
            source: The result of `encode_frames`.
            masks: N × 1 × size × size weights of the regions that are relevant to age.
            blur_sigmas: σm and σg, the blur of the skip connection inside `masks` and everywhere.
            target_ages: N whole years.
            noise: N × 2 × size × size standard normal values, one channel for each convolution of a block.
        """
        age_code = self.age_code(F.one_hot(target_ages, AGE_CLASS_COUNT))
        features = source.bottleneck
        image = None
        for index, block in enumerate(self.blocks):
            if index == _SKIP_DECODER_INDEX:
                skip = _blur_skip_features(source.skip, masks, blur_sigmas)
                features = torch.cat([features, skip.to(features.dtype)], 1)
            features, rgb = block(features, age_code, source.style, noise)
            image = rgb if image is None else rgb + F.interpolate(image, scale_factor=2, mode="bilinear")
        assert image is not None
        return image


class _Encoder(nn.Module):
    """A stack of convolutions, each of which halves the resolution."""

    def __init__(self, architecture: ArchitectureSettings) -> None:
        super().__init__()
        channel_counts = [3, *_compute_encoder_channel_counts(architecture)]
        self.convs = nn.ModuleList(
            EqualizedConv2d(in_channels, out_channels, stride=2)
            for in_channels, out_channels in pairwise(channel_counts)
        )

    def forward(self, features: Tensor) -> list[Tensor]:
        """Return the output of every layer."""
        layer_outputs = []
        for convolution in self.convs:
            features = apply_activation(convolution(features))
            layer_outputs.append(features)
        return layer_outputs


class _DecoderBlock(nn.Module):
    """Doubles the resolution with a convolution that the age modulates, then applies one that the style modulates."""

    def __init__(self, in_channels: int, out_channels: int, code_size: int) -> None:
        super().__init__()
        self.aged = ModulatedConv2d(in_channels, out_channels, code_size, upsample=True)
        self.styled = ModulatedConv2d(out_channels, out_channels, code_size)
        self.rgb = ToRgb(out_channels, code_size)

    def forward(self, features: Tensor, age_code: Tensor, style_code: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
        """Return the new features and their contribution to the image. `noise` is cropped to their resolution."""
        output_height = 2 * features.size(2)
        output_width = 2 * features.size(3)
        age_noise, style_noise = noise[..., :output_height, :output_width].split(1, dim=1)
        features = self.aged(features, age_code, age_noise)
        features = self.styled(features, style_code, style_noise)
        return features, self.rgb(features, style_code)


def scale_channel_counts(
    architecture: ArchitectureSettings, paper_channel_counts: Sequence[int], min_channel_count: int = 1
) -> list[int]:
    """Scale `paper_channel_counts`, which start at the full resolution, to the width and depth of `architecture`."""
    omitted_layer_count = _PAPER_DOWNSAMPLING_COUNT - architecture.downsampling_count
    return [
        max(round(channel_count * architecture.width / _PAPER_WIDTH), min_channel_count)
        for channel_count in paper_channel_counts[omitted_layer_count:]
    ]


def _compute_encoder_channel_counts(architecture: ArchitectureSettings) -> list[int]:
    """Return the output channel count of each encoder layer.

    A lower bound keeps the first layers of a narrow network from losing the detail that the skip connection carries.
    Those layers are cheap.
    """
    min_channel_count = min(architecture.width // 2, _PAPER_ENCODER_CHANNELS[0])
    return scale_channel_counts(architecture, _PAPER_ENCODER_CHANNELS, min_channel_count)


def _blur_skip_features(skip: Tensor, masks: Tensor, blur_sigmas: Tensor) -> Tensor:
    """Blur `skip`, with `blur_sigmas` converted from pixels of the reference frame to cells of `skip`.

    A skip connection that is coarser than the paper's is treated as if it had that size, or it would hardly be blurred.
    """
    skip_size = max(skip.size(2), _PAPER_SKIP_SIZE)
    return apply_masked_blur(skip, masks, blur_sigmas * skip_size / REFERENCE_FRAME_SIZE)


@torch.no_grad()
def _smooth_age_weights(layer: nn.Module) -> None:
    """Blur the weights of the age mapping's first `layer` along the age axis, so that close ages have close codes.

    At the mapping network's low learning rate, learning this would take a large part of a short run.
    """
    assert isinstance(layer, EqualizedLinear)
    identity_matrix = torch.eye(AGE_CLASS_COUNT)[None, None]
    sigma = torch.tensor(_AGE_SMOOTHING_SIGMA_YEARS)
    smoothing_matrix = apply_gaussian_blur(identity_matrix, sigma, kernel_size=2 * AGE_CLASS_COUNT)[0, 0]
    layer.weight.copy_(layer.weight @ F.normalize(smoothing_matrix, dim=0))
