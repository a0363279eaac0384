"""Compute exact error rates from scores. A pair matches if `score >= threshold`, so tied scores match together."""

import math
from bisect import bisect_left, bisect_right
from dataclasses import dataclass, replace
from fractions import Fraction
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from agespan.evaluation.statistics.results import FtaFields, GenuinePairCount, OperatingPointResult

Scores = NDArray[np.floating[Any]]
IntArray = NDArray[np.integer[Any]]
type Score = float | np.floating[Any]

DEFAULT_FMRS = (0.01, 0.001, 0.0001)
MIN_RELIABLE_FALSE_MATCHES = 30
"""The key of a result's rates over its acquired pairs only. Its other rates count failures to acquire as errors."""


@dataclass(frozen=True)
class OperatingPoint:
    """The threshold and the error rates at the target `fmr`.

    The optional fields are None if `fmr` allows less than one false match, or if there is no genuine pair.
    """

    fmr: float
    achieved_fmr: float | None = None
    threshold: float | None = None
    fnmr: float | None = None
    false_matches: int | None = None
    few_false_matches: bool = True
    """Whether the threshold rests on fewer than `MIN_RELIABLE_FALSE_MATCHES` false matches."""

    def to_result(self) -> OperatingPointResult:
        return {
            "fmr": self.fmr,
            "achieved_fmr": self.achieved_fmr,
            "threshold": self.threshold,
            "fnmr": self.fnmr,
            "false_matches": self.false_matches,
            "few_false_matches": self.few_false_matches,
        }


def make_fta_fields[Rates: GenuinePairCount](including_fta: GenuinePairCount, excluding_fta: Rates) -> FtaFields[Rates]:
    """Return the fields that nest the rates `excluding_fta` in the result `including_fta`."""
    failed_count = including_fta["genuine_pairs"] - excluding_fta["genuine_pairs"]
    return {"failed_genuine_pairs": failed_count, "excluding_fta": excluding_fta}


def get_lowest_reliable_fmr(impostor_pair_count: int) -> float | None:
    """Return the lowest FMR with `MIN_RELIABLE_FALSE_MATCHES` false matches, or None if no FMR below 1 has as many."""
    if impostor_pair_count <= MIN_RELIABLE_FALSE_MATCHES:
        return None
    return MIN_RELIABLE_FALSE_MATCHES / impostor_pair_count


def compute_max_false_matches(fmr: float, impostor_pair_count: int) -> int:
    """Return the largest number of false matches that does not exceed `fmr`."""
    # The arithmetic is exact, since 0.29 * 100 < 29 in floating point.
    return math.floor(Fraction(str(fmr)) * impostor_pair_count)


class _ThresholdRates(NamedTuple):
    """The error rates at one threshold."""

    fmr: float
    fnmr: float


