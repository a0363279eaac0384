"""The functions that the driver runs on workers. Each imports its modules when called, so the driver needs no torch."""

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from agespan.common import heartbeat
from agespan.manifests.build_state.detections import FaceDetection, IdentityDetections
from agespan.manifests.images import Pixels, read_photo_on_worker
from agespan.synth.jobs import (
    DetectionJob,
    IdentityJob,
    JobResult,
    PhotoCheckJob,
    RegularizationJob,
    SharedJobs,
    WorkerConfig,
    Workload,
)

if TYPE_CHECKING:
    from agespan.synth.metric_results import DatasetMetrics
    from agespan.synth.worker.state import Worker

_STORED_EMBEDDING_DTYPE = "<f2"


def start_worker(config: WorkerConfig) -> Worker:
    """Load the models of `config`. The result is the first argument of every other task."""
    from agespan.synth.worker.state import Worker

    return Worker(config)


def detect_identity_faces(worker: Worker, job: DetectionJob) -> IdentityDetections:
    """Return the identity's face in each of `job.paths`, their mean embedding and the outliers among them."""
    from agespan.biometrics.embed import l2_normalize
    from agespan.biometrics.face_selection import FaceSelector, find_outlier_indices

    detector = None if job.is_aligned else worker.detector
    select_faces = FaceSelector(detector, worker.gate_matcher, job.is_centered, read_photo_on_worker)
    detections, crops = select_faces(job.paths, worker.thread_pool.map)
    embeddings = worker.gate_matcher(crops)
    outlier_paths = tuple(detections.paths[index] for index in find_outlier_indices(embeddings))
    mean_embedding = l2_normalize(embeddings.sum(0)).astype(_STORED_EMBEDDING_DTYPE)
    return replace(detections, mean_embedding=mean_embedding.tobytes(), outlier_paths=outlier_paths)


def check_photos(worker: Worker, job: PhotoCheckJob) -> None:
    """Raise InputError if the photos of `job` are misaligned, or their identity labels do not match their faces."""
    from agespan.biometrics.align import Face
    from agespan.biometrics.photo_checks import check_alignment, check_identity_labels

    def read_crop(photo: FaceDetection) -> Pixels:
        return Face.from_detection(read_photo_on_worker(photo.path), photo).extract_crop()

    aligned_crops = list(worker.thread_pool.map(read_crop, job.aligned_photos))
    check_alignment(aligned_crops, worker.detector, job.source)
    crops_by_identity = [list(worker.thread_pool.map(read_crop, photos)) for photos in job.photos_by_name.values()]
    check_identity_labels(crops_by_identity, worker.gate_matcher, job.source, list(job.photos_by_name))


def prepare_regularization(worker: Worker, job: RegularizationJob) -> None:
    """Write the regularization latents of one age group."""
    from agespan.synth.worker import regularization

    regularization.prepare_regularization(worker, job)


def build_identities(
    worker: Worker, jobs: Sequence[IdentityJob], workload: Workload, shared_jobs: Sequence[SharedJobs] = ()
) -> list[JobResult]:
    """Generate and store the images of each of `jobs`, and of those among `shared_jobs` that have the same photos."""
    from agespan.synth.worker import identity_job

    return identity_job.build_identities(worker, jobs, workload, shared_jobs)


def check_scorers(worker: Worker, _: None) -> None:
    """Load the models of `compute_dataset_metrics`, so that an invalid one raises InputError before the build."""
    from agespan.synth.worker import dataset_metrics

    heartbeat.record_progress(heartbeat.LONG_CALL_GRACE_SECONDS)
    dataset_metrics.load_scorers(worker)


def compute_dataset_metrics(worker: Worker, _: None) -> DatasetMetrics:
    """Return the metrics of the dataset's finished shards."""
    from agespan.synth.worker import dataset_metrics

    heartbeat.record_progress(heartbeat.LONG_CALL_GRACE_SECONDS)
    return dataset_metrics.compute_dataset_metrics(worker)
