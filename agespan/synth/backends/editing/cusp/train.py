"""Train the CUSP generator against its discriminator. Each rank runs this code, with or without Ray."""

import copy
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.optim.swa_utils import get_ema_multi_avg_fn

from agespan.biometrics.age_network import AgeNetwork
from agespan.biometrics.framing import FRAMINGS, Box
from agespan.config.editing import EditorLossWeights, EditorSettings
from agespan.config.models import AgeSettings
from agespan.manifests.shard_index import ShardIndex
from agespan.synth.backends.editing.cusp.batches import EditorBatchDataset
from agespan.synth.backends.editing.cusp.discriminator import Discriminator
from agespan.synth.backends.editing.cusp.generator import CuspGenerator
from agespan.synth.backends.editing.cusp.losses import EditorBatch, compute_discriminator_loss, compute_generator_losses
from agespan.torch_utils import distributed
from agespan.torch_utils.checkpoints import CheckpointStore
from agespan.torch_utils.devices import get_device
from agespan.torch_utils.loop import MeanLossHistory, StatefulObject, TrainingLoop, get_rank_slice
from agespan.torch_utils.precision import create_autocast_context, get_compute_dtype

EDITOR_LOSS_NAMES = (*EditorLossWeights.model_fields, "discriminator")
EMA_STATE_KEY = "average"
"""The key of `EditorTrainer.ema_generator` in `state.pt`."""

_ADAM_BETA2 = 0.99
_EMA_HALF_LIFE_IMAGES = 5000
_EMA_RAMP_UP_RATIO = 0.05
"""Limits the half-life to this fraction of the steps so far, or a short run would keep much of its initialization."""


@dataclass(frozen=True)
class EditorTrainingJob:
    """The inputs of `run_editor_training`, which the driver sends to each training worker."""

    age_settings: AgeSettings
    faces: ShardIndex
    face_box: Box
    """The detector's typical box in the aligned crop, from which the age estimator's input window follows."""
    settings: EditorSettings
    seed: int
    checkpoints: CheckpointStore
    use_gpu: bool = False
    loader_count: int = 0
    """The number of processes that read batches for each worker."""


def run_editor_training(job: EditorTrainingJob) -> Iterator[int]:
    """Resume from the last checkpoint, and yield the number of each finished step.

    Raise WorkError if a loss diverges.
    """
    settings = job.settings
    device = get_device(job.use_gpu)
    state = job.checkpoints.load_state()
    age_estimator = AgeNetwork.from_settings(job.age_settings, FRAMINGS[settings.framing], settings.size, job.face_box)
    loop = TrainingLoop(
        trainer=EditorTrainer(settings, age_estimator, job.seed, device),
        batches=EditorBatchDataset(job.faces, settings, job.seed, get_rank_slice()),
        history=MeanLossHistory(state),
        checkpoints=job.checkpoints,
        total_steps=settings.steps,
        checkpoint_steps=[settings.steps],
        use_gpu=job.use_gpu,
        loader_count=job.loader_count,
        divergence_advice="Lower editor.learning_rate, and set --out to a new directory.",
    )
    torch.backends.cudnn.benchmark = True
    yield from loop.run_steps(state)


class EditorTrainer:
    """The `Trainer` of an editor: a generator, a discriminator and their optimizers."""

    def __init__(self, settings: EditorSettings, age_estimator: AgeNetwork, seed: int, device: torch.device) -> None:
        """Initialize the weights from `seed`, without changing torch's global random state."""
        self._settings = settings
        self._age_estimator = age_estimator
        self._device = device
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            self.generator = CuspGenerator(settings)
            self.discriminator = Discriminator(settings)
        self.ema_generator = copy.deepcopy(self.generator).requires_grad_(False)
        """The exponential moving average of `generator`, which is exported as the editor."""
        for module in (self.generator, self.discriminator, self.ema_generator, age_estimator):
            module.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        self._generator_optimizer = _create_optimizer(self.generator, settings)
        self._discriminator_optimizer = _create_optimizer(self.discriminator, settings)

    def get_stateful_objects(self) -> dict[str, StatefulObject]:
        return {
            "network": self.generator,
            "critic": self.discriminator,
            EMA_STATE_KEY: self.ema_generator,
            "network_adam": self._generator_optimizer,
            "critic_adam": self._discriminator_optimizer,
        }

    def run_step(self, batch: EditorBatch, step: int) -> Tensor:
        """Update the generator, the discriminator and the average. Return this rank's part of `EDITOR_LOSS_NAMES`."""
        device = self._device
        batch = EditorBatch(*(tensor.to(device, non_blocking=True) for tensor in batch))
        batch_fraction = len(batch.source_ages) / self._settings.batch

        self.discriminator.requires_grad_(False)
        with create_autocast_context(device, get_compute_dtype(device)):
            terms, edits = compute_generator_losses(
                self.generator, self.discriminator, self._age_estimator, batch, step
            )
        weighted_terms = [weight * terms[name] for name, weight in self._settings.compute_loss_weights(step).items()]
        _step_optimizer(self._generator_optimizer, batch_fraction * torch.stack(weighted_terms).sum())

        self.discriminator.requires_grad_(True)
        with create_autocast_context(device, get_compute_dtype(device)):
            terms["discriminator"] = compute_discriminator_loss(self.discriminator, batch, edits, step)
        _step_optimizer(self._discriminator_optimizer, batch_fraction * terms["discriminator"])

        self._update_ema_generator(step)
        return batch_fraction * torch.stack([terms[name].detach() for name in EDITOR_LOSS_NAMES])

    def _update_ema_generator(self, step: int) -> None:
        half_life_steps = min(_EMA_HALF_LIFE_IMAGES / self._settings.batch, _EMA_RAMP_UP_RATIO * step)
        update_average = get_ema_multi_avg_fn(decay=0.5 ** (1 / half_life_steps))
        update_average(list(self.ema_generator.parameters()), list(self.generator.parameters()), None)


def _create_optimizer(module: nn.Module, settings: EditorSettings) -> torch.optim.Adam:
    return torch.optim.Adam(module.parameters(), settings.learning_rate, betas=(settings.momentum, _ADAM_BETA2))


def _step_optimizer(optimizer: torch.optim.Optimizer, loss: Tensor) -> None:
    """Update the parameters of `optimizer`, and no others, with the sum of all ranks' gradients of `loss`."""
    parameters = optimizer.param_groups[0]["params"]
    loss.backward(inputs=parameters)
    distributed.all_reduce_gradients(parameters)
    optimizer.step()
    optimizer.zero_grad()
