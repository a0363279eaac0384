"""The recipe arguments that identify a command line."""

from pathlib import Path
from typing import Any

from agespan.common.storage.paths import PathLikeOrUrl, resolve_path
from agespan.config.recipe import PRESETS, Overrides

# Overrides that select hardware. A command that differs only in these is a repetition.
_HARDWARE_KEYS = ("workers", "device", "compile", "cluster")


def get_recipe_arguments(recipe: PathLikeOrUrl | None, overrides: Overrides | None) -> dict[str, Any]:
    """Return `--recipe` and `--set` as arguments for an OutputGuard."""
    arguments: dict[str, Any] = {"recipe": recipe}
    if recipe is not None and str(recipe) not in PRESETS:
        arguments["recipe"] = resolve_path(recipe)
    for key, value in (overrides or {}).items():
        if key.partition(".")[0] not in _HARDWARE_KEYS:
            arguments[f"--set {key}"] = str(value) if isinstance(value, Path) else value
    return arguments
