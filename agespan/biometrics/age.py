"""Estimate the age of faces with an ONNX model."""

from collections.abc import Iterable, Iterator

import numpy as np

from agespan.biometrics.age_kinds import AGE_MODEL_SPECS
from agespan.biometrics.align import Face
from agespan.biometrics.attribute_model import AttributeModel
from agespan.biometrics.preprocessing import FloatArray
from agespan.biometrics.runtime import InferenceRuntime
from agespan.config.models import AgeSettings


class AgeEstimator(AttributeModel):
    """Estimates ages without gradients. `AgeNetwork` is the differentiable form of the same model."""

    def __init__(self, settings: AgeSettings, runtime: InferenceRuntime) -> None:
        """Load `settings.source` and run it once. Raise InputError if it is not a model of `settings.kind`."""
        spec = AGE_MODEL_SPECS[settings.kind]
        self._output_ages = np.array(spec.output_ages)
        description = f"age estimator of kind '{settings.kind}'"
        super().__init__(settings.source, spec, len(spec.output_ages), runtime, description)

    def __call__(self, face: Face) -> float:
        """Return the age of `face`, in years."""
        return next(self.estimate_ages([face]))

    def estimate_ages(self, faces: Iterable[Face]) -> Iterator[float]:
        """Yield the age of each face, in years."""
        return map(self.decode_age, self.compute_outputs(faces))

    def decode_age(self, output: FloatArray) -> float:
        """Convert one vector of `compute_outputs` to years."""
        return float(output @ self._output_ages)
