"""Compare the variants of a recipe. Identity error is always shown beside the age span that a variant achieved."""

from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Any

from agespan.config.variants import Variant
from agespan.evaluation.dataset_results import AgeSpan, TargetSummary
from agespan.manifests.age_groups import RECONSTRUCTION, AgeTarget
from agespan.manifests.build_state.store import JobRecord
from agespan.reports import ages, yields
from agespan.reports.dataset_tables import EDIT_METRICS_NOTE
from agespan.reports.fta import EXCLUDING_FTA_LABEL, INCLUDING_FTA_LABEL, list_fta_conventions
from agespan.reports.tables import FEW_FALSE_MATCHES_NOTE, Column, Table, format_number, format_with_interval
from agespan.synth.metric_results import DatasetMetrics
from agespan.synth.results import (
    AcquiredVariantRates,
    BuildResult,
    CompareResult,
    MeanEditMetrics,
    VariantDistance,
    VariantMetrics,
    VariantOperatingPoint,
    VariantResult,
)

_EMPTY_RATES = {"points": [{"fnmr": None, "interval": None, "few_false_matches": False}], "genuine_pairs": 0}
# The FNMR of a variant that has no pairs, because every edit copied its photo.
_EMPTY_FNMR: dict[str, Any] = {
    **_EMPTY_RATES,
    "failed_genuine_pairs": 0,
    "excluding_fta": _EMPTY_RATES,
    "impostor_pairs": 0,
    "distance": {"mean": None, "interval": None},
}

_EDIT_COLUMNS: list[Column[MeanEditMetrics]] = [
    Column("Reconstruction LPIPS", lambda metrics: format_number(metrics["reconstruction_lpips"], ".3f")),
    Column("LPIPS", lambda metrics: format_number(metrics["lpips"], ".3f")),
    Column("Age MAE", lambda metrics: format_number(metrics["age_error"], ".1f")),
    Column("Corrected", lambda metrics: format_number(metrics["corrected_age_error"], ".1f")),
    Column("FID", lambda metrics: format_number(metrics["fid"], ".1f")),
    Column("KID", lambda metrics: format_number(metrics["kid"], ".4f")),
    Column("Similarity", lambda metrics: format_number(metrics["similarity"], ".2f")),
]
_VARIANT_COLUMNS: list[Column[VariantResult]] = [
    Column("FNMR at 1%", lambda variant: _format_marked_fnmr(variant["fnmr"])),
    Column("Distance", lambda variant: _format_mean(variant["distance"], ".3f", ".2f")),
    Column("Age span", lambda variant: _format_mean(variant["age_span"], ".0f", ".0f")),
    Column("Age MAE", lambda variant: format_number(variant["age_error"], ".1f")),
    Column("Yield", lambda variant: format_number(variant["yield"], ".2f")),
    Column("Diversity", lambda variant: format_number(variant["diversity"], ".2f")),
    Column("Photos", lambda variant: format_number(variant["photos"], ".3g")),
    Column("Seconds", lambda variant: format_number(variant["seconds_per_person"], ".0f")),
]


def summarize_variant(variant: Variant, build_result: BuildResult, records: Sequence[JobRecord]) -> VariantResult:
    """Summarize the pilot build of `variant`, given the job record of each of its identities."""
    recipe = variant.recipe
    measurable_targets = [
        target for target in recipe.sample.targets if target.age and recipe.models.age.is_age_in_range(target.age)
    ]
    source_counts = [sum(row.role == "source" for row in record.rows) for record in records]
    return {
        "name": variant.name,
        "dataset": build_result["dataset"],
        "failed": build_result["failed"],
        "photos": fmean(min(count, recipe.personalize.photos or count) for count in source_counts),
        **compute_variant_metrics(records, build_result["measures"], measurable_targets),
        "edits": _compute_edit_metrics(build_result["groups"], build_result["measures"]),
    }


def compute_variant_metrics(
    records: Sequence[JobRecord], dataset_metrics: DatasetMetrics, targets: Sequence[AgeTarget]
) -> VariantMetrics:
    """Combine job `records` with their dataset's metrics. The age span is from the first to the last of `targets`."""
    aged_rows = [row for record in records for row in record.rows if row.target_age]
    fnmr: Mapping[str, Any] = dataset_metrics["fnmr"] or _EMPTY_FNMR
    rates_excluding_fta: AcquiredVariantRates | None = None
    if acquired := fnmr.get("excluding_fta"):  # agespan 0.1.0 did not store it.
        rates_excluding_fta = {"fnmr": acquired["points"][0], "genuine_pairs": acquired["genuine_pairs"]}
    return {
        "fnmr": fnmr["points"][0],
        "genuine_pairs": fnmr["genuine_pairs"],
        "impostor_pairs": fnmr["impostor_pairs"],
        "failure_to_acquire": fnmr.get("failure_to_acquire"),
        "failed_genuine_pairs": fnmr.get("failed_genuine_pairs"),
        "excluding_fta": rates_excluding_fta,
        "distance": fnmr["distance"],
        "age_span": ages.compute_age_span((record.rows for record in records), targets),
        "age_error": yields.compute_mean_age_error(aged_rows),
        "yield": fmean(row.passed for row in aged_rows),
        "diversity": dataset_metrics["diversity"]["generated"]["appearance"],
        "seconds_per_person": fmean(record.seconds for record in records),
    }


