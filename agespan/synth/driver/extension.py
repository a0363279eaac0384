"""Extend a dataset in place, with a recipe that differs from its own only by higher quotas or further targets."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from agespan.common.storage.output_directory import flatten_mapping
from agespan.common.storage.output_guard import OutputConflictError
from agespan.config.recipe import Recipe
from agespan.config.synthesis import SampleSettings
from agespan.manifests.dataset import Dataset
from agespan.manifests.schema import SPLITS, DatasetInfo, Split
from agespan.synth.backends.registry import get_regularization_groups

_QUOTA_FIELDS = ("keep", "unaged", "ages", "groups", "with_groups")
_EXTENSIBLE_KEYS = (*(f"sample.{name}" for name in _QUOTA_FIELDS), "regularization.groups")
_EXTENSION_RULE = (
    "A build may raise sample.keep and sample.unaged, and add to sample.ages and sample.groups, but removes no image"
)


@dataclass(frozen=True)
class RecipeHistory:
    """The recipe of a build, and the versions of it that its dataset had before."""

    recipe: Recipe
    earlier_recipes: list[dict[str, Any]]
    """As `DatasetInfo.earlier_recipes`."""


def plan_extension(dataset: Dataset, requested: Recipe, *, overwrite: bool) -> RecipeHistory:
    """Return the recipe with which `requested` resumes or extends `dataset`. Only its quotas and targets are checked.

    Raise OutputConflictError if it has fewer images of a target than `dataset`. With `overwrite`, `sample.ages`
    replaces the groups of a dataset that has no exact age, as in a new build.
    """
    if not dataset.info_path.exists():
        return RecipeHistory(requested, [])
    info = dataset.read_info()
    stored = _apply_stored_values(requested, info.recipe)
    sample = requested.sample
    if sample.ages and stored.sample.generates_groups and (stored.sample.ages or not overwrite):
        sample = sample.model_copy(update={"with_groups": True})
    _check_no_images_removed(dataset, stored.sample, sample)

    training_groups = stored.regularization_groups
    if get_regularization_groups(requested) and requested.regularization.groups not in (None, training_groups):
        raise OutputConflictError(
            f"{dataset.root} was made with another recipe (regularization.groups was {list(training_groups)}, not "
            f"{list(requested.regularization_groups)})"
        )
    if all(sample.get_quotas(split) == stored.sample.get_quotas(split) for split in SPLITS):
        return RecipeHistory(stored, info.earlier_recipes)

    regularization = stored.regularization
    if get_regularization_groups(requested) and sample.groups != training_groups:
        regularization = regularization.model_copy(update={"groups": training_groups})
    recipe = requested.model_copy(update={"sample": sample, "regularization": regularization})
    stored_values = dict(flatten_mapping(stored.model_dump(mode="json")))
    return RecipeHistory(recipe, [*info.earlier_recipes, {key: stored_values[key] for key in _EXTENSIBLE_KEYS}])


def list_recipe_versions(info: DatasetInfo) -> list[DatasetInfo]:
    """Return `info` as it was before each extension, oldest first, and then `info` itself."""
    versions = []
    for index, values_by_key in enumerate(info.earlier_recipes):
        recipe = dict(info.recipe)
        for dotted_key, value in values_by_key.items():
            section, _, name = dotted_key.partition(".")
            recipe[section] = {**recipe[section], name: value}
        versions.append(info.model_copy(update={"recipe": recipe, "earlier_recipes": info.earlier_recipes[:index]}))
    return [*versions, info]


def list_image_counts(info: DatasetInfo) -> list[dict[Split, int]]:
    """Return the images per identity under each of `list_recipe_versions`. They determine its shard groups."""
    samples = [SampleSettings.model_validate(version.recipe["sample"]) for version in list_recipe_versions(info)]
    return [sample.image_counts_by_split for sample in samples]


def _apply_stored_values(recipe: Recipe, stored_recipe: Mapping[str, Any]) -> Recipe:
    """Return `recipe` with the values that the dumped `stored_recipe` has for `_EXTENSIBLE_KEYS`."""
    stored_sample = SampleSettings.model_validate(stored_recipe["sample"])
    sample = recipe.sample.model_copy(update={name: getattr(stored_sample, name) for name in _QUOTA_FIELDS})
    stored_groups = stored_recipe["regularization"].get("groups")
    regularization = recipe.regularization.model_copy(update={"groups": stored_groups and tuple(stored_groups)})
    return recipe.model_copy(update={"sample": sample, "regularization": regularization})


def _check_no_images_removed(dataset: Dataset, stored: SampleSettings, requested: SampleSettings) -> None:
    """Raise OutputConflictError, naming the key, unless `requested` has at least every quota of `stored`."""

    def make_error(name: str, stored_value: object, requested_value: object, rule: str) -> OutputConflictError:
        difference = f"sample.{name} was {stored_value}, not {requested_value}"
        return OutputConflictError(f"{dataset.root} was made with another recipe ({difference}). {rule}")

    if requested.keep < stored.keep:
        raise make_error("keep", stored.keep, requested.keep, _EXTENSION_RULE)
    if (requested.unaged or requested.keep) < (stored.unaged or stored.keep):
        raise make_error("unaged", stored.unaged or stored.keep, requested.unaged or requested.keep, _EXTENSION_RULE)
    if not set(stored.ages) <= set(requested.ages):
        raise make_error("ages", list(stored.ages), list(requested.ages), _EXTENSION_RULE)
    if stored.generates_groups and not requested.generates_groups:
        raise make_error("ages", [], list(requested.ages), "Set sample.with_groups=true to keep its groups")
    if stored.generates_groups and not set(stored.groups) <= set(requested.groups):
        raise make_error("groups", list(stored.groups), list(requested.groups), _EXTENSION_RULE)
    if not requested.generates_groups and requested.groups != stored.groups:
        rule = "Set sample.with_groups=true to generate these groups beside sample.ages"
        raise make_error("groups", list(stored.groups), list(requested.groups), rule)
