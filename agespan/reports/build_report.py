"""Compute and write the reports of a finished build. It reads every row, so a build runs it on a worker."""

from collections.abc import Mapping, Sequence

from agespan.common import heartbeat
from agespan.common.grouping import group_by
from agespan.evaluation.dataset_results import SubgroupYield
from agespan.evaluation.labelled_age import LabelledAge
from agespan.manifests.build_state.store import BuildStateStore
from agespan.manifests.dataset import Dataset
from agespan.manifests.schema import DatasetInfo, ManifestRow
from agespan.reports import sex_changes, yields
from agespan.reports.summary import list_label_warnings, list_model_bias_notes, summarize_dataset
from agespan.synth.results import BuildReport


def write_build_report(
    dataset: Dataset,
    info: DatasetInfo,
    skip_reasons_by_path: Mapping[str, str],
    labelled_ages: Sequence[LabelledAge],
    similarity_warning: str | None,
) -> BuildReport:
    """Write the dataset's card and both of its pages, and return the content of the private one."""
    from agespan.reports.pages import write_dataset_pages  # An input error need not wait for matplotlib.

    heartbeat.record_progress(heartbeat.LONG_CALL_GRACE_SECONDS)
    store = BuildStateStore(dataset)
    rows = dataset.read_rows()
    summary = summarize_dataset(rows, labelled_ages)
    if similarity_warning:
        summary["warnings"].append(similarity_warning)

    entries = store.read_identities()
    names_by_identity = {entry.identity: entry.name for entry in entries}
    stood_down_identities = sex_changes.find_stood_down_identities(rows, info.recipe)
    outlier_paths = store.read_outlier_paths()
    by_column = _compute_yields_by_column(rows, store.read_extra_columns())
    report: BuildReport = {
        "dataset": str(dataset.root),
        "report": str(dataset.private_directory / "report.html"),
        **summary,
        "sex": sex_changes.summarize_sex_changes(rows, info.recipe),
        "by_person": yields.compute_yield_breakdown(rows, names_by_identity),
        "by_column": by_column,
        "skipped": [{"path": path, "reason": reason} for path, reason in skip_reasons_by_path.items()],
        "strangers": outlier_paths,
        "warnings": [
            *summary["warnings"],
            *yields.iter_subgroup_yield_warnings(rows, by_column),
            *list_label_warnings(entries, outlier_paths),
            *sex_changes.list_stand_down_warnings([names_by_identity[identity] for identity in stood_down_identities]),
        ],
        "measures": info.model_dump(mode="json")["measures"],
        "notes": list_model_bias_notes(info),
    }
    dataset.audit_page_path.unlink(missing_ok=True)
    write_dataset_pages(dataset, info, rows, summary, report)
    return report


def _compute_yields_by_column(
    rows: Sequence[ManifestRow], cells_by_key: Mapping[str, Mapping[str, str]]
) -> dict[str, list[SubgroupYield]]:
    """Break the yield down by each extra column of the photo table."""
    photos_by_identity = group_by((row for row in rows if row.kind == "real"), lambda row: row.identity)
    cells_by_identity = {
        identity: [cells_by_key.get(row.key, {}) for row in photos] for identity, photos in photos_by_identity.items()
    }
    return {
        column: yields.compute_yield_breakdown(rows, values_by_identity)
        for column, values_by_identity in yields.collect_column_values(cells_by_identity).items()
    }
