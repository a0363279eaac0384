"""Compute differentiable embeddings of aligned crops, by the fastest method for each device type."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from agespan.biometrics.networks.backbone import Backbone, normalize_crops
from agespan.torch_utils.precision import create_autocast_context, get_compute_dtype

_CPU_CHUNK_SIZE = 8  # The activations of this many crops fit in the CPU cache.


class CropEmbedder(nn.Module):
    """Moves `backbone` to `device`, and runs it on crops."""

    def __init__(self, backbone: Backbone, device: torch.device) -> None:
        super().__init__()
        self.backbone: Backbone = backbone.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        self.device = device

    def forward(self, crops: Tensor) -> Tensor:
        """Return the unnormalized float32 embeddings of `crops`, which are N × 112 × 112 × 3 RGB bytes."""
        images = normalize_crops(crops.to(self.device, non_blocking=True))
        if self.device.type == "cpu":
            # BatchNorm is frozen, so splitting the batch does not change the result.
            with _VectorizedPreluMode():
                return torch.cat([self.backbone(chunk) for chunk in images.split(_CPU_CHUNK_SIZE)])
        with create_autocast_context(self.device, get_compute_dtype(self.device)):
            return self.backbone(images).float()


class _VectorizedPreluMode(TorchFunctionMode):
    """Replaces `torch.prelu`, whose CPU backward pass is not vectorized and takes a third of a training step."""

    def __torch_function__(self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function is torch.prelu:
            return _VectorizedPrelu.apply(*args, *kwargs.values())
        return function(*args, **kwargs)


class _VectorizedPrelu(torch.autograd.Function):
    """PReLU, with a backward pass that consists of vectorized operations."""

    @staticmethod
    def forward(context: Any, inputs: Tensor, slopes: Tensor) -> Tensor:
        context.save_for_backward(inputs, slopes)
        return torch.prelu(inputs, slopes)

    @staticmethod
    def backward(context: Any, output_gradient: Tensor) -> tuple[Tensor, Tensor]:
        inputs, slopes = context.saved_tensors
        spatial_shape = [1] * (inputs.dim() - 2)
        channel_slopes = slopes.view(-1, *spatial_shape)
        relu_gradient = torch.ops.aten.threshold_backward(output_gradient, inputs, 0)
        slope_gradient = inputs.clamp(max=0).mul_(output_gradient).sum_to_size(channel_slopes.shape)
        input_gradient = relu_gradient.lerp_(output_gradient, channel_slopes)
        return input_gradient, slope_gradient.view_as(slopes)
