"""The backends, by their value of the recipe key `engine`. The package docstring says how to add one."""

from collections.abc import Container

from agespan.config.recipe import EngineName, Recipe
from agespan.manifests.age_groups import AgeGroup
from agespan.synth.backends.dreambooth.spec import DreamBoothSpec
from agespan.synth.backends.editing.spec import DiffusionEditingSpec, NetworkEditingSpec
from agespan.synth.backends.spec import BackendSpec
from agespan.weights import resolver

BACKENDS: dict[EngineName, BackendSpec] = {
    "dreambooth": DreamBoothSpec(),
    "diffusion": DiffusionEditingSpec(),
    "network": NetworkEditingSpec(),
}


def get_backend_spec(engine: EngineName) -> BackendSpec:
    return BACKENDS[engine]


def get_model_sources(recipe: Recipe) -> dict[str, str]:
    """Return the source of each model that a build of `recipe` needs, by role."""
    return get_backend_spec(recipe.engine).get_model_sources(recipe)


def get_regularization_groups(recipe: Recipe) -> tuple[AgeGroup, ...]:
    """Return the age groups for which a build of `recipe` prepares regularization images."""
    return get_backend_spec(recipe.engine).get_regularization_groups(recipe)


def resolve_build_models(recipe: Recipe, roles: Container[str] | None = None) -> dict[str, resolver.LocalModel]:
    """Download and hash the models that a build of `recipe` needs, or only those among `roles`."""
    sources = {role: source for role, source in get_model_sources(recipe).items() if roles is None or role in roles}
    return resolver.resolve_models(sources, recipe.models)


def list_foreign_setting_prefixes(engine: EngineName) -> tuple[str, ...]:
    """Return the prefixes of the recipe keys that only other engines read."""
    prefixes = {prefix for spec in BACKENDS.values() for prefix in spec.exclusive_setting_prefixes}
    return tuple(sorted(prefixes.difference(get_backend_spec(engine).exclusive_setting_prefixes)))
