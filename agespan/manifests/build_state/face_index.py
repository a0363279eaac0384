"""Look up identities by their faces. A face is a pixel hash and a box, so it is unaffected by any change of name."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping, Set
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from agespan.common.storage.journal import Journal
from agespan.common.storage.paths import StoragePath
from agespan.manifests.build_state.detections import IdentityDetections
from agespan.manifests.build_state.tombstones import hash_name
from agespan.manifests.dataset import Dataset, iter_parquet_rows, write_parquet_rows
from agespan.manifests.splits import IdentityEntry

PackedFaces = bytes
"""The bytes of a `_FACE_DTYPE` array. The form is compact because the driver keeps one per identity."""

_HASH_PREFIX_BYTES = 8
_HASH_PREFIX_HEX_LENGTH = 2 * _HASH_PREFIX_BYTES
# `faces.parquet` stores records with this layout.
_FACE_DTYPE = np.dtype([("hash_prefix", f"V{_HASH_PREFIX_BYTES}"), ("box", "<f4", 4)])
_UNBOUNDED_BOX = (-np.inf, -np.inf, np.inf, np.inf)
_FACES_SCHEMA = pa.schema({"identity": pa.int64(), "faces": pa.binary()})


def pack_faces(detections: IdentityDetections) -> PackedFaces:
    """Pack the pixel hash prefix and the box of each usable photo in `detections`."""
    records = detections.to_array()
    faces = np.empty(len(records), _FACE_DTYPE)
    faces["hash_prefix"] = records["pixels"].astype(_FACE_DTYPE["hash_prefix"])
    faces["box"] = records["box"]
    return faces.tobytes()


def pack_pixel_hashes(pixel_hashes: Iterable[str]) -> PackedFaces:
    """Pack a query for photos on which no detector has run. Each entry matches any face in its photo."""
    records = [(bytes.fromhex(pixel_hash[:_HASH_PREFIX_HEX_LENGTH]), _UNBOUNDED_BOX) for pixel_hash in pixel_hashes]
    return np.array(records, _FACE_DTYPE).tobytes()


def count_faces(faces: PackedFaces) -> int:
    return len(faces) // _FACE_DTYPE.itemsize


def is_same_identity(shared_count: int, first_count: int, second_count: int) -> bool:
    """Return whether two sets of `first_count` and `second_count` faces share at least half of the smaller set."""
    return shared_count > 0 and 2 * shared_count >= min(first_count, second_count)


class FaceIndex:
    """The faces of many identities, sorted by pixel hash for binary search."""

    def __init__(self, faces_by_identity: Mapping[int, PackedFaces]) -> None:
        self._face_counts = {identity: count_faces(faces) for identity, faces in faces_by_identity.items()}
        records = np.frombuffer(b"".join(faces_by_identity.values()), _FACE_DTYPE)
        identities = np.repeat(list(self._face_counts), list(self._face_counts.values()))
        hash_prefixes = _get_hash_prefixes(records)
        order = np.argsort(hash_prefixes)
        self._hash_prefixes = hash_prefixes[order]
        self._box_centres = records["box"][order].reshape(-1, 2, 2).mean(axis=1)
        self._identities = identities[order]

    def count_shared_faces(self, faces: PackedFaces) -> Counter[int]:
        """Return how many of `faces` each identity has.

        Boxes differ slightly between devices, so a face matches if its box contains the centre of an indexed one.
        """
        queries = np.frombuffer(faces, _FACE_DTYPE)
        hash_prefixes = _get_hash_prefixes(queries)
        starts = np.searchsorted(self._hash_prefixes, hash_prefixes, "left")
        stops = np.searchsorted(self._hash_prefixes, hash_prefixes, "right")
        shared_counts = Counter[int]()
        for query_index in np.flatnonzero(stops > starts):
            candidates = slice(starts[query_index], stops[query_index])
            centres = self._box_centres[candidates]
            top_left, bottom_right = queries["box"][query_index].reshape(2, 2)
            is_inside = ((top_left <= centres) & (centres <= bottom_right)).all(axis=1)
            shared_counts.update(self._identities[candidates][is_inside].tolist())
        return shared_counts

    def find_identities(self, faces: PackedFaces) -> set[int]:
        """Return the indexed identities that share enough of `faces` to satisfy `is_same_identity`."""
        return {
            identity
            for identity, shared_count in self.count_shared_faces(faces).items()
            if is_same_identity(shared_count, self._face_counts[identity], count_faces(faces))
        }


def _get_hash_prefixes(records: NDArray[np.void]) -> NDArray[np.uint64]:
    """Return the `hash_prefix` field of `_FACE_DTYPE` records as integers, which sort quickly."""
    return records["hash_prefix"].copy().view(np.uint64)


def open_detection_journal(dataset: Dataset) -> Journal:
    """Return the journal of detection results.

    An entry is a job fingerprint, a name hash and, unless the job failed, `IdentityDetections.to_journal_entry()`.
    """
    return Journal(dataset.private_directory / "surveys")


def read_packed_faces(dataset: Dataset, entries: Iterable[IdentityEntry]) -> dict[int, PackedFaces]:
    """Return the faces of `entries` as of the last build, by identity."""
    identities_by_name_hash = {hash_name(entry.name): entry.identity for entry in entries}
    if has_stored_faces(dataset):
        identities = set(identities_by_name_hash.values())
        rows = iter_parquet_rows(_get_faces_path(dataset))
        return {row["identity"]: row["faces"] for row in rows if row["identity"] in identities}
    if not identities_by_name_hash:
        return {}

    # agespan 0.1.0 stored faces only in the detection journal.
    faces_by_identity = {}
    for _, name_hash, *fields in open_detection_journal(dataset).iter_previous_entries():
        if name_hash not in identities_by_name_hash:
            continue
        detections = _parse_detections(fields)
        if detections.paths:
            faces_by_identity[identities_by_name_hash[name_hash]] = pack_faces(detections)
    return faces_by_identity


def has_stored_faces(dataset: Dataset) -> bool:
    """Return whether `dataset` has `private/faces.parquet`, which agespan 0.1.0 did not write."""
    return _get_faces_path(dataset).exists()


def write_packed_faces(dataset: Dataset, faces_by_identity: Mapping[int, PackedFaces]) -> None:
    rows = ({"identity": identity, "faces": faces} for identity, faces in faces_by_identity.items())
    write_parquet_rows(_get_faces_path(dataset), rows, _FACES_SCHEMA)


def _get_faces_path(dataset: Dataset) -> StoragePath:
    return dataset.private_directory / "faces.parquet"


def find_identity_detections(
    dataset: Dataset, entries: Collection[IdentityEntry], identities: Set[int], name_hashes: Iterable[str]
) -> dict[str, IdentityDetections]:
    """Return every journalled detection result of `identities`, by job fingerprint, with empty strings as `paths`.

    `entries` are all identities of the dataset. A rename makes a result's name hash stale, so results are matched by
    their faces. `name_hashes` select only among the results whose faces match none of `entries`.
    """
    faces_by_identity = read_packed_faces(dataset, entries)
    face_index = FaceIndex(faces_by_identity)
    target_faces = b"".join(faces_by_identity.get(identity, b"") for identity in identities)
    target_prefixes = {prefix.hex() for prefix in np.frombuffer(target_faces, _FACE_DTYPE)["hash_prefix"].tolist()}
    target_name_hashes = set(name_hashes)
    other_name_hashes = {hash_name(entry.name) for entry in entries if entry.identity not in identities}
    journal = open_detection_journal(dataset)

    # Match by face, and collect the previous names of `identities`.
    detections_by_fingerprint = {}
    for fingerprint, name_hash, *fields in journal.iter_previous_entries():
        detections = _parse_detections(fields)
        hash_prefixes = (pixel_hash[:_HASH_PREFIX_HEX_LENGTH] for pixel_hash in detections.pixel_hashes)
        if target_prefixes.isdisjoint(hash_prefixes):  # This is faster than a query of `face_index`.
            continue
        if face_index.find_identities(pack_faces(detections)) & identities:
            detections_by_fingerprint[fingerprint] = detections
            if name_hash not in other_name_hashes:
                target_name_hashes.add(name_hash)

    # Match the results that belong to no identity by name.
    for fingerprint, name_hash, *fields in journal.iter_previous_entries():
        if name_hash not in target_name_hashes:
            continue
        detections = _parse_detections(fields)
        if not face_index.find_identities(pack_faces(detections)):
            detections_by_fingerprint[fingerprint] = detections
    return detections_by_fingerprint


def _parse_detections(fields: list[Any]) -> IdentityDetections:
    """Deserialize a journalled result, with empty strings as `paths`. `fields` is empty if the job failed."""
    if not fields:
        return IdentityDetections.from_detections([], {})
    return IdentityDetections.from_journal_entry(fields, defaultdict(str))
