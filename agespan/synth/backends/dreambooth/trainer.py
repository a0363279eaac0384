"""The DreamBooth training step and loop, for successive batches of identities on one loaded generator."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import nullcontext
from typing import NamedTuple

import torch
from torch import Tensor, nn

from agespan.common import heartbeat
from agespan.config.synthesis import MAX_TARGET_AGE, PersonalizeSettings
from agespan.manifests.age_groups import AgeTarget
from agespan.synth.backends.dreambooth.lora import BatchedLora
from agespan.synth.backends.dreambooth.losses import LOSS_FUNCTIONS, StepPrediction, compute_denoising_loss
from agespan.synth.backends.dreambooth.strategy import FullFinetuning, TuningStrategy
from agespan.synth.backends.stable_diffusion import prompts
from agespan.synth.backends.stable_diffusion.latent_embedder import LatentFaceEmbedder
from agespan.synth.backends.stable_diffusion.pipeline import DiffusionComponents, get_repeated_blocks
from agespan.torch_utils.cuda_graph import ExclusiveGpuContext
from agespan.torch_utils.execution import StageRunner
from agespan.torch_utils.flat_parameters import FlatAdamW, update_chunk

_NEGATIVE_COUNT = 16
_LOSS_CHECK_INTERVAL = 25  # In steps. Reading the loss makes the CPU wait for the GPU.


class IdentityTrainingData(NamedTuple):
    """One identity's encoded source photos."""

    latents: Tensor
    """The result of `DiffusionComponents.encode_images`, in which each photo's mirror image follows it."""
    ages: Sequence[float] = ()
    """The age in each photo, for `personalize.age_captions`."""
    mean_embedding: Tensor = torch.zeros(0)
    """The photos' mean embedding under `models.loss_matcher`, or empty if the recipe does not use that."""


class DreamBoothBatch(NamedTuple):
    """The inputs of one step, with the axes identities × rows.

    They are sampled on the CPU, so that a seed gives the same values on every device.
    """

    clean_latents: Tensor
    noise: Tensor
    timesteps: Tensor
    caption_indices: Tensor
    """Into the trainer's caption table."""
    negative_indices: Tensor
    """Into the regularization set, for the contrastive loss."""
    mean_embedding: Tensor


