"""Detect and report file names that have more than one plausible interpretation."""

from collections.abc import Collection

from agespan.common.errors import InputError


class AmbiguousLayoutError(InputError):
    """A layout matches the files, but may misinterpret them. It is reported only if no other layout matches."""


def is_serial_numbering(numbers: Collection[int]) -> bool:
    """Return whether the non-empty `numbers` count from 0 or 1 without a gap or a repetition, as ages rarely do."""
    return min(numbers) <= 1 and is_consecutive(numbers)


def is_consecutive(numbers: Collection[int]) -> bool:
    """Return whether the non-empty `numbers`, in any order, form a range without a gap or a repetition."""
    start = min(numbers)
    return sorted(numbers) == list(range(start, start + len(numbers)))
