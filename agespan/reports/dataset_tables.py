"""The tables of a dataset's report. To add a column, add a Column to the list of its table."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal

from agespan.evaluation.dataset_results import SubgroupYield, TargetSummary
from agespan.reports.fta import FtaConvention, list_fta_conventions
from agespan.reports.tables import (
    INTERVAL_NOTE,
    Column,
    Table,
    format_fnmr,
    format_number,
    format_reliability_marker,
)
from agespan.synth.metric_results import DatasetMetrics, EditMetrics, FnmrMetrics
from agespan.synth.results import DatasetSummary

EDIT_METRICS_NOTE = (
    "LPIPS is the change from the source photo, and needs models.lpips. Only identity guidance changes a diffusion "
    "edit's reconstruction. FID and KID are against the real photos of the same age group, and need models.inception. "
    "Similarity is the cosine to held-out photos, never to the source."
)
_MAX_BREAKDOWN_ROWS = 50
_IMAGE_METRIC_TITLES: dict[Literal["fid", "kid", "inception_score", "clip_score"], str] = {
    "fid": "FID",
    "kid": "KID",
    "inception_score": "Inception Score",
    "clip_score": "CLIPScore",
}

_AGE_MAE_COLUMNS: list[Column[TargetSummary]] = [
    Column("Age MAE", lambda target: format_number(target["age_error"], ".1f")),
    Column("Corrected", lambda target: format_number(target["corrected_age_error"], ".1f")),
]
_YIELD_COLUMNS: list[Column[TargetSummary]] = [
    Column("Group", lambda target: target["label"]),
    Column("Kept", lambda target: f"{target['kept']}/{target['drawn']}"),
    Column("Passed", lambda target: str(target["passed"])),
    Column("Target", lambda target: format_number(target["target_age"], ".1f")),
    Column("Estimated", lambda target: format_number(target["measured_age"], ".1f")),
    *_AGE_MAE_COLUMNS,
    Column("Similarity", lambda target: format_number(target["similarity"], ".2f")),
    Column("Rejected", lambda target: ", ".join(f"{reason} {count}" for reason, count in target["rejected"].items())),
]
_SUBGROUP_COLUMNS: list[Column[SubgroupYield]] = [
    Column("Identities", lambda subgroup: str(subgroup["people"])),
    Column("Passed", lambda subgroup: f"{subgroup['passed']}/{subgroup['drawn']}"),
    Column("Age MAE", lambda subgroup: format_number(subgroup["age_error"], ".1f")),
    Column("Similarity", lambda subgroup: format_number(subgroup["similarity"], ".2f")),
    Column("Collapsed groups", lambda subgroup: ", ".join(subgroup["collapsed"])),
]


def create_yield_table(targets: Sequence[TargetSummary], title: str = "Generated images") -> Table:
    note = (
        "Estimated ages are means of a model's estimates, and MAE is their mean absolute error in years. The corrected "
        "MAE allows for the estimator's bias, and needs real photos with age labels. Similarity is the cosine to the "
        "source photos."
    )
    return Table.from_columns(title, _YIELD_COLUMNS, targets, note)


def create_breakdown_table(attribute: str, subgroups: Sequence[SubgroupYield]) -> Table:
    """Tabulate the first `subgroups`, which are the values of `attribute`."""
    note = ""
    if len(subgroups) > _MAX_BREAKDOWN_ROWS:
        note = f"The {_MAX_BREAKDOWN_ROWS} lowest yields of {len(subgroups)}; --json lists all."
    columns = [Column[SubgroupYield](attribute, lambda subgroup: subgroup["value"]), *_SUBGROUP_COLUMNS]
    return Table.from_columns(f"By {attribute}", columns, subgroups[:_MAX_BREAKDOWN_ROWS], note)


def create_metric_tables(metrics: DatasetMetrics, targets: Sequence[TargetSummary]) -> list[Table]:
    """Tabulate a dataset's stored `metrics`: FNMR by age group, image metrics, and those of edits if it has any."""
    tables = []
    if fnmr := metrics["fnmr"]:
        tables += [_create_fnmr_table(fnmr, convention) for convention in list_fta_conventions([fnmr])]
    tables.append(_create_image_metric_table(metrics))
    if "edits" in metrics:
        tables.append(_create_edit_table(metrics["edits"], targets))
    return tables


