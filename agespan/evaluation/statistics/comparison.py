"""Compute exact error rates over all pairs, while holding only the highest impostor scores in memory.

A pilot pass over a random subset of the samples estimates the thresholds. A full pass then keeps only the scores
near them.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from agespan.common.array_types import BoolArray
from agespan.evaluation.statistics.pairs import Pairing, ScoredPairs, ScoreTile
from agespan.evaluation.statistics.rates import (
    DEFAULT_FMRS,
    ErrorRates,
    IntArray,
    Score,
    Scores,
    compute_max_false_matches,
)

PILOT_PAIR_COUNT = 4_000_000

_MAX_FMR = max(DEFAULT_FMRS)
_FMR_GROWTH_FACTOR = 3
_INITIAL_EER_WIDTH = 0.02
_EER_WIDTH_GROWTH_FACTOR = 4


class _ScoreRange(NamedTuple):
    lower: Score
    upper: Score


class _RangeCounts(NamedTuple):
    """The impostor scores of one tile within a `_ScoreRange`."""

    distinct_scores: Scores
    pair_counts: IntArray
    count_above_range: int


class _ImpostorScan(NamedTuple):
    top_pairs: ScoredPairs
    best_scores: Scores
    """The highest impostor score of each probe."""


class Comparison:
    """The scores of a `Pairing`, with error rates that are exact at each of `DEFAULT_FMRS`."""

    def __init__(self, pairing: Pairing) -> None:
        self.pairing = pairing
        self.genuine_pairs = pairing.score_genuine_pairs()
        self._impostor_pair_count = pairing.count_impostor_pairs()
        pilot_rates = None
        cutoff: Score = -np.inf
        if self._impostor_pair_count > PILOT_PAIR_COUNT:
            pilot_rates = self._compute_pilot_rates()
            # A bootstrap replicate can have a lower threshold, and by more if there are fewer identities.
            margin = 1.15 + min(10 / math.sqrt(pairing.identity_count), 2)
            cutoff = _estimate_threshold(pilot_rates, _MAX_FMR * margin)
        scan = self._scan_impostor_pairs(cutoff)
        self._best_impostor_scores = scan.best_scores
        self.top_impostor_pairs = scan.top_pairs
        """The impostor pairs with the highest scores, unsorted."""
        top_rates = ErrorRates.from_scores(self.genuine_pairs.scores, scan.top_pairs.scores)
        self.rates = replace(top_rates, impostor_pair_count=self._impostor_pair_count)
        self.approximate_rates = self.rates if pilot_rates is None else pilot_rates
        """The rates over the whole range of scores, from the pilot's pairs if there was a pilot pass."""
        max_false_matches = compute_max_false_matches(_MAX_FMR, self._impostor_pair_count)
        scanned_fmr = _MAX_FMR
        # Too few scores are above the cutoff if the pilot overestimated it, or if many scores are tied at it.
        while self.rates.false_match_counts[0] <= max_false_matches < self._impostor_pair_count:
            scanned_fmr *= _FMR_GROWTH_FACTOR
            score_range = _ScoreRange(_estimate_threshold(self.approximate_rates, scanned_fmr), np.inf)
            [self.rates] = self._compute_rates_in_ranges([score_range])

    def compute_eers(self) -> tuple[float | None, float | None]:
        """Return the EER including and excluding failures to acquire. Both share each further pass over the pairs."""
        genuine_sets = [self.rates.genuine_scores]
        if self.rates.failed_genuine_pair_count:
            genuine_sets.append(self.rates.exclude_fta().genuine_scores)
        eers = [replace(self.rates, genuine_scores=genuine).compute_eer() for genuine in genuine_sets]
        relative_width = _INITIAL_EER_WIDTH
        while self._impostor_pair_count:
            pending_indices = [index for index, eer in enumerate(eers) if eer is None and len(genuine_sets[index])]
            if not pending_indices:
                break
            ranges = [self._estimate_eer_range(genuine_sets[index], relative_width) for index in pending_indices]
            for index, rates in zip(pending_indices, self._compute_rates_in_ranges(ranges), strict=True):
                eers[index] = replace(rates, genuine_scores=genuine_sets[index]).compute_eer()
            relative_width *= _EER_WIDTH_GROWTH_FACTOR
        return eers[0], eers[-1]

    def compute_det_curve(self) -> list[tuple[float, float]]:
        """Return (FMR, FNMR) points: exact ones at low FMRs, followed by the pilot's at higher FMRs."""
        exact_points = self.rates.compute_det_curve()
        max_exact_fmr = exact_points[-1][0] if exact_points else 0
        approximate_points = self.approximate_rates.compute_det_curve()
        return exact_points + [(fmr, fnmr) for fmr, fnmr in approximate_points if fmr > max_exact_fmr]

    def compute_rank_one_rates(self) -> tuple[float | None, float | None]:
        """Return the fraction of probes whose best match is genuine, including and excluding failures to acquire.

        The probes are the right-hand samples that have a genuine pair. In a single set, both sides are probes.
        """
        best_genuine_scores = np.full_like(self._best_impostor_scores, np.nan)
        for chunk in self.genuine_pairs.iter_chunks():
            np.fmax.at(best_genuine_scores, chunk.right_indices, chunk.scores)
            if self.pairing.is_single_set:
                np.fmax.at(best_genuine_scores, chunk.left_indices, chunk.scores)
        is_correct = best_genuine_scores > self._best_impostor_scores

        def compute_rate(is_probe: BoolArray) -> float | None:
            return float(is_correct[is_probe].mean()) if is_probe.any() and self._impostor_pair_count else None

        return compute_rate(~np.isnan(best_genuine_scores)), compute_rate(np.isfinite(best_genuine_scores))

    def compute_subset_fmrs(self, left_mask: BoolArray, right_mask: BoolArray) -> list[float | None]:
        """Return the FMR among the selected samples at the threshold of each of `DEFAULT_FMRS`.

        An entry is None if the samples have too few impostor pairs for one false match at that FMR.
        """
        pair_count = self.pairing.select_samples(left_mask, right_mask).count_impostor_pairs()
        top_pairs = self.top_impostor_pairs
        scores = top_pairs.scores[left_mask[top_pairs.left_indices] & right_mask[top_pairs.right_indices]]
        subset_fmrs: list[float | None] = []
        for fmr in DEFAULT_FMRS:
            threshold = self.rates.compute_operating_point(fmr).threshold
            if threshold is None or fmr * pair_count < 1:
                subset_fmrs.append(None)
            else:
                subset_fmrs.append(np.count_nonzero(scores >= threshold) / pair_count)
        return subset_fmrs

    def _compute_pilot_rates(self) -> ErrorRates:
        """Return the rates of all genuine pairs and of about `PILOT_PAIR_COUNT` random impostor pairs."""
        rng = np.random.default_rng(0)
        sample_fraction = math.sqrt(PILOT_PAIR_COUNT / self._impostor_pair_count)
        left_mask = rng.random(len(self.pairing.left.identity_labels)) < sample_fraction
        right_mask = rng.random(len(self.pairing.right.identity_labels)) < sample_fraction
        pilot_pairing = self.pairing.select_samples(left_mask, right_mask)
        tile_rows = pilot_pairing.map_tile_rows(lambda tiles: [tile.select_pairs_above(-np.inf) for tile in tiles])
        impostor_pairs = ScoredPairs.from_chunks([chunk for tile_row in tile_rows for chunk in tile_row])
        return ErrorRates.from_scores(self.genuine_pairs.scores, impostor_pairs.scores)

    def _estimate_eer_range(self, genuine_scores: Scores, relative_width: float) -> _ScoreRange:
        """Return the range of scores in which the pilot expects the threshold of the EER."""
        pilot_eer = replace(self.approximate_rates, genuine_scores=genuine_scores).compute_eer()
        centre_fmr = max(pilot_eer or 0, _MAX_FMR)
        half_width = relative_width * math.sqrt(centre_fmr)
        return _ScoreRange(
            lower=_estimate_threshold(self.approximate_rates, centre_fmr + half_width),
            upper=_estimate_threshold(self.approximate_rates, centre_fmr - half_width),
        )

    def _scan_impostor_pairs(self, cutoff: Score) -> _ImpostorScan:
        """Collect the impostor pairs above `cutoff`, and each probe's best impostor score, in one pass."""
        probe_count = len(self.pairing.right.identity_labels)

        def scan_row(tiles: Iterator[ScoreTile]) -> _ImpostorScan:
            chunks = []
            best_scores = np.full(probe_count, -np.inf, np.float32)
            for tile in tiles:
                chunks.append(tile.select_pairs_above(cutoff))
                best_scores[tile.right_indices] = np.maximum(best_scores[tile.right_indices], tile.scores.max(0))
                if self.pairing.is_single_set:
                    best_scores[tile.left_indices] = np.maximum(best_scores[tile.left_indices], tile.scores.max(1))
            return _ImpostorScan(ScoredPairs.from_chunks(chunks), best_scores)

        chunks = []
        best_scores = np.full(probe_count, -np.inf, np.float32)
        for row_scan in self.pairing.map_tile_rows(scan_row):
            chunks.append(row_scan.top_pairs)
            np.maximum(best_scores, row_scan.best_scores, out=best_scores)
        return _ImpostorScan(ScoredPairs.from_chunks(chunks), best_scores)

    def _compute_rates_in_ranges(self, ranges: Sequence[_ScoreRange]) -> list[ErrorRates]:
        """Return, for each of `ranges`, rates that are exact within it, from one pass over the impostor pairs."""

        def scan_row(tiles: Iterator[ScoreTile]) -> list[list[_RangeCounts]]:
            return [[_count_range(tile.scores, score_range) for score_range in ranges] for tile in tiles]

        counts_by_tile = (counts for tile_row in self.pairing.map_tile_rows(scan_row) for counts in tile_row)
        return [self._merge_counts(range_counts) for range_counts in zip(*counts_by_tile, strict=True)]

    def _merge_counts(self, range_counts: Sequence[_RangeCounts]) -> ErrorRates:
        """Combine every tile's counts of one range."""
        scores, pair_counts, counts_above_range = zip(*range_counts, strict=True)
        distinct_scores, score_indices = np.unique(np.concatenate(scores), return_inverse=True)
        counts_by_score = np.bincount(score_indices, np.concatenate(pair_counts)).astype(np.int64)
        totals = np.append(counts_by_score, sum(counts_above_range))
        false_match_counts = totals[::-1].cumsum()[::-1]
        return ErrorRates(self.rates.genuine_scores, distinct_scores, false_match_counts, self._impostor_pair_count)


def _estimate_threshold(rates: ErrorRates, fmr: float) -> Score:
    """Return the score that a fraction `fmr` of the impostor pairs of `rates` exceed, or ±∞ beyond their range."""
    if fmr <= 0:
        return np.inf
    if fmr >= 1 or not rates.impostor_pair_count:
        return -np.inf
    return rates.get_impostor_score_at_rank(int(fmr * rates.impostor_pair_count))


def _count_range(scores: Scores, score_range: _ScoreRange) -> _RangeCounts:
    """Count each distinct finite score within `score_range`, so that ties take no memory."""
    is_above_range = scores > score_range.upper
    reaches_range = scores >= max(score_range.lower, np.finfo(np.float32).min)
    distinct_scores, pair_counts = np.unique(scores[reaches_range ^ is_above_range], return_counts=True)
    return _RangeCounts(distinct_scores, pair_counts, int(np.count_nonzero(is_above_range)))
