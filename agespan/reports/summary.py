"""The counts, warnings and notes that every report on a dataset shares."""

from collections import Counter
from collections.abc import Sequence
from statistics import median

from agespan.evaluation.dataset_results import TargetSummary
from agespan.evaluation.labelled_age import LabelledAge
from agespan.manifests.schema import SPLITS, DatasetInfo, ManifestRow
from agespan.manifests.splits import IdentityEntry
from agespan.reports import ages, yields
from agespan.synth.backends.registry import get_backend_spec
from agespan.synth.results import DatasetSummary


def summarize_dataset(rows: Sequence[ManifestRow], labelled_ages: Sequence[LabelledAge] = ()) -> DatasetSummary:
    """Summarize `rows` without any name or path. `labelled_ages` are real faces in addition to those in `rows`."""
    splits_by_identity = {row.identity: row.split for row in rows}
    identity_counts = Counter(splits_by_identity.values())
    generated_rows = [row for row in rows if row.kind != "real"]
    rejected_count = sum(bool(row.reason) for row in generated_rows)
    by_source_age = yields.compute_yields_by_source_age(rows)
    return {
        "people": {split: identity_counts[split] for split in SPLITS},
        "images": {
            "real": len(rows) - len(generated_rows),
            "kept": len(generated_rows) - rejected_count,
            "rejected": rejected_count,
        },
        "groups": summarize_targets(rows, labelled_ages),
        "by_source_age": by_source_age,
        "warnings": [
            *yields.list_low_yield_warnings(rows),
            *ages.list_age_order_warnings(rows),
            *yields.iter_subgroup_yield_warnings(rows, {"source age": by_source_age}),
        ],
    }


def summarize_targets(rows: Sequence[ManifestRow], labelled_ages: Sequence[LabelledAge] = ()) -> list[TargetSummary]:
    """Return the yield, age and similarity of each target's images, the youngest first and the reconstruction last."""
    real_faces = [*labelled_ages, *ages.collect_labelled_ages(rows)]
    return [_summarize_target(target_rows, real_faces) for target_rows in ages.split_rows_by_target(rows)]


def _summarize_target(rows: list[ManifestRow], real_faces: Sequence[LabelledAge]) -> TargetSummary:
    kept_rows = [row for row in rows if not row.reason]
    estimated_ages = [row.measured_age for row in rows if row.is_in_age_statistics and row.measured_age is not None]
    corrected_error = None
    if expected_age := ages.compute_expected_age_estimate(rows[0].target, real_faces):
        corrected_error = yields.compute_optional_mean(abs(age - expected_age) for age in estimated_ages)
    reason_counts = Counter(row.reason for row in rows if row.reason)
    return {
        "label": rows[0].target.label,
        "group": rows[0].group,
        "drawn": len(rows),
        "kept": len(kept_rows),
        "passed": sum(row.passed for row in rows),
        "rejected": dict(sorted(reason_counts.items())),
        "target_age": rows[0].target_age,
        "measured_age": yields.compute_optional_mean(estimated_ages),
        "median_age": median(estimated_ages) if estimated_ages else None,
        "age_error": yields.compute_mean_age_error(rows),
        "corrected_age_error": corrected_error,
        "similarity": yields.compute_optional_mean(row.similarity for row in kept_rows),
        "lpips": yields.compute_optional_mean(row.lpips for row in rows),
    }


def list_label_warnings(entries: Sequence[IdentityEntry], outlier_paths: Sequence[str]) -> list[str]:
    """Return warnings about labels that the matcher disagrees with. They hold names, and are not shareable."""
    entries_by_identity = {entry.identity: entry for entry in entries}
    duplicate_pairs = {tuple(sorted((entry.identity, entry.twin))) for entry in entries if entry.twin is not None}
    warnings = []
    for first_identity, second_identity in sorted(duplicate_pairs):
        first = entries_by_identity[first_identity]
        second = entries_by_identity[second_identity]
        warnings.append(
            f"'{first.name}' and '{second.name}' seem to be one person, so both are in the {first.split} split. "
            "They still count as two identities: merge their photos if they are one."
        )
    if outlier_paths:
        warnings.append(
            f"{len(outlier_paths):,} photo(s) look like someone else, such as {outlier_paths[0]}. They were kept, "
            "since childhood photos can look so too. --set photos.drop_strangers=true drops those of training "
            "identities."
        )
    return warnings


def list_model_bias_notes(info: DatasetInfo, evaluation_matcher_sha256: str | None = None) -> list[str]:
    """Return a note for each model that both influenced the images of the dataset `info` and measures them.

    The evaluation matcher is by default the dataset's own.
    """
    hashes_by_role = {role: model.sha256 for role, model in info.models.items()}
    matcher_hash = evaluation_matcher_sha256 or hashes_by_role["matcher"]
    gate_matcher_hash = hashes_by_role.get("gate_matcher", hashes_by_role["matcher"])
    notes = []
    if hashes_by_role.get("loss_matcher") == matcher_hash:
        notes.append(
            "The matcher that evaluates these images also guided them, so its error rates are optimistic. "
            "Set models.loss_matcher to guide generation with a different matcher."
        )
    if "similarity" in info.recipe["gates"] and gate_matcher_hash == matcher_hash:
        notes.append(
            "The matcher that evaluates these images also gated them, so figures over the images that pass are "
            "optimistic. Set models.gate_matcher to gate with a different matcher."
        )
    return notes + get_backend_spec(info.recipe["engine"]).list_age_bias_notes(info.recipe)
