"""Run identity jobs on the workers, and record their results and failures."""

import logging
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial

from agespan.cluster import actor
from agespan.cluster.actor import JobFailure
from agespan.cluster.executor import ModelWorkers
from agespan.common.batches import get_balanced_batch_size
from agespan.common.errors import InputError
from agespan.common.gc_control import pause_gc
from agespan.manifests.build_state.store import BuildStateStore, JobRecord, JobSummary
from agespan.manifests.splits import IdentityEntry
from agespan.synth.backends.registry import get_backend_spec
from agespan.synth.driver.early_stopping import ConsecutiveFailureMonitor, SimilarityMonitor
from agespan.synth.driver.job_planner import JobPlanner
from agespan.synth.driver.status_tracker import StatusTracker
from agespan.synth.jobs import IdentityJob, JobResult, Workload
from agespan.synth.row_planner import RowPlanner
from agespan.synth.worker.factory import run_unrecorded_jobs

log = logging.getLogger(__name__)

# A GPU worker gets several jobs in each call, so that it reads and stores some while another trains.
_MIN_GPU_JOBS_PER_CALL = 3
# Any other failure's reason may name a file or an identity, and must not enter the manifest.
_SHAREABLE_FAILURE_REASONS = (actor.OUT_OF_MEMORY, actor.WORKER_DIED, actor.NODE_LOST, actor.TIMED_OUT)


