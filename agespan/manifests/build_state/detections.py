"""The results of face detection: each identity's usable photos, and the location of its face in each."""

from base64 import b64decode, b64encode
from collections import Counter
from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from agespan.common.hashing import compute_fingerprint

NO_FACE_REASON = "no face"

_SHARED_FACE_REASON = "also filed under another person"

_PIXEL_HASH_BYTES = 32
_FACE_HASH_LENGTH = 32
# Journals store records with this layout. `pixels` is the pixel hash.
_DETECTION_DTYPE = np.dtype([("pixels", f"V{_PIXEL_HASH_BYTES}"), ("box", "<f8", 4), ("landmarks", "<f8", (5, 2))])


class FaceDetection(NamedTuple):
    """A usable photo, and the location of the identity's face in it."""

    path: str
    pixel_hash: str
    """The result of `hash_pixels` for the photo."""
    box: list[float]
    """Left, top, right and bottom, in pixels."""
    landmarks: list[list[float]]
    """Five points, each as x and y."""
    age: float | None = None
    """The age label that the user provided."""

    @property
    def face_hash(self) -> str:
        """A hash of the pixels and the rounded box, which identifies this face regardless of the file's name."""
        rounded_box = [round(coordinate) for coordinate in self.box]
        return compute_fingerprint(self.pixel_hash, *rounded_box)[:_FACE_HASH_LENGTH]


@dataclass(frozen=True, slots=True)
class IdentityDetections:
    """The detection results for all photos of one identity.

    The driver keeps one per identity, so numbers are packed as bytes. Python objects would need eight times the memory.
    """

    paths: list[str]
    """The paths of the usable photos."""
    face_buffer: bytes
    """One `_DETECTION_DTYPE` record for each of `paths`."""
    skip_reasons_by_path: dict[str, str]
    mean_embedding: bytes = b""
    """The mean embedding of the faces as float16, or empty if there is none."""
    outlier_paths: tuple[str, ...] = ()
    """The usable photos that appear to show another identity."""

    @classmethod
    def from_detections(cls, detections: Sequence[FaceDetection], skip_reasons_by_path: dict[str, str]) -> Self:
        """Pack `detections`, without their age labels."""
        paths = [detection.path for detection in detections]
        records = [
            (bytes.fromhex(detection.pixel_hash), detection.box, detection.landmarks) for detection in detections
        ]
        return cls(paths, np.array(records, _DETECTION_DTYPE).tobytes(), skip_reasons_by_path)

    @property
    def pixel_hashes(self) -> list[str]:
        """The pixel hash of each usable photo."""
        offsets = range(0, len(self.face_buffer), _DETECTION_DTYPE.itemsize)
        return [self.face_buffer[offset : offset + _PIXEL_HASH_BYTES].hex() for offset in offsets]

    @property
    def face_detections(self) -> list[FaceDetection]:
        """The unpacked detection of each usable photo."""
        records = self.to_array()
        columns = (self.paths, self.pixel_hashes, records["box"].tolist(), records["landmarks"].tolist())
        return [FaceDetection(*fields) for fields in zip(*columns, strict=True)]

    def to_array(self) -> NDArray[np.void]:
        """Return a record for each usable photo, with the fields `pixels`, `box` and `landmarks`."""
        return np.frombuffer(self.face_buffer, _DETECTION_DTYPE)

    def to_journal_entry(self, all_paths: list[str]) -> list[Any]:
        """Serialize to a JSON list, whose order is part of the stored format.

        A usable photo is stored as its index in `all_paths`, so that after loading each path is in memory only once.
        """
        indices_by_path = {path: index for index, path in enumerate(all_paths)}
        return [
            [indices_by_path[path] for path in self.paths],
            b64encode(self.face_buffer).decode(),
            self.skip_reasons_by_path,
            b64encode(self.mean_embedding).decode(),
            [indices_by_path[path] for path in self.outlier_paths],
        ]

    @classmethod
    def from_journal_entry(cls, entry: list[Any], all_paths: Sequence[str] | Mapping[int, str]) -> Self:
        """Deserialize the result of `to_journal_entry(all_paths)`."""
        usable_indices, encoded_faces, skip_reasons_by_path, encoded_embedding, outlier_indices = entry
        return cls(
            paths=[all_paths[index] for index in usable_indices],
            face_buffer=b64decode(encoded_faces),
            skip_reasons_by_path=skip_reasons_by_path,
            mean_embedding=b64decode(encoded_embedding),
            outlier_paths=tuple(all_paths[index] for index in outlier_indices),
        )

    def exclude_faces(self, face_hashes: Container[str], reason: str) -> IdentityDetections:
        """Return a copy in which each photo whose `face_hash` is in `face_hashes` is skipped with `reason`."""
        detections = self.face_detections
        new_skip_reasons = {detection.path: reason for detection in detections if detection.face_hash in face_hashes}
        remaining_detections = [detection for detection in detections if detection.path not in new_skip_reasons]
        return replace(
            IdentityDetections.from_detections(remaining_detections, self.skip_reasons_by_path | new_skip_reasons),
            mean_embedding=self.mean_embedding,
            outlier_paths=tuple(path for path in self.outlier_paths if path not in new_skip_reasons),
        )


def stack_mean_embeddings(
    detections_by_name: Mapping[str, IdentityDetections],
) -> tuple[list[str], NDArray[np.float32]]:
    """Return the names that have a usable photo and a mean embedding, and a matrix with one embedding per name."""
    names = [name for name, detections in detections_by_name.items() if detections.mean_embedding and detections.paths]
    embeddings = [np.frombuffer(detections_by_name[name].mean_embedding, "<f2") for name in names]
    return names, np.array(embeddings, np.float32)


def exclude_shared_faces(detections_by_name: dict[str, IdentityDetections]) -> dict[str, IdentityDetections]:
    """Return a copy in which every face that occurs more than once is skipped.

    A face under two names is mislabelled under one of them, and could be in two splits.
    """
    candidates = {name: detections_by_name[name] for name in _find_names_with_repeated_images(detections_by_name)}
    face_counts = Counter(face.face_hash for detections in candidates.values() for face in detections.face_detections)
    shared_hashes = {face_hash for face_hash, count in face_counts.items() if count > 1}
    filtered_candidates = {
        name: detections.exclude_faces(shared_hashes, _SHARED_FACE_REASON) for name, detections in candidates.items()
    }
    return detections_by_name | filtered_candidates


def _find_names_with_repeated_images(detections_by_name: dict[str, IdentityDetections]) -> list[str]:
    """Return the names that have a photo whose pixel hash is not unique in its first 64 bits.

    This is a vectorized prefilter, since computing every `face_hash` is slow.
    """
    all_detections = detections_by_name.values()
    words_per_record = _DETECTION_DTYPE.itemsize // np.dtype(np.uint64).itemsize
    prefix_arrays = [
        np.frombuffer(detections.face_buffer, np.uint64)[::words_per_record] for detections in all_detections
    ]
    hash_prefixes = np.concatenate([np.empty(0, np.uint64), *prefix_arrays])
    _, unique_indices, counts = np.unique(hash_prefixes, return_inverse=True, return_counts=True)
    is_repeated = counts[unique_indices] > 1

    names = list(detections_by_name)
    photo_counts = [len(detections.paths) for detections in all_detections]
    name_indices = np.repeat(np.arange(len(names)), photo_counts)
    return [names[index] for index in np.unique(name_indices[is_repeated])]
