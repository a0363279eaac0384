"""Run ONNX models: in onnxruntime on a CPU, and converted to torch on a GPU."""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
import onnxruntime as ort
from numpy.typing import NDArray

from agespan.biometrics.preprocessing import FloatArray

log = logging.getLogger(__name__)

BatchFunction = Callable[[FloatArray], list[FloatArray]]
"""Takes N images. Returns each of the model's outputs, flattened to N rows."""

_LOG_SEVERITY_ERROR = 3
_PROBE_IMAGE_COUNT = 3
_PROBE_GRID_SIZE = 7


@dataclass(frozen=True)
class OnnxModel:
    """A loaded ONNX model, and the device on which it runs."""

    run_batch: BatchFunction
    is_on_gpu: bool = False
    conversion_error: str | None = None
    """Why it runs on the CPU although a GPU was requested."""


@dataclass(frozen=True)
class InferenceRuntime:
    """Loads ONNX models for one device."""

    use_gpu: bool = False
    thread_count: int = 0
    """The `intra_op_num_threads` of onnxruntime, for which 0 means one thread for each core."""

    def create_session(self, model: str | bytes) -> ort.InferenceSession:
        """Load the path or content of an ONNX file on the CPU."""
        options = ort.SessionOptions()
        options.intra_op_num_threads = self.thread_count
        # insightface's files declare a batch size of 1, which causes a warning for every larger batch.
        options.log_severity_level = _LOG_SEVERITY_ERROR
        # Without this, the threads of an idle model would keep their cores busy.
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        return ort.InferenceSession(model, options, providers=["CPUExecutionProvider"])

    def load_model(
        self,
        model: str | bytes,
        session: ort.InferenceSession,
        probe_batch: FloatArray,
        description: str,
        fixed_batch_size: int | None = 1,
    ) -> OnnxModel:
        """Return `model` on the GPU if its conversion matches `session` on `probe_batch`, and otherwise `session`.

        `description` names the model in the log. `fixed_batch_size` is None if `session` takes any batch size.
        """
        run_on_cpu = partial(_run_in_chunks, session, fixed_batch_size)
        if not self.use_gpu:
            return OnnxModel(run_on_cpu)
        from agespan.biometrics.networks.gpu_inference import ConversionError, convert_model  # It imports torch.

        try:
            run_on_gpu = convert_model(model, probe_batch, expected_outputs=run_on_cpu(probe_batch))
        except ConversionError as error:
            log.warning("The %s stays on the CPU, because %s.", description, error)
            return OnnxModel(run_on_cpu, conversion_error=str(error))
        return OnnxModel(run_on_gpu, is_on_gpu=True)


def create_probe_images(height: int, width: int) -> NDArray[np.uint8]:
    """Return three fixed RGB images of coloured blocks. A network would average per-pixel noise to grey."""
    grid_shape = (_PROBE_IMAGE_COUNT, _PROBE_GRID_SIZE, _PROBE_GRID_SIZE, 3)
    blocks = np.random.default_rng(0).integers(0, 256, grid_shape, dtype=np.uint8)
    rows = np.arange(height) * _PROBE_GRID_SIZE // height
    columns = np.arange(width) * _PROBE_GRID_SIZE // width
    return blocks[:, rows][:, :, columns]


def _run_in_chunks(session: ort.InferenceSession, fixed_batch_size: int | None, batch: FloatArray) -> list[FloatArray]:
    """Return the outputs of `session` for `batch`, which is split into chunks if there is a `fixed_batch_size`."""
    chunk_size = fixed_batch_size or len(batch)
    chunks = (batch[start : start + chunk_size] for start in range(0, len(batch), chunk_size))
    outputs_by_chunk = [_run_session(session, chunk, chunk_size) for chunk in chunks]
    return [np.concatenate(output_chunks) for output_chunks in zip(*outputs_by_chunk, strict=True)]


def _run_session(session: ort.InferenceSession, images: FloatArray, batch_size: int) -> list[FloatArray]:
    """Pad `images` to `batch_size` by repetition, and return each output without the rows of the padding."""
    batch = images if len(images) == batch_size else np.resize(images, (batch_size, *images.shape[1:]))
    outputs = session.run(None, {session.get_inputs()[0].name: batch})
    return [output.reshape(batch_size, -1)[: len(images)] for output in outputs]
