"""Read photos as people save them, and write every image in one way."""

import errno
import hashlib
import io
import struct
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageCms, PngImagePlugin, UnidentifiedImageError

from agespan.common import heartbeat
from agespan.common.storage.paths import StoragePath, Url, parse_path
from agespan.manifests.formats import recordio
from agespan.manifests.jpeg_endings import decode_unterminated_jpeg

Pixels = NDArray[np.uint8]
"""Height × width × RGB."""

MAX_PIXELS = 120_000_000
MAX_METADATA_BYTES = 256_000_000
MAX_DOWNLOAD_BYTES = 1_000_000_000
IMAGE_SUFFIXES = set(".avif .bmp .gif .heic .heif .jfif .jpeg .jpg .pgm .png .ppm .tif .tiff .webp".split())  # noqa: SIM905

# Pillow goes by content, not by name, and hands some other formats to outside programs.
_FORMATS = ("JPEG", "PNG", "PPM", "WEBP", "BMP", "TIFF", "GIF", "AVIF", "HEIF")
_TOO_LARGE = f"more than {MAX_PIXELS:,} pixels"
_STORAGE_FAULTS = (errno.EIO, errno.ESTALE, errno.ETIMEDOUT, errno.ENOTCONN)
_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
JPEG_OPTIONS: dict[str, Any] = {"quality": 95, "subsampling": 0}
SYNTHETIC_XMP = (
    b'<x:xmpmeta xmlns:x="adobe:ns:meta/"><rdf:RDF xmlns:rdf="http://www.w3.org/1999/02/22-rdf-syntax-ns#">'
    b'<rdf:Description rdf:about="" xmlns:Iptc4xmpExt="http://iptc.org/std/Iptc4xmpExt/2008-02-29/" '
    b'Iptc4xmpExt:DigitalSourceType="http://cv.iptc.org/newscodes/digitalsourcetype/trainedAlgorithmicMedia"/>'
    b"</rdf:RDF></x:xmpmeta>"
)


class InvalidImageError(Exception):
    """The message is the reason for which the photo is skipped."""


class ImageOpenError(InvalidImageError):
    """This process cannot open the file, though another machine's may."""


@contextmanager
def open_image(photo: str | StoragePath | BinaryIO, *, header_only: bool = False) -> Iterator[Image.Image]:
    """Open a photo without decoding it. A fault of the storage is not the photo's, and raises OSError.

    A photo at a URL is downloaded in one request, or with `header_only` as far as it is read.
    """
    heartbeat.record_progress()
    _configure_pillow()
    with _open_source(photo, header_only) as source, _open_with_pillow(source) as image:
        yield image


@contextmanager
def _open_with_pillow(source: Path | BinaryIO) -> Iterator[Image.Image]:
    try:
        with warnings.catch_warnings(action="ignore"), Image.open(source, formats=_FORMATS) as image:
            if image.width * image.height > MAX_PIXELS:
                raise InvalidImageError(_TOO_LARGE)
            yield image
    except Image.DecompressionBombError:
        raise InvalidImageError(_TOO_LARGE) from None
    except UnidentifiedImageError:
        raise InvalidImageError("not an image") from None
    except InvalidImageError, MemoryError:
        raise
    except Exception as error:  # Decoders raise many types on a damaged file.
        if getattr(error, "errno", None) in _STORAGE_FAULTS:
            raise
        raise (ImageOpenError if getattr(error, "filename", None) else InvalidImageError)(
            f"unreadable: {error}"
        ) from None


@cache
def _configure_pillow() -> None:
    import pi_heif  # Imported late, so that training runs without it.

    pi_heif.register_heif_opener()
    # An editor's history in XMP, or a printer's ICC profile, exceeds Pillow's default of 1 MB per chunk.
    PngImagePlugin.MAX_TEXT_CHUNK = MAX_METADATA_BYTES
    PngImagePlugin.MAX_TEXT_MEMORY = MAX_METADATA_BYTES


def _record(photo: str) -> BinaryIO:
    try:
        return io.BytesIO(recordio.read_record_image(photo))
    except recordio.CorruptRecordError as damage:
        raise InvalidImageError(f"unreadable: {damage}") from None


