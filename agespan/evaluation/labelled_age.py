"""Real faces of known age, which calibrate the age estimator."""

from typing import NamedTuple


class LabelledAge(NamedTuple):
    """The labels of a real face, and the age that the estimator measured on it."""

    group: str
    labelled_age: float | None
    """None if only the age group is known."""
    measured_age: float
