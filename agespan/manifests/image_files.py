"""Validate and encode an output image, in the format that its file name's suffix selects."""

import io
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

from PIL import Image, PngImagePlugin

from agespan.common.errors import InputError
from agespan.common.storage.files import resolve_output_directory
from agespan.common.storage.paths import PathLikeOrUrl, StoragePath, is_subpath, resolve_path
from agespan.manifests.images import JPEG_OPTIONS, MAX_PIXELS, SYNTHETIC_XMP, InvalidImageError, Pixels, open_image


class _ImageFormat(NamedTuple):
    pillow_name: str
    max_side_length: int


_JPEG = _ImageFormat("JPEG", 65_500)
_FORMATS_BY_SUFFIX = {
    ".png": _ImageFormat("PNG", MAX_PIXELS),
    ".jpg": _JPEG,
    ".jpeg": _JPEG,
    ".webp": _ImageFormat("WEBP", 16_383),
}


@dataclass(frozen=True)
class OutputImageFile:
    """The destination of one image. The caller writes the encoded bytes to `path`."""

    path: StoragePath
    format: str
    """Pillow's name for the format."""
    size: tuple[int, int]
    """Width and height."""

    @classmethod
    def from_location(
        cls, location: PathLikeOrUrl, width: int, height: int, protected_paths: Sequence[StoragePath]
    ) -> Self:
        """Validate `location` as the destination of an image of `width` × `height` pixels.

        Raise InputError if it has an unsupported suffix, is one of `protected_paths`, cannot store that size or is not
        writable.
        """
        path = resolve_path(location)
        image_format = _FORMATS_BY_SUFFIX.get(path.suffix.lower())
        if path.is_dir() or image_format is None:
            raise InputError(f"Cannot write to {path}: name a file that ends in {', '.join(_FORMATS_BY_SUFFIX)}.")
        if any(is_subpath(path, protected_path) for protected_path in protected_paths):
            raise InputError(f"Writing {path} would overwrite another of this command's files. Choose another name.")
        if max(width, height) > image_format.max_side_length or width * height > MAX_PIXELS:
            raise InputError(f"{path} would be too large, at {width}×{height} pixels. Request fewer ages at a time.")
        resolve_output_directory(path.parent)
        return cls(path, image_format.pillow_name, (width, height))

    def encode_pixels(self, pixels: Pixels, *, synthetic: bool, icc_profile: bytes | None = None) -> bytes:
        """Encode `pixels`, losslessly unless the format is JPEG.

        The only metadata is `icc_profile` and, if `synthetic`, the IPTC label of generated media.
        """
        xmp = SYNTHETIC_XMP if synthetic else b""
        png_info = PngImagePlugin.PngInfo()
        if synthetic:
            png_info.add_itxt("XML:com.adobe.xmp", xmp)
        options_by_format: dict[str, dict[str, Any]] = {
            "JPEG": JPEG_OPTIONS,
            "PNG": {"pnginfo": png_info},
            "WEBP": {"lossless": True},
        }
        buffer = io.BytesIO()
        image = Image.fromarray(pixels)
        image.save(buffer, self.format, xmp=xmp, icc_profile=icc_profile, **options_by_format[self.format])
        return buffer.getvalue()

    def has_expected_header(self, *, synthetic: bool) -> bool:
        """Return whether the existing file has the size and the IPTC label that `encode_pixels` would give it."""
        with suppress(InvalidImageError, OSError), open_image(self.path) as image:
            has_synthetic_label = image.info.get("xmp") == SYNTHETIC_XMP
            return image.size == self.size and has_synthetic_label == synthetic
        return False

    def has_same_pixels(self, encoded_image: bytes) -> bool:
        """Return whether the existing file decodes like `encoded_image`. The bytes vary with the encoder's version."""
        with suppress(InvalidImageError, OSError), open_image(self.path) as existing_image:
            return existing_image.tobytes() == Image.open(io.BytesIO(encoded_image)).tobytes()
        return False


def read_icc_profile(photo_path: StoragePath) -> bytes | None:
    """Return the ICC profile of the pixels that `read_photo` returns, or None if there is none.

    An edit that is saved without it looks desaturated if the photo has a wide gamut, as those from phones do.
    """
    with open_image(photo_path, header_only=True) as image:
        return image.info.get("icc_profile") if image.mode in ("RGB", "RGBA") else None
