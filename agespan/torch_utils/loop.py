"""The resumable training loop of the matcher and of the editor. Each rank runs it, with or without Ray.

A model supplies a `Trainer` and a dataset that maps each step number to its batch. The loop restores the state, loads
the batches, records the losses and saves checkpoints.
"""

import math
import time
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset

from agespan.common.errors import WorkError
from agespan.torch_utils import distributed
from agespan.torch_utils.checkpoints import CheckpointState, CheckpointStore

CHECKPOINT_INTERVAL_SECONDS = 120
LOSS_READ_INTERVAL_STEPS = 25
"""Reading a loss makes the CPU wait for the GPU, so losses are read in groups. A checkpoint follows only a read."""

type StatefulObject = nn.Module | torch.optim.Optimizer


class Trainer[Batch](Protocol):
    """The models and optimizers of one training run."""

    def get_stateful_objects(self) -> Mapping[str, StatefulObject]:
        """Return every object that a checkpoint must restore, by its key in `state.pt`."""

    def run_step(self, batch: Batch, step: int) -> Tensor:
        """Update the weights on `batch`. Return this rank's detached part of the loss: the ranks' parts add up."""


class LossHistory(Protocol):
    """The losses of the completed steps. Checkpoints include it, so it also determines where training resumes."""

    @property
    def completed_steps(self) -> int: ...

    def record_losses(self, step: int, rank_losses: Tensor) -> list[float]:
        """Record the sum over all ranks of `rank_losses`, and return the recorded values.

        `rank_losses` has one row for each step after `completed_steps`, up to `step`.
        """

    def to_state(self) -> CheckpointState:
        """Return its entries of `state.pt`."""


class StepLossHistory:
    """A `LossHistory` with one scalar loss for each step."""

    def __init__(self, state: CheckpointState | None) -> None:
        self._losses: list[float] = state["losses"] if state else []

    @property
    def completed_steps(self) -> int:
        return len(self._losses)

    def record_losses(self, step: int, rank_losses: Tensor) -> list[float]:
        losses = distributed.all_reduce_sum(rank_losses).tolist()
        self._losses.extend(losses)
        return losses

    def to_state(self) -> CheckpointState:
        return {"losses": self._losses}


class MeanLossHistory:
    """A `LossHistory` for long runs. For each read it keeps one row: the step, then the mean of each loss term."""

    def __init__(self, state: CheckpointState | None) -> None:
        self.completed_steps: int = state["steps"] if state else 0
        self.rows: list[list[float]] = state["curve"] if state else []

    def record_losses(self, step: int, rank_losses: Tensor) -> list[float]:
        mean_losses = distributed.all_reduce_sum(rank_losses.mean(0)).tolist()
        self.rows.append([step, *mean_losses])
        self.completed_steps = step
        return mean_losses

    def to_state(self) -> CheckpointState:
        return {"steps": self.completed_steps, "curve": self.rows}


@dataclass(frozen=True, kw_only=True)
class TrainingLoop[Batch]:
    """Runs `trainer` from the step after `history.completed_steps` to `total_steps`. Steps are numbered from 1."""

    trainer: Trainer[Batch]
    batches: Dataset[Batch]
    """Maps a step number to this rank's slice of the batch."""
    history: LossHistory
    checkpoints: CheckpointStore
    total_steps: int
    checkpoint_steps: Collection[int]
    """The steps that always end with a checkpoint. They must include `total_steps`."""
    snapshot_module: nn.Module | None = None
    """A module whose weights are also saved separately at each of `checkpoint_steps`."""
    use_gpu: bool
    loader_count: int
    divergence_advice: str
    """The fix that the error message suggests if a loss is not finite."""

    def run_steps(self, state: CheckpointState | None) -> Iterator[int]:
        """Restore `trainer` from `state`, if any, and yield the number of each finished step.

        Raise WorkError if a loss is not finite. No checkpoint includes such a step.
        """
        if state:
            for key, stateful_object in self.trainer.get_stateful_objects().items():
                stateful_object.load_state_dict(state[key])

        steps = range(self.history.completed_steps + 1, self.total_steps + 1)
        loader = create_data_loader(self.batches, steps, self.loader_count, use_gpu=self.use_gpu)
        pending_losses = []
        last_save_time = time.monotonic()
        for step, batch in zip(steps, loader, strict=True):
            pending_losses.append(self.trainer.run_step(batch, step))
            is_checkpoint_step = step in self.checkpoint_steps
            if is_checkpoint_step or step % LOSS_READ_INTERVAL_STEPS == 0:
                self._record_losses(step, pending_losses)
                pending_losses.clear()
                is_overdue = time.monotonic() - last_save_time > CHECKPOINT_INTERVAL_SECONDS
                if distributed.get_rank() == 0 and (is_checkpoint_step or is_overdue):
                    self._save_checkpoint(step)
                    last_save_time = time.monotonic()
            yield step

    def _record_losses(self, step: int, pending_losses: list[Tensor]) -> None:
        losses = self.history.record_losses(step, torch.stack(pending_losses))
        if not math.isfinite(sum(losses)):
            raise WorkError(f"The training loss is not finite by step {step}. {self.divergence_advice}")

    def _save_checkpoint(self, step: int) -> None:
        """Save the snapshot before the state, so that a resumed run never lacks the snapshot of a completed step."""
        if self.snapshot_module is not None and step in self.checkpoint_steps:
            self.checkpoints.save_weights(step, self.snapshot_module.state_dict())
        state = self.history.to_state()
        for key, stateful_object in self.trainer.get_stateful_objects().items():
            state[key] = stateful_object.state_dict()
        self.checkpoints.save_state(state)


def get_rank_slice() -> slice:
    """Return the slice of each batch on which this rank trains."""
    return slice(distributed.get_rank(), None, distributed.get_world_size())


def create_data_loader[Batch](
    batches: Dataset[Batch], steps: range, loader_count: int, *, use_gpu: bool
) -> DataLoader[Batch]:
    """Return a loader that yields `batches[step]` for each of `steps`, from `loader_count` processes.

    The processes are forked, so that they share torch and the shard index. With Python's fork server, each would load
    a copy.
    """
    return DataLoader(
        batches,
        batch_size=None,
        sampler=steps,
        num_workers=loader_count,
        pin_memory=use_gpu,
        multiprocessing_context="fork" if loader_count else None,
    )
