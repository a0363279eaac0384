"""The last stage of a build: run the identity jobs, then write the shards, the manifest and the reports."""

import logging
from collections.abc import Callable, Sequence
from functools import partial

from agespan.common.errors import WorkError
from agespan.common.storage.files import write_bytes
from agespan.manifests.build_state.erasure import remove_build_outputs
from agespan.manifests.build_state.sharding import (
    ShardGroup,
    plan_shard_group_moves,
    plan_shard_groups,
    stage_moved_images,
    write_manifest,
    write_shard_group,
)
from agespan.manifests.build_state.store import BuildStateStore
from agespan.manifests.dataset import SHARD_PATH_PATTERN, Dataset
from agespan.manifests.schema import SPLITS, DatasetInfo, ShardInfo
from agespan.manifests.splits import IdentityEntry
from agespan.synth.driver import image_settings
from agespan.synth.driver.build_plan import BuildPlan, ReportWriter
from agespan.synth.driver.extension import list_image_counts, list_recipe_versions
from agespan.synth.driver.job_runner import IdentityJobRunner
from agespan.synth.driver.membership import MembershipResolver
from agespan.synth.driver.regularization import RegularizationSet
from agespan.synth.jobs import JobResult, SharedJobs
from agespan.synth.results import BuildResult

log = logging.getLogger(__name__)

_MAX_REPAIR_ROUNDS = 2


