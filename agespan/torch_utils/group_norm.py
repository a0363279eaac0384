"""Group normalization that compiles to coalesced kernels for channels-last tensors."""

import torch
from torch import Tensor, nn


class ChannelsLastGroupNorm(nn.GroupNorm):
    """Reduces over positions for each channel, and only then over the channels of each group.

    A reduction over a whole group would read a few bytes at each position.
    """

    def forward(self, input: Tensor) -> Tensor:
        if not torch.compiler.is_compiling():  # Unfused, the float32 intermediates cost more than they save.
            return super().forward(input)
        values = input.float()
        spatial_axes = tuple(range(2, values.dim()))
        mean = self._average_groups(values.mean(spatial_axes))
        variance = self._average_groups(values.square().mean(spatial_axes)) - mean.square()
        scale = self.weight * (variance.clamp(min=0) + self.eps).rsqrt()
        shift = self.bias - mean * scale
        broadcast_shape = scale.shape + (1,) * len(spatial_axes)
        return (values * scale.view(broadcast_shape) + shift.view(broadcast_shape)).to(input.dtype)

    def _average_groups(self, channel_means: Tensor) -> Tensor:
        """Replace each entry of a batch × channels tensor by the mean of its group."""
        grouped = channel_means.unflatten(1, (self.num_groups, -1))
        return grouped.mean(2, keepdim=True).expand_as(grouped).flatten(1)


def convert_group_norms(model: nn.Module) -> None:
    """Make each affine `nn.GroupNorm` of `model` a `ChannelsLastGroupNorm`, in place."""
    for layer in model.modules():
        if type(layer) is nn.GroupNorm and layer.affine:
            layer.__class__ = ChannelsLastGroupNorm
