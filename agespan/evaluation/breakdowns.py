"""Partition a scenario's genuine pairs by age group, by age gap and by the columns of the user's table."""

import math
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from agespan.common.array_types import BoolArray
from agespan.common.errors import InputError
from agespan.evaluation.statistics.pairs import ScoredPairs
from agespan.manifests.age_groups import AGE_RANGES, MIN_CROSS_AGE_GAP_YEARS, get_age_group
from agespan.manifests.face_set import FaceSet
from agespan.manifests.schema import ManifestRow

_AGE_GAP_BREAKDOWN = "age gap"
_MIN_YEARS_BY_AGE_GAP = {"0–4": 0, "5–9": 5, "10–19": MIN_CROSS_AGE_GAP_YEARS, "20–29": 20, "30+": 30}
_MAX_COLUMN_VALUES = 20
_NO_LABEL = -1

Labels = NDArray[np.int8]

TableCells = Mapping[str, Mapping[str, str]]
"""The cells of the extra columns of the user's table, by photo and then by column."""


class PairSubset(NamedTuple):
    """The genuine pairs that have one `value` in a `breakdown`, such as `20–29` in `age gap`."""

    breakdown: str
    value: str
    pair_labels: Labels
    """The label of every genuine pair. The subsets of one breakdown share this array."""
    label: int
    sample_masks: tuple[BoolArray, BoolArray] | None = None
    """The subset's samples on each side, if it is defined by an attribute of samples and therefore has an FMR."""

    def compute_pair_mask(self) -> BoolArray:
        return self.pair_labels == self.label


def compute_pair_subsets(
    faces: FaceSet, left: Sequence[ManifestRow], right: Sequence[ManifestRow] | None, genuine_pairs: ScoredPairs
) -> list[PairSubset]:
    """Return the non-empty subsets of `genuine_pairs`, which index `left` and `right`, or `left` twice."""
    subsets = list(_iter_age_subsets(left, right, genuine_pairs))
    columns = dict.fromkeys(column for cells in faces.extra_columns_by_key.values() for column in cells)
    for column in columns:
        subsets += _iter_column_subsets(faces, column, left, left if right is None else right, genuine_pairs)
    return [subset for subset in subsets if subset.compute_pair_mask().any()]


def select_columns(cells: TableCells, breakdown: Sequence[str]) -> dict[str, dict[str, str]]:
    """Return only the columns in `breakdown`. No other cell of the user's table may reach a shareable report."""
    selected = {key: {column: row[column] for column in breakdown if column in row} for key, row in cells.items()}
    return {key: row for key, row in selected.items() if row}


def resolve_breakdown(breakdown: str | Sequence[str], tables: Iterable[TableCells]) -> list[str]:
    """Return the column names in `breakdown`, sorted and normalized as the table reader normalizes them.

    Raise InputError if none of `tables` has one of them. `tables` is not consumed if `breakdown` is empty.
    """
    names = [breakdown] if isinstance(breakdown, str) else breakdown
    columns = ["_".join(unicodedata.normalize("NFC", name).lower().split()) for name in names]
    if not columns:
        return []
    available_columns = {column for cells in tables for row in cells.values() for column in row}
    for column in columns:
        if column not in available_columns:
            raise InputError(
                f"--breakdown {column}: the input has no such column. "
                f"Its columns other than path, identity and age: {', '.join(sorted(available_columns)) or 'none'}."
            )
    return sorted(set(columns))


def count_cross_age_pairs(subsets: Iterable[PairSubset]) -> int:
    """Return the number of genuine pairs whose ages differ by at least `MIN_CROSS_AGE_GAP_YEARS`."""
    return sum(
        int(np.count_nonzero(subset.compute_pair_mask()))
        for subset in subsets
        if subset.breakdown == _AGE_GAP_BREAKDOWN and _MIN_YEARS_BY_AGE_GAP[subset.value] >= MIN_CROSS_AGE_GAP_YEARS
    )


