"""The inputs of a fine-tuning command, and the check that they may replace the results in its output directory."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from agespan.common.hashing import compute_fingerprint
from agespan.common.storage.output_guard import OutputConflictError, get_relative_location, resolve_relative_location
from agespan.common.storage.paths import StoragePath
from agespan.config.recipe import Recipe
from agespan.evaluation import leakage
from agespan.evaluation.benchmarks import Benchmark
from agespan.evaluation.results import ScenarioResult, VerificationResult
from agespan.evaluation.sources import FaceSource
from agespan.manifests.build_state.tombstones import read_tombstones
from agespan.manifests.run_record import RunRecord, has_run_layout, read_run_record
from agespan.recfinetune.results import ExperimentSettings, FinetuneReport
from agespan.recfinetune.run_directory import RunDirectory

log = logging.getLogger(__name__)

_COLUMN_BREAKDOWN_PREFIX = "column "


@dataclass(frozen=True)
class RunRequest:
    """The data and the options of one fine-tuning run."""

    sources: Sequence[FaceSource]
    """The first source provides the validation and test identities. All provide training identities."""
    benchmarks: Sequence[Benchmark] = ()
    include_controls: bool = False
    breakdown: Sequence[str] = ()
    """The table columns by which the report breaks down its error rates."""

    def list_input_paths(self) -> list[StoragePath]:
        source_paths = [source.content.root for source in self.sources]
        benchmark_paths = [benchmark.path for benchmark in self.benchmarks]
        return source_paths + benchmark_paths

    def compute_report_fingerprint(self, recipe: Recipe) -> str:
        """Return a hash of the inputs that change the report but not the fine-tuned matcher."""
        benchmark_fingerprints = [benchmark.compute_fingerprint(self.breakdown) for benchmark in self.benchmarks]
        columns_fingerprint = self.sources[0].compute_columns_fingerprint(self.breakdown)
        return compute_fingerprint(
            self.include_controls, recipe.limits.quality, columns_fingerprint, benchmark_fingerprints
        )

    def to_record(self, run_directory: StoragePath, recipe: Recipe) -> RunRecord:
        """Return the stored form of this request, whose locations are relative to `run_directory`."""
        return RunRecord(
            sources=[get_relative_location(source.content.root, run_directory) for source in self.sources],
            source_settings=compute_fingerprint(
                [source.compute_settings_fingerprint(recipe) for source in self.sources]
            ),
            benchmarks=[get_relative_location(benchmark.path, run_directory) for benchmark in self.benchmarks],
            breakdown=list(self.breakdown),
            min_quality=recipe.limits.quality,
        )


def check_run_replacement(
    directory: RunDirectory,
    settings: ExperimentSettings,
    data_fingerprints: list[str],
    request: RunRequest,
    record: RunRecord,
) -> None:
    """Raise OutputConflictError unless `request` repeats the stored command line, possibly with further options.

    `record` is the stored form of `request`. The data may have changed, if it is still at the same locations.
    """
    stored_fingerprints = directory.read_data_fingerprints(settings)
    if stored_fingerprints is None:
        return
    stored_record = read_run_record(directory.root)
    report = directory.read_report()
    if stored_fingerprints == data_fingerprints:
        # The matchers are kept, so only a report of the controls could be lost.
        has_controls = report is not None and len(report["training"]) > 1
    elif _has_same_sources(directory, len(stored_fingerprints), stored_record, request, record):
        has_controls = directory.has_controls()
    else:
        raise OutputConflictError(f"{directory.root} holds a matcher that was trained on another dataset")

    omitted_options = []
    if has_controls and not request.include_controls:
        omitted_options.append("--controls")
    if report:
        omitted_options += _iter_omitted_report_options(report, stored_record, request, record)
    if omitted_options:
        raise OutputConflictError(
            f"{directory.root} holds the results of a command line with {' '.join(omitted_options)}, which this one "
            "omits"
        )


def extend_run_request(request: RunRequest, directory: RunDirectory, recipe: Recipe) -> RunRequest:
    """Return `request` with the controls, benchmarks and breakdown columns of the stored run.

    Log a warning for each reported benchmark that cannot be opened again.
    """
    record = read_run_record(directory.root)
    report = directory.read_report()
    benchmarks = []
    columns = set(request.breakdown)
    if record:
        paths = [resolve_relative_location(location, directory.root) for location in record.benchmarks]
        benchmarks = [Benchmark(path, recipe) for path in paths if path.exists()]
        columns.update(record.breakdown)
    if report:
        reported_names = {benchmark["name"] for benchmark in report["benchmarks"]}
        for name in reported_names - {benchmark.name for benchmark in benchmarks}:
            log.warning("Cannot find the benchmark %s. Add it again with 'agespan finetune --benchmark'.", name)
    return replace(request, benchmarks=benchmarks, include_controls=directory.has_controls(), breakdown=sorted(columns))


def has_column_breakdown(report: FinetuneReport) -> bool:
    """Return whether `report` has error rates by a table column, and therefore cells of that column."""
    return any(
        subset["by"].startswith(_COLUMN_BREAKDOWN_PREFIX)
        for scenario_result in _iter_scenario_results(report)
        for subset in scenario_result["parts"]
    )


def _iter_scenario_results(report: FinetuneReport) -> Iterator[ScenarioResult]:
    """Yield the result of each matcher in each scenario of each split and benchmark."""
    verification_results: list[VerificationResult | None] = [report["validation"], report["test"]]
    verification_results += [benchmark for benchmark in report["benchmarks"] if benchmark["protocol"] == "all pairs"]
    for verification_result in filter(None, verification_results):
        for results_by_matcher in verification_result["scenarios"].values():
            yield from results_by_matcher.values()


def _has_same_sources(
    directory: RunDirectory,
    stored_source_count: int,
    stored_record: RunRecord | None,
    request: RunRequest,
    record: RunRecord,
) -> bool:
    """Return whether the stored run read the sources of `request`, whose content may have changed since."""
    if stored_record:
        return stored_record.sources == record.sources and stored_record.source_settings == record.source_settings
    # agespan 0.1.0 recorded no locations. Such a run belongs to a dataset if `agespan run` would have put it in this
    # directory, or if it trained on an identity that has since been forgotten in the dataset.
    if stored_source_count != len(request.sources):
        return False
    datasets = [source.dataset for source in request.sources if source.dataset]
    if stored_source_count == 1 and any(has_run_layout(directory.root, dataset.root) for dataset in datasets):
        return True
    tombstones = [tombstone for dataset in datasets for tombstone in read_tombstones(dataset)]
    training_record_paths = leakage.list_training_records(directory.root)
    return any(leakage.has_training_identity(path, tombstones) for path in training_record_paths)


def _iter_omitted_report_options(
    report: FinetuneReport, stored_record: RunRecord | None, request: RunRequest, record: RunRecord
) -> Iterator[str]:
    """Yield each command-line option that contributed to `report` and that `request` lacks."""
    if stored_record is None:  # For a run of agespan 0.1.0, only the benchmarks' names are known.
        requested_names = {benchmark.name for benchmark in request.benchmarks}
        for benchmark_result in report["benchmarks"]:
            if benchmark_result["name"] not in requested_names:
                yield f"--benchmark {benchmark_result['name']}"
        return
    yield from (f"--benchmark {path}" for path in stored_record.benchmarks if path not in record.benchmarks)
    yield from (f"--breakdown {column}" for column in stored_record.breakdown if column not in record.breakdown)
    if stored_record.min_quality != record.min_quality:
        yield f"--set limits.quality={stored_record.min_quality}"
