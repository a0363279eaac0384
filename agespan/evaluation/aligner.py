"""Detect and align the faces in photos, and store the crops in temporary shards."""

import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import chain, count, islice
from typing import NamedTuple

from agespan.biometrics.align import Face
from agespan.biometrics.detect import Detector
from agespan.biometrics.embed import Matcher
from agespan.biometrics.face_selection import FaceSelector, find_central_face_index, process_photos
from agespan.biometrics.photo_checks import check_alignment, check_identity_labels
from agespan.biometrics.runtime import InferenceRuntime
from agespan.common import progress
from agespan.common.errors import InputError
from agespan.common.hashing import compute_sha256
from agespan.common.storage.paths import StoragePath
from agespan.config.recipe import Recipe
from agespan.manifests.build_state.detections import NO_FACE_REASON, IdentityDetections, exclude_shared_faces
from agespan.manifests.face_set import FaceSet
from agespan.manifests.images import Pixels, encode_jpeg, read_photo
from agespan.manifests.readers.collection import PhotoCollection, escape_path
from agespan.manifests.readers.photo_sample import (
    ALIGNMENT_SAMPLE_SIZE,
    IDENTITY_SAMPLE_SIZE,
    sample_identity_photos,
    sample_items,
)
from agespan.manifests.schema import ManifestRow
from agespan.manifests.shards import ShardSample, write_shard
from agespan.weights import resolver

log = logging.getLogger(__name__)

_IDENTITIES_PER_SHARD = 1000  # A shard for a URL is held in memory until it is complete.


class FaceAligner:
    """Aligns photos with the detector of a recipe, which is loaded on first use."""

    def __init__(
        self, recipe: Recipe, matcher: Matcher, runtime: InferenceRuntime, temporary_directory: StoragePath
    ) -> None:
        """`matcher` selects an identity's face in a group photo. Shards are written to `temporary_directory`."""
        self.recipe = recipe
        self.matcher = matcher
        self.runtime = runtime
        self._temporary_directory = temporary_directory
        self._shard_numbers = count()

    @cached_property
    def detector(self) -> Detector:
        return Detector(resolver.resolve_onnx_settings("detector", self.recipe.models.detector), self.runtime)

    def allocate_shard_path(self) -> StoragePath:
        """Return an unused path in the temporary directory."""
        return self._temporary_directory / f"{next(self._shard_numbers)}.tar"

    def align_collection(self, collection: PhotoCollection) -> FaceSet:
        """Return every photo of `collection` as a gallery row of the test split.

        A photo without a face is a failure to acquire. Raise InputError if no photo is usable, or if the photos fail
        the checks of `photos.verify`.
        """
        collection.log_summary()
        detector = None if collection.is_aligned else self.detector
        extractor = _CropExtractor(FaceSelector(detector, self.matcher, collection.is_centred))
        source_name = escape_path(collection.root)
        paths_by_name = collection.paths_by_name
        if collection.is_aligned:
            self.check_aligned_images(list(chain.from_iterable(paths_by_name.values())), read_photo, source_name)
        identities = progress.track_progress(paths_by_name.items(), len(paths_by_name), "Reading photos")
        # Unlike `batched`, this consumes `identities` lazily, so the progress shown is that of the reading.
        for first_identity in identities:
            shard_identities = chain([first_identity], islice(identities, _IDENTITIES_PER_SHARD - 1))
            shard_path = self.allocate_shard_path()
            write_shard(shard_path, extractor.iter_samples(shard_identities, shard_path))
        if self.recipe.photos.verify:
            label_sample = extractor.get_label_sample()
            sampled_names = [escape_path(name) for name in label_sample]
            check_identity_labels(list(label_sample.values()), self.matcher, source_name, sampled_names)
        faces = _create_face_set(collection, extractor)
        if not any(row.shard for row in faces.rows):
            detections = extractor.detections_by_name.values()
            detection_reasons = (reason for each in detections for reason in each.skip_reasons_by_path.values())
            first_reason = next(chain(detection_reasons, faces.skip_reasons_by_path.values()))
            raise InputError(f"No photo in {collection.root} can be used: {first_reason}.")
        return faces

    def iter_central_face_jpegs(self, paths: list[StoragePath], is_aligned: bool) -> Iterator[bytes | None]:
        """Yield a JPEG crop of each photo's most central face, which LFW defines as the subject, or None without one.

        Raise InputError for a photo that cannot be read.
        """
        results = process_photos(paths, read_photo, None if is_aligned else self.detector, _encode_central_face)
        for path, result in progress.track_progress(zip(paths, results, strict=True), len(paths), "Reading photos"):
            if isinstance(result, bytes):
                yield result
            elif result == NO_FACE_REASON:
                yield None
            else:
                raise InputError(f"Cannot use {path}: {result}.")

    def check_aligned_images[Item](
        self, items: Sequence[Item], read_image: Callable[[Item], Pixels], source_name: str
    ) -> None:
        """Raise InputError if a sample of `items`, which are declared to be aligned crops, is not aligned."""
        if not self.recipe.photos.verify:
            return
        try:
            detector = self.detector
        except InputError as error:  # Aligned images need the detector only for this check.
            log.warning("The alignment of %s is not checked. %s", source_name, error)
            return
        sample = sample_items(items, ALIGNMENT_SAMPLE_SIZE)
        results = process_photos(sample, read_image, None, lambda _, faces: faces[0].extract_crop())
        check_alignment([crop for crop in results if not isinstance(crop, str)], detector, source_name)


