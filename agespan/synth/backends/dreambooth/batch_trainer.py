"""Train as many identities at once as fit in GPU memory."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from agespan.common.batches import get_balanced_batch_size
from agespan.config.synthesis import PersonalizeSettings
from agespan.synth.backends.dreambooth import adapter_format
from agespan.synth.backends.dreambooth.lora import BatchedLora
from agespan.synth.backends.dreambooth.trainer import DreamBoothTrainer, IdentityTrainingData
from agespan.synth.backends.stable_diffusion.denoiser import NamedWeights
from agespan.synth.backends.stable_diffusion.latent_embedder import LatentFaceEmbedder
from agespan.synth.backends.stable_diffusion.pipeline import DiffusionComponents
from agespan.torch_utils.cuda_graph import ExclusiveGpuContext
from agespan.torch_utils.execution import StageRunner
from agespan.torch_utils.memory import MemoryBudget

_GRADIENT_CHECKPOINTING_OOM_LEVEL = 2


@dataclass(frozen=True)
class TunedIdentity:
    """The result of training one identity. It is valid until its trainer starts the next batch."""

    training_data: IdentityTrainingData
    get_weights: Callable[[], list[NamedWeights]]
    """Returns the tuned weights, for `Denoiser.load_weights`."""
    serialize_adapters: Callable[[], bytes]
    """Returns the adapters as a safetensors file. It needs `personalize.lora_rank`."""


class BatchTrainer:
    """Runs a `DreamBoothTrainer` within a memory budget, as the stage `training` of a `StageRunner`."""

    def __init__(
        self,
        components: DiffusionComponents,
        settings: PersonalizeSettings,
        regularization_latents: Mapping[str, Tensor],
        budget: MemoryBudget,
        runner: StageRunner,
        face_embedder: LatentFaceEmbedder | None = None,
        *,
        identity_count: int,
    ) -> None:
        """Choose `identities_per_batch` to divide `identity_count` into the fewest batches that fit `budget`."""
        self._runner = runner
        self._trainer = DreamBoothTrainer(
            components,
            settings,
            regularization_latents,
            face_embedder if settings.losses.biometric else None,
            runner=runner,
            gradient_checkpointing=budget.oom_level >= _GRADIENT_CHECKPOINTING_OOM_LEVEL,
        )
        max_batch_size = budget.estimate_batch_size(self._trainer.run_trial_step, identity_count, components.device)
        self.identities_per_batch = get_balanced_batch_size(identity_count, max_batch_size)

    def compile_models(self) -> None:
        """Compile the training step for batches of `identities_per_batch`."""
        self._trainer.compile_step()

    def train_identities(
        self,
        identities: Sequence[IdentityTrainingData],
        seeds: Sequence[int],
        exclusive_gpu: ExclusiveGpuContext = nullcontext,
    ) -> list[TunedIdentity | None]:
        """Train up to `identities_per_batch` identities. The result is None for each whose loss was not finite."""
        # Training and sampling use different CUDA streams and memory pools, so neither can reuse the other's cache.
        torch.cuda.empty_cache()
        train_batch = partial(self._trainer.train_identities, identities, seeds, exclusive_gpu)
        # A smaller batch would need another compilation, for a single use.
        is_full_batch = len(identities) == self.identities_per_batch
        finite_flags = self._runner.run_stage(
            "training", train_batch, use_compiled=is_full_batch, autotune=is_full_batch
        )
        torch.cuda.empty_cache()

        get_tuned_weights = self._trainer.strategy.get_tuned_weights
        return [
            TunedIdentity(identity, partial(get_tuned_weights, index), partial(self._serialize_adapters, index))
            if finite_flags[index]
            else None
            for index, identity in enumerate(identities)
        ]

    def load_identity(self, identity: IdentityTrainingData, adapters: bytes) -> TunedIdentity:
        """Return the result of an earlier training, given what its `serialize_adapters` returned."""
        get_weights = partial(adapter_format.merge_serialized_adapters, self._get_lora(), adapters)
        return TunedIdentity(identity, get_weights, lambda: adapters)

    def _serialize_adapters(self, identity_index: int) -> bytes:
        return adapter_format.serialize_adapters(self._get_lora(), identity_index)

    def _get_lora(self) -> BatchedLora:
        strategy = self._trainer.strategy
        assert isinstance(strategy, BatchedLora), "Only personalize.lora_rank creates adapters."
        return strategy
