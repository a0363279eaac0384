"""Test blending for faces at any scale, rotation and position. Points are complex numbers, x + iy."""

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st
from insightface.utils.face_align import arcface_dst

from agespan.biometrics.align import Face
from agespan.biometrics.framing import FRAMINGS
from agespan.synth.backends.editing.blending import blend_edit

PHOTO = np.random.default_rng(0).integers(60, 160, (300, 400, 3), np.uint8)
RECONSTRUCTION = np.full((64, 64, 3), 100, np.uint8)
NOSE_IN_CROP = 56 + 72j

SIMILARITY_FACTORS = st.builds(lambda scale, angle: scale * np.exp(1j * angle), st.floats(0.2, 3), st.floats(-3, 3))
NOSE_POSITIONS = st.builds(complex, st.integers(0, 399), st.integers(0, 299))
ALL_FRAMINGS = st.sampled_from(list(FRAMINGS.values()))


def create_face(similarity_factor, nose_position):
    landmarks = (arcface_dst @ (1, 1j) - NOSE_IN_CROP) * similarity_factor + nose_position
    return Face(PHOTO, np.zeros(4), np.column_stack([landmarks.real, landmarks.imag]))


@settings(max_examples=40)
@given(SIMILARITY_FACTORS, NOSE_POSITIONS, ALL_FRAMINGS)
def test_unchanged_frame_preserves_photo(similarity_factor, nose_position, framing):
    face = create_face(similarity_factor, nose_position)
    assert np.array_equal(blend_edit(face, framing, RECONSTRUCTION, RECONSTRUCTION), PHOTO)


@settings(max_examples=40)
@given(SIMILARITY_FACTORS, NOSE_POSITIONS, ALL_FRAMINGS)
def test_difference_is_added_only_within_head(similarity_factor, nose_position, framing):
    image = blend_edit(create_face(similarity_factor, nose_position), framing, RECONSTRUCTION, RECONSTRUCTION + 50)
    difference = image[..., 0].astype(int) - PHOTO[..., 0]
    photo_points = np.arange(400) + 1j * np.arange(300)[:, None]
    crop_points = (photo_points - nose_position) / similarity_factor + NOSE_IN_CROP
    is_inner_face = abs(crop_points - (56 + 60j)) < 38
    is_outside_head = (abs(crop_points.real - 56) > 72) | (abs(crop_points.imag - 46) > 92)
    assert (difference[is_inner_face] == 50).all()
    assert not difference[is_outside_head].any()
