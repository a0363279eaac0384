"""Store the state from which training resumes, and the weights among which model selection chooses."""

import io
from dataclasses import dataclass
from typing import Any

import torch

from agespan.common.storage.files import open_atomic
from agespan.common.storage.paths import StoragePath

type CheckpointState = dict[str, Any]

STATE_FILE_NAME = "state.pt"


@dataclass(frozen=True)
class CheckpointStore:
    """A directory with the latest `state.pt` and any number of `step-N.pt`. Tensors are loaded onto the CPU."""

    directory: StoragePath

    @property
    def state_path(self) -> StoragePath:
        return self.directory / STATE_FILE_NAME

    def has_state(self) -> bool:
        return self.state_path.exists()

    def load_state(self) -> CheckpointState | None:
        """Return the latest training state, or None if none was saved."""
        return _load_file(self.state_path) if self.has_state() else None

    def save_state(self, state: CheckpointState) -> None:
        """Replace the training state atomically."""
        _save_file(self.state_path, state)

    def load_losses(self) -> list[float]:
        """Return the loss of each checkpointed step, for a loop that records them in a `StepLossHistory`."""
        state = self.load_state()
        return state["losses"] if state else []

    def load_weights(self, step: int) -> CheckpointState:
        """Return the state dict that `save_weights` stored for `step`."""
        return _load_file(self._get_weights_path(step))

    def save_weights(self, step: int, weights: CheckpointState) -> None:
        """Store a model's state dict for `step`. Unlike the training state, later steps do not replace it."""
        _save_file(self._get_weights_path(step), weights)

    def _get_weights_path(self, step: int) -> StoragePath:
        return self.directory / f"step-{step}.pt"


def _load_file(path: StoragePath) -> CheckpointState:
    return torch.load(io.BytesIO(path.read_bytes()), map_location="cpu", weights_only=True)


def _save_file(path: StoragePath, state: CheckpointState) -> None:
    with open_atomic(path) as file:
        torch.save(state, file)
