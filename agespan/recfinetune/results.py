"""The JSON types of `agespan finetune`. This module does not import torch.

An arm is one matcher of the experiment: the original, the fine-tuned one or a control. `controls` has their names.
"""

from typing import Literal, NotRequired, TypedDict

from agespan.common.storage.strict_yaml import JsonObject
from agespan.evaluation.dataset_results import TargetSummary
from agespan.evaluation.results import BenchmarkResult, SharedIdentity, VerificationResult
from agespan.evaluation.statistics.results import Interval
from agespan.manifests.results import SkippedPath

# Settings


class ExperimentSettings(TypedDict):
    """The settings that determine the trained weights, apart from the data."""

    seed: int
    finetune: JsonObject
    """The fields of `FinetuneSettings`."""
    matcher: JsonObject
    """The fields of `MatcherSettings`, with the model's `sha256` in place of its `source`."""


class ReportSettings(ExperimentSettings):
    """Everything that determines a report."""

    data: list[str]
    """The fingerprint of each training source."""
    report: str
    """The fingerprint of the inputs that change the report but not the fine-tuned matcher."""


# Training


class Candidate(TypedDict):
    """The weights `original + blend × (checkpoint − original)`. Step 0 is the original matcher."""

    step: int
    blend: float


class ValidationErrors(TypedDict):
    """The mean FNMR on real and on synthetic validation pairs. Each is None if there are too few pairs."""

    real: float | None
    synthetic: float | None


class ScoredCandidate(Candidate, ValidationErrors):
    """A candidate with its validation errors."""


class TrainingImageCounts(TypedDict):
    """The number of images of each kind in a training set."""

    real: int
    aged: int
    unaged: int


class ArmRecord(TypedDict):
    """How one arm's matcher was trained and selected."""

    people: int
    """The number of training identities."""
    images: TrainingImageCounts
    losses: list[float]
    """The loss of each step."""
    chosen: Candidate
    candidates: list[ScoredCandidate] | None
    """The original matcher, then each candidate. None if model selection is disabled."""
    execution: NotRequired[str | None]
    """`eager` or `compiled`. None if no step remained to run, and absent from an arm that agespan 0.1.0 trained."""


# The report

type VerdictOutcome = Literal["better", "worse", "not distinguishable", "not measured"]


class Verdict(TypedDict):
    """The comparison of the arm `matcher` with the arm `against` on one test set."""

    probes: str
    """`synthetic` or `real`."""
    on: str
    """A description of the test set."""
    matcher: str
    against: str
    outcome: VerdictOutcome
    measure: str
    """The name of the error rate that is compared."""
    change: float | None
    """The error rate of `matcher` minus that of `against`."""
    interval: Interval | None


class FinetuneMeasurements(TypedDict):
    """The measured part of a report."""

    settings: ReportSettings
    training: dict[str, ArmRecord]
    """By arm name."""
    validation: VerificationResult | None
    """None if the split is empty, as for `test`."""
    test: VerificationResult | None
    benchmarks: list[BenchmarkResult]


class FinetuneReport(FinetuneMeasurements):
    """The content of `report.json`. It is shareable: it has no identity's name and no photo's path."""

    verdict: list[Verdict]
    groups: list[TargetSummary]
    """The yield, age and similarity of the test split's generated images, for each target age."""
    notes: list[str]


class PrivateDetails(TypedDict):
    """The content of `private/names.json`: the names and paths that the report omits."""

    shared_people: list[SharedIdentity]
    skipped: list[SkippedPath]


class FinetuneResult(FinetuneReport, PrivateDetails):
    """The result of `agespan.finetune`."""

    matcher: str
    """The path of `matcher.onnx`."""
    report: str
    """The path of `report.html`."""
