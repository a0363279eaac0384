"""`agespan models`: check each model of a recipe."""

from agespan.common.storage.paths import PathLikeOrUrl
from agespan.config.recipe import Overrides, load_recipe
from agespan.synth.driver.model_check import check_recipe_models
from agespan.synth.results import ModelsResult


def models(
    *, recipe: PathLikeOrUrl = "paper", overrides: Overrides | None = None, download: bool = False
) -> ModelsResult:
    """Check the models that a recipe needs on this machine.

    Args:
        recipe: A preset's name, or a YAML file.
        overrides: Recipe values by dotted key, such as `{"models.matcher": "matcher.onnx"}`.
        download: Fetch the models that are not cached.

    Returns:
        Each model's source, terms, hash, device and state. `ok` is false if a model is broken, but not if one is
        only not downloaded yet.

    Raises:
        InputError: The recipe cannot be used.
    """
    statuses = check_recipe_models(load_recipe(recipe, overrides), download=download)
    return {"ok": all(status["state"] != "broken" for status in statuses), "models": statuses}
