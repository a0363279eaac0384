"""Confidence intervals of error rates and of their changes."""

from unittest.mock import patch

import numpy as np
import pytest

from agespan.evaluation.statistics import bootstrap
from agespan.evaluation.statistics.bootstrap import BootstrapReplicates
from agespan.evaluation.statistics.intervals import ErrorRateEstimate, compute_mean_interval
from tests.support.populations import POPULATIONS, estimate_true_rates, measure_coverage


def compute_fnmr_interval(comparison):
    replicates = BootstrapReplicates(comparison, [comparison.rates.compute_operating_point(0.01)], seed=0)
    [estimate] = replicates.estimate_fnmrs(comparison.genuine_pairs)
    return estimate.compute_interval()


def test_intervals_cover_the_true_rate_when_pairs_are_correlated():
    population = POPULATIONS[0]
    true_rates = estimate_true_rates(population)
    rate_coverage, change_coverage = measure_coverage(population, 12, trial_count=250, true_rates=true_rates)
    assert 0.90 <= rate_coverage <= 0.98
    assert change_coverage >= 0.90


def test_subsampling_impostor_scores_preserves_the_interval():
    comparison, _ = POPULATIONS[0].sample_comparisons(np.random.default_rng(0), 150)
    with patch.object(bootstrap, "_BAND_PAIR_COUNT", 500):
        subsampled_interval = compute_fnmr_interval(comparison)
    assert subsampled_interval == pytest.approx(compute_fnmr_interval(comparison), abs=0.004)


def test_zero_errors_among_four_identities_give_a_wide_interval():
    estimate = ErrorRateEstimate(np.zeros(4), np.full(4, 100), np.zeros(9))
    assert estimate.compute_interval() == [0, pytest.approx(0.49, abs=0.01)]


def test_errors_of_a_single_identity_give_a_high_upper_bound():
    error_counts = np.array([8.0] + [0] * 9)
    pair_counts = np.full(10, 100)
    identity_masks = np.random.default_rng(0).random((500, 10)) < 0.5
    replicate_rates = identity_masks @ error_counts / np.maximum(identity_masks @ pair_counts, 1)
    estimate = ErrorRateEstimate(error_counts, pair_counts, replicate_rates)
    _, upper = estimate.compute_interval()
    assert upper > 8 * estimate.rate


@pytest.fixture
def baseline():
    return ErrorRateEstimate(np.arange(40.0, 60), np.full(20, 100), np.linspace(0.3, 0.7, 50))


def test_correlated_replicates_give_a_narrow_change_interval(baseline):
    improved = ErrorRateEstimate(baseline.error_counts - 10, baseline.pair_counts, baseline.replicate_rates - 0.1)
    change, (lower, upper) = improved.compute_change_from(baseline)
    assert change == pytest.approx(-0.1)
    assert -0.16 < lower <= upper < -0.04


def test_anticorrelated_replicates_give_a_change_interval_that_includes_zero(baseline):
    replicate_rates = baseline.replicate_rates[::-1] - 0.1
    improved = ErrorRateEstimate(baseline.error_counts - 10, baseline.pair_counts, replicate_rates)
    _, (_, upper) = improved.compute_change_from(baseline)
    assert upper > 0


def test_change_to_zero_errors_is_more_significant_than_to_few_errors():
    rng = np.random.default_rng(0)
    pair_counts = np.full(25, 72)
    identity_masks = rng.random((500, 25)) < 0.5

    def create_estimate(error_counts):
        replicate_rates = identity_masks @ error_counts / (identity_masks @ pair_counts)
        return ErrorRateEstimate(error_counts, pair_counts, replicate_rates)

    many_errors = create_estimate(rng.integers(1, 13, 25))
    few_errors = create_estimate(np.array([3.0] + [0] * 24))
    zero_errors = create_estimate(np.zeros(25))
    _, (_, upper_to_zero) = zero_errors.compute_change_from(many_errors)
    _, (_, upper_to_few) = few_errors.compute_change_from(many_errors)
    _, (lower_from_zero, _) = many_errors.compute_change_from(zero_errors)
    assert upper_to_zero < upper_to_few < 0 < lower_from_zero


def test_mean_interval_has_95_percent_coverage():
    samples = np.random.default_rng(0).normal(size=(2000, 5))
    intervals = [compute_mean_interval(sample) for sample in samples]
    assert np.mean([lower < 0 < upper for lower, upper in intervals]) == pytest.approx(0.95, abs=0.015)
