"""Find identities that occur in two sets of faces, or twice in one set."""

import math
import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import batched
from typing import Literal, NamedTuple, Self

import numpy as np

from agespan.biometrics.embed import Embeddings, Matcher, l2_normalize
from agespan.common.grouping import group_by
from agespan.manifests.face_set import FaceSet
from agespan.manifests.images import decode_jpeg
from agespan.manifests.schema import ManifestRow
from agespan.manifests.shards import iter_stored_images

_MAX_TEMPLATE_IMAGES = 6
_BATCH_SIZE = 256
_MIN_THRESHOLD = 0.5
_MAX_THRESHOLD = 0.9
# A small set gives a poor estimate of its impostor scores, and must not make two identities count as one.
_MIN_DUPLICATE_THRESHOLD = 0.7
_THRESHOLD_SAMPLE_SIZE = 1000
_THRESHOLD_SAFETY_FACTOR = 100
_MAD_TO_STANDARD_DEVIATION = 1.4826


@dataclass(frozen=True)
class IdentityTemplates:
    """The data by which the identities of one set are recognized in another."""

    names: list[str]
    """An unknown name is empty."""
    mean_embeddings: Embeddings
    """One unit vector per identity."""
    index_by_crop_hash: dict[str, int]
    """The identity's index, by the SHA-256 of each real crop."""

    @classmethod
    def from_faces(cls, faces: FaceSet, matcher: Matcher) -> Self:
        """Compute the templates of `faces.identities`, in that order."""
        index_by_identity = {identity: index for index, identity in enumerate(faces.identities)}
        embedding_sums = np.zeros((len(index_by_identity), matcher.embedding_size), np.float32)
        for batch in batched(iter_stored_images(_select_template_rows(faces)), _BATCH_SIZE):
            indices = [index_by_identity[row.identity] for row, _ in batch]
            np.add.at(embedding_sums, indices, matcher(decode_jpeg(jpeg) for _, jpeg in batch))
        names = [faces.names_by_identity.get(identity, "") for identity in index_by_identity]
        index_by_crop_hash = {
            row.sha256: index_by_identity[row.identity] for row in faces.rows if row.kind == "real" and row.sha256
        }
        return cls(names, l2_normalize(embedding_sums), index_by_crop_hash)

    def concatenate_with(self, other: IdentityTemplates) -> IdentityTemplates:
        """Append the identities of `other`. A crop that is in both sets keeps its identity in this one."""
        offset = len(self.names)
        shifted_indices = {crop_hash: offset + index for crop_hash, index in other.index_by_crop_hash.items()}
        return IdentityTemplates(
            names=self.names + other.names,
            mean_embeddings=np.concatenate([self.mean_embeddings, other.mean_embeddings]),
            index_by_crop_hash=shifted_indices | self.index_by_crop_hash,
        )


class IdentityMatch(NamedTuple):
    """An identity that may be in two sets, with its index in each."""

    first_index: int
    second_index: int
    evidence: Literal["face", "name", "name and face", "the same picture"]

    @property
    def is_conclusive(self) -> bool:
        return self.evidence in ("the same picture", "name and face")


def find_shared_identities(first: IdentityTemplates, second: IdentityTemplates) -> list[IdentityMatch]:
    """Return at most one match for each identity of `second`, in its order.

    A shared crop takes precedence over an equal name, and an equal name over a similar face.
    """
    if not first.names or not second.names:
        return []
    threshold = _estimate_match_threshold(first.mean_embeddings, second.mean_embeddings)
    matches = [
        *_match_faces(first, second, threshold),
        *_match_names(first, second, threshold),
        *_match_crops(first, second),
    ]
    last_matches = {match.second_index: match for match in matches}
    return [last_matches[index] for index in sorted(last_matches)]


