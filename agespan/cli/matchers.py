"""The commands that train and evaluate matchers."""

from collections.abc import Callable
from typing import Annotated, Literal

import typer

import agespan
from agespan.cli.options import (
    AlignedOption,
    BenchmarksOption,
    BreakdownOption,
    IdentityCountOption,
    JsonOption,
    LayoutOption,
    MinPhotosOption,
    OptionalRecipeOption,
    OutputOption,
    OverridesOption,
    OverwriteOption,
    SourceArgument,
    collect_overrides,
)
from agespan.cli.output import print_result_and_exit, redirect_progress
from agespan.common.storage.strict_yaml import parse_yaml
from agespan.evaluation.statistics.rates import DEFAULT_FMRS


def finetune(
    source: SourceArgument,
    out: OutputOption,
    add: Annotated[
        list[str] | None, typer.Option(metavar="PATH", help="Also train on this dataset or collection. Repeatable.")
    ] = None,
    benchmarks: BenchmarksOption = None,
    controls: Annotated[
        bool, typer.Option("--controls", help="Also train control matchers without aged images.")
    ] = False,
    recipe: OptionalRecipeOption = None,
    set_options: OverridesOption = None,
    people: IdentityCountOption = None,
    min_photos: MinPhotosOption = None,
    layout: LayoutOption = None,
    aligned: AlignedOption = False,
    breakdown: BreakdownOption = None,
    overwrite: OverwriteOption = False,
    as_json: JsonOption = False,
) -> None:
    """Fine-tune a matcher, and report its error rates before and after."""
    from agespan.reports.terminal.matchers import print_finetune_result

    with redirect_progress():
        overrides = collect_overrides(set_options, people, min_photos, layout, aligned)
        result = agespan.finetune(
            source,
            out,
            add=add or [],
            benchmarks=benchmarks or [],
            controls=controls,
            recipe=recipe,
            overrides=overrides,
            breakdown=breakdown or [],
            overwrite=overwrite,
        )
    print_result_and_exit(result, print_finetune_result, as_json)


def evaluate(
    source: Annotated[
        str, typer.Argument(metavar="SOURCE", help="A dataset, photos, a .bin verification set or a pairs.txt.")
    ],
    matchers: Annotated[
        list[str] | None,
        typer.Option(
            "--matcher", metavar="FILE", help="A matcher instead of the recipe's. Repeat it to compare several."
        ),
    ] = None,
    probes: Annotated[str | None, typer.Option(metavar="DIR", help="Another age editor's output.")] = None,
    benchmarks: BenchmarksOption = None,
    split: Annotated[Literal["test", "validation"], typer.Option(help="The split of a dataset to evaluate.")] = "test",
    out: Annotated[str | None, typer.Option(metavar="DIR", help="Write a page with plots there.")] = None,
    scores: Annotated[bool, typer.Option("--scores", help="Also save every pair's score under --out.")] = False,
    recipe: OptionalRecipeOption = None,
    set_options: OverridesOption = None,
    people: IdentityCountOption = None,
    min_photos: MinPhotosOption = None,
    layout: LayoutOption = None,
    aligned: AlignedOption = False,
    breakdown: BreakdownOption = None,
    overwrite: OverwriteOption = False,
    as_json: JsonOption = False,
) -> None:
    """Measure error rates, without training."""
    from agespan.reports.terminal.matchers import print_evaluate_result

    with redirect_progress():
        result = agespan.evaluate(
            source,
            matchers=[parse_yaml(text, "--matcher") if text.startswith("{") else text for text in matchers or []],
            probes=probes,
            benchmarks=benchmarks or [],
            split=split,
            out=out,
            scores=scores,
            recipe=recipe,
            overrides=collect_overrides(set_options, people, min_photos, layout, aligned),
            breakdown=breakdown or [],
            overwrite=overwrite,
        )
    print_result_and_exit(result, print_evaluate_result, as_json)


def metrics(
    genuine: Annotated[str, typer.Argument(metavar="GENUINE", help="The scores of genuine pairs, one on each line.")],
    impostor: Annotated[str, typer.Argument(metavar="IMPOSTOR", help="The scores of impostor pairs.")],
    fmrs: Annotated[list[float] | None, typer.Option("--fmr", help="An FMR (FAR), such as 0.01. Repeatable.")] = None,
    distance: Annotated[
        bool, typer.Option("--distance", help="The scores are distances: lower is more similar.")
    ] = False,
    as_json: JsonOption = False,
) -> None:
    """Compute error rates from two files of scores."""
    from agespan.reports.terminal.matchers import print_metrics_result

    with redirect_progress():
        result = agespan.metrics(genuine, impostor, fmrs=fmrs or DEFAULT_FMRS, distance=distance)
    print_result_and_exit(result, print_metrics_result, as_json)


COMMANDS: list[Callable[..., None]] = [finetune, evaluate, metrics]
