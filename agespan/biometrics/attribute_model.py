"""Load and run an ONNX model that takes a window of a face, as age estimators and sex classifiers do."""

from collections.abc import Iterable, Iterator
from itertools import batched

import cv2
import numpy as np

from agespan.biometrics.age_kinds import AttributeInputSpec, compute_square_around_box
from agespan.biometrics.align import Face
from agespan.biometrics.framing import CROP_SIZE, Square
from agespan.biometrics.preprocessing import FloatArray
from agespan.biometrics.runtime import InferenceRuntime, create_probe_images
from agespan.common.errors import wrap_input_errors
from agespan.manifests.images import Pixels

_BATCH_SIZE = 32


class AttributeModel:
    """Runs one ONNX file on faces. Subclasses interpret its outputs."""

    def __init__(
        self, source: str, spec: AttributeInputSpec, output_count: int, runtime: InferenceRuntime, description: str
    ) -> None:
        """Load `source` and run it once. Raise InputError unless it takes `spec` and returns `output_count` values.

        `description` names the expected model in messages.
        """
        self._input_spec = spec
        self._output_count = output_count
        with wrap_input_errors(f"Cannot load {source} as the {description}"):
            session = runtime.create_session(source)
            probe_batch = self._normalize_windows(create_probe_images(spec.input_size, spec.input_size))
            self.model = runtime.load_model(source, session, probe_batch, f"{description} at {source}")
            black_crop = np.zeros((CROP_SIZE, CROP_SIZE, 3), np.uint8)
            next(self.compute_outputs([Face.from_aligned(black_crop)]))

    def compute_outputs(self, faces: Iterable[Face]) -> Iterator[FloatArray]:
        """Yield the model's output vector for each face."""
        for windows in batched(map(self._extract_window, faces), _BATCH_SIZE):
            outputs = self.model.run_batch(self._normalize_windows(np.stack(windows)))[0]
            for output in outputs:
                yield output.reshape(self._output_count)

    def _normalize_windows(self, windows: Pixels) -> FloatArray:
        """Convert N × size × size × RGB bytes to the model's channels-first input."""
        normalized = (windows - np.array(self._input_spec.mean)) / self._input_spec.std
        return normalized.transpose(0, 3, 1, 2).astype(np.float32, order="C")

    def _extract_window(self, face: Face) -> Pixels:
        """Return the region of `face` that the model takes, resized to its input size."""
        spec = self._input_spec
        if spec.crop_window:
            return _extract_crop_window(face, spec.crop_window, spec.input_size)
        return _extract_box_window(face.rotate_upright(), spec.input_size)


def _extract_box_window(face: Face, size: int) -> np.ndarray:
    """Return the square around the detector's box, unaligned, at `size` × `size`."""
    left, top, side_length = compute_square_around_box(face.box)
    matrix = np.array([[1, 0, -left], [0, 1, -top]]) * size / side_length
    return cv2.warpAffine(face.image, matrix, (size, size))


def _extract_crop_window(face: Face, window: Square, size: int) -> np.ndarray:
    """Return `window` of the aligned crop at `size` × `size`. Edge pixels fill the part outside the crop."""
    left, top, side_length = map(int, window)
    rows = np.arange(top, top + side_length).clip(0, CROP_SIZE - 1)
    columns = np.arange(left, left + side_length).clip(0, CROP_SIZE - 1)
    return cv2.resize(face.extract_crop()[rows][:, columns], (size, size), interpolation=cv2.INTER_AREA)
