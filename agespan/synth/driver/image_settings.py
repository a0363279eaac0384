"""The settings that determine a dataset's images. A build resumes only while they are unchanged."""

from collections.abc import Mapping
from typing import Any

from agespan.common.hashing import compute_fingerprint
from agespan.common.storage.output_directory import check_same_settings, check_unused_directory, flatten_mapping
from agespan.common.storage.output_guard import OutputConflictError
from agespan.config.recipe import Recipe
from agespan.manifests.dataset import Dataset
from agespan.manifests.schema import DatasetInfo
from agespan.synth.backends.registry import list_foreign_setting_prefixes
from agespan.synth.driver.extension import list_recipe_versions
from agespan.weights.resolver import METRIC_MODEL_ROLES, redact_source

# These change which identities a dataset has, how fast it is built or how it is measured, but no image.
_NON_IMAGE_KEY_PREFIXES = (
    "workers",
    "device",
    "compile",
    "cluster.",
    "finetune.",
    "editor.",
    "photos.people",
    "photos.min_photos",
    "photos.nested",
    "photos.layout",
    "photos.drop_strangers",
    "photos.verify",
    "personalize.save_adapters",
    *(f"models.{role}" for role in METRIC_MODEL_ROLES),
)
# Keys that datasets of format version 1 lack, each with the JSON value that gives their behaviour. A key at
# that value is left out of the image settings, so that their fingerprints stay valid.
_IMPLIED_VALUES_BY_KEY: dict[str, Any] = {
    "models.sex": None,
    "regularization.groups": None,
    "sample.with_groups": False,
    "sample.tuning_scale": 1.0,
    "sample.younger_steering": 1.0,
    "sample.max_steering_age": None,
    "sample.head_start_from": "mean",
    "sample.refinement.steps": 0,
    "sample.refinement.age_step": 0.03,
    "sample.refinement.identity_step": 0.03,
}
_MODEL_HASH_LENGTH = 16


def dump_shareable_recipe(recipe: Recipe) -> dict[str, Any]:
    """Return `recipe` as JSON values, with its local paths redacted."""
    values = recipe.model_dump(mode="json")
    for section in (*values["models"].values(), values["regularization"]):
        if section and section["source"]:
            section["source"] = redact_source(section["source"])
    return values


def get_image_settings(recipe: Mapping[str, Any]) -> dict[str, Any]:
    """Return the settings of a dumped `recipe` that can change an image, by dotted key."""
    ignored_prefixes = (
        *_NON_IMAGE_KEY_PREFIXES,
        *(f"limits.{gate}" for gate in recipe["limits"] if gate not in recipe["gates"]),
        *list_foreign_setting_prefixes(recipe["engine"]),
    )
    return {
        key: value
        for key, value in flatten_mapping(recipe)
        if not key.startswith(ignored_prefixes) and (key, value) not in _IMPLIED_VALUES_BY_KEY.items()
    }


def get_dataset_image_settings(info: DatasetInfo) -> dict[str, Any]:
    """Return a dataset's image settings, with each model's hash in place of its source so that its file may move."""
    settings = {key: value for key, value in get_image_settings(info.recipe).items() if not key.endswith(".source")}
    for role, model in info.models.items():
        if role not in METRIC_MODEL_ROLES:
            settings[f"{role} (hash)"] = model.sha256[:_MODEL_HASH_LENGTH]
    return settings


def compute_build_fingerprints(info: DatasetInfo) -> list[str]:
    """Return the hash of a dataset's image settings before each extension, oldest first, and then of the current."""
    return [compute_fingerprint(get_dataset_image_settings(version)) for version in list_recipe_versions(info)]


def check_dataset_directory(dataset: Dataset, expected: DatasetInfo) -> None:
    """Raise OutputConflictError unless the directory is unused, or holds a build that `expected` resumes or extends.

    `expected` may lack its models, so that the recipe can be checked before any download.
    """
    if not dataset.info_path.exists():
        # A build that stopped before its first identity job leaves only these.
        check_unused_directory(dataset.root, {"surveys", "regularization", dataset.status_path.name})
        return
    stored = dataset.read_info()
    if not expected.models:
        stored.models = {}
    if len(expected.earlier_recipes) > len(stored.earlier_recipes):
        expected = list_recipe_versions(expected)[len(stored.earlier_recipes)]
    check_same_settings(dataset.root, get_dataset_image_settings(stored), get_dataset_image_settings(expected))
    if not dataset.private_directory.exists():
        raise OutputConflictError(f"{dataset.root} has no private/ directory, so its build cannot resume")
