"""Extract an editor's training frames from a collection's photos or a dataset's portraits."""

import json
import os
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from itertools import batched
from typing import NamedTuple, Self, TypedDict

import numpy as np

from agespan.biometrics.align import Face
from agespan.biometrics.detect import Detector
from agespan.biometrics.face_selection import find_central_face_index, process_photos
from agespan.biometrics.framing import CROP_FRAMING, CROP_SIZE, FRAMINGS, Box
from agespan.common import progress
from agespan.common.errors import InputError
from agespan.common.storage.files import write_json
from agespan.common.storage.paths import StoragePath, read_if_present
from agespan.config.editing import ArchitectureSettings
from agespan.manifests.build_state.face_index import find_identity_detections
from agespan.manifests.build_state.store import BuildStateStore
from agespan.manifests.build_state.tombstones import hash_name
from agespan.manifests.dataset import Dataset
from agespan.manifests.images import Pixels, decode_jpeg, encode_jpeg, hash_pixels, read_photo
from agespan.manifests.readers.collection import PhotoCollection, escape_path
from agespan.manifests.schema import ManifestRow
from agespan.manifests.shard_index import ShardIndex
from agespan.manifests.shards import write_shard
from agespan.synth.backends.editing.cusp.generator import AGE_CLASS_COUNT

_IMAGES_PER_SHARD = 1000
_MIN_AGE_SPAN_YEARS = 10
_MAX_AGE = AGE_CLASS_COUNT - 1


class _LabelledImage(NamedTuple):
    """An image that is decoded only on demand."""

    name: str
    """The path of a photo, or the key of a portrait."""
    age: float
    read_pixels: Callable[[], Pixels]


class _ExtractedFrame(NamedTuple):
    """A frame before it is written to its shard."""

    jpeg: bytes
    image_hash: str
    face_box: list[float]


class _IndexEntry(TypedDict, total=False):
    """One image's entry in a shard's index file. It has either `skipped` or the other two keys."""

    pixels: str
    """The hash of the image."""
    box: list[float]
    """The detector's box, in the aligned crop."""
    skipped: str
    """The reason why the image has no frame."""


class StoredFrame(NamedTuple):
    """The location and the label of one training frame."""

    shard_path: str
    key: str
    age: float
    image_hash: str
    """The hash of the image from which it was extracted."""


@dataclass(frozen=True)
class LabelledImages:
    """The images of a source that have an age. For a dataset: the training split's portraits, at measured ages."""

    content: Dataset | PhotoCollection
    ages_by_name: dict[str, float]

    @classmethod
    def from_source(cls, content: Dataset | PhotoCollection) -> Self:
        """List the images without reading them. Raise InputError if their ages span too few years."""
        if isinstance(content, Dataset):
            rows = _list_training_portraits(content)
            ages_by_name = {row.key: row.measured_age for row in rows if row.measured_age is not None}
        else:
            ages_by_name = content.ages_by_path
        _check_age_span(list(ages_by_name.values()), content.root)
        return cls(content, ages_by_name)

    @property
    def is_aligned(self) -> bool:
        """Whether the images are aligned crops, which need no detector."""
        return isinstance(self.content, PhotoCollection) and self.content.is_aligned

    @property
    def is_centred(self) -> bool:
        """Whether an image's label belongs to its central face, even if it has several faces."""
        return isinstance(self.content, Dataset) or self.content.is_centred

    def __iter__(self) -> Iterator[_LabelledImage]:
        if isinstance(self.content, Dataset):
            for row, jpeg in self.content.iter_images(_list_training_portraits(self.content), full_size=True):
                yield _LabelledImage(row.key, self.ages_by_name[row.key], partial(decode_jpeg, jpeg))
        else:
            for path, age in self.ages_by_name.items():
                yield _LabelledImage(path, age, partial(read_photo, path))

    def list_source_photo_hashes(self) -> list[str]:
        """Return the hashes of the photos from which a dataset's portraits were made, if `private/` records them."""
        if not isinstance(self.content, Dataset):
            return []
        entries = BuildStateStore(self.content).read_identities()
        name_hashes = {entry.identity: hash_name(entry.name) for entry in entries if entry.split == "train"}
        detections_by_identity = find_identity_detections(
            self.content, entries, name_hashes.keys(), name_hashes.values()
        )
        return [photo_hash for detections in detections_by_identity.values() for photo_hash in detections.pixel_hashes]


