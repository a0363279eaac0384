"""A table of text, which the terminal, the pages and the dataset card all display, and the formats of its cells."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from agespan.evaluation.statistics.rates import MIN_RELIABLE_FALSE_MATCHES

TOO_FEW_PAIRS = "too few pairs"
FEW_FALSE_MATCHES_NOTE = f"* Fewer than {MIN_RELIABLE_FALSE_MATCHES} false matches set this threshold."
INTERVAL_NOTE = f"Brackets are 95% confidence intervals over identities. {FEW_FALSE_MATCHES_NOTE}"


class Column[Item](NamedTuple):
    """A column's heading, and the function that formats its cell for one item."""

    heading: str
    format_cell: Callable[[Item], str]


@dataclass(frozen=True)
class Table:
    """Formatted text, with one cell in each row for each heading in `columns`."""

    title: str
    columns: list[str]
    rows: list[list[str]]
    note: str = ""

    @classmethod
    def from_columns[Item](
        cls, title: str, columns: Sequence[Column[Item]], items: Iterable[Item], note: str = ""
    ) -> Table:
        """Create a table with a row for each of `items`."""
        rows = [[column.format_cell(item) for column in columns] for item in items]
        return cls(title, [column.heading for column in columns], rows, note)


def format_number(value: float | None, format_spec: str) -> str:
    """Format `value`, or return a dash for None."""
    return "–" if value is None else format(value, format_spec)


def format_with_interval(
    value: float | None, interval: Sequence[float] | None, format_spec: str = ".3f", bound_format_spec: str = ".2f"
) -> str:
    """Format `value`, followed by any confidence `interval` in brackets."""
    text = format_number(value, format_spec)
    if not interval:
        return text
    lower, upper = interval
    return f"{text} [{lower:{bound_format_spec}}, {upper:{bound_format_spec}}]"


def format_fnmr(point: Mapping[str, Any]) -> str:
    """Format the FNMR of an operating `point` with its interval, or say that it has too few pairs."""
    if point["fnmr"] is None:
        return TOO_FEW_PAIRS
    return format_with_interval(point["fnmr"], point["interval"])


def format_reliability_marker(points: Iterable[Mapping[str, Any]]) -> str:
    """Return the asterisk of FEW_FALSE_MATCHES_NOTE if it applies to any of the operating `points`."""
    is_unreliable = any(point["few_false_matches"] and point["fnmr"] is not None for point in points)
    return "*" if is_unreliable else ""


def format_change(change: float | None, interval: Sequence[float] | None, format_spec: str = ".3f") -> str:
    """Format a difference and its confidence `interval` with explicit signs."""
    return format_with_interval(change, interval, f"+{format_spec}", f"+{format_spec}")
