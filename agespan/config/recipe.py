"""A recipe: every setting of a run, from a preset or a YAML file and `--set` overrides."""

import difflib
import os
import re
import reprlib
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from types import NoneType
from typing import Any, Literal, get_args

import yaml
from pydantic import BaseModel, Field, NonNegativeInt, PositiveInt, ValidationError, ValidationInfo, field_validator

from agespan.cluster.hardware import DeviceName, HardwareRequest
from agespan.cluster.settings import ClusterSettings
from agespan.common.errors import InputError, wrap_input_errors
from agespan.common.settings import CompileMode, Settings
from agespan.common.storage.paths import PathLikeOrUrl, Url, is_url, resolve_local_path, resolve_path
from agespan.common.storage.strict_yaml import parse_yaml, read_yaml
from agespan.config.editing import EditorSettings, EditSettings
from agespan.config.finetune import FinetuneSettings
from agespan.config.gates import GateName, GateThresholds
from agespan.config.models import GENDERAGE_SOURCE
from agespan.config.synthesis import ModelsByRole, PersonalizeSettings, RegularizationSettings, SampleSettings
from agespan.manifests.age_groups import AgeGroup
from agespan.manifests.readers.collection import PhotoSettings
from agespan.manifests.splits import SplitSettings

PRESETS = {path.stem: path for path in sorted(Path(__file__).with_name("presets").glob("*.yaml"))}
PACK_PREFIX = "insightface:"
TIMM_PREFIX = "timm:"
MATCHER_ROLES = ("matcher", "loss_matcher", "gate_matcher")

_OPTIONAL_MODEL_ROLES = [
    role for role, field in ModelsByRole.model_fields.items() if NoneType in get_args(field.annotation)
]
_HUB_REPOSITORY_PATTERN = r"\w[\w.-]*/\w[\w.-]*"
# What follows the repository's id in a hub source.
_ONNX_FILE_PATTERN = r"/[\w./-]+\.onnx"
_HUB_FILE_PATTERNS_BY_ROLE = {
    "generator": r"(/[\w./-]+\.(safetensors|ckpt))?",
    **dict.fromkeys(("generator_config", "safety_checker", "inception", "clip", "lpips"), ""),
    "editor": r"/[\w./-]+\.safetensors",
    **dict.fromkeys(MATCHER_ROLES, r"/[\w./-]+\.(onnx|safetensors|ckpt|pth?|bin)"),
}
# Datasets that version 0.1.0 built with the demo recipe store the earlier path of the bundled models.
_RELEASED_DEMO_MODELS = "/agespan/drawn/models/"
_DEMO_MODELS = "/agespan/demo_data/models/"
_DEMO_MODELS_DIRECTORY = Path(__file__).parents[1] / "demo_data" / "models"
_MAX_COMPARED_KEY_LENGTH = 200

EngineName = Literal["dreambooth", "diffusion", "network"]
"""The keys of the registry of backends."""

Overrides = Mapping[str, Any]
"""Values by dotted key, such as `{"sample.keep": 2}`."""


def get_default_gates(*, include_sex: bool) -> tuple[GateName, ...]:
    gates: tuple[GateName, ...] = ("one_face", "pose", "quality", "no_copy")
    return (*gates, "sex") if include_sex else gates