class _StoredCrop(NamedTuple):
    key: str
    shard: str
    sha256: str


class _CropExtractor:
    """Converts photos to shard samples, and records what was detected and where each crop is stored."""

    def __init__(self, selector: FaceSelector) -> None:
        self._selector = selector
        self.detections_by_name: dict[str, IdentityDetections] = {}
        self.crops_by_path: dict[str, _StoredCrop] = {}
        self._preferred_samples: dict[str, list[Pixels]] = {}
        self._two_photo_samples: dict[str, list[Pixels]] = {}

    def iter_samples(
        self, identities: Iterable[tuple[str, list[str]]], shard_path: StoragePath
    ) -> Iterator[ShardSample]:
        """Yield a sample of `shard_path` for each usable photo of `identities`, which are names with photo paths."""
        for name, paths in identities:
            detections, crops = self._selector(paths)
            self.detections_by_name[name] = detections
            self._add_to_label_sample(name, crops)
            for path, crop in zip(detections.paths, crops, strict=True):
                key = f"photo{len(self.crops_by_path)}"
                jpeg = encode_jpeg(crop, synthetic=False)
                self.crops_by_path[path] = _StoredCrop(key, str(shard_path), compute_sha256(jpeg))
                yield key, {"jpg": jpeg}

    def get_label_sample(self) -> dict[str, list[Pixels]]:
        """Return crops of the first identities, by name. Those with two photos only fill the rest of the sample."""
        samples = self._preferred_samples | self._two_photo_samples
        return dict(islice(samples.items(), IDENTITY_SAMPLE_SIZE))

    def _add_to_label_sample(self, name: str, crops: Sequence[Pixels]) -> None:
        samples = self._two_photo_samples if len(crops) == 2 else self._preferred_samples
        if len(samples) < IDENTITY_SAMPLE_SIZE:
            for sampled_crops in sample_identity_photos([crops]):  # It is empty for an identity with one photo.
                samples[name] = sampled_crops


def _create_face_set(collection: PhotoCollection, extractor: _CropExtractor) -> FaceSet:
    """Create a row for each crop and for each photo without a face. Every other photo is listed as skipped."""
    rows: list[ManifestRow] = []
    names_by_identity = {}
    extra_columns_by_key = {}
    skip_reasons_by_path = {file.path: file.reason for file in collection.skipped_files}
    for identity, (name, detections) in enumerate(exclude_shared_faces(extractor.detections_by_name).items()):
        names_by_identity[identity] = escape_path(name)
        faceless_paths = []
        for path, reason in detections.skip_reasons_by_path.items():
            if reason == NO_FACE_REASON:
                faceless_paths.append(path)
            else:
                skip_reasons_by_path[path] = reason
        for path in detections.paths + faceless_paths:
            crop = extractor.crops_by_path.get(path)
            key = f"faceless{len(rows)}" if crop is None else crop.key
            row = ManifestRow(key, identity, "test", "real", "gallery", labelled_age=collection.ages_by_path.get(path))
            if crop is None:
                rows.append(replace(row, reason=NO_FACE_REASON))
            else:
                rows.append(replace(row, shard=crop.shard, sha256=crop.sha256))
            extra_columns_by_key[key] = collection.extra_columns_by_path.get(path, {})
    return FaceSet(rows, names_by_identity, extra_columns_by_key, skip_reasons_by_path)


def _encode_central_face(_: StoragePath, faces: list[Face]) -> bytes:
    return encode_jpeg(faces[find_central_face_index(faces)].extract_crop(), synthetic=False)
