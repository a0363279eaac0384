"""The tables that only the report of a fine-tuning run has."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from agespan.evaluation.results import ScenarioResults, VerificationResult
from agespan.recfinetune.controls import ORIGINAL_ARM, TUNED_ARM
from agespan.recfinetune.results import ArmRecord, FinetuneReport, Verdict
from agespan.reports.fta import INCLUDING_FTA_LABEL, FtaConvention, list_scenario_conventions
from agespan.reports.tables import Column, Table, format_change, format_fnmr, format_number, format_reliability_marker
from agespan.reports.verdict import BASELINE_DESCRIPTIONS


class _PublishedResult(NamedTuple):
    label: str
    scenario: str
    arm: str
    fnmr: float | None


# Banerjee et al. (T-BIOM 2024), Figure 6.
_FIGURE_6_RESULTS = (
    _PublishedResult("Ori-Ori", "ori-ori", ORIGINAL_ARM, 0.14),
    _PublishedResult("Mod-Mod", "mod-mod", ORIGINAL_ARM, None),
    _PublishedResult("Ori-Mod, before", "ori-mod", ORIGINAL_ARM, 0.41),
    _PublishedResult("Ori-Mod, after", "ori-mod", TUNED_ARM, 0.03),
)


def create_verdict_tables(verdicts: Sequence[Verdict]) -> list[Table]:
    """Return the table of `verdicts`, or no table if there are none."""
    if not verdicts:
        return []
    columns: list[Column[Verdict]] = [
        Column("Probes", lambda verdict: f"{verdict['probes']}: {verdict['on']}"),
        Column("Against", _describe_baseline),
        Column("Result", lambda verdict: verdict["outcome"]),
        Column("Metric", lambda verdict: verdict["measure"]),
        Column("Change", lambda verdict: format_change(verdict["change"], verdict["interval"])),
    ]
    note = (
        "Better and worse mean that the 95% confidence interval of the change excludes zero. The changes are of rates "
        f"{INCLUDING_FTA_LABEL}. Every matcher has the same failures."
    )
    return [Table.from_columns("Verdict", columns, verdicts, note)]


def create_figure_6_tables(report: FinetuneReport) -> list[Table]:
    """Return the test results beside the paper's Figure 6, or no table unless `finetune.figure6` is set."""
    test = report["test"]
    if not (test and report["settings"]["finetune"]["figure6"]):
        return []
    scenarios = test["scenarios"] | test["scenarios_of_good_quality"]
    return [_create_figure_6_table(test, scenarios, convention) for convention in list_scenario_conventions(scenarios)]


def create_training_table(records_by_arm: Mapping[str, ArmRecord]) -> Table:
    """Tabulate each arm's training data and selected checkpoint."""
    columns: list[Column[str]] = [
        Column("Matcher", lambda arm: arm),
        Column("Identities", lambda arm: f"{records_by_arm[arm]['people']:,}"),
        Column("Real", lambda arm: f"{records_by_arm[arm]['images']['real']:,}"),
        Column("Aged", lambda arm: f"{records_by_arm[arm]['images']['aged']:,}"),
        Column("Unaged", lambda arm: f"{records_by_arm[arm]['images']['unaged']:,}"),
        Column("Selected step", lambda arm: str(records_by_arm[arm]["chosen"]["step"])),
        Column("Blend", lambda arm: str(records_by_arm[arm]["chosen"]["blend"])),
    ]
    note = "Step 0 is the original matcher. Blend is the checkpoint's weight in its average with the original."
    return Table.from_columns("Training", columns, records_by_arm, note)


def _describe_baseline(verdict: Verdict) -> str:
    description = BASELINE_DESCRIPTIONS[verdict["against"]]
    return description if verdict["matcher"] == TUNED_ARM else f"{description} (for {verdict['matcher']})"


def _create_figure_6_table(test: VerificationResult, scenarios: ScenarioResults, convention: FtaConvention) -> Table:
    rows = []
    for published in _FIGURE_6_RESULTS:
        cells = ["–", "–"]
        if published.scenario in scenarios:
            points = convention.select_rates(scenarios[published.scenario][published.arm])["points"]
            # The paper has no FMR of 0.01, which is the first point.
            cells = [format_fnmr(point) + format_reliability_marker([point]) for point in reversed(points[1:])]
        rows.append([published.label, format_number(published.fnmr, ".2f"), *cells])
    counted_probe_count = test["probes_of_good_quality"] or test["probes"]
    note = (
        f"The paper counts only probes of good quality; {counted_probe_count:,} of our {test['probes']:,} count here. "
        "Its ArcFace started from an Ori-Ori FNMR of 0.14, and a stronger matcher leaves less to gain. Some of its "
        f"galleries were the generator's training photos. {convention.note}"
    )
    columns = ["FNMR", "The paper", "Ours, FMR 0.0001", "Ours, FMR 0.001"]
    return Table(f"Beside the paper's Figure 6, ours {convention.label}", columns, rows, note)