def find_duplicate_identities(
    mean_embeddings: Embeddings, query_indices: Sequence[int] | None = None
) -> list[tuple[int, int]]:
    """Return the sorted pairs of indices whose `mean_embeddings` clearly belong to one identity.

    With `query_indices`, return only the pairs that include one of them.
    """
    if query_indices is None:
        query_indices = range(len(mean_embeddings))
    if len(mean_embeddings) < 2 or not query_indices:
        return []
    threshold = max(_estimate_match_threshold(mean_embeddings, mean_embeddings), _MIN_DUPLICATE_THRESHOLD)
    pairs = set()
    for batch in batched(query_indices, _BATCH_SIZE):
        rows, columns = np.nonzero(mean_embeddings[list(batch)] @ mean_embeddings.T > threshold)
        for row, match_index in zip(rows, columns.tolist(), strict=True):
            query_index = batch[row]
            if query_index != match_index:
                pairs.add((min(query_index, match_index), max(query_index, match_index)))
    return sorted(pairs)


def _select_template_rows(faces: FaceSet) -> list[ManifestRow]:
    """Return up to `_MAX_TEMPLATE_IMAGES` rows per identity: real photos, or generated images if it has none."""
    stored_rows = sorted((row for row in faces.rows if row.shard), key=lambda row: (row.kind != "real", row.sha256))
    rows_by_identity = group_by(stored_rows, lambda row: row.identity)
    return [
        row for rows in rows_by_identity.values() for row in rows[:_MAX_TEMPLATE_IMAGES] if row.kind == rows[0].kind
    ]


def _match_faces(first: IdentityTemplates, second: IdentityTemplates, threshold: float) -> list[IdentityMatch]:
    """Match each identity of `second` with its nearest in `first`, if their cosine exceeds `threshold`."""
    matches = []
    for start in range(0, len(second.names), _BATCH_SIZE):
        score_matrix = second.mean_embeddings[start : start + _BATCH_SIZE] @ first.mean_embeddings.T
        for second_index, scores in enumerate(score_matrix, start):
            if scores.max() > threshold:
                matches.append(IdentityMatch(int(scores.argmax()), second_index, "face"))
    return matches


def _match_names(first: IdentityTemplates, second: IdentityTemplates, threshold: float) -> list[IdentityMatch]:
    """Match equal names. A name with digits also needs a similar face, since numbers recur between collections."""
    first_index_by_name = {name: index for index, name in enumerate(map(_normalize_name, first.names)) if name}
    matches = []
    for second_index, name in enumerate(map(_normalize_name, second.names)):
        first_index = first_index_by_name.get(name)
        if first_index is None:
            continue
        if first.mean_embeddings[first_index] @ second.mean_embeddings[second_index] > threshold:
            matches.append(IdentityMatch(first_index, second_index, "name and face"))
        elif name.isalpha():
            matches.append(IdentityMatch(first_index, second_index, "name"))
    return matches


def _match_crops(first: IdentityTemplates, second: IdentityTemplates) -> list[IdentityMatch]:
    return [
        IdentityMatch(first.index_by_crop_hash[crop_hash], second_index, "the same picture")
        for crop_hash, second_index in second.index_by_crop_hash.items()
        if crop_hash in first.index_by_crop_hash
    ]


def _estimate_match_threshold(first: Embeddings, second: Embeddings) -> float:
    """Return a cosine that no impostor pair between `first` and `second` is expected to reach.

    Nearly all pairs are impostors, so the median and the median absolute deviation (MAD) of all pairs estimate
    their distribution.
    """
    scores = first[:_THRESHOLD_SAMPLE_SIZE] @ second[:_THRESHOLD_SAMPLE_SIZE].T
    if first is second:
        scores = scores[np.triu_indices(len(scores), 1)]
    median = np.median(scores)
    deviation = _MAD_TO_STANDARD_DEVIATION * np.median(np.abs(scores - median))
    # The maximum of n standard normal values is about sqrt(2 ln n).
    max_z_score = math.sqrt(2 * math.log(_THRESHOLD_SAFETY_FACTOR * len(first) * len(second)))
    return float(np.clip(median + deviation * max_z_score, _MIN_THRESHOLD, _MAX_THRESHOLD))


def _normalize_name(name: str) -> str:
    """Remove case, accents and separators, so that `María_Callas` equals `MariaCallas`."""
    return re.sub(r"[\W_]", "", unicodedata.normalize("NFKD", name)).casefold()
