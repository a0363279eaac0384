"""Run `agespan` with workers that load no model, so that the rest of a build can be timed and interrupted cheaply.

    python -m tests.support.fake_worker SECONDS LOG build PHOTOS --out DATASET …

Each identity's job sleeps for SECONDS, and appends its start and end times to LOG. Its images are small JPEG files
that depend only on the seeds. The driver, the cluster and the storage are real.
"""

import json
import sys
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cache, partialmethod
from pathlib import Path
from typing import NamedTuple
from unittest.mock import patch

import numpy as np

from agespan.common import heartbeat
from agespan.common.hashing import compute_sha256
from agespan.manifests.build_state.detections import FaceDetection, IdentityDetections
from agespan.manifests.build_state.store import (
    BuildStateStore,
    JobRecord,
    JobSummary,
    get_crop_file_name,
    get_portrait_file_name,
)
from agespan.manifests.images import encode_jpeg
from agespan.manifests.schema import ManifestRow
from agespan.synth.driver.builder import DatasetBuilder
from agespan.synth.jobs import DetectionJob, IdentityJob, JobResult, WorkerConfig, Workload
from agespan.synth.metric_results import DatasetMetrics, Diversity
from agespan.synth.row_planner import RowPlanner

FAKE_BUILD_OVERRIDES = {"personalize.steps": 0, "sample.groups": ["old"], "sample.keep": 1}
"""Overrides of the `demo` preset. A build without training steps needs no regularization set."""

_DEFAULT_MEASURED_AGE = 30
_LANDMARK_COUNT = 5
_MODEL_METRIC_NAMES = ("fnmr", "fid", "kid", "inception_score", "clip_score")


class JobLogEntry(NamedTuple):
    """One line of the job log. Times are in seconds since the epoch."""

    identity: int
    start_time: float
    end_time: float


@dataclass(frozen=True)
class FakeTasks:
    """Replaces `agespan.synth.worker.tasks`. A fake worker is only its `WorkerConfig`."""

    job_seconds: float = 0
    log_path: Path | None = None
    """The file to which each identity's job appends a `JobLogEntry`."""

    @contextmanager
    def patch_build_tasks(self) -> Iterator[None]:
        """Make every build that starts in the `with` block run these tasks."""
        with patch.object(DatasetBuilder, "__init__", partialmethod(DatasetBuilder.__init__, tasks=self)):
            yield

    def start_worker(self, config: WorkerConfig) -> WorkerConfig:
        return config

    def detect_identity_faces(self, _: WorkerConfig, job: DetectionJob) -> IdentityDetections:
        """Return one face for each photo without reading it. Its hash is that of its directory name and file name."""
        detections = []
        for path in job.paths:
            relative_path = "/".join(path.split("/")[-2:])
            detections.append(create_face_detection(path, compute_sha256(relative_path.encode())))
        return IdentityDetections.from_detections(detections, {})

    def prepare_regularization(self, *_: object) -> None:
        raise NotImplementedError("FakeTasks cannot create a regularization set. Build with FAKE_BUILD_OVERRIDES.")

    def build_identities(self, config: WorkerConfig, jobs: list[IdentityJob], workload: Workload) -> list[JobResult]:
        return [JobResult(self.build_identity(config, job), stage_seconds={}) for job in jobs]

    def build_identity(self, config: WorkerConfig, job: IdentityJob) -> JobSummary:
        """Sleep for `job_seconds`, log the job, and commit it with every planned image accepted."""
        start_time = time.time()
        heartbeat.record_progress(self.job_seconds)
        time.sleep(self.job_seconds)
        if self.log_path:
            with self.log_path.open("a") as log_file:
                log_file.write(f"{job.identity} {start_time} {time.time()}\n")

        rows, images_by_file_name = _create_rows_and_images(RowPlanner(job, config.recipe))
        record = JobRecord(job.identity, job.fingerprint, rows, seconds=time.time() - start_time)
        store = BuildStateStore(config.dataset)
        if job.earlier_fingerprints and (
            earlier := store.read_completed_record(job.identity, *job.earlier_fingerprints)
        ):
            for file_name in earlier.get_image_hashes():  # As a real worker does, leave these where they are.
                del images_by_file_name[file_name]
            images_by_file_name |= store.read_staged_images(job.identity)
        return store.commit_job(record, images_by_file_name)

    def compute_dataset_metrics(self, *_: object) -> DatasetMetrics:
        """Report every metric as not computed."""
        diversity: Diversity = {"embedding": None, "appearance": None}
        return {
            "people": 0,
            "diversity": {"generated": diversity, "real": diversity},
            "fnmr": None,
            "fid": None,
            "kid": None,
            "inception_score": None,
            "clip_score": None,
            "not_computed": dict.fromkeys(_MODEL_METRIC_NAMES, "no model was run"),
        }


