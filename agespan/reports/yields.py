"""Yield and age MAE by subgroup. Gates that reject some subgroups more often would otherwise skew a dataset unseen."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from statistics import fmean

from agespan.common.grouping import group_by
from agespan.evaluation.dataset_results import SubgroupYield
from agespan.manifests.age_groups import AGE_RANGES, get_age_group
from agespan.manifests.schema import ManifestRow

_MIN_YIELD = 0.25  # Below it, a target has collapsed.
_MIN_SUBGROUP_SIZE = 3  # A value that fewer identities share, such as a name, describes no subgroup.


def compute_optional_mean(values: Iterable[float | None]) -> float | None:
    """Return the mean of the `values` that are not None, or None if there are none."""
    numbers = [value for value in values if value is not None]
    return fmean(numbers) if numbers else None


def compute_mean_age_error(rows: Iterable[ManifestRow]) -> float | None:
    return compute_optional_mean(row.age_error for row in rows if row.is_in_age_statistics)


def compute_yields_by_source_age(rows: Sequence[ManifestRow]) -> list[SubgroupYield]:
    """Group identities by the mean age of their source photos: labelled where available, and otherwise estimated."""
    source_rows = [row for row in rows if row.role == "source"]
    groups_by_identity = {}
    for identity, photos in group_by(source_rows, lambda row: row.identity).items():
        mean_age = compute_optional_mean(row.age for row in photos)
        if mean_age is not None:  # A failed job estimates no ages.
            groups_by_identity[identity] = get_age_group(mean_age)
    subgroups = compute_yield_breakdown([row for row in rows if row.identity in groups_by_identity], groups_by_identity)
    return sorted(subgroups, key=lambda subgroup: list(AGE_RANGES).index(subgroup["value"]))


def compute_yield_breakdown(rows: Sequence[ManifestRow], values_by_identity: Mapping[int, str]) -> list[SubgroupYield]:
    """Summarize the aged images of each value in `values_by_identity`, the lowest yield first."""
    aged_rows = [row for row in rows if row.target_age]
    subgroups: list[SubgroupYield] = [
        {
            "value": value,
            "people": len({row.identity for row in subgroup_rows}),
            "drawn": len(subgroup_rows),
            "passed": sum(row.passed for row in subgroup_rows),
            "age_error": compute_mean_age_error(subgroup_rows),
            "similarity": compute_optional_mean(row.similarity for row in subgroup_rows if not row.reason),
            "collapsed": list(_find_collapsed_targets(subgroup_rows)),
        }
        for value, subgroup_rows in group_by(aged_rows, lambda row: values_by_identity[row.identity]).items()
    ]
    return sorted(subgroups, key=lambda subgroup: (subgroup["passed"] / subgroup["drawn"], subgroup["value"]))


def collect_column_values(cells_by_identity: Mapping[int, Sequence[Mapping[str, str]]]) -> dict[str, dict[int, str]]:
    """Return each identity's value in each extra column of the photo table, given the cells of its photos."""
    columns = dict.fromkeys(column for photos in cells_by_identity.values() for cells in photos for column in cells)
    return {
        column: {identity: _get_common_value(photos, column) for identity, photos in cells_by_identity.items()}
        for column in columns
    }


def _get_common_value(cells_by_photo: Sequence[Mapping[str, str]], column: str) -> str:
    values = {cells.get(column, "") for cells in cells_by_photo} - {""}
    if not values:
        return "(empty)"
    return values.pop() if len(values) == 1 else "(mixed)"


def list_low_yield_warnings(rows: Sequence[ManifestRow]) -> list[str]:
    """Return a warning for each collapsed target, with its most common reason for rejection."""
    warnings = []
    for label, target_rows in _find_collapsed_targets(rows).items():
        reason_counts = Counter(row.reason or row.failed_gate for row in target_rows if not row.passed)
        [(reason, _)] = reason_counts.most_common(1)
        passed_count = sum(row.passed for row in target_rows)
        warnings.append(
            f"The group '{label}' collapsed: {passed_count} of {len(target_rows)} images passed. "
            f"Most failed as: {reason}."
        )
    return warnings


def iter_subgroup_yield_warnings(
    rows: Sequence[ManifestRow], subgroups_by_attribute: Mapping[str, list[SubgroupYield]]
) -> Iterator[str]:
    """Yield a warning for each target that collapsed for one subgroup, but not for the whole dataset."""
    collapsed_overall = _find_collapsed_targets(rows)
    for attribute, subgroups in subgroups_by_attribute.items():
        for subgroup in subgroups:
            for label in subgroup["collapsed"]:
                if subgroup["people"] >= _MIN_SUBGROUP_SIZE and label not in collapsed_overall:
                    yield (
                        f"The group '{label}' collapsed for the {subgroup['people']} identities whose {attribute} is "
                        f"{subgroup['value']}."
                    )


def _find_collapsed_targets(rows: Iterable[ManifestRow]) -> dict[str, list[ManifestRow]]:
    """Return the rows of each target whose yield is too low, by label."""
    # An edit's reconstruction is meant to copy its photo, which the gates reject.
    generated_rows = [row for row in rows if row.group and (row.target_age or not row.is_unchanged)]
    generated_rows.sort(key=lambda row: row.target_age or 0)
    return {
        label: target_rows
        for label, target_rows in group_by(generated_rows, lambda row: row.target.label).items()
        if fmean(row.passed for row in target_rows) < _MIN_YIELD
    }
