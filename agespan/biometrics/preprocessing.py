"""Normalize pixels for a network, and infer the normalization that an ONNX file expects."""

import logging
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np
import onnx
from numpy.typing import NDArray

from agespan.config.models import CropModelSettings

log = logging.getLogger(__name__)

FloatArray = NDArray[np.float32]

EXPORT_METADATA = {"agespan.input": "rgb, (pixels - 127.5) / 127.5"}
"""The metadata of every ONNX file that agespan exports."""

_MAX_MEAN_DEVIATION = 30  # From 127.5. It includes ImageNet's channel means.


@dataclass(frozen=True)
class Preprocessing:
    """The normalization (pixels − `mean`) ÷ `std`. Each is one number, or one for each channel."""

    mean: float | tuple[float, ...] = 127.5
    std: float | tuple[float, ...] = 127.5
    channels: Literal["rgb", "bgr"] = "rgb"

    def __call__(self, images: NDArray[np.uint8]) -> FloatArray:
        """Convert N × height × width × RGB bytes to normalized values of shape N × 3 × height × width."""
        if self.channels == "bgr":
            images = images[..., ::-1]
        pixels = images.transpose(0, 3, 1, 2).astype(np.float32, order="C")
        mean = np.array(self.mean, np.float32).reshape(-1, 1, 1)
        std = np.array(self.std, np.float32).reshape(-1, 1, 1)
        return (pixels - mean) / std

    def apply_overrides(self, settings: CropModelSettings, *, warn_on_mismatch: bool = True) -> Preprocessing:
        """Return a copy with the `mean`, `std` and `channels` that `settings` specifies.

        With `warn_on_mismatch`, log those that differ from this object's: they may have been set for another model.
        """
        overrides = settings.model_dump(include={"mean", "std", "channels"}, exclude_none=True)
        mismatches = [
            f"{key} {value} in place of {getattr(self, key)}"
            for key, value in overrides.items()
            if np.any(np.array(getattr(self, key)) != value)
        ]
        if warn_on_mismatch and mismatches:
            log.warning("The recipe overrides the preprocessing of %s: %s.", settings.source, "; ".join(mismatches))
        return replace(self, **overrides)


INSIGHTFACE_PREPROCESSING = Preprocessing()
_RAW_PIXELS = Preprocessing(mean=0, std=1)


def infer_onnx_preprocessing(model: onnx.ModelProto, settings: CropModelSettings) -> Preprocessing:
    """Return the preprocessing that `model` expects, from its metadata, `settings` or its graph, in that order."""
    metadata = {(entry.key, entry.value) for entry in model.metadata_props}
    if EXPORT_METADATA.items() <= metadata:
        # The values in `settings` describe the original matcher, from which this one was fine-tuned.
        return INSIGHTFACE_PREPROCESSING
    inferred = _RAW_PIXELS if _subtracts_pixel_mean(model.graph) else INSIGHTFACE_PREPROCESSING
    return inferred.apply_overrides(settings, warn_on_mismatch=False)


def get_constant_tensors(graph: onnx.GraphProto) -> dict[str, onnx.TensorProto]:
    """Return the initializers of `graph` and the values of its Constant nodes, by name."""
    tensors = {tensor.name: tensor for tensor in graph.initializer}
    for node in graph.node:
        if node.op_type == "Constant" and node.attribute[0].name == "value":
            tensors[node.output[0]] = node.attribute[0].t
    return tensors


def _subtracts_pixel_mean(graph: onnx.GraphProto) -> bool:
    """Return whether `graph` starts by subtracting about 127.5, as networks that were converted from MXNet do."""
    constants = get_constant_tensors(graph)
    raw_pixel_names = {value.name for value in graph.input} - constants.keys()
    for node in graph.node:
        if raw_pixel_names.isdisjoint(node.input):
            continue
        if node.op_type in ("Identity", "Cast", "Transpose"):
            raw_pixel_names.update(node.output)
        elif node.op_type in ("Sub", "Add") and node.input[1] in constants:
            operand: Any = onnx.numpy_helper.to_array(constants[node.input[1]])
            mean = operand if node.op_type == "Sub" else -operand
            return bool(np.all(abs(mean - 127.5) < _MAX_MEAN_DEVIATION))
    return False
