"""`agespan build`: create or resume a dataset."""

from contextlib import ExitStack
from typing import Literal, overload

from agespan.common.storage.files import resolve_output_directory
from agespan.common.storage.paths import PathLikeOrUrl
from agespan.config.recipe import Overrides, load_recipe
from agespan.reports.build_report import write_build_report
from agespan.synth.driver.builder import DatasetBuilder
from agespan.synth.results import BuildEstimate, BuildResult


@overload
def build(
    photos: PathLikeOrUrl,
    out: PathLikeOrUrl,
    *,
    recipe: PathLikeOrUrl = ...,
    overrides: Overrides | None = ...,
    dry_run: Literal[False] = ...,
    overwrite: bool = ...,
) -> BuildResult: ...
@overload
def build(
    photos: PathLikeOrUrl,
    out: PathLikeOrUrl,
    *,
    recipe: PathLikeOrUrl = ...,
    overrides: Overrides | None = ...,
    dry_run: Literal[True],
    overwrite: bool = ...,
) -> BuildEstimate: ...
def build(
    photos: PathLikeOrUrl,
    out: PathLikeOrUrl,
    *,
    recipe: PathLikeOrUrl = "paper",
    overrides: Overrides | None = None,
    dry_run: bool = False,
    overwrite: bool = False,
) -> BuildResult | BuildEstimate:
    """Build an age-labelled dataset from photos. Repeating the call resumes it, or adds identities or images.

    Args:
        photos: The directory, table or RecordIO file of the photo collection.
        out: The dataset's directory or URL.
        recipe: A preset's name, or a YAML file.
        overrides: Recipe values by dotted key, such as `{"sample.keep": 2}`.
        dry_run: Only estimate the work. Nothing is downloaded or written.
        overwrite: Replace a dataset of another recipe, and remove identities that `photos` no longer has.

    Returns:
        The dataset's counts, yields and metrics, or with `dry_run` the estimate. Identities whose job failed are
        listed under `failed`, and raise no error.

    Raises:
        InputError: The photos, the recipe, a model or `out` cannot be used.
        WorkError: The build stopped. Finished identities are kept.
    """
    output_directory = resolve_output_directory(out)
    with ExitStack() as cleanup:
        builder = DatasetBuilder(photos, output_directory, load_recipe(recipe, overrides), cleanup, overwrite=overwrite)
        if dry_run:
            builder.collection.log_summary()
            return builder.estimate_work()
        models = builder.resolve_models()
        plan = builder.plan_jobs(models)
        return builder.generate_dataset(plan, write_build_report)
