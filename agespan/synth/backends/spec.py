"""What the driver and the reports know about a backend. Importing a spec must not import torch."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

from agespan.config.recipe import Recipe
from agespan.manifests.age_groups import AgeGroup, AgeTarget
from agespan.manifests.schema import ManifestRow
from agespan.synth.jobs import IdentityJob
from agespan.weights import resolver

if TYPE_CHECKING:
    from agespan.synth.backends.base import Backend, BackendContext

# The face analysis and dataset metrics of every build use these, where the recipe names them.
_COMMON_MODEL_ROLES = frozenset({"detector", "matcher", "gate_matcher", "age", "sex", *resolver.METRIC_MODEL_ROLES})

AGE_SELECTION_NOTE = "The age estimator also guided, corrected or gated these images, so their age MAE is optimistic."


class CostEstimate(NamedTuple):
    """The compute time of a backend, in seconds of one GPU or of one CPU core."""

    identity_seconds: float
    """For training or encoding one identity."""
    image_seconds: float


class BackendSpec(ABC):
    """Describes one value of the recipe key `engine`. The defaults suit a backend that samples `models.generator`."""

    model_roles: frozenset[str] = frozenset({"generator"})
    """The keys of `models` that it uses beside the common ones."""

    exclusive_setting_prefixes: tuple[str, ...] = ()
    """Recipe keys that are left out of the fingerprint of every backend that does not list them."""

    gpu_cost_basis: str
    """What `estimate_gpu_cost` covers, for `--dry-run`."""

    @abstractmethod
    def load_backend(self, context: BackendContext) -> Backend:
        """Load its models on a worker. Import the backend's module inside this method, since it needs torch."""

    @abstractmethod
    def uses_loss_matcher(self, recipe: Recipe) -> bool:
        """Return whether a matcher guides its training or sampling."""

    @abstractmethod
    def fill_sample_row(
        self, recipe: Recipe, job: IdentityJob, row: ManifestRow, target: AgeTarget, sample_index: int
    ) -> ManifestRow:
        """Return `row` with the backend's manifest fields, for the sample at `sample_index` of `target`."""

    @abstractmethod
    def estimate_gpu_cost(self, recipe: Recipe) -> CostEstimate:
        """Estimate its time on an H100 with full-size models."""

    @abstractmethod
    def estimate_cpu_cost(self, recipe: Recipe) -> CostEstimate:
        """Estimate its time on one core with the recipe's models, face analysis included."""

    def get_model_sources(self, recipe: Recipe) -> dict[str, str]:
        """Return the source of each model that a build needs, by role. Resolving one may add a safety checker."""
        roles = _COMMON_MODEL_ROLES | self.model_roles
        if "quality" in recipe.gates:
            roles |= {"quality"}
        sources = {role: settings.source for role, settings in recipe.models if settings and role in roles}
        if self.uses_loss_matcher(recipe):
            sources["loss_matcher"] = (recipe.models.loss_matcher or recipe.models.matcher).source
        return sources

    def get_regularization_groups(self, recipe: Recipe) -> tuple[AgeGroup, ...]:
        """Return the age groups of the regularization set. The user's photos also calibrate the age error."""
        return recipe.regularization_groups if recipe.regularization.source else ()

    def get_max_identities_per_batch(self, recipe: Recipe, use_gpu: bool) -> int:
        """Return how many identities it can prepare together. The driver sends workers that many jobs per call."""
        return recipe.personalize.get_max_identities_per_batch(use_gpu)

    def count_training_steps(self, recipe: Recipe) -> int:
        """Return the optimizer steps for each identity."""
        return 0

    def estimate_adapter_bytes(self, recipe: Recipe) -> int:
        """Estimate what `personalize.save_adapters` stores for each identity."""
        return 0

    def read_resolution(self, recipe: Recipe) -> int:
        """Return the side length of its images in pixels, without a download."""
        return resolver.read_generator_resolution(recipe.models.generator.source)

    def is_full_size(self, recipe: Recipe) -> bool:
        """Return whether its model is so large that a CPU is used only on request."""
        return resolver.is_full_size_generator(recipe.models.generator.source)

    def check_target_ages(self, models: Mapping[str, resolver.LocalModel], ages: Iterable[float], option: str) -> None:
        """Raise InputError if its `models` cannot generate one of `ages`, which `option` requested."""
        return

    def check_held_out_jobs(self, models: Mapping[str, resolver.LocalModel], jobs: Iterable[IdentityJob]) -> None:
        """Raise InputError if its `models` were trained on a gallery photo of the validation and test `jobs`."""
        return

    def get_dataset_notice(self, stored_recipe: Mapping[str, Any]) -> str | None:
        """Return a sentence for dataset cards on how its images relate to the source photos."""
        return None

    def list_age_bias_notes(self, stored_recipe: Mapping[str, Any]) -> list[str]:
        """Return a sentence for each way in which the age estimator influenced the images that it measures."""
        return [AGE_SELECTION_NOTE] if "age" in stored_recipe["gates"] else []
