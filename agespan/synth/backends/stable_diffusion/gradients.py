"""Compute normalized directions in latent space, for steering, guidance and refinement."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

_BATCH_SIZE = 2  # Decoding with gradients keeps every activation at full resolution.
_MIN_RMS = 1e-12


class ValuesAndGradients(NamedTuple):
    """A function's value for each latent, and its gradient, scaled to an RMS of 1."""

    values: Tensor
    gradients: Tensor


@torch.enable_grad()
def compute_normalized_gradients(
    function: Callable[..., Tensor], latents: Tensor, *arguments: Tensor
) -> ValuesAndGradients:
    """Differentiate `function(latents, *arguments)`. Its result and all `arguments` have one row for each latent."""
    chunks_by_tensor = [tensor.split(_BATCH_SIZE) for tensor in (latents, *arguments)]
    values = []
    gradients = []
    for latent_chunk, *argument_chunks in zip(*chunks_by_tensor, strict=True):
        value_chunk = function(latent_chunk.requires_grad_(), *argument_chunks)
        gradients.append(torch.autograd.grad(value_chunk.sum(), latent_chunk)[0])
        values.append(value_chunk.detach())
    return ValuesAndGradients(torch.cat(values), normalize_rms(torch.cat(gradients)))


def normalize_rms(directions: Tensor) -> Tensor:
    """Scale each of `directions` to the noise's RMS of 1. A direction of zeros stays zero."""
    rms = directions.square().mean((1, 2, 3), keepdim=True).sqrt()
    return directions / rms.clamp(min=_MIN_RMS)
