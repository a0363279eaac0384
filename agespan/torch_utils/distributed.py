"""Collective operations that also work without a process group, where the rank is 0 and the world size is 1."""

from collections.abc import Sequence

import torch
from torch import Tensor, distributed


def get_rank() -> int:
    return distributed.get_rank() if distributed.is_initialized() else 0


def get_world_size() -> int:
    return distributed.get_world_size() if distributed.is_initialized() else 1


def all_reduce_sum(tensor: Tensor) -> Tensor:
    """Replace `tensor` by its sum over all ranks, in place, and return it."""
    if get_world_size() > 1:
        distributed.all_reduce(tensor)
    return tensor


def all_reduce_gradients(parameters: Sequence[Tensor]) -> None:
    """Replace the gradient of each of `parameters` by its sum over all ranks, in a single all-reduce."""
    if get_world_size() == 1:
        return
    gradients = [parameter.grad for parameter in parameters if parameter.grad is not None]
    flat_sums = all_reduce_sum(torch.cat([gradient.flatten() for gradient in gradients]))
    sizes = [gradient.numel() for gradient in gradients]
    for gradient, flat_sum in zip(gradients, flat_sums.split(sizes), strict=True):
        gradient.copy_(flat_sum.view(gradient.shape))