def create_face_detection(path: str, pixel_hash: str) -> FaceDetection:
    """Return a detection whose bounding box and landmarks are all zero."""
    bounding_box = [0.0, 0.0, 0.0, 0.0]
    landmarks = [[0.0, 0.0] for _ in range(_LANDMARK_COUNT)]
    return FaceDetection(path, pixel_hash, bounding_box, landmarks)


def write_empty_photos(directory: Path, identity_count: int, photos_per_identity: int, first_index: int = 0) -> Path:
    """Write a collection of empty files, which `FakeTasks` distinguishes by name, and return `directory`."""
    for identity_index in range(first_index, first_index + identity_count):
        identity_directory = directory / f"person {identity_index:06d}"
        identity_directory.mkdir(parents=True)
        for photo_index in range(photos_per_identity):
            (identity_directory / f"photo {photo_index:02d}.jpg").touch()
    return directory


def to_override_flags(overrides: Mapping[str, object]) -> list[str]:
    """Return the `--set KEY=VALUE` arguments that are equivalent to `overrides`."""
    flags = []
    for key, value in overrides.items():
        flags += ["--set", f"{key}={json.dumps(value)}"]
    return flags


def make_fake_build_command(job_seconds: float, log_path: Path, *arguments: object) -> list[str]:
    """Return the command line of `agespan ARGUMENTS` with `FakeTasks(job_seconds, log_path)` and its recipe."""
    program = [sys.executable, "-m", "tests.support.fake_worker", str(job_seconds), str(log_path)]
    recipe_flags = ["--recipe", "demo", *to_override_flags(FAKE_BUILD_OVERRIDES)]
    return [*program, *map(str, arguments), *recipe_flags]


def read_job_log(log_path: Path) -> list[JobLogEntry]:
    """Return the jobs logged so far. A last line that a worker is still writing is ignored."""
    if not log_path.exists():
        return []
    *complete_lines, _ = log_path.read_text().split("\n")
    entries = []
    for line in complete_lines:
        identity, start_time, end_time = line.split()
        entries.append(JobLogEntry(int(identity), float(start_time), float(end_time)))
    return entries


def _create_rows_and_images(row_planner: RowPlanner) -> tuple[list[ManifestRow], dict[str, bytes]]:
    """Return the manifest rows of a job in which every image passes the gates, and the images by file name."""
    rows = []
    images_by_file_name = {}
    for row, photo in row_planner.make_photo_rows():
        crop = _create_unique_jpeg(photo.pixel_hash)
        images_by_file_name[get_crop_file_name(row.key)] = crop
        rows.append(replace(row, measured_age=_DEFAULT_MEASURED_AGE, sha256=compute_sha256(crop)))
    for row in row_planner.make_failed_sample_rows(""):
        crop = _create_unique_jpeg(f"crop {row.seed}")
        portrait = _create_unique_jpeg(f"portrait {row.seed}")
        images_by_file_name[get_crop_file_name(row.key)] = crop
        images_by_file_name[get_portrait_file_name(row.key)] = portrait
        accepted_row = replace(
            row,
            reason=None,
            measured_age=row.target_age or _DEFAULT_MEASURED_AGE,
            similarity=1,
            sha256=compute_sha256(crop),
            portrait_sha256=compute_sha256(portrait),
        )
        rows.append(accepted_row)
    return rows, images_by_file_name


def _create_unique_jpeg(suffix: str) -> bytes:
    """Return a gray JPEG followed by `suffix`, which changes its hash and which decoders ignore."""
    return _encode_gray_jpeg() + suffix.encode()


@cache
def _encode_gray_jpeg() -> bytes:
    return encode_jpeg(np.full((8, 8, 3), 128, np.uint8), synthetic=False)


def main() -> None:
    from agespan.cli import app
    from tests.support import fake_worker  # Workers import a class by its module's name, which must not be `__main__`.

    job_seconds, log_path, *arguments = sys.argv[1:]
    with fake_worker.FakeTasks(float(job_seconds), Path(log_path)).patch_build_tasks():
        app(arguments, "agespan")


if __name__ == "__main__":
    main()
