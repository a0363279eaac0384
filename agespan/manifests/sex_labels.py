"""Model-labelled sex in manifest rows: the label of an image, and the reference label of an identity."""

from collections.abc import Iterable
from dataclasses import replace
from statistics import fmean
from typing import NamedTuple, Self

from agespan.manifests.age_groups import get_age_group
from agespan.manifests.schema import ManifestRow, Sex


class SexLabel(NamedTuple):
    """A classifier's result for one face."""

    sex: Sex
    confidence: float
    """The probability of `sex`, from 0.5 to 1."""

    @classmethod
    def from_male_probability(cls, probability: float) -> Self:
        if probability > 0.5:
            return cls("male", probability)
        return cls("female", 1 - probability)


def add_sex_label(row: ManifestRow, label: SexLabel | None) -> ManifestRow:
    """Return `row` with any `label` in its columns, at the manifest's precision."""
    if label is None:
        return row
    return replace(row, measured_sex=label.sex, sex_confidence=round(label.confidence, 4))


def has_reliable_sex_label(row: ManifestRow) -> bool:
    """Return whether `row` has a label, and is not a child by its target, labelled or measured age."""
    ages = (row.target_age, row.labelled_age, row.measured_age)
    is_child = any(get_age_group(age) == "child" for age in ages if age is not None)
    return row.measured_sex is not None and not is_child


def find_reference_sex(rows: Iterable[ManifestRow], min_confidence: float) -> Sex | None:
    """Return the sex of the source photos among one identity's `rows`, not counting those of a child.

    Return None if there is no such photo, or if the mean probability of that sex is below `min_confidence`. Gallery
    photos are not used, or the gate would select images that match them.
    """
    photos = [row for row in rows if row.role == "source" and has_reliable_sex_label(row)]
    if not photos:
        return None
    label = SexLabel.from_male_probability(fmean(map(_get_male_probability, photos)))
    return label.sex if label.confidence >= min_confidence else None


def _get_male_probability(row: ManifestRow) -> float:
    confidence = row.sex_confidence or 0.5
    return confidence if row.measured_sex == "male" else 1 - confidence
