"""Decide whether a requested recipe resumes, extends or replaces a stored dataset."""

from agespan.common.errors import InputError
from agespan.config.recipe import Recipe
from agespan.manifests.dataset import Dataset
from agespan.manifests.schema import DatasetInfo
from agespan.synth.driver import image_settings
from agespan.synth.driver.extension import RecipeHistory, plan_extension
from agespan.synth.driver.sex_settings import adopt_stored_sex_settings, log_unused_sex_model


def resolve_recipe(dataset: Dataset, requested: Recipe, *, overwrite: bool) -> RecipeHistory | None:
    """Return `requested` with the stored values that it needs to begin, resume or extend `dataset`.

    If it can do none of these, raise InputError or, with `overwrite`, return None. Model hashes are not compared.
    """
    try:
        history = plan_extension(dataset, adopt_stored_sex_settings(requested, dataset), overwrite=overwrite)
        dumped_recipe = image_settings.dump_shareable_recipe(history.recipe)
        expected = DatasetInfo(recipe=dumped_recipe, earlier_recipes=history.earlier_recipes, models={})
        image_settings.check_dataset_directory(dataset, expected)
    except InputError:
        if not overwrite:
            raise
        return None
    log_unused_sex_model(requested, history.recipe, dataset)
    return history
