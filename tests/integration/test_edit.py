"""`agespan edit` on one photo, with the demo's models."""

import json
import shutil
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
import safetensors.torch
from PIL import ExifTags, Image, ImageCms

import agespan
from agespan import InputError, WorkError
from agespan.demo_data.faces import render_face
from agespan.demo_data.parameters import CartoonIdentity, RenderOptions
from agespan.manifests.images import read_photo
from tests.support.common import DEMO_MODELS, run_cli, save_safety_checker

PHOTO_WIDTH = 500
PHOTO_HEIGHT = 260
FACE_REGION = np.s_[80:180, 80:180]
BACKGROUND_REGION = np.s_[:, 260:]
SYNTHETIC_MEDIA_LABEL = b"trainedAlgorithmicMedia"
EXIF_ROTATE_CLOCKWISE = 6


def write_photo(directory):
    """Write a wide photo with a head at its left, and return its path."""
    options = RenderOptions.sample_snapshot(np.random.default_rng(0))
    head = render_face(CartoonIdentity.from_seed(0, 0, 1), 35, options, 240).image
    image = Image.new("RGB", (PHOTO_WIDTH, PHOTO_HEIGHT), (150, 190, 200))
    image.paste(head, (10, 10))
    image.save(directory / "photo.png")
    return directory / "photo.png"


@pytest.fixture
def photo(tmp_path):
    return write_photo(tmp_path)


def edit_photo(photo, output_name="out.png", ages=(70,), overrides=None, **options):
    """Edit `photo` in few steps, write `output_name` beside it, and return the result."""
    all_overrides = {"edit.steps": 4} | (overrides or {})
    output_path = photo.parent / output_name
    return agespan.edit(
        photo, output_path, ages=ages, recipe="demo", overrides=all_overrides, overwrite=True, **options
    )


def read_output_pixels(result):
    """Return the image that an edit wrote, as signed integers so that differences do not wrap."""
    return read_photo(result["out"]).astype(int)


class CliEdit(NamedTuple):
    result: dict
    log: str
    source_pixels: np.ndarray
    strip_path: Path
    mask_path: Path


@pytest.fixture(scope="module")
def cli_edit(tmp_path_factory):
    """The outputs of one command that edits the photo to the ages 15 and 70, into a directory that did not exist."""
    directory = tmp_path_factory.mktemp("cli_edit")
    photo = write_photo(directory)
    strip_path = directory / "new/strip.png"
    mask_path = directory / "mask.png"
    output_flags = ["--out", strip_path, "--save-mask", mask_path, "--json"]
    process = run_cli("edit", photo, "--age", 15, "--age", 70, "--recipe", "demo", *output_flags)
    assert process.returncode == 0, process.stderr
    return CliEdit(json.loads(process.stdout), process.stderr, read_photo(photo), strip_path, mask_path)


def test_command_leaks_no_resource_at_exit(cli_edit):
    assert "leaked" not in cli_edit.log


def test_measured_ages_move_towards_targets(cli_edit):
    young_age, old_age = (edit["measured_age"] for edit in cli_edit.result["edits"])
    assert young_age + 5 < cli_edit.result["own_age"] < old_age - 15


def test_each_panel_changes_only_the_head(cli_edit):
    source_pixels = cli_edit.source_pixels
    for panel in np.hsplit(read_photo(cli_edit.strip_path), 2):
        assert np.array_equal(panel[BACKGROUND_REGION], source_pixels[BACKGROUND_REGION])
        assert (panel != source_pixels)[FACE_REGION].mean() > 0.5


def test_strip_is_labelled_as_synthetic(cli_edit):
    with Image.open(cli_edit.strip_path) as strip:
        assert SYNTHETIC_MEDIA_LABEL in strip.info["xmp"]


def test_saved_mask_covers_only_the_head(cli_edit):
    mask = read_photo(cli_edit.mask_path)
    assert mask.shape == cli_edit.source_pixels.shape
    assert mask[BACKGROUND_REGION].max() == 0
    assert mask[FACE_REGION].std() > 0


@pytest.fixture(scope="module")
def edits_by_preserve(tmp_path_factory):
    """The pixels of an edit to 70 at each named level of `preserve`."""
    photo = write_photo(tmp_path_factory.mktemp("preserve"))
    return {level: read_output_pixels(edit_photo(photo, preserve=level)) for level in ("high", "custom", "low")}


def test_lower_preservation_changes_more(photo, edits_by_preserve):
    source_pixels = read_photo(photo)
    mean_changes = {level: np.abs(pixels - source_pixels).mean() for level, pixels in edits_by_preserve.items()}
    assert mean_changes["high"] < mean_changes["custom"] < mean_changes["low"]


def test_black_mask_disables_masked_blur(photo, edits_by_preserve, tmp_path):
    Image.new("LA", (PHOTO_WIDTH, PHOTO_HEIGHT), (0, 255)).save(tmp_path / "black.png")
    result = edit_photo(photo, preserve="9,0", mask=tmp_path / "black.png")
    assert np.array_equal(read_output_pixels(result), edits_by_preserve["high"])


def test_panel_does_not_depend_on_other_target_ages(photo, edits_by_preserve):
    _, second_panel = np.hsplit(read_output_pixels(edit_photo(photo, ages=(20, 70))), 2)
    assert np.abs(second_panel - edits_by_preserve["custom"]).max() <= 2


@pytest.fixture(scope="module")
def constrained_edit(tmp_path_factory):
    """The result of edits to 70 and 100 with the highest preservation, and `edit.hold` just below 1."""
    photo = write_photo(tmp_path_factory.mktemp("constrained"))
    return edit_photo(photo, ages=[70, 100], preserve="high", overrides={"edit.hold": 0.99})


