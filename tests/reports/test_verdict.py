"""The verdict on whether fine-tuning lowered the error rate."""

import pytest

from agespan.reports.verdict import compute_verdicts


def create_point(fmr, interval, few_false_matches=False):
    """Return an operating point whose change in FNMR has the confidence `interval`. None means not measured."""
    change = None if interval is None else {"fnmr": 0, "interval": interval}
    return {"fmr": fmr, "few_false_matches": few_false_matches, "change": {"before": change}}


def compute_scenario_verdict(*points):
    """Return the verdict on one scenario in which the fine-tuned matcher has the operating `points`."""
    scenario = {"before": {}, "after": {"points": list(points)}}
    test_result = {"people": 9, "scenarios": {"ori-ori": scenario}}
    [verdict] = compute_verdicts({"training": {"after": {}}, "test": test_result, "benchmarks": []})
    return verdict


@pytest.mark.parametrize(
    ("interval", "outcome"),
    [([-0.2, -0.1], "better"), ([0.1, 0.2], "worse"), ([-0.2, 0], "not distinguishable"), (None, "not measured")],
)
def test_confidence_interval_decides_the_outcome(interval, outcome):
    assert compute_scenario_verdict(create_point(0.01, interval))["outcome"] == outcome


def test_verdict_uses_the_lowest_fmr_with_enough_false_matches():
    verdict = compute_scenario_verdict(
        create_point(0.01, [-2, -1]),
        create_point(0.001, [1, 2]),
        create_point(0.0001, [-2, -1], few_false_matches=True),
    )
    assert verdict["measure"] == "FNMR at FMR 0.001"
    assert verdict["outcome"] == "worse"


def test_regression_at_a_higher_fmr_takes_precedence():
    verdict = compute_scenario_verdict(create_point(0.01, [1, 2]), create_point(0.001, [-1, 2]))
    assert verdict["measure"] == "FNMR at FMR 0.01"
    assert verdict["outcome"] == "worse"


def test_higher_benchmark_accuracy_is_a_decrease_in_error():
    tuned_result = {"accuracy": 0.9, "change": {"before": {"accuracy": 0.02, "interval": [0.01, 0.03]}}}
    results_by_matcher = {"before": {}, "after": tuned_result}
    benchmark = {"name": "agedb_30.bin", "protocol": "folds", "shared_people": 0, "matchers": results_by_matcher}
    [verdict] = compute_verdicts({"training": {"after": {}}, "test": None, "benchmarks": [benchmark]})
    assert verdict["probes"] == "real"
    assert verdict["outcome"] == "better"
    assert verdict["change"] == -0.02
    assert verdict["interval"] == [-0.03, -0.01]
