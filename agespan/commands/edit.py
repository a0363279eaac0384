"""`agespan edit`: change the age of the head in one photo, and preserve the rest."""

from collections.abc import Sequence

from agespan.common.storage.paths import PathLikeOrUrl
from agespan.config.recipe import Overrides, load_recipe
from agespan.synth.backends.editing.photo_editing import check_ages, edit_photo, select_editing_engine
from agespan.synth.backends.editing.photo_files import EditInputs, EditOutputs
from agespan.synth.results import EditResult, MeasuredEdit
from agespan.synth.worker.safety import load_safety_checker

_WARNING_AGE_ERROR_YEARS = 15


def edit(
    photo: PathLikeOrUrl,
    out: PathLikeOrUrl,
    *,
    ages: Sequence[int],
    preserve: str | tuple[float, float] | None = None,
    editor: PathLikeOrUrl | None = None,
    own_age: float | None = None,
    mask: PathLikeOrUrl | None = None,
    save_mask: PathLikeOrUrl | None = None,
    recipe: PathLikeOrUrl = "paper",
    overrides: Overrides | None = None,
    overwrite: bool = False,
) -> EditResult:
    """Edit the face in `photo` to each of `ages`, and write the results side by side.

    Args:
        photo: An image with exactly one face.
        out: The .png, .jpg or .webp file to write.
        ages: The target ages, as integers from 1 to 100.
        preserve: How much structure to keep: "high", "custom", "low" or blur sigmas (σm, σg). Sets `edit.preserve`.
        editor: A directory that `train_editor` wrote. Its network then edits, instead of the diffusion model.
        own_age: The age in `photo`. By default it is estimated.
        mask: An image of the photo's size that is white where it may change. By default it is computed.
        save_mask: An image file to which to write the mask that was applied.
        recipe: The name of a preset, or a YAML file.
        overrides: Recipe values by dotted key, such as `{"edit.steps": 20}`.
        overwrite: Whether to replace output files that have other pixels.

    Returns:
        The paths `out` and `mask`, the `engine`, the sigmas in `preserve`, the source's `own_age`, the target and the
        measured age of each of the `edits`, and `warnings` about those that differ by more than 15 years.

    Raises:
        InputError: An argument, file or model is invalid, `photo` does not have one face, or an output file exists.
        WorkError: An edit is unsafe or not finite, or a file cannot be written.
    """
    all_overrides = dict(overrides or {})
    if preserve is not None:
        all_overrides["edit.preserve"] = preserve
    if editor is not None:
        all_overrides |= {"models.editor": editor, "engine": "network"}
    settings = select_editing_engine(load_recipe(recipe, all_overrides))
    check_ages(ages, own_age)
    inputs = EditInputs.from_locations(photo, mask)
    outputs = EditOutputs(inputs, out, save_mask, edit_count=len(ages), overwrite=overwrite)

    edited_photo = edit_photo(inputs, ages, own_age, settings, load_safety_checker)
    outputs.write_images(edited_photo.images, edited_photo.mask)

    age_pairs = list(zip(ages, edited_photo.measured_ages, strict=True))
    return EditResult(
        out=str(outputs.strip_file.path),
        mask=str(outputs.mask_file.path) if outputs.mask_file else None,
        engine=settings.engine,
        preserve=list(settings.edit.preserve),
        own_age=round(edited_photo.source_age, 1),
        edits=[MeasuredEdit(age=age, measured_age=round(measured_age, 1)) for age, measured_age in age_pairs],
        warnings=[
            f"The edit to {age} measures {measured_age:.0f}. The engine, or the age estimator, may not know that age."
            for age, measured_age in age_pairs
            if abs(measured_age - age) > _WARNING_AGE_ERROR_YEARS
        ],
    )
