"""The variants of a recipe that `agespan compare` builds."""

import itertools
import json
import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from agespan.common.errors import InputError
from agespan.common.storage.output_directory import flatten_mapping
from agespan.common.storage.paths import resolve_local_path
from agespan.common.storage.strict_yaml import parse_yaml, read_yaml
from agespan.config.recipe import Overrides, Recipe, load_recipe

EXAMPLE_VARIANT_FILES = {path.stem: path for path in sorted(Path(__file__).parent.glob("presets/compare/*.yaml"))}
MAX_VARIANTS = 64

# These select the identities or measure the images, so variants that differed in them could not be compared.
_SHARED_KEY_PREFIXES = ("photos.", "split.", "models.matcher.", "models.age.", "models.detector.", "finetune.")


@dataclass(frozen=True)
class Variant:
    """A complete recipe, and its label in the report."""

    name: str
    recipe: Recipe


def parse_vary_options(options: Sequence[str]) -> dict[str, list[Any]]:
    """Parse each `KEY=A,B` of `--vary` into the values for that key."""
    values_by_key = {}
    for option in options:
        key, separator, values = (part.strip() for part in option.partition("="))
        if not (key and separator):
            raise InputError(f"--vary takes KEY=A,B, such as sample.steps=25,50, not '{option}'.")
        if key in values_by_key:
            raise InputError(f"--vary names {key} twice. Give all its values at once, as KEY=A,B.")
        values_by_key[key] = parse_yaml(f"[{values}]", f"--vary {key}")
    return values_by_key


def load_variants(
    recipe: str | os.PathLike[str],
    overrides: Overrides | None,
    values_by_key: Mapping[str, Sequence[Any]],
    variants_source: str | os.PathLike[str] | None,
) -> list[Variant]:
    """Combine each variant in `variants_source`, a file or an example's name, with every choice of `values_by_key`."""
    base_directory = Path()
    changes_by_name: dict[str, Overrides] = {"": {}}
    if variants_source:
        path = _resolve_variants_file(variants_source)
        base_directory = path.parent
        changes_by_name = _read_variants_file(path)
    _check_variant_count(len(changes_by_name), values_by_key)

    variants = []
    for name, changes in changes_by_name.items():
        for values in itertools.product(*values_by_key.values()):
            varied_values = dict(zip(values_by_key, values, strict=True))
            label = _format_label(name, varied_values)
            layers = [(changes, base_directory), (varied_values, Path())]
            try:
                variants.append(Variant(label, load_recipe(recipe, overrides, layers)))
            except InputError as error:
                raise InputError(f"In the variant '{label}': {error}") from None
    _check_comparable(variants)
    return variants


def _resolve_variants_file(source: str | os.PathLike[str]) -> Path:
    path = EXAMPLE_VARIANT_FILES.get(os.fspath(source), resolve_local_path(source))
    if not path.is_file():
        raise InputError(
            f"--variants '{source}' is neither a file nor an example ({', '.join(EXAMPLE_VARIANT_FILES)})."
        )
    return path


def _read_variants_file(path: Path) -> dict[str, Overrides]:
    """Return the overrides of each variant in the YAML file at `path`, by name."""
    file = read_yaml(path)
    changes_by_name: dict[str, Overrides] = {}
    for name, changes in file.content.items():
        if not isinstance(changes, dict | None):
            raise InputError(
                f"{path}, line {file.line_numbers[name]}: '{name}' should hold the keys that it changes, "
                "such as {sample.steps: 25}."
            )
        changes_by_name[name] = changes or {}
    return changes_by_name


def _check_variant_count(named_count: int, values_by_key: Mapping[str, Sequence[Any]]) -> None:
    for key, values in values_by_key.items():
        if isinstance(values, str) or not isinstance(values, Sequence):
            raise InputError(f"The values of {key} should be a list.")
    variant_count = named_count * math.prod(map(len, values_by_key.values()))
    if not 2 <= variant_count <= MAX_VARIANTS:
        raise InputError(
            f"compare takes 2 to {MAX_VARIANTS} variants, not {variant_count}. Give --vary KEY=A,B, or --variants "
            f"with a file or an example ({', '.join(EXAMPLE_VARIANT_FILES)})."
        )


def _format_label(name: str, varied_values: Mapping[str, Any]) -> str:
    parts = [name] if name else []
    for key, value in varied_values.items():
        value_text = value if isinstance(value, str) else json.dumps(value, default=str)
        parts.append(f"{key}={value_text}")
    return ", ".join(parts)


def _check_comparable(variants: list[Variant]) -> None:
    """Raise InputError if two `variants` are equal, or differ in a key that they must share."""
    first, *others = (dict(flatten_mapping(variant.recipe.model_dump(mode="json"))) for variant in variants)
    for other in others:
        for key in first:
            if key.startswith(_SHARED_KEY_PREFIXES) and other[key] != first[key]:
                raise InputError(
                    f"Variants cannot differ in {key}: they share their identities, and the models that measure them."
                )
    for left, right in itertools.combinations(variants, 2):
        if left.name == right.name or left.recipe == right.recipe:
            raise InputError(f"The variants '{left.name}' and '{right.name}' are the same recipe.")