class Recipe(Settings):
    """Every setting of a run. docs/recipes.md describes each key."""

    seed: NonNegativeInt = 0
    engine: EngineName = "dreambooth"
    device: DeviceName = "auto"
    workers: PositiveInt | None = None
    threads: PositiveInt = 1
    compile: CompileMode = "auto"
    cluster: ClusterSettings = ClusterSettings()
    models: ModelsByRole = ModelsByRole()
    photos: PhotoSettings = PhotoSettings()
    split: SplitSettings = SplitSettings()
    regularization: RegularizationSettings = RegularizationSettings()
    personalize: PersonalizeSettings = PersonalizeSettings()
    sample: SampleSettings = SampleSettings()
    edit: EditSettings = EditSettings()
    gates: tuple[GateName, ...] = Field(
        default_factory=lambda values: get_default_gates(include_sex=values["models"].sex is not None)
    )
    limits: GateThresholds = GateThresholds()
    finetune: FinetuneSettings = FinetuneSettings()
    editor: EditorSettings = EditorSettings()

    @field_validator("gates", mode="before")
    @classmethod
    def _check_gate_names(cls, gates: Any) -> Any:
        gate_names = get_args(GateName)
        if isinstance(gates, list | tuple):
            for gate in gates:
                if gate not in gate_names:
                    raise ValueError(f"there is no gate '{gate}'; choose from {', '.join(gate_names)}")
        return gates

    @field_validator("gates")
    @classmethod
    def _check_sex_model(cls, gates: tuple[GateName, ...], info: ValidationInfo) -> tuple[GateName, ...]:
        models = info.data.get("models")  # It is absent if it is invalid.
        if "sex" in gates and models and not models.sex:
            raise ValueError(
                f"the gate 'sex' needs a sex classifier; set models.sex, for example to {GENDERAGE_SOURCE}"
            )
        return gates

    @field_validator("gates")
    @classmethod
    def _add_required_copy_gate(cls, gates: tuple[GateName, ...], info: ValidationInfo) -> tuple[GateName, ...]:
        """An image that starts from a real photo may end as a copy of it, which must not reach a shareable file."""
        sample = info.data.get("sample")
        if sample and sample.starts_from_photos and "no_copy" not in gates:
            return (*gates, "no_copy")
        return gates

    @property
    def hardware(self) -> HardwareRequest:
        return HardwareRequest(self.device, self.workers, self.threads, self.cluster)

    @property
    def regularization_groups(self) -> tuple[AgeGroup, ...]:
        """The age groups of the regularization set, if the build has one."""
        return self.regularization.groups or self.sample.groups

    def to_yaml(self) -> str:
        return yaml.safe_dump(self.model_dump(mode="json"), sort_keys=False)


def load_recipe(
    recipe: PathLikeOrUrl | Mapping[str, Any],
    overrides: Overrides | None = None,
    layers: Sequence[tuple[Overrides, Path]] = (),
) -> Recipe:
    """Load a preset, a YAML file or a mapping, apply `overrides` and then `layers`, and validate the result.

    Paths in a file are relative to that file, and those in `overrides` to the working directory. Each of `layers` is
    further overrides with their base directory. Raise InputError, naming the key and any line, for an invalid value.
    """
    file = None
    if isinstance(recipe, Mapping):
        base_values = _merge_values({}, recipe)
    else:
        path = PRESETS.get(str(recipe)) or resolve_path(recipe)
        if not path.is_file():
            raise InputError(f"The recipe '{recipe}' is neither a file nor a preset ({', '.join(PRESETS)}).")
        file = read_yaml(path)
        base_values = _merge_values({}, file.content, Path() if isinstance(path, Url) else path.parent)
    values = _merge_values(base_values, overrides or {})
    for changes, base_directory in layers:
        values = _merge_values(values, changes, base_directory)

    try:
        return Recipe.model_validate(values)
    except ValidationError as error:
        details = error.errors()[0]
    message = _describe_validation_error(details)
    if file and _get_value(values, details["loc"]) == _get_value(base_values, details["loc"]):
        location = file.describe_location(".".join(map(str, details["loc"])))
        if location:
            message = f"{location}: {message}"
    raise InputError(message)


def parse_override(text: str) -> tuple[str, Any]:
    """Parse the `key=value` of one `--set` option. The value is YAML."""
    key, separator, value = text.partition("=")
    if not separator or not key.strip():
        raise InputError(f"--set takes key=value, such as sample.keep=2, not '{text}'.")
    return key.strip(), parse_yaml(value, f"--set {key}")


def parse_overrides(texts: Iterable[str]) -> dict[str, Any]:
    """Parse `--set` options. Two options for one section are merged, and for one key the later wins."""
    overrides: dict[str, Any] = {}

    def add_override(key: str, value: Any) -> None:
        if isinstance(value, dict) and value:
            for inner_key, inner_value in value.items():
                add_override(f"{key}.{inner_key}", inner_value)
        else:
            overrides.pop(key, None)  # Overrides apply in order.
            overrides[key] = value

    for text in texts:
        add_override(*parse_override(text))
    return overrides


def is_remote_source(source: str) -> bool:
    """Return whether the `source` of a loaded recipe names a public model, and not a local path or a URL."""
    return not Path(source).is_absolute() and not is_url(source)


def get_released_source(source: str) -> str:
    """Return `source` as version 0.1.0 spelled it, for the names that were derived from a bundled model's path."""
    return source.replace(_DEMO_MODELS, _RELEASED_DEMO_MODELS)


def list_recipe_keys(parent_keys: tuple[str, ...] = ()) -> list[str]:
    """Return the dotted key of every section and setting under `parent_keys`."""
    section = _find_section_class(parent_keys)
    if section is None:
        return []
    dotted_keys = []
    for name in section.model_fields:
        keys = (*parent_keys, name)
        dotted_keys.append(".".join(keys))
        dotted_keys += list_recipe_keys(keys)
    return dotted_keys