@dataclass(frozen=True)
class TrainingFrames:
    """The frames on which an editor trains, stored in temporary shards."""

    frames: list[StoredFrame]
    median_face_box: Box
    """The median of the detector's boxes, in the aligned crop. In another window, an age estimator errs by years."""
    skip_reasons_by_name: dict[str, str]

    @classmethod
    def from_images(
        cls,
        images: LabelledImages,
        shard_directory: StoragePath,
        architecture: ArchitectureSettings,
        detector: Detector | None,
    ) -> Self:
        """Write a frame of each of `images` to `shard_directory`. `detector` is None for aligned crops.

        Raise InputError if no image is usable, or if the ages of the usable ones span too few years.
        """
        frames = []
        face_boxes = []
        skip_reasons_by_name = {}
        for image, shard_path, key, entry in _extract_frames(images, shard_directory, architecture, detector):
            if "pixels" in entry:
                frames.append(StoredFrame(str(shard_path), key, min(image.age, _MAX_AGE), entry["pixels"]))
                face_boxes.append(entry["box"])
            else:
                skip_reasons_by_name[escape_path(image.name)] = entry["skipped"]

        source_root = images.content.root
        if not frames:
            [(reason, _)] = Counter(skip_reasons_by_name.values()).most_common(1)
            raise InputError(f"No image in {source_root} is usable. The most frequent reason is: {reason}.")
        _check_age_span([frame.age for frame in frames], source_root)
        left, top, right, bottom = np.median(face_boxes, 0).tolist()
        return cls(frames, (left, top, right, bottom), skip_reasons_by_name)

    def to_shard_index(self) -> ShardIndex:
        """Return an index in which each frame is a separate identity, since an editor uses no identity labels."""
        rows = [
            ManifestRow(frame.key, index, "train", "real", "source", labelled_age=frame.age, shard=frame.shard_path)
            for index, frame in enumerate(self.frames)
        ]
        return ShardIndex(rows)


def _list_training_portraits(dataset: Dataset) -> list[ManifestRow]:
    rows_by_shard_group = dataset.read_rows_by_shard_group(include_real=False, splits=["train"])
    return [row for rows in rows_by_shard_group.values() for row in rows]


def _check_age_span(ages: list[float], source_root: StoragePath) -> None:
    """Raise InputError unless `ages` span at least `_MIN_AGE_SPAN_YEARS`."""
    if not ages:
        raise InputError(
            f"Training an editor requires age labels, but no training face in {source_root} has one. Use a table with "
            "an 'age' column, a collection such as AgeDB, or a dataset."
        )
    if max(ages) - min(ages) < _MIN_AGE_SPAN_YEARS:
        raise InputError(
            f"The faces in {source_root} are all {min(ages):.0f} to {max(ages):.0f} years old. An editor needs a span "
            f"of {_MIN_AGE_SPAN_YEARS} years or more."
        )


def _extract_frames(
    images: LabelledImages, shard_directory: StoragePath, architecture: ArchitectureSettings, detector: Detector | None
) -> Iterator[tuple[_LabelledImage, StoragePath, str, _IndexEntry]]:
    """Yield each image with the shard, the key and the index entry of its frame.

    A shard's index file marks it as complete, so a repeated command extracts only the missing shards.
    """
    extract_frame = partial(_extract_frame, architecture, images.is_centred)
    tracked_images = progress.track_progress(images, len(images.ages_by_name), "Reading faces")
    with ThreadPoolExecutor(os.cpu_count()) as executor:
        for shard_number, shard_images in enumerate(batched(tracked_images, _IMAGES_PER_SHARD)):
            shard_path = shard_directory / f"{shard_number}.tar"
            index_path = shard_directory / f"{shard_number}.json"
            if not read_if_present(index_path):
                results = process_photos(
                    shard_images, lambda image: image.read_pixels(), detector, extract_frame, executor.map
                )
                _write_frame_shard(shard_path, index_path, list(results))
            entries = json.loads(index_path.read_bytes())
            for index, (image, entry) in enumerate(zip(shard_images, entries, strict=True)):
                yield image, shard_path, _format_frame_key(index), entry


def _extract_frame(
    architecture: ArchitectureSettings, is_centred: bool, image: _LabelledImage, faces: list[Face]
) -> _ExtractedFrame | str:
    """Return the frame around the central one of `faces`, or the reason why `image` is skipped."""
    if len(faces) > 1 and not is_centred:
        return "several faces"
    face = faces[find_central_face_index(faces)]
    frame = face.extract_frame(FRAMINGS[architecture.framing], architecture.size)
    face_box = face.compute_box_in_frame(CROP_FRAMING, CROP_SIZE)
    return _ExtractedFrame(encode_jpeg(frame, synthetic=False), hash_pixels(face.image), face_box.tolist())


def _write_frame_shard(
    shard_path: StoragePath, index_path: StoragePath, results: Sequence[_ExtractedFrame | str]
) -> None:
    """Write the frames among `results` to `shard_path`, then an entry for every result to `index_path`."""
    samples = []
    entries: list[_IndexEntry] = []
    for index, result in enumerate(results):
        if isinstance(result, str):
            entries.append({"skipped": result})
        else:
            samples.append((_format_frame_key(index), {"jpg": result.jpeg}))
            entries.append({"pixels": result.image_hash, "box": result.face_box})
    write_shard(shard_path, samples)
    write_json(index_path, entries)


def _format_frame_key(index: int) -> str:
    return f"f{index}"
