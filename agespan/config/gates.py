"""The names and thresholds of the acceptance gates."""

from typing import Annotated, Literal

from pydantic import Field, NonNegativeFloat

from agespan.common.settings import CosineSimilarity, Settings

GateName = Literal["one_face", "pose", "quality", "no_copy", "age", "similarity", "sex"]


class GateThresholds(Settings):
    """The section `limits`: the threshold of each gate, under its name."""

    pose: Annotated[float, Field(gt=0, le=90)] = 35
    quality: float = 0.3
    no_copy: CosineSimilarity = 0.95
    age: NonNegativeFloat = 5
    similarity: CosineSimilarity = 0.25
    sex: Annotated[float, Field(gt=0.5, le=1)] = 0.9
    """The minimum mean probability of one sex in an identity's source photos, below which the gate does not act."""
