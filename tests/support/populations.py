"""Simulated populations on which the coverage of confidence intervals is measured."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from agespan.evaluation.statistics.bootstrap import BootstrapReplicates
from agespan.evaluation.statistics.comparison import Comparison
from agespan.evaluation.statistics.intervals import ErrorRateEstimate
from agespan.evaluation.statistics.pairs import EmbeddedSamples, Pairing

FMR = 0.01

_DIMENSION_COUNT = 24
_REFERENCE_TRIAL_COUNT = 20
_REFERENCE_IDENTITY_COUNT = 500


class TrueRates(NamedTuple):
    """The first matcher's FNMR at FMR, and the second matcher's difference from it."""

    fnmr: float
    change: float


class Coverage(NamedTuple):
    """The fraction of trials whose interval contains each value of TrueRates."""

    fnmr: float
    change: float


@dataclass(frozen=True)
class Population:
    """Identities whose noise scale is uniform in `noise_range`, which correlates the errors within an identity."""

    photos_per_identity: int
    noise_range: tuple[float, float]

    def sample_comparisons(self, rng: np.random.Generator, identity_count: int) -> list[Comparison]:
        """Return the comparisons of the same photos by two matchers, of which the second is slightly more accurate."""
        centres = rng.normal(size=(identity_count, 1, _DIMENSION_COUNT))
        noise_scales = rng.uniform(*self.noise_range, (identity_count, 1, 1))
        noise_shape = (identity_count, self.photos_per_identity, _DIMENSION_COUNT)
        first_noise, independent_noise = rng.normal(size=(2, *noise_shape))
        second_noise = 0.85 * first_noise + 0.3 * independent_noise
        identity_labels = np.repeat(np.arange(identity_count), self.photos_per_identity)
        comparisons = []
        for noise in (first_noise, second_noise):
            embeddings = (centres + noise_scales * noise).reshape(-1, _DIMENSION_COUNT).astype(np.float32)
            embeddings /= np.linalg.norm(embeddings, axis=1, keepdims=True)
            samples = EmbeddedSamples(embeddings, identity_labels, np.zeros_like(identity_labels))
            comparisons.append(Comparison(Pairing(samples, None, identity_count)))
        return comparisons


POPULATIONS = (Population(6, (0.3, 1.2)), Population(3, (0.8, 1.6)), Population(12, (0.4, 0.9)))


def estimate_true_rates(population: Population) -> TrueRates:
    """Estimate the rates of `population` from 10,000 identities."""
    rng = np.random.default_rng(1)
    fnmr_pairs = []
    for _ in range(_REFERENCE_TRIAL_COUNT):
        comparisons = population.sample_comparisons(rng, _REFERENCE_IDENTITY_COUNT)
        fnmr_pairs.append([comparison.rates.compute_operating_point(FMR).fnmr or 0 for comparison in comparisons])
    first_fnmr, second_fnmr = np.mean(fnmr_pairs, axis=0)
    return TrueRates(float(first_fnmr), float(second_fnmr - first_fnmr))


def measure_coverage(
    population: Population, identity_count: int, trial_count: int, true_rates: tuple[float, float]
) -> Coverage:
    """Sample `identity_count` identities `trial_count` times, and count the intervals that contain `true_rates`."""
    rng = np.random.default_rng(0)
    true_fnmr, true_change = true_rates
    fnmr_covered_count = 0
    change_covered_count = 0
    for seed in range(trial_count):
        first_comparison, second_comparison = population.sample_comparisons(rng, identity_count)
        first_estimate = _estimate_fnmr(first_comparison, seed)
        second_estimate = _estimate_fnmr(second_comparison, seed)
        fnmr_low, fnmr_high = first_estimate.compute_interval()
        if fnmr_low <= true_fnmr <= fnmr_high:
            fnmr_covered_count += 1
        _, (change_low, change_high) = second_estimate.compute_change_from(first_estimate)
        if change_low <= true_change <= change_high:
            change_covered_count += 1
    return Coverage(fnmr_covered_count / trial_count, change_covered_count / trial_count)


def _estimate_fnmr(comparison: Comparison, seed: int) -> ErrorRateEstimate:
    operating_point = comparison.rates.compute_operating_point(FMR)
    replicates = BootstrapReplicates(comparison, [operating_point], seed)
    [estimate] = replicates.estimate_fnmrs(comparison.genuine_pairs)
    assert estimate
    return estimate
