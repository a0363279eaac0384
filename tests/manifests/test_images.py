"""Decoding source photos and encoding dataset images."""

import io
import struct

import numpy as np
import pytest
from PIL import ExifTags, Image, ImageOps, PngImagePlugin

import agespan
from agespan.manifests.images import InvalidImageError, encode_jpeg, hash_pixels, read_photo

GREY_PIXELS = np.random.default_rng(0).integers(0, 256, (12, 8), dtype=np.uint8)
GREY_IMAGE = Image.fromarray(GREY_PIXELS)
GREY_16_BIT_IMAGE = Image.fromarray(GREY_PIXELS.astype(np.uint16) * 257)
RGB_IMAGE = GREY_IMAGE.convert("RGB")
NOISE_IMAGE = Image.fromarray(np.random.default_rng(1).integers(0, 256, (48, 32, 3), dtype=np.uint8))

JPEG_VARIANTS = [{}, {"progressive": True}, {"restart_marker_rows": 1}]
JPEG_END_MARKER_BYTES = 2
PNG_END_CHUNK_BYTES = 12


def make_rotation_exif():
    """Return EXIF data that specifies a clockwise rotation by 90 degrees."""
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    return exif


def pack_exif(*entries):
    """Return an EXIF block with the packed little-endian directory `entries`."""
    return b"Exif\0\0II*\0" + struct.pack("<IH", 8, len(entries)) + b"".join(entries) + bytes(4)


def encode_image(image_format, image=NOISE_IMAGE, **options):
    buffer = io.BytesIO()
    image.save(buffer, image_format, **options)
    return buffer.getvalue()


def hash_photo(data):
    return hash_pixels(read_photo(io.BytesIO(data)))


def round_trip_jpeg(*, synthetic):
    return Image.open(io.BytesIO(encode_jpeg(np.asarray(RGB_IMAGE), synthetic=synthetic)))


@pytest.mark.parametrize(
    ("image", "image_format", "options"),
    [
        pytest.param(RGB_IMAGE.transpose(Image.Transpose.ROTATE_90), "PNG", {"exif": make_rotation_exif()}, id="exif"),
        pytest.param(GREY_IMAGE, "PPM", {}, id="pgm"),
        pytest.param(GREY_16_BIT_IMAGE, "PNG", {}, id="16-bit png"),
        pytest.param(GREY_16_BIT_IMAGE, "PPM", {}, id="16-bit pgm"),
        pytest.param(GREY_IMAGE.convert("P"), "PNG", {}, id="palette"),
        pytest.param(RGB_IMAGE.convert("CMYK"), "TIFF", {}, id="cmyk"),
        pytest.param(RGB_IMAGE.convert("RGBA"), "PNG", {}, id="alpha"),
        pytest.param(RGB_IMAGE, "WEBP", {"lossless": True}, id="webp"),
    ],
)
def test_pixels_do_not_depend_on_format_or_suffix(tmp_path, image, image_format, options):
    path = tmp_path / "photo.jpg"
    image.save(path, image_format, **options)
    assert hash_pixels(read_photo(path)) == hash_pixels(np.asarray(RGB_IMAGE))


@pytest.mark.parametrize("orientation", range(1, 9))
def test_orientation_is_applied_despite_another_tag_of_wrong_type(tmp_path, orientation):
    orientation_entry = struct.pack("<HHII", ExifTags.Base.Orientation, 3, 1, orientation)
    string_resolution_entry = struct.pack("<HHI4s", ExifTags.Base.XResolution, 2, 3, b"72")
    RGB_IMAGE.save(tmp_path / "valid.jpg", exif=pack_exif(orientation_entry))
    RGB_IMAGE.save(tmp_path / "mistyped.jpg", exif=pack_exif(orientation_entry, string_resolution_entry))
    expected_pixels = np.asarray(ImageOps.exif_transpose(Image.open(tmp_path / "valid.jpg")))
    assert np.array_equal(read_photo(tmp_path / "mistyped.jpg"), expected_pixels)


@pytest.mark.parametrize("suffix", [".jfif", ".jpe", ".jpeg", ".jpg"])
def test_every_jpeg_suffix_is_listed_as_a_photo(tmp_path, suffix):
    for name in ("Ann", "Bo"):
        (tmp_path / name).mkdir()
        NOISE_IMAGE.save(tmp_path / name / f"1{suffix}", "JPEG")
    assert agespan.inspect(tmp_path)["photos"] == 2


