"""Estimate the work of a build, and the error rates that its test split can measure, for `--dry-run`."""

import math
from collections import Counter
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

from agespan.cluster.placement import PlacementPlanner
from agespan.cluster.session import get_local_resources
from agespan.common.errors import InputError
from agespan.common.storage.paths import map_concurrently
from agespan.common.storage.strict_yaml import JsonObject
from agespan.config.recipe import Recipe
from agespan.evaluation.statistics.rates import get_lowest_reliable_fmr
from agespan.manifests.build_state.adapters import list_adapter_files
from agespan.manifests.build_state.store import BuildStateStore
from agespan.manifests.dataset import Dataset
from agespan.manifests.readers.collection import PhotoCollection, escape_path
from agespan.manifests.schema import SPLITS, DatasetInfo
from agespan.manifests.splits import IdentityEntry
from agespan.synth.backends import cpu_cost, gpu_cost
from agespan.synth.backends.registry import get_backend_spec, get_regularization_groups
from agespan.synth.driver import image_settings
from agespan.synth.driver.placement import get_cpu_worker_memory_bytes
from agespan.synth.results import BuildEstimate, CpuTimeEstimate, ExcludedIdentity, GpuTimeEstimate
from agespan.synth.row_planner import list_missing_samples

# Sizes in a shard. Those of a crop and of a portrait's overhead include the label and the manifest row.
_CROP_BYTES = 12_000
_PORTRAIT_BYTES_PER_PIXEL = 0.4
_PORTRAIT_OVERHEAD_BYTES = 4_000
_LATENT_BYTES_PER_PIXEL = 1  # For a regularization image and its mirror image.
_STARTUP_SECONDS = 15  # For Ray, imports and loading small models.
_SECONDS_PER_HOUR = 3600


class _WorkCounts(NamedTuple):
    identity_count: int
    """The identities that need a job."""
    training_count: int
    """Those among them without a saved adapter."""
    photo_count: int
    image_count: int
    regularization_count: int


def estimate_build(
    recipe: Recipe,
    info: DatasetInfo,
    collection: PhotoCollection,
    entries: Sequence[IdentityEntry],
    excluded_identities: list[ExcludedIdentity],
    dataset: Dataset,
) -> BuildEstimate:
    """Estimate a build of `entries` as if every photo had a face and every image passed its gates.

    `info` is its `dataset.json` without models. For an extended dataset, only the remaining work is counted. Otherwise
    the whole build is, with times extrapolated from the finished jobs in `dataset`, if it has any.
    """
    spec = get_backend_spec(recipe.engine)
    identity_counts = Counter(entry.split for entry in entries)
    if info.earlier_recipes:
        counts = _count_remaining_work(recipe, collection, entries, dataset)
        status = {}  # The stored times are those of other quotas.
    else:
        counts = _count_whole_build(recipe, collection, entries)
        status = _read_comparable_status(dataset, info)
    pair_counts = _count_impostor_pairs(recipe, _list_test_gallery_sizes(recipe, collection, entries))
    return {
        "recipe": recipe.model_dump(mode="json"),
        "people": {split: identity_counts[split] for split in SPLITS},
        "photos": sum(map(len, collection.paths_by_name.values())),
        "training_steps": counts.training_count * spec.count_training_steps(recipe),
        "images": counts.image_count,
        "regularization_images": counts.regularization_count,
        "disk_bytes": _estimate_disk_bytes(counts, spec.read_resolution(recipe), spec.estimate_adapter_bytes(recipe)),
        **_estimate_gpu_time(recipe, counts, status),
        **_estimate_cpu_time(recipe, counts, status),
        "impostor_pairs": pair_counts,
        "lowest_fmr": {scenario: get_lowest_reliable_fmr(count) for scenario, count in pair_counts.items()},
        "passed_over": excluded_identities,
    }


def _count_whole_build(recipe: Recipe, collection: PhotoCollection, entries: Sequence[IdentityEntry]) -> _WorkCounts:
    image_counts = recipe.sample.image_counts_by_split
    return _WorkCounts(
        identity_count=len(entries),
        training_count=len(entries),
        photo_count=sum(map(len, collection.paths_by_name.values())),
        image_count=sum(image_counts[entry.split] for entry in entries),
        regularization_count=len(get_regularization_groups(recipe)) * recipe.regularization.per_group,
    )


def _count_remaining_work(
    recipe: Recipe, collection: PhotoCollection, entries: Sequence[IdentityEntry], dataset: Dataset
) -> _WorkCounts:
    """Count what the job records in `dataset` lack, as if no photo had changed. It has its regularization set."""
    store = BuildStateStore(dataset)
    photo_counts = {escape_path(name): len(paths) for name, paths in collection.paths_by_name.items()}
    adapter_identities = {adapter.identity for adapter in list_adapter_files(dataset)}

    def count_identity_work(entry: IdentityEntry) -> _WorkCounts:
        record = store.read_job_record(entry.identity)
        rows = record.rows if record and not record.failure else []
        image_count = len(list_missing_samples(recipe, entry.split, rows))
        return _WorkCounts(
            identity_count=int(image_count > 0),
            training_count=int(image_count > 0 and entry.identity not in adapter_identities),
            photo_count=0 if rows else photo_counts.get(entry.name, 0),
            image_count=image_count,
            regularization_count=0,
        )

    identity_counts = map_concurrently(count_identity_work, entries, dataset.root)
    return _WorkCounts(*map(sum, zip(*identity_counts, strict=True)))


def _list_test_gallery_sizes(
    recipe: Recipe, collection: PhotoCollection, entries: Sequence[IdentityEntry]
) -> list[int]:
    """Return the number of held-out photos of each test identity."""
    test_names = {entry.name for entry in entries if entry.split == "test"}
    gallery_sizes = []
    for name, paths in collection.paths_by_name.items():
        if escape_path(name) in test_names:
            ages = [collection.ages_by_path.get(path) for path in paths]
            gallery_sizes.append(len(recipe.split.select_gallery_indices("test", ages)))
    return gallery_sizes


