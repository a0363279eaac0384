"""The spec of the engine `dreambooth`."""

from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any, override

from agespan.config.recipe import Recipe
from agespan.config.synthesis import SampleSettings
from agespan.manifests.age_groups import AgeGroup, AgeTarget
from agespan.manifests.schema import ManifestRow
from agespan.synth.backends.dreambooth import cost
from agespan.synth.backends.spec import AGE_SELECTION_NOTE, BackendSpec, CostEstimate
from agespan.synth.backends.stable_diffusion import prompts
from agespan.synth.jobs import IdentityJob

if TYPE_CHECKING:
    from agespan.synth.backends.base import Backend, BackendContext

# Stable Diffusion 1.5's adapter parameters for each unit of rank, by `personalize.lora_layers`.
_UNET_PARAMETERS_PER_RANK = {"attention": 199_296, "all": 1_002_496}
_TEXT_ENCODER_PARAMETERS_PER_RANK = {"attention": 73_728, "all": 165_888}


class DreamBoothSpec(BackendSpec):
    """Fine-tunes the generator on each identity, and samples it with age prompts."""

    gpu_cost_basis = "training and sampling alone, at Stable Diffusion 1.5's size on an H100; expect more"

    @override
    def load_backend(self, context: BackendContext) -> Backend:
        from agespan.synth.backends.dreambooth.backend import DreamBoothBackend

        return DreamBoothBackend(context, self.get_regularization_groups(context.config.recipe))

    @override
    def uses_loss_matcher(self, recipe: Recipe) -> bool:
        has_biometric_loss = recipe.personalize.steps and recipe.personalize.losses.biometric
        return bool(has_biometric_loss or recipe.sample.identity_guidance or recipe.sample.refinement.uses_matcher)

    @override
    def fill_sample_row(
        self, recipe: Recipe, job: IdentityJob, row: ManifestRow, target: AgeTarget, sample_index: int
    ) -> ManifestRow:
        prompt = prompts.make_instance_prompt(recipe.personalize, target)
        return replace(row, prompt=prompt, personalize_seed=job.derive_identity_seed(recipe.seed))

    @override
    def estimate_gpu_cost(self, recipe: Recipe) -> CostEstimate:
        return cost.estimate_gpu_cost(recipe)

    @override
    def estimate_cpu_cost(self, recipe: Recipe) -> CostEstimate:
        return cost.estimate_cpu_cost(recipe)

    @override
    def get_regularization_groups(self, recipe: Recipe) -> tuple[AgeGroup, ...]:
        losses = recipe.personalize.losses
        if recipe.personalize.steps and (losses.prior or losses.contrastive):
            return recipe.regularization_groups
        return super().get_regularization_groups(recipe)

    @override
    def count_training_steps(self, recipe: Recipe) -> int:
        return recipe.personalize.steps

    @override
    def estimate_adapter_bytes(self, recipe: Recipe) -> int:
        settings = recipe.personalize
        if not (settings.save_adapters and settings.lora_rank and self.is_full_size(recipe)):
            return 0
        parameters_per_rank = _UNET_PARAMETERS_PER_RANK[settings.lora_layers]
        if settings.text_encoder:
            parameters_per_rank += _TEXT_ENCODER_PARAMETERS_PER_RANK[settings.lora_layers]
        bytes_per_parameter = 4 if recipe.device == "cpu" else 2
        return settings.lora_rank * parameters_per_rank * bytes_per_parameter

    @override
    def get_dataset_notice(self, stored_recipe: Mapping[str, Any]) -> str | None:
        if SampleSettings.model_validate(stored_recipe["sample"]).starts_from_photos:
            return "Each was generated from a noised real photo, and may keep its pose, clothes and background."
        return None

    @override
    def list_age_bias_notes(self, stored_recipe: Mapping[str, Any]) -> list[str]:
        sample = SampleSettings.model_validate(stored_recipe["sample"])
        if (sample.corrections and sample.steering) or sample.refinement.uses_age_estimator:
            return [AGE_SELECTION_NOTE]
        return super().list_age_bias_notes(stored_recipe)
