"""Resolve model sources to local files, downloading where necessary, and identify each by its content."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from agespan.common.errors import InputError, wrap_input_errors
from agespan.common.hashing import compute_fingerprint
from agespan.common.settings import ModelSettings
from agespan.common.storage.paths import StoragePath, get_file_size, is_url, parse_path, read_if_present
from agespan.config.models import MatcherSettings
from agespan.config.recipe import MATCHER_ROLES, PACK_PREFIX, TIMM_PREFIX, Recipe, is_remote_source
from agespan.config.synthesis import ModelsByRole
from agespan.manifests.schema import ModelInfo
from agespan.weights import editor_file
from agespan.weights.cache import fetch_local_copy
from agespan.weights.checksums import get_sha256
from agespan.weights.downloads import ModelDownloader, get_license_terms

LOCAL_SOURCE = "local"
"""Replaces a local path or a URL in shareable files."""
METRIC_MODEL_ROLES = ("inception", "clip")
"""The roles that only measure a finished dataset."""

# U-Nets that were trained on nothing but small aligned faces. Only these run without a safety checker.
_FACES_ONLY_UNET_SHA256 = {
    "demo": "41c51a6841d772da13049339549511c40ba060b6e32d5fc55a6eaddfaa8f9802",
    "testbed": "bfb197ced8bc2950a184dfb2007e53a8bda4b65679e29804cb25347201bb1ba0",
}
_DEMO_DETECTOR_SHA256 = "17af3ef476b37c857642bc3e472bb67117a50f5cd4fdce03f61cd511c98d1531"
_ONLINE_DOWNLOADER = ModelDownloader()
_PIPELINE_COMPONENTS = ("unet", "vae", "text_encoder", "tokenizer", "scheduler")
_CONFIG_SUFFIXES = (".json", ".txt")
_MODEL_SUFFIXES = (*_CONFIG_SUFFIXES, ".safetensors", ".bin")
_MIN_FULL_SIZE_FILE_BYTES = 1e9
_MIN_FULL_SIZE_CHANNEL_COUNT = 640
_STABLE_DIFFUSION_RESOLUTION = 512


@dataclass(frozen=True)
class LocalModel:
    """A model's file or directory on this machine."""

    path: Path
    info: ModelInfo
    """It holds no local path, so that it can be shared."""

    def get_resumable_info(self, record_path: StoragePath) -> ModelInfo:
        """Return `info`, with the hash under which the JSON file `record_path` knows this model.

        Format version 1 hashed an ONNX model without its external data, and work begun under that hash keeps it.
        """
        file_hash = get_sha256(self.path) if self.path.is_file() else self.info.sha256
        if file_hash != self.info.sha256 and f'"{file_hash}"'.encode() in (read_if_present(record_path) or b""):
            return self.info.model_copy(update={"sha256": file_hash})
        return self.info


def check_local_sources(recipe: Recipe) -> None:
    """Raise InputError if a path or URL in the `models` of `recipe` does not exist."""
    for role, settings in recipe.models:
        if settings and not is_remote_source(settings.source) and not parse_path(settings.source).exists():
            raise InputError(f"There is no {role.replace('_', ' ')} model at {settings.source} (models.{role}).")


def check_same_model(role: str, node_sha256: str | None, driver_sha256: str, driver_source: object) -> None:
    """Raise InputError unless a cluster node resolved `role` to the same content as the driver."""
    if node_sha256 != driver_sha256:
        raise InputError(f"A node's {role.replace('_', ' ')} model differs from the driver's, {driver_source}.")


def is_full_size_generator(source: str) -> bool:
    """Return whether a CPU would need hours for each identity. To avoid a download, any hub id counts as full-size."""
    if is_remote_source(source):
        return True
    path = parse_path(source)
    if path.is_file():
        return get_file_size(path) > _MIN_FULL_SIZE_FILE_BYTES
    with wrap_input_errors(f"The generator {source} is not a diffusers directory"):
        return max(_read_component_config(path, "unet")["block_out_channels"]) >= _MIN_FULL_SIZE_CHANNEL_COUNT


def read_generator_resolution(source: str) -> int:
    """Return the generator's image size, without a download. A hub id or a single file counts as 512 pixels."""
    if is_remote_source(source) or parse_path(source).is_file():
        return _STABLE_DIFFUSION_RESOLUTION
    with wrap_input_errors(f"The generator {source} is not a diffusers directory"):
        latent_size = _read_component_config(parse_path(source), "unet")["sample_size"]
        upsampling_count = len(_read_component_config(parse_path(source), "vae")["block_out_channels"]) - 1
        return latent_size * 2**upsampling_count


def is_demo_detector(detector: ModelSettings) -> bool:
    """Return whether the local file of `detector` is the bundled one, which finds only drawn faces."""
    return get_sha256(Path(detector.source)) == _DEMO_DETECTOR_SHA256


