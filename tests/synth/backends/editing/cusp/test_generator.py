"""The CUSP generator's response to its mask and blur sigmas."""

import pytest
import torch

from agespan.config.editing import ArchitectureSettings
from agespan.synth.backends.editing.cusp.generator import CuspGenerator

FRAME_SIZE = 32


@pytest.fixture
def edit_frame():
    """A function that edits one random frame under a constant mask."""
    generator = CuspGenerator(ArchitectureSettings(size=FRAME_SIZE, width=16))
    source = generator.encode_frames(torch.randn(1, 3, FRAME_SIZE, FRAME_SIZE))
    noise = torch.zeros(1, 2, FRAME_SIZE, FRAME_SIZE)

    def decode_frame(*, mask_value, mask_sigma, global_sigma):
        masks = torch.full((1, 1, FRAME_SIZE, FRAME_SIZE), mask_value, dtype=torch.float32)
        blur_sigmas = torch.tensor([mask_sigma, global_sigma], dtype=torch.float32)
        return generator.decode_features(source, masks, blur_sigmas, torch.tensor([50]), noise)

    return decode_frame


def test_empty_mask_equals_zero_mask_sigma(edit_frame):
    torch.testing.assert_close(
        edit_frame(mask_value=0, mask_sigma=8, global_sigma=2), edit_frame(mask_value=1, mask_sigma=0, global_sigma=2)
    )


def test_mask_sigma_under_full_mask_equals_global_sigma(edit_frame):
    torch.testing.assert_close(
        edit_frame(mask_value=1, mask_sigma=8, global_sigma=0), edit_frame(mask_value=0, mask_sigma=0, global_sigma=8)
    )


def test_mask_changes_the_edit_at_nonzero_mask_sigma(edit_frame):
    masked_edit = edit_frame(mask_value=1, mask_sigma=8, global_sigma=2)
    unmasked_edit = edit_frame(mask_value=0, mask_sigma=8, global_sigma=2)
    assert not torch.allclose(masked_edit, unmasked_edit, atol=1e-3)
