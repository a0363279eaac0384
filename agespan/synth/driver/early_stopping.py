"""Stop a build whose first results show that the remaining jobs would be wasted."""

from collections.abc import Iterable

from agespan.common.errors import WorkError
from agespan.manifests.build_state.store import JobSummary

INITIAL_IDENTITY_COUNT = 3
MAX_CONSECUTIVE_FAILURES = 10


class SimilarityMonitor:
    """Detects a build in which no identity's generated images match its photos."""

    def __init__(
        self, min_similarity: float, finished_summaries: Iterable[JobSummary], *, early_stopping: bool
    ) -> None:
        self._min_similarity = min_similarity
        self._early_stopping = early_stopping
        self._identity_count = 0
        self._max_similarity = -1.0
        for summary in finished_summaries:
            self.record_job_summary(summary)

    def record_job_summary(self, summary: JobSummary) -> None:
        if summary.median_similarity is not None:
            self._identity_count += 1
            self._max_similarity = max(self._max_similarity, summary.median_similarity)

    def describe_low_similarity(self) -> str | None:
        """Return a warning if the median similarity of every identity so far is below the minimum."""
        if not self._identity_count or self._max_similarity >= self._min_similarity:
            return None
        return (
            f"All {self._identity_count} identities built are unrecognisable: the median similarity of their images "
            f"to their photos is at best {self._max_similarity:.2f}, and limits.similarity is {self._min_similarity}."
        )

    def check_similarity(self) -> None:
        """With early stopping, raise WorkError once INITIAL_IDENTITY_COUNT identities are all below the minimum."""
        if not self._early_stopping or self._identity_count < INITIAL_IDENTITY_COUNT:
            return
        if warning := self.describe_low_similarity():
            raise WorkError(
                f"{warning} The build stopped. Use 'agespan compare' to try more personalize.steps, a higher "
                "personalize.learning_rate or, for edits, edit.preserve=high. To continue regardless, lower "
                "limits.similarity."
            )


class ConsecutiveFailureMonitor:
    """Detects a failure whose cause is common to all jobs.

    Jobs are consecutive in order of submission. In order of completion, fast failures would accumulate before the
    first slow success.
    """

    def __init__(self, job_count: int, first_attempt_count: int, *, any_success: bool) -> None:
        """The first `first_attempt_count` jobs have never run. The others have failed in an earlier command."""
        self._remaining_count = job_count
        self._first_attempt_count = first_attempt_count
        self._any_success = any_success
        self._reasons_by_index: dict[int, str] = {}

    def record_success(self) -> None:
        self._remaining_count -= 1
        self._any_success = True

    def record_failure(self, job_index: int, reason: str, explanation: str) -> None:
        """Raise WorkError with `explanation` if too many jobs around `job_index` have failed for the same `reason`."""
        self._remaining_count -= 1
        if self._any_success and job_index >= self._first_attempt_count:
            return  # A repeated failure says nothing about the other jobs.
        self._reasons_by_index[job_index] = reason
        preceding_count = self._count_adjacent_failures(job_index, step=-1)
        failure_count = preceding_count + 1 + self._count_adjacent_failures(job_index, step=1)
        includes_first_job = preceding_count == job_index and not self._any_success
        max_failure_count = INITIAL_IDENTITY_COUNT if includes_first_job else MAX_CONSECUTIVE_FAILURES
        if self._remaining_count and failure_count >= max_failure_count:
            raise WorkError(
                f"{failure_count} identities in a row failed in the same way, so the build stopped. Finished work is "
                f"kept: fix the cause, and repeat the command.\n{explanation}"
            )

    def _count_adjacent_failures(self, job_index: int, step: int) -> int:
        """Count the consecutive jobs in the direction `step` that failed for the same reason as `job_index`."""
        reason = self._reasons_by_index[job_index]
        count = 0
        while self._reasons_by_index.get(job_index + (count + 1) * step) == reason:
            count += 1
        return count
