import pytest
import torch


@pytest.fixture
def matcher_path(tmp_path):
    """A path without a suffix, like those in a download cache. It also seeds torch, for the matcher to save there."""
    torch.manual_seed(0)
    return tmp_path / "weights"
