"""The pages of a fine-tuning run and of an evaluation. They show no real photo or name."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from agespan.common.storage.paths import StoragePath
from agespan.evaluation.results import BenchmarkResult, EvaluationReport, VerificationResult
from agespan.manifests.dataset import Dataset
from agespan.recfinetune.results import FinetuneReport
from agespan.reports import dataset_tables, error_tables, finetune_tables
from agespan.reports.contact_sheet import ContactSheet, create_contact_sheet
from agespan.reports.limitations import DEMO_DATA_NOTICE
from agespan.reports.plots import plot_det_curves, plot_score_histograms
from agespan.reports.rendering import write_template
from agespan.reports.tables import Table


@dataclass(frozen=True)
class _Section:
    """The results on one test set."""

    tables: list[Table]
    plots: dict[str, dict[str, str]] = field(default_factory=dict)
    """Data URLs by kind of plot, then by scenario."""
    breakdowns: list[Table] = field(default_factory=list)


def write_finetune_page(path: StoragePath, report: FinetuneReport, dataset: Dataset | None) -> None:
    """Write `report` as HTML, with a contact sheet of the `dataset` that it trained on, if any."""
    sheet = None
    if dataset:
        is_demo = DEMO_DATA_NOTICE in report["notes"]
        sheet = create_contact_sheet(dataset, dataset.read_rows(), include_photos=is_demo and dataset.has_real_photos)
    settings = report["settings"]["finetune"]
    training_note = (
        f"Training ran for {settings['steps']} steps at batch size {settings['batch']}, "
        f"with the {settings['loss']} loss."
    )
    closing_tables = [finetune_tables.create_training_table(report["training"])]
    if report["groups"]:
        closing_tables.append(dataset_tables.create_yield_table(report["groups"], "Generated images of the test split"))
    _write_matcher_page(
        path,
        "the matcher before and after",
        [training_note, *report["notes"]],
        _create_sections(report["test"], "test identities", report["benchmarks"]),
        opening_tables=[
            *finetune_tables.create_verdict_tables(report["verdict"]),
            *finetune_tables.create_figure_6_tables(report),
        ],
        closing_tables=closing_tables,
        sheet=sheet,
    )


def write_evaluation_page(path: StoragePath, report: EvaluationReport) -> None:
    sections = _create_sections(report["results"], "identities", report["benchmarks"])
    _write_matcher_page(path, "error rates", report["notes"], sections)


def _write_matcher_page(
    path: StoragePath,
    title: str,
    notes: Sequence[str],
    sections: Sequence[_Section],
    *,
    opening_tables: Sequence[Table] = (),
    closing_tables: Sequence[Table] = (),
    sheet: ContactSheet | None = None,
) -> None:
    """Write the page, with DEMO_DATA_NOTICE as its banner if that is among `notes`."""
    write_template(
        path,
        "matcher.html",
        title=title,
        banner=DEMO_DATA_NOTICE if DEMO_DATA_NOTICE in notes else None,
        notes=[note for note in notes if note != DEMO_DATA_NOTICE],
        sections=sections,
        opening_tables=opening_tables,
        closing_tables=closing_tables,
        sheet=sheet,
    )


def _create_sections(
    results: VerificationResult | None, population: str, benchmarks: Sequence[BenchmarkResult]
) -> list[_Section]:
    sections = []
    if results:
        tables = error_tables.create_summary_tables(results, population)
        sections.append(_create_plotted_section(tables, results, population))
    for benchmark in benchmarks:
        tables = error_tables.create_benchmark_tables(benchmark)
        if benchmark["protocol"] == "all pairs":
            sections.append(_create_plotted_section(tables, benchmark, benchmark["name"]))
        else:
            sections.append(_Section(tables))
    return sections


def _create_plotted_section(tables: list[Table], results: VerificationResult, population: str) -> _Section:
    scenarios = results["scenarios"].items()
    plots = {}
    if scenarios:
        plots["DET curves"] = {scenario: plot_det_curves(scenario, matchers) for scenario, matchers in scenarios}
        plots["Scores"] = {scenario: plot_score_histograms(scenario, matchers) for scenario, matchers in scenarios}
    return _Section(tables, plots, list(error_tables.iter_breakdown_tables(results, population)))