class IdentityJobRunner:
    """Knows which identities of a build are finished, and runs the jobs of the others."""

    @pause_gc()
    def __init__(
        self,
        planner: JobPlanner,
        store: BuildStateStore,
        workers: ModelWorkers,
        status_tracker: StatusTracker,
        *,
        early_stopping: bool,
    ) -> None:
        """With `early_stopping`, `run_jobs` raises WorkError on repeated failures or, with gates, low similarity."""
        self._planner = planner
        self._store = store
        self._workers = workers
        self._status_tracker = status_tracker
        self._early_stopping = early_stopping
        self._seconds_by_stage = Counter[str]()
        self._execution_counts = defaultdict[str, Counter[str]](Counter)

        self.pending_identities: list[IdentityEntry] = []
        finished_summaries: list[JobSummary] = []
        for entry in planner.iter_identities_with_detections():
            summary = status_tracker.job_summaries.get(entry.identity)
            if summary and not summary.failure and summary.fingerprint == planner.compute_fingerprint(entry):
                finished_summaries.append(summary)
            else:
                self.pending_identities.append(entry)
        self.resumed_identities = {summary.identity for summary in finished_summaries}
        self.built_identities: set[int] = set()
        self._repaired_identities: set[int] = set()

        recipe = planner.recipe
        self.similarity_monitor = SimilarityMonitor(
            recipe.limits.similarity, finished_summaries, early_stopping=early_stopping and bool(recipe.gates)
        )
        status_tracker.initialize_counts(len(planner.identities), finished_summaries)

    def run_jobs(
        self, entries: Sequence[IdentityEntry], task: Callable[..., list[JobResult]], *, is_repair: bool
    ) -> None:
        """Run `task` on the job of each of `entries`. Those that have failed before come last.

        `is_repair` means that they have lost images.
        """
        if is_repair:
            self._mark_unfinished(entries)
        summaries = self._status_tracker.job_summaries
        previously_failed = {identity for identity, summary in summaries.items() if summary.failure}
        entries = sorted(entries, key=lambda entry: entry.identity in previously_failed)
        indices_by_identity = {entry.identity: index for index, entry in enumerate(entries)}
        failure_monitor = ConsecutiveFailureMonitor(
            len(entries),
            len(indices_by_identity.keys() - previously_failed),
            any_success=bool(self.resumed_identities or self.built_identities),
        )
        self.similarity_monitor.check_similarity()

        workload = self._plan_workload(len(entries))
        # A repaired identity has a job record, which workers must not take for a finished job.
        record_store = None if is_repair else self._store
        results = self._workers.map_jobs(
            "Building people",
            partial(run_unrecorded_jobs, partial(task, workload=workload), record_store),
            map(self._planner.create_job, entries),
            len(entries),
            self._status_tracker.estimate_remaining_seconds,
            workload.jobs_per_call,
        )
        for job, result in results:
            job_index = indices_by_identity[job.identity]
            self._record_result(job, entries[job_index].name, result, job_index, failure_monitor)

    def get_mean_stage_seconds(self) -> dict[str, float]:
        """Return the mean time of each stage over the identities that this command built."""
        built_count = max(len(self.built_identities), 1)
        return {stage: seconds / built_count for stage, seconds in self._seconds_by_stage.items()}

    def get_execution_counts(self) -> dict[str, dict[str, int]]:
        """Return, for each stage and face analysis model, how many identities took each execution path."""
        return {stage: dict(counts) for stage, counts in self._execution_counts.items()}

    def _mark_unfinished(self, entries: Sequence[IdentityEntry]) -> None:
        """Remove `entries` from the finished identities."""
        self._repaired_identities.update(entry.identity for entry in entries)
        finished_identities = self.resumed_identities | self.built_identities
        repeated_identities = finished_identities & {entry.identity for entry in entries}
        for identity in repeated_identities:
            self._status_tracker.subtract_job_counts(identity)
        self.resumed_identities -= repeated_identities
        self.built_identities -= repeated_identities

    def _plan_workload(self, identity_count: int) -> Workload:
        """Choose the jobs per call, with smaller identity batches where full ones would leave workers idle."""
        placement = self._workers.executor.placement
        use_gpu = bool(placement.resource_request.gpus)
        jobs_per_worker = math.ceil(identity_count / placement.initial_worker_count)
        recipe = self._planner.recipe
        max_jobs_per_call = get_backend_spec(recipe.engine).get_max_identities_per_batch(recipe, use_gpu)
        if use_gpu:
            max_jobs_per_call = max(max_jobs_per_call, _MIN_GPU_JOBS_PER_CALL)
        return Workload(jobs_per_worker, get_balanced_batch_size(jobs_per_worker, max_jobs_per_call))

    def _record_result(
        self,
        job: IdentityJob,
        name: str,
        result: JobResult | JobFailure,
        job_index: int,
        failure_monitor: ConsecutiveFailureMonitor,
    ) -> None:
        """Record one job's result, and raise WorkError if the build should stop early."""
        if isinstance(result, JobFailure):
            self._status_tracker.record_job_summary(self._commit_failed_job(job, result))
            reason = str(result)
            failure_kind = result.reason
            explanation = f"{reason}\n{result.stack_trace}".strip()
        else:
            self._status_tracker.record_job_summary(result.summary)
            if result.summary.failure is None:
                failure_monitor.record_success()
                self._record_success(name, result)
                return
            reason = failure_kind = explanation = result.summary.failure

        self._status_tracker.record_failure(job.identity, name, reason)
        log.warning("%r failed: %s.", name, reason)
        if self._early_stopping:
            failure_monitor.record_failure(job_index, failure_kind, explanation)

    def _record_success(self, name: str, result: JobResult) -> None:
        summary, stage_seconds, execution_paths = result
        self._status_tracker.clear_failure(name)
        if stage_seconds is None:  # The worker found the job's record, and ran nothing.
            self.resumed_identities.add(summary.identity)
        else:
            self.built_identities.add(summary.identity)
            self._seconds_by_stage.update(stage_seconds)
        for stage, path in execution_paths.items():
            self._execution_counts[stage][path] += 1
        self.similarity_monitor.record_job_summary(summary)
        self.similarity_monitor.check_similarity()

    def _commit_failed_job(self, job: IdentityJob, failure: JobFailure) -> JobSummary:
        """Store manifest rows for a job whose worker could not, so that its samples count as failures to acquire.

        An identity that has a completed record keeps it, unless that record's images are lost.
        """
        reason = failure.reason if failure.reason in _SHAREABLE_FAILURE_REASONS else "worker error"
        if job.identity not in self._repaired_identities:
            with suppress(InputError):  # A corrupt record is replaced.
                if record := self._store.read_completed_record(
                    job.identity, job.fingerprint, *job.earlier_fingerprints
                ):
                    return record.to_summary()._replace(failure=reason)
        rows = RowPlanner(job, self._planner.recipe).make_failed_job_rows(reason)
        self._status_tracker.save_status_if_due()
        return self._store.commit_job(JobRecord(job.identity, job.fingerprint, rows, reason), {})
