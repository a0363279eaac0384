"""The margin losses that `finetune.loss` selects: ArcFace, CosFace and AdaFace.

Each is softmax cross-entropy over the scaled cosines between an embedding and the class centres (`head.py`). They
differ only in the margin function, which lowers the cosine to the embedding's labelled class.

To add a margin loss:

1. Write a `MarginFunction` in this module.
2. Add it to `MARGINS`, with its default margin.
3. Add its name to `FinetuneSettings.loss` in `agespan/config/finetune.py`.

`tests/recfinetune/test_head.py` then checks its name, its monotonicity and its gradients.
"""

import math
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

_COSINE_EPSILON = 1e-6  # The gradient of acos is infinite at ±1.
_ADAFACE_ANGLE_EPSILON = 1e-3


class MarginFunction(Protocol):
    def __call__(self, cosine: Tensor, margin: float, quality: Tensor) -> Tensor:
        """Return `cosine` with the margin applied.

        Args:
            cosine: N × 1 cosines between each embedding and the centre of its labelled class.
            margin: `finetune.margin`, or the loss's default.
            quality: N × 1 estimates of image quality, from −1 to 1, without gradients. A loss may ignore them.
        """


class MarginSpec(NamedTuple):
    """One entry of `MARGINS`."""

    apply_margin: MarginFunction
    default_margin: float


def apply_arcface_margin(cosine: Tensor, margin: float, quality: Tensor) -> Tensor:
    """Return cos(θ + `margin`) (Deng et al., CVPR 2019).

    Beyond π that cosine increases again, so a fixed penalty replaces the angular margin there.
    """
    angle = _compute_angle(cosine) + margin
    return torch.where(angle < math.pi, angle.cos(), cosine - margin * math.sin(margin))


def apply_cosface_margin(cosine: Tensor, margin: float, quality: Tensor) -> Tensor:
    """Return cos θ − `margin` (Wang et al., CVPR 2018)."""
    return cosine - margin


def apply_adaface_margin(cosine: Tensor, margin: float, quality: Tensor) -> Tensor:
    """Apply a margin that equals ArcFace's at `quality` −1 and CosFace's at 0 (Kim et al., CVPR 2022)."""
    angular_margin = -margin * quality
    additive_margin = margin * (1 + quality)
    angle = _compute_angle(cosine) + angular_margin
    return angle.clamp(_ADAFACE_ANGLE_EPSILON, math.pi - _ADAFACE_ANGLE_EPSILON).cos() - additive_margin


def _compute_angle(cosine: Tensor) -> Tensor:
    return cosine.clamp(-1 + _COSINE_EPSILON, 1 - _COSINE_EPSILON).acos()


MARGINS = {
    "arcface": MarginSpec(apply_arcface_margin, default_margin=0.5),
    "cosface": MarginSpec(apply_cosface_margin, default_margin=0.4),
    "adaface": MarginSpec(apply_adaface_margin, default_margin=0.4),
}
"""The margin losses, by the value of `finetune.loss`."""
