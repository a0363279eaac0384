"""The arguments and options that several commands take."""

from typing import Annotated, Any

import typer

PhotosArgument = Annotated[
    str, typer.Argument(metavar="PHOTOS", help="A directory per identity, a table or a published collection.")
]
DatasetArgument = Annotated[str, typer.Argument(metavar="DATASET", help="A directory that 'agespan build' wrote.")]
OutputOption = Annotated[str, typer.Option(metavar="DIR", help="A path or a URL. Repeating the command resumes.")]
RecipeOption = Annotated[
    str, typer.Option(metavar="NAME_OR_FILE", help="A preset (paper, fast, cusp, figure6, demo) or a YAML file.")
]
OverridesOption = Annotated[
    list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="Override a key of the recipe.")
]
IdentityCountOption = Annotated[int | None, typer.Option(help="Take a seeded subset of this many identities.")]
MinPhotosOption = Annotated[int | None, typer.Option(help="Exclude identities with fewer photos.")]
LayoutOption = Annotated[
    str | None, typer.Option(metavar="NAME", help="Such as folders, agedb or recordio. By default it is detected.")
]
AlignedOption = Annotated[bool, typer.Option("--aligned", help="The photos are ArcFace crops already: skip detection.")]
SourceArgument = Annotated[str, typer.Argument(metavar="SOURCE", help="A dataset, or real photos.")]
OptionalRecipeOption = Annotated[
    str | None, typer.Option(metavar="NAME_OR_FILE", help="The recipe; by default a dataset's own, or paper.")
]
BenchmarksOption = Annotated[
    list[str] | None,
    typer.Option(
        "--benchmark", metavar="PATH", help="Also score a .bin verification set, a pairs.txt or photos. Repeatable."
    ),
]
BreakdownOption = Annotated[
    list[str] | None,
    typer.Option(metavar="COLUMN", help="Break results down by this table column, and show its values. Repeatable."),
]
OverwriteOption = Annotated[
    bool, typer.Option("--overwrite", help="Replace existing files, or the results of a different command line.")
]
JsonOption = Annotated[bool, typer.Option("--json", help="Print one JSON document and nothing else.")]


def collect_overrides(
    set_options: list[str] | None,
    identity_count: int | None = None,
    min_photos: int | None = None,
    layout: str | None = None,
    aligned: bool = False,
) -> dict[str, Any]:
    """Return the recipe overrides from `--set`, and from the options that stand for a key of `photos`."""
    from agespan.config.recipe import parse_overrides

    option_values = {
        "photos.people": identity_count,
        "photos.min_photos": min_photos,
        "photos.layout": layout,
        "photos.aligned": aligned or None,
    }
    overrides = parse_overrides(set_options or [])
    return overrides | {key: value for key, value in option_values.items() if value is not None}
