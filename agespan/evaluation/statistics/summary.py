"""Summarize one comparison for a report: error rates with confidence intervals, a DET curve and histograms."""

from collections.abc import Iterable, Sequence

import numpy as np

from agespan.common.array_types import BoolArray
from agespan.evaluation.statistics.bootstrap import BootstrapReplicates
from agespan.evaluation.statistics.comparison import Comparison
from agespan.evaluation.statistics.intervals import ErrorRateEstimate
from agespan.evaluation.statistics.rates import DEFAULT_FMRS, IntArray, Scores
from agespan.evaluation.statistics.results import (
    ComparisonCurves,
    ComparisonMetrics,
    EstimatedOperatingPoint,
    GenuinePairMetrics,
)

_HISTOGRAM_BIN_EDGES = np.linspace(-1, 1, 81)
_HISTOGRAM_DECIMALS = 6


class ComparisonSummary:
    """The metrics of a `Comparison`. It keeps no impostor scores, so that several summaries fit in memory."""

    def __init__(self, comparison: Comparison, seed: int) -> None:
        """Summarize `comparison`. Summaries with the same `seed` have paired bootstrap replicates."""
        self.pairing = comparison.pairing
        self.genuine_pairs = comparison.genuine_pairs
        self._points = [comparison.rates.compute_operating_point(fmr) for fmr in DEFAULT_FMRS]
        self._replicates = BootstrapReplicates(comparison, self._points, seed)
        self.is_acquired = np.isfinite(self.genuine_pairs.scores)
        """For each genuine pair, whether both faces were acquired."""
        eer, eer_excluding_fta = comparison.compute_eers()
        rank_one, rank_one_excluding_fta = comparison.compute_rank_one_rates()
        self.metrics: ComparisonMetrics = {
            "eer": eer,
            "rank1": rank_one,
            "genuine_pairs": len(self.genuine_pairs.scores),
            "impostor_pairs": comparison.rates.impostor_pair_count,
            "failure_to_acquire": self.pairing.compute_fta_rate(),
        }
        self.metrics_excluding_fta: GenuinePairMetrics = {
            "eer": eer_excluding_fta,
            "rank1": rank_one_excluding_fta,
            "genuine_pairs": int(np.count_nonzero(self.is_acquired)),
        }
        self.curves = _compute_curves(comparison)

    def estimate_fnmrs(self, selection: BoolArray | None = None) -> list[ErrorRateEstimate | None]:
        """Return the FNMR of the genuine pairs in `selection`, or of all, at each of `DEFAULT_FMRS`.

        The thresholds are always those of all pairs.
        """
        return self._replicates.estimate_fnmrs(self.genuine_pairs, selection)

    def describe_operating_points(self, estimates: Sequence[ErrorRateEstimate | None]) -> list[EstimatedOperatingPoint]:
        """Return each operating point with the FNMR and the confidence interval of its entry in `estimates`."""
        return [
            {
                **point.to_result(),
                "fnmr": None if estimate is None else estimate.rate,
                "interval": None if estimate is None else estimate.compute_interval(),
            }
            for point, estimate in zip(self._points, estimates, strict=True)
        ]


def compute_histogram_mean(bin_fractions: Sequence[float]) -> float:
    """Return the mean score of a histogram of `ComparisonSummary.curves`, or 0 if it has no scores."""
    bin_centres = (_HISTOGRAM_BIN_EDGES[:-1] + _HISTOGRAM_BIN_EDGES[1:]) / 2
    return float(np.dot(bin_fractions, bin_centres))


def _compute_curves(comparison: Comparison) -> ComparisonCurves:
    genuine_chunks = ((chunk.scores, None) for chunk in comparison.genuine_pairs.iter_chunks())
    impostor_scores = comparison.approximate_rates.distinct_impostor_scores
    impostor_counts = -np.diff(comparison.approximate_rates.false_match_counts)
    return {
        "det": comparison.compute_det_curve(),
        "histogram": {
            "genuine": _compute_histogram(genuine_chunks),
            "impostor": _compute_histogram([(impostor_scores, impostor_counts)]),
        },
    }


def _compute_histogram(chunks: Iterable[tuple[Scores, IntArray | None]]) -> list[float]:
    """Return the fraction of the finite scores in each bin. Each chunk has scores and their optional weights."""
    bin_totals = np.zeros(len(_HISTOGRAM_BIN_EDGES) - 1)
    for scores, weights in chunks:
        is_finite = np.isfinite(scores)
        finite_weights = None if weights is None else weights[is_finite]
        bin_counts, _ = np.histogram(scores[is_finite].clip(-1, 1), _HISTOGRAM_BIN_EDGES, weights=finite_weights)
        bin_totals += bin_counts
    return (bin_totals / max(bin_totals.sum(), 1)).round(_HISTOGRAM_DECIMALS).tolist()
