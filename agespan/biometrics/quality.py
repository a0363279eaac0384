"""Score how useful a face is for recognition."""

from collections.abc import Iterable

import numpy as np

from agespan.biometrics.embed import CropNetwork
from agespan.biometrics.runtime import InferenceRuntime
from agespan.config.models import QualitySettings
from agespan.manifests.images import Pixels


class QualityScorer:
    """Runs a model that returns the score, as eDifFIQA does, or an embedding whose norm is it, as MagFace does."""

    def __init__(self, settings: QualitySettings, runtime: InferenceRuntime) -> None:
        self._network = CropNetwork(settings, runtime, "quality scorer")
        self.model = self._network.model

    def __call__(self, crop: Pixels) -> float:
        """Return the quality of one aligned crop."""
        return self.score_crops([crop])[0]

    def score_crops(self, crops: Iterable[Pixels]) -> list[float]:
        """Return the quality of each aligned crop. Higher is better, and the range depends on the model."""
        outputs = self._network(crops)
        if self._network.embedding_size == 1:
            return outputs[:, 0].tolist()
        return [float(np.linalg.norm(embedding)) for embedding in outputs]
