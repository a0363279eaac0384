"""Estimate the age and the sex of faces together."""

from collections.abc import Sequence
from typing import NamedTuple

from agespan.biometrics.age import AgeEstimator
from agespan.biometrics.align import Face
from agespan.biometrics.runtime import InferenceRuntime
from agespan.biometrics.sex import SEX_MODEL_SPECS, SexClassifier
from agespan.config.models import AgeSettings, SexSettings
from agespan.manifests.sex_labels import SexLabel

_COMBINED_KIND = "insightface"  # Its one output vector has both attributes.


class FaceAttributes(NamedTuple):
    """The model-labelled attributes of one face."""

    age: float
    sex: SexLabel | None
    """None without a sex model."""


class AttributeEstimator:
    """Holds the age estimator and any sex classifier. A file that serves as both is loaded and run once."""

    def __init__(self, age: AgeSettings, sex: SexSettings | None, runtime: InferenceRuntime) -> None:
        self._is_combined = sex is not None and sex.source == age.source and sex.kind == age.kind == _COMBINED_KIND
        self.age_estimator = AgeEstimator(age, runtime)
        self.sex_classifier = SexClassifier(sex, runtime) if sex and not self._is_combined else None
        """None if there is no sex model, or if it is the age estimator."""

    def estimate_attributes(self, faces: Sequence[Face]) -> list[FaceAttributes]:
        """Return the attributes of each face."""
        outputs = list(self.age_estimator.compute_outputs(faces))
        labels: Sequence[SexLabel | None] = [None] * len(faces)
        if self._is_combined:
            labels = [SEX_MODEL_SPECS[_COMBINED_KIND].decode_label(output) for output in outputs]
        elif self.sex_classifier:
            labels = list(self.sex_classifier.classify_faces(faces))
        return [
            FaceAttributes(self.age_estimator.decode_age(output), label)
            for output, label in zip(outputs, labels, strict=True)
        ]
