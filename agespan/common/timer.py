"""Measure the time spent in each stage of a job."""

import threading
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager


class StageTimer:
    """Accumulates seconds by stage, summed over threads. Use it as `with timer("reading"): ...`."""

    def __init__(self) -> None:
        self.seconds_by_stage = defaultdict[str, float](float)
        self._lock = threading.Lock()

    @contextmanager
    def __call__(self, stage: str) -> Iterator[None]:
        """Add the duration of the block to `seconds_by_stage[stage]`, even if the block raises."""
        start_time = time.monotonic()
        try:
            yield
        finally:
            with self._lock:
                self.seconds_by_stage[stage] += time.monotonic() - start_time
