"""Sample the base model and tuned identities, in batches that fit in GPU memory."""

from collections.abc import Iterator, Sequence
from functools import cached_property, partial
from itertools import batched

import torch
from torch import Tensor

from agespan.biometrics.age_network import AgeNetwork
from agespan.common.batches import get_balanced_batch_size
from agespan.config.synthesis import SampleSettings
from agespan.synth.backends.dreambooth.batch_trainer import TunedIdentity
from agespan.synth.backends.stable_diffusion.denoiser import Denoiser
from agespan.synth.backends.stable_diffusion.latent_embedder import LatentFaceEmbedder
from agespan.synth.backends.stable_diffusion.pipeline import DiffusionComponents, get_repeated_blocks
from agespan.synth.backends.stable_diffusion.refinement import AgeInterval, LatentRefiner
from agespan.synth.backends.stable_diffusion.sampler import Sampler, SampleRequest
from agespan.torch_utils.execution import StageRunner
from agespan.torch_utils.memory import MemoryBudget


class BatchSampler:
    """Runs a `Sampler` within a memory budget, as the stage `sampling` of a `StageRunner`.

    It yields batches of RGB frames in about [−1, 1], on the device of the models.
    """

    def __init__(
        self,
        components: DiffusionComponents,
        settings: SampleSettings,
        budget: MemoryBudget,
        runner: StageRunner,
        face_embedder: LatentFaceEmbedder | None = None,
        age_network: AgeNetwork | None = None,
    ) -> None:
        """Copy the models of `components`, which no trainer may have changed yet."""
        self._components = components
        self._settings = settings
        self._budget = budget
        self._runner = runner
        self._face_embedder = face_embedder
        self._age_network = age_network
        self._tuned_denoiser = Denoiser(components)
        self._base_denoiser = Denoiser(components) if settings.steering or settings.tuning_scale < 1 else None
        self._loaded_identity: TunedIdentity | None = None
        self._is_compiled = False

    def compile_models(self) -> None:
        """Compile the denoisers and the decoder, for every batch size. A repeated call has no effect."""
        if self._is_compiled:
            return
        self._is_compiled = True
        modules = [self._components.vae.decoder, *get_repeated_blocks(self._tuned_denoiser.unet)]
        if self._base_denoiser:
            modules += get_repeated_blocks(self._base_denoiser.unet)
        self._runner.compile_modules(modules, dynamic_batch=True)

    def generate_class_images(self, settings: SampleSettings, requests: Sequence[SampleRequest]) -> Iterator[Tensor]:
        """Yield the base model's frames for `requests`. Call it before any `generate_identity_images`."""
        assert self._loaded_identity is None, "The denoiser no longer has the base weights."
        return self._generate_batches(Sampler(self._tuned_denoiser, settings), requests, self._max_batch_size)

    def generate_identity_images(self, identity: TunedIdentity, requests: Sequence[SampleRequest]) -> Iterator[Tensor]:
        """Load the weights of `identity`, and yield its frames for `requests`."""
        if identity is not self._loaded_identity:
            weights = identity.get_weights()
            if self._base_denoiser and self._settings.tuning_scale < 1:
                weights = self._base_denoiser.interpolate_weights(weights, self._settings.tuning_scale)
            self._tuned_denoiser.load_weights(weights)
            self._loaded_identity = identity
        start_latents = select_start_latents(identity.training_data.latents[:, 0], self._settings)
        sampler = self._create_sampler(self._settings, start_latents, identity.training_data.mean_embedding)
        batch_size = get_balanced_batch_size(self._settings.image_counts_by_split["train"], self._max_batch_size)
        return self._generate_batches(sampler, requests, batch_size)

    def _generate_batches(
        self, sampler: Sampler, requests: Sequence[SampleRequest], batch_size: int
    ) -> Iterator[Tensor]:
        for batch in batched(requests, batch_size):
            generate_frames = partial(sampler.generate_frames, batch)
            yield self._runner.run_stage("sampling", generate_frames, autotune=len(batch) == batch_size)

    def _create_sampler(
        self, settings: SampleSettings, start_latents: Tensor | None, mean_embedding: Tensor
    ) -> Sampler:
        """Return a sampler for the identity with `start_latents` and `mean_embedding`."""
        compute_distance = None
        if self._face_embedder:
            device_embedding = mean_embedding.to(self._components.device)
            compute_distance = partial(self._face_embedder.compute_distance, mean_embedding=device_embedding)
        refiner = None
        if settings.refinement.steps:
            refiner = LatentRefiner(self._components, settings.refinement, self._age_network, compute_distance)
        return Sampler(self._tuned_denoiser, settings, self._base_denoiser, start_latents, compute_distance, refiner)

    @cached_property
    def _max_batch_size(self) -> int:
        """The largest batch that fits the budget, measured on first use beside whatever is allocated then.

        The trial is one denoising step and the decoding, with the recipe's steering, identity guidance and refinement.
        """
        device = self._components.device
        refinement = self._settings.refinement
        trial_refinement = refinement.model_copy(update={"steps": min(refinement.steps, 1)})
        settings = self._settings.model_copy(update={"steps": 1, "refinement": trial_refinement})
        sampler = self._create_sampler(settings, None, torch.zeros(1))
        request = SampleRequest("", 0, steering_strength=1, age_interval=AgeInterval(0, 0))

        def run_trial(batch_size: int) -> None:
            sampler.generate_frames([request] * batch_size)

        return self._budget.estimate_batch_size(
            run_trial, self._settings.get_max_batch_size(device.type == "cuda"), device
        )


def select_start_latents(photo_latents: Tensor, settings: SampleSettings) -> Tensor:
    """Return the latents for `settings.head_start`, from `photo_latents`, in which each mirror image follows its photo.

    Consecutive results are different photos where possible, since those differ more than a photo and its mirror image.
    """
    if settings.head_start_from == "mean":
        return photo_latents.mean(0, keepdim=True)
    return torch.cat([photo_latents[0::2], photo_latents[1::2]])
