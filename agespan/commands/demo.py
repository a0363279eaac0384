"""`agespan demo`: `run`, offline, on drawn faces and the bundled models."""

from agespan.commands.run import RunResult, run_recipe
from agespan.common.storage.files import resolve_output_directory
from agespan.common.storage.paths import PathLikeOrUrl
from agespan.config.recipe import Overrides, load_recipe
from agespan.demo_data.collection import write_demo_collection


def demo(out: PathLikeOrUrl, *, overrides: Overrides | None = None, overwrite: bool = False) -> RunResult:
    """Draw cartoon faces in `out/drawings`, and do the work of `run` on them with the bundled models.

    Args:
        out: The output directory or URL.
        overrides: Values of the recipe `demo` by dotted key, such as `{"sample.keep": 2}`.
        overwrite: Replace the results of a different command line.

    Returns:
        The same keys as `run`.

    Raises:
        InputError: `overrides` or `out` cannot be used.
        WorkError: A stage stopped. Finished work is kept.
    """
    output_directory = resolve_output_directory(out)
    recipe = load_recipe("demo", overrides)
    photo_directory = output_directory / "drawings"
    write_demo_collection(photo_directory, overwrite=overwrite)
    return run_recipe(photo_directory, output_directory, recipe, is_demo=True, overwrite=overwrite)
