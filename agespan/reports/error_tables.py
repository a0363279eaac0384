"""The error rates of several matchers side by side, as tables."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from agespan.evaluation.results import (
    BenchmarkResult,
    FoldBenchmarkResult,
    MetricsResult,
    ScenarioResults,
    VerificationResult,
)
from agespan.reports.fta import FtaConvention, list_fta_conventions, list_scenario_conventions
from agespan.reports.tables import (
    FEW_FALSE_MATCHES_NOTE,
    INTERVAL_NOTE,
    TOO_FEW_PAIRS,
    Table,
    format_change,
    format_fnmr,
    format_number,
    format_reliability_marker,
)
from agespan.reports.verdict import select_primary_point_index

_TAR_NOTE = "TAR is 1 − FNMR, at a FAR equal to the FMR."


def create_summary_tables(results: VerificationResult, population: str) -> list[Table]:
    """Tabulate FNMR, EER and rank 1 over all pairs of `population`, such as `test identities`."""
    notes = []
    if results["probes"]:
        notes.append(f"Age MAE: {format_number(results['age_error'], '.1f')} years.")
    fta_rates = results["failure_to_acquire"]
    if fta_rates["gallery"] is not None:
        notes.append(f"Failure-to-acquire rate: {fta_rates['gallery']:.3f} of {results['gallery_photos']:,} photos.")
    if fta_rates["probes"] is not None:
        notes.append(f"Failure-to-acquire rate: {fta_rates['probes']:.3f} of {results['probes']:,} probes.")
    notes.append(INTERVAL_NOTE)

    scenarios = results["scenarios"]
    tables: list[Table] = []
    for convention in list_scenario_conventions(scenarios):
        tables += _create_fnmr_tables(scenarios, convention, f"on {results['people']} {population}", " ".join(notes))
    if good_quality_scenarios := results["scenarios_of_good_quality"]:
        scope = f"over the {results['probes_of_good_quality']:,} probes of good quality"
        for convention in list_scenario_conventions(good_quality_scenarios):
            tables += _create_fnmr_tables(good_quality_scenarios, convention, scope, INTERVAL_NOTE)
    for convention in list_scenario_conventions(scenarios):
        tables.append(_create_eer_table(scenarios, convention, population))
    return tables


def iter_breakdown_tables(results: VerificationResult, population: str) -> Iterator[Table]:
    """Yield each scenario's FNMR by age group, age gap and table column, at its primary operating point."""
    for scenario, results_by_matcher in results["scenarios"].items():
        matcher_results = list(results_by_matcher.values())
        point_index = select_primary_point_index(matcher_results[0]["points"])
        points = [result["points"][point_index] for result in matcher_results]
        if not matcher_results[0]["parts"] or points[0]["fnmr"] is None:
            continue
        marker = format_reliability_marker(points)
        title = f"{scenario.title()} on {population}, by subset: FNMR at FMR {points[0]['fmr']:g}{marker}"
        note = "All subsets share their matcher's one threshold."
        if marker:
            note += f" {FEW_FALSE_MATCHES_NOTE}"
        columns = ["By", "Value", "Identities", "Genuine", *results_by_matcher]
        for convention in list_fta_conventions(matcher_results):
            subsets_by_matcher = [map(convention.select_rates, result["parts"]) for result in matcher_results]
            rows = [_format_subset_row(subsets, point_index) for subsets in zip(*subsets_by_matcher, strict=True)]
            yield Table(f"{title}, {convention.label}", columns, rows, f"{convention.note} {note}")


def create_benchmark_tables(benchmark: BenchmarkResult) -> list[Table]:
    if benchmark["protocol"] == "all pairs":
        return create_summary_tables(benchmark, f"identities of {benchmark['name']}")
    # A failure may affect only impostor pairs, which still changes the accuracy.
    fta_rate = benchmark["failure_to_acquire"]
    conventions = list_fta_conventions(
        {**result, "failure_to_acquire": fta_rate} for result in benchmark["matchers"].values()
    )
    return [_create_fold_table(benchmark, convention) for convention in conventions]


def create_score_tables(result: MetricsResult) -> list[Table]:
    """Tabulate the result of `agespan metrics`."""
    return [_create_score_table(result, convention) for convention in list_fta_conventions([result])]


