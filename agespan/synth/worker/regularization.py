"""Prepare the regularization set: images by age group, encoded once and shared by all identities of a build."""

from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np
import safetensors.numpy

from agespan.biometrics import copy_detection
from agespan.biometrics.align import Face
from agespan.biometrics.embed import Embeddings
from agespan.biometrics.face_selection import find_faces, process_photos
from agespan.common.errors import InputError, WorkError
from agespan.common.hashing import derive_seed
from agespan.common.storage.files import write_bytes
from agespan.common.storage.paths import StoragePath
from agespan.manifests.age_groups import AGE_RANGES
from agespan.manifests.images import encode_jpeg, read_photo_on_worker
from agespan.synth.jobs import RegularizationJob, get_latents_path, get_regularization_directory
from agespan.synth.worker.state import Worker

_ATTEMPTS_PER_IMAGE = 4


@dataclass
class _PhotoMeasurements:
    """One entry for each accepted photo. The field names are the keys that `read_regularization` returns."""

    numbers: list[int] = field(default_factory=list)
    embeddings: list[Embeddings] = field(default_factory=list)
    signatures: list[Embeddings] = field(default_factory=list)
    ages: list[float] = field(default_factory=list)


def prepare_regularization(worker: Worker, job: RegularizationJob) -> None:
    """Write the latents of `job.group`. To generate images, `worker` must not have run an identity job."""
    measurements = _PhotoMeasurements()
    if job.photos is None:
        faces = _generate_faces(worker, job.group)
    else:
        faces = _read_faces(worker, job.group, job.photos, measurements)
    frames = (worker.backend.preprocess_face(face).image for face in faces)
    arrays = {"latents": worker.backend.encode_regularization_frames(frames)}
    if job.photos is not None:
        arrays |= {name: np.array(values) for name, values in vars(measurements).items()}
    write_bytes(get_latents_path(worker.config.dataset, job.group), safetensors.numpy.save(arrays))


def _generate_faces(worker: Worker, group: str) -> Iterator[Face]:
    """Yield and save up to `regularization.per_group` generated faces. Raise WorkError if no image is acceptable."""
    recipe = worker.config.recipe
    directory = get_regularization_directory(worker.config.dataset) / group
    age_range = AGE_RANGES[group]
    quota = recipe.regularization.per_group
    accepted_count = 0
    attempt_count = 0
    while round_size := min(quota - accepted_count, quota * _ATTEMPTS_PER_IMAGE - attempt_count):
        attempt_indices = range(attempt_count, attempt_count + round_size)
        attempt_count += round_size
        seeds = [derive_seed(recipe.seed, "regularization", group, index) for index in attempt_indices]
        ages = [age_range[seed % len(age_range)] for seed in seeds]
        for face in _generate_single_faces(worker, ages, seeds):
            write_bytes(directory / f"{accepted_count:04d}.jpg", encode_jpeg(face.extract_portrait(), synthetic=True))
            accepted_count += 1
            yield face
    if not accepted_count:
        raise WorkError(
            f"None of {attempt_count} images generated for the group '{group}' was safe and had exactly one face. "
            "Remove the group from sample.groups, or set regularization.source to a collection of photos."
        )


def _generate_single_faces(worker: Worker, ages: list[int], seeds: list[int]) -> Iterator[Face]:
    """Generate an image for each of `seeds`, and yield the face of each that is safe and has exactly one."""
    for images in map(worker.filter_frames, worker.backend.generate_class_images(ages, seeds)):
        for faces in find_faces(images, worker.detector):
            if not isinstance(faces, str) and len(faces) == 1:
                yield faces[0]


def _read_faces(
    worker: Worker, group: str, paths: list[StoragePath], measurements: _PhotoMeasurements
) -> Iterator[Face]:
    """Yield the faces of up to `regularization.per_group` of `paths`. Raise InputError if no photo is acceptable.

    Only a few photos are in memory at a time, so each is added to `measurements` as it is yielded.
    """
    detections = process_photos(
        paths, read_photo_on_worker, worker.detector, lambda _, faces: faces, worker.thread_pool.map
    )
    for index, faces in enumerate(detections):
        if isinstance(faces, str) or len(faces) != 1:
            continue
        [face] = faces
        crop = face.extract_crop()
        measurements.numbers.append(index)
        measurements.embeddings.extend(worker.gate_matcher([crop]))
        measurements.signatures.extend(copy_detection.compute_edge_signatures([crop]))
        measurements.ages.append(worker.age_estimator(face))
        yield face
        if len(measurements.numbers) == worker.config.recipe.regularization.per_group:
            return
    if not measurements.numbers:
        raise InputError(f"No regularization photo of the group '{group}' is readable and has exactly one face.")