@contextmanager
def _open_source(photo: str | StoragePath | BinaryIO, header_only: bool) -> Iterator[Path | BinaryIO]:
    if isinstance(photo, str) and recordio.strip_record_offset(photo) != photo:
        yield _record(photo)
        return
    source = parse_path(photo) if isinstance(photo, str) else photo
    if not isinstance(source, Url):
        yield source
        return
    with ExitStack() as cleanup:
        try:
            with source.open_filesystem():
                file = cleanup.enter_context(source.open("rb"))
                is_too_large = file.seek(0, io.SEEK_END) > MAX_DOWNLOAD_BYTES
                file.seek(0)
                if not (header_only or is_too_large):
                    file = io.BytesIO(file.read())
        except FileNotFoundError:
            raise ImageOpenError("unreadable: there is no such file") from None
        if is_too_large:
            raise InvalidImageError(f"more than {MAX_DOWNLOAD_BYTES:,} bytes")
        yield file


def check_image_header(path: str | StoragePath) -> None:
    with open_image(path, header_only=True):
        pass


def read_photo(path: str | StoragePath | BinaryIO) -> Pixels:
    """The photo as a viewer shows it: upright, in 8 bits, with white behind anything transparent."""
    with open_image(path) as opened:
        image = _load_pixels(opened)
        # ImageOps.exif_transpose also rewrites the other tags, and fails on those that cameras mistype.
        if (turn := _UPRIGHT.get(_read_orientation(image))) is not None:
            image = image.transpose(turn)
        if image.mode == "CMYK" and (profile := image.info.get("icc_profile")):  # Inks have no colour without it.
            with suppress(ImageCms.PyCMSError):  # A viewer ignores an invalid profile too.
                srgb = ImageCms.createProfile("sRGB")
                image = ImageCms.profileToProfile(image, io.BytesIO(profile), srgb, outputMode="RGB") or image
        if image.mode == "F":
            raise InvalidImageError("floating-point pixels, whose range is unknown")
        if image.mode.startswith("I"):  # Pillow would clip 16-bit grey to white.
            image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
        if image.has_transparency_data:
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
        return np.asarray(image.convert("RGB"))


def _load_pixels(image: Any) -> Image.Image:
    """Decode `image`. What follows complete pixel data may be missing or invalid."""
    try:
        image.load()
    except (OSError, ValueError, SyntaxError) as error:
        if getattr(error, "errno", None):
            raise
        if image.format == "PNG" and not image.tile:  # Pillow clears `tile` before it parses the trailing chunks.
            return image
        if image.format in ("JPEG", "MPO"):
            image.fp.seek(0)
            if complete_image := decode_unterminated_jpeg(image.fp.read()):
                return complete_image
        raise
    return image


def _read_orientation(image: Image.Image) -> int:
    """Return the EXIF orientation. Like a viewer, treat an invalid EXIF block as absent."""
    with suppress(SyntaxError, ValueError, struct.error):
        return image.getexif().get(ExifTags.Base.Orientation, 1)
    return 1


def read_photo_on_worker(path: str | StoragePath) -> Pixels:
    """For a worker. The driver could open the file, so failing to is this node's fault, and no reason to skip it."""
    try:
        return read_photo(path)
    except ImageOpenError as error:
        raise OSError(f"{path} is {error}") from None


def hash_pixels(pixels: Pixels) -> str:
    """Identifies a picture whatever its file's name, format or metadata."""
    digest = hashlib.sha256(str(pixels.shape).encode())
    digest.update(np.ascontiguousarray(pixels).data)
    return digest.hexdigest()


def encode_jpeg(pixels: Pixels, *, synthetic: bool) -> bytes:
    """The same compression for real and generated faces. The only metadata is the IPTC label of the latter."""
    buffer = io.BytesIO()
    Image.fromarray(pixels).save(buffer, "JPEG", xmp=SYNTHETIC_XMP * synthetic, **JPEG_OPTIONS)
    return buffer.getvalue()


def decode_jpeg(data: bytes) -> Pixels:
    return np.asarray(Image.open(io.BytesIO(data), formats=["JPEG"]).convert("RGB"))