def _iter_age_subsets(
    left: Sequence[ManifestRow], right: Sequence[ManifestRow] | None, genuine_pairs: ScoredPairs
) -> Iterator[PairSubset]:
    """Yield the subsets by age group, then by age gap.

    A pair's age group is that of its probe, or in a single set that of its younger face.
    """
    # A pair of real photos uses only labelled ages, since the noise of an age estimator would create false gaps.
    left_ages = _list_ages(left, allow_estimates=right is not None)
    right_ages = left_ages if right is None else _list_ages(right, allow_estimates=True)
    select_group = np.minimum if right is None else lambda _, probe_groups: probe_groups
    left_groups = _label_age_groups(left_ages)
    right_groups = _label_age_groups(right_ages)
    group_labels = _label_pairs(genuine_pairs, left_groups, right_groups, select_group)
    for label, group in enumerate(AGE_RANGES):
        yield PairSubset("age group", group, group_labels, label)
    gap_labels = _label_pairs(genuine_pairs, left_ages, right_ages, _label_age_gaps)
    for label, gap in enumerate(_MIN_YEARS_BY_AGE_GAP):
        yield PairSubset(_AGE_GAP_BREAKDOWN, gap, gap_labels, label)


def _iter_column_subsets(
    faces: FaceSet, column: str, left: Sequence[ManifestRow], right: Sequence[ManifestRow], genuine_pairs: ScoredPairs
) -> Iterator[PairSubset]:
    """Yield, for each value of `column`, the pairs in which both faces have it.

    Skip a column with more than `_MAX_COLUMN_VALUES` values, and a value that only one identity has, since it may be
    a name.
    """
    left_values = faces.get_column_values(column, left)
    right_values = faces.get_column_values(column, right)
    distinct_values = sorted(set(left_values) - {""})
    if len(distinct_values) > _MAX_COLUMN_VALUES:
        return
    label_by_value = {value: label for label, value in enumerate(distinct_values)}
    left_labels = np.array([label_by_value.get(value, _NO_LABEL) for value in left_values], np.int8)
    right_labels = np.array([label_by_value.get(value, _NO_LABEL) for value in right_values], np.int8)
    pair_labels = _label_pairs(genuine_pairs, left_labels, right_labels, _select_equal_labels)
    left_identities = np.array([row.identity for row in left])
    for value, label in label_by_value.items():
        left_mask = left_labels == label
        if len(np.unique(left_identities[left_mask])) > 1:
            yield PairSubset(f"column {column}", value, pair_labels, label, (left_mask, right_labels == label))


def _label_pairs(
    genuine_pairs: ScoredPairs,
    left_values: np.ndarray,
    right_values: np.ndarray,
    compute_labels: Callable[[np.ndarray, np.ndarray], np.ndarray],
) -> Labels:
    """Apply `compute_labels` to the entries of `left_values` and `right_values` of each pair."""
    chunks = (
        compute_labels(left_values[chunk.left_indices], right_values[chunk.right_indices]).astype(np.int8)
        for chunk in genuine_pairs.iter_chunks()
    )
    return np.concatenate([np.empty(0, np.int8), *chunks])


def _list_ages(rows: Sequence[ManifestRow], *, allow_estimates: bool) -> np.ndarray:
    """Return the age of each row, or NaN. With `allow_estimates`, an unlabelled real photo has its estimated age."""

    def get_age(row: ManifestRow) -> float | None:
        if row.kind != "real":
            return row.target_age
        return row.age if allow_estimates else row.labelled_age

    return np.array([math.nan if age is None else age for age in map(get_age, rows)])


def _label_age_groups(ages: np.ndarray) -> Labels:
    """Return indices into `AGE_RANGES`, which is in ascending order of age."""
    groups = list(AGE_RANGES)
    return np.array([_NO_LABEL if math.isnan(age) else groups.index(get_age_group(age)) for age in ages], np.int8)


def _label_age_gaps(left_ages: np.ndarray, right_ages: np.ndarray) -> np.ndarray:
    """Return indices into `_MIN_YEARS_BY_AGE_GAP`. A NaN gap reaches no lower bound, and so gets `_NO_LABEL`."""
    gaps = np.abs(left_ages - right_ages)
    reaches_bound = [gaps >= min_years for min_years in _MIN_YEARS_BY_AGE_GAP.values()]
    return np.sum(reaches_bound, axis=0, dtype=np.int8) + _NO_LABEL


def _select_equal_labels(left_labels: np.ndarray, right_labels: np.ndarray) -> np.ndarray:
    return np.where(left_labels == right_labels, left_labels, _NO_LABEL)
