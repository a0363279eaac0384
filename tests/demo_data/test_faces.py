"""Tests of the cartoon faces that the demo uses as photos."""

from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

from agespan.demo_data.canvas import FRAME_SIZE
from agespan.demo_data.faces import compute_landmarks, render_face, write_photos
from agespan.demo_data.parameters import HAIRSTYLES, CartoonIdentity, RenderOptions

FRAME_MARGIN = 8
ARCFACE_TEMPLATE = np.array([[38.3, 51.7], [73.5, 51.5], [56.0, 71.7], [41.5, 92.4], [70.7, 92.2]])


def read_photos(directory):
    """Return the bytes of each JPEG file below `directory`, by relative path."""
    return {path.relative_to(directory).as_posix(): path.read_bytes() for path in directory.rglob("*.jpg")}


def measure_hair_brightness(identity, age):
    """Return the darkest channel of a pixel at the top of the head."""
    face = render_face(identity, age, RenderOptions(), FRAME_SIZE)
    return np.asarray(face.image)[15, 64].min()


@pytest.fixture(scope="module")
def photo_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("photos")
    write_photos(directory, identity_count=2, photos_per_identity=2, seed=0)
    return directory


def test_photos_are_grouped_in_one_directory_per_identity(photo_directory):
    expected_paths = ["person-01/01.jpg", "person-01/02.jpg", "person-02/01.jpg", "person-02/02.jpg"]
    assert sorted(read_photos(photo_directory)) == expected_paths


def test_photos_are_distinct(photo_directory):
    assert len(set(read_photos(photo_directory).values())) == 4


def test_photo_is_square_rgb_jpeg(photo_directory):
    with Image.open(photo_directory / "person-01/01.jpg") as image:
        assert (image.format, image.mode, image.size) == ("JPEG", "RGB", (200, 200))


def test_photos_do_not_depend_on_counts(photo_directory, tmp_path):
    write_photos(tmp_path, identity_count=3, photos_per_identity=3, seed=0)
    assert read_photos(photo_directory).items() <= read_photos(tmp_path).items()


def test_photos_depend_on_seed(photo_directory, tmp_path):
    write_photos(tmp_path, identity_count=2, photos_per_identity=2, seed=1)
    assert read_photos(photo_directory).items().isdisjoint(read_photos(tmp_path).items())


@pytest.mark.parametrize("age", [3, 35, 85])
def test_landmarks_are_close_to_arcface_template(age):
    expected_landmarks = ARCFACE_TEMPLATE + FRAME_MARGIN
    for seed in range(10):
        landmarks = compute_landmarks(CartoonIdentity.from_seed(seed), age)
        assert np.abs(landmarks - expected_landmarks).max() < 6


def test_eye_landmarks_are_on_pupils_with_random_framing():
    rng = np.random.default_rng(0)
    for seed in range(10):
        face = render_face(CartoonIdentity.from_seed(seed), 30, RenderOptions.sample_snapshot(rng), 300)
        pixels = np.asarray(face.image)
        for x, y in face.landmarks[:2].round().astype(int):
            assert pixels[y, x].max() < 60


@pytest.mark.parametrize("hairstyle", HAIRSTYLES)
def test_hair_brightness_increases_with_age(hairstyle):
    identity = replace(CartoonIdentity.from_seed(0), hairstyle=hairstyle, hair_colour=(40, 30, 30))
    assert measure_hair_brightness(identity, age=20) < 50
    assert 50 < measure_hair_brightness(identity, age=55) < 200
    assert measure_hair_brightness(identity, age=75) > 200
