"""Detect the faces in a collection, and reuse detections while the files and the recipe are unchanged."""

import logging
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import NamedTuple

from agespan.cluster.actor import JobFailure
from agespan.common.gc_control import pause_gc
from agespan.common.hashing import compute_fingerprint
from agespan.common.storage.journal import Journal
from agespan.manifests.build_state.detections import IdentityDetections, exclude_shared_faces
from agespan.manifests.build_state.tombstones import hash_name
from agespan.manifests.readers.collection import PhotoCollection, escape_path
from agespan.manifests.readers.photo_sample import ALIGNMENT_SAMPLE_SIZE, sample_identity_photos, sample_items
from agespan.synth.driver.early_stopping import ConsecutiveFailureMonitor
from agespan.synth.jobs import DetectionJob, PhotoCheckJob

log = logging.getLogger(__name__)

_MAX_SAMPLED_IDENTITIES = 1000  # Decoding every identity's stored detections would be slow.
_FINGERPRINT_LENGTH = 32

type DetectionRunner = Callable[
    [Iterable[DetectionJob], int], Iterator[tuple[DetectionJob, IdentityDetections | JobFailure]]
]
"""Takes jobs and their count, and yields each job with its result."""


class CollectionDetections(NamedTuple):
    """The result of face detection, by escaped name."""

    detections_by_name: dict[str, IdentityDetections]
    read_errors_by_name: dict[str, str]


def detect_collection_faces(
    collection: PhotoCollection,
    journal: Journal,
    build_fingerprint: str,
    run_detection: DetectionRunner,
    is_forgotten: Callable[[str, IdentityDetections], bool],
) -> CollectionDetections:
    """Detect the faces of each identity that `journal` lacks. Nothing is stored for one that `is_forgotten`."""
    paths_by_name = collection.paths_by_name
    with pause_gc():
        names_by_fingerprint = {
            _compute_files_fingerprint(collection, paths, build_fingerprint): name
            for name, paths in paths_by_name.items()
        }
        detections_by_name, failed_fingerprints = _read_journal(journal, names_by_fingerprint, paths_by_name)

    pending_fingerprints = [key for key, name in names_by_fingerprint.items() if name not in detections_by_name]
    pending_fingerprints.sort(key=lambda fingerprint: fingerprint in failed_fingerprints)
    pending_names = [names_by_fingerprint[fingerprint] for fingerprint in pending_fingerprints]
    failure_monitor = ConsecutiveFailureMonitor(
        len(pending_names), len(set(pending_fingerprints) - failed_fingerprints), any_success=bool(detections_by_name)
    )
    jobs = (_create_detection_job(collection, name, index) for index, name in enumerate(pending_names))

    read_errors_by_name = {}
    for job, result in run_detection(jobs, len(pending_names)):
        name = pending_names[job.job_index]
        journal_key = [pending_fingerprints[job.job_index], hash_name(name)]
        if isinstance(result, JobFailure):
            journal.append_entry(journal_key)
            read_error = f"their photos could not be read: {result}"
            read_errors_by_name[escape_path(name)] = read_error
            log.warning("%r failed: %s.", escape_path(name), read_error)
            failure_monitor.record_failure(job.job_index, result.reason, result.stack_trace or str(result))
            continue
        failure_monitor.record_success()
        if is_forgotten(name, result):
            continue
        paths = paths_by_name[name]
        for path in sorted(set(paths).difference(job.paths)):
            result.skip_reasons_by_path[path] = "unreadable: it cannot be opened"
        entry = result.to_journal_entry(paths)
        journal.append_entry([*journal_key, *entry])
        # The stored form, so that a resumed build sees the same values.
        detections_by_name[name] = IdentityDetections.from_journal_entry(entry, paths)

    ordered = {escape_path(name): detections_by_name[name] for name in paths_by_name if name in detections_by_name}
    return CollectionDetections(exclude_shared_faces(ordered), read_errors_by_name)


def create_photo_check_job(
    collection: PhotoCollection, detections_by_name: Mapping[str, IdentityDetections]
) -> PhotoCheckJob | None:
    """Return the job that checks the labels and alignment of a sample, or None if there is nothing to check."""
    names = sample_items(list(detections_by_name), _MAX_SAMPLED_IDENTITIES)
    named_photos = [[(name, photo) for photo in detections_by_name[name].face_detections] for name in names]
    label_sample = sample_identity_photos(named_photos)
    aligned_photos = [photo for photos in named_photos for _, photo in photos] if collection.is_aligned else []
    job = PhotoCheckJob(
        source=escape_path(collection.root),
        photos_by_name={photos[0][0]: [photo for _, photo in photos] for photos in label_sample},
        aligned_photos=sample_items(aligned_photos, ALIGNMENT_SAMPLE_SIZE),
    )
    return job if job.photos_by_name or job.aligned_photos else None


def _compute_files_fingerprint(collection: PhotoCollection, paths: list[str], build_fingerprint: str) -> str:
    """Hash all that one identity's detections depend on, without reading its files."""
    framing = (collection.is_aligned, collection.is_centred)
    versions = [collection.listing.get_version(path) for path in paths]
    return compute_fingerprint(build_fingerprint, framing, paths, versions)[:_FINGERPRINT_LENGTH]


def _read_journal(
    journal: Journal, names_by_fingerprint: Mapping[str, str], paths_by_name: Mapping[str, list[str]]
) -> tuple[dict[str, IdentityDetections], set[str]]:
    """Return the stored detections that are still valid, by name, and the fingerprints whose job has failed."""
    detections_by_name = {}
    failed_fingerprints = set()
    for fingerprint, _name_hash, *entry in journal.iter_previous_entries():
        name = names_by_fingerprint.get(fingerprint)
        if name is None:
            continue
        if entry:
            detections_by_name[name] = IdentityDetections.from_journal_entry(entry, paths_by_name[name])
        else:
            failed_fingerprints.add(fingerprint)
    return detections_by_name, failed_fingerprints


def _create_detection_job(collection: PhotoCollection, name: str, job_index: int) -> DetectionJob:
    readable_paths = list(filter(collection.listing.is_readable, collection.paths_by_name[name]))
    return DetectionJob(job_index, readable_paths, collection.is_aligned, collection.is_centred)
