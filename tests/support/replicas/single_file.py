"""Convert a diffusers pipeline to a single-file checkpoint, with the tensor names of the original CompVis code."""

import json
import re
import shutil
from pathlib import Path

import torch
from diffusers import AutoencoderKL, UNet2DConditionModel
from safetensors.torch import load_file, save_file
from transformers import CLIPTextModel

# The prefixes of each component's tensor names in a checkpoint.
UNET_PREFIX = "model.diffusion_model."
VAE_PREFIX = "first_stage_model."
TEXT_ENCODER_PREFIX = "cond_stage_model.transformer."

COMPONENT_CLASSES = {"unet": UNet2DConditionModel, "vae": AutoencoderKL, "text_encoder": CLIPTextModel}

_RESNET_LAYER_NAMES = {
    "norm1": "in_layers.0",
    "conv1": "in_layers.2",
    "norm2": "out_layers.0",
    "conv2": "out_layers.3",
    "time_emb_proj": "emb_layers.1",
    "conv_shortcut": "skip_connection",
}


def export_checkpoint(pipeline_directory, checkpoint_path, config_directory):
    """Write the pipeline's weights to `checkpoint_path`, and copy its other files to `config_directory`."""
    shutil.copytree(pipeline_directory, config_directory, ignore=shutil.ignore_patterns("*.safetensors", "*.bin"))
    save_checkpoint(convert_pipeline_tensors(Path(pipeline_directory)), checkpoint_path)


def save_checkpoint(tensors, checkpoint_path):
    """Write `tensors` as a .safetensors or .ckpt file, according to the suffix, and return `checkpoint_path`."""
    if checkpoint_path.suffix == ".safetensors":
        save_file(tensors, checkpoint_path)
    else:
        torch.save({"global_step": 1, "state_dict": tensors}, checkpoint_path)
    return checkpoint_path


def convert_pipeline_tensors(pipeline_directory):
    """Return the tensors of the pipeline's U-Net, autoencoder and text encoder, by their names in a checkpoint."""
    return {
        **_convert_unet(*_read_component(pipeline_directory / "unet")),
        **_convert_vae(*_read_component(pipeline_directory / "vae")),
        **_convert_text_encoder(*_read_component(pipeline_directory / "text_encoder")),
        "alphas_cumprod": torch.ones(1000),
    }


def _read_component(component_directory):
    """Return the state dict and the config of one pipeline component."""
    state_dict = load_file(next(component_directory.glob("*.safetensors")))
    config = json.loads((component_directory / "config.json").read_text())
    return state_dict, config


def _convert_unet(state_dict, config):
    module_names = _map_unet_module_names(config)
    tensors = {}
    for key, tensor in state_dict.items():
        module_name = next(name for name in module_names if key.startswith(f"{name}."))
        key_parts = key.removeprefix(f"{module_name}.").split(".")
        if "resnets" in module_name:
            key_parts = [_RESNET_LAYER_NAMES.get(part, part) for part in key_parts]
        tensors[UNET_PREFIX + ".".join([module_names[module_name], *key_parts])] = tensor
    return tensors


def _map_unet_module_names(config):
    """Map diffusers' module names, which number layers per level, to CompVis's, which number them consecutively."""
    module_names = {
        "conv_in": "input_blocks.0.0",
        "conv_norm_out": "out.0",
        "conv_out": "out.2",
        "time_embedding.linear_1": "time_embed.0",
        "time_embedding.linear_2": "time_embed.2",
        "mid_block.resnets.0": "middle_block.0",
        "mid_block.attentions.0": "middle_block.1",
        "mid_block.resnets.1": "middle_block.2",
    }
    blocks_per_level = config["layers_per_block"] + 1
    for level, up_block_type in enumerate(config["up_block_types"]):
        first_block = level * blocks_per_level
        last_block = first_block + blocks_per_level - 1
        for layer in range(blocks_per_level):
            block = first_block + layer
            for index, module_type in enumerate(["resnets", "attentions"]):
                module_names[f"down_blocks.{level}.{module_type}.{layer}"] = f"input_blocks.{block + 1}.{index}"
                module_names[f"up_blocks.{level}.{module_type}.{layer}"] = f"output_blocks.{block}.{index}"
        upsampler_index = 2 if "Attn" in up_block_type else 1
        module_names[f"down_blocks.{level}.downsamplers.0.conv"] = f"input_blocks.{last_block + 1}.0.op"
        module_names[f"up_blocks.{level}.upsamplers.0"] = f"output_blocks.{last_block}.{upsampler_index}"
    return module_names


def _convert_vae(state_dict, config):
    last_level = len(config["up_block_types"]) - 1
    replacements = {
        r"down_blocks": "down",
        r"up_blocks\.(\d)": lambda match: f"up.{last_level - int(match[1])}",
        r"mid_block\.resnets\.(\d)": lambda match: f"mid.block_{int(match[1]) + 1}",
        r"mid_block\.attentions\.0": "mid.attn_1",
        r"samplers\.0": "sample",
        r"resnets": "block",
        r"conv_shortcut": "nin_shortcut",
        r"(?:conv|group)_(norm)|to_([qkv])": r"\1\2",
        r"to_out\.0": "proj_out",
    }
    tensors = {}
    for key, tensor in state_dict.items():
        for pattern, replacement in replacements.items():
            key = re.sub(pattern, replacement, key)
        # The original attention layers are 1 × 1 convolutions, where those of diffusers are linear layers.
        tensors[VAE_PREFIX + key] = tensor[..., None, None] if tensor.ndim == 2 else tensor
    return tensors


def _convert_text_encoder(state_dict, config):
    position_ids = torch.arange(config["max_position_embeddings"])[None]
    tensors = {**state_dict, "embeddings.position_ids": position_ids}
    return {
        f"{TEXT_ENCODER_PREFIX}text_model.{key.removeprefix('text_model.')}": tensor for key, tensor in tensors.items()
    }
