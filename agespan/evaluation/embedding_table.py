"""Look up one matcher's embeddings by manifest row, and compare rows with them."""

from collections.abc import Iterable, Sequence

import numpy as np

from agespan.biometrics.embed import Matcher
from agespan.evaluation.statistics.comparison import Comparison
from agespan.evaluation.statistics.pairs import EmbeddedSamples, Pairing
from agespan.manifests.age_groups import TARGET_AGE_BY_GROUP
from agespan.manifests.images import decode_jpeg
from agespan.manifests.schema import ManifestRow

_LABEL_BY_AGE_GROUP = {group: label for label, group in enumerate(TARGET_AGE_BY_GROUP, 1)}
_NAN_ROW_INDEX = -1


class EmbeddingTable:
    """The embeddings of manifest rows under one matcher."""

    def __init__(self, rows: Sequence[ManifestRow], keys: Iterable[str], embeddings: np.ndarray) -> None:
        """Index `embeddings` by `keys`. A row whose key is not among them is a failure to acquire."""
        identities = sorted({row.identity for row in rows})
        source_keys = {row.source for row in rows} - {None}
        self._label_by_identity = {identity: label for label, identity in enumerate(identities)}
        self._label_by_source = {key: label for label, key in enumerate(source_keys, 1)}
        self._index_by_key = {key: index for index, key in enumerate(keys)}
        nan_row = np.full((1, embeddings.shape[1]), np.nan, np.float32)
        self._embeddings = np.concatenate([embeddings, nan_row])

    @classmethod
    def from_matcher(cls, matcher: Matcher, rows: Sequence[ManifestRow], images: dict[str, bytes]) -> EmbeddingTable:
        """Embed `images`, which has JPEG files by row key."""
        return cls(rows, images, matcher(map(decode_jpeg, images.values())))

    def compare_rows(self, left: Sequence[ManifestRow], right: Sequence[ManifestRow] | None) -> Comparison:
        """Score all pairs of `create_pairing`."""
        return Comparison(self.create_pairing(left, right))

    def create_pairing(self, left: Sequence[ManifestRow], right: Sequence[ManifestRow] | None) -> Pairing:
        """Pair the rows of `left` with those of `right`, or with each other if `right` is None."""
        right_samples = None if right is None else self.get_samples(right)
        return Pairing(self.get_samples(left), right_samples, len(self._label_by_identity))

    def get_samples(self, rows: Sequence[ManifestRow]) -> EmbeddedSamples:
        """Label `rows` so that aged images pair only across age groups, and edits only across source photos."""
        source_labels = None
        if self._label_by_source:
            source_labels = np.array([self._label_by_source.get(row.source, 0) for row in rows], np.int32)
        return EmbeddedSamples(
            embeddings=self._embeddings[[self._index_by_key.get(row.key, _NAN_ROW_INDEX) for row in rows]],
            identity_labels=np.array([self._label_by_identity[row.identity] for row in rows], np.int32),
            group_labels=np.array([_LABEL_BY_AGE_GROUP.get(row.group or "", 0) for row in rows], np.int8),
            source_labels=source_labels,
        )