def _count_impostor_pairs(recipe: Recipe, gallery_sizes: list[int]) -> dict[str, int]:
    """Count each scenario's impostor pairs among test identities that have `gallery_sizes`."""
    identity_count = len(gallery_sizes)
    other_identity_count = max(identity_count - 1, 0)
    gallery_count = sum(gallery_sizes)
    target_counts = Counter(target.group for target in recipe.sample.targets if target.age)
    target_count = target_counts.total()
    cross_group_target_pairs = target_count**2 - sum(count**2 for count in target_counts.values())
    images_per_target = recipe.sample.keep
    return {
        "ori-ori": (gallery_count**2 - sum(size**2 for size in gallery_sizes)) // 2,
        "mod-mod": identity_count * other_identity_count * cross_group_target_pairs * images_per_target**2 // 2,
        "ori-mod": gallery_count * other_identity_count * target_count * images_per_target,
    }


def _estimate_disk_bytes(counts: _WorkCounts, resolution: int, adapter_bytes: int) -> int:
    pixel_count = resolution**2
    crop_bytes = (counts.image_count + counts.photo_count) * _CROP_BYTES
    portrait_bytes = counts.image_count * (pixel_count * _PORTRAIT_BYTES_PER_PIXEL + _PORTRAIT_OVERHEAD_BYTES)
    regularization_pixels = counts.regularization_count * pixel_count
    regularization_bytes = regularization_pixels * (_PORTRAIT_BYTES_PER_PIXEL + _LATENT_BYTES_PER_PIXEL)
    return round(crop_bytes + portrait_bytes + regularization_bytes + counts.training_count * adapter_bytes)


def _read_comparable_status(dataset: Dataset, expected: DatasetInfo) -> JsonObject:
    """Return the stored status, or an empty one for a dataset that was built with another recipe."""
    try:
        image_settings.check_dataset_directory(dataset, expected)
    except InputError:
        return {}
    return dataset.read_status()


def _describe_measured_basis(status: JsonObject) -> str:
    return f"the {status['done']} identities built so far"


def _estimate_gpu_time(recipe: Recipe, counts: _WorkCounts, status: JsonObject) -> GpuTimeEstimate:
    if recipe.device == "cpu":
        return {"gpu_hours": 0.0, "gpu_hours_basis": "the recipe's device is cpu"}
    if status.get("done") and status["gpu_share"]:
        seconds = status["job_seconds"] / status["done"] * status["gpu_share"] * counts.identity_count
        return {"gpu_hours": seconds / _SECONDS_PER_HOUR, "gpu_hours_basis": _describe_measured_basis(status)}
    spec = get_backend_spec(recipe.engine)
    cost = spec.estimate_gpu_cost(recipe)
    seconds = counts.training_count * cost.identity_seconds + counts.image_count * cost.image_seconds
    if not recipe.regularization.source:
        seconds += counts.regularization_count * gpu_cost.estimate_image_seconds(recipe.regularization)
    return {"gpu_hours": seconds / _SECONDS_PER_HOUR, "gpu_hours_basis": spec.gpu_cost_basis}


def _may_run_on_cpu(recipe: Recipe) -> bool:
    """With `device: auto`, a full-size model is refused where there is no GPU."""
    if recipe.device == "auto":
        return not get_backend_spec(recipe.engine).is_full_size(recipe)
    return recipe.device == "cpu"


def _estimate_cpu_time(recipe: Recipe, counts: _WorkCounts, status: JsonObject) -> CpuTimeEstimate:
    """Return the core-hours of `counts`, and its duration on the workers that this machine would start."""
    if not _may_run_on_cpu(recipe):
        return {"cpu_hours": None, "cpu_hours_basis": None, "cpu_workers": None, "cpu_wall_seconds": None}
    if status.get("done") and not status["gpu_share"]:
        job_seconds = status["job_seconds"] / status["done"] * recipe.threads
        basis = _describe_measured_basis(status)
    else:
        cost = get_backend_spec(recipe.engine).estimate_cpu_cost(recipe)
        total_seconds = counts.training_count * cost.identity_seconds + counts.image_count * cost.image_seconds
        job_seconds = total_seconds / max(counts.identity_count, 1)
        basis = cpu_cost.CPU_ESTIMATE_BASIS

    estimator = cpu_cost.CpuTimeEstimator(recipe)
    preparation_seconds = counts.photo_count * estimator.estimate_face_analysis_seconds()
    if counts.regularization_count and not recipe.regularization.source:
        preparation_seconds += counts.regularization_count * estimator.estimate_sampling_seconds(recipe.regularization)

    worker_count = min(_count_local_cpu_workers(recipe), max(counts.identity_count, 1))
    jobs_per_worker = math.ceil(counts.identity_count / worker_count)
    worker_seconds = jobs_per_worker * job_seconds + preparation_seconds / worker_count
    return {
        "cpu_hours": (counts.identity_count * job_seconds + preparation_seconds) / _SECONDS_PER_HOUR,
        "cpu_hours_basis": basis,
        "cpu_workers": worker_count,
        "cpu_wall_seconds": round(_STARTUP_SECONDS + worker_seconds / recipe.threads),
    }


def _count_local_cpu_workers(recipe: Recipe) -> int:
    cpu_recipe = recipe.model_copy(update={"device": "cpu"})
    planner = PlacementPlanner(cpu_recipe.hardware, get_local_resources())
    return planner.plan_pool(partial(get_cpu_worker_memory_bytes, cpu_recipe)).initial_worker_count
