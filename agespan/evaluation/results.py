"""The JSON types of verification, benchmarks, `agespan evaluate` and `agespan metrics`.

Each `change` maps the name of an earlier matcher to the difference from it.
"""

from typing import Literal, TypedDict

from agespan.evaluation.statistics.results import (
    ComparisonCurves,
    ComparisonMetrics,
    EstimatedOperatingPoint,
    FtaFields,
    GenuinePairCount,
    GenuinePairMetrics,
    Interval,
    KFoldAccuracy,
    OperatingPointResult,
)
from agespan.manifests.results import SkippedPath

# Verification on all pairs


class FnmrChange(TypedDict):
    """One matcher's FNMR minus another's on the same pairs."""

    fnmr: float
    interval: Interval


class ScenarioOperatingPoint(EstimatedOperatingPoint):
    """One matcher's operating point on all pairs of a scenario."""

    change: dict[str, FnmrChange | None]


class SubsetOperatingPoint(TypedDict):
    """The FNMR of a subset of the genuine pairs, at the threshold of the whole scenario."""

    fmr: float
    fnmr: float | None
    interval: Interval | None
    change: dict[str, FnmrChange | None]
    own_fmr: float | None
    """The FMR among the subset's samples. Only a subset by table column has one."""


class SubsetRates(GenuinePairCount):
    """One matcher's rates on a subset of the genuine pairs."""

    people: int
    """The number of identities with a pair in the subset."""
    points: list[SubsetOperatingPoint]


class SubsetResult(SubsetRates, FtaFields[SubsetRates]):
    """One row of a breakdown."""

    by: str
    """`age group`, `age gap` or `column NAME`."""
    value: str


class AcquiredScenarioRates(GenuinePairMetrics):
    """One matcher's rates in a scenario, excluding failures to acquire."""

    points: list[ScenarioOperatingPoint]


class ScenarioResult(ComparisonMetrics, ComparisonCurves, FtaFields[AcquiredScenarioRates]):
    """One matcher's result in one scenario."""

    points: list[ScenarioOperatingPoint]
    parts: list[SubsetResult]


type ScenarioResults = dict[str, dict[str, ScenarioResult]]
"""By scenario (`ori-ori`, `mod-mod` or `ori-mod`), then by matcher name."""


class FtaRates(TypedDict):
    """The fraction of the gallery photos and of the probes that were not acquired."""

    gallery: float | None
    probes: float | None


class VerificationResult(TypedDict):
    """The results of several matchers on all pairs of one set of faces."""

    people: int
    people_left_out: int
    """The number of identities that were dropped to stay within `verify.MAX_VERIFICATION_FACES`."""
    gallery_photos: int
    probes: int
    unchanged_edits: int
    """The number of edits that nearly copy their source photo. They form no pairs."""
    probes_of_good_quality: int | None
    """None if no probe has a quality score."""
    cross_age_pairs: int
    failure_to_acquire: FtaRates
    age_error: float | None
    """The mean absolute error of the probes' ages, in years."""
    scenarios: ScenarioResults
    scenarios_of_good_quality: ScenarioResults
    """The scenarios on the probes of good quality. Empty if those are all the probes, or none."""


# Verification on listed pairs


class AccuracyChange(TypedDict):
    """One matcher's accuracy minus another's on the same folds."""

    accuracy: float | None
    interval: Interval | None


class ScoreRates(GenuinePairCount):
    """The error rates of a list of scores."""

    eer: float | None
    points: list[OperatingPointResult]


class FoldRates(KFoldAccuracy, ScoreRates):
    """One matcher's accuracy and error rates on listed pairs."""

    change: dict[str, AccuracyChange]


class FoldResult(FoldRates, FtaFields[FoldRates]):
    """One matcher's result on listed pairs."""


class FixedPairResult(TypedDict):
    """The results of several matchers on listed pairs."""

    genuine_pairs: int
    impostor_pairs: int
    folds: int
    failure_to_acquire: float
    matchers: dict[str, FoldResult]


# Benchmarks


class BenchmarkFields(TypedDict):
    """The fields of a benchmark under either protocol."""

    name: str
    shared_people: int | None
    """The number of training identities that may be in the benchmark. None if no training identities are known."""


class AllPairsBenchmarkResult(BenchmarkFields, VerificationResult):
    """The result of a photo collection or a dataset that is used as a benchmark."""

    protocol: Literal["all pairs"]


class FoldBenchmarkResult(BenchmarkFields, FixedPairResult):
    """The result of a pair list or a .bin verification set."""

    protocol: Literal["folds"]


type BenchmarkResult = AllPairsBenchmarkResult | FoldBenchmarkResult

SharedIdentity = TypedDict("SharedIdentity", {"in": str, "training": str, "tested": str, "evidence": str})
"""A training identity that may also be in the test set `in`, with its name on each side. It is never shareable."""


# Commands


class EvaluationMeasurements(TypedDict):
    """The measured part of an evaluation."""

    matchers: dict[str, str]
    """The SHA-256 of each matcher, by name."""
    results: VerificationResult | None
    """None if the source lists its pairs. It is then the first of `benchmarks`."""
    benchmarks: list[BenchmarkResult]


class EvaluationReport(EvaluationMeasurements):
    """The content of `evaluation.json`. It is shareable: it has no identity's name and no photo's path."""

    notes: list[str]
    scenarios: dict[str, ScenarioResult]
    """The first matcher's results, by scenario."""


class EvaluationResult(EvaluationReport):
    """The result of `agespan.evaluate`."""

    report: str | None
    """The path of `evaluation.html`, if it was written."""
    shared_people: list[SharedIdentity]
    skipped: list[SkippedPath]


class MetricsResult(ScoreRates, FtaFields[ScoreRates]):
    """The result of `agespan.metrics`."""

    impostor_pairs: int
    notes: list[str]
