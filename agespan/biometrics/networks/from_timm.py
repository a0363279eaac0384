"""Load a matcher from a timm model directory."""

import json
from pathlib import Path
from typing import Any

import timm
import torch
from torch import nn

from agespan.biometrics.framing import CROP_SIZE
from agespan.biometrics.networks.adapter import MatcherAdapter
from agespan.biometrics.preprocessing import Preprocessing
from agespan.config.models import CropModelSettings

# A last layer of one of these sizes returns a face embedding. Any other is a classifier, and is removed.
_EMBEDDING_SIZES = (128, 256, 512)
# timm would load other files too, but the directory's hash would not cover them.
_WEIGHT_FILE_NAMES = ("model.safetensors", "pytorch_model.bin")
_MAX_ERROR_LENGTH = 300


def load_timm_matcher(settings: CropModelSettings) -> MatcherAdapter:
    """Load the directory `settings.source`. Raise ValueError unless it is a complete timm model.

    This reseeds torch's CPU generator, which `load_torch_matcher` restores.
    """
    directory = Path(settings.source)
    _check_directory(directory)
    layers = _create_model(directory, seed=0)
    _check_all_tensors_loaded(layers, _create_model(directory, seed=1))
    if layers.num_classes not in _EMBEDDING_SIZES:
        layers.reset_classifier(0)

    input_config = layers.pretrained_cfg
    preprocessing = Preprocessing(
        mean=tuple(255 * value for value in input_config["mean"]),
        std=tuple(255 * value for value in input_config["std"]),
    )
    input_size = tuple(input_config["input_size"][1:])
    if input_size != (CROP_SIZE, CROP_SIZE) and not _accepts_crop_size(layers.eval()):
        layers = nn.Sequential(nn.Upsample(input_size, mode="bilinear"), layers)
    return MatcherAdapter(layers, preprocessing.apply_overrides(settings), requires_host_sync=True)


def _check_directory(directory: Path) -> None:
    """Raise ValueError unless `directory` has a timm configuration and a weight file."""
    config_path = directory / "config.json"
    config = json.loads(config_path.read_bytes()) if config_path.is_file() else {}
    if not timm.is_model(str(config.get("architecture"))):
        raise ValueError(
            "a directory must have a config.json that names a timm architecture. For other formats, set source to the "
            "file"
        )
    if not any((directory / name).is_file() for name in _WEIGHT_FILE_NAMES):
        raise ValueError(f"it has no {' or '.join(_WEIGHT_FILE_NAMES)}")


def _create_model(directory: Path, seed: int) -> Any:
    """Load `directory` with timm, which converts each architecture's older tensor names and reads only weights."""
    torch.default_generator.manual_seed(seed)
    try:
        return timm.create_model(f"local-dir:{directory}", pretrained=True, exportable=True)
    except RuntimeError as error:
        # Callers report only the first line, and the later ones name the mismatched tensors.
        single_line = " ".join(str(error).split())
        raise ValueError(single_line[:_MAX_ERROR_LENGTH]) from error


def _check_all_tensors_loaded(layers: nn.Module, reseeded_layers: nn.Module) -> None:
    """Raise ValueError if a tensor depends on the seed: for some architectures, timm silently leaves one random."""
    reseeded_tensors = reseeded_layers.state_dict()
    missing = [
        name
        for name, tensor in layers.state_dict().items()
        if not tensor.allclose(reseeded_tensors[name], equal_nan=True)
    ]
    if missing:
        raise ValueError(f"it lacks {len(missing)} tensor(s), such as {missing[0]}")


def _accepts_crop_size(layers: Any) -> bool:
    """Return whether `layers` take aligned crops without resizing."""
    # Position embeddings fit one size, and resampling them at run time cannot be exported.
    if layers.pretrained_cfg.get("fixed_input_size") or getattr(layers, "dynamic_img_size", False):
        return False
    try:
        layers(torch.zeros(1, 3, CROP_SIZE, CROP_SIZE))
    except RuntimeError, AssertionError:  # Some architectures need a multiple of 32.
        return False
    return True
