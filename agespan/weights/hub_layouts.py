"""The files of a hub repository that make up each kind of model. The public functions are `ModelGetter`s.

A model's fingerprint covers its cached files, so selecting other files stops existing datasets from resuming.
"""

import json
import re
from collections.abc import Mapping
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from agespan.weights.hub_cache import Snapshot

_DIFFUSERS_WEIGHTS = {"safetensors": "diffusion_pytorch_model.safetensors", "bin": "diffusion_pytorch_model.bin"}
_TRANSFORMERS_WEIGHTS = {"safetensors": "model.safetensors", "bin": "pytorch_model.bin"}
_WEIGHTS_BY_COMPONENT = {
    "unet": _DIFFUSERS_WEIGHTS,
    "vae": _DIFFUSERS_WEIGHTS,
    "text_encoder": _TRANSFORMERS_WEIGHTS,
    "safety_checker": _TRANSFORMERS_WEIGHTS,
}
_GENERATOR_NETWORKS = ("unet", "vae", "text_encoder")
_SCHEDULER_CONFIG = "scheduler/scheduler_config.json"


def get_pipeline(snapshot: Snapshot) -> Path:
    """Get a Stable Diffusion pipeline without variants such as `fp16`, as diffusers selects its files."""
    model_index = json.loads(snapshot.get_file("model_index.json").read_bytes())
    networks = list(_GENERATOR_NETWORKS)
    if _has_safety_checker(snapshot, model_index):
        networks.append("safety_checker")
        snapshot.ensure_files(["feature_extractor/preprocessor_config.json"])
    snapshot.ensure_files([_SCHEDULER_CONFIG, *_list_files(snapshot, "scheduler")])
    snapshot.ensure_files([*_list_vocabulary_files(snapshot, "tokenizer/"), *_list_files(snapshot, "tokenizer")])

    is_all_safetensors = all(_list_weight_files(snapshot, network, "safetensors") for network in networks)
    for network in networks:
        uses_pickle = not is_all_safetensors and bool(_list_weight_files(snapshot, network, "bin"))
        _ensure_network_files(snapshot, network, "bin" if uses_pickle else "safetensors")
    return snapshot.directory


def get_pipeline_config(snapshot: Snapshot) -> Path:
    """Get a pipeline's configuration and tokenizer, without its weights."""
    for network in _GENERATOR_NETWORKS:
        snapshot.get_file(f"{network}/config.json")
    snapshot.ensure_files([_SCHEDULER_CONFIG, *_list_vocabulary_files(snapshot, "tokenizer/")])
    for component in (*_GENERATOR_NETWORKS, "tokenizer", "scheduler"):
        snapshot.ensure_files(_list_text_files(snapshot, component))
    return snapshot.directory


def get_model_directory(snapshot: Snapshot, role: str) -> Path:
    """Get a timm or transformers model, with the preprocessing files that `role` needs."""
    file_names = ["config.json", *_list_text_files(snapshot, ".")]
    if role in ("safety checker", "clip"):
        file_names.append("preprocessor_config.json")
    if role == "clip":
        file_names += _list_vocabulary_files(snapshot, "")
    snapshot.ensure_files(file_names)
    is_pickle_only = "pytorch_model.bin" in snapshot.file_names and "model.safetensors" not in snapshot.file_names
    snapshot.get_file("pytorch_model.bin" if is_pickle_only else "model.safetensors")
    return snapshot.directory


def _has_safety_checker(snapshot: Snapshot, model_index: Mapping[str, Any]) -> bool:
    """Return whether the pipeline includes a safety checker. `model_index` may list an absent one as `[null, null]`."""
    if "safety_checker" not in model_index:
        return False
    has_files = bool(_list_files(snapshot, "safety_checker"))
    is_declared = any(model_index["safety_checker"] or ())
    return has_files or (is_declared and snapshot.may_contain("safety_checker/config.json"))


def _ensure_network_files(snapshot: Snapshot, network: str, suffix: str) -> None:
    """Request the configuration of `network`, and its single or sharded weight files that have `suffix`."""
    snapshot.get_file(f"{network}/config.json")
    weights_name = f"{network}/{_WEIGHTS_BY_COMPONENT[network][suffix]}"
    index_name = f"{weights_name}.index.json"
    if index_name in snapshot.file_names:
        shard_index = json.loads(snapshot.get_file(index_name).read_bytes())
        snapshot.ensure_files({f"{network}/{shard_name}" for shard_name in shard_index["weight_map"].values()})
    else:
        snapshot.get_file(weights_name)
    snapshot.ensure_files(_list_weight_files(snapshot, network, suffix))


def _list_files(snapshot: Snapshot, directory: str) -> list[str]:
    """Return the repository's files that are directly in `directory`, which is `.` for its root."""
    return [name for name in snapshot.file_names if str(PurePosixPath(name).parent) == directory]


def _list_text_files(snapshot: Snapshot, directory: str) -> list[str]:
    return [name for name in _list_files(snapshot, directory) if name.endswith((".json", ".txt"))]


def _list_weight_files(snapshot: Snapshot, component: str, suffix: str) -> list[str]:
    """Return the weight files, shards and shard indexes of `component` that have `suffix` and are not variants."""
    pattern = rf"{component}/((diffusion_)?pytorch_)?model(-\d{{5}}-of-\d{{5}})?\.{suffix}(\.index\.json)?"
    return [name for name in snapshot.file_names if re.fullmatch(pattern, name)]


def _list_vocabulary_files(snapshot: Snapshot, prefix: str) -> list[str]:
    """Return the files, starting with `prefix`, that a tokenizer needs in order to load."""
    has_single_file = f"{prefix}tokenizer.json" in snapshot.file_names
    names = ["tokenizer.json"] if has_single_file else ["vocab.json", "merges.txt"]
    return [prefix + name for name in ("tokenizer_config.json", *names)]