def _create_fnmr_tables(scenarios: ScenarioResults, convention: FtaConvention, scope: str, note: str) -> list[Table]:
    """Tabulate each matcher's FNMR and TAR, and its change from the first matcher.

    With two matchers the change is a column. With more, the changes are a second table.
    """
    matcher_names = list(next(iter(scenarios.values())))
    baseline_name, *other_names = matcher_names
    fnmr_rows = []
    change_rows = []
    for scenario, results_by_matcher in scenarios.items():
        points_by_matcher = [convention.select_rates(result)["points"] for result in results_by_matcher.values()]
        for points in zip(*points_by_matcher, strict=True):
            is_resolved = points[0]["fnmr"] is not None
            if is_resolved:
                labels = [scenario.title(), f"{points[0]['fmr']:g}{format_reliability_marker(points)}"]
                fnmr_cells = [format_fnmr(point) for point in points]
                changes = [point["change"][baseline_name] for point in points[1:]]
                change_cells = [format_change(change["fnmr"], change["interval"]) for change in changes]
                tar_cell = " / ".join(_format_tar(point["fnmr"], ".3f") for point in points)
            else:
                labels = [scenario.title(), f"≤ {points[0]['fmr']:g}"]
                fnmr_cells = [TOO_FEW_PAIRS] + [""] * len(other_names)
                change_cells = fnmr_cells[:-1] if len(other_names) > 1 else [""]
                tar_cell = ""
            inline_change_cells = change_cells if len(other_names) == 1 else []
            fnmr_rows.append([*labels, *fnmr_cells, *inline_change_cells, tar_cell])
            change_rows.append([*labels, *change_cells])
            if not is_resolved:
                break  # Every lower FMR has too few pairs as well.

    inline_change_headings = ["Change"] if len(other_names) == 1 else []
    columns = ["Scenario", "FMR", *matcher_names, *inline_change_headings, "TAR at FAR"]
    tables = [Table(f"FNMR {scope}, {convention.label}", columns, fnmr_rows, f"{convention.note} {_TAR_NOTE} {note}")]
    if len(other_names) > 1:
        title = f"Change from {baseline_name}, {scope}, {convention.label}"
        tables.append(Table(title, ["Scenario", "FMR", *other_names], change_rows))
    return tables


def _create_eer_table(scenarios: ScenarioResults, convention: FtaConvention, population: str) -> Table:
    rows = []
    for scenario, results_by_matcher in scenarios.items():
        rates = [convention.select_rates(result) for result in results_by_matcher.values()]
        cells = [f"{format_number(rate['eer'], '.3f')} / {format_number(rate['rank1'], '.3f')}" for rate in rates]
        rows.append([scenario.title(), f"{rates[0]['genuine_pairs']:,}", f"{rates[0]['impostor_pairs']:,}", *cells])
    definitions = "Ori is real photos that no model trained on"
    if len(rows) > 1:
        definitions += ", and Mod is generated images at other ages"
    columns = ["Scenario", "Genuine", "Impostor", *next(iter(scenarios.values()))]
    title = f"EER / rank 1, on {population}, {convention.label}"
    return Table(title, columns, rows, f"{convention.note} {definitions}.")


def _create_fold_table(benchmark: FoldBenchmarkResult, convention: FtaConvention) -> Table:
    baseline_name = next(iter(benchmark["matchers"]))
    rows = []
    for name, result in benchmark["matchers"].items():
        rates = convention.select_rates(result)
        accuracy_cell = f"{format_number(rates['accuracy'], '.4f')} ± {format_number(rates['deviation'], '.4f')}"
        change = rates["change"].get(baseline_name)
        change_cell = format_change(change["accuracy"], change["interval"], ".4f") if change else ""
        rows.append([name, accuracy_cell, change_cell, format_number(rates["eer"], ".4f")])
    note = (
        f"{convention.note} The list has {benchmark['genuine_pairs']:,} genuine and {benchmark['impostor_pairs']:,} "
        f"impostor pairs in {benchmark['folds']} folds. Failure-to-acquire rate: "
        f"{benchmark['failure_to_acquire']:.3f}. Brackets are 95% confidence intervals over folds."
    )
    return Table(f"{benchmark['name']}, {convention.label}", ["Matcher", "Accuracy", "Change", "EER"], rows, note)


def _create_score_table(result: MetricsResult, convention: FtaConvention) -> Table:
    rates = convention.select_rates(result)
    rows = []
    for point in rates["points"]:
        fmr_cell = f"{point['fmr']:g}{format_reliability_marker([point])}"
        if point["fnmr"] is None:
            rows.append([fmr_cell, TOO_FEW_PAIRS, "", "", ""])
            continue
        threshold_cell = repr(point["threshold"])  # Rounding could admit a block of tied scores.
        tar_cell = _format_tar(point["fnmr"], ".4f")
        rows.append([fmr_cell, f"{point['fnmr']:.4f}", f"{point['achieved_fmr']:.3g}", threshold_cell, tar_cell])
    title = f"EER {rates['eer']:.4f}, from {rates['genuine_pairs']:,} and {rates['impostor_pairs']:,} scores"
    columns = ["FMR", "FNMR", "FMR reached", "Threshold", "TAR at FAR"]
    return Table(
        f"{title}, {convention.label}", columns, rows, f"{convention.note} {_TAR_NOTE} {FEW_FALSE_MATCHES_NOTE}"
    )


def _format_subset_row(subset_by_matcher: Sequence[Mapping[str, Any]], point_index: int) -> list[str]:
    """Format one subset's counts, and its FNMR under each matcher."""
    subset = subset_by_matcher[0]
    row = [
        subset["by"].removeprefix("column "),
        subset["value"],
        f"{subset['people']:,}",
        f"{subset['genuine_pairs']:,}",
    ]
    for result in subset_by_matcher:
        point = result["points"][point_index]
        cell = format_fnmr(point)
        if point["own_fmr"] is not None:
            cell += f", FMR {point['own_fmr']:.2g}"
        row.append(cell)
    return row


def _format_tar(fnmr: float | None, format_spec: str) -> str:
    return format_number(None if fnmr is None else 1 - fnmr, format_spec)
