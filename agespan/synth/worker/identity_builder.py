"""Fill one identity's quotas with images that pass the gates, and store the results."""

import time
from collections.abc import Iterator
from concurrent.futures import Future
from dataclasses import replace

from agespan.common.hashing import compute_sha256
from agespan.manifests.build_state.store import (
    BuildStateStore,
    JobRecord,
    JobSummary,
    get_crop_file_name,
    get_portrait_file_name,
)
from agespan.manifests.schema import PHOTO_COPY_REASON, ManifestRow
from agespan.manifests.sex_gate import SexGate, select_sex_gate
from agespan.manifests.sex_labels import add_sex_label
from agespan.synth.backends.base import IdentityGenerator
from agespan.synth.jobs import IdentityJob
from agespan.synth.row_planner import RowPlanner
from agespan.synth.worker.gates import ImageScores, find_first_gate_failure, find_privacy_failure
from agespan.synth.worker.generation import GenerationLoop, GenerationResult
from agespan.synth.worker.identity_photos import IdentityPhotos
from agespan.synth.worker.state import Worker


class IdentityBuilder:
    """Accumulates the rows and the image files of one job, and commits them. Creating it starts reading the photos."""

    def __init__(self, worker: Worker, job: IdentityJob) -> None:
        self._worker = worker
        self._job = job
        self._recipe = worker.config.recipe
        self._planner = RowPlanner(job, self._recipe)
        self._store = BuildStateStore(worker.config.dataset)
        self._generated_rows: list[ManifestRow] = []
        self._generated_files: dict[str, bytes] = {}
        self._sex_gate: SexGate | None = None
        self._earlier_record: JobRecord | None = None
        self._summary_future: Future[JobSummary] | None = None
        self.photos = IdentityPhotos(worker, self._planner)
        self.elapsed_seconds = 0.0

    def get_job(self) -> IdentityJob:
        return self._job

    def get_summary_future(self) -> Future[JobSummary]:
        """Return the result of the background task that stores the job."""
        assert self._summary_future, "The job has not been committed."
        return self._summary_future

    def reuse_staged_images(self) -> bool:
        """Commit the generated images of an earlier run of this job if all are intact, and return whether they are.

        A completed job is repeated when files are lost. If only real crops were lost, nothing needs generating.
        """
        record = self._store.read_completed_record(self._job.identity, self._job.fingerprint)
        if not record:
            return False
        generated_rows = [row for row in record.rows if row.kind != "real"]
        expected_hashes = replace(record, rows=generated_rows).get_image_hashes()
        staged_files = self._store.read_staged_images(self._job.identity)
        if any(compute_sha256(staged_files.get(name, b"")) != sha256 for name, sha256 in expected_hashes.items()):
            return False
        self._generated_rows = generated_rows
        self._generated_files = {name: staged_files[name] for name in expected_hashes}
        self.elapsed_seconds = record.seconds
        self._commit_record()
        return True

    def reuse_earlier_rows(self) -> bool:
        """Start from the rows of a job that this one extends. If they fill the quotas, commit them and return True."""
        if not self._job.earlier_fingerprints:
            return False
        record = self._store.read_completed_record(self._job.identity, *self._job.earlier_fingerprints)
        if not record:
            return False
        self._earlier_record = record
        self._generated_rows = [row for row in record.rows if row.kind != "real"]
        self.elapsed_seconds = record.seconds
        if self._plan_round():
            return False
        self._commit_record()
        return True

    def commit_failure(self, reason: str) -> None:
        """Commit the real photos, with every planned image rejected for `reason`. An extension commits nothing."""
        if self._earlier_record:
            self._summary_future = Future()
            self._summary_future.set_result(self._earlier_record.to_summary()._replace(failure=reason))
            return
        self._generated_rows = self._planner.make_failed_sample_rows(reason)
        self._commit_record(reason)

    def generate_and_commit(self, generator: IdentityGenerator) -> Iterator[None]:
        """Fill the quotas and commit the job. Yield whenever it would wait for scores, and do not count that time."""
        start_time = time.monotonic()
        for _ in self._fill_quotas(GenerationLoop(self._worker, generator, self.photos.scorer_future)):
            self.elapsed_seconds += time.monotonic() - start_time
            yield
            start_time = time.monotonic()
        self.elapsed_seconds += time.monotonic() - start_time
        self._commit_record()

    def _fill_quotas(self, loop: GenerationLoop) -> Iterator[None]:
        """Fill the quotas without the gate `sex` first, so that it changes no row if it stands down."""
        stored_count = len(self._generated_rows)
        yield from self._generate_rounds(loop)
        if "sex" in self._recipe.gates:
            self._apply_sex_gate(stored_count)
            yield from self._generate_rounds(loop)

    def _generate_rounds(self, loop: GenerationLoop) -> Iterator[None]:
        """Generate rounds of images until each target has its quota or has used all its attempts."""
        while planned_rows := self._plan_round():
            results = yield from loop.generate_with_corrections(planned_rows)
            for result in results:
                self._record_result(result)

    def _apply_sex_gate(self, stored_count: int) -> None:
        """Apply the gate `sex` to all generated rows after the first `stored_count`, unless it stands down."""
        photo_rows = [photo.row for photo in self.photos.wait_for_all_photos()]
        stored_rows = self._generated_rows[:stored_count]
        new_rows = self._generated_rows[stored_count:]
        quotas = self._recipe.sample.get_quotas(self._job.split)
        gate = select_sex_gate(photo_rows + stored_rows, new_rows, quotas, self._recipe.limits.sex)
        if gate is None:
            return
        self._sex_gate = gate
        self._generated_rows = stored_rows + [gate.apply_to_row(row) for row in new_rows]
        for row in self._generated_rows:
            if row.reason:
                self._generated_files.pop(get_crop_file_name(row.key), None)
                self._generated_files.pop(get_portrait_file_name(row.key), None)

    def _plan_round(self) -> list[ManifestRow]:
        """Return the rows to generate next."""
        return self._planner.make_missing_sample_rows(self._generated_rows)

    def _record_result(self, result: GenerationResult) -> None:
        """Apply the gates to `result`, and add its row and, unless it is rejected, its files."""
        row = replace(
            result.request.row,
            steering=round(result.request.steering, 6) or None,
            lpips=None if result.lpips is None else round(result.lpips, 4),
        )
        if isinstance(result.outcome, str):
            row = replace(row, reason=result.outcome)
        else:
            scores, crop_jpeg, portrait_jpeg = result.outcome
            row = self._apply_gates(_add_scores(row, scores), scores)
            if self._sex_gate:
                row = self._sex_gate.apply_to_row(row)
            if not row.reason:
                self._generated_files[get_crop_file_name(row.key)] = crop_jpeg
                self._generated_files[get_portrait_file_name(row.key)] = portrait_jpeg
                row = replace(row, sha256=compute_sha256(crop_jpeg), portrait_sha256=compute_sha256(portrait_jpeg))
        self._generated_rows.append(row)

    def _apply_gates(self, row: ManifestRow, scores: ImageScores) -> ManifestRow:
        """Return `row` with its `failed_gate`, and with a `reason` if the image must not be stored."""
        recipe = self._recipe
        if row.kind == "edited" and not row.target_age:
            # An edit to the same age is the source photo, however poorly the engine reconstructs it.
            return replace(row, reason=PHOTO_COPY_REASON, failed_gate=PHOTO_COPY_REASON)
        if privacy_failure := find_privacy_failure(recipe.gates, scores, recipe.limits):
            return replace(row, reason=privacy_failure, failed_gate=privacy_failure)
        failed_gate = find_first_gate_failure(recipe.gates, scores, recipe.limits)
        if row.role == "probe":  # Rejecting probes would leave only the easy ones to evaluate.
            return replace(row, failed_gate=failed_gate)
        return replace(row, reason=failed_gate, failed_gate=failed_gate)

    def _commit_record(self, failure: str | None = None) -> None:
        """Start storing the record and the files of all real and generated images, in the background."""
        job = self._job
        photos = self.photos.wait_for_all_photos()
        real_rows = [photo.row for photo in photos]
        files = {get_crop_file_name(photo.row.key): photo.crop_jpeg for photo in photos}
        if self._earlier_record:  # Its images are in shards, or else still staged.
            real_rows = [row for row in self._earlier_record.rows if row.kind == "real"]
            files = self._store.read_staged_images(job.identity)
        files |= self._generated_files
        record = JobRecord(
            job.identity, job.fingerprint, real_rows + self._generated_rows, failure, self.elapsed_seconds
        )
        self._summary_future = self._worker.thread_pool.submit_task("storing", self._store.commit_job, record, files)


def _add_scores(row: ManifestRow, scores: ImageScores) -> ManifestRow:
    """Return `row` with `scores` in its columns, at the manifest's precision."""
    return replace(
        add_sex_label(row, scores.sex),
        measured_age=round(scores.estimated_age, 1),
        similarity=round(scores.similarity, 4),
        turn=round(scores.pose_angle, 1),
        quality=None if scores.quality is None else round(scores.quality, 4),
        resemblance=round(scores.copy_score, 4),
    )
