import cv2
import numpy as np
import pytest
from insightface.utils.face_align import arcface_dst, norm_crop

from agespan.biometrics.align import Face
from agespan.biometrics.framing import FRAMINGS

UNUSED_BOX = np.zeros(4)


def compute_mean_difference(first_image, second_image):
    return np.abs(first_image.astype(float) - second_image).mean()


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_crop_matches_insightface(demo_face):
    centre = np.s_[20:-20, 20:-20]  # insightface fills the border with black.
    expected = norm_crop(demo_face.image, demo_face.landmarks)
    assert compute_mean_difference(demo_face.extract_crop()[centre], expected[centre]) < 4


def test_enlarged_photo_gives_the_same_crop(demo_face):
    enlarged_image = cv2.resize(demo_face.image, None, fx=9, fy=9)
    enlarged_face = Face(enlarged_image, UNUSED_BOX, (demo_face.landmarks + 0.5) * 9 - 0.5)
    assert compute_mean_difference(enlarged_face.extract_crop(), demo_face.extract_crop()) < 2


def test_fine_detail_does_not_alias():
    stripes = np.zeros((900, 900, 3), np.uint8)
    stripes[:, ::2] = 254
    crop = Face(stripes, UNUSED_BOX, arcface_dst * 7.3).extract_crop()
    assert np.abs(crop.astype(int) - 127).max() < 20


def test_aligned_crop_is_extracted_unchanged(demo_face):
    crop = demo_face.extract_crop()
    assert np.array_equal(Face.from_aligned(crop).extract_crop(), crop)


def test_tight_frame_of_an_aligned_crop_is_padded_with_edge_pixels(demo_face):
    crop = demo_face.extract_crop()
    padded = np.pad(crop, ((8, 8), (8, 8), (0, 0)), "edge")
    expected = cv2.resize(padded, (64, 64), interpolation=cv2.INTER_AREA)
    assert compute_mean_difference(Face.from_aligned(crop).extract_frame(FRAMINGS["tight"], 64), expected) < 0.5


def test_portrait_of_a_large_head_is_the_whole_image():
    image = np.zeros((512, 512, 3), np.uint8)
    assert Face(image, UNUSED_BOX, arcface_dst * 3 + 88).extract_portrait() is image


def test_portrait_of_a_small_head_excludes_the_body():
    image = np.zeros((512, 512, 3), np.uint8)
    image[300:] = 255
    assert not Face(image, UNUSED_BOX, arcface_dst + 100).extract_portrait().any()
