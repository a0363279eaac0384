"""Embed aligned crops with a matcher."""

import math
from collections.abc import Iterable, Sequence
from contextlib import suppress
from itertools import batched
from pathlib import Path

import numpy as np
import onnxruntime as ort
from numpy.typing import NDArray

from agespan.biometrics.framing import CROP_SIZE
from agespan.biometrics.onnx_interface import load_crop_model
from agespan.biometrics.preprocessing import (
    INSIGHTFACE_PREPROCESSING,
    FloatArray,
    Preprocessing,
    infer_onnx_preprocessing,
)
from agespan.biometrics.runtime import InferenceRuntime, create_probe_images
from agespan.common.errors import InputError, wrap_input_errors
from agespan.common.model_formats import detect_model_format
from agespan.config.models import CropModelSettings, MatcherSettings, QualitySettings
from agespan.manifests.images import Pixels

Embeddings = NDArray[np.float32]

_BATCH_SIZE = 32
_MIN_NORM = 1e-12
_LOG_SEVERITY_FATAL = 4


def l2_normalize(vectors: Embeddings) -> Embeddings:
    """Scale `vectors` to unit length along the last axis. A zero vector stays zero."""
    return vectors / np.maximum(np.linalg.norm(vectors, axis=-1, keepdims=True), _MIN_NORM)


class CropNetwork:
    """A model that returns one vector for each aligned crop."""

    def __init__(self, settings: CropModelSettings, runtime: InferenceRuntime, role: str) -> None:
        """Load `settings.source`, or raise InputError. `role` names the model in errors and in the log."""
        description = f"{role} {settings.source}"
        with wrap_input_errors(f"Cannot load the {description}"):
            content, self.preprocessing = self._read_model(settings)
            session = runtime.create_session(content)
            probe_batch = self.preprocessing(create_probe_images(CROP_SIZE, CROP_SIZE))
            self.fixed_batch_size, output_shape = _probe_batch_size(session, probe_batch)
            self.embedding_size = math.prod(output_shape)
            if self.embedding_size != max(output_shape, default=1):
                raise ValueError(f"it should give one vector for each image, not {'×'.join(map(str, output_shape))}")
            self.model = runtime.load_model(content, session, probe_batch, description, self.fixed_batch_size)

    def __call__(self, crops: Iterable[Pixels]) -> Embeddings:
        """Return the model's output, unnormalized, in one row for each crop."""
        outputs = [self._run_batch(batch) for batch in batched(crops, _BATCH_SIZE)]
        if not outputs:
            return np.empty((0, self.embedding_size), np.float32)
        return np.concatenate(outputs)

    def _read_model(self, settings: CropModelSettings) -> tuple[bytes, Preprocessing]:
        """Return `settings.source` as a serialized ONNX model, and the preprocessing that it expects."""
        model = load_crop_model(settings.source, prefer_scalar=isinstance(settings, QualitySettings))
        return model.SerializeToString(), infer_onnx_preprocessing(model, settings)

    def _run_batch(self, crops: Sequence[Pixels]) -> Embeddings:
        [outputs] = self.model.run_batch(self.preprocessing(np.stack(crops)))
        return outputs


def _probe_batch_size(session: ort.InferenceSession, probe_batch: FloatArray) -> tuple[int | None, tuple[int, ...]]:
    """Return the only batch size that the model takes, or None if it takes any, and the output shape of one image.

    Some exports declare a dynamic batch axis but reshape to a batch of one.
    """
    [image_input] = session.get_inputs()
    options = ort.RunOptions()
    options.log_severity_level = _LOG_SEVERITY_FATAL  # A failure at batch size 2 is expected.

    def run_batch(batch_size: int) -> FloatArray:
        return session.run(None, {image_input.name: probe_batch[:1].repeat(batch_size, axis=0)}, options)[0]

    batch_size = image_input.shape[0]
    if not isinstance(batch_size, int):
        with suppress(Exception):  # onnxruntime's errors have no common base class.
            output = run_batch(2)
            if len(output) == 2:
                return None, output.shape[1:]
        batch_size = 1
    output = run_batch(batch_size)
    has_batch_axis = len(output) == batch_size
    return batch_size, (output.shape[1:] if has_batch_axis else output.shape)


class Matcher(CropNetwork):
    """A face recognition model in any supported format, for inference. `Backbone` is its trainable form."""

    def __init__(self, settings: MatcherSettings, runtime: InferenceRuntime) -> None:
        """Load `settings.source` and run it once. Raise InputError unless it returns finite embeddings."""
        super().__init__(settings, runtime, "matcher")
        self._source = settings.source
        if self.embedding_size < 2:
            raise InputError(f"The matcher {settings.source} gives one number for each image, not an embedding.")
        grey_crop = np.full((CROP_SIZE, CROP_SIZE, 3), 100, np.uint8)
        self([grey_crop])

    def __call__(self, crops: Iterable[Pixels]) -> Embeddings:
        """Return a unit embedding for each aligned crop."""
        return l2_normalize(self._compute_raw_embeddings(crops))

    def embed_with_flip(self, crops: Iterable[Pixels]) -> Embeddings:
        """Return the normalized sum of the embeddings of each crop and its mirror image, as insightface evaluates."""
        views = (view for crop in crops for view in (crop, crop[:, ::-1]))
        embeddings = self._compute_raw_embeddings(views)
        return l2_normalize(embeddings[::2] + embeddings[1::2])

    def compute_mean_embedding(self, crops: Iterable[Pixels]) -> Embeddings:
        """Return the normalized mean of the unit embeddings of one identity's `crops`."""
        return l2_normalize(self(crops).sum(0))

    def _compute_raw_embeddings(self, crops: Iterable[Pixels]) -> Embeddings:
        """Return the unnormalized embeddings of `crops`. Raise InputError if any value is not finite."""
        embeddings = super().__call__(crops)
        if not np.isfinite(embeddings).all():
            raise InputError(f"The matcher {self._source} gives embeddings that are not finite.")
        return embeddings

    def _read_model(self, settings: CropModelSettings) -> tuple[bytes, Preprocessing]:
        if detect_model_format(Path(settings.source)) == "onnx":
            return super()._read_model(settings)
        # Only the other formats need torch, which is slow to import.
        from agespan.biometrics.networks.from_weights import load_torch_matcher
        from agespan.biometrics.networks.to_onnx import serialize_matcher_to_onnx

        return serialize_matcher_to_onnx(load_torch_matcher(settings)), INSIGHTFACE_PREPROCESSING