def format_dataset_counts(summary: DatasetSummary) -> str:
    """Return a sentence with the counts of identities and images."""
    images = summary["images"]
    split_counts = ", ".join(f"{count} {split}" for split, count in summary["people"].items())
    return (
        f"{sum(summary['people'].values())} identities ({split_counts}), {images['real']} source photos, "
        f"{images['kept']} generated images kept and {images['rejected']} rejected."
    )


def _create_image_metric_table(metrics: DatasetMetrics) -> Table:
    missing_texts = {name: f"not computed: {reason}" for name, reason in metrics["not_computed"].items()}
    rows = []
    generated = metrics["diversity"]["generated"]
    real = metrics["diversity"]["real"]
    for feature in ("embedding", "appearance"):
        values = (generated[feature], real[feature])
        rows.append([f"Diversity of {feature}", *(format_number(value, ".3f") for value in values)])
    for key, title in _IMAGE_METRIC_TITLES.items():
        rows.append([title, missing_texts.get(key) or format_number(metrics[key], ".4g"), ""])
    if "fnmr" in missing_texts:
        rows.append(["FNMR", missing_texts["fnmr"], ""])
    note = f"On {metrics['people']} identities. Diversity is 1 − cos between two images of one identity at one age."
    return Table("Image metrics", ["Metric", "Generated", "Real photos"], rows, note)


def _create_edit_table(edit_metrics: Sequence[EditMetrics], targets: Sequence[TargetSummary]) -> Table:
    metrics_by_label: dict[str, Mapping[str, Any]] = {metrics["label"]: metrics for metrics in edit_metrics}

    def format_metric(target: TargetSummary, key: str, format_spec: str) -> str:
        return format_number(metrics_by_label.get(target["label"], {}).get(key), format_spec)

    columns: list[Column[TargetSummary]] = [
        Column("Group", lambda target: target["label"]),
        Column("LPIPS", lambda target: format_number(target["lpips"], ".3f")),
        *_AGE_MAE_COLUMNS,
        Column("FID", lambda target: format_metric(target, "fid", ".1f")),
        Column("KID", lambda target: format_metric(target, "kid", ".4f")),
        Column("Real photos", lambda target: format_metric(target, "real_photos", "d")),
        Column("Similarity", lambda target: format_metric(target, "similarity", ".2f")),
    ]
    return Table.from_columns("CUSP's metrics", columns, targets, EDIT_METRICS_NOTE)


def _create_fnmr_table(fnmr: FnmrMetrics, convention: FtaConvention) -> Table:
    """Tabulate the FNMR of each age group, and of all together, at each FMR."""
    groups: list[Mapping[str, Any]] = [*fnmr["groups"], {**fnmr, "group": "all"}]
    rows = []
    for group in groups:
        rates = convention.select_rates(group)
        rows.append([rates["group"], f"{rates['genuine_pairs']:,}", *map(format_fnmr, rates["points"])])
    fmr_headings = [f"FMR {point['fmr']:g}{format_reliability_marker([point])}" for point in fnmr["points"]]
    notes = [
        f"Held-out photos against every aged image, at thresholds from all {fnmr['impostor_pairs']:,} impostor pairs.",
        convention.note,
    ]
    if "failure_to_acquire" in fnmr:  # agespan 0.1.0 did not store it.
        notes.append(f"Failure-to-acquire rate: {fnmr['failure_to_acquire']:.3f} of these faces.")
    notes.append(INTERVAL_NOTE)
    if fnmr["split"] == "test":
        notes.append("Choose no settings by these figures: there are too few validation identities.")
    title = f"FNMR by age group, on {fnmr['people']} {fnmr['split']} identities, {convention.label}"
    return Table(title, ["Group", "Genuine", *fmr_headings], rows, " ".join(notes))
