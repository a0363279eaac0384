"""The stages of a build."""

import logging
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial

from agespan.cluster.executor import Executor, ModelWorkers
from agespan.cluster.node_check import NodeCheck
from agespan.common.errors import InputError
from agespan.common.storage.files import wrap_storage_errors
from agespan.common.storage.lease import Lease, acquire_lease
from agespan.common.storage.output_guard import check_inputs_outside
from agespan.common.storage.paths import PathLikeOrUrl, StoragePath, is_subpath
from agespan.config.recipe import Recipe
from agespan.manifests.build_state.detections import IdentityDetections
from agespan.manifests.dataset import Dataset
from agespan.manifests.formats.recordio import strip_record_offset
from agespan.manifests.readers.collection import PhotoCollection
from agespan.manifests.readers.layouts import LAYOUTS
from agespan.manifests.schema import DatasetInfo, ModelInfo
from agespan.manifests.splits import IdentityEntry
from agespan.synth.backends.registry import get_backend_spec, resolve_build_models
from agespan.synth.driver import image_settings
from agespan.synth.driver.build_plan import BuildPlan, BuildTasks, ReportWriter, ResolvedModels
from agespan.synth.driver.estimate import estimate_build
from agespan.synth.driver.extension import RecipeHistory
from agespan.synth.driver.generation import DatasetGeneration
from agespan.synth.driver.job_planner import JobPlanner
from agespan.synth.driver.membership import MembershipResolver
from agespan.synth.driver.placement import get_cpu_worker_memory_bytes
from agespan.synth.driver.preprocessing import create_photo_check_job, detect_collection_faces
from agespan.synth.driver.recipe_resolution import resolve_recipe
from agespan.synth.driver.regularization import RegularizationSet
from agespan.synth.driver.selection import read_unfiltered_collection
from agespan.synth.driver.status_tracker import StatusTracker
from agespan.synth.jobs import SharedJobs
from agespan.synth.results import BuildEstimate, BuildResult
from agespan.synth.worker import tasks as worker_tasks
from agespan.synth.worker.factory import WorkerFactory
from agespan.torch_utils.device_selection import count_local_gpus
from agespan.weights import resolver
from agespan.weights.downloads import UNKNOWN_TERMS

log = logging.getLogger(__name__)

_NODE_CHECK_PHOTO_COUNT = 8
_LOGGED_SKIP_REASON_COUNT = 4


