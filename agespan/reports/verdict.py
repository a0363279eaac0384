"""Decide whether fine-tuning helped, for each test set, against the original matcher and each control."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple, cast

from agespan.evaluation.results import FoldResult, ScenarioOperatingPoint, ScenarioResult
from agespan.evaluation.statistics.results import Interval
from agespan.recfinetune.controls import FEWER_AGED_ARM, ORIGINAL_ARM, REAL_ONLY_ARM, TUNED_ARM, UNAGED_ARM
from agespan.recfinetune.results import FinetuneMeasurements, Verdict, VerdictOutcome

BASELINE_DESCRIPTIONS = {
    ORIGINAL_ARM: "the original matcher",
    REAL_ONLY_ARM: "training on real photos alone",
    UNAGED_ARM: "training on as many unaged images",
}
_OVERLAP_SUFFIX = " (may share identities with training)"
_SCENARIOS_BY_PROBE_KIND = {"synthetic": "ori-mod", "real": "ori-ori"}


class _ErrorChange(NamedTuple):
    """The difference in an error rate from a baseline. A negative one is an improvement."""

    metric_name: str
    value: float | None
    interval: Interval | None


class _TestSet(NamedTuple):
    probe_kind: str
    description: str
    results_by_arm: Mapping[str, ScenarioResult | FoldResult]


def compute_verdicts(report: FinetuneMeasurements, has_possible_duplicates: bool = False) -> list[Verdict]:
    """Compare the fine-tuned matcher with each baseline on each test set.

    `has_possible_duplicates` marks the test split as possibly sharing identities with the training data.
    """
    verdicts: list[Verdict] = []
    for test_set in _iter_test_sets(report, has_possible_duplicates):
        for baseline in BASELINE_DESCRIPTIONS:
            if baseline not in test_set.results_by_arm:
                continue
            # The effect of ageing is measured between arms with equal numbers of images.
            arm = FEWER_AGED_ARM if baseline == UNAGED_ARM and FEWER_AGED_ARM in report["training"] else TUNED_ARM
            change = _get_error_change(test_set.results_by_arm[arm], baseline)
            verdicts.append(
                {
                    "probes": test_set.probe_kind,
                    "on": test_set.description,
                    "matcher": arm,
                    "against": baseline,
                    "outcome": _classify_change(change.interval),
                    "measure": change.metric_name,
                    "change": change.value,
                    "interval": change.interval,
                }
            )
    return verdicts


def select_primary_point_index(points: Sequence[ScenarioOperatingPoint]) -> int:
    """Return the index of the lowest FMR that has enough false matches. It does not depend on any FNMR."""
    return max((index for index, point in enumerate(points) if not point["few_false_matches"]), default=0)


def _iter_test_sets(report: FinetuneMeasurements, has_possible_duplicates: bool) -> Iterator[_TestSet]:
    if test := report["test"]:
        suffix = _OVERLAP_SUFFIX if has_possible_duplicates else ""
        for probe_kind, scenario in _SCENARIOS_BY_PROBE_KIND.items():
            if scenario in test["scenarios"]:
                description = f"{scenario.title()}, {test['people']} test identities{suffix}"
                yield _TestSet(probe_kind, description, test["scenarios"][scenario])
    for benchmark in report["benchmarks"]:
        description = benchmark["name"] + (_OVERLAP_SUFFIX if benchmark["shared_people"] else "")
        if benchmark["protocol"] == "folds":
            yield _TestSet("real", description, benchmark["matchers"])
        else:
            yield _TestSet("real", description, benchmark["scenarios"]["ori-ori"])


def _get_error_change(result: ScenarioResult | FoldResult, baseline: str) -> _ErrorChange:
    """Return the change in k-fold error for listed pairs, and in FNMR for all pairs."""
    if "accuracy" in result:
        return _get_fold_error_change(cast(FoldResult, result), baseline)
    reliable_points = result["points"][: select_primary_point_index(result["points"]) + 1]
    changes = []
    for point in reliable_points:
        change = point["change"][baseline]
        value, interval = (change["fnmr"], change["interval"]) if change else (None, None)
        changes.append(_ErrorChange(f"FNMR at FMR {point['fmr']:g}", value, interval))
    # The lowest FMR has the widest interval, and must not hide harm that a higher one shows.
    regressions = [change for change in changes if _classify_change(change.interval) == "worse"]
    return (regressions or changes)[-1]


def _get_fold_error_change(result: FoldResult, baseline: str) -> _ErrorChange:
    accuracy = result["change"][baseline]["accuracy"]
    interval = result["change"][baseline]["interval"]
    # Subtracting from zero, unlike negating, never gives -0.0.
    value = None if accuracy is None else 0 - accuracy
    return _ErrorChange("ten-fold error", value, interval and [0 - bound for bound in reversed(interval)])


def _classify_change(interval: Interval | None) -> VerdictOutcome:
    """A change is better or worse only if its confidence `interval` excludes zero."""
    if interval is None:
        return "not measured"
    lower, upper = interval
    if upper < 0:
        return "better"
    if lower > 0:
        return "worse"
    return "not distinguishable"
