"""Wrap the torch layers of any matcher in one input convention."""

from functools import partial

import numpy as np
import onnx
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from agespan.biometrics.framing import CROP_SIZE
from agespan.biometrics.networks.onnx_export import export_module
from agespan.biometrics.preprocessing import INSIGHTFACE_PREPROCESSING, FloatArray, Preprocessing
from agespan.biometrics.runtime import create_probe_images

PROBE_CROPS = create_probe_images(CROP_SIZE, CROP_SIZE)
"""The crops on which each conversion between torch and ONNX is checked."""

_MIN_PROBE_COSINE = 0.9999
_AVX512_FLOAT_COUNT = 16


class MatcherAdapter(nn.Module):
    """Takes RGB crops in [−1, 1], and converts them to the input that `layers` expect."""

    scale: Tensor
    shift: Tensor

    def __init__(self, layers: nn.Module, preprocessing: Preprocessing, *, requires_host_sync: bool) -> None:
        """Wrap `layers`, which were trained with `preprocessing`.

        `requires_host_sync` says that they may copy a tensor between host and device, which a CUDA graph cannot replay.
        """
        super().__init__()
        _remove_narrow_convolution_strides(layers)
        self.layers = layers
        self.requires_host_sync = requires_host_sync
        mean = np.reshape(preprocessing.mean, (-1, 1, 1))
        std = np.reshape(preprocessing.std, (-1, 1, 1))
        self.register_buffer("scale", torch.from_numpy(127.5 / std).float(), persistent=False)
        self.register_buffer("shift", torch.from_numpy((127.5 - mean) / std).float(), persistent=False)
        self.reverses_channels = preprocessing.channels == "bgr"
        self.rescales_input = bool((mean != 127.5).any() or (std != 127.5).any())
        self.eval()

    def forward(self, images: Tensor) -> Tensor:
        """Return one unnormalized embedding for each image."""
        if self.reverses_channels:
            # `flip` would be exported as a Slice, for which onnx2torch emits a warning.
            images = torch.cat(images.split(1, dim=1)[::-1], dim=1)
        if self.rescales_input:
            images = images * self.scale + self.shift
        return self.layers(images).flatten(1)

    def to_onnx_model(self) -> onnx.ModelProto:
        """Return `forward` as an ONNX model with a dynamic batch size. Raise ValueError if torch cannot export it."""
        # The export uses fewer crops than `check_probe_embeddings`, so that the check detects a fixed batch size.
        example_images = torch.from_numpy(INSIGHTFACE_PREPROCESSING(PROBE_CROPS[:2]))
        return export_module(self, example_images)

    @torch.no_grad()
    def check_probe_embeddings(self, onnx_embeddings: FloatArray) -> None:
        """Raise ValueError unless the embeddings of `PROBE_CROPS` are finite and parallel to `onnx_embeddings`."""
        embeddings = self(torch.from_numpy(INSIGHTFACE_PREPROCESSING(PROBE_CROPS)))
        if not embeddings.isfinite().all():
            raise ValueError("its embeddings are not finite")
        if not _are_rows_parallel(embeddings, torch.from_numpy(onnx_embeddings)):
            raise ValueError("it gives other embeddings in torch than in ONNX")


def _are_rows_parallel(first: Tensor, second: Tensor) -> bool:
    if first.shape != second.shape:
        return False
    cosines = torch.cosine_similarity(first.double(), second.double(), eps=0)
    return bool(cosines.min() > _MIN_PROBE_COSINE)


def _remove_narrow_convolution_strides(layers: nn.Module) -> None:
    """Subsample the input of each strided 1×1 convolution with few input channels, and set its stride to 1.

    The result is the same. On a CPU, the weight gradient of the strided form overruns its buffer, and is wrong or
    crashes the process (oneDNN issue 6035).
    """
    for layer in layers.modules():
        if not isinstance(layer, nn.Conv2d) or layer.weight.size(1) >= _AVX512_FLOAT_COUNT:
            continue
        if layer.kernel_size == (1, 1) and layer.stride != (1, 1) and layer.padding == (0, 0):
            layer.register_forward_pre_hook(partial(_subsample_input, layer.stride))
            layer.stride = (1, 1)


def _subsample_input(stride: tuple[int, ...], _layer: nn.Module, inputs: tuple[Tensor]) -> Tensor:
    [feature_maps] = inputs
    return F.avg_pool2d(feature_maps, kernel_size=1, stride=stride)
