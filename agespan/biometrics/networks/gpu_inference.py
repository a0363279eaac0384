"""Run an ONNX file in torch, so that face analysis needs no GPU build of onnxruntime."""

import warnings
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial

import numpy as np
import onnx
import torch
from torch import Tensor, nn

from agespan.biometrics.networks.from_onnx import convert_onnx_to_torch
from agespan.biometrics.preprocessing import FloatArray
from agespan.biometrics.runtime import BatchFunction
from agespan.torch_utils.devices import get_device

# Relative errors. The conversion is checked strictly on the CPU, because a GPU's convolutions round to TF32.
_CPU_TOLERANCE = 1e-3
_GPU_TOLERANCE = 5e-2
_ABSOLUTE_TOLERANCE = 1e-4

# onnx2torch's Slice, which SCRFD uses, indexes with a list.
warnings.filterwarnings("ignore", "Using a non-tuple sequence", module="onnx2torch")


class ConversionError(Exception):
    """torch cannot run a model, or its outputs differ from onnxruntime's."""


def convert_model(model: str | bytes, probe_batch: FloatArray, expected_outputs: list[FloatArray]) -> BatchFunction:
    """Return a function that runs an ONNX file on the GPU. `model` is the file's path or content.

    Raise ConversionError unless the function returns `expected_outputs` for `probe_batch`.
    """
    # The device needs an explicit index, because the current GPU is set per thread and may change in a driver.
    device = torch.empty(0, device=get_device(gpu=True)).device
    try:
        layers = _load_frozen_layers(model)
        cpu_outputs = _run_layers(layers, torch.device("cpu"), probe_batch)
        _check_outputs(cpu_outputs, expected_outputs, _CPU_TOLERANCE)
        run_batch = partial(_run_in_inference_thread, layers.to(device), device)
        _check_outputs(run_batch(probe_batch), expected_outputs, _GPU_TOLERANCE)
    except ConversionError, MemoryError, torch.OutOfMemoryError:
        raise
    except Exception as error:  # onnx2torch raises every type for an unsupported graph.
        first_line = str(error).strip().partition("\n")[0].removesuffix(".")
        raise ConversionError(f"it does not run in torch ({type(error).__name__}: {first_line})") from error
    return run_batch


def _load_frozen_layers(model: str | bytes) -> nn.Module:
    # onnx2torch warns of possible differences, which `_check_outputs` measures.
    with warnings.catch_warnings(action="ignore"):
        proto = onnx.load_from_string(model) if isinstance(model, bytes) else onnx.load(model, format="protobuf")
        return convert_onnx_to_torch(proto).eval().requires_grad_(False)


def _check_outputs(outputs: list[FloatArray], expected_outputs: list[FloatArray], tolerance: float) -> None:
    """Raise ConversionError if an output is NaN, or its relative error exceeds `tolerance`."""
    for index, (output, expected) in enumerate(zip(outputs, expected_outputs, strict=True)):
        error = np.linalg.norm(output - expected)
        magnitude = np.linalg.norm(expected)
        if not error <= tolerance * magnitude + _ABSOLUTE_TOLERANCE:
            raise ConversionError(
                f"its output {index} differs between torch and onnxruntime by {error:.3g}, at a norm of {magnitude:.3g}"
            )


@torch.no_grad()
def _run_layers(layers: nn.Module, device: torch.device, batch: FloatArray) -> list[FloatArray]:
    """Return each output of `layers` for `batch`, flattened to one row for each image.

    `vmap` batches every kernel while the graph receives a batch of one, which is all that many ONNX files support.
    """

    def run_image(image: Tensor) -> list[Tensor]:
        outputs = layers(image[None])
        if isinstance(outputs, Tensor):
            outputs = [outputs]
        return [output.flatten() for output in outputs]

    outputs = torch.vmap(run_image)(torch.from_numpy(batch).to(device))
    return [output.cpu().numpy() for output in outputs]


def _run_in_inference_thread(layers: nn.Module, device: torch.device, batch: FloatArray) -> list[FloatArray]:
    return _get_inference_executor(device).submit(_run_layers, layers, device, batch).result()


@cache
def _get_inference_executor(device: torch.device) -> ThreadPoolExecutor:
    """Return the one thread that runs all face analysis on `device`.

    cuDNN would plan each shape again in each further thread. The thread has a separate, high-priority CUDA stream, so
    that it does not wait for queued sampling steps.
    """
    executor = ThreadPoolExecutor(max_workers=1, thread_name_prefix="face-analysis")
    if device.type == "cuda":
        executor.submit(torch.cuda.set_stream, torch.cuda.Stream(device, priority=-1)).result()
    return executor
