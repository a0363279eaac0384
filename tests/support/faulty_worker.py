"""Fake workers that inject a fault into the jobs of selected identities."""

import os
from dataclasses import dataclass
from enum import Enum, auto

from tests.support.fake_worker import FakeTasks

_MIN_SUFFICIENT_OOM_LEVEL = 2


class Fault(Enum):
    """The ways in which a worker can fail."""

    SETUP_ERROR = auto()
    """`start_worker` raises, whichever identities are selected."""
    UNREADABLE_PHOTOS = auto()
    """Face detection raises OSError."""
    JOB_ERROR = auto()
    """The job raises ValueError with a photo's path in its message."""
    PROCESS_EXIT = auto()
    """The worker's process exits during the job."""
    OUT_OF_MEMORY = auto()
    """The job raises MemoryError until the batch sizes have been halved twice."""


@dataclass(frozen=True, kw_only=True)
class FaultyTasks(FakeTasks):
    """Fake tasks that fail with `fault`."""

    fault: Fault
    affected_names: tuple[str, ...] | None = None
    """Substrings of the photo paths of the identities that fail, or None for all identities."""

    def start_worker(self, config):
        if self.fault is Fault.SETUP_ERROR:
            raise RuntimeError("no models")
        return config

    def detect_identity_faces(self, config, job):
        if self.fault is Fault.UNREADABLE_PHOTOS and self._is_affected(job.paths[0]):
            raise OSError(f"Cannot reach {job.paths[0]}")
        return super().detect_identity_faces(config, job)

    def build_identity(self, config, job):
        photo_path = job.source_photos[0].path
        if self._is_affected(photo_path):
            if self.fault is Fault.PROCESS_EXIT:
                os._exit(1)
            if self.fault is Fault.JOB_ERROR:
                raise ValueError(f"Cannot process {photo_path}")
            if self.fault is Fault.OUT_OF_MEMORY and config.oom_level < _MIN_SUFFICIENT_OOM_LEVEL:
                raise MemoryError
        return super().build_identity(config, job)

    def _is_affected(self, photo_path):
        return self.affected_names is None or any(name in photo_path for name in self.affected_names)
