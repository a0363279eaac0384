"""Run the audit checks that need models: those on the faces, and the search for identities shared with a benchmark."""

from collections.abc import Iterator, Sequence

from agespan.biometrics.age import AgeEstimator
from agespan.biometrics.detect import Detector
from agespan.biometrics.embed import Matcher
from agespan.biometrics.runtime import InferenceRuntime
from agespan.common import progress
from agespan.common.grouping import group_by
from agespan.common.signals import create_temporary_directory
from agespan.common.storage.paths import PathLikeOrUrl
from agespan.config.recipe import Overrides, Recipe
from agespan.config.synthesis import SampleSettings
from agespan.evaluation.aligner import FaceAligner
from agespan.evaluation.benchmarks import Benchmark
from agespan.evaluation.face_checks import AuditModels, FaceAudit
from agespan.evaluation.identity_overlap import IdentityTemplates, find_shared_identities
from agespan.evaluation.runtime import create_evaluation_runtime
from agespan.evaluation.sources import check_model_specified, load_source_recipe
from agespan.manifests.audit.findings import AuditCheck, format_identity_label
from agespan.manifests.audit.results import AuditFinding
from agespan.manifests.build_state.store import BuildStateStore
from agespan.manifests.dataset import Dataset
from agespan.manifests.face_set import FaceSet
from agespan.manifests.schema import ManifestRow
from agespan.weights import resolver


def audit_faces(
    dataset: Dataset,
    deep: bool,
    against: Sequence[PathLikeOrUrl],
    recipe_source: PathLikeOrUrl | None,
    overrides: Overrides | None,
) -> list[AuditFinding]:
    """Check every image if `deep` is true, and search each benchmark in `against` for the dataset's identities.

    `recipe_source` and `overrides` select the models. By default they are those that built `dataset`.
    """
    recipe = load_source_recipe(dataset.root, recipe_source, overrides)
    check_model_specified(recipe, "matcher")
    check_model_specified(recipe, "detector")
    if deep:
        check_model_specified(recipe, "age")
    benchmarks = [Benchmark(location, recipe) for location in against]
    runtime = create_evaluation_runtime(recipe)
    matcher_settings, _ = resolver.resolve_matcher(recipe.models.matcher)
    matcher = Matcher(matcher_settings, runtime)
    findings = _audit_images(dataset, recipe, matcher, runtime) if deep else []
    if benchmarks:
        findings += _audit_benchmark_overlap(dataset, benchmarks, recipe, matcher, runtime)
    return findings


def _audit_images(dataset: Dataset, recipe: Recipe, matcher: Matcher, runtime: InferenceRuntime) -> list[AuditFinding]:
    models = AuditModels(
        detector=Detector(resolver.resolve_onnx_settings("detector", recipe.models.detector), runtime),
        matcher=matcher,
        age_estimator=AgeEstimator(resolver.resolve_onnx_settings("age", recipe.models.age), runtime),
        age_settings=recipe.models.age,
        min_similarity=recipe.limits.similarity,
        max_resemblance=recipe.limits.no_copy,
        min_sex_confidence=recipe.limits.sex,
    )
    audit = FaceAudit(dataset, models, BuildStateStore(dataset).read_identity_names())
    shard_groups = dataset.read_rows_by_shard_group(include_real=dataset.has_real_photos).values()
    for rows in progress.track_progress(shard_groups, len(shard_groups), "Examining shards"):
        audit.audit_shard_group(rows)
    sample_settings = SampleSettings.model_validate(dataset.read_info().recipe["sample"])
    return list(audit.iter_findings(sample_settings.targets))


def _audit_benchmark_overlap(
    dataset: Dataset, benchmarks: Sequence[Benchmark], recipe: Recipe, matcher: Matcher, runtime: InferenceRuntime
) -> list[AuditFinding]:
    faces = FaceSet.from_dataset(dataset)
    dataset_templates = IdentityTemplates.from_faces(faces, matcher)
    findings: list[AuditFinding] = []
    with create_temporary_directory("agespan-faces-") as temporary_directory:
        aligner = FaceAligner(recipe, matcher, runtime, temporary_directory)
        for benchmark in benchmarks:
            benchmark_templates = benchmark.align_faces(aligner).compute_identity_templates(matcher)
            findings += _iter_overlap_findings(faces, dataset_templates, benchmark.name, benchmark_templates)
    return findings


def _iter_overlap_findings(
    faces: FaceSet, dataset_templates: IdentityTemplates, benchmark_name: str, benchmark_templates: IdentityTemplates
) -> Iterator[AuditFinding]:
    """Yield one finding for the training identities that are in the benchmark, and one for the held-out identities.

    Only a training identity that matches by more than its name is an error: it biases the benchmark's result, while
    a held-out identity is merely counted twice.
    """
    rows_by_identity = group_by(faces.rows, lambda row: row.identity)
    identities = faces.identities
    matches = {
        identities[match.first_index]: match for match in find_shared_identities(dataset_templates, benchmark_templates)
    }

    def describe_match(identity: int) -> str:
        match = matches[identity]
        alias = benchmark_templates.names[match.second_index] or "an image"
        return f"{format_identity_label(identity, faces.names_by_identity)} as {alias}, by {match.evidence}"

    suggested_fix = f"Remove them with 'agespan forget', or from {benchmark_name}."
    groups = group_by(matches, lambda identity: rows_by_identity[identity][0].split == "train")
    for is_training, shared_identities in groups.items():
        is_error = is_training and any(matches[identity].evidence != "name" for identity in shared_identities)
        check = AuditCheck("against", suggested_fix, "error" if is_error else "warning")
        description = f"{'Training' if is_training else 'Held-out'} identities are also in {benchmark_name}"
        labels = [describe_match(identity) for identity in shared_identities]
        keys = (_select_example_key(rows_by_identity[identity]) for identity in shared_identities)
        yield from check.report_items(description, labels, keys)


def _select_example_key(rows: Sequence[ManifestRow]) -> str:
    """Return the key of the first row with an image, or else of the first row."""
    return next((row.key for row in rows if row.shard), rows[0].key)
