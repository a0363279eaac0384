"""The acceptance gates: conditions on its scores that a generated image must meet to be stored.

To add a gate:

1. Add its name to `GateName` and its threshold to `GateThresholds`, in `agespan.config.gates`.
2. If it needs a new score, add a field to `ImageScores` and compute it in `scoring.ImageScorer`.
3. Add its entry to `GATES`. Recipes can then list it in `gates`.

The gate `sex` depends on all images of an identity, and so is not in `GATES` but in `agespan.manifests.sex_gate`.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import NamedTuple

from agespan.config.gates import GateName, GateThresholds
from agespan.manifests.schema import PHOTO_COPY_REASON
from agespan.manifests.sex_labels import SexLabel


@dataclass(frozen=True)
class ImageScores:
    """The measurements of a generated image that is finite, safe and has a face."""

    face_count: int
    pose_angle: float
    """The head's rotation away from frontal, in degrees."""
    quality: float | None
    """None unless the gate `quality` is enabled."""
    copy_score: float
    """The highest resemblance to a source photo or a real regularization photo, up to 1 for a copy."""
    estimated_age: float
    age_error: float | None
    """Signed years outside the target. None without a target age, or if that is outside the estimator's range."""
    similarity: float
    """The cosine similarity to the mean embedding of the source photos."""
    sex: SexLabel | None = None
    """None without a sex model."""


class Gate(NamedTuple):
    """One acceptance condition."""

    reason: str
    """The manifest's `reason` and `failed_gate` for an image that violates it."""
    is_violated: Callable[[ImageScores, GateThresholds], bool]
    protects_privacy: bool = False
    """Whether a violating image may not be shared. Other gates only flag a probe, but such a gate rejects it."""


def _has_low_quality(scores: ImageScores, limits: GateThresholds) -> bool:
    is_sufficient = (scores.quality or 0) >= limits.quality  # False for NaN.
    return not is_sufficient


GATES: dict[GateName, Gate] = {
    "one_face": Gate("several faces", lambda scores, _: scores.face_count > 1),
    "pose": Gate("not frontal", lambda scores, limits: scores.pose_angle > limits.pose),
    "quality": Gate("low quality", _has_low_quality),
    "no_copy": Gate(
        PHOTO_COPY_REASON, lambda scores, limits: scores.copy_score > limits.no_copy, protects_privacy=True
    ),
    "age": Gate("wrong age", lambda scores, limits: abs(scores.age_error or 0) > limits.age),
    "similarity": Gate("unlike the person", lambda scores, limits: scores.similarity < limits.similarity),
}


def find_first_gate_failure(gate_names: Iterable[GateName], scores: ImageScores, limits: GateThresholds) -> str | None:
    """Return the reason of the first of `gate_names` that `scores` violate, or None if they pass all."""
    for name in gate_names:
        if name in GATES and GATES[name].is_violated(scores, limits):
            return GATES[name].reason
    return None


def find_privacy_failure(gate_names: Iterable[GateName], scores: ImageScores, limits: GateThresholds) -> str | None:
    """Return the result of `find_first_gate_failure` for those of `gate_names` that protect privacy."""
    privacy_gate_names = [name for name in gate_names if name in GATES and GATES[name].protects_privacy]
    return find_first_gate_failure(privacy_gate_names, scores, limits)
