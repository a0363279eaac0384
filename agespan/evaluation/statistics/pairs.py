"""Define which samples form genuine and impostor pairs, and compute their scores one tile at a time."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray
from threadpoolctl import ThreadpoolController

from agespan.common.array_types import BoolArray
from agespan.evaluation.statistics.rates import IntArray, Score, Scores

_TILE_SIZE = 1024  # The scores of a square tile of this size stay in the CPU cache while they are scanned.
_CHUNK_PAIR_COUNT = 1 << 18


@dataclass(frozen=True)
class EmbeddedSamples:
    """The embeddings of a set of images, and the labels that determine which of them form pairs."""

    embeddings: NDArray[np.float32]
    """Unit vectors, or NaN for a failure to acquire."""
    identity_labels: IntArray
    """Numbered from 0."""
    group_labels: IntArray
    """Numbered from 1, with 0 for no group. Two samples of one group never form a pair."""
    source_labels: IntArray | None = None
    """Numbered like `group_labels`. Two edits of one source photo never form a pair, since they share pixels."""

    def __getitem__(self, selection: NDArray[Any] | slice) -> EmbeddedSamples:
        source_labels = None if self.source_labels is None else self.source_labels[selection]
        return EmbeddedSamples(
            self.embeddings[selection], self.identity_labels[selection], self.group_labels[selection], source_labels
        )

    @property
    def is_acquired(self) -> BoolArray:
        return ~np.isnan(self.embeddings[:, 0])


class ScoredPairs(NamedTuple):
    """Pairs as parallel arrays: the score, and the index of the sample on each side of the `Pairing`."""

    scores: Scores
    left_indices: IntArray
    right_indices: IntArray

    @classmethod
    def from_chunks(cls, chunks: list[Self]) -> Self:
        """Concatenate `chunks`, which may be an empty list."""
        columns = zip(_allocate_pairs(0), *chunks, strict=True)
        return cls(*(np.concatenate(column) for column in columns))

    def select_pairs(self, selection: NDArray[Any] | slice) -> ScoredPairs:
        return ScoredPairs(self.scores[selection], self.left_indices[selection], self.right_indices[selection])

    def iter_chunks(self, selection: BoolArray | None = None) -> Iterator[ScoredPairs]:
        """Yield the pairs in `selection`, or all, in chunks. One identity can have too many pairs to copy at once."""
        for start in range(0, len(self.scores), _CHUNK_PAIR_COUNT):
            chunk = slice(start, start + _CHUNK_PAIR_COUNT)
            # Indexing with a mask is several times slower than with its indices.
            yield self.select_pairs(chunk if selection is None else start + np.flatnonzero(selection[chunk]))


class ScoreTile(NamedTuple):
    """A block of the matrix of impostor scores, with the sample indices of its rows and columns."""

    scores: Scores
    """−∞ where two samples form no impostor pair."""
    left_indices: IntArray
    right_indices: IntArray

    def select_pairs_above(self, cutoff: Score) -> ScoredPairs:
        flat_indices = np.flatnonzero(self.scores > cutoff)
        rows, columns = np.divmod(flat_indices.astype(np.int32), len(self.right_indices))
        scores = self.scores.take(flat_indices)
        return ScoredPairs(scores, self.left_indices.take(rows), self.right_indices.take(columns))


class Pairing:
    """All pairs of a sample of `left` and a sample of `right`, or all pairs within `left` if `right` is None.

    A sample that was not acquired fails each of its genuine pairs. It forms no impostor pairs, which would only
    lower the threshold.
    """

    def __init__(self, left: EmbeddedSamples, right: EmbeddedSamples | None, identity_count: int) -> None:
        self.left = left
        self.right = left if right is None else right
        self.is_single_set = right is None
        self.identity_count = identity_count
        self._entries_per_pair = 2 if self.is_single_set else 1
        """The matrix of one set against itself has each pair on both sides of its diagonal."""

    def select_samples(self, left_mask: NDArray[Any], right_mask: NDArray[Any]) -> Pairing:
        """Return the pairing of the selected samples. A single set ignores `right_mask`."""
        right = None if self.is_single_set else self.right[right_mask]
        return Pairing(self.left[left_mask], right, self.identity_count)

    def score_genuine_pairs(self) -> ScoredPairs:
        """Return every genuine pair. One with a failure to acquire scores −∞."""
        indices_by_identity = list(
            zip(self._group_by_identity(self.left), self._group_by_identity(self.right), strict=True)
        )
        entry_count = sum(len(rows) * len(columns) for rows, columns in indices_by_identity)
        pairs = _allocate_pairs(entry_count // self._entries_per_pair)
        pair_count = 0
        for rows, columns in indices_by_identity:
            for block in self._score_genuine_blocks(rows, columns):
                end = pair_count + len(block.scores)
                for output, values in zip(pairs, block, strict=True):
                    output[pair_count:end] = values
                pair_count = end
        return pairs.select_pairs(slice(pair_count))

    def compute_fta_rate(self) -> float | None:
        """Return the fraction of the samples that were not acquired, or None if there are no samples."""
        sides = [self.left] if self.is_single_set else [self.left, self.right]
        is_acquired = np.concatenate([side.is_acquired for side in sides])
        return float(np.mean(~is_acquired)) if len(is_acquired) else None

    def count_impostor_pairs(self) -> int:
        [pair_count] = self.count_impostor_pairs_in_subsets(np.ones((1, self.identity_count), bool))
        return int(pair_count)

    def count_impostor_pairs_in_subsets(self, identity_masks: BoolArray) -> NDArray[np.float64]:
        """Return the number of impostor pairs among the identities that each row of `identity_masks` selects."""
        group_count = max(self.left.group_labels.max(initial=0), self.right.group_labels.max(initial=0)) + 1
        left_counts, right_counts = np.zeros((2, self.identity_count, group_count))
        for counts, side in ((left_counts, self.left), (right_counts, self.right)):
            np.add.at(counts, (side.identity_labels, side.group_labels), side.is_acquired)
        all_entries = _count_cross_group_entries(identity_masks @ left_counts, identity_masks @ right_counts)
        genuine_entries = identity_masks @ _count_cross_group_entries(left_counts, right_counts)
        return (all_entries - genuine_entries) / self._entries_per_pair

    def iter_tile_rows(self) -> Iterator[Iterator[ScoreTile]]:
        """Return the impostor scores as rows of lazily computed tiles. Tiles within one identity are skipped."""
        rows = self._sort_acquired_by_identity(self.left)
        columns = self._sort_acquired_by_identity(self.right)
        right = self.right[columns]

        def iter_tiles(row_start: int) -> Iterator[ScoreTile]:
            tile_rows = rows[row_start : row_start + _TILE_SIZE]
            left = self.left[tile_rows]
            first_column = row_start if self.is_single_set else 0
            for column_start in range(first_column, len(columns), _TILE_SIZE):
                column_slice = slice(column_start, column_start + _TILE_SIZE)
                right_labels = right.identity_labels[column_slice]
                if left.identity_labels[0] == left.identity_labels[-1] == right_labels[0] == right_labels[-1]:
                    continue
                yield ScoreTile(self._score_impostor_tile(left, right[column_slice]), tile_rows, columns[column_slice])

        return (iter_tiles(row_start) for row_start in range(0, len(rows), _TILE_SIZE))

    def map_tile_rows[Result](self, scan_row: Callable[[Iterator[ScoreTile]], Result]) -> Iterator[Result]:
        """Yield the result of `scan_row` for each row of tiles, scanning one row per core."""
        # A multithreaded BLAS would use every core for a matrix product, and leave all but one idle during its scan.
        blas = ThreadpoolController().select(user_api="blas")
        thread_count = max((library["num_threads"] for library in blas.info()), default=1)
        with blas.limit(limits=1), ThreadPoolExecutor(thread_count) as pool:
            yield from pool.map(scan_row, self.iter_tile_rows())

    def _score_genuine_blocks(self, rows: IntArray, columns: IntArray) -> Iterator[ScoredPairs]:
        """Yield the genuine pairs of one identity, whose samples have the indices `rows` and `columns`."""
        right = self.right[columns]
        block_size = max(_TILE_SIZE**2 // max(len(columns), 1), 1)
        for start in range(0, len(rows), block_size):
            block_rows = rows[start : start + block_size]
            left = self.left[block_rows]
            is_pair = ~_match_labels(left.group_labels, right.group_labels)
            if self.is_single_set:
                is_pair &= block_rows[:, None] < columns
            if left.source_labels is not None and right.source_labels is not None:
                is_pair &= ~_match_labels(left.source_labels, right.source_labels)
            scores = (left.embeddings @ right.embeddings.T)[is_pair]
            scores[np.isnan(scores)] = -np.inf
            row_indices, column_indices = np.nonzero(is_pair)
            yield ScoredPairs(scores, block_rows[row_indices], columns[column_indices])

    def _score_impostor_tile(self, left: EmbeddedSamples, right: EmbeddedSamples) -> Scores:
        """Return the score matrix of `left` and `right`, both sorted by identity, with −∞ for non-impostor entries."""
        scores = left.embeddings @ right.embeddings.T
        left_labels = left.identity_labels
        right_labels = right.identity_labels
        # Only the few tiles along the diagonal have an identity on both sides.
        if left_labels[0] <= right_labels[-1] and right_labels[0] <= left_labels[-1]:
            is_excluded = np.greater_equal if self.is_single_set else np.equal
            scores[is_excluded(left_labels[:, None], right_labels)] = -np.inf
        if left.group_labels.any() and right.group_labels.any():
            np.putmask(scores, _match_labels(left.group_labels, right.group_labels), -np.inf)
        return scores

    def _group_by_identity(self, side: EmbeddedSamples) -> list[NDArray[np.int32]]:
        """Return the sample indices of each identity."""
        order = side.identity_labels.argsort(kind="stable").astype(np.int32)
        boundaries = np.searchsorted(side.identity_labels[order], np.arange(1, self.identity_count))
        return np.split(order, boundaries)

    def _sort_acquired_by_identity(self, side: EmbeddedSamples) -> NDArray[np.int32]:
        """Return the indices of the acquired samples, in order of identity."""
        indices = np.concatenate(self._group_by_identity(side))
        return indices[side.is_acquired[indices]]


def _allocate_pairs(count: int) -> ScoredPairs:
    return ScoredPairs(np.empty(count, np.float32), np.empty(count, np.int32), np.empty(count, np.int32))


def _count_cross_group_entries(left_counts: NDArray[Any], right_counts: NDArray[Any]) -> NDArray[np.float64]:
    """Count the combinations of a left and a right sample that share no group, for each row of counts by group."""
    same_group_counts = (left_counts * right_counts)[:, 1:].sum(1)  # Column 0 has the samples without a group.
    return left_counts.sum(1) * right_counts.sum(1) - same_group_counts


def _match_labels(left_labels: IntArray, right_labels: IntArray) -> BoolArray:
    """Return the matrix that is true where a left and a right label are equal and not 0."""
    return np.where(left_labels, left_labels, -1)[:, None] == right_labels
