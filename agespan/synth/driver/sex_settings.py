"""Let a stored dataset keep the sex model and the gate `sex` that it was begun with, or their absence.

The defaults of both depend on the version and on `models.age`, but the command that began a dataset must resume it.
"""

import logging
from collections.abc import Callable, Sequence
from dataclasses import replace

from agespan.config.models import SexSettings
from agespan.config.recipe import Recipe, get_default_gates
from agespan.config.variants import Variant
from agespan.manifests.dataset import Dataset
from agespan.manifests.schema import DatasetInfo

log = logging.getLogger(__name__)


def adopt_stored_sex_settings(recipe: Recipe, dataset: Dataset) -> Recipe:
    """Return `recipe` with the sex settings of `dataset`, unless it lists the gate.

    An unlabelled dataset stays unlabelled, so that no report covers only its newer identities.
    """
    if _lists_sex_gate(recipe) or not dataset.info_path.exists():
        return recipe
    stored = dataset.read_info()
    return _replace_sex_settings(
        recipe, _select_sex_model(recipe, stored), include_gate="sex" in stored.recipe["gates"]
    )


def log_unused_sex_model(requested: Recipe, adopted: Recipe, dataset: Dataset) -> None:
    """Log a warning if `requested` sets `models.sex`, and `adopted` has none."""
    if _names_sex_model(requested) and not adopted.models.sex:
        log.warning("%s was begun without a sex model, so resuming it does not use models.sex.", dataset.root)


def adopt_stored_variant_settings(
    variants: Sequence[Variant], get_dataset: Callable[[Variant], Dataset]
) -> list[Variant]:
    """Return `variants` without their default sex settings if any was begun so, which keeps all of them comparable.

    `get_dataset` returns the directory of a variant, whose name depends on its settings.
    """
    unlabelled_variants = [replace(variant, recipe=_remove_default_sex_model(variant.recipe)) for variant in variants]
    for variant, unlabelled_variant in zip(variants, unlabelled_variants, strict=True):
        if unlabelled_variant != variant and get_dataset(unlabelled_variant).info_path.exists():
            return unlabelled_variants
    return list(variants)


def _lists_sex_gate(recipe: Recipe) -> bool:
    return "gates" in recipe.model_fields_set and "sex" in recipe.gates


def _names_sex_model(recipe: Recipe) -> bool:
    return "sex" in recipe.models.model_fields_set and recipe.models.sex is not None


def _select_sex_model(recipe: Recipe, stored: DatasetInfo) -> SexSettings | None:
    """Return the sex model with which `recipe` resumes the dataset `stored`."""
    if "sex" not in stored.models:
        return None
    was_age_estimator = stored.models["sex"].sha256 == stored.models["age"].sha256
    if was_age_estimator and "sex" not in recipe.models.model_fields_set:
        return SexSettings(source=recipe.models.age.source)  # The file may have moved.
    return recipe.models.sex


def _remove_default_sex_model(recipe: Recipe) -> Recipe:
    if _lists_sex_gate(recipe) or _names_sex_model(recipe):
        return recipe
    return _replace_sex_settings(recipe, None, include_gate=False)


def _replace_sex_settings(recipe: Recipe, sex_model: SexSettings | None, *, include_gate: bool) -> Recipe:
    """Return `recipe` with `sex_model`. `include_gate` applies only to the default `gates`."""
    gates = recipe.gates
    if "gates" not in recipe.model_fields_set:
        gates = get_default_gates(include_sex=include_gate and sex_model is not None)
    models = recipe.models.model_copy(update={"sex": sex_model})
    return recipe.model_copy(update={"models": models, "gates": gates})
