"""The gate `sex`. It reads only one identity's rows, so a report can derive its decisions from the manifest.

It runs after all other gates. A row that it fails is therefore one that would pass without it.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Self

from agespan.common.grouping import group_by
from agespan.manifests.age_groups import AgeTarget
from agespan.manifests.schema import ManifestRow, Sex
from agespan.manifests.sex_labels import find_reference_sex, has_reliable_sex_label

SEX_CHANGED_REASON = "sex changed"


@dataclass(frozen=True)
class SexGate:
    """Compares the generated images of one identity with the model-labelled sex of its source photos."""

    reference_sex: Sex

    @classmethod
    def from_rows(cls, rows: Iterable[ManifestRow], min_confidence: float) -> Self | None:
        """Return the gate for an identity's `rows`, or None if `find_reference_sex` finds no reference."""
        reference_sex = find_reference_sex(rows, min_confidence)
        return cls(reference_sex) if reference_sex else None

    def is_violated(self, row: ManifestRow) -> bool:
        """Return whether the gate checks `row`, and its label is not `reference_sex`."""
        return _is_checked(row) and row.measured_sex != self.reference_sex

    def is_violated_by_majority(self, rows: Iterable[ManifestRow]) -> bool:
        """Return whether more than half of the checked `rows` violate the gate, reconstructions included."""
        checked_rows = [row for row in rows if _is_checked(row)]
        return sum(map(self.is_violated, checked_rows)) > len(checked_rows) / 2

    def has_stood_down(self, rows: Sequence[ManifestRow]) -> bool:
        """Return whether a build that enabled the gate did not apply it to the identity's stored `rows`."""
        return any(row.passed and self.is_violated(row) for row in rows)

    def apply_to_row(self, row: ManifestRow) -> ManifestRow:
        """Return `row`, flagged if it is a probe that violates the gate, and rejected if it is such a sample."""
        if not self.is_violated(row):
            return row
        flagged_row = replace(row, failed_gate=SEX_CHANGED_REASON)
        if row.role == "probe":
            return flagged_row
        return replace(flagged_row, reason=SEX_CHANGED_REASON, sha256=None, portrait_sha256=None)


def select_sex_gate(
    existing_rows: Sequence[ManifestRow],
    new_rows: Sequence[ManifestRow],
    quotas: Mapping[AgeTarget, int],
    min_confidence: float,
) -> SexGate | None:
    """Return the gate to apply to an identity's `new_rows`, or None if it has no reference or the gate stands down.

    `existing_rows` are its photos, and any generated rows that are already stored. Those never change, so a gate that
    stood down for them stays down.
    """
    gate = SexGate.from_rows(existing_rows, min_confidence)
    if gate is None or gate.has_stood_down(existing_rows):
        return None
    return None if gate.is_violated_by_majority(_exclude_replacements([*existing_rows, *new_rows], quotas)) else gate


def _exclude_replacements(rows: Sequence[ManifestRow], quotas: Mapping[AgeTarget, int]) -> list[ManifestRow]:
    """Return those of `rows`, which are in order of generation, that would fill `quotas` without the gate."""
    candidates = [row for row in rows if row.kind != "real" and row.reason in (None, SEX_CHANGED_REASON)]
    rows_by_target = group_by(candidates, lambda row: row.target)
    return [row for target, target_rows in rows_by_target.items() for row in target_rows[: quotas[target]]]


def _is_checked(row: ManifestRow) -> bool:
    """Return whether `row` is a generated image that passed all other gates, and has a reliable label."""
    passed_other_gates = row.passed or row.failed_gate == SEX_CHANGED_REASON
    return row.kind != "real" and passed_other_gates and has_reliable_sex_label(row)
