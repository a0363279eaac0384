"""The commands that check, share and correct a dataset."""

from collections.abc import Callable
from typing import Annotated

import typer

import agespan
from agespan.cli.options import (
    DatasetArgument,
    JsonOption,
    OptionalRecipeOption,
    OverridesOption,
    OverwriteOption,
    collect_overrides,
)
from agespan.cli.output import print_result_and_exit, redirect_progress


def audit(
    dataset: DatasetArgument,
    deep: Annotated[bool, typer.Option("--deep", help="Also decode every image and run the models.")] = False,
    against: Annotated[
        list[str] | None,
        typer.Option(metavar="PHOTOS", help="Find identities shared with this collection. Repeatable."),
    ] = None,
    out: Annotated[
        str | None, typer.Option(metavar="DIR", help="Write the report there instead of in private/.")
    ] = None,
    recipe: OptionalRecipeOption = None,
    set_options: OverridesOption = None,
    overwrite: OverwriteOption = False,
    as_json: JsonOption = False,
) -> None:
    """Check a dataset's hashes, counts, keys and splits against its manifest."""
    from agespan.reports.terminal.datasets import print_audit_result

    with redirect_progress():
        overrides = collect_overrides(set_options) if set_options else None
        result = agespan.audit(
            dataset, deep=deep, against=against or [], out=out, recipe=recipe, overrides=overrides, overwrite=overwrite
        )
    print_result_and_exit(result, print_audit_result, as_json, succeeded=result["ok"])


def export(
    dataset: DatasetArgument,
    to: Annotated[str, typer.Option(metavar="FORMAT", help="folders, recordio, bin or huggingface.")],
    out: Annotated[str, typer.Option(metavar="DIR", help="An empty directory: a path or a URL.")],
    splits: Annotated[
        list[str] | None,
        typer.Option("--split", metavar="NAME", help="Export this split instead of the format's default. Repeatable."),
    ] = None,
    groups: Annotated[
        list[str] | None,
        typer.Option(
            "--group",
            metavar="NAME",
            help="An age group, or reconstruction for the unaged images. By default every age group. Repeatable.",
        ),
    ] = None,
    real: Annotated[bool, typer.Option("--real", help="Include real photos.")] = False,
    names: Annotated[bool, typer.Option("--names", help="Include the identities' names.")] = False,
    overwrite: OverwriteOption = False,
    as_json: JsonOption = False,
) -> None:
    """Write a dataset's aged images in another tool's format, by default without real photos or names."""
    from agespan.reports.terminal.datasets import print_export_result

    with redirect_progress():
        result = agespan.export(
            dataset, out, to=to, splits=splits or [], groups=groups or [], real=real, names=names, overwrite=overwrite
        )
    print_result_and_exit(result, print_export_result, as_json)


def forget(
    dataset: DatasetArgument,
    name: Annotated[str, typer.Argument(metavar="NAME", help="The identity's name in the photo collection.")],
    as_json: JsonOption = False,
) -> None:
    """Erase one identity, and everything made from it. It cannot be undone."""
    from agespan.reports.terminal.datasets import print_forget_result

    with redirect_progress():
        result = agespan.forget(dataset, name)
    print_result_and_exit(result, print_forget_result, as_json)


def study(
    dataset: DatasetArgument,
    answers: Annotated[
        list[str] | None, typer.Argument(metavar="[ANSWERS]...", help="Answer files, or directories of them, to score.")
    ] = None,
    out: Annotated[
        str | None, typer.Option(metavar="DIR", help="Write the page and its key there instead of in private/study.")
    ] = None,
    versus: Annotated[
        str | None, typer.Option(metavar="DATASET", help="Another dataset of the same identities, to compare with.")
    ] = None,
    questions: Annotated[int, typer.Option(help="The number of questions of each kind.")] = 12,
    anonymous: Annotated[bool, typer.Option("--anonymous", help="Show no real photo and no name.")] = False,
    overwrite: OverwriteOption = False,
    as_json: JsonOption = False,
) -> None:
    """Write a perception study as one offline page, or score the answer files that it saves."""
    from agespan.reports.terminal.datasets import print_study_result

    with redirect_progress():
        result = agespan.study(
            dataset,
            answers=answers or [],
            out=out,
            versus=versus,
            questions=questions,
            anonymous=anonymous,
            overwrite=overwrite,
        )
    print_result_and_exit(result, print_study_result, as_json)


COMMANDS: list[Callable[..., None]] = [audit, export, forget, study]
