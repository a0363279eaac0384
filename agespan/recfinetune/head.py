"""The classification head that trains a matcher. It applies one of the margin functions in `margins`."""

import math
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from agespan.config.finetune import FinetuneSettings
from agespan.recfinetune.margins import MARGINS
from agespan.torch_utils import distributed

_ADAM_BETA1 = 0.9
_ADAM_BETA2 = 0.999
_ADAM_EPSILON = 1e-8
_NORM_MOMENTUM = 0.01
_NORM_EPSILON = 1e-3
_QUALITY_PER_STANDARD_DEVIATION = 0.333


class SampledCentres(NamedTuple):
    """The class centres that take part in one step."""

    classes: Tensor
    """The class indices, in ascending order."""
    centres: Tensor
    """A copy of the centre of each class, which receives the gradient."""


class PartialFcHead(nn.Module):
    """Has one centre for each identity, and trains a sample of them in each step (Partial FC; An et al., CVPR 2022).

    Every rank holds all centres and updates the same sample. A step calls `select_centres`, `forward`, the backward
    pass and `update_centres`.
    """

    centres: Tensor
    moments: Tensor
    """Adam's first and second moment of each centre."""
    lengths: Tensor
    """The running mean and standard deviation of the embeddings' norms. NaN before the first step."""

    def __init__(self, centres: Tensor, settings: FinetuneSettings) -> None:
        super().__init__()
        self.register_buffer("centres", centres)
        self.register_buffer("moments", centres.new_zeros(2, *centres.shape))
        self.register_buffer("lengths", torch.full((2,), torch.nan, device=centres.device))
        margin_spec = MARGINS[settings.loss]
        self._apply_margin = margin_spec.apply_margin
        self._margin = margin_spec.default_margin if settings.margin is None else settings.margin
        self._scale = settings.scale
        self._learning_rate = settings.learning_rate

    def select_centres(self, classes: Tensor) -> SampledCentres:
        """Return trainable copies of the centres of `classes`, which must be in ascending order."""
        return SampledCentres(classes, self.centres[classes].requires_grad_())

    def forward(self, embeddings: Tensor, labels: Tensor, sample: SampledCentres) -> Tensor:
        """Return the margin loss of each embedding against `sample`, whose classes must include all `labels`."""
        cosines = F.normalize(embeddings) @ F.normalize(sample.centres).T
        targets = torch.searchsorted(sample.classes, labels)
        target_cosines = cosines.gather(1, targets[:, None])
        penalized_cosines = self._apply_margin(target_cosines, self._margin, self._estimate_quality(embeddings))
        logits = self._scale * cosines.scatter(1, targets[:, None], penalized_cosines)
        return F.cross_entropy(logits, targets, reduction="none")

    @torch.no_grad()
    def update_centres(self, sample: SampledCentres, step: int) -> None:
        """Apply Adam to the centres in `sample`, after the backward pass.

        This equals torch's SparseAdam, which would make the CPU wait for the GPU.
        """
        assert sample.centres.grad is not None
        gradient = distributed.all_reduce_sum(sample.centres.grad) / distributed.get_world_size()
        first_moment, second_moment = self.moments[:, sample.classes]
        first_moment = first_moment.lerp(gradient, 1 - _ADAM_BETA1)
        second_moment = second_moment.lerp(gradient.square(), 1 - _ADAM_BETA2)
        step_size = self._learning_rate * math.sqrt(1 - _ADAM_BETA2**step) / (1 - _ADAM_BETA1**step)
        new_centres = sample.centres.addcdiv(first_moment, second_moment.sqrt() + _ADAM_EPSILON, value=-step_size)
        self.moments.index_copy_(1, sample.classes, torch.stack([first_moment, second_moment]))
        self.centres.index_copy_(0, sample.classes, new_centres)

    @torch.no_grad()
    def _estimate_quality(self, embeddings: Tensor) -> Tensor:
        """Update `lengths`, and return AdaFace's proxy for image quality: the standardized norm, within [−1, 1]."""
        norms = embeddings.norm(dim=1, keepdim=True)
        batch_statistics = _compute_global_statistics(norms)
        running_statistics = self.lengths.lerp(batch_statistics, _NORM_MOMENTUM)
        self.lengths = torch.where(self.lengths.isnan(), batch_statistics, running_statistics)
        mean, standard_deviation = self.lengths
        quality = _QUALITY_PER_STANDARD_DEVIATION * (norms - mean) / (standard_deviation + _NORM_EPSILON)
        return quality.clamp(-1, 1)


def _compute_global_statistics(values: Tensor) -> Tensor:
    """Return the mean and the standard deviation of all ranks' `values`."""
    power_sums = torch.stack([(values.double() ** power).sum() for power in range(3)])
    count, total, square_total = distributed.all_reduce_sum(power_sums)
    mean = total / count
    variance = square_total / count - mean**2
    return torch.stack([mean, variance.clamp(0).sqrt()]).float()
