"""The paper's age groups, and the age that a generated image targets."""

from dataclasses import dataclass
from typing import Literal, Self

AgeGroup = Literal["child", "teenager", "youngadults", "middleaged", "elderly", "old"]

# The paper's first and last groups are open-ended. They are bounded here so that ages can be sampled from them.
AGE_RANGES: dict[str, range] = {
    "child": range(4, 15),
    "teenager": range(15, 30),
    "youngadults": range(30, 40),
    "middleaged": range(40, 50),
    "elderly": range(50, 66),
    "old": range(66, 81),
}
RECONSTRUCTION = "reconstruction"
"""The group of images that are generated with no change of age."""
MIN_CROSS_AGE_GAP_YEARS = 10
"""The minimum age difference of a cross-age pair."""

TARGET_AGE_BY_GROUP: dict[str, float] = {group: (ages[0] + ages[-1]) / 2 for group, ages in AGE_RANGES.items()}
"""The midpoint of each group's range."""


def get_age_group(age: float) -> str:
    """Return the group that contains `age`. An age outside all ranges belongs to the nearest group."""
    for group, ages in AGE_RANGES.items():
        if age < ages.stop:
            return group
    return "old"


@dataclass(frozen=True)
class AgeTarget:
    """The age requested for a generated image: an age group, an exact age, or by default a reconstruction."""

    group: str = RECONSTRUCTION
    years: int | None = None
    """The exact age, or None if any age in `group` is acceptable."""

    @classmethod
    def from_age(cls, years: int) -> Self:
        """Return the target for an exact age of `years`."""
        return cls(get_age_group(years), years)

    @property
    def name(self) -> str:
        """The form used in sample keys, such as `child` or `age007`."""
        return self.group if self.years is None else f"age{self.years:03d}"

    @property
    def label(self) -> str:
        """The form used in reports, such as `child` or `age 7`."""
        return self.group if self.years is None else f"age {self.years}"

    @property
    def age(self) -> float | None:
        """The exact age or the group's midpoint. None for a reconstruction."""
        return TARGET_AGE_BY_GROUP.get(self.group) if self.years is None else self.years

    @property
    def age_range(self) -> range:
        """The ages that meet this target. Raises KeyError for a reconstruction."""
        return AGE_RANGES[self.group] if self.years is None else range(self.years, self.years + 1)

    def compute_signed_error(self, measured_age: float) -> float:
        """Return the years by which `measured_age` is above (positive) or below (negative) `age_range`, or 0 inside."""
        min_age = self.age_range[0]
        max_age = self.age_range[-1]
        nearest_age = min(max(measured_age, min_age), max_age)
        return measured_age - nearest_age
