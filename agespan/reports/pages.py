"""The self-contained HTML pages of datasets and comparisons. Only pages under `private/` show real photos or names."""

from collections.abc import Sequence

from agespan.common.storage.paths import StoragePath
from agespan.manifests.build_state.store import BuildStateStore
from agespan.manifests.dataset import Dataset
from agespan.manifests.readers.collection import escape_path
from agespan.manifests.schema import DatasetInfo, ManifestRow
from agespan.reports import ages, comparison, dataset_tables
from agespan.reports.cards import write_dataset_card
from agespan.reports.contact_sheet import ContactSheet, create_contact_sheet
from agespan.reports.limitations import DEMO_DATA_NOTICE
from agespan.reports.plots import plot_measured_ages, plot_variant_tradeoff
from agespan.reports.rendering import write_template
from agespan.reports.sex_changes import create_sex_tables
from agespan.reports.tables import Table
from agespan.synth.results import BuildReport, CompareResult, DatasetSummary


def write_dataset_pages(
    dataset: Dataset, info: DatasetInfo, rows: Sequence[ManifestRow], summary: DatasetSummary, report: BuildReport
) -> None:
    """Write the dataset card and the shareable page from `summary`, and the private page from `report`."""
    counts = dataset_tables.format_dataset_counts(summary)
    yield_table = dataset_tables.create_yield_table(summary["groups"])
    sex_tables = create_sex_tables(report["sex"])
    write_dataset_card(dataset, info, counts, [yield_table, *sex_tables], summary["warnings"])

    ages_by_target = ages.group_measured_ages(rows)
    common_values = {
        "info": info,
        "counts": counts,
        "yield_table": yield_table,
        "sex_tables": sex_tables,
        "banner": DEMO_DATA_NOTICE if info.drawn else None,
        "plot": plot_measured_ages(ages_by_target) if ages_by_target else None,
        "metric_tables": dataset_tables.create_metric_tables(report["measures"], summary["groups"])
        if info.measures
        else [],
        "notes": report["notes"],
    }
    source_age_table = dataset_tables.create_breakdown_table("source age", summary["by_source_age"])
    write_template(
        dataset.root / "report.html",
        "dataset.html",
        **common_values,
        warnings=summary["warnings"],
        breakdowns=[source_age_table],
        sheet=create_contact_sheet(dataset, rows, include_photos=False),
        is_private=False,
    )
    write_template(
        dataset.private_directory / "report.html",
        "dataset.html",
        **common_values,
        warnings=report["warnings"],
        breakdowns=[source_age_table, *_create_private_tables(report)],
        sheet=_create_private_sheet(dataset, rows),
        is_private=True,
    )


def write_comparison_page(path: StoragePath, result: CompareResult, datasets: Sequence[Dataset]) -> None:
    """Write `result` as HTML, with a contact sheet of each variant's dataset in `datasets`."""
    sheets = [_create_private_sheet(dataset, dataset.read_rows()) for dataset in datasets]
    write_template(
        path,
        "comparison.html",
        banner="This page shows real photos and names.",
        notes=result["notes"],
        table=comparison.create_comparison_table(result),
        further_tables=[*comparison.create_fta_tables(result), *comparison.create_edit_tables(result)],
        plot=plot_variant_tradeoff(result["variants"]),
        sheets=list(zip(comparison.list_variant_labels(result), sheets, strict=True)),
    )


def _create_private_tables(report: BuildReport) -> list[Table]:
    """Return the tables that show names, table cells or paths."""
    tables = [dataset_tables.create_breakdown_table(column, rows) for column, rows in report["by_column"].items()]
    tables.append(dataset_tables.create_breakdown_table("identity", report["by_person"]))
    if report["skipped"]:
        rows = [[escape_path(file["path"]), escape_path(file["reason"])] for file in report["skipped"]]
        tables.append(Table("Skipped files", ["File", "Reason"], rows))
    if report["strangers"]:
        tables.append(Table("Photos that look like someone else", ["File"], [[path] for path in report["strangers"]]))
    return tables


def _create_private_sheet(dataset: Dataset, rows: Sequence[ManifestRow]) -> ContactSheet:
    names = BuildStateStore(dataset).read_identity_names()
    return create_contact_sheet(dataset, rows, include_photos=True, names=names)
