"""CUSP's blur operator, which determines how much of the source's structure an edit preserves."""

import torch
from torch import Tensor
from torch.nn import functional as F

_DEFAULT_KERNEL_SIZE = 19
_MIN_SIGMA = 1e-3  # Makes σ = 0 the identity, without a division by zero.


def apply_gaussian_blur(feature_maps: Tensor, sigmas: Tensor, kernel_size: int = _DEFAULT_KERNEL_SIZE) -> Tensor:
    """Blur N × C × size × size `feature_maps` with zero padding. `sigmas` has 1 or N values, in cells of the maps."""
    radius = kernel_size // 2
    sigmas = sigmas.view(-1, 1, 1, 1).clamp(min=_MIN_SIGMA)

    def evaluate_gaussian(distances: Tensor) -> Tensor:
        return (distances / sigmas).square().mul(-0.5).exp()

    positions = torch.arange(feature_maps.size(-1), device=feature_maps.device)
    offsets = positions[:, None] - positions
    kernel_offsets = torch.arange(-radius, radius + 1, device=feature_maps.device)
    weights = evaluate_gaussian(offsets) * (offsets.abs() <= radius)
    kernel_sum = evaluate_gaussian(kernel_offsets).sum(-1, keepdim=True)
    # The filter is separable, so one symmetric band matrix blurs the columns and then the rows.
    blur_matrix = (weights / kernel_sum).to(feature_maps.dtype)
    return blur_matrix @ feature_maps @ blur_matrix


def apply_masked_blur(feature_maps: Tensor, masks: Tensor, sigmas: Tensor) -> Tensor:
    """Blur `feature_maps` f everywhere with σg, and again with σm where `masks` M are high.

    The result is (1 − M)·g + M·(G(σm) ∗ g), where g = G(σg) ∗ f. The last axis of `sigmas` is (σm, σg), in cells.
    """
    mask_sigmas, global_sigmas = sigmas.unbind(-1)
    blurred_maps = apply_gaussian_blur(feature_maps, global_sigmas)
    resized_masks = F.adaptive_avg_pool2d(masks, feature_maps.size(-1)).to(blurred_maps.dtype)
    return torch.lerp(blurred_maps, apply_gaussian_blur(blurred_maps, mask_sigmas), resized_masks)
