"""Error rates against a reference that counts errors at every threshold."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from agespan.evaluation.statistics.rates import ErrorRates

SCORE_LISTS = st.lists(st.integers(-6, 6).map(float), min_size=1, max_size=40)  # Few values, so that ties are frequent.
THRESHOLDS = range(-6, 8)


def compute_reference_rates(genuine, impostor, threshold):
    """Return the FMR and the FNMR at `threshold`."""
    return np.mean([score >= threshold for score in impostor]), np.mean([score < threshold for score in genuine])


@given(SCORE_LISTS, SCORE_LISTS, st.sampled_from([0.01, 0.1, 0.25, 0.5, 0.9]))
def test_operating_point_is_the_lowest_threshold_within_the_fmr(genuine, impostor, target_fmr):
    point = ErrorRates.from_scores(genuine, impostor).compute_operating_point(target_fmr)
    if target_fmr < 1 / len(impostor):
        assert point.fnmr is None
        return
    all_rates = [compute_reference_rates(genuine, impostor, threshold) for threshold in THRESHOLDS]
    expected = next((fmr, fnmr) for fmr, fnmr in all_rates if fmr <= target_fmr)
    assert (point.achieved_fmr, point.fnmr) == expected
    assert compute_reference_rates(genuine, impostor, point.threshold) == expected


@given(SCORE_LISTS, SCORE_LISTS)
def test_eer_is_at_the_threshold_with_the_closest_rates(genuine, impostor):
    all_rates = [compute_reference_rates(genuine, impostor, threshold) for threshold in THRESHOLDS]
    min_gap = min(abs(fmr - fnmr) for fmr, fnmr in all_rates)
    expected = [pytest.approx((fmr + fnmr) / 2) for fmr, fnmr in all_rates if abs(fmr - fnmr) <= min_gap + 1e-12]
    assert ErrorRates.from_scores(genuine, impostor).compute_eer() in expected


@pytest.fixture
def rates_of_100_impostors():
    return ErrorRates.from_scores([50.0], np.arange(100.0))


def test_rounding_error_loses_no_false_match(rates_of_100_impostors):
    assert rates_of_100_impostors.compute_operating_point(0.29).false_matches == 29


@pytest.mark.parametrize(("fmr", "expected"), [(0.29, True), (0.3, False)])
def test_fewer_than_30_false_matches_are_flagged(rates_of_100_impostors, fmr, expected):
    assert rates_of_100_impostors.compute_operating_point(fmr).few_false_matches is expected
