"""The JSON types of the yield and age statistics of a dataset."""

from typing import TypedDict

from agespan.evaluation.statistics.results import Interval
from agespan.manifests.schema import Sex


class TargetSummary(TypedDict):
    """The generated images of one age group or exact age. Ages are in years."""

    label: str
    group: str | None
    drawn: int
    """The number of generated images."""
    kept: int
    passed: int
    """The number of kept images that passed every gate."""
    rejected: dict[str, int]
    """Counts by reason."""
    target_age: float | None
    measured_age: float | None
    median_age: float | None
    age_error: float | None
    """The mean absolute error (MAE) of the estimated ages."""
    corrected_age_error: float | None
    """The MAE from the age that the estimator gives real faces of this target."""
    similarity: float | None
    lpips: float | None


class SubgroupYield(TypedDict):
    """The aged images of the identities that share one `value`, such as a name or a table cell."""

    value: str
    people: int
    drawn: int
    passed: int
    age_error: float | None
    similarity: float | None
    collapsed: list[str]
    """The targets of which under a quarter of the images passed."""


class SexChangeCounts(TypedDict):
    """Counts of generated images that have a model-labelled sex, and whose identity has a reference sex."""

    images: int
    changed: int
    """Those whose label is not the reference, rejected or not."""
    rate: float | None
    rejected: int
    """The training images that the gate `sex` rejected."""
    flagged: int
    """The probes that failed the gate `sex`."""


class TargetSexSummary(SexChangeCounts):
    """The changes of model-labelled sex in one age group or exact age."""

    label: str
    group: str | None
    by_sex: dict[Sex, SexChangeCounts]
    """By the reference sex of the identity."""


class SexSummary(TypedDict):
    """The changes of model-labelled sex in a dataset."""

    gated: bool
    """Whether the gate `sex` is enabled."""
    people: dict[str, int]
    """The counts of identities whose reference sex is `female`, `male` and `undetermined`."""
    stood_down: int
    """The number of identities to which the gate was not applied, because most of their images violate it."""
    groups: list[TargetSexSummary]


class AgeSpan(TypedDict):
    """The estimated years from the first to the second target in `between`, averaged over identities."""

    between: list[str]
    people: int
    mean: float | None
    interval: Interval | None
