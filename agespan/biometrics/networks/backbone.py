"""Load a matcher of any format as a trainable torch module, and export it to ONNX."""

import copy
from pathlib import Path
from typing import Self

import torch
from torch import Tensor, nn

from agespan.biometrics.networks.adapter import PROBE_CROPS, MatcherAdapter
from agespan.biometrics.networks.from_onnx import load_onnx_matcher
from agespan.biometrics.networks.from_weights import load_torch_matcher
from agespan.biometrics.networks.to_onnx import serialize_matcher_to_onnx
from agespan.common.errors import WorkError, wrap_input_errors
from agespan.common.model_formats import detect_model_format
from agespan.common.storage.files import write_bytes
from agespan.common.storage.paths import StoragePath
from agespan.config.models import MatcherSettings
from agespan.torch_utils.precision import create_autocast_context


class Backbone(nn.Module):
    """A trainable matcher. It takes RGB in [−1, 1], as insightface's matchers do, whatever the original took.

    It stays in evaluation mode while it trains. That freezes BatchNorm's statistics, which a small set of mainly
    generated faces would otherwise move away from those of real faces.
    """

    def __init__(self, settings: MatcherSettings, dtype: torch.dtype = torch.float32) -> None:
        """Load `settings.source` on the CPU.

        Raise InputError if it cannot be trained under autocast to `dtype`, or exported, so that a run fails before
        its build and not after it.
        """
        super().__init__()
        with wrap_input_errors(f"Cannot load the matcher {settings.source}"):
            self.network = _load_network(settings)
        self.requires_host_sync = self.network.requires_host_sync
        self.eval()
        with wrap_input_errors(f"Cannot train the matcher {settings.source}"):
            embeddings = self._run_trial_step(dtype)
        self.embedding_size: int = embeddings.shape[1]
        for parameter in self.parameters():  # DistributedDataParallel would wait for the gradients of unused ones.
            parameter.requires_grad_(parameter.grad is not None)
        self.zero_grad()
        with wrap_input_errors(f"Cannot export the matcher {settings.source} to ONNX"):
            serialize_matcher_to_onnx(self.network)

    @torch.enable_grad()
    def _run_trial_step(self, dtype: torch.dtype) -> Tensor:
        """Return the embeddings of two probe crops, and leave their gradients in the parameters.

        Only the forward pass is checked in `dtype`, because oneDNN has no bf16 backward pass for some CPUs.
        """
        images = normalize_crops(torch.from_numpy(PROBE_CROPS[:2]))
        if dtype != torch.float32:
            with create_autocast_context(torch.device("cpu"), dtype):
                self(images)
        embeddings = self(images)
        embeddings.sum().backward()
        return embeddings

    def train(self, mode: bool = True) -> Self:
        """Stay in evaluation mode, whatever `mode` is."""
        return super().train(False)

    def forward(self, images: Tensor) -> Tensor:
        """Return one unnormalized embedding for each image."""
        return self.network(images)

    def export_onnx(self, path: StoragePath) -> None:
        """Write `forward` to `path` as one ONNX file with a dynamic batch size.

        Raise WorkError if its embeddings are not finite, or differ in onnxruntime.
        """
        network = copy.deepcopy(self.network).to("cpu", torch.float32)
        try:
            content = serialize_matcher_to_onnx(network)
        except ValueError as error:
            raise WorkError(f"Cannot export the matcher: {error}.") from error
        write_bytes(path, content)


def _load_network(settings: MatcherSettings) -> MatcherAdapter:
    if detect_model_format(Path(settings.source)) == "onnx":
        return load_onnx_matcher(settings)
    return load_torch_matcher(settings)


def normalize_crops(crops: Tensor) -> Tensor:
    """Convert N × 112 × 112 × RGB bytes to the input of `Backbone`: N × RGB × 112 × 112 in [−1, 1]."""
    return crops.permute(0, 3, 1, 2) / 127.5 - 1
