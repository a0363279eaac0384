"""Measure the original matcher and the trained arms on the held-out splits and on the benchmarks."""

import logging
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from agespan.biometrics.embed import Matcher
from agespan.config.recipe import Recipe
from agespan.evaluation.benchmarks import AlignedBenchmark
from agespan.evaluation.results import SharedIdentity, VerificationResult
from agespan.evaluation.verify import evaluate_verification
from agespan.manifests.dataset import Dataset
from agespan.manifests.readers.collection import escape_path
from agespan.manifests.results import SkippedPath
from agespan.manifests.schema import ManifestRow
from agespan.recfinetune.controls import ORIGINAL_ARM, TUNED_ARM
from agespan.recfinetune.data_splits import DataSplits
from agespan.recfinetune.driver_models import DriverModels
from agespan.recfinetune.results import ArmRecord, FinetuneMeasurements, PrivateDetails, ReportSettings
from agespan.recfinetune.run_directory import RunDirectory
from agespan.recfinetune.run_request import RunRequest

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ArmEvaluation:
    """The measurements of a run, and the context that its report needs."""

    measurements: FinetuneMeasurements
    private_details: PrivateDetails
    dataset: Dataset | None
    """The first source, unless it is a photo collection."""
    test_rows: list[ManifestRow]
    possible_duplicate_count: int
    """The number of held-out identities that may be in the training data."""


def load_arm_matchers(arms: Iterable[str], directory: RunDirectory, models: DriverModels) -> dict[str, Matcher]:
    """Return the original matcher, then the exported file of each of `arms`, so that the delivered files are measured.

    `TUNED_ARM` comes last, because each matcher is compared with those before it.
    """
    matchers = {ORIGINAL_ARM: models.load_original_matcher()}
    for arm in sorted(arms, key=lambda arm: arm == TUNED_ARM):
        matchers[arm] = models.load_exported_matcher(directory.get_matcher_path(arm))
    return matchers


def evaluate_arms(
    matchers: Mapping[str, Matcher],
    splits: DataSplits,
    benchmarks: Sequence[AlignedBenchmark],
    request: RunRequest,
    recipe: Recipe,
    *,
    settings: ReportSettings,
    arm_records: dict[str, ArmRecord],
) -> ArmEvaluation:
    """Measure `matchers` on the validation split, the test split and `benchmarks`.

    `settings` and `arm_records` are included in the measurements unchanged.
    """

    def evaluate_split(split: str) -> VerificationResult | None:
        faces = splits.primary_faces.select_split(split)
        if not faces.rows:
            return None
        return evaluate_verification(faces, matchers, recipe.seed, recipe.limits.quality, breakdown=request.breakdown)

    log.info("Measuring %d matchers.", len(matchers))
    measurements: FinetuneMeasurements = {
        "settings": settings,
        "training": arm_records,
        "validation": evaluate_split("validation"),
        "test": evaluate_split("test"),
        "benchmarks": [],
    }
    shared_identities: list[SharedIdentity] = list(splits.possible_duplicates)
    for benchmark in benchmarks:
        benchmark_result, benchmark_identities = benchmark.evaluate_matchers(
            matchers, {ORIGINAL_ARM: splits.training_templates}, breakdown=request.breakdown
        )
        measurements["benchmarks"].append(benchmark_result)
        shared_identities += benchmark_identities

    skipped_paths: list[SkippedPath] = [
        {"path": escape_path(path), "reason": reason} for path, reason in splits.skip_reasons_by_path.items()
    ]
    return ArmEvaluation(
        measurements=measurements,
        private_details={"shared_people": shared_identities, "skipped": skipped_paths},
        dataset=request.sources[0].dataset,
        test_rows=splits.primary_faces.select_split("test").rows,
        possible_duplicate_count=len(splits.possible_duplicates),
    )
