"""Random access to the training images in a set of shards."""

import math
from collections.abc import Iterable, Sequence

import numpy as np
from numpy.typing import NDArray

from agespan.common.storage.paths import StoragePath, parse_path, read_ranges
from agespan.manifests.images import Pixels, decode_jpeg
from agespan.manifests.schema import ManifestRow
from agespan.manifests.shards import read_image_extents

Indices = NDArray[np.intp]


class ShardIndex:
    """The label, age and byte range of each image, ordered by identity and key.

    It stores NumPy arrays in place of rows, so that it serializes quickly for workers.
    """

    def __init__(self, rows: Sequence[ManifestRow]) -> None:
        """Index `rows` by reading the tar headers of their shards. Every row must have a shard."""
        rows = sorted(rows, key=lambda row: (row.identity, row.key))
        identities = [row.identity for row in rows]
        _, first_indices, labels = np.unique(identities, return_index=True, return_inverse=True)
        self.labels = labels
        """The class label of each image, from 0 to `identity_count - 1`."""
        self.identity_count = len(first_indices)
        self.is_real = np.array([row.kind == "real" for row in rows])
        self.ages = np.array([math.nan if row.age is None else row.age for row in rows], np.float32)
        """The age of each image, or NaN if it is unknown."""
        self._label_boundaries = np.append(first_indices, len(rows))

        row_shard_paths = [row.shard or "" for row in rows]
        shard_paths, self._shard_indices = np.unique(row_shard_paths, return_inverse=True)
        self.shard_paths: list[str] = shard_paths.tolist()
        extents_by_shard = {path: read_image_extents(parse_path(path)) for path in self.shard_paths}
        self._extents = np.array([extents_by_shard[row.shard or ""][row.stored_key] for row in rows])

    def get_identity_indices(self, label: int) -> Indices:
        """Return the indices of the images whose class label is `label`."""
        return np.arange(self._label_boundaries[label], self._label_boundaries[label + 1])

    def read_images(self, indices: Iterable[int]) -> list[Pixels]:
        """Read and decode the images at `indices`, in that order."""
        byte_ranges = [self._get_byte_range(index) for index in indices]
        return [decode_jpeg(jpeg) for jpeg in read_ranges(byte_ranges)]

    def _get_byte_range(self, index: int) -> tuple[StoragePath, int, int]:
        """Return the shard path, offset and size of an image, as `read_ranges` expects them."""
        shard_path = self.shard_paths[self._shard_indices[index]]
        offset, size = self._extents[index]
        return parse_path(shard_path), int(offset), int(size)
