"""Compute 95% confidence intervals in which identities, not pairs, are the independent observations."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.special import stdtrit

from agespan.evaluation.statistics.results import Interval

_UPPER_QUANTILE = 0.975
_Z_SCORE = 1.96  # Of the standard normal distribution at `_UPPER_QUANTILE`.


@dataclass(frozen=True)
class ErrorRateEstimate:
    """An error rate, with the data from which its confidence interval is computed."""

    error_counts: NDArray[Any]
    """For each identity."""
    pair_counts: NDArray[Any]
    """For each identity."""
    replicate_rates: NDArray[np.float64]
    """The rate in each bootstrap replicate, or NaN for a replicate without pairs."""

    @property
    def rate(self) -> float:
        return float(self.error_counts.sum() / self.pair_counts.sum())

    def compute_interval(self, fallback_estimate: ErrorRateEstimate | None = None) -> Interval:
        """Return Wilson's interval at the effective sample size.

        If that size is unknown, use that of `fallback_estimate`, which has the same pairs under another matcher, but
        at least the number of identities.
        """
        sample_size = self._compute_effective_sample_size()
        if not sample_size:
            fallback_size = None if fallback_estimate is None else fallback_estimate._compute_effective_sample_size()
            sample_size = max(fallback_size or 0, len(self.pair_counts))
        rate = self.rate
        denominator = sample_size + _Z_SCORE**2
        centre = (rate * sample_size + _Z_SCORE**2 / 2) / denominator
        half_width = _Z_SCORE * math.sqrt(rate * (1 - rate) * sample_size + _Z_SCORE**2 / 4) / denominator
        return [float(np.clip(centre - half_width, 0, rate)), float(np.clip(centre + half_width, rate, 1))]

    def compute_change_from(self, before: ErrorRateEstimate) -> tuple[float, Interval]:
        """Return this rate minus that of `before`, and Newcombe's interval for a paired difference.

        Both estimates must come from the same bootstrap replicates.
        """
        correlation = _compute_correlation(self.replicate_rates, before.replicate_rates)

        def combine_margins(first: float, second: float) -> float:
            return math.sqrt(max(first**2 + second**2 - 2 * correlation * first * second, 0))

        lower, upper = self.compute_interval(before)
        before_lower, before_upper = before.compute_interval(self)
        lower_margin = combine_margins(self.rate - lower, before_upper - before.rate)
        upper_margin = combine_margins(upper - self.rate, before.rate - before_lower)
        change = self.rate - before.rate
        return change, [max(change - lower_margin, -1), min(change + upper_margin, 1)]

    def _compute_effective_sample_size(self) -> float | None:
        """Return the number of independent trials whose rate would vary as much as the replicates' rates do.

        Return None if the bootstrap cannot estimate it, as at a rate of 0 or 1.
        """
        rate = self.rate
        variance = _compute_variance(self.replicate_rates)
        if not (variance and 0 < rate < 1 and len(self.pair_counts) > 1):
            return None
        t_score = stdtrit(self._compute_degrees_of_freedom(), _UPPER_QUANTILE)
        sample_size = rate * (1 - rate) / variance * (_Z_SCORE / t_score) ** 2
        return min(sample_size, self.pair_counts.sum())

    def _compute_degrees_of_freedom(self) -> float:
        """Return Satterthwaite's approximation. If a few identities dominate the errors, the variance is uncertain."""
        squared_residuals = (self.error_counts - self.rate * self.pair_counts) ** 2
        variance_of_sum = len(squared_residuals) * squared_residuals.var(ddof=1)
        if not variance_of_sum:
            return len(squared_residuals) - 1
        return 2 * squared_residuals.sum() ** 2 / variance_of_sum


def compute_mean_interval(values: Sequence[float]) -> Interval | None:
    """Return Student's interval for the mean of independent `values`, or None if there are fewer than two."""
    if len(values) < 2:
        return None
    mean = np.mean(values)
    half_width = stdtrit(len(values) - 1, _UPPER_QUANTILE) * np.std(values, ddof=1) / math.sqrt(len(values))
    return [float(mean - half_width), float(mean + half_width)]


def _compute_correlation(first: NDArray[np.float64], second: NDArray[np.float64]) -> float:
    """Return the correlation of two series of replicate rates, or 0 if either is constant."""
    first_variance = _compute_variance(first)
    second_variance = _compute_variance(second)
    if not (first_variance and second_variance):
        return 0
    covariance = (first_variance + second_variance - _compute_variance(first - second)) / 2
    return covariance / math.sqrt(first_variance * second_variance)


def _compute_variance(replicate_rates: NDArray[np.float64]) -> float:
    """Return the variance of the rates that are not NaN. It is exactly 0 if they are all equal."""
    rates = replicate_rates[~np.isnan(replicate_rates)]
    return float(rates.var()) if len(rates) and np.ptp(rates) else 0
