"""The settings of the face analysis models."""

from typing import Annotated, Literal

from pydantic import Field, NonNegativeFloat, PositiveFloat, field_validator

from agespan.common.settings import ModelSettings

GENDERAGE_SOURCE = "insightface:buffalo_l/genderage.onnx"


class DetectorSettings(ModelSettings):
    """The section `models.detector`: an SCRFD face detector."""

    source: str = "insightface:buffalo_l/det_10g.onnx"
    size: Annotated[int, Field(gt=0, le=4096, multiple_of=32)] = 640
    threshold: Annotated[float, Field(gt=0, lt=1)] = 0.5


class CropModelSettings(ModelSettings):
    """A model that takes aligned crops. Preprocessing that is left unset follows the model's format."""

    mean: float | None = None
    std: PositiveFloat | None = None
    channels: Literal["rgb", "bgr"] | None = None


class MatcherSettings(CropModelSettings):
    """The sections `models.matcher`, `models.loss_matcher` and `models.gate_matcher`."""

    source: str = "insightface:buffalo_l/w600k_r50.onnx"


class QualitySettings(CropModelSettings):
    """The section `models.quality`: a face image quality scorer."""

    source: str = "opencv/face_image_quality_assessment_ediffiqa/ediffiqa_tiny_jun2024.onnx"


class AgeSettings(ModelSettings):
    """The section `models.age`: an age estimator."""

    source: str = GENDERAGE_SOURCE
    kind: Literal["insightface", "dlib"] = "insightface"
    range: tuple[NonNegativeFloat, PositiveFloat] = (15, 80)
    """The ages for which its estimates are reliable."""

    @field_validator("range")
    @classmethod
    def _check_range_order(cls, ages: tuple[float, float]) -> tuple[float, float]:
        if ages[0] >= ages[1]:
            raise ValueError("the lower age comes first")
        return ages

    def is_age_in_range(self, age: float) -> bool:
        return self.range[0] <= age <= self.range[1]


class SexSettings(ModelSettings):
    """The section `models.sex`: a sex classifier."""

    source: str = GENDERAGE_SOURCE
    kind: Literal["insightface", "dlib"] = "insightface"
