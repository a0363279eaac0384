"""The typed dictionaries about input files that the results of several commands share."""

from typing import TypedDict


class SkippedPath(TypedDict):
    """An input file that was not used."""

    path: str
    reason: str
