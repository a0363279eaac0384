"""Choose batch sizes that fit in GPU memory."""

from collections.abc import Callable
from dataclasses import dataclass

import torch

_USABLE_FRACTION = 0.8  # The rest is for fragmentation, and for face analysis in other threads.


@dataclass(frozen=True)
class MemoryBudget:
    """The GPU memory that a worker may use."""

    gpu_fraction: float = 1
    """The fraction of the GPU's memory that this process may use."""
    oom_level: int = 0
    """The number of earlier out-of-memory errors. Each halves the batch sizes."""

    def estimate_batch_size(self, run_trial: Callable[[int], object], max_batch_size: int, device: torch.device) -> int:
        """Return the largest batch size up to `max_batch_size` whose peak allocation fits, halved for `oom_level`.

        `run_trial(batch_size)` does all the work of one batch. On a CPU it is not called.
        """
        batch_size = self._probe_batch_size(run_trial, max_batch_size) if device.type == "cuda" else max_batch_size
        return max(batch_size // 2**self.oom_level, 1)

    def _probe_batch_size(self, run_trial: Callable[[int], object], max_batch_size: int) -> int:
        """Return the largest batch size that fits on the current GPU, by extrapolating the peak of `run_trial`.

        Memory per item never rises with the batch size, so extrapolation is safe. It falls where a stage, such as
        decoding, runs in fixed chunks, so the estimate is repeated until it stops growing.
        """
        torch.cuda.empty_cache()
        free_bytes, total_bytes = torch.cuda.mem_get_info()
        available_bytes = min(free_bytes, total_bytes * self.gpu_fraction - torch.cuda.memory_reserved())
        baseline_bytes = torch.cuda.memory_allocated()
        batch_size = 1
        while batch_size < max_batch_size:
            torch.cuda.reset_peak_memory_stats()
            run_trial(batch_size)
            peak_bytes = max(torch.cuda.max_memory_allocated() - baseline_bytes, 1)
            torch.cuda.empty_cache()
            estimate = int(batch_size * _USABLE_FRACTION * available_bytes / peak_bytes)
            if estimate <= batch_size:
                break
            batch_size = min(estimate, max_batch_size)
        return batch_size
