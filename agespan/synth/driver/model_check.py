"""Check each model of a recipe on the local machine, for `agespan models`."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from safetensors import safe_open

from agespan.biometrics.age import AgeEstimator
from agespan.biometrics.attribute_model import AttributeModel
from agespan.biometrics.detect import Detector
from agespan.biometrics.embed import Matcher
from agespan.biometrics.quality import QualityScorer
from agespan.biometrics.runtime import InferenceRuntime, OnnxModel
from agespan.biometrics.sex import SexClassifier
from agespan.common.errors import InputError, wrap_input_errors
from agespan.config.recipe import MATCHER_ROLES, PACK_PREFIX, Recipe, is_remote_source
from agespan.synth.backends.registry import get_model_sources
from agespan.synth.results import ModelStatus
from agespan.torch_utils.device_selection import should_use_local_gpu
from agespan.weights import resolver
from agespan.weights.downloads import ModelDownloader, ModelNotCachedError, get_license_terms, get_pack_directory

type _FaceModel = Detector | Matcher | AttributeModel | QualityScorer

_FACE_MODEL_CLASSES: dict[str, Callable[[Any, InferenceRuntime], _FaceModel]] = {
    "detector": Detector,
    "age": AgeEstimator,
    "sex": SexClassifier,
    "quality": QualityScorer,
    **dict.fromkeys(MATCHER_ROLES, Matcher),
}
_WEIGHTED_COMPONENTS = ("unet", "vae", "text_encoder")


def check_recipe_models(recipe: Recipe, *, download: bool) -> list[ModelStatus]:
    """Return the status of each model that a build needs. Absent models are fetched only with `download`."""
    use_gpu = should_use_local_gpu(recipe)
    downloader = ModelDownloader(offline=not download)
    statuses = []
    for role, source in get_model_sources(recipe).items():
        status = _make_status(role, source, use_gpu=use_gpu)
        try:
            models = resolver.resolve_model(role, source, recipe.models, downloader)
        except ModelNotCachedError as error:
            statuses.append(status | {"state": "not downloaded", "notes": [f"--download fetches {error}."]})
        except InputError as error:
            statuses.append(status | {"state": "broken", "notes": [str(error)]})
        else:
            # A generator or an editor may add its safety checker.
            for model_role, model in models.items():
                is_redacted = model_role == role and model.info.source == resolver.LOCAL_SOURCE
                model_source = source if is_redacted else model.info.source
                statuses.append(_check_local_model(recipe, model_role, model_source, model, use_gpu=use_gpu))
    return statuses


def _make_status(role: str, source: str, *, use_gpu: bool) -> ModelStatus:
    return {
        "role": role,
        "source": source,
        "terms": get_license_terms(source),
        "sha256": None,
        "path": None,
        "device": "cuda" if use_gpu else "cpu",
        "state": "ready",
        "notes": [],
    }


def _check_local_model(
    recipe: Recipe, role: str, source: str, model: resolver.LocalModel, *, use_gpu: bool
) -> ModelStatus:
    """Load a face analysis model, or check a larger model's files for completeness."""
    status = _make_status(role, source, use_gpu=use_gpu)
    status["terms"] = model.info.terms
    status["sha256"] = model.info.sha256
    status["path"] = str(model.path)
    status["notes"] = _list_pack_nesting_notes(source, model.path)
    try:
        if role not in _FACE_MODEL_CLASSES:
            _check_weight_files(role, model.path)
            return status
        onnx_model = _load_face_model(recipe, role, model.path, InferenceRuntime(use_gpu))
    except InputError as error:
        note = f"{str(error).rstrip('.')}. {_suggest_download(source, model.path)}".strip()
        return status | {"state": "broken", "notes": [note]}
    if onnx_model and onnx_model.conversion_error:
        status["device"] = "cpu"
        status["notes"].append(f"It stays on the CPU, because {onnx_model.conversion_error}.")
    return status


def _load_face_model(recipe: Recipe, role: str, path: Path, runtime: InferenceRuntime) -> OnnxModel | None:
    settings = getattr(recipe.models, role) or recipe.models.matcher
    return _FACE_MODEL_CLASSES[role](settings.model_copy(update={"source": str(path)}), runtime).model


def _check_weight_files(role: str, path: Path) -> None:
    """Raise InputError if a safetensors file is truncated, or if a generator's component has no weights."""
    files = [path] if path.is_file() else sorted(path.rglob("*.safetensors"))
    for file in files:
        if file.suffix == ".safetensors":
            with wrap_input_errors(f"{file} is cut off or damaged"):
                safe_open(file, "numpy")
    if role == "generator" and path.is_dir():
        for component in _WEIGHTED_COMPONENTS:
            if not any(file.suffix in (".safetensors", ".bin") for file in (path / component).iterdir()):
                raise InputError(f"{path / component} has no weights")


def _list_pack_nesting_notes(source: str, path: Path) -> list[str]:
    """Return a note if the file at `path` is in a subdirectory of its insightface pack."""
    if not source.startswith(PACK_PREFIX) or path.parent == get_pack_directory(source):
        return []
    return [
        "The pack is nested too deep. agespan reads it, but insightface cannot: move its files up to "
        f"{get_pack_directory(source)}."
    ]


def _suggest_download(source: str, path: Path) -> str:
    """Return how to download a broken model again, or an empty string for a local one."""
    if not is_remote_source(source) or source == resolver.LOCAL_SOURCE:
        return ""
    if source.startswith(PACK_PREFIX):
        cache_path = get_pack_directory(source)
    else:
        cache_path = next((parent for parent in path.parents if parent.name.startswith("models--")), path)
    return f"If it was only half downloaded, delete {cache_path} and run 'agespan models --download'."
