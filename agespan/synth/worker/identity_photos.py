"""Read the real photos of one job in background threads."""

from concurrent.futures import Future
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

from agespan.biometrics.align import Face
from agespan.common.errors import WorkError
from agespan.common.hashing import compute_sha256
from agespan.manifests.build_state.adapters import AdapterFile
from agespan.manifests.build_state.detections import FaceDetection
from agespan.manifests.images import (
    InvalidImageError,
    Pixels,
    decode_jpeg,
    encode_jpeg,
    hash_pixels,
    read_photo_on_worker,
)
from agespan.manifests.schema import ManifestRow
from agespan.manifests.sex_labels import add_sex_label
from agespan.synth.backends.base import SourcePhoto
from agespan.synth.row_planner import RowPlanner
from agespan.synth.worker.scoring import ImageScorer
from agespan.synth.worker.state import Worker


class RealPhoto(NamedTuple):
    """A source or gallery photo, ready to store."""

    row: ManifestRow
    crop_jpeg: bytes
    source: SourcePhoto | None
    """The backend's input, or None for a gallery photo or one beyond `personalize.photos`."""


class _LoadedSources(NamedTuple):
    photos: list[SourcePhoto]
    scorer_future: Future[ImageScorer]


class IdentityPhotos:
    """The real photos of one job, and its `IdentityInput` for the backend. Creating it starts reading them."""

    def __init__(self, worker: Worker, planner: RowPlanner) -> None:
        self._worker = worker
        self._adapter_file = AdapterFile(worker.config.dataset, planner.job.identity)
        self._training_fingerprint = planner.job.training_fingerprint
        self.seed = planner.identity_seed
        self.source_count = len(planner.job.source_photos[: planner.recipe.personalize.photos])
        """The number of photos that the backend receives."""
        self._photo_futures = [
            worker.thread_pool.submit_task("reading", _load_photo, worker, row, detection, index < self.source_count)
            for index, (row, detection) in enumerate(planner.make_photo_rows())
        ]

    def wait_for_all_photos(self) -> list[RealPhoto]:
        return self._worker.thread_pool.wait_for_results(self._photo_futures)

    def wait_for_source_photos(self) -> list[SourcePhoto]:
        return self._sources.photos

    def load_adapters(self) -> bytes | None:
        content = self._adapter_file.read_content(self._training_fingerprint)
        if not content:
            self._adapter_file.remove_files()  # A stale adapter may have learned photos that were since removed.
        return content

    def save_adapters(self, content: bytes) -> None:
        self._adapter_file.write_content(self._training_fingerprint, content)

    @property
    def scorer_future(self) -> Future[ImageScorer]:
        """The scorer that compares generated images with the source photos."""
        return self._sources.scorer_future

    @cached_property
    def _sources(self) -> _LoadedSources:
        """Wait for the source photos, and start creating their scorer so that it overlaps with the backend's work."""
        thread_pool = self._worker.thread_pool
        photos = thread_pool.wait_for_results(self._photo_futures[: self.source_count])
        stored_crops = [decode_jpeg(photo.crop_jpeg) for photo in photos]
        scorer_future = thread_pool.submit_task("examining", ImageScorer, self._worker, stored_crops)
        return _LoadedSources([photo.source for photo in photos if photo.source], scorer_future)


def _load_photo(worker: Worker, row: ManifestRow, detection: FaceDetection, is_source: bool) -> RealPhoto:
    """Read and crop the photo of `detection`, and add its model-labelled attributes and its hash to `row`."""
    face = Face.from_detection(_read_unchanged_photo(detection), detection)
    crop = face.extract_crop()
    crop_jpeg = encode_jpeg(crop, synthetic=False)
    [attributes] = worker.attribute_estimator.estimate_attributes([face])
    row = replace(row, measured_age=round(attributes.age, 1), sha256=compute_sha256(crop_jpeg))
    row = add_sex_label(row, attributes.sex)
    if not is_source:
        return RealPhoto(row, crop_jpeg, None)
    return RealPhoto(row, crop_jpeg, SourcePhoto(row.key, row.age or 0, worker.backend.preprocess_face(face), crop))


def _read_unchanged_photo(detection: FaceDetection) -> Pixels:
    """Return the photo of `detection`. Raise WorkError if it no longer has the pixels that detection read."""
    try:
        image = read_photo_on_worker(detection.path)
        if hash_pixels(image) != detection.pixel_hash:
            raise InvalidImageError("its pixels differ")
    except InvalidImageError as error:
        raise WorkError(f"{detection.path} changed during the build ({error}). Repeat the command.") from None
    return image