def redact_source(source: str) -> str:
    """Return a public model's `source` unchanged, and LOCAL_SOURCE for a path or a URL."""
    return source if is_remote_source(source) else LOCAL_SOURCE


def resolve_models(sources: Mapping[str, str], models: ModelsByRole) -> dict[str, LocalModel]:
    """Resolve `sources`, by role. The generator comes last, so that another role's error precedes its download."""
    resolved: dict[str, LocalModel] = {}
    for role in sorted(sources, key=lambda role: role == "generator"):
        resolved |= resolve_model(role, sources[role], models, _ONLINE_DOWNLOADER)
    return resolved


def resolve_model(role: str, source: str, models: ModelsByRole, downloader: ModelDownloader) -> dict[str, LocalModel]:
    """Resolve `source` for `role`, with any safety checker or configuration from `models` that it needs."""
    if role == "generator":
        return _resolve_generator(source, models, downloader)
    if role == "editor":
        return _resolve_editor(source, models, downloader)
    if role in MATCHER_ROLES:
        return {role: _resolve_matcher(role, source, downloader)}
    if role in (*METRIC_MODEL_ROLES, "lpips"):
        return {role: _resolve_directory(role, source, downloader)}
    return {role: _resolve_file(role, source, downloader)}


def resolve_matcher(settings: MatcherSettings, role: str = "matcher") -> tuple[MatcherSettings, ModelInfo]:
    """Return `settings` with a local source, which any process on this machine can load, and the model's info."""
    model = _resolve_matcher(role, settings.source, _ONLINE_DOWNLOADER)
    return settings.model_copy(update={"source": str(model.path)}), model.info


def resolve_onnx_settings[Model: ModelSettings](role: str, settings: Model) -> Model:
    """Return the `settings` of an ONNX model with a local source."""
    return settings.model_copy(update={"source": str(resolve_onnx_model(role, settings.source).path)})


def resolve_onnx_model(role: str, source: str) -> LocalModel:
    return _resolve_file(role, source, _ONLINE_DOWNLOADER)


def _read_component_config(pipeline_directory: StoragePath, component: str) -> dict[str, Any]:
    return json.loads((pipeline_directory / component / "config.json").read_bytes())


def _resolve_editor(source: str, models: ModelsByRole, downloader: ModelDownloader) -> dict[str, LocalModel]:
    """Resolve an editor, and a safety checker unless it needs none. From a directory, only one file is fetched."""
    if not is_remote_source(source) and parse_path(source).is_dir():
        source = str(parse_path(source) / editor_file.EDITOR_FILE_NAME)
    editor = _resolve_file("editor", source, downloader, "a directory in which 'agespan train-editor' has finished")
    if editor_file.read_editor_info(editor.path).faces_only:
        return {"editor": editor}
    return {"editor": editor, "safety_checker": _resolve_safety_checker(models, downloader)}


def _resolve_generator(source: str, models: ModelsByRole, downloader: ModelDownloader) -> dict[str, LocalModel]:
    """Resolve a generator, a safety checker unless it needs none, and the configuration for a single file."""
    if not is_remote_source(source):
        path = fetch_local_copy(source)
    elif source.count("/") > 1:
        path = downloader.get_hub_file(source)
    else:
        path = downloader.get_pipeline(source)
    if path.is_file():
        return {
            "generator": _make_local_model(path, source, get_sha256(path)),
            "generator_config": _resolve_generator_config(models.generator_config.source, downloader),
            "safety_checker": _resolve_safety_checker(models, downloader),
        }

    with wrap_input_errors(f"The generator {source} is not a diffusers directory"):
        hashes = {component: _hash_model_files(path / component) for component in _PIPELINE_COMPONENTS}
    resolved = {"generator": _make_local_model(path, source, compute_fingerprint(hashes))}
    unet_hashes = [sha256 for name, sha256 in hashes["unet"].items() if name != "config.json"]
    is_faces_only = len(unet_hashes) == 1 and unet_hashes[0] in _FACES_ONLY_UNET_SHA256.values()
    checker_path = path / "safety_checker"
    if checker_path.is_dir():
        checker_hash = compute_fingerprint(_hash_model_files(checker_path))
        resolved["safety_checker"] = _make_local_model(checker_path, source, checker_hash)
    elif not is_faces_only:
        resolved["safety_checker"] = _resolve_safety_checker(models, downloader)
    return resolved


def _resolve_safety_checker(models: ModelsByRole, downloader: ModelDownloader) -> LocalModel:
    return _resolve_directory("safety checker", models.safety_checker.source, downloader)