@dataclass(frozen=True)
class ErrorRates:
    """The distributions of genuine and impostor scores.

    If the impostor scores do not fit in memory, it holds one range of them, and is exact for thresholds in that range.
    """

    genuine_scores: Scores
    """In ascending order. A pair with a failure to acquire scores −∞."""
    distinct_impostor_scores: Scores
    """In ascending order."""
    false_match_counts: IntArray
    """The number of impostor pairs at or above each distinct score, followed by the number above the highest."""
    impostor_pair_count: int

    @classmethod
    def from_scores(cls, genuine: ArrayLike, impostor: ArrayLike) -> Self:
        """Create the distributions from the unsorted scores of all `genuine` and all `impostor` pairs."""
        sorted_scores = np.sort(impostor)
        pair_count = len(sorted_scores)
        is_first_occurrence = np.append(True, sorted_scores[1:] != sorted_scores[:-1])[:pair_count]
        first_indices = np.flatnonzero(is_first_occurrence)
        false_match_counts = np.append(pair_count - first_indices, 0)
        return cls(np.sort(genuine), sorted_scores[first_indices], false_match_counts, pair_count)

    @property
    def failed_genuine_pair_count(self) -> int:
        return bisect_right(self.genuine_scores, -np.inf)

    def exclude_fta(self) -> Self:
        """Drop the genuine pairs with a failure to acquire. No impostor pair has one, so no threshold changes."""
        return replace(self, genuine_scores=self.genuine_scores[self.failed_genuine_pair_count :])

    def compute_operating_point(self, fmr: float) -> OperatingPoint:
        """Return the point at the lowest threshold whose FMR does not exceed `fmr`, which must be below 1."""
        max_false_matches = compute_max_false_matches(fmr, self.impostor_pair_count)
        if not max_false_matches or not len(self.genuine_scores):
            return OperatingPoint(fmr)
        highest_rejected_score = self.get_impostor_score_at_rank(max_false_matches)
        threshold = np.nextafter(highest_rejected_score, np.inf, dtype=self.distinct_impostor_scores.dtype)
        achieved_fmr, fnmr = self._compute_rates(threshold)
        false_matches = round(achieved_fmr * self.impostor_pair_count)
        few_false_matches = false_matches < MIN_RELIABLE_FALSE_MATCHES
        return OperatingPoint(fmr, achieved_fmr, float(threshold), fnmr, false_matches, few_false_matches)

    def get_impostor_score_at_rank(self, rank: int) -> np.floating[Any]:
        """Return the impostor score at index `rank` in descending order."""
        return self.distinct_impostor_scores[bisect_left(self.false_match_counts, -rank, key=np.negative) - 1]

    def compute_eer(self) -> float | None:
        """Return the mean of FMR and FNMR at the threshold where they are closest.

        Return None without genuine or impostor scores, or if that threshold is outside the range of held scores.
        """
        impostor_scores = self.distinct_impostor_scores
        if not len(self.genuine_scores) or not len(impostor_scores):
            return None
        omits_lower_scores = self.false_match_counts[0] < self.impostor_pair_count
        omits_higher_scores = self.false_match_counts[-1] > 0
        min_threshold = impostor_scores[0] if omits_lower_scores else np.finfo(impostor_scores.dtype).min
        max_threshold = impostor_scores[-1] if omits_higher_scores else np.inf
        rates_at_min = self._compute_rates(min_threshold)
        rates_at_max = self._compute_rates(max_threshold)
        if rates_at_max.fmr > rates_at_max.fnmr or (omits_lower_scores and rates_at_min.fmr < rates_at_min.fnmr):
            return None
        start = bisect_left(self.genuine_scores, min_threshold)
        stop = bisect_right(self.genuine_scores, max_threshold)
        candidates = [
            rates_at_min,
            rates_at_max,
            *self._find_crossing_rates(self.genuine_scores[start:stop]),
            *self._find_crossing_rates(impostor_scores),
        ]
        closest = min(candidates, key=lambda rates: (abs(rates.fmr - rates.fnmr), rates.fmr + rates.fnmr))
        return (closest.fmr + closest.fnmr) / 2

    def compute_det_curve(self, point_count: int = 60) -> list[tuple[float, float]]:
        """Return up to `point_count` (FMR, FNMR) points, evenly spaced in log FMR from one false match upwards."""
        max_false_matches = self.false_match_counts[0] - 1
        if max_false_matches < 1:
            return []
        counts = np.unique(np.geomspace(1, max_false_matches, point_count).round())
        # The added half keeps a rounding error from lowering a count.
        points = [self.compute_operating_point(float((count + 0.5) / self.impostor_pair_count)) for count in counts]
        return [(point.achieved_fmr, point.fnmr) for point in points if point.achieved_fmr and point.fnmr is not None]

    def _find_crossing_rates(self, thresholds: Scores) -> list[_ThresholdRates]:
        """Return the rates at the two ascending `thresholds` between which the FNMR reaches the FMR."""

        def compute_fnmr_excess(threshold: Score) -> float:
            rates = self._compute_rates(threshold)
            return rates.fnmr - rates.fmr

        index = bisect_left(thresholds, 0.0, key=compute_fnmr_excess)
        return [self._compute_rates(threshold) for threshold in thresholds[max(index - 1, 0) : index + 1]]

    def _compute_rates(self, threshold: Score) -> _ThresholdRates:
        false_matches = int(self.false_match_counts[np.searchsorted(self.distinct_impostor_scores, threshold)])
        false_non_matches = bisect_left(self.genuine_scores, threshold)
        return _ThresholdRates(false_matches / self.impostor_pair_count, false_non_matches / len(self.genuine_scores))
