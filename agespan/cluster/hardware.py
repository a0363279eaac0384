"""The hardware that a command requests."""

from dataclasses import dataclass
from typing import Literal

from agespan.cluster.settings import ClusterSettings
from agespan.common.errors import InputError

type DeviceName = Literal["auto", "cpu", "cuda"]


@dataclass(frozen=True)
class HardwareRequest:
    """The recipe keys `device`, `workers`, `threads` and `cluster`."""

    device: DeviceName
    worker_count: int | None
    """None requests as many workers as fit."""
    thread_count: int
    """Threads of each CPU worker."""
    cluster: ClusterSettings

    def should_use_gpu(self, gpu_count: int) -> bool:
        """Return whether work runs on the `gpu_count` available GPUs. Raise InputError if `cuda` has none."""
        if gpu_count and self.device != "cpu":
            return True
        if self.device == "cuda":
            raise InputError("The recipe's device is cuda, but there is no GPU that torch can use.")
        return False
