"""The JSON types of the metrics that a build stores as `measures` in `dataset.json`."""

from typing import NotRequired, TypedDict

from agespan.evaluation.statistics.results import (
    ComparisonMetrics,
    EstimatedOperatingPoint,
    FtaFields,
    GenuinePairCount,
    GenuinePairMetrics,
    Interval,
)


class PairRates(GenuinePairCount):
    """The FNMR of a subset of the genuine pairs, at the thresholds of all pairs."""

    points: list[EstimatedOperatingPoint]


class AgeGroupRates(PairRates, FtaFields[PairRates]):
    """The FNMR of the probes of one age group."""

    group: str


class AcquiredPairRates(GenuinePairMetrics, PairRates):
    """The metrics of all pairs without a failure to acquire."""


class MeanDistance(TypedDict):
    """The mean over identities of the cosine distance between their gallery photos and their probes."""

    mean: float
    interval: Interval | None


class FnmrMetrics(ComparisonMetrics, FtaFields[AcquiredPairRates]):
    """The error rates of gallery photos against aged probes."""

    split: str
    people: int
    """The number of identities in the gallery."""
    points: list[EstimatedOperatingPoint]
    groups: list[AgeGroupRates]
    distance: MeanDistance


class Diversity(TypedDict):
    """The mean cosine distance between two images of one identity at one target age, or None without such a pair."""

    embedding: float | None
    appearance: float | None
    """Between edge signatures."""


class DiversityByKind(TypedDict):
    generated: Diversity
    real: Diversity


class EditMetrics(TypedDict):
    """The metrics of the edits to one age target."""

    label: str
    real_photos: int
    """The number of real photos in the target's age group, with which `fid` and `kid` compare the edits."""
    similarity: float | None
    """The mean cosine similarity to the same identity's gallery photos."""
    fid: float | None
    kid: float | None


class MetricValues(TypedDict):
    """The metrics of a dataset. One that could not be computed is None."""

    people: int
    """The number of identities that were measured."""
    fnmr: FnmrMetrics | None
    diversity: DiversityByKind
    fid: float | None
    kid: float | None
    inception_score: float | None
    clip_score: float | None
    edits: NotRequired[list[EditMetrics]]
    """Only for a dataset of edited photos."""


class DatasetMetrics(MetricValues):
    """The result of `compute_dataset_metrics`."""

    not_computed: dict[str, str]
    """The reason for each metric that is None."""
