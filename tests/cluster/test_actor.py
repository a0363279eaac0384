"""The classification of exceptions as job failures."""

import numpy as np
import pytest
import torch

from agespan.cluster.actor import JobFailure


@pytest.mark.parametrize("allocate_array", [torch.empty, np.empty], ids=["torch", "numpy"])
def test_failed_cpu_allocation_is_out_of_memory(allocate_array):
    with pytest.raises((RuntimeError, MemoryError)) as raised:
        allocate_array(2**58)
    assert JobFailure.from_exception(raised.value).reason == "out of memory"


def test_failed_cuda_allocation_is_out_of_memory():
    assert JobFailure.from_exception(torch.OutOfMemoryError("CUDA out of memory.")).reason == "out of memory"
