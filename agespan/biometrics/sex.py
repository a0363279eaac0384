"""Label the sex of faces with an ONNX model."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

import numpy as np

from agespan.biometrics.age_kinds import AGE_MODEL_SPECS, AttributeInputSpec
from agespan.biometrics.align import Face
from agespan.biometrics.attribute_model import AttributeModel
from agespan.biometrics.preprocessing import FloatArray
from agespan.biometrics.runtime import InferenceRuntime
from agespan.config.models import SexSettings
from agespan.manifests.sex_labels import SexLabel


@dataclass(frozen=True)
class SexModelSpec:
    """Describes one value of `models.sex.kind`. The model's first output is for female, and its second for male."""

    input_spec: AttributeInputSpec
    output_count: int
    returns_logits: bool

    def decode_label(self, output: FloatArray) -> SexLabel:
        """Convert one output vector of the model to a label."""
        scores = output[:2].astype(np.float64)
        if self.returns_logits:
            scores = np.exp(scores - scores.max())
        return SexLabel.from_male_probability(float(scores[1] / scores.sum()))


SEX_MODEL_SPECS = {
    "insightface": SexModelSpec(AGE_MODEL_SPECS["insightface"], output_count=3, returns_logits=True),
    "dlib": SexModelSpec(replace(AGE_MODEL_SPECS["dlib"], input_size=32), output_count=2, returns_logits=False),
}


class SexClassifier(AttributeModel):
    """Labels faces as female or male."""

    def __init__(self, settings: SexSettings, runtime: InferenceRuntime) -> None:
        """Load `settings.source` and run it once. Raise InputError if it is not a model of `settings.kind`."""
        self._spec = SEX_MODEL_SPECS[settings.kind]
        description = f"sex classifier of kind '{settings.kind}'"
        super().__init__(settings.source, self._spec.input_spec, self._spec.output_count, runtime, description)

    def classify_faces(self, faces: Iterable[Face]) -> Iterator[SexLabel]:
        """Yield the label of each face."""
        return map(self._spec.decode_label, self.compute_outputs(faces))