class DatasetGeneration:
    """Executes one BuildPlan."""

    def __init__(
        self,
        dataset: Dataset,
        plan: BuildPlan,
        membership: MembershipResolver,
        regularization: RegularizationSet,
        cached_datasets: Sequence[Dataset],
        shared_jobs: Sequence[SharedJobs] = (),
    ) -> None:
        self._dataset = dataset
        self._plan = plan
        self._membership = membership
        self._regularization = regularization
        self._cached_datasets = cached_datasets
        self._shared_jobs = shared_jobs
        self._store = BuildStateStore(dataset)
        self._models = plan.models
        self._executor = plan.models.executor
        self._job_planner = plan.job_planner
        self._status_tracker = plan.status_tracker
        self._is_prepared = False

    def prepare_shared_jobs(self) -> SharedJobs:
        """See DatasetBuilder.prepare_shared_jobs."""
        runner = self._start_generation(early_stopping=False)
        if runner.pending_identities:
            self._prepare_jobs()
        else:
            self._status_tracker.is_finished = self._dataset.read_info().complete
        jobs = [self._job_planner.create_job(entry) for entry in runner.pending_identities]
        return SharedJobs(self._dataset, self._models.workers.setup, jobs)

    def generate_dataset(self, write_report: ReportWriter, *, early_stopping: bool) -> BuildResult:
        """See DatasetBuilder.generate_dataset."""
        runner = self._start_generation(early_stopping=early_stopping)
        self._run_jobs(runner, runner.pending_identities, is_repair=False)
        self._write_source_tables()
        shard_groups, shards = self._write_shards(runner)
        info = self._write_manifest(shard_groups, shards)
        info = self._add_metrics(info)
        report = self._executor.run_task(
            "Writing the report",
            write_report,
            self._dataset,
            info,
            self._plan.skip_reasons_by_path,
            self._regularization.read_labelled_ages(),
            runner.similarity_monitor.describe_low_similarity(),
        )

        self._plan.lease.check_ownership()
        self._store.clear_staging()
        self._dataset.write_info(info)
        self._status_tracker.is_finished = True
        return {
            **report,
            "layout": self._membership.collection.layout,
            "built": len(runner.built_identities),
            "resumed": len(runner.resumed_identities),
            "failed": self._status_tracker.failed_identities,
            **self._membership.describe_changes(),
            "seconds": {"command": self._executor.get_stage_seconds(), "person": runner.get_mean_stage_seconds()},
            "execution": runner.get_execution_counts(),
        }

    def _start_generation(self, *, early_stopping: bool) -> IdentityJobRunner:
        """Remove a stored build that this one replaces, and return the runner of the jobs."""
        if self._plan.replaces_stored_build:
            self._remove_stored_build()
        return self._create_job_runner(early_stopping=early_stopping)

    def _remove_stored_build(self) -> None:
        """Rewrite `dataset.json` last, so that an interrupted replacement is still refused without `overwrite`."""
        self._models.load_models()  # A model that cannot be loaded must leave the stored dataset intact.
        self._plan.lease.check_ownership()
        remove_build_outputs(self._dataset)
        self._membership.release_identity_numbers()
        self._status_tracker.discard_history()
        self._dataset.write_info(self._models.dataset_info)

    def _create_job_runner(self, *, early_stopping: bool) -> IdentityJobRunner:
        """Return a runner that knows the finished identities, and record those whose photos could not be read."""
        for entry in self._membership.retired_identities:
            self._status_tracker.job_summaries.pop(entry.identity, None)
        runner = IdentityJobRunner(
            self._job_planner, self._store, self._models.workers, self._status_tracker, early_stopping=early_stopping
        )
        entries = self._job_planner.identities
        read_errors = self._plan.read_errors_by_name
        identities_by_name = {entry.name: entry.identity for entry in entries if entry.name in read_errors}
        for name, reason in read_errors.items():
            self._status_tracker.record_failure(identities_by_name.get(name), name, reason)
        if runner.resumed_identities:
            log.info("%d of %d identities are already built.", len(runner.resumed_identities), len(entries))
        return runner

    def _run_jobs(self, runner: IdentityJobRunner, entries: Sequence[IdentityEntry], *, is_repair: bool) -> None:
        if not entries:
            return
        self._prepare_jobs()
        task: Callable[..., list[JobResult]] = self._models.tasks.build_identities
        if self._shared_jobs:
            task = partial(task, shared_jobs=self._shared_jobs)
        runner.run_jobs(entries, task, is_repair=is_repair)
        self._status_tracker.save_status()

    def _prepare_jobs(self) -> None:
        """Load the models and the regularization set, and only then mark the dataset as unfinished."""
        if self._is_prepared:
            return
        self._is_prepared = True
        self._models.load_models()
        # An extension keeps the regularization set of the first recipe.
        initial_info, *_ = list_recipe_versions(self._models.dataset_info)
        self._regularization.prepare_latents(
            image_settings.get_dataset_image_settings(initial_info),
            self._cached_datasets,
            partial(self._models.workers.map_or_raise, "Regularization set", self._models.tasks.prepare_regularization),
        )
        self._regularization.check_no_subject_faces(self._job_planner.detections_by_name)
        self._plan.lease.check_ownership()
        self._dataset.write_info(self._models.dataset_info)
        self._write_identities_and_recipe()

    def _write_identities_and_recipe(self) -> None:
        self._membership.save_identities()
        write_bytes(self._dataset.recipe_path, self._job_planner.recipe.to_yaml().encode())

    def _write_source_tables(self) -> None:
        """Rewrite the private tables, since photos may move and extra columns change without changing any job."""
        self._plan.lease.check_ownership()
        self._write_identities_and_recipe()
        planner = self._job_planner
        outlier_paths = {
            path for detections in planner.detections_by_name.values() for path in detections.outlier_paths
        }
        self._store.write_photo_index(planner.iter_photo_keys(), self._plan.skip_reasons_by_path, outlier_paths)
        columns_by_path = self._membership.collection.extra_columns_by_path
        photo_keys = planner.iter_photo_keys() if columns_by_path else ()
        self._store.write_extra_columns(
            {key: columns_by_path[path] for path, key in photo_keys if path in columns_by_path}
        )

    def _write_shards(self, runner: IdentityJobRunner) -> tuple[list[ShardGroup], dict[str, ShardInfo]]:
        """Write every shard group, and repeat the job of any identity whose staged images are missing."""
        entries = [*self._job_planner.identities, *self._membership.placeholders]
        *earlier_image_counts, image_counts = list_image_counts(self._models.dataset_info)
        write_group = partial(write_shard_group, self._dataset)
        shards: dict[str, ShardInfo] = {}
        written_group_names: set[str] = set()
        for repair_round in range(_MAX_REPAIR_ROUNDS + 1):
            summaries = self._status_tracker.job_summaries
            digests = {identity: summary.rows_digest for identity, summary in summaries.items()}
            groups = plan_shard_groups(entries, digests, image_counts)
            if earlier_image_counts and not repair_round:
                self._stage_moved_images(
                    groups, [plan_shard_groups(entries, digests, counts) for counts in earlier_image_counts]
                )
            pending_groups = [group for group in groups if group.name not in written_group_names]
            missing_identities: set[int] = set()
            for group, result in self._executor.map_tasks("Packing shards", write_group, pending_groups):
                shards |= result.shards
                missing_identities.update(result.missing_identities)
                if not result.missing_identities:
                    written_group_names.add(group.name)
            if not missing_identities:
                return groups, shards

            readable_entries = self._job_planner.iter_identities_with_detections()
            repairable_entries = [entry for entry in readable_entries if entry.identity in missing_identities]
            if len(repairable_entries) < len(missing_identities) or repair_round == _MAX_REPAIR_ROUNDS:
                break
            log.warning("%d identities lost images, and are built again.", len(repairable_entries))
            self._run_jobs(runner, repairable_entries, is_repair=True)
        raise WorkError(
            f"The images of {len(missing_identities)} identities are lost, and cannot be made again now. "
            "Repeat the command."
        )

    def _stage_moved_images(self, groups: list[ShardGroup], earlier_plans: list[list[ShardGroup]]) -> None:
        """Stage the images of the identities that an extension moves, since it makes shard groups smaller."""
        if self._dataset.read_info().earlier_recipes != self._models.dataset_info.earlier_recipes:
            self._prepare_jobs()  # No job ran, and `forget` reads the shard groups from `dataset.json`.
        if moves := plan_shard_group_moves(groups, earlier_plans):
            self._executor.map_tasks("Packing shards", partial(stage_moved_images, self._dataset), moves)

    def _write_manifest(self, groups: list[ShardGroup], shards: dict[str, ShardInfo]) -> DatasetInfo:
        """Remove stale shards, write the manifest, and return the `dataset.json` with the hashes of both."""
        self._plan.lease.check_ownership()
        for path in self._dataset.list_shard_files() - shards.keys():
            if SHARD_PATH_PATTERN.fullmatch(path):
                (self._dataset.root / path).unlink()
        identities_by_split = {
            split: [identity for group in groups if group.split == split for identity in group.digests_by_identity]
            for split in SPLITS
        }
        fields = {
            "complete": True,
            "shards": dict(sorted(shards.items())),
            "identities": identities_by_split,
            "manifest_sha256": self._executor.run_task("Writing the manifest", write_manifest, self._dataset, groups),
        }
        return self._models.dataset_info.model_copy(update=fields).with_seal()

    def _add_metrics(self, info: DatasetInfo) -> DatasetInfo:
        """Return `info` with dataset metrics. Stored ones are reused until the images or a model change."""
        if self._dataset.info_path.exists():
            stored = self._dataset.read_info()
            has_same_models = all(stored.models.get(role) == model for role, model in info.models.items())
            if stored.measures and stored.manifest_sha256 == info.manifest_sha256 and has_same_models:
                return info.model_copy(update={"measures": stored.measures, "models": stored.models})
        [metrics] = self._models.workers.map_or_raise("Measuring", self._models.tasks.compute_dataset_metrics, [None])
        return info.model_copy(update={"measures": metrics})