class DatasetBuilder:
    """Builds, resumes or extends a dataset in three stages: `resolve_models`, `plan_jobs` and `generate_dataset`.

    Each stage takes the result of the one before. Only the last one trains, or changes a stored image.
    """

    def __init__(
        self,
        photos: PathLikeOrUrl | PhotoCollection,
        output_directory: StoragePath,
        recipe: Recipe,
        cleanup: ExitStack,
        *,
        is_demo: bool = False,
        overwrite: bool = False,
        tasks: BuildTasks = worker_tasks,
    ) -> None:
        """List `photos`, and raise InputError for whatever file names and the recipe show to be wrong.

        The workers and the lease on `output_directory` are released when `cleanup` closes.
        """
        self.dataset = Dataset(output_directory)
        self._requested_recipe = recipe
        self.recipe = recipe
        """The requested recipe, with the values that it adopts from the stored dataset."""
        self._spec = get_backend_spec(recipe.engine)
        self._cleanup = cleanup
        self._overwrite = overwrite
        self._tasks = tasks

        collection = photos if isinstance(photos, PhotoCollection) else read_unfiltered_collection(photos, recipe)
        if is_subpath(output_directory, collection.root):
            raise InputError(
                f"{output_directory} lies inside the directory of photos, where it would be read as an identity."
            )
        self._spec.get_model_sources(recipe)  # It refuses an engine that lacks its model.
        resolver.check_local_sources(recipe)
        if overwrite:
            check_inputs_outside([collection.root], [self.dataset.private_directory])

        self._info_without_models = DatasetInfo(
            recipe={}, models={}, drawn=is_demo, terms=LAYOUTS[collection.layout].terms
        )
        history = resolve_recipe(self.dataset, recipe, overwrite=overwrite)
        self._set_recipe(history or RecipeHistory(recipe, []))
        self._membership = MembershipResolver(
            self.dataset, collection, recipe, overwrite=overwrite, is_replaced=history is None
        )
        self._membership.check_selection()
        if recipe.split.protocol == "largest_group" and not self.collection.ages_by_path:
            raise InputError(f"split.protocol largest_group needs ages, and no photo in {collection.root} has one.")
        self._regularization = RegularizationSet(self.recipe, self.dataset)

    @property
    def collection(self) -> PhotoCollection:
        """The photos of the selected identities."""
        return self._membership.collection

    def estimate_work(self) -> BuildEstimate:
        """Estimate the build as if every photo had a face. It loads no model and writes nothing."""
        identities = self._membership.predict_identities()
        excluded_identities = self._membership.list_excluded_identities()
        return estimate_build(
            self.recipe, self._info_without_models, self.collection, identities, excluded_identities, self.dataset
        )

    def resolve_models(self) -> ResolvedModels:
        """Plan the workers, then download and hash the models. No worker starts yet."""
        recipe = self.recipe
        self._spec.is_full_size(recipe)  # It refuses an unreadable local generator, before any wait for GPU nodes.
        executor = Executor(
            recipe.hardware,
            self._cleanup,
            max_workers=max(len(self.collection.paths_by_name), len(self._regularization.age_groups)),
            count_local_gpus=partial(count_local_gpus, recipe.device),
            get_cpu_memory_bytes=partial(get_cpu_worker_memory_bytes, recipe),
            resuming=self.dataset.status_path.exists(),
        )
        models = self._resolve_recipe_models(executor)
        is_adopted = self._info_without_models.earlier_recipes or self.recipe != self._requested_recipe
        if is_adopted and self._overwrite and self._check_replacement(models.dataset_info):
            # A model's content differs, and a replacement does not adopt the stored settings.
            self._set_recipe(RecipeHistory(self._requested_recipe, []))
            self._regularization = RegularizationSet(self.recipe, self.dataset)
            return self._resolve_recipe_models(executor)
        return models

    def _resolve_recipe_models(self, executor: Executor) -> ResolvedModels:
        recipe = self.recipe
        regularization_hash = self._regularization.validate_and_hash_photos(self.collection, executor)
        models = resolve_build_models(recipe)
        target_ages = [target.age for target in recipe.sample.targets if target.age]
        self._spec.check_target_ages(models, target_ages, "sample.ages" if recipe.sample.ages else "sample.groups")

        model_infos = {role: model.get_resumable_info(self.dataset.info_path) for role, model in models.items()}
        if regularization_hash:
            model_infos["regularization"] = ModelInfo(
                source=resolver.LOCAL_SOURCE, sha256=regularization_hash, terms=UNKNOWN_TERMS
            )
        worker_factory = WorkerFactory(
            self._tasks.start_worker,
            recipe,
            self.dataset,
            models,
            use_gpu=bool(executor.placement.resource_request.gpus),
            thread_count=executor.placement.thread_count,
            is_local=executor.is_local,
        )
        dataset_info = self._info_without_models.model_copy(update={"models": model_infos})
        return ResolvedModels(models, dataset_info, ModelWorkers(executor, worker_factory), self._tasks)

    def plan_jobs(self, models: ResolvedModels) -> BuildPlan:
        """Acquire the dataset's lease, detect the faces, and number and split the identities that have any."""
        self._cleanup.enter_context(wrap_storage_errors())
        lease = self._cleanup.enter_context(acquire_lease(self.dataset.root))
        is_replaced = self._check_replacement(models.dataset_info)
        self._membership.reload_state(is_replaced=is_replaced)
        status_tracker = self._start_status_tracking(lease, models.executor)

        self.collection.log_summary()
        build_fingerprints = image_settings.compute_build_fingerprints(models.dataset_info)
        detections, read_errors = detect_collection_faces(
            self.collection,
            status_tracker.detection_journal,
            build_fingerprints[0],  # An extension changes no detection.
            partial(models.workers.map_jobs, "Reading photos", self._tasks.detect_identity_faces),
            self._membership.is_forgotten,
        )
        detections = self._membership.remove_forgotten_faces(detections)
        self._log_skipped_files(detections)
        self._check_new_photos(detections, models.workers)

        job_planner = JobPlanner([], detections, self.collection.ages_by_path, self.recipe, build_fingerprints)

        def is_built(entry: IdentityEntry) -> bool:
            summary = status_tracker.job_summaries.get(entry.identity)
            return summary is not None and job_planner.has_same_photos(entry, summary.fingerprint)

        identities = self._membership.resolve_identities(detections, read_errors, is_built)
        job_planner = replace(job_planner, identities=identities)
        self._spec.check_held_out_jobs(models.models_by_role, job_planner.iter_held_out_jobs())

        skip_reasons = {file.path: file.reason for file in self.collection.skipped_files}
        skip_reasons |= job_planner.get_skip_reasons()
        return BuildPlan(models, lease, status_tracker, job_planner, read_errors, skip_reasons, is_replaced)

    def generate_dataset(
        self,
        plan: BuildPlan,
        write_report: ReportWriter,
        *,
        early_stopping: bool = True,
        cached_datasets: Sequence[Dataset] = (),
        shared_jobs: Sequence[SharedJobs] = (),
    ) -> BuildResult:
        """Run the job of every unfinished identity, and write the shards, the manifest and the reports.

        If `early_stopping` is true, raise WorkError on consecutive identical failures or on similarity below
        `limits.similarity`. A matching regularization set is copied from `cached_datasets`. The caller must hold the
        lease on the dataset of each of `shared_jobs`.
        """
        generation = DatasetGeneration(
            self.dataset, plan, self._membership, self._regularization, cached_datasets, shared_jobs
        )
        return generation.generate_dataset(write_report, early_stopping=early_stopping)

    def prepare_shared_jobs(self, plan: BuildPlan, cached_datasets: Sequence[Dataset]) -> SharedJobs:
        """In place of `generate_dataset`, leave the dataset unfinished and return its jobs for another build to run."""
        generation = DatasetGeneration(self.dataset, plan, self._membership, self._regularization, cached_datasets)
        return generation.prepare_shared_jobs()

    def _set_recipe(self, history: RecipeHistory) -> None:
        self.recipe = history.recipe
        fields = {
            "recipe": image_settings.dump_shareable_recipe(history.recipe),
            "earlier_recipes": history.earlier_recipes,
        }
        self._info_without_models = self._info_without_models.model_copy(update=fields)

    def _check_replacement(self, info: DatasetInfo) -> bool:
        """Return whether the directory holds anything but the dataset `info`. Without `overwrite`, raise instead."""
        try:
            image_settings.check_dataset_directory(self.dataset, info)
        except InputError:
            if not self._overwrite:
                raise
            return True
        return False

    def _start_status_tracking(self, lease: Lease, executor: Executor) -> StatusTracker:
        """Save the status while jobs run and at exit, and check every node's storage."""
        collection = self.collection
        status_tracker = StatusTracker(self.dataset, lease, executor, len(collection.paths_by_name))
        self._cleanup.enter_context(status_tracker.save_status_on_exit())
        self._cleanup.callback(executor.stop_workers)  # No worker may outlive the lease.
        check_models = partial(resolver.check_local_sources, self.recipe)
        node_check = NodeCheck(lease.path, lease.token, _sample_file_sizes(collection), check_models)
        executor.register_checks(node_check, status_tracker.save_status_if_due)
        return status_tracker

    def _log_skipped_files(self, detections_by_name: Mapping[str, IdentityDetections]) -> None:
        counts_by_reason = Counter(file.reason for file in self.collection.skipped_files)
        for detections in detections_by_name.values():
            counts_by_reason.update(detections.skip_reasons_by_path.values())
        if counts_by_reason:
            most_common = counts_by_reason.most_common(_LOGGED_SKIP_REASON_COUNT)
            reasons = ", ".join(f"{reason} ({count})" for reason, count in most_common)
            log.warning("Skipping %d file(s): %s.", counts_by_reason.total(), reasons)

    def _check_new_photos(self, detections_by_name: Mapping[str, IdentityDetections], workers: ModelWorkers) -> None:
        """Raise InputError for wrong labels or alignment among the identities that are not yet in the dataset."""
        if not self.recipe.photos.verify:
            return
        stored_names = self._membership.stored_names
        new_detections = {
            name: detections
            for name, detections in detections_by_name.items()
            if detections.mean_embedding and name not in stored_names
        }
        if job := create_photo_check_job(self.collection, new_detections):
            workers.map_or_raise("Reading photos", self._tasks.check_photos, [job])


def _sample_file_sizes(collection: PhotoCollection) -> dict[str, int]:
    """Return the size of one photo's file for each of a few evenly spaced identities, by path."""
    paths_by_identity = list(collection.paths_by_name.values())
    stride = max(len(paths_by_identity) // _NODE_CHECK_PHOTO_COUNT, 1)
    sampled_paths = [paths[0] for paths in paths_by_identity[::stride]]
    listing = collection.listing
    return {
        strip_record_offset(path): listing.get_size(path) or 0 for path in sampled_paths if listing.is_readable(path)
    }
