"""The JSON types of `agespan export`."""

from typing import NotRequired, TypedDict

from agespan.manifests.schema import Split


class ExportCounts(TypedDict):
    """The numbers of identities and images that a format wrote."""

    people: int
    images: int
    pairs: NotRequired[int]
    """Only the format `bin` has pairs."""


class ExportSummary(ExportCounts):
    """What an export holds."""

    format: str
    splits: list[Split]
    groups: list[str]
    real: bool
    names: bool


class ExportResult(ExportSummary):
    """The result of `agespan.export`."""

    out: str
