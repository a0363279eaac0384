"""Refine sampled latents by a few small gradient steps towards their target age and their identity.

Steering alone reaches old age only at a strength that also changes the identity and the sex. These steps follow the
last denoising step, since the tuned U-Net would remove the fine detail that they add.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from agespan.biometrics.age_network import AgeNetwork
from agespan.common import heartbeat
from agespan.common.hashing import derive_seed
from agespan.config.synthesis import RefinementSettings
from agespan.synth.backends.stable_diffusion.gradients import compute_normalized_gradients
from agespan.synth.backends.stable_diffusion.pipeline import DiffusionComponents

_FULL_STEP_ERROR_YEARS = 10  # Below this age error, the step shrinks in proportion.
# A classifier's softmax saturates, and its gradient then only separates two arbitrary neighbouring ages.
_AGE_TEMPERATURE = 4
_MAX_JITTER = 0.05  # In radians, and as a fraction of the scale and of half the frame.


class AgeInterval(NamedTuple):
    """The estimated ages at which refinement stops changing the age. The default accepts every age."""

    min_age: float = -torch.inf
    max_age: float = torch.inf


@dataclass(frozen=True)
class LatentRefiner:
    """Refines the latents of one identity."""

    components: DiffusionComponents
    settings: RefinementSettings
    age_network: AgeNetwork | None
    """None if `settings.age_step` is 0."""
    compute_distance: Callable[[Tensor], Tensor] | None
    """From latents to the identity's face."""

    def refine_latents(self, latents: Tensor, intervals: Sequence[AgeInterval], seeds: Sequence[int]) -> Tensor:
        """Return `latents` after `settings.steps` steps. Each has an entry in `intervals` and in `seeds`."""
        aged_indices = [index for index, interval in enumerate(intervals) if interval != AgeInterval()]
        min_ages, max_ages = torch.tensor(intervals, dtype=torch.float32, device=latents.device).T
        transforms = torch.stack([generate_random_transforms(seed, self.settings.steps) for seed in seeds], 1)
        for step_transforms in transforms.to(latents.device):
            heartbeat.record_progress()
            update = torch.zeros_like(latents)
            if self.compute_distance and self.settings.identity_step:
                gradients = compute_normalized_gradients(self.compute_distance, latents).gradients
                update += self.settings.identity_step * gradients
            if self.age_network and aged_indices:
                ages, gradients = compute_normalized_gradients(
                    self._estimate_ages, latents[aged_indices], step_transforms[aged_indices]
                )
                age_errors = ages - ages.clamp(min_ages[aged_indices], max_ages[aged_indices])
                weights = (age_errors / _FULL_STEP_ERROR_YEARS).clamp(-1, 1)
                update[aged_indices] += self.settings.age_step * weights.view(-1, 1, 1, 1) * gradients
            latents = latents - update
        return latents

    def _estimate_ages(self, latents: Tensor, transforms: Tensor) -> Tensor:
        """Return the age of each decoded latent under its transform, with the gradient at `_AGE_TEMPERATURE`."""
        assert self.age_network
        frames = self.components.decode_latents(latents)
        grid = F.affine_grid(transforms, list(frames.shape), align_corners=False)
        outputs = self.age_network(F.grid_sample(frames, grid, "bicubic", "border", align_corners=False))
        smooth_ages = self.age_network.compute_ages(outputs / _AGE_TEMPERATURE)
        return self.age_network.compute_ages(outputs).detach() + (smooth_ages - smooth_ages.detach())


def generate_random_transforms(seed: int, count: int) -> Tensor:
    """Return `count` random similarity transforms near the identity or its mirror image, as 2 × 3 matrices.

    The age estimator sees each step under another transform. Otherwise the steps would form an adversarial pattern,
    which is lost when the face is aligned again.
    """
    generator = torch.Generator().manual_seed(derive_seed(seed, "refinement"))
    *offsets, mirror_offset = (2 * torch.rand(5, count, generator=generator) - 1) * _MAX_JITTER
    angle, scale_offset, shift_x, shift_y = offsets
    cosine = (1 + scale_offset) * angle.cos()
    sine = (1 + scale_offset) * angle.sin()
    x_sign = torch.where(mirror_offset < 0, -1, 1)
    return torch.stack([x_sign * cosine, -sine, shift_x, x_sign * sine, cosine, shift_y], 1).view(count, 2, 3)