def test_hold_leaves_last_step_unconstrained(photo, constrained_edit):
    first_panel, _ = np.hsplit(read_output_pixels(constrained_edit), 2)
    assert np.abs(first_panel - read_photo(photo)).max() > 5


def test_large_age_error_gives_warning(constrained_edit):
    assert constrained_edit["warnings"][-1].startswith("The edit to 100 measures")


def test_small_age_error_gives_no_warning(photo):
    assert edit_photo(photo, ages=[40], overrides={"edit.steps": 2})["warnings"] == []


@pytest.mark.parametrize("suffix", ["JPG", "webp"])
def test_output_is_upright_with_colour_profile_and_without_exif(photo, suffix):
    exif = Image.Exif()
    exif.update({ExifTags.Base.Orientation: EXIF_ROTATE_CLOCKWISE, ExifTags.Base.Artist: "Secret"})
    icc_profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    Image.open(photo).rotate(90, expand=True).save(photo, exif=exif, icc_profile=icc_profile)

    result = edit_photo(photo, f"out.{suffix}", overrides={"edit.identity_guidance": 0})

    assert read_output_pixels(result).shape == (PHOTO_HEIGHT, PHOTO_WIDTH, 3)
    with Image.open(result["out"]) as output:
        assert output.info["icc_profile"] == icc_profile
        assert dict(output.getexif()) == {}
        assert SYNTHETIC_MEDIA_LABEL in output.info["xmp"]


@pytest.fixture
def invalid_input_directory(photo, tmp_path, monkeypatch):
    """The working directory, with `photo.png` and several invalid photos and masks."""
    source_pixels = read_photo(photo)
    Image.fromarray(source_pixels[BACKGROUND_REGION]).save(tmp_path / "background.png")
    left_half, _ = np.hsplit(source_pixels, 2)
    Image.fromarray(np.hstack([left_half, left_half])).save(tmp_path / "two_faces.png")
    (tmp_path / "text.png").write_text("plain text")

    rgba_mask = np.zeros((PHOTO_HEIGHT, PHOTO_WIDTH, 4), np.uint8)
    rgba_mask[FACE_REGION] = 255
    grey_mask = rgba_mask[..., 0]
    Image.fromarray(rgba_mask).save(tmp_path / "transparent_mask.png")
    Image.fromarray(grey_mask // 255).save(tmp_path / "binary_mask.png")
    Image.fromarray(grey_mask.astype(np.uint16)).save(tmp_path / "16_bit_mask.png")
    monkeypatch.chdir(tmp_path)
    return tmp_path


def read_files(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir()}


INVALID_ARGUMENTS_BY_MESSAGE = {
    "no face": {"photo": Path("background.png")},
    r"several faces \(2\)": {"photo": Path("two_faces.png")},
    "not an image": {"photo": Path("text.png")},
    "There is no file": {"photo": Path("absent.png")},
    "--age 101 is outside": {"ages": (30, 101)},
    "whole years": {"ages": ()},
    "--own-age nan": {"own_age": float("nan")},
    "would overwrite": {"output_name": "photo.png"},
    "out.png would overwrite": {"save_mask": "out.png"},
    "ends in .png": {"output_name": "out.gif"},
    "too large": {"output_name": "out.webp", "ages": range(1, 40)},
    "is 240×260 pixels": {"mask": "background.png"},
    "has transparent parts": {"mask": "transparent_mask.png"},
    "holds only 0 and 1": {"mask": "binary_mask.png"},
    "has 16 bits": {"mask": "16_bit_mask.png"},
    "There is no file at": {"mask": ""},
    "'agespan train-editor' has finished": {"editor": Path()},
    "did not write it": {"editor": f"{DEMO_MODELS.generator.source}/text_encoder/model.safetensors"},
    "needs a directory that": {"overrides": {"engine": "network"}},
}


@pytest.mark.parametrize("expected_message", INVALID_ARGUMENTS_BY_MESSAGE)
def test_invalid_input_is_rejected_without_writing(photo, invalid_input_directory, expected_message):
    arguments = {"photo": photo} | INVALID_ARGUMENTS_BY_MESSAGE[expected_message]
    original_files = read_files(invalid_input_directory)
    with pytest.raises(InputError, match=expected_message):
        edit_photo(**arguments)
    assert read_files(invalid_input_directory) == original_files


@pytest.fixture
def flagging_generator(tmp_path):
    """A copy of the demo's generator, with a safety checker that flags every image."""
    generator = shutil.copytree(DEMO_MODELS.generator.source, tmp_path / "generator")
    save_safety_checker(generator / "safety_checker", generator / "feature_extractor", threshold=-2)
    return generator


def test_unsafe_edit_is_not_written(photo, flagging_generator, tmp_path):
    overrides = {"models.generator.source": flagging_generator, "edit.identity_guidance": 0}
    with pytest.raises(WorkError, match="safety checker flagged the edit to 70"):
        edit_photo(photo, overrides=overrides, save_mask=tmp_path / "mask.png")
    assert set(tmp_path.iterdir()) == {flagging_generator, photo}


def test_non_finite_edit_is_not_written(photo, flagging_generator, tmp_path):
    weights_path = flagging_generator / "unet/diffusion_pytorch_model.safetensors"
    weights = safetensors.torch.load_file(weights_path)
    weights["conv_out.bias"] = weights["conv_out.bias"] * np.nan
    safetensors.torch.save_file(weights, weights_path)
    overrides = {"models.generator.source": flagging_generator, "edit.identity_guidance": 0}
    with pytest.raises(WorkError, match="not finite"):
        edit_photo(photo, overrides=overrides)
    assert set(tmp_path.iterdir()) == {flagging_generator, photo}
