"""Statistics of the estimated ages of generated faces, and a correction for the estimator's bias."""

import math
from collections.abc import Iterable, Sequence
from itertools import pairwise
from statistics import fmean, median

from agespan.common.grouping import group_by
from agespan.evaluation.dataset_results import AgeSpan
from agespan.evaluation.labelled_age import LabelledAge
from agespan.evaluation.statistics.intervals import compute_mean_interval
from agespan.manifests.age_groups import TARGET_AGE_BY_GROUP, AgeTarget, get_age_group
from agespan.manifests.schema import ManifestRow

_MIN_LABELLED_FACE_COUNT = 5


def collect_labelled_ages(rows: Iterable[ManifestRow]) -> list[LabelledAge]:
    """Return the `rows` that have both a labelled and an estimated age."""
    return [
        LabelledAge(get_age_group(row.labelled_age), row.labelled_age, row.measured_age)
        for row in rows
        if row.labelled_age is not None and row.measured_age is not None
    ]


def compute_expected_age_estimate(target: AgeTarget, real_faces: Sequence[LabelledAge]) -> float | None:
    """Return the age that the estimator gives real faces of `target`, as in CUSP's corrected error.

    An exact age is shifted by the estimator's mean error in its group. Return None if the group has too few faces.
    """
    faces = [face for face in real_faces if face.group == target.group]
    if len(faces) < _MIN_LABELLED_FACE_COUNT:
        return None
    if target.years is None:
        return fmean(face.measured_age for face in faces)
    return target.years + fmean(map(_compute_estimation_error, faces))


def _compute_estimation_error(face: LabelledAge) -> float:
    true_age = TARGET_AGE_BY_GROUP[face.group] if face.labelled_age is None else face.labelled_age
    return face.measured_age - true_age


def split_rows_by_target(rows: Iterable[ManifestRow]) -> list[list[ManifestRow]]:
    """Return the generated rows of each target, the youngest target first and the reconstruction last."""
    generated_rows = [row for row in rows if row.group]
    # An exact age may equal a group's midpoint.
    rows_by_age = group_by(generated_rows, lambda row: (row.target_age or math.inf, row.exact_age))
    return [rows_by_age[age] for age in sorted(rows_by_age)]


def group_measured_ages(rows: Iterable[ManifestRow]) -> dict[AgeTarget, list[float]]:
    """Return the estimated ages of the kept images by target, the youngest target first."""
    ages_by_target: dict[AgeTarget, list[float]] = {}
    for row in sorted(rows, key=lambda row: row.target_age or 0):
        if row.target_age and row.measured_age is not None and row.is_in_age_statistics:
            ages_by_target.setdefault(row.target, []).append(row.measured_age)
    return ages_by_target


def list_age_order_warnings(rows: Sequence[ManifestRow]) -> list[str]:
    """Return a warning for each target whose median estimated age is not above that of the target before it.

    Groups and exact ages are not compared with each other, since an exact age lies within a group.
    """
    row_lists = group_by(rows, lambda row: row.exact_age).values()
    return [warning for same_kind_rows in row_lists for warning in _list_order_warnings(same_kind_rows)]


def _list_order_warnings(rows: Sequence[ManifestRow]) -> list[str]:
    medians = [(target.label, median(ages)) for target, ages in group_measured_ages(rows).items()]
    return [
        f"Ages do not rise in order: the median is {age:.0f} in '{label}' and {previous_age:.0f} in '{previous_label}'."
        for (previous_label, previous_age), (label, age) in pairwise(medians)
        if age <= previous_age
    ]


def compute_age_span(rows_by_identity: Iterable[Sequence[ManifestRow]], targets: Sequence[AgeTarget]) -> AgeSpan:
    """Return the estimated years from the first to the last of `targets`, over identities with images of both."""
    spans = []
    labels = []
    if len(targets) > 1:
        youngest = targets[0]
        oldest = targets[-1]
        labels = [youngest.label, oldest.label]
        for ages in map(group_measured_ages, rows_by_identity):
            if youngest in ages and oldest in ages:
                spans.append(fmean(ages[oldest]) - fmean(ages[youngest]))
    return {
        "between": labels,
        "people": len(spans),
        "mean": fmean(spans) if spans else None,
        "interval": compute_mean_interval(spans),
    }
