"""Test the blur operator against SciPy, and the recipe key that sets its sigmas."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.ndimage import gaussian_filter

from agespan import InputError
from agespan.config.recipe import load_recipe
from agespan.synth.backends.editing.blur import apply_gaussian_blur, apply_masked_blur

FEATURE_MAPS = torch.randn(2, 3, 24, 24, generator=torch.Generator().manual_seed(0))
SIGMAS = st.floats(0, 2.25).map(lambda sigma: round(sigma, 2))


def blur_with_scipy(feature_maps, sigma):
    """Apply a Gaussian filter with 19 taps and zero padding."""
    return gaussian_filter(np.asarray(feature_maps), sigma, mode="constant", radius=9, axes=(-2, -1))


@given(SIGMAS, SIGMAS)
def test_gaussian_blur_matches_scipy_with_sigma_per_sample(first_sigma, second_sigma):
    expected = [blur_with_scipy(FEATURE_MAPS[0], first_sigma), blur_with_scipy(FEATURE_MAPS[1], second_sigma)]
    blurred_maps = apply_gaussian_blur(FEATURE_MAPS, torch.tensor([first_sigma, second_sigma]))
    np.testing.assert_allclose(blurred_maps, expected, atol=1e-5)


@given(SIGMAS, SIGMAS)
def test_both_blurs_apply_inside_mask(mask_sigma, global_sigma):
    masks = torch.zeros(2, 1, 96, 96)
    masks[..., :50] = 1  # At the resolution of the maps, this covers 12.5 columns.
    column_weights = np.r_[np.ones(12), 0.5, np.zeros(11)]
    expected_outside = blur_with_scipy(FEATURE_MAPS, global_sigma)
    expected_inside = blur_with_scipy(expected_outside, mask_sigma)
    expected = column_weights * expected_inside + (1 - column_weights) * expected_outside
    blurred_maps = apply_masked_blur(FEATURE_MAPS, masks, torch.tensor([mask_sigma, global_sigma]))
    np.testing.assert_allclose(blurred_maps, expected, atol=1e-5)


@pytest.mark.parametrize(
    ("preserve", "expected_sigmas"),
    [("high", (0, 0)), ("custom", (8, 1.8)), ("low", (8, 4.5)), ("9, 0.5", (9, 0.5)), ([1, 2], (1, 2))],
)
def test_preserve_accepts_presets_and_sigma_pairs(preserve, expected_sigmas):
    assert load_recipe({"edit": {"preserve": preserve}}).edit.preserve == expected_sigmas


@pytest.mark.parametrize("preserve", ["medium", "8", "1,2,3", "9.5,0", "-1,0", "nan,0", 3, None, {"masked": 1}])
def test_preserve_rejects_other_values(preserve):
    with pytest.raises(InputError, match="choose from high, custom, low"):
        load_recipe({"edit": {"preserve": preserve}})
