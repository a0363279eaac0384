import pytest
import torch

from agespan.torch_utils.memory import MemoryBudget

GIB = 2**30
BASELINE_GIB = 5


@pytest.fixture
def estimate_batch_size(monkeypatch):
    """A function that probes a mock 80 GiB GPU with a trial that allocates `get_peak_gib(batch_size)`."""

    def estimate_batch_size(get_peak_gib, free_gib, **budget_options):
        peaks_gib = []
        cuda_functions = {
            "memory_allocated": lambda: BASELINE_GIB * GIB,
            "memory_reserved": lambda: BASELINE_GIB * GIB,
            "max_memory_allocated": lambda: (BASELINE_GIB + peaks_gib[-1]) * GIB,
            "mem_get_info": lambda: (free_gib * GIB, 80 * GIB),
            "reset_peak_memory_stats": lambda: None,
        }
        for name, function in cuda_functions.items():
            monkeypatch.setattr(torch.cuda, name, function)
        batch_size = MemoryBudget(**budget_options).estimate_batch_size(
            lambda size: peaks_gib.append(get_peak_gib(size)), 32, torch.device("cuda")
        )
        # Only the first trial, at batch size 1, may exceed the free memory.
        assert all(peak <= free_gib for peak in peaks_gib[1:])
        return batch_size

    return estimate_batch_size


@pytest.mark.parametrize(("free_gib", "gpu_fraction", "expected"), [(70, 1, 32), (6, 1, 3), (70, 0.1, 1), (0, 1, 1)])
def test_batch_fits_the_free_part_of_the_gpu_fraction(estimate_batch_size, free_gib, gpu_fraction, expected):
    assert estimate_batch_size(lambda size: 1.5 * size, free_gib, gpu_fraction=gpu_fraction) == expected


@pytest.mark.parametrize(("free_gib", "expected"), [(8, 25), (4, 3)])
def test_stage_with_fixed_chunks_limits_the_batch_only_if_a_chunk_does_not_fit(estimate_batch_size, free_gib, expected):
    assert estimate_batch_size(lambda size: max(min(size, 4), 0.25 * size), free_gib) == expected


def test_each_oom_level_halves_the_batch(estimate_batch_size):
    assert estimate_batch_size(lambda size: size, 70, oom_level=2) == 8