class DreamBoothTrainer:
    """Fine-tunes the models of a `DiffusionComponents` in place. Each batch restarts from the base weights."""

    def __init__(
        self,
        components: DiffusionComponents,
        settings: PersonalizeSettings,
        regularization_latents: Mapping[str, Tensor],
        face_embedder: LatentFaceEmbedder | None = None,
        *,
        runner: StageRunner | None = None,
        gradient_checkpointing: bool = False,
    ) -> None:
        """Prepare `components` for training, which casts its models and may add adapters to them.

        `regularization_latents` has each age group's latent moments. The biometric loss needs `face_embedder`.
        `gradient_checkpointing` saves memory with the same gradients, which a smaller `settings.batch` would change.
        """
        if gradient_checkpointing:
            components.unet.enable_gradient_checkpointing()
            components.vae.enable_gradient_checkpointing()
        self._components = components
        self._settings = settings
        self._face_embedder = face_embedder
        self._runner = runner or StageRunner(components.device)
        self._is_capturable = not gradient_checkpointing and not (face_embedder and face_embedder.requires_host_sync)
        self._update_chunk = update_chunk
        self._alpha_bars = components.scheduler.alphas_cumprod.to(components.device)
        self._weighted_losses = [(LOSS_FUNCTIONS[name], weight) for name, weight in settings.losses if weight]

        no_moments = torch.empty(0, 2, *components.latent_shape)
        self._regularization_moments = torch.cat([no_moments, *regularization_latents.values()])
        self._regularization_means = self._regularization_moments[:, 0].to(components.device)
        group_sizes = torch.tensor([len(latents) for latents in regularization_latents.values()], dtype=torch.long)
        self._regularization_group_indices = torch.repeat_interleave(group_sizes)
        # Every age group is sampled equally often, whatever its size.
        self._regularization_weights = 1 / group_sizes[self._regularization_group_indices]

        # A CUDA graph cannot tokenize, so steps index a table of all possible captions: tokens if the text encoder
        # trains, and otherwise its outputs.
        tokens = components.tokenize_prompts(_list_captions(settings, regularization_latents))
        self._caption_table = tokens if settings.text_encoder else components.text_encoder(tokens).last_hidden_state
        self._first_instance_caption_index = len(regularization_latents)

        self.strategy = _create_strategy(components, settings)

    def compile_step(self) -> None:
        """Compile the U-Net's blocks and the optimizer. Each number of identities in a batch compiles separately."""
        self._runner.compile_modules(get_repeated_blocks(self._components.unet))
        self._update_chunk = self._runner.compile_function(update_chunk)

    def train_identities(
        self,
        identities: Sequence[IdentityTrainingData],
        seeds: Sequence[int],
        exclusive_gpu: ExclusiveGpuContext = nullcontext,
    ) -> list[bool]:
        """Train `identities` together, and return whether each one's loss stayed finite.

        `strategy.get_tuned_weights` then returns their weights. A CUDA graph is captured inside `exclusive_gpu`.
        """
        generators = [torch.Generator().manual_seed(seed) for seed in seeds]
        batches = (self.sample_batch(identities, generators) for _ in range(self._settings.steps))
        run_step = self._create_step(len(identities))
        step_losses = self._runner.run_steps(run_step, batches, exclusive_gpu, capturable=self._is_capturable)
        loss_totals = torch.zeros(len(identities), device=self._components.device)
        for step_count, losses in enumerate(step_losses, 1):
            heartbeat.record_progress()
            loss_totals += losses
            if step_count % _LOSS_CHECK_INTERVAL == 0 and not loss_totals.isfinite().any():
                break
        return loss_totals.isfinite().tolist()

    def run_trial_step(self, identity_count: int) -> None:
        """Take one eager step on placeholder data, to allocate the memory that `identity_count` identities need."""
        latents = torch.zeros(2, 2, *self._components.latent_shape)
        identities = [IdentityTrainingData(latents, ages=[1], mean_embedding=torch.zeros(1))] * identity_count
        batch = self.sample_batch(identities, [torch.Generator()] * identity_count)
        run_step = self._create_step(identity_count)
        run_step(*(tensor.to(self._components.device) for tensor in batch))

    def _create_step(self, identity_count: int) -> Callable[..., Tensor]:
        """Reset the weights and the optimizer. Return a function from a `DreamBoothBatch`'s tensors to its losses."""
        settings = self._settings
        parameters = self.strategy.reset_parameters(identity_count)
        optimizer = FlatAdamW(parameters, settings.learning_rate, settings.max_grad_norm, self._update_chunk)

        def run_step(*batch: Tensor) -> Tensor:
            losses = self.compute_losses(DreamBoothBatch(*batch))
            optimizer.step(parameters.compute_gradients(losses.sum()))
            return losses.detach()

        return run_step

    def compute_losses(self, batch: DreamBoothBatch) -> Tensor:
        """Return each identity's total loss, which depends on no other identity's weights."""
        prediction = self.predict_noise(batch)
        losses = compute_denoising_loss(prediction)
        for compute_loss, weight in self._weighted_losses:
            losses = losses + weight * compute_loss(prediction)
        return losses

    def predict_noise(self, batch: DreamBoothBatch) -> StepPrediction:
        """Add noise to the latents of `batch`, run the U-Net, and return everything that the losses read."""
        components = self._components
        alpha_bar = self._alpha_bars[batch.timesteps][..., None, None, None]
        noisy_latents = alpha_bar.sqrt() * batch.clean_latents + (1 - alpha_bar).sqrt() * batch.noise
        context = self._caption_table[batch.caption_indices.flatten()]
        if self._settings.text_encoder:
            context = components.text_encoder(context).last_hidden_state
        unet_inputs = noisy_latents.flatten(0, 1).to(components.dtype).contiguous(memory_format=torch.channels_last)
        predicted_noise = components.unet(unet_inputs, batch.timesteps.flatten(), context.to(components.dtype)).sample

        def compute_face_distance(latents: Tensor) -> Tensor:
            assert self._face_embedder
            return self._face_embedder.compute_distance(latents, batch.mean_embedding)

        return StepPrediction(
            instance_count=self._settings.batch,
            clean_latents=batch.clean_latents,
            noisy_latents=noisy_latents,
            noise=batch.noise,
            predicted_noise=predicted_noise.float().unflatten(0, batch.timesteps.shape),
            alpha_bar=alpha_bar,
            timestep_fraction=batch.timesteps / len(self._alpha_bars),
            negative_latents=self._regularization_means[batch.negative_indices],
            compute_face_distance=compute_face_distance,
        )

    def sample_batch(
        self, identities: Sequence[IdentityTrainingData], generators: Sequence[torch.Generator]
    ) -> DreamBoothBatch:
        """Sample one step's inputs. Each identity uses its entry in `generators`, so the others cannot affect it."""
        samples = [
            self._sample_identity_rows(identity, generator)
            for identity, generator in zip(identities, generators, strict=True)
        ]
        return DreamBoothBatch(*(torch.stack(field) for field in zip(*samples, strict=True)))

    def _sample_identity_rows(self, identity: IdentityTrainingData, generator: torch.Generator) -> DreamBoothBatch:
        """Return one identity's rows, without the identity axis. Reordering the random calls changes the images."""
        settings = self._settings
        timestep_count = len(self._alpha_bars)

        def sample_integers(upper_bound: int, count: int) -> Tensor:
            return torch.randint(upper_bound, (count,), generator=generator)

        def sample_regularization_indices(count: int) -> Tensor:
            if not count or not len(self._regularization_moments):
                return torch.zeros(0, dtype=torch.long)
            return torch.multinomial(self._regularization_weights, count, replacement=True, generator=generator)

        instance_indices = sample_integers(len(identity.latents), settings.batch)
        prior_indices = sample_regularization_indices(settings.batch if settings.losses.prior else 0)
        # Stratified sampling: row i is uniform in the i-th of `settings.batch` equal ranges of timesteps.
        stratum_offsets = torch.arange(settings.batch) * timestep_count
        instance_timesteps = (stratum_offsets + sample_integers(timestep_count, settings.batch)) // settings.batch
        moments = torch.cat([identity.latents[instance_indices], self._regularization_moments[prior_indices]])
        means, deviations = moments.unbind(1)
        clean_latents = means + deviations * torch.randn(means.shape, generator=generator)
        noise = torch.randn(means.shape, generator=generator)
        prior_timesteps = sample_integers(timestep_count, len(prior_indices))
        negative_indices = sample_regularization_indices(_NEGATIVE_COUNT if settings.losses.contrastive else 0)

        instance_captions = self._get_instance_caption_indices(identity, instance_indices)
        return DreamBoothBatch(
            clean_latents=clean_latents,
            noise=noise,
            timesteps=torch.cat([instance_timesteps, prior_timesteps]),
            caption_indices=torch.cat([instance_captions, self._regularization_group_indices[prior_indices]]),
            negative_indices=negative_indices,
            mean_embedding=identity.mean_embedding if self._face_embedder else torch.zeros(0),
        )

    def _get_instance_caption_indices(self, identity: IdentityTrainingData, latent_indices: Tensor) -> Tensor:
        """Return the index in the caption table for each of `latent_indices` into `identity.latents`."""
        caption_indices = torch.full_like(latent_indices, self._first_instance_caption_index)
        if self._settings.age_captions:
            photo_indices = latent_indices // 2
            ages = torch.tensor(identity.ages)[photo_indices].round().clamp(1, MAX_TARGET_AGE).long()
            caption_indices += ages - 1
        return caption_indices


def _list_captions(settings: PersonalizeSettings, regularization_groups: Iterable[str]) -> list[str]:
    """Return the caption of each regularization group, and then the instance captions: one, or one for each age."""
    targets = [AgeTarget()]
    if settings.age_captions:
        targets = [AgeTarget.from_age(age) for age in range(1, MAX_TARGET_AGE + 1)]
    regularization_captions = [prompts.make_regularization_caption(group) for group in regularization_groups]
    return regularization_captions + [prompts.make_instance_prompt(settings, target) for target in targets]


def _create_strategy(components: DiffusionComponents, settings: PersonalizeSettings) -> TuningStrategy:
    """Return the strategy that `settings` select, and cast the U-Net and the text encoder to `components.dtype`."""

    def cast_models() -> None:
        for model in (components.unet, components.text_encoder):
            nn.Module.to(model, components.dtype)

    trained_models = [components.unet, components.text_encoder] if settings.text_encoder else [components.unet]
    if settings.lora_rank:
        cast_models()  # The adapters take the dtype of the models.
        return BatchedLora(trained_models, settings.lora_rank, settings.lora_layers)
    strategy = FullFinetuning(trained_models, components.dtype)  # It copies the weights while they are float32.
    cast_models()
    return strategy
