"""Read and check the input files of `agespan edit`, and write its output files."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from agespan.common.errors import InputError
from agespan.common.storage.files import wrap_storage_errors, write_bytes
from agespan.common.storage.output_guard import OutputConflictError
from agespan.common.storage.paths import PathLikeOrUrl, StoragePath, resolve_path
from agespan.manifests.image_files import OutputImageFile, read_icc_profile
from agespan.manifests.images import InvalidImageError, Pixels, open_image, read_photo

_STRIP_OPTION = "--out"
_MASK_OPTION = "--save-mask"


@dataclass(frozen=True)
class EditInputs:
    """The photo to edit, and the user's mask of the same size if there is one."""

    photo_path: StoragePath
    photo: Pixels
    mask_path: StoragePath | None = None
    mask: Pixels | None = None

    @classmethod
    def from_locations(cls, photo_location: PathLikeOrUrl, mask_location: PathLikeOrUrl | None) -> Self:
        """Read both files. Raise InputError if one is missing or invalid, or the mask does not suit the photo."""
        photo_path = resolve_path(photo_location)
        photo = _read_image(photo_path)
        if mask_location is None:
            return cls(photo_path, photo)
        mask_path = resolve_path(mask_location)
        mask = _read_image(mask_path)
        _check_mask(mask_path, mask, photo)
        return cls(photo_path, photo, mask_path, mask)


class EditOutputs:
    """The file for the strip of edits, and optionally the file for the mask.

    An image stores no command line, so a repeated command is recognized by its result: without `overwrite`, an existing
    file is accepted only if it already has the new pixels.
    """

    def __init__(
        self,
        inputs: EditInputs,
        strip_location: PathLikeOrUrl,
        mask_location: PathLikeOrUrl | None,
        *,
        edit_count: int,
        overwrite: bool,
    ) -> None:
        """Raise InputError for every conflict that is evident before editing."""
        self._photo_path = inputs.photo_path
        self._overwrite = overwrite
        height, width, _ = inputs.photo.shape
        input_paths = [path for path in (inputs.photo_path, inputs.mask_path) if path is not None]
        self.strip_file = OutputImageFile.from_location(strip_location, edit_count * width, height, input_paths)
        self.mask_file: OutputImageFile | None = None
        self._files_by_option = {_STRIP_OPTION: self.strip_file}
        if mask_location:
            self.mask_file = OutputImageFile.from_location(
                mask_location, width, height, [*input_paths, self.strip_file.path]
            )
            self._files_by_option[_MASK_OPTION] = self.mask_file
        self._check_existing_files(lambda option, file: file.has_expected_header(synthetic=option == _STRIP_OPTION))

    def write_images(self, edits: Sequence[Pixels], mask: Pixels) -> None:
        """Write `edits` side by side, and `mask`. If either file conflicts, raise InputError and write neither."""
        icc_profile = read_icc_profile(self._photo_path)
        contents = {
            _STRIP_OPTION: self.strip_file.encode_pixels(np.hstack(edits), synthetic=True, icc_profile=icc_profile)
        }
        if self.mask_file:
            contents[_MASK_OPTION] = self.mask_file.encode_pixels(mask, synthetic=False)
        self._check_existing_files(lambda option, file: file.has_same_pixels(contents[option]))
        with wrap_storage_errors():
            for option, file in self._files_by_option.items():
                if self._overwrite or not file.path.exists():
                    write_bytes(file.path, contents[option])

    def _check_existing_files(self, matches_result: Callable[[str, OutputImageFile], bool]) -> None:
        """Unless overwriting, raise OutputConflictError for a file that exists and fails `matches_result`."""
        if self._overwrite:
            return
        for option, file in self._files_by_option.items():
            if file.path.exists() and not matches_result(option, file):
                raise OutputConflictError(f"{file.path} exists, and is not the result of this command line", option)


def _read_image(path: StoragePath) -> Pixels:
    if not path.is_file():
        hint = " For a collection, see 'agespan build'." if path.is_dir() else ""
        raise InputError(f"There is no file at {path}.{hint}")
    try:
        return read_photo(path)
    except InvalidImageError as error:
        raise InputError(f"Cannot use {path}: {error}.") from None


def _check_mask(path: StoragePath, mask: Pixels, photo: Pixels) -> None:
    """Raise InputError if `mask` differs in size from `photo`, or its file is encoded so that it would be misread."""
    if mask.shape != photo.shape:
        raise InputError(f"The mask {path} is {_format_size(mask)} pixels, and the photo is {_format_size(photo)}.")
    with open_image(path) as image:
        has_transparency = image.has_transparency_data and np.asarray(image.convert("RGBA"))[..., 3].min() < 255
        is_dark_16_bit = image.mode.startswith("I") and mask.max() <= 1 and np.asarray(image).any()
    if is_dark_16_bit:
        raise InputError(f"The mask {path} has 16 bits, and all its values are near black. Save it with 8 bits.")
    if has_transparency:
        raise InputError(
            f"The mask {path} has transparent parts, which could mean either editable or preserved. "
            "Flatten it onto black."
        )
    if mask.max() == 1:
        raise InputError(f"The mask {path} holds only 0 and 1, which are both black. Save its 1s as 255.")


def _format_size(image: Pixels) -> str:
    height, width, _ = image.shape
    return f"{width}×{height}"
