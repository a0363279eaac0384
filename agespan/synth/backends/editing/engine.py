"""The interface of an edit engine, which changes the age of aligned frames under a mask."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from agespan.biometrics.framing import Box, Framing
from agespan.config.editing import EditSettings
from agespan.torch_utils.execution import StageRunner


class EditRequest(NamedTuple):
    """A request for one edit of one frame."""

    source_age: float
    target_age: float
    seed: int


class EditEngine(Protocol):
    """Edits batches of N × 3 × `size` × `size` RGB frames in [−1, 1], on `device`."""

    framing: Framing
    size: int
    box: Box
    """The position of the detector's box in the aligned crop, which the age masks assume."""
    device: torch.device

    def compile_modules(self, runner: StageRunner) -> None:
        """Compile the modules that benefit from it, for every batch size."""

    def encode_frames(self, frames: Tensor) -> tuple[Tensor, Sequence[Tensor]]:
        """Return the unedited reconstructions of `frames`, and the `codes` for `generate_edits`, each with N rows."""

    def generate_edits(self, codes: Sequence[Tensor], masks: Tensor, requests: Sequence[EditRequest]) -> Tensor:
        """Return one edited frame for each of `requests`, from the corresponding rows of `codes` and `masks`."""


def create_sigma_tensor(settings: EditSettings, device: torch.device) -> Tensor:
    """Return `settings.preserve` as the tensor (σm, σg), in pixels of the reference frame."""
    return torch.tensor(settings.preserve, dtype=torch.float32, device=device)


def generate_seeded_noise(requests: Sequence[EditRequest], shape: Sequence[int], device: torch.device) -> Tensor:
    """Return normal noise of `shape` for each of `requests`, from its seed, so that batching cannot change it."""
    noises = [torch.randn(shape, generator=torch.Generator().manual_seed(request.seed)) for request in requests]
    return torch.stack(noises).to(device)
