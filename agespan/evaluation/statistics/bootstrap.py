"""Resample identities, since pairs that share an identity are not independent.

The double-or-nothing bootstrap of Fogliato, Patil and Perona (IJCV 2024) drops each identity with probability ½.
Unlike sampling identities with replacement, it never pairs an identity with a copy of itself.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from agespan.common.array_types import BoolArray
from agespan.evaluation.statistics.comparison import Comparison
from agespan.evaluation.statistics.intervals import ErrorRateEstimate
from agespan.evaluation.statistics.pairs import ScoredPairs
from agespan.evaluation.statistics.rates import IntArray, OperatingPoint, Scores

REPLICATE_COUNT = 500

_KEEP_PROBABILITY = 0.5
_VARIANCE_SCALE = 16  # A replicate has a quarter of the impostor pairs, so its counts are scaled by 4.
_BAND_PAIR_COUNT = 10_000
_ROUNDING_TOLERANCE = 1e-9


class _WeightedImpostors(NamedTuple):
    """A subsample of the top impostor pairs, in descending order of score."""

    scores: Scores
    left_identities: IntArray
    right_identities: IntArray
    weights: NDArray[np.int64]
    """The number of pairs that each represents."""


class BootstrapReplicates:
    """Random halves of the identities, each with a separate threshold for every operating point."""

    def __init__(self, comparison: Comparison, points: Sequence[OperatingPoint], seed: int) -> None:
        """Sample the replicates. One `seed` selects the same identities for two matchers, which pairs their rates."""
        identity_count = comparison.pairing.identity_count
        self._identity_labels = comparison.pairing.left.identity_labels
        self._points = points
        self._identity_masks = np.random.default_rng(seed).random((REPLICATE_COUNT, identity_count)) < _KEEP_PROBABILITY
        self._cutoffs = _compute_cutoffs(comparison, points, self._identity_masks)

    def estimate_fnmrs(
        self, genuine_pairs: ScoredPairs, selection: BoolArray | None = None
    ) -> list[ErrorRateEstimate | None]:
        """Return the FNMR of the `genuine_pairs` in `selection`, or of all, at each operating point.

        An entry is None if the point has no threshold, or if no pair is selected.
        """
        pair_counts = np.zeros(self._identity_masks.shape[1], np.int64)
        for chunk in genuine_pairs.iter_chunks(selection):
            np.add.at(pair_counts, self._identity_labels[chunk.left_indices], 1)
        estimates: list[ErrorRateEstimate | None] = []
        for point, cutoffs in zip(self._points, self._cutoffs, strict=True):
            if point.threshold is None or not pair_counts.any():
                estimates.append(None)
            else:
                estimates.append(self._estimate_fnmr(genuine_pairs, selection, pair_counts, point.threshold, cutoffs))
        return estimates

    def _estimate_fnmr(
        self,
        genuine_pairs: ScoredPairs,
        selection: BoolArray | None,
        pair_counts: IntArray,
        threshold: float,
        replicate_cutoffs: Scores,
    ) -> ErrorRateEstimate:
        """Count each identity's false non-matches at `threshold` and at all `replicate_cutoffs`, in one pass.

        `pair_counts` has the number of selected pairs of each identity.
        """
        has_pairs = pair_counts > 0
        column_by_sample = (has_pairs.cumsum() - 1)[self._identity_labels]
        cutoffs = np.append(replicate_cutoffs, _convert_to_cutoff(threshold))
        distinct_cutoffs, cutoff_indices = np.unique(cutoffs, return_inverse=True)
        is_counted = genuine_pairs.scores <= np.nanmax(distinct_cutoffs)
        if selection is not None:
            is_counted &= selection
        error_counts = np.zeros((len(distinct_cutoffs), np.count_nonzero(has_pairs)), np.int32)
        for chunk in genuine_pairs.iter_chunks(is_counted):
            rows = np.searchsorted(distinct_cutoffs, chunk.scores)
            np.add.at(error_counts, (rows, column_by_sample[chunk.left_indices]), np.int32(1))
        # A pair that fails at one cutoff fails at every higher one.
        error_counts = error_counts.cumsum(0, dtype=np.int32)[cutoff_indices]
        identity_masks = self._identity_masks[:, has_pairs]
        replicate_error_counts = (error_counts[:-1] * identity_masks).sum(1)
        replicate_pair_counts = identity_masks @ pair_counts[has_pairs]
        replicate_rates = replicate_error_counts / np.maximum(replicate_pair_counts, 1)
        replicate_rates[(replicate_pair_counts == 0) | np.isnan(replicate_cutoffs)] = np.nan
        return ErrorRateEstimate(error_counts[-1].astype(np.float64), pair_counts[has_pairs], replicate_rates)


def _convert_to_cutoff(threshold: float) -> np.float32:
    """Return the cutoff of `threshold`: the highest score that does not match."""
    return np.nextafter(np.float32(threshold), np.float32(-np.inf))


def _compute_cutoffs(comparison: Comparison, points: Sequence[OperatingPoint], identity_masks: BoolArray) -> Scores:
    """Return the highest non-matching score by operating point and replicate, or NaN without impostor pairs."""
    impostors = _subsample_top_impostors(comparison)
    fmrs = np.array([point.fmr for point in points])
    thresholds = [np.inf if point.threshold is None else point.threshold for point in points]
    match_counts = np.array([np.count_nonzero(impostors.scores >= threshold) for threshold in thresholds])
    cutoffs = np.full((len(points), len(identity_masks)), np.nan, np.float32)
    # Each replicate's false matches at the threshold of the whole set, minus the number that the FMR allows it.
    excess_false_matches = np.zeros(cutoffs.shape)
    for replicate, pair_count in enumerate(comparison.pairing.count_impostor_pairs_in_subsets(identity_masks)):
        if not pair_count or not len(impostors.scores):
            continue
        identity_mask = identity_masks[replicate]
        is_kept = identity_mask[impostors.left_identities] & identity_mask[impostors.right_identities]
        ranks = (impostors.weights * is_kept).cumsum()
        max_false_matches = fmrs * pair_count
        cutoff_indices = np.searchsorted(ranks, max_false_matches + _ROUNDING_TOLERANCE, side="right")
        cutoffs[:, replicate] = impostors.scores.take(cutoff_indices, mode="clip")
        excess_false_matches[:, replicate] = ranks.take(match_counts - 1, mode="clip") - max_false_matches

    # The replicates overestimate the variance, so shrink their cutoffs towards that of the whole set.
    variances = _VARIANCE_SCALE * excess_false_matches.var(1)
    for index, point in enumerate(points):
        if point.threshold is None or not variances[index]:
            continue
        correction = _compute_variance_correction(
            impostors, int(match_counts[index]), comparison.pairing.identity_count, variances[index]
        )
        centre = _convert_to_cutoff(point.threshold)
        cutoffs[index] = centre + math.sqrt(correction) * (cutoffs[index] - centre)
    return cutoffs


def _compute_variance_correction(
    impostors: _WeightedImpostors, match_count: int, identity_count: int, bootstrap_variance: float
) -> float:
    """Return the ratio of the true variance of the number of false matches to `bootstrap_variance`.

    The false matches are the first `match_count` of `impostors`. The bootstrap counts the variance that is specific
    to a pair of identities three times, so it is subtracted twice.
    """
    left = impostors.left_identities[:match_count]
    right = impostors.right_identities[:match_count]
    identity_pair_keys = np.minimum(left, right).astype(np.int64) * identity_count + np.maximum(left, right)
    _, identity_pair_indices = np.unique(identity_pair_keys, return_inverse=True)
    false_match_counts = np.bincount(identity_pair_indices, impostors.weights[:match_count])
    pair_variance = (false_match_counts**2).sum() - false_match_counts.sum() ** 2 / math.comb(identity_count, 2)
    return float(np.clip(1 - 2 * pair_variance / bootstrap_variance, 1 / 3, 1))


def _subsample_top_impostors(comparison: Comparison) -> _WeightedImpostors:
    """Keep every pair of the first band of ranks, every second pair of the next, every fourth of the next, and so on.

    Each rank is then known to about 1%, which is far less than its variation between replicates.
    """
    top_pairs = comparison.top_impostor_pairs
    bands = []
    band_weights = []
    upper_score = np.inf
    stride = 1
    while upper_score > -np.inf:
        end_rank = 2 * _BAND_PAIR_COUNT * stride
        is_last_band = end_rank >= len(top_pairs.scores)
        lower_score = -np.inf if is_last_band else comparison.rates.get_impostor_score_at_rank(end_rank)
        strided_pairs = top_pairs.select_pairs(slice(None, None, stride))
        band = strided_pairs.select_pairs((strided_pairs.scores <= upper_score) & (strided_pairs.scores > lower_score))
        bands.append(band)
        band_weights.append(np.full(len(band.scores), stride, np.int64))
        upper_score = float(lower_score)
        stride *= 2
    pairs = ScoredPairs.from_chunks(bands)
    order = pairs.scores.argsort()[::-1]
    return _WeightedImpostors(
        scores=pairs.scores[order],
        left_identities=comparison.pairing.left.identity_labels[pairs.left_indices[order]],
        right_identities=comparison.pairing.right.identity_labels[pairs.right_indices[order]],
        weights=np.concatenate(band_weights)[order],
    )
