"""The `Backend` of the engine `dreambooth`."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from statistics import fmean
from typing import Any, override

import torch
from numpy.typing import NDArray
from torch import Tensor

from agespan.biometrics.age_network import AgeNetwork
from agespan.biometrics.framing import FRAMINGS
from agespan.common.hashing import derive_seed
from agespan.config.synthesis import DenoisingSettings
from agespan.manifests.images import Pixels
from agespan.manifests.schema import ManifestRow
from agespan.synth.backends.base import Backend, BackendContext, GenerationRequest, IdentityGenerator, IdentityInput
from agespan.synth.backends.dreambooth import cost
from agespan.synth.backends.dreambooth.batch_sampler import BatchSampler
from agespan.synth.backends.dreambooth.batch_trainer import BatchTrainer, TunedIdentity
from agespan.synth.backends.dreambooth.steering import AgeSteering
from agespan.synth.backends.dreambooth.trainer import IdentityTrainingData
from agespan.synth.backends.stable_diffusion import prompts
from agespan.synth.backends.stable_diffusion.latent_embedder import load_face_embedder
from agespan.synth.backends.stable_diffusion.pipeline import load_diffusion_components
from agespan.synth.backends.stable_diffusion.sampler import SampleRequest
from agespan.synth.jobs import Workload, read_regularization
from agespan.torch_utils.execution import StageRunner, should_compile

NON_FINITE_LOSS_REASON = "non-finite loss"


class DreamBoothBackend(Backend):
    """Fine-tunes the generator on batches of identities, and samples each identity with its tuned weights."""

    def __init__(self, context: BackendContext, regularization_groups: Sequence[str]) -> None:
        config = context.config
        self._context = context
        self._config = config
        self._recipe = config.recipe
        self._regularization_groups = regularization_groups
        self._components = load_diffusion_components(config.model_paths, context.device)
        self._face_embedder = load_face_embedder(config.recipe, config.model_paths, self._components)
        self._runner = StageRunner(context.device)
        self.framing = FRAMINGS[config.recipe.models.generator.framing]
        self.frame_size = self._components.resolution
        age_network = None
        if config.recipe.sample.refinement.uses_age_estimator:
            age_network = AgeNetwork.from_settings(config.local_models.age, self.framing, self.frame_size)
            age_network.to(context.device)
        self._sampler = BatchSampler(
            self._components,
            config.recipe.sample,
            context.memory_budget,
            self._runner,
            self._face_embedder,
            age_network,
        )
        self._trainer: BatchTrainer | None = None  # It needs the regularization set, which this backend may generate.

    @override
    def generate_class_images(self, ages: Sequence[int], seeds: Sequence[int]) -> Iterator[Tensor]:
        regularization = self._recipe.regularization
        settings = regularization.to_sample_settings()
        self._maybe_compile_sampler(settings, regularization.per_group * len(self._regularization_groups))
        requests = [
            SampleRequest(prompts.make_portrait_prompt(age), seed) for age, seed in zip(ages, seeds, strict=True)
        ]
        return self._sampler.generate_class_images(settings, requests)

    @override
    def encode_regularization_frames(self, frames: Iterable[Pixels]) -> NDArray[Any]:
        return self._components.encode_images(frames).numpy()

    @override
    def prepare_workload(self, workload: Workload) -> int:
        with self._context.time_stage("warming up"):
            if self._trainer is None:
                self._trainer = self._create_trainer(workload)
                sample = self._recipe.sample
                self._maybe_compile_sampler(sample, workload.identity_count * sample.image_counts_by_split["train"])
        return self._trainer.identities_per_batch

    @override
    def prepare_identities(self, identities: Sequence[IdentityInput]) -> list[IdentityGenerator | str]:
        assert self._trainer, "Call prepare_workload before prepare_identities."
        training_data = [self._encode_identity(identity) for identity in identities]
        tuned_identities = [self._load_identity(*pair) for pair in zip(identities, training_data, strict=True)]
        if untrained_indices := [index for index, tuned in enumerate(tuned_identities) if not tuned]:
            with self._context.time_stage("training"):
                results = self._trainer.train_identities(
                    [training_data[index] for index in untrained_indices],
                    [identities[index].seed for index in untrained_indices],
                    self._context.exclusive_gpu,
                )
            for index, tuned in zip(untrained_indices, results, strict=True):
                tuned_identities[index] = tuned
                self._maybe_save_adapters(identities[index], tuned)
        return [self._create_generator(tuned) if tuned else NON_FINITE_LOSS_REASON for tuned in tuned_identities]

    @override
    def reuse_training(self, identity: IdentityInput, trained_generator: IdentityGenerator) -> IdentityGenerator:
        assert isinstance(trained_generator, DreamBoothIdentityGenerator)
        self._maybe_compile_sampler(self._recipe.sample, self._recipe.sample.image_counts_by_split["train"])
        # The photos are encoded again, since only some recipes compute their embedding.
        tuned = replace(trained_generator.identity, training_data=self._encode_identity(identity))
        self._maybe_save_adapters(identity, tuned)
        return self._create_generator(tuned)

    @override
    def get_execution_paths(self) -> Mapping[str, str]:
        return self._runner.paths

    def _create_trainer(self, workload: Workload) -> BatchTrainer:
        """Read the regularization set and create the trainer, compiled if that saves time for `workload`."""
        config = self._config
        settings = self._recipe.personalize
        regularization_latents = {
            group: torch.from_numpy(read_regularization(config.dataset, group)["latents"])
            for group in self._regularization_groups
        }
        trainer = BatchTrainer(
            self._components,
            settings,
            regularization_latents,
            self._context.memory_budget,
            self._runner,
            self._face_embedder,
            identity_count=min(workload.jobs_per_call, settings.get_max_identities_per_batch(config.use_gpu)),
        )
        saves_time = config.use_gpu and cost.should_compile_training(settings, workload.identity_count)
        if should_compile(self._recipe.compile, saves_time):
            trainer.compile_models()
        return trainer

    def _maybe_compile_sampler(self, settings: DenoisingSettings, image_count: int) -> None:
        """Compile the sampler if the recipe requires that, or if it saves time for `image_count` images."""
        saves_time = self._config.use_gpu and cost.should_compile_sampling(settings, image_count)
        if should_compile(self._recipe.compile, saves_time):
            self._sampler.compile_models()

    def _encode_identity(self, identity: IdentityInput) -> IdentityTrainingData:
        photos = identity.wait_for_source_photos()
        with self._context.time_stage("encoding"):
            latents = self._components.encode_images(photo.face.image for photo in photos)
            ages = [photo.age for photo in photos]
            if not self._face_embedder:
                return IdentityTrainingData(latents, ages)
            mean_embedding = self._face_embedder.compute_mean_embedding([photo.crop for photo in photos])
            return IdentityTrainingData(latents, ages, mean_embedding)

    def _load_identity(self, identity: IdentityInput, training_data: IdentityTrainingData) -> TunedIdentity | None:
        """Return `identity` with its saved adapters, or None if it has no valid ones."""
        assert self._trainer
        adapters = identity.load_adapters() if self._recipe.personalize.lora_rank else None
        return self._trainer.load_identity(training_data, adapters) if adapters else None

    def _maybe_save_adapters(self, identity: IdentityInput, tuned: TunedIdentity | None) -> None:
        if tuned and self._recipe.personalize.save_adapters:
            with self._context.time_stage("storing"):
                identity.save_adapters(tuned.serialize_adapters())

    def _create_generator(self, identity: TunedIdentity) -> IdentityGenerator:
        source_age = fmean(identity.training_data.ages)
        steering = AgeSteering(self._recipe.personalize, self._recipe.sample, source_age)
        return DreamBoothIdentityGenerator(self._context, self._sampler, identity, steering)


@dataclass(frozen=True)
class DreamBoothIdentityGenerator(IdentityGenerator):
    """Samples one tuned identity. A correction repeats the seed with another steering strength."""

    context: BackendContext
    sampler: BatchSampler
    identity: TunedIdentity
    steering: AgeSteering

    @override
    def create_request(self, row: ManifestRow) -> GenerationRequest:
        return GenerationRequest(row, self.steering.compute_initial_strength(row.target))

    @override
    def generate_images(self, requests: Sequence[GenerationRequest]) -> Iterator[Tensor]:
        sample_requests = [self._make_sample_request(*request) for request in requests]
        with self.context.time_stage("sampling"):
            yield from self.sampler.generate_identity_images(self.identity, sample_requests)

    @override
    def correct_request(self, request: GenerationRequest, age_error: float) -> GenerationRequest | None:
        if not self.steering.settings.steering:
            return None
        return GenerationRequest(request.row, self.steering.correct_strength(request.steering, age_error))

    def _make_sample_request(self, row: ManifestRow, strength: float) -> SampleRequest:
        target = row.target
        request = self.steering.make_sample_request(target, row.seed or 0, strength)
        # The images of a target start from consecutive photos. The first depends on the target, to use all photos.
        request = request._replace(start_index=derive_seed(row.personalize_seed, target.name) + row.sample_index)
        if target.age and self.context.config.recipe.models.age.is_age_in_range(target.age):
            return request._replace(age_interval=self.steering.compute_age_interval(target))
        return request
