"""Load Stable Diffusion 1.x from a single file with the original CompVis key names.

This calls diffusers' key converters and not its `from_single_file`, which leaves missing tensors uninitialized
without an error, and has one vague message for every unreadable file.
"""

import json
import re
from pathlib import Path

from accelerate import init_empty_weights
from diffusers import AutoencoderKL, UNet2DConditionModel
from diffusers.loaders.single_file_utils import (
    convert_ldm_clip_checkpoint,
    convert_ldm_unet_checkpoint,
    convert_ldm_vae_checkpoint,
)
from torch import nn
from transformers import CLIPTextConfig, CLIPTextModel

from agespan.torch_utils.state_dict import StateDict, read_checkpoint

_KEY_PREFIXES = {
    "U-Net": "model.diffusion_model.",
    "VAE": "first_stage_model.",
    "text encoder": "cond_stage_model.transformer.",
}
# Some tools save these with the text encoder, but Stable Diffusion never reads them.
_IGNORED_KEY_PREFIXES = ("embeddings.position_ids", "text_projection", "logit_scale")


def load_single_file_checkpoint(
    path: Path, config_directory: Path
) -> tuple[UNet2DConditionModel, AutoencoderKL, CLIPTextModel]:
    """Return the models at `path` in float32. Raise ValueError if the file is corrupt, incomplete or another model.

    `config_directory` is a diffusers directory that defines the architecture. Its weights are not needed.
    """
    tensors, metadata = read_checkpoint(path)
    _check_model_kind(tensors, metadata)
    with init_empty_weights():
        unet = UNet2DConditionModel.from_config(json.loads((config_directory / "unet/config.json").read_bytes()))
        vae = AutoencoderKL.from_config(json.loads((config_directory / "vae/config.json").read_bytes()))
        text_encoder = CLIPTextModel(CLIPTextConfig.from_json_file(config_directory / "text_encoder/config.json"))

    tensors_by_component = _split_by_component(tensors)
    try:
        _assign_weights(unet, "U-Net", convert_ldm_unet_checkpoint(tensors_by_component["U-Net"], unet.config))
        _assign_weights(vae, "VAE", convert_ldm_vae_checkpoint(tensors_by_component["VAE"], vae.config))
    except KeyError as error:
        raise ValueError(f"it lacks the tensor {error.args[0]}") from error
    # A merged file may have a tensor both with and without `text_model.`. After sorting, the former takes precedence.
    text_items = sorted(convert_ldm_clip_checkpoint(tensors_by_component["text encoder"]).items())
    text_tensors = {key.removeprefix("text_model."): tensor for key, tensor in text_items}
    _assign_weights(text_encoder, "text encoder", text_tensors)
    return unet, vae, text_encoder


def _check_model_kind(tensors: StateDict, metadata: dict[str, str]) -> None:
    """Raise ValueError, naming the kind, if the checkpoint is a known kind other than Stable Diffusion 1.x."""

    def has_key(pattern: str) -> bool:
        return any(re.search(pattern, key) for key in tensors)

    input_weight = tensors.get(f"{_KEY_PREFIXES['U-Net']}input_blocks.0.0.weight")
    output_weight = tensors.get(f"{_KEY_PREFIXES['U-Net']}out.2.weight")
    has_extra_inputs = (
        input_weight is not None and output_weight is not None and input_weight.size(1) != len(output_weight)
    )
    prediction_types = [metadata.get(f"modelspec.{key}", "") for key in ("prediction_type", "predict_key")]
    matches_by_kind = {
        "a LoRA adapter": input_weight is None and has_key(r"(^|[._])lora[._]"),
        "an SDXL model": has_key(r"^model\.diffusion_model\.label_emb\.0\.|^conditioner\.embedders\.1\."),
        "a Stable Diffusion 2 model": has_key(r"^(cond_stage_model|conditioner\.embedders\.0)\.model\."),
        "an inpainting or image-editing model": has_extra_inputs,
        # Its tensors have the usual names and shapes, so it would load and then generate noise.
        "a v-prediction model": "v_pred" in tensors or any(value.startswith("v") for value in prediction_types),
    }
    for kind, is_match in matches_by_kind.items():
        if is_match:
            raise ValueError(f"it is {kind}, and agespan takes a whole, standard Stable Diffusion 1.x model")


def _split_by_component(tensors: StateDict) -> dict[str, StateDict]:
    """Group `tensors` by `_KEY_PREFIXES`. As in diffusers, this omits the `model_ema` copy of the U-Net."""
    tensors_by_component = {
        component: {key: tensor for key, tensor in tensors.items() if key.startswith(prefix)}
        for component, prefix in _KEY_PREFIXES.items()
    }
    missing_components = [component for component, subset in tensors_by_component.items() if not subset]
    if missing_components:
        raise ValueError(
            f"it holds no {' and no '.join(missing_components)} under Stable Diffusion 1.x's original names"
        )
    return tensors_by_component


def _assign_weights(model: nn.Module, component: str, tensors: StateDict) -> None:
    """Make `tensors` the weights of the empty `model`. Raise ValueError, naming `component`, for any mismatch."""
    expected_tensors = model.state_dict()
    missing_keys = sorted(key for key in expected_tensors if tensors.get(key) is None)  # Converters may return None.
    if missing_keys:
        raise ValueError(f"its {component} lacks {len(missing_keys)} tensors, such as {missing_keys[0]}")
    extra_keys = sorted(
        key for key in tensors.keys() - expected_tensors.keys() if not key.startswith(_IGNORED_KEY_PREFIXES)
    )
    if extra_keys:
        raise ValueError(
            f"its {component} has {len(extra_keys)} tensors that the configuration lacks, such as {extra_keys[0]}"
        )
    for key, expected_tensor in expected_tensors.items():
        shape = list(tensors[key].shape)
        expected_shape = list(expected_tensor.shape)
        if shape != expected_shape:
            raise ValueError(f"its {component}'s {key} is {shape}, where the configuration has {expected_shape}")
    model.load_state_dict({key: tensors[key].float() for key in expected_tensors}, assign=True)
    model.eval()
