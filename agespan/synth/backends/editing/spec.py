"""The specs of the engines `diffusion` and `network`, which edit source photos."""

from abc import abstractmethod
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, override

from agespan.common.errors import InputError
from agespan.config.recipe import Recipe
from agespan.manifests.age_groups import AgeTarget
from agespan.manifests.readers.collection import escape_path
from agespan.manifests.schema import ManifestRow
from agespan.synth.backends.editing import cost
from agespan.synth.backends.spec import BackendSpec, CostEstimate
from agespan.synth.jobs import IdentityJob
from agespan.weights import editor_file
from agespan.weights.resolver import LocalModel

if TYPE_CHECKING:
    import torch

    from agespan.synth.backends.base import Backend, BackendContext
    from agespan.synth.backends.editing.engine import EditEngine


class EditingSpec(BackendSpec):
    """The base of the specs whose backend is an `EditingBackend`. They differ in its `EditEngine`."""

    exclusive_setting_prefixes = ("edit.", "models.editor", "models.lpips")
    gpu_cost_basis = "editing alone, at full size on an H100; expect more"

    @abstractmethod
    def load_engine(self, recipe: Recipe, model_paths: Mapping[str, str], device: torch.device) -> EditEngine:
        """Load the engine on `device`. `model_paths` has the local path of each model in use, by role."""

    @override
    def load_backend(self, context: BackendContext) -> Backend:
        from agespan.synth.backends.editing.backend import EditingBackend

        engine = self.load_engine(context.config.recipe, context.config.model_paths, context.device)
        return EditingBackend(context, engine)

    @override
    def get_dataset_notice(self, stored_recipe: Mapping[str, Any]) -> str:
        return "Each is a real photo with its age edited, and keeps that photo's pose, clothes and background."

    @override
    def fill_sample_row(
        self, recipe: Recipe, job: IdentityJob, row: ManifestRow, target: AgeTarget, sample_index: int
    ) -> ManifestRow:
        # Source photos rotate, both within a target and from one target to the next.
        source_count = len(job.source_photos[: recipe.personalize.photos])
        source_index = (recipe.sample.get_target_index(target) + sample_index) % source_count
        return replace(row, kind="edited", source=job.make_row_key("real", source_index))


class DiffusionEditingSpec(EditingSpec):
    """Edits with the generator, without fine-tuning it."""

    model_roles = frozenset({"generator", "lpips"})

    @override
    def load_engine(self, recipe: Recipe, model_paths: Mapping[str, str], device: torch.device) -> EditEngine:
        from agespan.synth.backends.editing.diffusion_engine import DiffusionEngine

        return DiffusionEngine.from_recipe(recipe, model_paths, device)

    @override
    def uses_loss_matcher(self, recipe: Recipe) -> bool:
        return bool(recipe.edit.identity_guidance)

    @override
    def estimate_gpu_cost(self, recipe: Recipe) -> CostEstimate:
        return CostEstimate(0, cost.estimate_diffusion_gpu_seconds(recipe.edit))

    @override
    def estimate_cpu_cost(self, recipe: Recipe) -> CostEstimate:
        return CostEstimate(0, cost.estimate_diffusion_cpu_seconds(recipe))


class NetworkEditingSpec(EditingSpec):
    """Edits with a CUSP network that `agespan train-editor` trained."""

    model_roles = frozenset({"editor", "lpips"})

    @override
    def load_engine(self, recipe: Recipe, model_paths: Mapping[str, str], device: torch.device) -> EditEngine:
        from agespan.synth.backends.editing.network_engine import NetworkEngine

        return NetworkEngine.from_file(Path(model_paths["editor"]), recipe.edit, device)

    @override
    def uses_loss_matcher(self, recipe: Recipe) -> bool:
        return False

    @override
    def estimate_gpu_cost(self, recipe: Recipe) -> CostEstimate:
        return CostEstimate(0, cost.NETWORK_GPU_SECONDS)

    @override
    def estimate_cpu_cost(self, recipe: Recipe) -> CostEstimate:
        return CostEstimate(0, cost.estimate_network_cpu_seconds(recipe))

    @override
    def get_model_sources(self, recipe: Recipe) -> dict[str, str]:
        if not recipe.models.editor:
            raise InputError(
                "The engine 'network' needs a directory that 'agespan train-editor' wrote, in models.editor."
            )
        return super().get_model_sources(recipe)

    @override
    def read_resolution(self, recipe: Recipe) -> int:
        return recipe.editor.size

    @override
    def is_full_size(self, recipe: Recipe) -> bool:
        return False

    @override
    def check_target_ages(self, models: Mapping[str, LocalModel], ages: Iterable[float], option: str) -> None:
        min_age, max_age = editor_file.read_editor_info(models["editor"].path).ages
        for age in ages:
            if not min_age <= age <= max_age:
                raise InputError(f"{option} asks for age {age:g}, and the editor knows only {min_age} to {max_age}.")

    @override
    def check_held_out_jobs(self, models: Mapping[str, LocalModel], jobs: Iterable[IdentityJob]) -> None:
        photos = [photo for job in jobs for photo in job.gallery_photos]
        is_leaked = editor_file.is_in_training_set(models["editor"].path, (photo.pixel_hash for photo in photos))
        if is_leaked.any():
            raise InputError(
                f"The editor trained on {is_leaked.sum()} of the photos that are held out to test its edits, such as "
                f"{escape_path(photos[is_leaked.argmax()].path)}. Train it on other identities, or build without "
                "held-out ones: --set split.test=0 --set split.validation=0."
            )

    @override
    def list_age_bias_notes(self, stored_recipe: Mapping[str, Any]) -> list[str]:
        training_note = (
            "An editor is trained against the age estimator, so its age MAE under that estimator is optimistic."
        )
        return [*super().list_age_bias_notes(stored_recipe), training_note]