def _resolve_generator_config(source: str, downloader: ModelDownloader) -> LocalModel:
    """Resolve the configuration and tokenizer files of a diffusers pipeline, without its weights."""
    path = downloader.get_pipeline_config(source) if is_remote_source(source) else fetch_local_copy(source)
    with wrap_input_errors(f"models.generator_config, {source}, is not a diffusers directory"):
        hashes = {
            component: _hash_model_files(path / component, _CONFIG_SUFFIXES) for component in _PIPELINE_COMPONENTS
        }
    return _make_local_model(path, source, compute_fingerprint(hashes))


def _resolve_directory(role: str, source: str, downloader: ModelDownloader) -> LocalModel:
    """Resolve a timm or transformers model. For `inception`, the single file of the standard weights also serves."""
    path = downloader.get_model_directory(source, role) if is_remote_source(source) else fetch_local_copy(source)
    with wrap_input_errors(f"The {role} {source} is not a model directory"):
        if role == "inception" and path.is_file():
            return _make_local_model(path, source, get_sha256(path))
        return _make_local_model(path, source, compute_fingerprint(_hash_model_files(path)))


def _resolve_matcher(role: str, source: str, downloader: ModelDownloader) -> LocalModel:
    """Resolve an ONNX file, a checkpoint, or a timm model's name or directory."""
    if source.startswith(TIMM_PREFIX):
        directory = downloader.get_model_directory(_get_timm_repository(source), role)
    elif not is_remote_source(source) and parse_path(source).is_dir():
        directory = fetch_local_copy(source)
    else:
        return _resolve_file(role, source, downloader, "an ONNX file, a checkpoint or a timm model")
    return _make_local_model(directory, source, compute_fingerprint(_hash_model_files(directory)))


def _get_timm_repository(source: str) -> str:
    """Return the hub repository that a `timm:` source names directly, or through a pretrained model's name."""
    name = source.removeprefix(TIMM_PREFIX)
    if "/" in name:
        return name
    import timm

    with wrap_input_errors(f"'{source}' should name a pretrained model, such as {TIMM_PREFIX}resnet18.a1_in1k"):
        config = timm.models.get_pretrained_cfg(name)
        if not (config and config.hf_hub_id):
            raise ValueError("timm has no weights of that name on the hub")
        return config.hf_hub_id


def _resolve_file(role: str, source: str, downloader: ModelDownloader, expected: str = "an ONNX file") -> LocalModel:
    """Resolve a single-file model. `expected` describes a valid source in the error for a missing file."""
    if source.startswith(PACK_PREFIX):
        path = downloader.get_pack_file(source)
    elif is_remote_source(source):
        path = downloader.get_hub_file(source)
    else:
        path = fetch_local_copy(source)
    if not path.is_file():
        location = path if is_remote_source(source) else source
        raise InputError(f"There is no {role} model at {location}. models.{role} should name {expected}.")
    return _make_local_model(path, source, _hash_model_file(path, source))


def _make_local_model(path: Path, source: str, sha256: str) -> LocalModel:
    return LocalModel(path, ModelInfo(source=redact_source(source), sha256=sha256, terms=get_license_terms(source)))


def _hash_model_file(path: Path, source: str) -> str:
    """Return the SHA-256 of `path`, or for an ONNX model with external data, a fingerprint of all its files."""
    from agespan.weights.external_data import list_external_data  # onnx is slow to import.

    locations = list_external_data(path)
    if not locations:
        return get_sha256(path)
    message_prefix = f"The ONNX model {source} stores weights in the external data file"
    if is_url(source) or (is_remote_source(source) and not source.startswith(PACK_PREFIX)):
        raise InputError(
            f"{message_prefix} {locations[0]}, but only single-file ONNX models are downloaded. Copy its files to one "
            "local directory and use the model's path, or merge them there: onnx.save(onnx.load(MODEL), MERGED)."
        )
    for location in locations:
        if Path(location).is_absolute() or ".." in Path(location).parts or not (path.parent / location).is_file():
            raise InputError(f"{message_prefix} {location}, which is not in {path.parent}.")
    data_hashes = {location: get_sha256(path.parent / location) for location in locations}
    return compute_fingerprint(get_sha256(path), data_hashes)


def _hash_model_files(directory: Path, suffixes: tuple[str, ...] = _MODEL_SUFFIXES) -> dict[str, str]:
    """Return the SHA-256 of each file in `directory` that a loader would read, by name.

    That excludes variants such as `model.fp16.bin`, and pickles beside safetensors files.
    """
    paths = [path for path in sorted(directory.iterdir()) if path.suffix in suffixes]
    if not any(".index." in path.name for path in paths):  # An index may name any file.
        paths = [path for path in paths if path.name.count(".") == 1]
        if any(path.suffix == ".safetensors" for path in paths):
            paths = [path for path in paths if path.suffix != ".bin"]
    return {path.name: get_sha256(path) for path in paths if not path.name.startswith(".")}
