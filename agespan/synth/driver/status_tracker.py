"""The driver's records of a running build: its status file, and the journals that make resuming fast."""

import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress

from agespan.cluster.executor import Executor
from agespan.common.errors import InputError
from agespan.common.storage.files import is_disk_full, write_json
from agespan.common.storage.lease import Lease
from agespan.manifests.build_state.face_index import open_detection_journal
from agespan.manifests.build_state.store import JobSummary, open_summary_journal, sum_job_counts
from agespan.manifests.dataset import Dataset
from agespan.synth.results import FailedIdentity

_MIN_SAVE_INTERVAL_SECONDS = 1
_MAX_SAVE_INTERVAL_SECONDS = 10
_MAX_SAVE_TIME_FRACTION = 0.02  # Of the driver's time, on slow storage.
_COUNT_KEYS = ("people", "done", "drawn", "passed", "job_seconds")
_SECONDS_PER_HOUR = 3600


class StatusTracker:
    """Summarizes the jobs of a build. Workers commit each job themselves, so losing this summary costs no training."""

    def __init__(self, dataset: Dataset, lease: Lease, executor: Executor, identity_count: int) -> None:
        self._status_path = dataset.status_path
        self._lease = lease
        self._executor = executor
        self.detection_journal = open_detection_journal(dataset)
        self._summary_journal = open_summary_journal(dataset)
        self.job_summaries = {entry[0]: JobSummary(*entry) for entry in self._summary_journal.iter_previous_entries()}
        """By identity, from this and earlier commands."""
        self._previous_status = dataset.read_status()
        self._counts = {key: self._previous_status.get(key, 0) for key in _COUNT_KEYS} | {"people": identity_count}
        self._failures_by_name: dict[str, FailedIdentity] = {
            failure["name"]: failure for failure in self._previous_status.get("failed", [])
        }
        self._error: str | None = None
        self._next_save_time = time.monotonic()
        self._has_started_jobs = False
        self.is_finished = False

    @property
    def failed_identities(self) -> list[FailedIdentity]:
        """In order of identity, with those that have no number last."""
        failures = self._failures_by_name.values()
        return sorted(failures, key=lambda failure: (failure["identity"] is None, failure["identity"]))

    def discard_history(self) -> None:
        """Drop what earlier commands recorded, because the dataset is being replaced."""
        self.job_summaries.clear()
        self._previous_status = {}

    def initialize_counts(self, identity_count: int, finished_summaries: Iterable[JobSummary]) -> None:
        """Replace the previous command's counts and failures, once it is known which jobs are finished."""
        self._has_started_jobs = True
        self._counts = {"people": identity_count} | sum_job_counts(finished_summaries)
        self._failures_by_name = {}

    def record_job_summary(self, summary: JobSummary) -> None:
        self.job_summaries[summary.identity] = summary
        self._summary_journal.append_entry(summary)
        for key, count in sum_job_counts([summary]).items():
            self._counts[key] += count

    def subtract_job_counts(self, identity: int) -> None:
        """Remove the finished job of `identity` from the counts, before that job is repeated."""
        for key, count in sum_job_counts([self.job_summaries[identity]]).items():
            self._counts[key] -= count

    def record_failure(self, identity: int | None, name: str, reason: str) -> None:
        self._failures_by_name[name] = {"identity": identity, "name": name, "reason": reason}

    def clear_failure(self, name: str) -> None:
        self._failures_by_name.pop(name, None)

    def estimate_remaining_seconds(self) -> float | None:
        """Extrapolate the mean time of the finished jobs to the remaining ones, with the current worker count."""
        finished_count = self._counts["done"]
        worker_count = self._executor.worker_count
        if not (finished_count and worker_count):
            return None
        remaining_count = max(self._counts["people"] - finished_count - len(self._failures_by_name), 0)
        busy_worker_count = max(min(worker_count, remaining_count), 1)
        return round(self._counts["job_seconds"] / finished_count * remaining_count / busy_worker_count)

    def save_status_if_due(self) -> None:
        """Check the lease, and save the status at an interval that grows with the time that saving takes."""
        self._lease.check_ownership()
        start_time = time.monotonic()
        if start_time < self._next_save_time:
            return
        try:
            self.save_status()
        except OSError as error:  # The lease decides how long a storage outage may last.
            if is_disk_full(error):
                raise
        end_time = time.monotonic()
        interval = max((end_time - start_time) / _MAX_SAVE_TIME_FRACTION, _MIN_SAVE_INTERVAL_SECONDS)
        self._next_save_time = end_time + min(interval, _MAX_SAVE_INTERVAL_SECONDS)

    def save_status(self) -> None:
        """Flush both journals and write `status.json`."""
        self._lease.check_ownership()
        self.detection_journal.flush()
        self._summary_journal.flush()
        gpu_share = self._executor.placement.resource_request.gpus
        worker_hours = self._executor.total_worker_seconds / _SECONDS_PER_HOUR
        status = {
            **self._counts,
            "worker_hours": self._previous_status.get("worker_hours", 0) + worker_hours,
            "gpu_hours": self._previous_status.get("gpu_hours", 0) + worker_hours * gpu_share,
            "gpu_share": gpu_share,
            "failed": self.failed_identities,
            "stage": self._executor.current_stage,
            "workers": self._executor.worker_count,
            "seconds_left": self.estimate_remaining_seconds(),
            "finished": self.is_finished,
            "error": self._error,
        }
        write_json(self._status_path, status)

    @contextmanager
    def save_status_on_exit(self) -> Iterator[None]:
        """Save the status with any error when the block ends, if the lease is still held."""
        try:
            yield
        except Exception as error:
            if isinstance(error, InputError) and not self._has_started_jobs and self._previous_status.get("finished"):
                self.is_finished = True  # The input was refused, and the finished dataset is unchanged.
                self._counts["people"] = self._previous_status["people"]
            else:
                self._error = str(error).partition("\n")[0]
            raise
        finally:
            with suppress(OSError):
                if self._lease.is_recently_renewed:
                    self.save_status()
