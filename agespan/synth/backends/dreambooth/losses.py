"""The terms of the DreamBooth objective. Each maps a `StepPrediction` to one value for each identity in the batch.

To add a loss:

1. Add its weight to `LossWeights` in `agespan.config.synthesis`, with the default 0.
2. Write its function here. It must not copy between the device and the host, which a CUDA graph cannot capture.
3. Add the function to `LOSS_FUNCTIONS`, under the name of the weight. The trainer sums all terms with nonzero weights.

The identity losses act on ẑ₀, the estimated clean latent of a source photo. They are weighted by ᾱₜ, since an error in
the predicted noise reaches ẑ₀ amplified by √((1−ᾱₜ)/ᾱₜ).
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F

from agespan.synth.backends.stable_diffusion.pipeline import estimate_clean_latents

_CONTRASTIVE_TEMPERATURE = 0.5


@dataclass(frozen=True)
class StepPrediction:
    """The inputs and the output of the U-Net in one training step, in float32, with the axes identities × rows."""

    instance_count: int
    """The number of leading rows that are the identity's photos. Any others are regularization images.

    These rows sample their timesteps from equal, consecutive strata, in ascending order.
    """
    clean_latents: Tensor
    noisy_latents: Tensor
    noise: Tensor
    predicted_noise: Tensor
    alpha_bar: Tensor
    """ᾱₜ, with trailing axes of size 1 to broadcast over a latent."""
    timestep_fraction: Tensor
    """The timestep divided by the number of timesteps."""
    negative_latents: Tensor
    """Clean latents of other identities, from the regularization set."""
    compute_face_distance: Callable[[Tensor], Tensor]
    """Returns the cosine distance from the face in each latent to its identity, under `models.loss_matcher`."""

    @property
    def clean_instance_latents(self) -> Tensor:
        """z₀ for the identity's photos."""
        return self.clean_latents[:, : self.instance_count]

    def estimate_instance_latents(self) -> Tensor:
        """Return ẑ₀ for the identity's photos."""
        estimates = estimate_clean_latents(self.noisy_latents, self.predicted_noise, self.alpha_bar)
        return estimates[:, : self.instance_count]

    def compute_noise_error(self, rows: slice) -> Tensor:
        """Return each identity's mean squared error of the predicted noise in `rows`."""
        return (self.predicted_noise[:, rows] - self.noise[:, rows]).square().flatten(1).mean(1)

    def compute_weighted_mean(self, losses: Tensor) -> Tensor:
        """Return each identity's mean of `losses` × ᾱₜ over its photos. Missing trailing rows count as zero."""
        weights = self.alpha_bar.flatten(1)[:, : losses.size(1)]
        return (weights * losses).sum(1) / self.instance_count


def compute_denoising_loss(step: StepPrediction) -> Tensor:
    """Return the noise error on the identity's photos. This term always has the weight 1."""
    return step.compute_noise_error(slice(step.instance_count))


def compute_prior_loss(step: StepPrediction) -> Tensor:
    """Return the noise error on the regularization images, which preserves the model's knowledge of age."""
    return step.compute_noise_error(slice(step.instance_count, None))


def compute_biometric_loss(step: StepPrediction) -> Tensor:
    """Return the face distance from ẑ₀ to the identity, for timesteps in the first half of the schedule.

    In the second half, ẑ₀ barely shows a face. Rows whose whole stratum lies there are not decoded.
    """
    row_count = (step.instance_count + 1) // 2
    distances = step.compute_face_distance(step.estimate_instance_latents()[:, :row_count])
    low_noise_mask = step.timestep_fraction[:, :row_count] < 0.5
    return step.compute_weighted_mean(distances * low_noise_mask)  # A CUDA graph cannot branch on the mask.


def compute_contrastive_loss(step: StepPrediction) -> Tensor:
    """Return the InfoNCE loss with the anchor ẑ₀, the positive z₀ and other identities' latents as negatives."""
    anchors = F.normalize(step.estimate_instance_latents().flatten(2), dim=2)
    positives = F.normalize(step.clean_instance_latents.flatten(2), dim=2)
    negatives = F.normalize(step.negative_latents.flatten(2), dim=2)
    positive_similarities = (anchors * positives).sum(2, keepdim=True)
    logits = torch.cat([positive_similarities, anchors @ negatives.mT], 2) / _CONTRASTIVE_TEMPERATURE
    return step.compute_weighted_mean(-logits.log_softmax(2)[..., 0])


def compute_cosine_loss(step: StepPrediction) -> Tensor:
    """Return the cosine distance between ẑ₀ and z₀."""
    estimates = step.estimate_instance_latents().flatten(2)
    similarities = F.cosine_similarity(estimates, step.clean_instance_latents.flatten(2), dim=2)
    return step.compute_weighted_mean(1 - similarities)


LOSS_FUNCTIONS: dict[str, Callable[[StepPrediction], Tensor]] = {
    "prior": compute_prior_loss,
    "biometric": compute_biometric_loss,
    "contrastive": compute_contrastive_loss,
    "cosine": compute_cosine_loss,
}
