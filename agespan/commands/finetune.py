"""`agespan finetune`: fine-tune a matcher and its controls, and measure them on held-out identities."""

from collections.abc import Sequence
from itertools import chain

from agespan.common.errors import InputError
from agespan.common.storage.files import resolve_output_directory
from agespan.common.storage.paths import PathLikeOrUrl, StoragePath
from agespan.config.recipe import Overrides, Recipe
from agespan.evaluation.benchmarks import Benchmark
from agespan.evaluation.breakdowns import resolve_breakdown
from agespan.evaluation.sources import FaceSource, check_model_specified, load_source_recipe
from agespan.recfinetune.experiment import FinetuneExperiment
from agespan.recfinetune.results import FinetuneResult
from agespan.recfinetune.run_request import RunRequest
from agespan.reports.finetune_report import write_finetune_report


def finetune(
    source: PathLikeOrUrl,
    out: PathLikeOrUrl,
    *,
    add: Sequence[PathLikeOrUrl] = (),
    benchmarks: Sequence[PathLikeOrUrl] = (),
    controls: bool = False,
    breakdown: Sequence[str] = (),
    recipe: PathLikeOrUrl | None = None,
    overrides: Overrides | None = None,
    overwrite: bool = False,
) -> FinetuneResult:
    """Fine-tune the recipe's matcher, and report its error rates before and after.

    Repeating the call resumes an interrupted run, or returns the result of a finished one.

    Args:
        source: A dataset or a photo collection. It provides the training, validation and test identities.
        out: The directory or URL that receives `matcher.onnx`, `report.json` and `report.html`.
        add: Further datasets or photo collections to train on.
        benchmarks: Real benchmarks to evaluate on: `.bin` verification sets, pair lists, collections or datasets.
        controls: Whether to also train control matchers without aged images, to isolate the effect of ageing.
        breakdown: The table columns by which to break down the error rates. Their values appear in the report.
        recipe: A preset name or a YAML file. The default is the dataset's recipe, or `paper` for a collection.
        overrides: Recipe values by dotted key, such as `{"finetune.steps": 600}`.
        overwrite: Whether to replace a run in `out` that has other data, settings or options.

    Returns:
        The content of `report.json`, with the paths `matcher` and `report`, the training identities that may also be
        in a test set (`shared_people`), and the photos that were `skipped`.

    Raises:
        InputError: An input, a model or the recipe is invalid, a held-out identity is in the training data, or `out`
            holds other files or another run.
        WorkError: The loss is not finite, or a training worker or the storage fails.
    """
    loaded_recipe = load_source_recipe(source, recipe, overrides)
    check_model_specified(loaded_recipe, "matcher")
    primary_source = FaceSource.from_path(source, loaded_recipe)
    additional_sources = [FaceSource.from_path(path, loaded_recipe, is_additional=True) for path in add]
    face_sources = [primary_source, *additional_sources]
    primary_source.check_split(loaded_recipe)
    if controls and not any(face_source.dataset for face_source in face_sources):
        raise InputError(
            "--controls measures the effect of aged images, but a photo collection has none. --add a dataset."
        )
    loaded_benchmarks = [Benchmark(path, loaded_recipe) for path in benchmarks]
    benchmark_cells = (benchmark.read_cells() for benchmark in loaded_benchmarks)
    columns = resolve_breakdown(breakdown, chain([primary_source.read_cells()], benchmark_cells))

    experiment = create_experiment(resolve_output_directory(out), loaded_recipe, overwrite=overwrite)
    request = RunRequest(face_sources, loaded_benchmarks, include_controls=controls, breakdown=columns)
    return experiment.run_experiment(request)


def create_experiment(
    output_directory: StoragePath, recipe: Recipe, *, resuming: bool = False, overwrite: bool = False
) -> FinetuneExperiment:
    """Return a `FinetuneExperiment` that writes the standard report. Its constructor describes the checks it makes."""
    return FinetuneExperiment(output_directory, recipe, write_finetune_report, resuming=resuming, overwrite=overwrite)