def test_transparent_pixels_become_white(tmp_path):
    path = tmp_path / "photo.png"
    Image.new("RGBA", (4, 4), (200, 0, 0, 0)).save(path)
    assert (read_photo(path) == 255).all()


@pytest.mark.parametrize(
    ("content", "expected_reason"),
    [
        pytest.param(b"", "not an image", id="empty"),
        pytest.param(b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 4 4\n", "not an image", id="postscript"),
        pytest.param(encode_jpeg(np.asarray(RGB_IMAGE), synthetic=False)[:-60], "unreadable", id="truncated"),
        pytest.param(b"P5 12000 12000 255\n", "more than 120,000,000 pixels", id="above agespan's limit"),
        pytest.param(b"P5 90000 90000 255\n", "more than 120,000,000 pixels", id="above Pillow's limit"),
    ],
)
def test_invalid_file_raises_with_skip_reason(tmp_path, content, expected_reason):
    path = tmp_path / "photo.jpg"
    path.write_bytes(content)
    with pytest.raises(InvalidImageError, match=expected_reason):
        read_photo(path)


def test_synthetic_jpeg_has_iptc_label():
    assert b"digitalsourcetype/trainedAlgorithmicMedia" in round_trip_jpeg(synthetic=True).info["xmp"]


def test_real_jpeg_has_no_metadata():
    assert not {"xmp", "exif"} & round_trip_jpeg(synthetic=False).info.keys()


def test_real_and_synthetic_jpegs_have_the_same_compression():
    real_image = round_trip_jpeg(synthetic=False)
    synthetic_image = round_trip_jpeg(synthetic=True)
    assert real_image.quantization == synthetic_image.quantization
    assert real_image.tobytes() == synthetic_image.tobytes()


@pytest.mark.parametrize("options", JPEG_VARIANTS)
@pytest.mark.parametrize("ending", [b"", b"\xff", bytes(99), b"\xff\xd8\xff\xda trailer"])
def test_jpeg_without_end_marker_is_read(options, ending):
    data = encode_image("JPEG", exif=make_rotation_exif(), **options)
    assert hash_photo(data[:-JPEG_END_MARKER_BYTES] + ending) == hash_photo(data)


@pytest.mark.parametrize("options", JPEG_VARIANTS)
def test_jpeg_truncated_at_any_marker_or_inside_a_scan_is_rejected(options):
    data = encode_image("JPEG", **options)
    marker_offsets = [offset for offset in range(len(data) - JPEG_END_MARKER_BYTES) if data[offset] == 0xFF]
    scan_offsets = range(700, len(data) - 8, 37)
    for offset in [*marker_offsets, *scan_offsets]:
        with pytest.raises(InvalidImageError):
            hash_photo(data[:offset])


@pytest.mark.parametrize("ending", [b"", b"junk" * 9, b"\0\0\0\x40tEXtkey\0cut"])
def test_png_with_invalid_trailing_chunk_is_read(ending):
    data = encode_image("PNG")
    assert hash_photo(data[:-PNG_END_CHUNK_BYTES] + ending) == hash_photo(data)


def test_truncated_png_is_rejected():
    with pytest.raises(InvalidImageError, match="truncated"):
        hash_photo(encode_image("PNG")[:-100])


def test_png_with_large_metadata_is_read():
    metadata = PngImagePlugin.PngInfo()
    metadata.add_itxt("XML:com.adobe.xmp", "x" * 3_000_000, zip=True)
    data = encode_image("PNG", pnginfo=metadata, icc_profile=bytes(2_000_000))
    assert hash_photo(data) == hash_photo(encode_image("PNG"))


def test_invalid_exif_is_ignored():
    assert hash_photo(encode_image("PNG", exif=b"not a TIFF header")) == hash_photo(encode_image("PNG"))


def test_invalid_cmyk_profile_is_ignored():
    image = NOISE_IMAGE.convert("CMYK")
    assert hash_photo(encode_image("JPEG", image, icc_profile=bytes(300))) == hash_photo(encode_image("JPEG", image))
