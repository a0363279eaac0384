"""Load the matchers that `agespan evaluate` compares."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from agespan.biometrics.embed import Matcher
from agespan.biometrics.runtime import InferenceRuntime
from agespan.common.storage.paths import PathLikeOrUrl, parse_path
from agespan.config.models import MatcherSettings
from agespan.config.recipe import Recipe, is_remote_source, load_recipe
from agespan.evaluation.identity_overlap import IdentityTemplates
from agespan.evaluation.leakage import load_training_templates
from agespan.evaluation.runtime import create_evaluation_runtime
from agespan.evaluation.sources import check_model_specified
from agespan.manifests.readers.collection import escape_path
from agespan.weights import resolver

MatcherSpec = PathLikeOrUrl | Mapping[str, Any]
"""A value of the recipe key `models.matcher`: a source, or a mapping of a source and its preprocessing."""


@dataclass(frozen=True)
class MatcherSet:
    """Loaded matchers. Each mapping is keyed by the matcher's name in the report."""

    runtime: InferenceRuntime
    matchers: dict[str, Matcher]
    hashes: dict[str, str]
    training_templates: dict[str, IdentityTemplates]
    """The training identities of the matchers that have a training record."""


def load_matchers(specs: Sequence[MatcherSpec], recipe: Recipe) -> MatcherSet:
    """Load `specs`, or the matcher of `recipe` if there are none. Raise InputError for an unusable matcher."""
    runtime = create_evaluation_runtime(recipe)
    if not specs:
        check_model_specified(recipe, "matcher")
    matcher_settings = [_resolve_settings(spec, recipe) for spec in specs] or [recipe.models.matcher]
    matchers: dict[str, Matcher] = {}
    hashes = {}
    training_templates = {}
    for number, settings in enumerate(matcher_settings, 1):
        local_settings, info = resolver.resolve_matcher(settings)
        name = escape_path(settings.source if is_remote_source(settings.source) else Path(settings.source).name)
        if name in matchers:
            name = f"{name} ({number})"
        matchers[name] = Matcher(local_settings, runtime)
        hashes[name] = info.sha256
        templates = load_training_templates(parse_path(settings.source), info.sha256)
        if templates is not None:
            training_templates[name] = templates
    return MatcherSet(runtime, matchers, hashes, training_templates)


def normalize_matcher_spec(spec: MatcherSpec) -> list[object]:
    """Return the source and the explicit settings of `spec`, in a form that `OutputGuard` makes relocatable."""
    settings = _parse_spec(spec)
    source = settings.source if is_remote_source(settings.source) else parse_path(settings.source)
    return [source, settings.model_dump(exclude={"source"}, exclude_unset=True)]


def _parse_spec(spec: MatcherSpec) -> MatcherSettings:
    return load_recipe({}, {"models.matcher": spec}).models.matcher


def _resolve_settings(spec: MatcherSpec, recipe: Recipe) -> MatcherSettings:
    """Parse `spec`. The recipe's preprocessing applies only if `spec` is just the source of the recipe's matcher."""
    settings = _parse_spec(spec)
    is_recipe_matcher = settings.source == recipe.models.matcher.source and settings.model_fields_set == {"source"}
    return recipe.models.matcher if is_recipe_matcher else settings