def _get_value(values: Any, keys: Sequence[str | int]) -> list[Any]:
    """Return the value at `keys` in a list, whose comparison treats NaN as equal to itself."""
    for key in keys:
        if isinstance(values, Mapping):
            values = values.get(key)
    return [values]


def _merge_values(
    base: dict[str, Any], changes: Mapping[Any, Any], base_directory: Path = Path(), parent_keys: tuple[str, ...] = ()
) -> dict[str, Any]:
    """Return the section `parent_keys` with `changes`, whose keys may be dotted at any level, applied to `base`."""
    merged = dict(base)
    for dotted_key, value in changes.items():
        key, dot, inner_key = str(dotted_key).partition(".")
        keys = (*parent_keys, key)
        section = _find_section_class(keys)
        if dot:
            value = {inner_key: value}
        if isinstance(value, os.PathLike):
            value = str(resolve_local_path(value))
        if section and isinstance(value, str) and "source" in section.model_fields:
            value = {"source": value}

        # YAML gives None for a section whose every line is commented out. For an optional model, None means unused.
        is_empty_section = value is None and key not in _OPTIONAL_MODEL_ROLES
        if section and (isinstance(value, Mapping) or is_empty_section):
            base_section = merged.get(key) or {}
            if not isinstance(base_section, dict):
                continue  # Validation reports the earlier value.
            value = _merge_values(base_section, value or {}, base_directory, keys)
        elif key == "source" and isinstance(value, str):
            role = parent_keys[-1] if parent_keys else ""
            with wrap_input_errors(f"The recipe's {'.'.join(keys)} cannot be {reprlib.repr(value)}"):
                value = _resolve_source(value, base_directory, role)
        merged[key] = value
    return merged


def _resolve_source(source: str, base_directory: Path, role: str) -> str:
    """Return a local `source` as an absolute path with its variables expanded. A public model's name is unchanged."""
    if is_url(source):
        return str(resolve_path(source))
    if _RELEASED_DEMO_MODELS in source and not (base_directory / source).exists():
        source = str(_DEMO_MODELS_DIRECTORY / source.rpartition(_RELEASED_DEMO_MODELS)[2])
    if not (base_directory / source).exists():
        for variable in re.findall(r"\$\{?(\w+)", source):
            if variable not in os.environ:
                raise InputError(f"The recipe's {role} is {source}, but the variable {variable} is not set.")
    expanded = os.path.expandvars(source)
    if source.startswith("$") and expanded != source:
        base_directory = Path()  # The variable was set in a shell, relative to the working directory.
    if _is_public_model(source, base_directory, role):
        return source
    return str(resolve_local_path(expanded, base_directory))


def _is_public_model(source: str, base_directory: Path, role: str) -> bool:
    """Return whether `source` has a known prefix, or has the form of a hub id and does not begin with a local name."""
    if source.startswith(PACK_PREFIX) or (role in MATCHER_ROLES and source.startswith(TIMM_PREFIX)):
        return True
    hub_pattern = _HUB_REPOSITORY_PATTERN + _HUB_FILE_PATTERNS_BY_ROLE.get(role, _ONNX_FILE_PATTERN)
    if role == "regularization" or not re.fullmatch(hub_pattern, source):
        return False
    return not (base_directory / source.partition("/")[0]).exists()


def _find_section_class(keys: tuple[str, ...]) -> type[BaseModel] | None:
    """Return the settings class at `keys`, or None if they name a single setting or nothing."""
    section: Any = Recipe
    for key in keys:
        if key not in section.model_fields:
            return None
        section = section.model_fields[key].annotation
        if key in _OPTIONAL_MODEL_ROLES and get_args(section):
            section = get_args(section)[0]
        if not (isinstance(section, type) and issubclass(section, BaseModel)):
            return None
    return section


def _describe_validation_error(details: Mapping[str, Any]) -> str:
    """Return a message for one of pydantic's error `details`. For an unknown key it suggests the closest one."""
    key = ".".join(map(str, details["loc"]))
    value = details["input"]
    if details["type"] != "extra_forbidden":
        reason = details["msg"].removeprefix("Value error, ")
        return f"The recipe's {key} cannot be {reprlib.repr(value)}: {reason[0].lower()}{reason[1:]}."
    while isinstance(value, dict) and value:
        inner_key, value = next(iter(value.items()))
        key += f".{inner_key}"
    [closest_key] = difflib.get_close_matches(key[:_MAX_COMPARED_KEY_LENGTH], list_recipe_keys(), n=1, cutoff=0)
    return f"Unknown recipe key '{key}'. Did you mean '{closest_key}'?"
