import pytest
import torch


@pytest.fixture(autouse=True)
def fixed_torch_seed():
    torch.manual_seed(0)
