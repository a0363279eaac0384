"""The results of the commands that build and change datasets. docs/commands.md describes each key."""

from typing import Literal, NotRequired, TypedDict

from agespan.common.storage.strict_yaml import JsonObject
from agespan.evaluation.dataset_results import AgeSpan, SexSummary, SubgroupYield, TargetSummary
from agespan.evaluation.statistics.results import Interval
from agespan.manifests.results import SkippedPath
from agespan.manifests.schema import Split
from agespan.synth.metric_results import DatasetMetrics


class FailedIdentity(TypedDict):
    """An identity whose job failed. `identity` is None if its photos could not be read before it was numbered."""

    identity: int | None
    name: str
    reason: str


class ExcludedIdentity(TypedDict):
    """A name in the collection that the build leaves out."""

    name: str
    reason: str


NameChange = TypedDict("NameChange", {"from": str, "to": str, "split": NotRequired[Split]})
"""A rename, or with `split` a merge."""


class MembershipChanges(TypedDict):
    """How a build changed the set of identities in a dataset."""

    renamed: list[NameChange]
    merged: list[NameChange]
    removed: list[str]
    passed_over: list[ExcludedIdentity]


class DatasetSummary(TypedDict):
    """The shareable counts and yields of a dataset."""

    people: dict[Split, int]
    images: dict[str, int]
    """The counts of `real`, `kept` and `rejected` images."""
    groups: list[TargetSummary]
    by_source_age: list[SubgroupYield]
    warnings: list[str]


class BuildReport(DatasetSummary):
    """The content of a dataset's private report. Its `warnings` may hold names."""

    dataset: str
    report: str
    sex: SexSummary | None
    """None without a sex model. It is shareable."""
    by_person: list[SubgroupYield]
    by_column: dict[str, list[SubgroupYield]]
    skipped: list[SkippedPath]
    strangers: list[str]
    """The photos whose face does not match the identity's others."""
    measures: DatasetMetrics
    notes: list[str]


class BuildSeconds(TypedDict):
    """Seconds by stage: of the command, and the mean of the identities that it built."""

    command: dict[str, float]
    person: dict[str, float]


class BuildResult(BuildReport, MembershipChanges):
    """The result of `agespan.build`."""

    layout: str
    built: int
    resumed: int
    failed: list[FailedIdentity]
    seconds: BuildSeconds
    execution: dict[str, dict[str, int]]


class GpuTimeEstimate(TypedDict):
    """The GPU time of a whole build, and the method of the estimate."""

    gpu_hours: float
    gpu_hours_basis: str


class CpuTimeEstimate(TypedDict):
    """The CPU time of a whole build. Every value is None if the recipe does not run on a CPU."""

    cpu_hours: float | None
    cpu_hours_basis: str | None
    cpu_workers: int | None
    cpu_wall_seconds: int | None


class BuildEstimate(GpuTimeEstimate, CpuTimeEstimate):
    """The result of `agespan.build` with `dry_run`."""

    recipe: JsonObject
    people: dict[Split, int]
    photos: int
    training_steps: int
    images: int
    regularization_images: int
    disk_bytes: int
    impostor_pairs: dict[str, int]
    lowest_fmr: dict[str, float | None]
    passed_over: list[ExcludedIdentity]


BuildStatus = TypedDict(
    "BuildStatus",
    {
        "dataset": str,
        "state": Literal["running", "stopped", "finished"],
        "stage": str | None,
        "people": int | None,
        "done": int,
        "failed": list[FailedIdentity],
        "yield": float | None,
        "workers": int,
        "worker_hours": float | None,
        "gpu_hours": float | None,
        "seconds_left": float | None,
        "error": str | None,
    },
)
"""The result of `agespan.status`."""


class ForgetResult(TypedDict):
    """The result of `agespan.forget`. `identity` and `split` are None for a name that was never built."""

    identity: int | None
    split: Split | None
    rewritten: list[str]
    notes: list[str]


class ModelStatus(TypedDict):
    """One model of a recipe on the local machine."""

    role: str
    source: str
    terms: str
    sha256: str | None
    path: str | None
    device: Literal["cpu", "cuda"]
    state: Literal["ready", "not downloaded", "broken"]
    notes: list[str]


class ModelsResult(TypedDict):
    """The result of `agespan.models`."""

    ok: bool
    models: list[ModelStatus]


class MeanEditMetrics(TypedDict):
    """CUSP's metrics of one variant, averaged over the target ages."""

    reconstruction_lpips: float | None
    lpips: float | None
    age_error: float | None
    corrected_age_error: float | None
    fid: float | None
    kid: float | None
    similarity: float | None


class VariantOperatingPoint(TypedDict):
    """The keys of an operating point that every variant has, even one without pairs."""

    fnmr: float | None
    interval: Interval | None
    few_false_matches: bool


class AcquiredVariantRates(TypedDict):
    """A variant's FNMR without failures to acquire."""

    fnmr: VariantOperatingPoint
    genuine_pairs: int


class VariantDistance(TypedDict):
    """The mean cosine distance between an identity's gallery photos and its probes."""

    mean: float | None
    interval: Interval | None


VariantMetrics = TypedDict(
    "VariantMetrics",
    {
        "fnmr": VariantOperatingPoint,
        "genuine_pairs": int,
        "impostor_pairs": int,
        "failure_to_acquire": float | None,
        "failed_genuine_pairs": int | None,
        "excluding_fta": AcquiredVariantRates | None,
        "distance": VariantDistance,
        "age_span": AgeSpan,
        "age_error": float | None,
        "yield": float,
        "diversity": float | None,
        "seconds_per_person": float,
    },
)
"""The identity error, ageing and cost of one variant. `fnmr` is the operating point at an FMR of 1%."""


class VariantResult(VariantMetrics):
    """One variant of a comparison."""

    name: str
    dataset: str
    failed: list[FailedIdentity]
    photos: float
    """The mean number of source photos in use."""
    edits: MeanEditMetrics | None


class CompareResult(TypedDict):
    """The result of `agespan.compare`."""

    report: str
    people: list[str]
    variants: list[VariantResult]
    notes: list[str]


class MeasuredEdit(TypedDict):
    """The target age of one edit, and the age estimator's measurement of it."""

    age: int
    measured_age: float


class EditResult(TypedDict):
    """The result of `agespan.edit`."""

    out: str
    mask: str | None
    engine: str
    preserve: list[float]
    own_age: float
    edits: list[MeasuredEdit]
    warnings: list[str]