def list_variant_labels(result: CompareResult) -> list[str]:
    """Return each variant's name after its number, by which the plot shows it."""
    return [f"{number}. {variant['name']}" for number, variant in enumerate(result["variants"], 1)]


def create_comparison_table(result: CompareResult) -> Table:
    variants = result["variants"]
    note = (
        "Every aged image is compared with held-out photos, whatever the gates say, unless it is an edit that copies "
        "its photo. Distance is 1 − cos to the identity's own photos. Age span is the estimated years from the "
        "youngest to the oldest target in the estimator's range. Seconds are one worker's, for one identity. Brackets "
        f"are 95% confidence intervals over identities. {FEW_FALSE_MATCHES_NOTE} "
        f"{list_fta_conventions(variants)[0].note}"
    )
    title = f"{len(variants)} variants on the same {len(result['people'])} identities, {INCLUDING_FTA_LABEL}"
    return _create_variant_table(
        title, _VARIANT_COLUMNS, dict(zip(list_variant_labels(result), variants, strict=True)), note
    )


def create_edit_tables(result: CompareResult) -> list[Table]:
    """Return a table of the variants that edit photos, if there are any."""
    metrics_by_label = {
        label: variant["edits"]
        for label, variant in zip(list_variant_labels(result), result["variants"], strict=True)
        if variant["edits"]
    }
    if not metrics_by_label:
        return []
    title = "CUSP's metrics, over all target ages"
    return [_create_variant_table(title, _EDIT_COLUMNS, metrics_by_label, EDIT_METRICS_NOTE)]


def create_fta_tables(result: CompareResult) -> list[Table]:
    """Return a table of the FNMR without failures to acquire, if a variant has any."""
    variants = result["variants"]
    _, *conventions = list_fta_conventions(variant for variant in variants if variant.get("excluding_fta"))
    columns: list[Column[VariantResult]] = [
        Column("FNMR at 1%", _format_fnmr_excluding_fta),
        Column("Failure-to-acquire rate", lambda variant: format_number(variant.get("failure_to_acquire"), ".3f")),
    ]
    variants_by_label = dict(zip(list_variant_labels(result), variants, strict=True))
    title = f"The variants, {EXCLUDING_FTA_LABEL}"
    return [_create_variant_table(title, columns, variants_by_label, convention.note) for convention in conventions]


def _create_variant_table[Item](
    title: str, columns: Sequence[Column[Item]], items_by_label: Mapping[str, Item], note: str
) -> Table:
    """Create a table whose first column is each variant's label."""
    rows = [[label, *(column.format_cell(item) for column in columns)] for label, item in items_by_label.items()]
    return Table(title, ["Variant", *(column.heading for column in columns)], rows, note)


def _compute_edit_metrics(targets: Sequence[TargetSummary], dataset_metrics: DatasetMetrics) -> MeanEditMetrics | None:
    """Average CUSP's metrics over the target ages, or return None for a dataset without edits."""
    if "edits" not in dataset_metrics:
        return None
    aged_targets = [target for target in targets if target["target_age"]]
    reconstructions = [target for target in targets if not target["target_age"]]
    aged_metrics = [metrics for metrics in dataset_metrics["edits"] if metrics["label"] != RECONSTRUCTION]
    return {
        "reconstruction_lpips": yields.compute_optional_mean(target["lpips"] for target in reconstructions),
        "lpips": yields.compute_optional_mean(target["lpips"] for target in aged_targets),
        "age_error": yields.compute_optional_mean(target["age_error"] for target in aged_targets),
        "corrected_age_error": yields.compute_optional_mean(target["corrected_age_error"] for target in aged_targets),
        "fid": yields.compute_optional_mean(metrics["fid"] for metrics in aged_metrics),
        "kid": yields.compute_optional_mean(metrics["kid"] for metrics in aged_metrics),
        "similarity": yields.compute_optional_mean(metrics["similarity"] for metrics in aged_metrics),
    }


def _format_mean(estimate: AgeSpan | VariantDistance, format_spec: str, bound_format_spec: str) -> str:
    return format_with_interval(estimate["mean"], estimate["interval"], format_spec, bound_format_spec)


def _format_marked_fnmr(point: VariantOperatingPoint) -> str:
    marker = "*" if point["few_false_matches"] else ""
    return format_with_interval(point["fnmr"], point["interval"]) + marker


def _format_fnmr_excluding_fta(variant: VariantResult) -> str:
    rates = variant.get("excluding_fta")
    return _format_marked_fnmr(rates["fnmr"]) if rates else "not stored"
