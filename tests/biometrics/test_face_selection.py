"""Face selection on real photos, with the testbed's detector and matcher."""

import io
from dataclasses import replace

import numpy as np
import pillow_heif
import pytest
from PIL import ExifTags, Image

from agespan.biometrics.age import AgeEstimator
from agespan.biometrics.embed import l2_normalize
from agespan.biometrics.face_selection import (
    FaceSelector,
    compute_recurrence_rates,
    find_faces_in_image,
    find_outlier_indices,
)
from agespan.biometrics.framing import CROP_FRAMING, CROP_SIZE
from agespan.biometrics.runtime import InferenceRuntime
from agespan.evaluation.identity_overlap import find_duplicate_identities
from agespan.manifests.images import read_photo
from tests.support.common import DEMO_MODELS

ORL_PHOTO_WIDTH = 92
EXIF_ROTATE_CLOCKWISE = 6


@pytest.fixture(scope="module")
def selector(testbed_detector, testbed_matcher):
    return FaceSelector(testbed_detector, testbed_matcher)


def create_rotation_exif():
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = EXIF_ROTATE_CLOCKWISE
    return exif


def save_rotated_heic(image, path):
    heif_file = pillow_heif.from_pillow(image.transpose(Image.Transpose.ROTATE_90))
    heif_file.save(path, quality=95, exif=create_rotation_exif().tobytes())


def save_rotated_jpeg(image, path):
    image.transpose(Image.Transpose.ROTATE_90).save(path, exif=create_rotation_exif(), quality=95)


def save_with_transparent_magenta_rows(image, path):
    canvas = Image.new("RGBA", image.size, (255, 0, 255, 0))
    canvas.paste(image.crop((0, 0, image.width, image.height - 3)))
    canvas.save(path, "PNG")


SAVE_FUNCTIONS_BY_FILE_NAME = {
    "IMG 1.HEIC": save_rotated_heic,
    "phone.JPG": save_rotated_jpeg,
    "a.b.webp": lambda image, path: image.save(path, quality=95),
    "cmyk.jpeg": lambda image, path: image.convert("CMYK").save(path, quality=95),
    "16-bit.png": lambda image, path: Image.fromarray(np.uint16(image.convert("L")) * 257).save(path),
    "palette.png": lambda image, path: image.convert("L").convert("P").save(path),
    "é.png": save_with_transparent_magenta_rows,
}


@pytest.mark.parametrize("file_name", SAVE_FUNCTIONS_BY_FILE_NAME)
def test_every_file_format_gives_the_same_crop(selector, get_orl_path, tmp_path, file_name):
    save_image = SAVE_FUNCTIONS_BY_FILE_NAME[file_name]
    save_image(Image.open(get_orl_path(1, 1)).convert("RGB"), tmp_path / file_name)
    _, [expected_crop] = selector([get_orl_path(1, 1)])
    _, [crop] = selector([tmp_path / file_name])
    assert np.abs(expected_crop.astype(int) - crop).mean() < 4
    assert np.dot(*selector.matcher([expected_crop, crop])) > 0.97


class TestDuplicates:
    def test_only_smaller_and_recompressed_copies_are_skipped(self, selector, get_orl_path, tmp_path):
        enlarged = Image.open(get_orl_path(1, 1)).resize((276, 336), Image.Resampling.BICUBIC)
        enlarged.save(tmp_path / "large.png")
        enlarged.resize((138, 168)).save(tmp_path / "small.jpg", quality=60)
        copy_paths = [tmp_path / "small.jpg", get_orl_path(1, 1)]
        other_paths = [get_orl_path(1, photo_number) for photo_number in range(2, 11)]
        detections, _ = selector([*copy_paths, tmp_path / "large.png", *other_paths])
        assert detections.skip_reasons_by_path == {str(path): "the same picture as large.png" for path in copy_paths}

    def test_rotated_copy_is_skipped(self, selector, get_orl_path, tmp_path):
        Image.fromarray(np.rot90(read_photo(get_orl_path(1, 1)))).save(tmp_path / "rotated.png")
        detections, _ = selector([get_orl_path(1, 1), tmp_path / "rotated.png"])
        assert list(detections.skip_reasons_by_path.values()) == ["the same picture as 1.pgm"]

    def test_exposures_from_a_fixed_camera_are_kept(self, selector, get_orl_path, tmp_path):
        for photo_number in (1, 2, 3):
            background = Image.new("L", (600, 800), 50)
            background.paste(Image.open(get_orl_path(1, photo_number)), (250, 200))
            background.save(tmp_path / f"{photo_number}.png")
        detections, _ = selector(sorted(tmp_path.iterdir()))
        assert len(detections.paths) == 3


def save_group_photo(path, photo_paths):
    """Save the photos at `photo_paths` side by side, and return `path`."""
    Image.fromarray(np.hstack([read_photo(photo_path) for photo_path in photo_paths])).save(path)
    return path


