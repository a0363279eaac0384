"""`agespan evaluate`: measure the error rates of matchers on a dataset, real photos or benchmarks."""

from collections.abc import Sequence
from typing import Literal

from agespan.common.errors import InputError
from agespan.common.signals import create_temporary_directory
from agespan.common.storage.files import resolve_output_directory
from agespan.common.storage.paths import PathLikeOrUrl, resolve_path
from agespan.config.arguments import get_recipe_arguments
from agespan.config.recipe import Overrides, Recipe
from agespan.evaluation.evaluator import Evaluator, open_evaluation_inputs
from agespan.evaluation.matcher_set import MatcherSpec, load_matchers, normalize_matcher_spec
from agespan.evaluation.output_directory import EvaluationDirectory
from agespan.evaluation.results import EvaluationMeasurements, EvaluationReport, EvaluationResult
from agespan.evaluation.sources import load_source_recipe
from agespan.reports import limitations
from agespan.reports.summary import list_model_bias_notes


def evaluate(
    source: PathLikeOrUrl,
    *,
    matchers: Sequence[MatcherSpec] = (),
    probes: PathLikeOrUrl | None = None,
    benchmarks: Sequence[PathLikeOrUrl] = (),
    split: Literal["test", "validation"] = "test",
    out: PathLikeOrUrl | None = None,
    scores: bool = False,
    breakdown: Sequence[str] = (),
    recipe: PathLikeOrUrl | None = None,
    overrides: Overrides | None = None,
    overwrite: bool = False,
) -> EvaluationResult:
    """Measure the verification error rates of one or more matchers, without training.

    Args:
        source: A dataset, a photo collection, a .bin verification set or a pair list.
        matchers: Values of the recipe key `models.matcher`, each of which is compared with those before it.
            Defaults to the recipe's matcher.
        probes: Another age editor's output, to match against the real photos of `source`.
        benchmarks: Further inputs of the same kinds as `source`. Only their real photos are scored.
        split: The split of a dataset, or of a table with a split column.
        out: The directory for `evaluation.html` and `evaluation.json`. Without it, nothing is written.
        scores: Also write every pair's score under `out`, in files that `metrics` reads.
        breakdown: The table columns by which the rates are also reported.
        recipe: A preset or a recipe file. Defaults to a dataset's recipe, and otherwise to `paper`.
        overrides: Recipe values by dotted key, such as `{"photos.aligned": True}`.
        overwrite: Replace results in `out` that this command line did not write.

    Returns:
        `results` for `source`, `benchmarks`, `scenarios` with the first matcher's rates, `notes`, and the page's path
        as `report`. `shared_people` and `skipped` have names and paths, so they are not written to `out`.

    Raises:
        InputError: An input or a model is unusable, a matcher was trained on an identity of `source`, or `out` may
            not be written.
    """
    settings = load_source_recipe(source, recipe, overrides)
    root = None if out is None else resolve_output_directory(out)
    if scores and root is None:
        raise InputError("--scores needs an output directory: add --out.")
    inputs = open_evaluation_inputs(
        source,
        settings,
        split=split,
        probes_location=probes,
        benchmark_locations=benchmarks,
        breakdown=breakdown,
        output_directory=root,
    )
    output = None
    if root is not None:
        arguments = {
            "source": resolve_path(source),
            "matchers": [normalize_matcher_spec(spec) for spec in matchers],
            "probes": None if probes is None else resolve_path(probes),
            "benchmarks": [resolve_path(location) for location in benchmarks],
            "split": split,
            **get_recipe_arguments(recipe, overrides),
        }
        output = EvaluationDirectory(
            root, arguments, write_scores=scores, breakdown=inputs.breakdown, overwrite=overwrite
        )
        output.check_conflicts()
    matcher_set = load_matchers(matchers, settings)

    with create_temporary_directory("agespan-faces-") as temporary_directory:
        evaluator = Evaluator(inputs, matcher_set, settings, temporary_directory)
        scores_directory = output.begin_writing(lambda: evaluator.measure_matchers().measurements) if output else None
        outcome = evaluator.measure_matchers(scores_directory)
    notes = _list_source_notes(evaluator, outcome.measurements, settings)
    notes += limitations.list_benchmark_limitations(outcome.measurements["benchmarks"])
    report: EvaluationReport = {**outcome.measurements, "notes": notes, "scenarios": outcome.first_matcher_scenarios}
    page = None
    if output is not None:
        from agespan.reports.matcher_pages import write_evaluation_page  # It imports matplotlib.

        page = str(output.write_report(report, write_evaluation_page))
    return {**report, "report": page, "shared_people": outcome.shared_identities, "skipped": outcome.skipped_paths}


def _list_source_notes(evaluator: Evaluator, measurements: EvaluationMeasurements, recipe: Recipe) -> list[str]:
    """Return the limitations of the results on the source. One that lists its pairs has those of a benchmark."""
    source = evaluator.inputs.source
    if source is None or evaluator.faces is None or measurements["results"] is None:
        return []
    notes = limitations.list_verification_limitations(measurements["results"], len(evaluator.possible_leaks))
    if evaluator.inputs.probes is not None:
        return notes + limitations.list_editor_limitations(
            evaluator.faces, recipe.limits.no_copy, is_gallery_held_out=source.dataset is not None
        )
    if source.dataset is None:
        return notes
    info = source.dataset.read_info()
    if info.drawn:
        notes.insert(0, limitations.DEMO_DATA_NOTICE)
    bias_notes = (note for sha256 in measurements["matchers"].values() for note in list_model_bias_notes(info, sha256))
    return notes + list(dict.fromkeys(bias_notes))
