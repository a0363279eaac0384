"""The layers of StyleGAN2 (Karras et al., CVPR 2020).

They use an equalized learning rate: weights are stored with unit variance and scaled in the forward pass, so that all
layers learn at the same rate. The names of parameters and submodules are keys of stored editors.
"""

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

_LEAKY_RELU_SLOPE = 0.2
_EPSILON = 1e-8
_MAPPING_LAYER_COUNT = 8
_MAPPING_LEARNING_RATE_MULTIPLIER = 0.01
_UPSAMPLING_GAIN = 4  # A transposed convolution of stride 2 spreads each input over four outputs.
_INITIAL_RGB_GAIN = 0.1  # The outputs of up to five ToRgb layers are summed, and should start near grey.
_FILTER_SIZE = 4


def apply_activation(values: Tensor) -> Tensor:
    """Apply a leaky ReLU, with the gain that preserves the magnitude of `values`."""
    return F.leaky_relu(values, _LEAKY_RELU_SLOPE) * math.sqrt(2)


class EqualizedLinear(nn.Module):
    """A linear layer whose effective learning rate is multiplied by `learning_rate_multiplier`."""

    def __init__(
        self, in_features: int, out_features: int, initial_bias: float = 0, learning_rate_multiplier: float = 1
    ) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.randn(out_features, in_features) / learning_rate_multiplier)
        self.bias = nn.Parameter(torch.full((out_features,), initial_bias / learning_rate_multiplier))
        self._weight_gain = learning_rate_multiplier / math.sqrt(in_features)
        self._bias_gain = learning_rate_multiplier

    def forward(self, values: Tensor) -> Tensor:
        return F.linear(values, self.weight * self._weight_gain, self.bias * self._bias_gain)


class MappingNetwork(nn.Module):
    """The MLP, with a low learning rate, that maps its input to a modulation code of `code_size` features."""

    def __init__(self, in_features: int, code_size: int) -> None:
        super().__init__()
        input_sizes = [in_features] + [code_size] * (_MAPPING_LAYER_COUNT - 1)
        self.layers = nn.ModuleList(
            EqualizedLinear(input_size, code_size, learning_rate_multiplier=_MAPPING_LEARNING_RATE_MULTIPLIER)
            for input_size in input_sizes
        )

    def forward(self, values: Tensor) -> Tensor:
        values = F.rms_norm(values.float(), values.shape[1:], eps=_EPSILON)
        for layer in self.layers:
            values = apply_activation(layer(values))
        return values


class EqualizedConv2d(nn.Module):
    """A convolution with a bias. The default `padding` is half of `kernel_size`."""

    def __init__(
        self, in_channels: int, out_channels: int, kernel_size: int = 3, stride: int = 1, padding: int | None = None
    ) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.randn(out_channels, in_channels, kernel_size, kernel_size))
        self.bias = nn.Parameter(torch.zeros(out_channels))
        self._weight_gain = 1 / math.sqrt(in_channels * kernel_size**2)
        self._stride = stride
        self._padding = kernel_size // 2 if padding is None else padding

    def forward(self, features: Tensor) -> Tensor:
        return F.conv2d(features, self.weight * self._weight_gain, self.bias, self._stride, self._padding)


class ModulatedConv2d(nn.Module):
    """A modulated and demodulated 3 × 3 convolution, followed by noise, a bias and the activation.

    It scales the features instead of the weights, which is equivalent and lets a batch share one kernel. With
    `upsample`, it doubles the resolution.
    """

    def __init__(self, in_channels: int, out_channels: int, code_size: int, *, upsample: bool = False) -> None:
        super().__init__()
        self.affine = EqualizedLinear(code_size, in_channels, initial_bias=1)
        self.weight = nn.Parameter(torch.randn(out_channels, in_channels, 3, 3))
        self.bias = nn.Parameter(torch.zeros(out_channels, 1, 1))
        self.noise = nn.Parameter(torch.zeros(()))
        """The strength of the noise."""
        self._upsample = upsample

    def forward(self, features: Tensor, code: Tensor, noise: Tensor) -> Tensor:
        """Convolve `features` under the modulation of `code`. `noise` has one channel, at the output resolution."""
        modulation = self.affine(code)
        weight = self.weight / math.sqrt(self.weight[0].numel())
        squared_norms = modulation.square() @ weight.square().sum((2, 3)).T
        demodulation = (squared_norms + _EPSILON).rsqrt()
        features = features * modulation[..., None, None]
        if self._upsample:
            features = F.conv_transpose2d(features, weight.transpose(0, 1), stride=2)
            features = apply_antialias_filter(features, padding=1)
            demodulation = demodulation * _UPSAMPLING_GAIN
        else:
            features = F.conv2d(features, weight, padding=1)
        dtype = features.dtype
        scaled_noise = (self.noise * noise).to(dtype)
        features = torch.addcmul(scaled_noise, features, demodulation[..., None, None].to(dtype))
        return apply_activation(features + self.bias.to(dtype))


class ToRgb(nn.Module):
    """A modulated 1 × 1 convolution, without demodulation, from features to a float32 RGB image."""

    def __init__(self, in_channels: int, code_size: int) -> None:
        super().__init__()
        self.affine = EqualizedLinear(code_size, in_channels, initial_bias=1)
        self.conv = EqualizedConv2d(in_channels, 3, kernel_size=1)
        self.conv.weight.data *= _INITIAL_RGB_GAIN

    def forward(self, features: Tensor, code: Tensor) -> Tensor:
        modulation = self.affine(code)
        return self.conv(features * modulation[..., None, None]).float()


def apply_antialias_filter(features: Tensor, padding: int) -> Tensor:
    """Blur each channel with the separable filter [1, 3, 3, 1] / 8, which prevents aliasing in resampling."""
    return _AntialiasFilter.apply(features, padding)


class _AntialiasFilter(torch.autograd.Function):
    """Uses the filter itself as its backward pass.

    The R1 penalty needs a second derivative, for which torch's grouped convolution would loop over the channels.
    """

    @staticmethod
    def forward(context: Any, features: Tensor, padding: int) -> Tensor:
        context.padding = padding
        channel_count = features.size(1)
        # This computes [1, 3, 3, 1] / 8 on the device, without a copy from the host.
        positions = torch.arange(_FILTER_SIZE, device=features.device, dtype=features.dtype)
        taps = (4 - (positions * 2 - 3).abs()) / 8
        kernel = torch.outer(taps, taps).expand(channel_count, 1, _FILTER_SIZE, _FILTER_SIZE)
        return F.conv2d(features, kernel, padding=padding, groups=channel_count)

    @staticmethod
    def backward(context: Any, output_gradient: Tensor) -> tuple[Tensor, None]:
        return apply_antialias_filter(output_gradient, _FILTER_SIZE - 1 - context.padding), None
