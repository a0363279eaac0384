from unittest.mock import patch

import cv2
import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from agespan.biometrics import duplicates
from agespan.biometrics.duplicates import Thumbnail, find_duplicates

# Resizing reduces both axes of these, enlarges both, or does one of each. OpenCV has a kernel for each case.
FACE_REGIONS = [(30, 30, 50, 55), (32, 28, 58, 51), (40, 40, 45, 46), (38, 36, 44, 48)]
IMAGE_SHAPES = [(100, 100), (200, 202), (200, 150)]


def create_thumbnails(rng, count):
    """Combine two backgrounds and three faces at random, with noise both below and above the duplicate thresholds."""
    backgrounds = rng.integers(60, 190, (2, 96, 96, 3))
    faces = rng.integers(-14, 15, (3, 4, 4, 3)).repeat(3, 1).repeat(3, 2)
    thumbnails = []
    for _ in range(count):
        pixels = rng.choice(backgrounds) + rng.normal(rng.uniform(0, 3), 2, (96, 96, 3))
        pixels[37:49, 37:49] += rng.choice(faces)
        image_shape = IMAGE_SHAPES[rng.integers(len(IMAGE_SHAPES))]
        face_region = FACE_REGIONS[rng.integers(len(FACE_REGIONS))]
        thumbnails.append(Thumbnail(pixels.astype(np.uint8), face_region, image_shape))
    return thumbnails


def resize_image(image, size):
    return cv2.resize(image, (size, size), interpolation=cv2.INTER_AREA).astype(float)


def is_duplicate_of(thumbnail, original):
    """Compare one pair directly, as a reference for the batched implementation."""
    aspect_ratio_quotient = np.divide(*thumbnail.image_shape) / np.divide(*original.image_shape)
    frame_difference = resize_image(thumbnail.pixels, 24) - resize_image(original.pixels, 24)
    left, top, right, bottom = thumbnail.face_region
    pixel_difference = thumbnail.pixels.astype(np.float32) - original.pixels
    face_difference = resize_image(pixel_difference[top : bottom + 1, left : right + 1], 8)
    return (
        abs(np.log(aspect_ratio_quotient)) < 0.03
        and np.mean(frame_difference**2) < 2.5**2
        and np.mean(face_difference**2) < 4**2
    )


@given(seed=st.integers(0, 999), count=st.integers(0, 20), block_size=st.sampled_from([3, 1024]))
def test_duplicates_equal_those_of_a_pairwise_search(seed, count, block_size):
    thumbnails = create_thumbnails(np.random.default_rng(seed), count)
    expected = {}
    kept_indices = []
    for index in sorted(range(count), key=lambda index: -np.prod(thumbnails[index].image_shape)):
        originals = [kept for kept in kept_indices if is_duplicate_of(thumbnails[index], thumbnails[kept])]
        if originals:
            expected[index] = originals[0]
        else:
            kept_indices.append(index)
    with patch.object(duplicates, "_BLOCK_SIZE", block_size):
        assert find_duplicates(thumbnails) == expected


def test_exposures_from_a_fixed_camera_are_not_resized_for_each_pair():
    rng = np.random.default_rng(0)
    frames = np.full((200, 96, 96, 3), 100, np.uint8)
    frames[:, 40:46, 40:46] = rng.integers(80, 120, (200, 6, 6, 3))
    with patch.object(cv2, "resize", wraps=cv2.resize) as resize:
        assert find_duplicates([Thumbnail(frame, (40, 40, 45, 45), (96, 96)) for frame in frames]) == {}
    assert resize.call_count < 2 * len(frames)
