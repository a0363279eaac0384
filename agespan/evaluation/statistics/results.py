"""The JSON types that the statistics return.

FMR is the false match rate, FNMR the false non-match rate, EER the equal error rate and FTA a failure to acquire: an
image in which no face was detected. A rate is None if there are too few pairs to compute it.
"""

from typing import TypedDict

type Interval = list[float]
"""The lower and the upper bound of a 95% confidence interval."""


class OperatingPointResult(TypedDict):
    """The fields of `rates.OperatingPoint`, which documents them."""

    fmr: float
    achieved_fmr: float | None
    threshold: float | None
    fnmr: float | None
    false_matches: int | None
    few_false_matches: bool


class EstimatedOperatingPoint(OperatingPointResult):
    """An operating point with the confidence interval of its FNMR."""

    interval: Interval | None


class GenuinePairCount(TypedDict):
    """The base of every result that counts its genuine pairs."""

    genuine_pairs: int


class FtaFields[Rates](TypedDict):
    """The fields that end a result whose other rates count failures to acquire as false non-matches."""

    failed_genuine_pairs: int
    """The number of genuine pairs with a failure to acquire."""
    excluding_fta: Rates
    """The rates without those pairs."""


class GenuinePairMetrics(GenuinePairCount):
    """The metrics of a comparison that depend on whether failures to acquire are included."""

    eer: float | None
    rank1: float | None
    """The fraction of probes whose best match is genuine."""


class ComparisonMetrics(GenuinePairMetrics):
    """The scalar metrics of a comparison, including failures to acquire."""

    impostor_pairs: int
    failure_to_acquire: float | None
    """The fraction of samples that were not acquired."""


class ScoreHistograms(TypedDict):
    """The fraction of the scores in each of 80 equal bins from −1 to 1."""

    genuine: list[float]
    impostor: list[float]


class ComparisonCurves(TypedDict):
    """The data of a comparison's plots."""

    det: list[tuple[float, float]]
    """The (FMR, FNMR) points of the detection error trade-off curve."""
    histogram: ScoreHistograms


class KFoldAccuracy(TypedDict):
    """Verification accuracy under k-fold cross-validation."""

    accuracy: float | None
    deviation: float | None
    """The population standard deviation of `fold_accuracies`."""
    fold_accuracies: list[float | None]
    """None for a fold without pairs."""
