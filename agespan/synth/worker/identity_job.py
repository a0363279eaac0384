"""Run identity jobs in batches: train them together, and interleave their generation."""

import gc
import time
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import batched
from typing import NamedTuple

from agespan.common import heartbeat
from agespan.manifests.build_state.store import (
    BuildStateStore,
)
from agespan.synth.backends.base import IdentityGenerator
from agespan.synth.jobs import IdentityJob, JobResult, SharedJobs, Workload
from agespan.synth.worker.identity_builder import IdentityBuilder
from agespan.synth.worker.state import Worker


class _TrainedIdentity(NamedTuple):
    job: IdentityJob
    generator: IdentityGenerator
    training_seconds: float


def build_identities(
    worker: Worker, jobs: Sequence[IdentityJob], workload: Workload, shared_jobs: Sequence[SharedJobs] = ()
) -> list[JobResult]:
    """Write the images and the record of each of `jobs`. The seconds of each stage are divided equally among them."""
    with worker.thread_pool.track_job() as timer:
        builders = [IdentityBuilder(worker, job) for job in jobs]
        pending_builders = []
        for builder in builders:
            if not (builder.reuse_staged_images() or builder.reuse_earlier_rows()):
                pending_builders.append(builder)
        if pending_builders:
            identities_per_batch = worker.backend.prepare_workload(workload)
            for batch in batched(pending_builders, identities_per_batch):
                trained_identities = _build_batch(worker, batch)
                for other_build in shared_jobs:
                    _run_shared_jobs(other_build, trained_identities, worker.config.oom_level)
                    gc.collect()  # Free that build's models before the next one loads its own.
        summaries = worker.thread_pool.wait_for_results(builder.get_summary_future() for builder in builders)
    stage_seconds = {stage: seconds / len(jobs) for stage, seconds in timer.seconds_by_stage.items()}
    return [JobResult(summary, stage_seconds, worker.get_execution_paths()) for summary in summaries]


def _build_batch(worker: Worker, builders: Sequence[IdentityBuilder]) -> list[_TrainedIdentity]:
    """Have the backend prepare the identities of `builders` together, generate their images, and return them."""
    start_time = time.monotonic()
    generators = worker.backend.prepare_identities([builder.photos for builder in builders])
    seconds_per_identity = (time.monotonic() - start_time) / len(builders)
    coroutines = []
    trained_identities = []
    for builder, generator in zip(builders, generators, strict=True):
        builder.elapsed_seconds += seconds_per_identity
        if isinstance(generator, str):
            builder.commit_failure(generator)
        else:
            coroutines.append(builder.generate_and_commit(generator))
            trained_identities.append(_TrainedIdentity(builder.get_job(), generator, seconds_per_identity))
    _run_round_robin(coroutines)
    return trained_identities


def _run_shared_jobs(shared_jobs: SharedJobs, trained_identities: Sequence[_TrainedIdentity], oom_level: int) -> None:
    """Run each unfinished one of `shared_jobs` that has the source photos of one of `trained_identities`.

    The tuned weights stay in memory, since a whole model takes gigabytes. Each job's time includes their training.
    """
    store = BuildStateStore(shared_jobs.dataset)
    job_pairs = [
        (job, trained)
        for trained in trained_identities
        for job in shared_jobs.jobs
        if job.source_photos == trained.job.source_photos
        and not store.read_completed_record(job.identity, job.fingerprint)
    ]
    if not job_pairs:
        return
    heartbeat.record_progress(heartbeat.LONG_CALL_GRACE_SECONDS)
    worker: Worker = shared_jobs.start_worker(oom_level)
    heartbeat.reset_heartbeat()
    with worker.thread_pool.track_job():
        builders = [IdentityBuilder(worker, job) for job, _ in job_pairs]
        coroutines = []
        for builder, (_, trained) in zip(builders, job_pairs, strict=True):
            builder.elapsed_seconds = trained.training_seconds
            generator = worker.backend.reuse_training(builder.photos, trained.generator)
            coroutines.append(builder.generate_and_commit(generator))
        _run_round_robin(coroutines)
        worker.thread_pool.wait_for_results(builder.get_summary_future() for builder in builders)


def _run_round_robin(coroutines: Iterable[Iterator[None]]) -> None:
    """Advance each of `coroutines` to its next `yield` in rotation, until all have returned."""
    queue = deque(coroutines)
    while queue:
        coroutine = queue.popleft()
        with suppress(StopIteration):
            next(coroutine)
            queue.append(coroutine)
