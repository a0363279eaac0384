"""`agespan run`: build a dataset, audit it, and fine-tune a matcher on it."""

from collections.abc import Sequence
from contextlib import ExitStack
from typing import TypedDict

from agespan.commands.audit import audit
from agespan.common.errors import WorkError
from agespan.common.storage.files import resolve_output_directory
from agespan.common.storage.paths import PathLikeOrUrl, StoragePath
from agespan.config.recipe import Overrides, Recipe, load_recipe
from agespan.manifests.audit.results import AuditResult
from agespan.recfinetune.controls import check_training_identity_count
from agespan.recfinetune.results import FinetuneResult
from agespan.reports.build_report import write_build_report
from agespan.synth.driver.builder import DatasetBuilder
from agespan.synth.results import BuildResult


class RunResult(TypedDict):
    """The result of `agespan.run` and `agespan.demo`."""

    build: BuildResult
    audit: AuditResult
    finetune: FinetuneResult


def run(
    photos: PathLikeOrUrl,
    out: PathLikeOrUrl,
    *,
    breakdown: Sequence[str] = (),
    recipe: PathLikeOrUrl = "paper",
    overrides: Overrides | None = None,
    overwrite: bool = False,
) -> RunResult:
    """Build `out/dataset`, audit it, and fine-tune a matcher in `out/finetune`. Repeating the call resumes it.

    Args:
        photos: The directory, table or RecordIO file of the photo collection.
        out: The output directory or URL.
        breakdown: Columns of the photo table by which to break error rates down. Their values appear in the report.
        recipe: A preset's name, or a YAML file.
        overrides: Recipe values by dotted key, such as `{"sample.keep": 2}`.
        overwrite: Replace the results of a different command line.

    Returns:
        The results of `build`, `audit` and `finetune`, under those keys.

    Raises:
        InputError: The photos, the recipe, a model or `out` cannot be used.
        WorkError: A stage stopped, or the dataset has no image to train on. Finished work is kept.
    """
    output_directory = resolve_output_directory(out)
    loaded_recipe = load_recipe(recipe, overrides)
    return run_recipe(photos, output_directory, loaded_recipe, breakdown=breakdown, overwrite=overwrite)


def run_recipe(
    photos: PathLikeOrUrl,
    output_directory: StoragePath,
    recipe: Recipe,
    *,
    is_demo: bool = False,
    breakdown: Sequence[str] = (),
    overwrite: bool = False,
) -> RunResult:
    """Do the work of `run` with a loaded `recipe`. With `is_demo`, the dataset is marked as made from drawings."""
    dataset_directory = resolve_output_directory(output_directory / "dataset")
    with ExitStack() as cleanup:
        builder = DatasetBuilder(photos, dataset_directory, recipe, cleanup, is_demo=is_demo, overwrite=overwrite)
        models = builder.resolve_models()
        # These import torch, for which the errors above need not wait.
        from agespan.commands.finetune import create_experiment
        from agespan.evaluation.breakdowns import resolve_breakdown
        from agespan.evaluation.sources import FaceSource

        # Whatever would stop fine-tuning is checked before the build trains.
        breakdown_columns = resolve_breakdown(breakdown, [builder.collection.extra_columns_by_path])
        experiment = create_experiment(
            resolve_output_directory(output_directory / "finetune"),
            recipe,
            resuming=builder.dataset.status_path.exists(),
            overwrite=overwrite,
        )
        experiment.check_replaceable(dataset_directory)
        plan = builder.plan_jobs(models)
        check_training_identity_count(sum(entry.split == "train" for entry in plan.job_planner.identities))

        build_result = builder.generate_dataset(plan, write_build_report)
        _check_has_images(build_result)
        audit_result = models.executor.run_task("Auditing", audit, dataset_directory)
        if not audit_result["ok"]:
            raise WorkError(f"The dataset fails its audit. {audit_result['findings'][0]['message']}")
        plan.stop_workers(next_stage="Fine-tuning")
        finetune_result = experiment.update_experiment(FaceSource(builder.dataset), breakdown_columns)
    return {"build": build_result, "audit": audit_result, "finetune": finetune_result}


def _check_has_images(result: BuildResult) -> None:
    """Raise WorkError if the build kept no generated image."""
    if result["images"]["kept"]:
        return
    cause = f"every job failed ({result['failed'][0]['reason']})" if result["failed"] else "every image was rejected"
    raise WorkError(f"There are no aged faces to fine-tune on: {cause}. See {result['report']}")
