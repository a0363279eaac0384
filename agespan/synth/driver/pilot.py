"""Pilot builds for `agespan compare`: one small dataset for each variant, on the same identities and seeds."""

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from typing import NamedTuple

from agespan.common.errors import InputError
from agespan.common.hashing import compute_fingerprint
from agespan.common.storage.lease import acquire_lease
from agespan.common.storage.paths import PathLikeOrUrl, StoragePath, parse_path, read_if_present
from agespan.config.recipe import Recipe, get_released_source
from agespan.config.variants import Variant
from agespan.manifests.build_state.store import BuildStateStore, JobRecord
from agespan.manifests.build_state.tombstones import read_tombstones
from agespan.manifests.dataset import Dataset
from agespan.manifests.readers.collection import PhotoCollection
from agespan.manifests.splits import assign_splits, sort_by_holdout_priority
from agespan.synth.backends.registry import get_backend_spec
from agespan.synth.driver import image_settings
from agespan.synth.driver.build_plan import BuildPlan, ReportWriter
from agespan.synth.driver.builder import DatasetBuilder
from agespan.synth.driver.selection import read_unfiltered_collection
from agespan.synth.driver.sex_settings import adopt_stored_variant_settings
from agespan.synth.jobs import SharedJobs
from agespan.synth.results import BuildResult

_DEFAULT_IDENTITY_COUNT = 8
_MIN_IDENTITY_COUNT = 2
_MIN_PHOTO_COUNT = 2  # One source photo and one gallery photo.
_SPLIT_ORDER = ("test", "validation", None, "train")
_MAX_NAME_LENGTH = 60
_NAME_HASH_LENGTH = 8


class PilotResult(NamedTuple):
    """The result of one variant's build, and the record of each identity's job."""

    build_result: BuildResult
    job_records: list[JobRecord]


class PilotStudy:
    """Builds each of several variants on a few identities of a collection."""

    def __init__(
        self, photos: PathLikeOrUrl, variants: Sequence[Variant], directory: StoragePath, *, overwrite: bool
    ) -> None:
        """Select the identities, and name each variant's dataset under `directory`."""
        self._variants = variants
        self._overwrite = overwrite
        self._shared_jobs_by_variant: dict[str, SharedJobs] = {}
        recipes = [variant.recipe for variant in variants]
        collection = read_unfiltered_collection(photos, recipes[0])
        photo_counts = _count_photos_in_holdout_order(collection, recipes[0].seed)
        names = _select_names(collection, photo_counts, recipes)
        self.notes = _list_test_overlap_notes(collection, photo_counts, names, recipes[0])
        self._collection = replace(
            collection,
            paths_by_name={name: collection.paths_by_name[name] for name in names},
            skipped_files=[],
            exclusion_reasons_by_name={},
            splits_by_name={},
        )

        def get_dataset(variant: Variant) -> Dataset:
            return Dataset(directory / _make_directory_name(variant, names))

        adopted_variants = adopt_stored_variant_settings(variants, get_dataset)
        self._recipes_by_variant = {variant.name: variant.recipe for variant in adopted_variants}
        self.datasets_by_variant = {variant.name: get_dataset(variant) for variant in adopted_variants}

    def includes_stored_variants(self, result_path: StoragePath) -> bool:
        """Return whether this study has every variant of the result that is stored at `result_path`."""
        with suppress(ValueError, KeyError, TypeError):
            stored_variants = json.loads(read_if_present(result_path) or b"")["variants"]
            stored_names = {parse_path(variant["dataset"]).name for variant in stored_variants}
            current_names = {dataset.root.name for dataset in self.datasets_by_variant.values()}
            return bool(stored_names) and stored_names <= current_names
        return False

    def check_models(self) -> None:
        """Raise the model errors of later variants before the first one trains. The first loads its models itself."""
        checked_keys: set[tuple[str, bool]] = set()
        for variant in self._variants:
            with ExitStack() as cleanup:
                builder = self._create_builder(variant, cleanup)
                models = builder.resolve_models()
                # Refinement converts the age estimator to torch, which can fail for a model that otherwise runs.
                key = models.compute_models_fingerprint(), variant.recipe.sample.refinement.uses_age_estimator
                has_other_models = checked_keys and key not in checked_keys
                if has_other_models and not builder.dataset.info_path.exists():
                    models.load_models()
                checked_keys.add(key)

    def build_variant(self, variant: Variant, write_report: ReportWriter) -> PilotResult:
        """Build or resume the dataset of `variant`. It never stops early, since failing is also a result.

        Its workers also generate the images of the later variants that share its training.
        """
        later_variants = self._variants[self._variants.index(variant) + 1 :]
        other_builds = [
            self._prepare_shared_jobs(other)
            for other in later_variants
            if has_same_training(variant.recipe, other.recipe)
        ]
        with ExitStack() as cleanup:
            shared_jobs = [_lease_shared_jobs(other, cleanup) for other in other_builds if other.jobs]
            builder = self._create_builder(variant, cleanup)
            plan = _plan_jobs(builder)
            build_result = builder.generate_dataset(
                plan,
                write_report,
                early_stopping=False,
                cached_datasets=list(self.datasets_by_variant.values()),
                shared_jobs=shared_jobs,
            )
        store = BuildStateStore(builder.dataset)
        records = [store.read_job_record(entry.identity) for entry in plan.job_planner.identities]
        return PilotResult(build_result, [record for record in records if record])

    def read_identity_names(self) -> list[str]:
        """Return the sorted names in the first variant's finished dataset."""
        dataset = self.datasets_by_variant[self._variants[0].name]
        return sorted(entry.name for entry in BuildStateStore(dataset).read_identities())

    def _prepare_shared_jobs(self, variant: Variant) -> SharedJobs:
        """Start the dataset of `variant`, once, and return its unfinished jobs."""
        if variant.name not in self._shared_jobs_by_variant:
            with ExitStack() as cleanup:
                builder = self._create_builder(variant, cleanup)
                shared_jobs = builder.prepare_shared_jobs(_plan_jobs(builder), list(self.datasets_by_variant.values()))
            self._shared_jobs_by_variant[variant.name] = shared_jobs
        return self._shared_jobs_by_variant[variant.name]

    def _create_builder(self, variant: Variant, cleanup: ExitStack) -> DatasetBuilder:
        """Put every identity in the validation split, where photos are held out and no gate replaces an image."""
        split = variant.recipe.split.model_copy(update={"validation": 1.0, "test": 0.0})
        recipe = self._recipes_by_variant[variant.name].model_copy(update={"split": split})
        directory = self.datasets_by_variant[variant.name].root
        return DatasetBuilder(self._collection, directory, recipe, cleanup, overwrite=self._overwrite)


