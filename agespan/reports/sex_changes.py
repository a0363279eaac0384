"""How often generated images differ from their source photos in model-labelled sex, and what the gate did."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from agespan.common.grouping import group_by
from agespan.evaluation.dataset_results import SexChangeCounts, SexSummary, TargetSexSummary
from agespan.manifests.schema import SEXES, ManifestRow, Sex
from agespan.manifests.sex_gate import SEX_CHANGED_REASON, SexGate
from agespan.reports.ages import split_rows_by_target
from agespan.reports.tables import Column, Table, format_number


def summarize_sex_changes(rows: Sequence[ManifestRow], stored_recipe: Mapping[str, Any]) -> SexSummary | None:
    """Summarize `rows` without any name. Return None if the dumped recipe `stored_recipe` has no sex model."""
    if not stored_recipe["models"].get("sex"):
        return None
    sexes_by_identity = {}
    identity_counts = Counter[Sex | None]()
    for identity, identity_rows in group_by(rows, lambda row: row.identity).items():
        gate = SexGate.from_rows(identity_rows, stored_recipe["limits"]["sex"])
        identity_counts[gate.reference_sex if gate else None] += 1
        if gate:
            sexes_by_identity[identity] = gate.reference_sex

    return {
        "gated": "sex" in stored_recipe["gates"],
        "people": {sex or "undetermined": identity_counts[sex] for sex in (*SEXES, None)},
        "stood_down": len(find_stood_down_identities(rows, stored_recipe)),
        "groups": [_summarize_target(target_rows, sexes_by_identity) for target_rows in split_rows_by_target(rows)],
    }


def find_stood_down_identities(rows: Sequence[ManifestRow], stored_recipe: Mapping[str, Any]) -> list[int]:
    """Return the identities to which the gate was not applied, because most of their images violate it."""
    if "sex" not in stored_recipe["gates"]:
        return []
    identities = []
    for identity, identity_rows in group_by(rows, lambda row: row.identity).items():
        gate = SexGate.from_rows(identity_rows, stored_recipe["limits"]["sex"])
        if gate and gate.has_stood_down(identity_rows):
            identities.append(identity)
    return identities


def list_stand_down_warnings(names: Sequence[str]) -> list[str]:
    """Return a warning about the identities in `names`, for which the gate stood down. It is not shareable."""
    if not names:
        return []
    return [
        f"The gate sex stood down for {len(names):,} identities, such as '{names[0]}': most of their images differ "
        "from their source photos in model-labelled sex, and were kept. Check their images and photos."
    ]


def create_sex_tables(summary: SexSummary | None) -> list[Table]:
    """Return the table of `summary`, or no table for a dataset without a sex model."""
    if summary is None:
        return []
    columns = [
        Column[TargetSexSummary]("Group", lambda target: target["label"]),
        Column[TargetSexSummary]("Changed", _format_changes),
        *map(_create_change_column, SEXES),
    ]
    counts = summary["people"]
    note = (
        f"Generated images, rejected ones included, whose model-labelled sex differs from that of the source photos of "
        f"{counts['female']:,} female and {counts['male']:,} male identities. It omits {counts['undetermined']:,} "
        "identities whose source photos are of a child, or give no confident label. Labels of children are unreliable."
    )
    if summary["gated"]:
        columns += map(_create_gate_column, SEXES)
        note += (
            " The gate rejects training images and flags probes, except those of children. It stood down for "
            f"{summary['stood_down']:,} identities, most of whose images it would have failed."
        )
    return [Table.from_columns("Changes of model-labelled sex", columns, summary["groups"], note)]


def _summarize_target(rows: Sequence[ManifestRow], sexes_by_identity: Mapping[int, Sex]) -> TargetSexSummary:
    labelled_rows = [row for row in rows if row.measured_sex and row.identity in sexes_by_identity]
    rows_by_sex = group_by(labelled_rows, lambda row: sexes_by_identity[row.identity])
    return {
        "label": rows[0].target.label,
        "group": rows[0].group,
        **_count_changes(labelled_rows, sexes_by_identity),
        "by_sex": {sex: _count_changes(rows_by_sex.get(sex, []), sexes_by_identity) for sex in SEXES},
    }


def _count_changes(rows: Sequence[ManifestRow], sexes_by_identity: Mapping[int, Sex]) -> SexChangeCounts:
    changed_count = sum(row.measured_sex != sexes_by_identity[row.identity] for row in rows)
    return {
        "images": len(rows),
        "changed": changed_count,
        "rate": changed_count / len(rows) if rows else None,
        "rejected": sum(row.reason == SEX_CHANGED_REASON for row in rows),
        "flagged": sum(row.failed_gate == SEX_CHANGED_REASON and not row.reason for row in rows),
    }


def _create_change_column(sex: Sex) -> Column[TargetSexSummary]:
    return Column(sex.capitalize(), lambda target: _format_changes(target["by_sex"][sex]))


def _create_gate_column(sex: Sex) -> Column[TargetSexSummary]:
    def format_cell(target: TargetSexSummary) -> str:
        counts = target["by_sex"][sex]
        return f"{counts['rejected']}, {counts['flagged']}"

    return Column(f"{sex.capitalize()} rejected, flagged", format_cell)


def _format_changes(counts: SexChangeCounts) -> str:
    return f"{format_number(counts['rate'], '.1%')} ({counts['changed']}/{counts['images']})"