def get_face_columns(detections):
    """Return the position of each selected face in its group photo, counted from the left."""
    nose_xs = [detection.landmarks[2][0] for detection in detections.face_detections]
    return [x // ORL_PHOTO_WIDTH for x in nose_xs]


class TestGroupPhotos:
    @pytest.fixture
    def wide_photo(self, get_orl_path, tmp_path):
        return save_group_photo(tmp_path / "wide.png", [get_orl_path(identity, 1) for identity in (2, 1, 5)])

    @pytest.fixture
    def square_photo(self, wide_photo):
        canvas = Image.new("RGB", (276, 276), "grey")
        canvas.paste(Image.open(wide_photo), (0, 82))
        file = io.BytesIO()
        canvas.save(file, "PNG")
        return file

    def test_recurring_face_is_selected_without_single_face_photos(self, selector, get_orl_path, tmp_path):
        paths = [
            save_group_photo(tmp_path / "0.png", [get_orl_path(1, 1), get_orl_path(2, 1)]),
            save_group_photo(tmp_path / "1.png", [get_orl_path(5, 1), get_orl_path(1, 3)]),
            save_group_photo(tmp_path / "2.png", [get_orl_path(1, 7), get_orl_path(8, 1)]),
        ]
        detections, _ = selector(paths)
        assert get_face_columns(detections) == [0, 1, 0]

    def test_central_face_of_a_centred_square_photo_is_selected(self, selector, square_photo):
        detections, _ = replace(selector, is_centered=True)([square_photo])
        assert get_face_columns(detections) == [1]

    def test_photo_that_is_not_square_does_not_count_as_centred(self, selector, wide_photo):
        detections, _ = replace(selector, is_centered=True)([wide_photo])
        assert detections.paths == []

    def test_only_photo_is_skipped_unless_it_is_centred(self, selector, square_photo):
        detections, _ = selector([square_photo])
        assert detections.paths == []


def test_recurrence_rates_equal_those_of_a_pairwise_search():
    rng = np.random.default_rng(0)
    face_counts = rng.integers(2, 5, 12)
    embeddings_by_photo = [l2_normalize(rng.normal(size=(count, 6)).astype(np.float32)) for count in face_counts]
    expected = []
    for embeddings in embeddings_by_photo:
        has_match = [(embeddings @ other.T).max(1) >= 0.4 for other in embeddings_by_photo if other is not embeddings]
        expected.append(np.mean(has_match, axis=0).tolist())
    assert [rates.tolist() for rates in compute_recurrence_rates(embeddings_by_photo)] == expected


class TestLabelErrors:
    @pytest.fixture(scope="class")
    @classmethod
    def embeddings_by_name(cls, selector, get_orl_path):
        """The embeddings of three photos for each of six names. Those at index 1 and 5 are one identity."""
        paths_by_name = [[get_orl_path(identity, number) for number in (1, 2, 3)] for identity in (1, 2, 5, 8, 12)]
        paths_by_name.append([get_orl_path(2, number) for number in (4, 5, 6)])
        return [selector.matcher(crops) for _, crops in map(selector, paths_by_name)]

    def test_correct_photos_are_not_outliers(self, embeddings_by_name):
        assert [find_outlier_indices(embeddings) for embeddings in embeddings_by_name] == [[]] * 6

    def test_photo_of_another_identity_is_an_outlier(self, embeddings_by_name):
        embeddings = np.concatenate([embeddings_by_name[2], embeddings_by_name[3][:1]])
        assert find_outlier_indices(embeddings) == [3]

    @pytest.mark.parametrize(("new_indices", "expected"), [(None, [(1, 5)]), ([5], [(1, 5)]), ([0, 2], [])])
    def test_identity_under_two_names_is_detected(self, embeddings_by_name, new_indices, expected):
        mean_embeddings = np.array([l2_normalize(embeddings.sum(0)) for embeddings in embeddings_by_name])
        assert find_duplicate_identities(mean_embeddings, new_indices) == expected


class TestRotatedPhotos:
    @pytest.fixture(scope="class", params=[1, 2, 3])
    @classmethod
    def face_pairs(cls, request, testbed, testbed_detector, get_orl_path):
        """The face in each of three photos, and the face in that photo after `request.param` quarter turns."""
        pairs = []
        for path in (get_orl_path(3, 1), get_orl_path(10, 2), min(testbed.glob("cacd/*/*"))):
            image = read_photo(path)
            upright_face = find_faces_in_image(image, testbed_detector)[0]
            rotated_face = find_faces_in_image(np.rot90(image, request.param).copy(), testbed_detector)[0]
            pairs.append((upright_face, rotated_face))
        return pairs

    def test_crop_is_that_of_the_upright_photo(self, face_pairs):
        for upright_face, rotated_face in face_pairs:
            assert np.abs(rotated_face.extract_crop().astype(int) - upright_face.extract_crop()).mean() < 0.1

    def test_age_is_that_of_the_upright_photo(self, face_pairs):
        # The demo's estimator takes the unaligned square around the box, as that of buffalo_l does.
        estimator = AgeEstimator(DEMO_MODELS.age, InferenceRuntime())
        for upright_face, rotated_face in face_pairs:
            assert estimator(rotated_face) == pytest.approx(estimator(upright_face), abs=0.1)

    def test_box_is_that_of_the_upright_photo(self, face_pairs):
        for upright_face, rotated_face in face_pairs:
            expected = upright_face.compute_box_in_frame(CROP_FRAMING, CROP_SIZE)
            assert rotated_face.compute_box_in_frame(CROP_FRAMING, CROP_SIZE) == pytest.approx(expected, abs=0.01)
