"""The stages of `agespan evaluate`: open the inputs, align their faces, and measure the matchers on them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from agespan.common.errors import InputError
from agespan.common.storage.paths import PathLikeOrUrl, StoragePath
from agespan.config.recipe import Recipe
from agespan.evaluation.aligner import FaceAligner
from agespan.evaluation.benchmarks import Benchmark, is_fixed_pair_source
from agespan.evaluation.breakdowns import resolve_breakdown
from agespan.evaluation.identity_overlap import IdentityTemplates
from agespan.evaluation.leakage import check_identity_leakage
from agespan.evaluation.matcher_set import MatcherSet
from agespan.evaluation.probes import add_probes, read_source_probes
from agespan.evaluation.results import EvaluationMeasurements, ScenarioResult, SharedIdentity
from agespan.evaluation.sources import FaceSource
from agespan.evaluation.verify import evaluate_verification
from agespan.manifests.face_set import FaceSet
from agespan.manifests.readers.collection import escape_path
from agespan.manifests.readers.probes import ProbeSet
from agespan.manifests.results import SkippedPath


@dataclass(frozen=True)
class EvaluationInputs:
    """The validated inputs of an evaluation, of which no photo has been read."""

    source: FaceSource | None
    """None if the source lists its pairs. It is then the first of `benchmarks`."""
    split: str
    probes: ProbeSet | None
    benchmarks: list[Benchmark]
    breakdown: list[str]
    """Normalized column names."""


def open_evaluation_inputs(
    source_location: PathLikeOrUrl,
    recipe: Recipe,
    *,
    split: str,
    probes_location: PathLikeOrUrl | None,
    benchmark_locations: Sequence[PathLikeOrUrl],
    breakdown: Sequence[str],
    output_directory: StoragePath | None,
) -> EvaluationInputs:
    """List the files of every input. Raise InputError for each mistake that is evident without reading a photo."""
    if split not in ("test", "validation"):
        raise InputError(f"The split is test or validation, not '{split}'.")
    source = None if is_fixed_pair_source(source_location) else FaceSource.from_path(source_location, recipe)
    if split != "test" and (source is None or not source.has_splits):
        raise InputError(
            f"Only a dataset, or a table with a split column, has a {split} split. {source_location} is neither."
        )
    if source is not None and output_directory is not None:
        source.check_output_outside(output_directory)
    probes = None
    if probes_location is not None:
        if source is None:
            raise InputError("--probes needs a dataset or photos to match them with, not a list of pairs.")
        probes = read_source_probes(probes_location, source)
    benchmarks = [Benchmark(source_location, recipe, aligned=recipe.photos.aligned)] if source is None else []
    benchmarks += [Benchmark(location, recipe) for location in benchmark_locations]
    tables = (table_source.read_cells() for table_source in (source, *benchmarks) if table_source is not None)
    return EvaluationInputs(source, split, probes, benchmarks, resolve_breakdown(breakdown, tables))


class EvaluationOutcome(NamedTuple):
    """The shareable measurements of an evaluation, and the private data that accompanies them."""

    measurements: EvaluationMeasurements
    shared_identities: list[SharedIdentity]
    """The training identities that may be in the source or in a benchmark."""
    skipped_paths: list[SkippedPath]

    @property
    def first_matcher_scenarios(self) -> dict[str, ScenarioResult]:
        results = self.measurements["results"]
        scenarios = {} if results is None else results["scenarios"]
        return {name: next(iter(results_by_matcher.values())) for name, results_by_matcher in scenarios.items()}


class Evaluator:
    """Measures a set of matchers on aligned inputs."""

    def __init__(
        self, inputs: EvaluationInputs, matcher_set: MatcherSet, recipe: Recipe, temporary_directory: StoragePath
    ) -> None:
        """Align the faces of `inputs` into `temporary_directory`, which must outlive every measurement.

        Raise InputError if an input is unusable, or if a matcher was certainly trained on an identity of the source.
        """
        self.inputs = inputs
        self._matcher_set = matcher_set
        self._recipe = recipe
        first_matcher = next(iter(matcher_set.matchers.values()))
        aligner = FaceAligner(recipe, first_matcher, matcher_set.runtime, temporary_directory)
        self._benchmarks = [benchmark.align_faces(aligner) for benchmark in inputs.benchmarks]
        self.faces: FaceSet | None = None
        """The faces of the source's split, or None if the source lists its pairs."""
        self.possible_leaks: list[SharedIdentity] = []
        """The training identities that may be among `faces`."""
        if inputs.source is not None:
            self.faces = _load_faces(inputs.source, inputs.split, inputs.probes, aligner)
            self.possible_leaks = _check_leakage(self.faces, inputs.source.name, matcher_set)

    def measure_matchers(self, scores_directory: StoragePath | None = None) -> EvaluationOutcome:
        """Score the source and every benchmark. With `scores_directory`, write each pair's score there."""
        matchers = self._matcher_set.matchers
        breakdown = self.inputs.breakdown
        measurements: EvaluationMeasurements = {"matchers": self._matcher_set.hashes, "results": None, "benchmarks": []}
        if self.faces is not None:
            min_quality = self._recipe.limits.quality
            measurements["results"] = evaluate_verification(
                self.faces, matchers, self._recipe.seed, min_quality, scores_directory, breakdown=breakdown
            )
        shared_identities = list(self.possible_leaks)
        for number, benchmark in enumerate(self._benchmarks, 1):
            directory = None if scores_directory is None else scores_directory / f"benchmark-{number}"
            result, benchmark_identities = benchmark.evaluate_matchers(
                matchers, self._matcher_set.training_templates, directory, breakdown=breakdown
            )
            measurements["benchmarks"].append(result)
            shared_identities += benchmark_identities
        return EvaluationOutcome(measurements, shared_identities, self._list_skipped_paths())

    def _list_skipped_paths(self) -> list[SkippedPath]:
        skip_reasons = {} if self.faces is None else self.faces.skip_reasons_by_path
        return [{"path": escape_path(path), "reason": reason} for path, reason in skip_reasons.items()]


def _load_faces(source: FaceSource, split: str, probes: ProbeSet | None, aligner: FaceAligner) -> FaceSet:
    """Return the faces of `split`. Any `probes` replace the generated images of a dataset."""
    faces = source.load_split(aligner, split)
    identity_count = len(faces.identities)
    if identity_count < 2:
        description = f"the {split} split of {source.name}" if source.has_splits else source.name
        raise InputError(f"Error rates need at least two identities, and {description} has {identity_count}.")
    if probes is None:
        return faces
    return add_probes(faces.filter_rows(lambda row: row.role == "gallery"), probes, aligner)


def _check_leakage(faces: FaceSet, source_name: str, matcher_set: MatcherSet) -> list[SharedIdentity]:
    """Return the training identities that may be among `faces`. Raise InputError if any certainly is."""
    possible_leaks = []
    for name, training_templates in matcher_set.training_templates.items():
        tested_templates = IdentityTemplates.from_faces(faces, matcher_set.matchers[name])
        suggested_fix = (
            f"Test {name} on other identities, or pass these with --benchmark to have them scored and listed."
        )
        possible_leaks += check_identity_leakage(training_templates, tested_templates, source_name, suggested_fix)
    return possible_leaks
