"""The commands that build a dataset."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Annotated

import typer

import agespan
from agespan.cli.options import (
    AlignedOption,
    BreakdownOption,
    DatasetArgument,
    IdentityCountOption,
    JsonOption,
    LayoutOption,
    MinPhotosOption,
    OutputOption,
    OverridesOption,
    OverwriteOption,
    PhotosArgument,
    RecipeOption,
    collect_overrides,
)
from agespan.cli.output import print_result_and_exit, redirect_progress

if TYPE_CHECKING:
    from agespan.commands.run import RunResult


def demo(
    out: OutputOption,
    set_options: OverridesOption = None,
    overwrite: OverwriteOption = False,
    as_json: JsonOption = False,
) -> None:
    """Run the whole pipeline offline, on drawn faces and tiny bundled models."""
    with redirect_progress():
        result = agespan.demo(out, overrides=collect_overrides(set_options), overwrite=overwrite)
    print_result_and_exit(result, _print_run_result, as_json, succeeded=not result["build"]["failed"])


def run(
    photos: PhotosArgument,
    out: OutputOption,
    recipe: RecipeOption = "paper",
    set_options: OverridesOption = None,
    people: IdentityCountOption = None,
    min_photos: MinPhotosOption = None,
    layout: LayoutOption = None,
    aligned: AlignedOption = False,
    breakdown: BreakdownOption = None,
    overwrite: OverwriteOption = False,
    as_json: JsonOption = False,
) -> None:
    """Build a dataset in DIR/dataset, audit it, and fine-tune a matcher in DIR/finetune."""
    with redirect_progress():
        result = agespan.run(
            photos,
            out,
            recipe=recipe,
            overrides=collect_overrides(set_options, people, min_photos, layout, aligned),
            breakdown=breakdown or [],
            overwrite=overwrite,
        )
    print_result_and_exit(result, _print_run_result, as_json, succeeded=not result["build"]["failed"])


def inspect(
    photos: PhotosArgument,
    recipe: RecipeOption = "paper",
    set_options: OverridesOption = None,
    people: IdentityCountOption = None,
    min_photos: MinPhotosOption = None,
    layout: LayoutOption = None,
    deep: Annotated[bool, typer.Option("--deep", help="Decode each photo, not only its header.")] = False,
    as_json: JsonOption = False,
) -> None:
    """List what a build would read and skip. Loads no model."""
    from agespan.reports.terminal.building import print_inspect_result

    with redirect_progress():
        result = agespan.inspect(
            photos, recipe=recipe, overrides=collect_overrides(set_options, people, min_photos, layout), deep=deep
        )
    print_result_and_exit(result, print_inspect_result, as_json)


def build(
    photos: PhotosArgument,
    out: OutputOption,
    recipe: RecipeOption = "paper",
    set_options: OverridesOption = None,
    people: IdentityCountOption = None,
    min_photos: MinPhotosOption = None,
    layout: LayoutOption = None,
    aligned: AlignedOption = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only print the settings and estimate the work.")] = False,
    overwrite: OverwriteOption = False,
    as_json: JsonOption = False,
) -> None:
    """Build or resume a dataset."""
    from agespan.reports.terminal.building import print_build_estimate, print_build_result

    overrides = collect_overrides(set_options, people, min_photos, layout, aligned)
    if dry_run:
        with redirect_progress():
            estimate = agespan.build(photos, out, recipe=recipe, overrides=overrides, dry_run=True, overwrite=overwrite)
        print_result_and_exit(estimate, print_build_estimate, as_json)
    else:
        with redirect_progress():
            result = agespan.build(photos, out, recipe=recipe, overrides=overrides, overwrite=overwrite)
        print_result_and_exit(result, print_build_result, as_json, succeeded=not result["failed"])


def status(dataset: DatasetArgument, as_json: JsonOption = False) -> None:
    """Show the progress of a build, from any machine."""
    from agespan.reports.terminal.building import print_status_result

    with redirect_progress():
        result = agespan.status(dataset)
    print_result_and_exit(result, print_status_result, as_json)


def compare(
    photos: PhotosArgument,
    out: OutputOption,
    vary: Annotated[list[str] | None, typer.Option(metavar="KEY=A,B", help="Try each value. Repeatable.")] = None,
    variants: Annotated[
        str | None,
        typer.Option(
            metavar="NAME_OR_FILE",
            help="An example (losses, weights, tokens, photos, steps, generators, ours, sampling, engines, "
            "preservation) or a YAML file.",
        ),
    ] = None,
    recipe: RecipeOption = "paper",
    set_options: OverridesOption = None,
    people: Annotated[int | None, typer.Option(help="The number of identities; 8 by default.")] = None,
    min_photos: MinPhotosOption = None,
    layout: LayoutOption = None,
    aligned: AlignedOption = False,
    overwrite: OverwriteOption = False,
    as_json: JsonOption = False,
) -> None:
    """Build several recipes on the same few identities, and plot identity error against age span."""
    from agespan.config.variants import parse_vary_options
    from agespan.reports.terminal.building import print_compare_result

    overrides = collect_overrides(set_options, people, min_photos, layout, aligned)
    values_by_key = parse_vary_options(vary or [])
    with redirect_progress():
        result = agespan.compare(
            photos, out, vary=values_by_key, variants=variants, recipe=recipe, overrides=overrides, overwrite=overwrite
        )
    has_failure = any(variant["failed"] for variant in result["variants"])
    print_result_and_exit(result, print_compare_result, as_json, succeeded=not has_failure)


def models(
    recipe: RecipeOption = "paper",
    set_options: OverridesOption = None,
    download: Annotated[bool, typer.Option("--download", help="Download the models that are not cached.")] = False,
    as_json: JsonOption = False,
) -> None:
    """List and check a recipe's models, with their terms, hashes and devices."""
    from agespan.reports.terminal.building import print_models_result

    with redirect_progress():
        result = agespan.models(recipe=recipe, overrides=collect_overrides(set_options), download=download)
    print_result_and_exit(result, print_models_result, as_json, succeeded=result["ok"])


def _print_run_result(result: RunResult) -> None:
    from agespan.reports.terminal import building, datasets, matchers

    building.print_build_result(result["build"])
    datasets.print_audit_result(result["audit"])
    matchers.print_finetune_result(result["finetune"])


COMMANDS: list[Callable[..., None]] = [demo, run, inspect, build, status, compare, models]