def has_same_training(first: Recipe, second: Recipe) -> bool:
    """Return whether both recipes train, and give each identity the same weights."""

    def get_training_settings(recipe: Recipe) -> list[object]:
        groups = get_backend_spec(recipe.engine).get_regularization_groups(recipe)
        # The batch size changes the rounding of generated regularization images.
        batch_size = recipe.sample.batch if groups and not recipe.regularization.source else None
        return [recipe.model_dump(exclude={"sample", "gates", "limits"}), groups, batch_size]

    has_training = bool(get_backend_spec(first.engine).count_training_steps(first))
    return has_training and get_training_settings(first) == get_training_settings(second)


def _plan_jobs(builder: DatasetBuilder) -> BuildPlan:
    plan = builder.plan_jobs(builder.resolve_models())
    if sum(entry.split == "validation" for entry in plan.job_planner.identities) < _MIN_IDENTITY_COUNT:
        raise InputError("Too few identities: compare needs two that each have two usable photos or more.")
    return plan


def _lease_shared_jobs(shared_jobs: SharedJobs, cleanup: ExitStack) -> SharedJobs:
    """Hold their dataset's lease until `cleanup` closes, and return the jobs of identities that it still has."""
    cleanup.enter_context(acquire_lease(shared_jobs.dataset.root))
    removed_identities = {tombstone.identity for tombstone in read_tombstones(shared_jobs.dataset)}
    return replace(shared_jobs, jobs=[job for job in shared_jobs.jobs if job.identity not in removed_identities])


def _count_photos_in_holdout_order(collection: PhotoCollection, seed: int) -> dict[str, int]:
    """Return each name's photo count, beginning with the names that a full build would hold out first."""
    names = sort_by_holdout_priority(collection.paths_by_name, seed)
    names.sort(key=lambda name: _SPLIT_ORDER.index(collection.splits_by_name.get(name)))
    return {name: len(collection.paths_by_name[name]) for name in names}


def _select_names(collection: PhotoCollection, photo_counts: Mapping[str, int], recipes: Sequence[Recipe]) -> list[str]:
    """Return the last names of `photo_counts` that have enough photos for all `recipes`, sorted."""
    settings = recipes[0].photos
    max_source_count = max(recipe.personalize.photos or 0 for recipe in recipes)
    required_photo_count = max_source_count + recipes[0].split.gallery if max_source_count else _MIN_PHOTO_COUNT
    required_photo_count = max(required_photo_count, settings.min_photos)
    eligible_names = [name for name, count in photo_counts.items() if count >= required_photo_count]
    required_name_count = max(settings.people or 0, _MIN_IDENTITY_COUNT)
    if len(eligible_names) < required_name_count:
        raise InputError(
            f"Too few identities: this comparison needs {required_name_count} with at least {required_photo_count} "
            f"photos each, and {collection.root} has {len(eligible_names)}."
        )
    name_count = settings.people or _DEFAULT_IDENTITY_COUNT
    return sorted(eligible_names[-name_count:])


def _list_test_overlap_notes(
    collection: PhotoCollection, photo_counts: dict[str, int], names: Sequence[str], recipe: Recipe
) -> list[str]:
    """Return a note if a full build would put any of `names` in its test split."""
    with suppress(InputError):  # There may be too few identities for a full build.
        entries = assign_splits(photo_counts, recipe.split, recipe.seed, [], requested_splits=collection.splits_by_name)
        if test_count := sum(entry.split == "test" and entry.name in names for entry in entries):
            return [
                f"A full build would test {test_count} of these identities, so settings chosen here would bias its "
                "results."
            ]
    return []


def _make_directory_name(variant: Variant, identity_names: Iterable[str]) -> str:
    """Name a variant's directory by content, so that adding or changing one variant leaves the others built."""
    name_without_paths = re.sub(r"[^=]*/", "", variant.name)
    slug = "-".join(re.findall(r"[A-Za-z0-9]+", name_without_paths))
    settings = image_settings.get_image_settings(variant.recipe.model_dump(mode="json"))
    for key, value in settings.items():
        if key.endswith(".source") and value:
            settings[key] = get_released_source(value)
    fingerprint = compute_fingerprint(settings, list(identity_names))
    return f"{slug[:_MAX_NAME_LENGTH]}-{fingerprint[:_NAME_HASH_LENGTH]}".lstrip("-")
