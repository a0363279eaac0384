"""The commands that edit the age in a photo, and train an editor."""

from collections.abc import Callable
from typing import Annotated

import typer

import agespan
from agespan.cli.options import (
    AlignedOption,
    IdentityCountOption,
    JsonOption,
    LayoutOption,
    OptionalRecipeOption,
    OutputOption,
    OverridesOption,
    OverwriteOption,
    RecipeOption,
    collect_overrides,
)
from agespan.cli.output import print_result_and_exit, redirect_progress


def edit(
    photo: Annotated[str, typer.Argument(metavar="PHOTO", help="A photo with one face.")],
    ages: Annotated[
        list[int], typer.Option("--age", metavar="N", help="The target age in years. Repeat it for a strip.")
    ],
    out: Annotated[str, typer.Option(metavar="FILE", help="The output: a .png, .jpg or .webp file.")],
    preserve: Annotated[
        str | None,
        typer.Option(
            metavar="PRESET", help="Structure to keep: high, custom (the default), low, or σm,σg such as 8,1.8."
        ),
    ] = None,
    editor: Annotated[
        str | None, typer.Option(metavar="DIR", help="Use a network from train-editor, instead of diffusion.")
    ] = None,
    own_age: Annotated[float | None, typer.Option(help="The age in the photo. By default it is estimated.")] = None,
    mask: Annotated[
        str | None, typer.Option(metavar="FILE", help="A mask that is white where the edit may change most.")
    ] = None,
    save_mask: Annotated[str | None, typer.Option(metavar="FILE", help="Also write the mask.")] = None,
    recipe: RecipeOption = "paper",
    set_options: OverridesOption = None,
    aligned: AlignedOption = False,
    overwrite: OverwriteOption = False,
    as_json: JsonOption = False,
) -> None:
    """Age the head in one photo, and keep its pose and background."""
    from agespan.reports.terminal.editing import print_edit_result

    with redirect_progress():
        result = agespan.edit(
            photo,
            out,
            ages=ages,
            preserve=preserve,
            editor=editor,
            own_age=own_age,
            mask=mask,
            save_mask=save_mask,
            recipe=recipe,
            overrides=collect_overrides(set_options, aligned=aligned),
            overwrite=overwrite,
        )
    print_result_and_exit(result, print_edit_result, as_json)


def train_editor(
    source: Annotated[str, typer.Argument(metavar="SOURCE", help="A dataset, or photos with ages.")],
    out: OutputOption,
    recipe: OptionalRecipeOption = None,
    set_options: OverridesOption = None,
    people: IdentityCountOption = None,
    layout: LayoutOption = None,
    aligned: AlignedOption = False,
    overwrite: OverwriteOption = False,
    as_json: JsonOption = False,
) -> None:
    """Train a CUSP network, which edits a photo in one forward pass."""
    from agespan.reports.terminal.editing import print_train_editor_result

    with redirect_progress():
        overrides = collect_overrides(set_options, people, layout=layout, aligned=aligned)
        result = agespan.train_editor(source, out, recipe=recipe, overrides=overrides, overwrite=overwrite)
    print_result_and_exit(result, print_train_editor_result, as_json)


COMMANDS: list[Callable[..., None]] = [edit, train_editor]
