"""Produce the matcher of one arm: launch training, select a checkpoint, and export it to ONNX."""

from collections import Counter
from collections.abc import Generator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

from agespan.cluster.training_launcher import TrainingLauncher, TrainingTask, WorkerContext
from agespan.common import progress
from agespan.common.storage.lease import Lease
from agespan.config.models import MatcherSettings
from agespan.config.recipe import Recipe
from agespan.evaluation import leakage
from agespan.manifests.schema import ManifestRow
from agespan.manifests.shard_index import ShardIndex
from agespan.recfinetune.controls import TUNED_ARM
from agespan.recfinetune.data_splits import DataSplits, compute_training_templates
from agespan.recfinetune.driver_models import DriverModels
from agespan.recfinetune.model_selection import list_candidates, select_best_candidate
from agespan.recfinetune.results import ArmRecord, Candidate, ScoredCandidate, TrainingImageCounts
from agespan.recfinetune.run_directory import RunDirectory
from agespan.recfinetune.train import MatcherTrainingJob, train_matcher
from agespan.torch_utils.checkpoints import CheckpointStore
from agespan.weights import resolver

_LOSS_DECIMALS = 4


class _Selection(NamedTuple):
    """The result of model selection."""

    selected: Candidate
    scored_candidates: list[ScoredCandidate] | None
    """The original matcher, then each candidate. None if model selection is disabled."""


@dataclass(frozen=True, kw_only=True)
class ArmTrainer:
    """Trains the arms of one run, while the run holds `lease` on `directory`."""

    recipe: Recipe
    directory: RunDirectory
    lease: Lease
    launcher: TrainingLauncher
    models: DriverModels
    matcher_sha256: str
    """The hash of the original matcher, which each cluster node must reproduce."""
    splits: DataSplits

    def train_arm(self, arm: str, rows: Sequence[ManifestRow]) -> ArmRecord:
        """Write the matcher of `arm`, trained on `rows`, and return its record. A finished arm is not trained again."""
        if stored_record := self.directory.read_arm_record(arm):
            return stored_record
        faces = ShardIndex(rows)
        checkpoints = self.directory.get_checkpoints(arm)
        checkpoint_steps = self._list_checkpoint_steps()
        execution_path = self._launch_training(arm, faces, checkpoints) if checkpoint_steps else None
        selected, scored_candidates = self._select_candidate(checkpoints, checkpoint_steps)
        self._export_matcher(arm, checkpoints, selected)
        record: ArmRecord = {
            "people": faces.identity_count,
            "images": _count_images(rows),
            "losses": [round(loss, _LOSS_DECIMALS) for loss in checkpoints.load_losses()],
            "chosen": {"step": selected["step"], "blend": selected["blend"]},
            "candidates": scored_candidates,
            "execution": execution_path,
        }
        self.directory.finalize_arm(arm, record)
        return record

    def _list_checkpoint_steps(self) -> list[int]:
        """Return the steps whose weights may be selected: none, if model selection has too few validation pairs."""
        if uses_model_selection(self.recipe) and not self.models.load_evaluator(self.splits).can_measure_errors:
            return []
        return self.recipe.finetune.checkpoint_steps

    def _launch_training(self, arm: str, faces: ShardIndex, checkpoints: CheckpointStore) -> str | None:
        """Run the remaining training steps, and return their execution path, or None if none remained."""
        recipe = self.recipe
        job = MatcherTrainingJob(
            self.models.matcher_settings, faces, recipe.finetune, recipe.seed, checkpoints, compile=recipe.compile
        )
        task = TrainingTask(
            label="Fine-tuning the matcher" if arm == TUNED_ARM else f"Training the control {arm}",
            training_loop=partial(_train_on_worker, job, recipe.models.matcher, self.matcher_sha256),
            completed_steps=len(checkpoints.load_losses()),
            total_steps=recipe.finetune.steps,
            shard_paths=faces.shard_paths,
            rendezvous_directory=checkpoints.directory,
        )
        return self.launcher.run_training(task, self.lease)

    def _select_candidate(self, checkpoints: CheckpointStore, checkpoint_steps: list[int]) -> _Selection:
        """Select the best candidate on the validation split or, without model selection, the last step."""
        if not uses_model_selection(self.recipe):
            return _Selection({"step": self.recipe.finetune.steps, "blend": 1.0}, scored_candidates=None)
        evaluator = self.models.load_evaluator(self.splits)
        candidates = list_candidates(checkpoint_steps)
        evaluations = evaluator.evaluate_candidates(checkpoints, candidates)
        scored_candidates = list(progress.track_progress(evaluations, len(candidates), "Validating checkpoints"))
        selected = select_best_candidate(evaluator.original_candidate, scored_candidates)
        return _Selection(selected, [evaluator.original_candidate, *scored_candidates])

    def _export_matcher(self, arm: str, checkpoints: CheckpointStore, candidate: Candidate) -> None:
        """Write `candidate` as ONNX, and the templates of the identities on which it was trained."""
        evaluator = self.models.load_evaluator(self.splits)
        self.lease.check_ownership()
        matcher_path = self.directory.get_matcher_path(arm)
        evaluator.load_candidate(checkpoints, candidate).export_onnx(matcher_path)
        templates = self.splits.inherited_templates
        if candidate["step"] > 0:
            matcher = self.models.load_exported_matcher(matcher_path)
            templates = compute_training_templates(self.splits.training_faces, matcher, templates)
        if templates is not None:
            leakage.save_training_templates(matcher_path, templates)


def uses_model_selection(recipe: Recipe) -> bool:
    """Return whether `finetune.choose` applies, which requires a validation split."""
    return recipe.finetune.choose and recipe.split.validation > 0


def _train_on_worker(
    job: MatcherTrainingJob, recipe_matcher: MatcherSettings, driver_sha256: str, context: WorkerContext
) -> Generator[int, None, str | None]:
    """Run `train_matcher` in `context`. A cluster node resolves `recipe_matcher`, since it lacks the driver's files."""
    if context.is_cluster_node:
        node_matcher, node_info = resolver.resolve_matcher(recipe_matcher)
        resolver.check_same_model("matcher", node_info.sha256, driver_sha256, job.matcher.source)
        job = replace(job, matcher=node_matcher)
    job = replace(job, use_gpu=context.use_gpu, loader_count=context.loader_count)
    return (yield from train_matcher(job))


def _count_images(rows: Sequence[ManifestRow]) -> TrainingImageCounts:
    real_count = sum(row.kind == "real" for row in rows)
    generated_counts = Counter(row.is_aged for row in rows if row.kind != "real")
    return {"real": real_count, "aged": generated_counts[True], "unaged": generated_counts[False]}
