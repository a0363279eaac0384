"""A narrow, random-weight replica of Stable Diffusion 1.5's hub repository.

It has the published file listing, config keys, tensor names, blocks and 512-pixel resolution. Only the widths, and with
them the counts of attention heads and normalization groups, are smaller.
"""

import json
import re
from itertools import chain, islice, product

import safetensors.torch
import torch
from diffusers import AutoencoderKL, UNet2DConditionModel
from diffusers.pipelines.stable_diffusion.safety_checker import StableDiffusionSafetyChecker
from transformers import CLIPConfig, CLIPTextConfig, CLIPTextModel

_TEXT_WIDTH = 16
_MERGE_COUNT = 48894
_START_TOKEN = "<|startoftext|>"
_END_TOKEN = "<|endoftext|>"
_VERSION = {"_diffusers_version": "0.6.0"}

_MODEL_INDEX = {
    "_class_name": "StableDiffusionPipeline",
    **_VERSION,
    "feature_extractor": ["transformers", "CLIPImageProcessor"],
    "safety_checker": ["stable_diffusion", "StableDiffusionSafetyChecker"],
    "scheduler": ["diffusers", "PNDMScheduler"],
    "text_encoder": ["transformers", "CLIPTextModel"],
    "tokenizer": ["transformers", "CLIPTokenizer"],
    "unet": ["diffusers", "UNet2DConditionModel"],
    "vae": ["diffusers", "AutoencoderKL"],
}
_SCHEDULER_CONFIG = {
    "_class_name": "PNDMScheduler",
    **_VERSION,
    "beta_end": 0.012,
    "beta_schedule": "scaled_linear",
    "beta_start": 0.00085,
    "clip_sample": False,
    "num_train_timesteps": 1000,
    "set_alpha_to_one": False,
    "skip_prk_steps": True,
    "steps_offset": 1,
    "trained_betas": None,
}
_UNET_CONFIG = {
    "_class_name": "UNet2DConditionModel",
    **_VERSION,
    "act_fn": "silu",
    "attention_head_dim": 1,  # The number of heads, despite its name.
    "block_out_channels": [8, 16, 32, 32],
    "center_input_sample": False,
    "cross_attention_dim": _TEXT_WIDTH,
    "down_block_types": [*["CrossAttnDownBlock2D"] * 3, "DownBlock2D"],
    "downsample_padding": 1,
    "flip_sin_to_cos": True,
    "freq_shift": 0,
    "in_channels": 4,
    "layers_per_block": 2,
    "mid_block_scale_factor": 1,
    "norm_eps": 1e-5,
    "norm_num_groups": 2,
    "out_channels": 4,
    "sample_size": 64,
    "up_block_types": ["UpBlock2D", *["CrossAttnUpBlock2D"] * 3],
}
_VAE_CONFIG = {
    "_class_name": "AutoencoderKL",
    **_VERSION,
    "act_fn": "silu",
    "block_out_channels": [4, 8, 8, 8],
    "down_block_types": ["DownEncoderBlock2D"] * 4,
    "in_channels": 3,
    "latent_channels": 4,
    "layers_per_block": 2,
    "norm_num_groups": 2,
    "out_channels": 3,
    "sample_size": 512,
    "up_block_types": ["UpDecoderBlock2D"] * 4,
}
_TRANSFORMER_SIZE = {"hidden_size": _TEXT_WIDTH, "intermediate_size": 4 * _TEXT_WIDTH, "num_attention_heads": 1}
_TEXT_ENCODER_CONFIG = {
    "architectures": ["CLIPTextModel"],
    "model_type": "clip_text_model",
    **_TRANSFORMER_SIZE,
    "bos_token_id": 0,
    "pad_token_id": 1,
    "eos_token_id": 2,
    "hidden_act": "quick_gelu",
    "max_position_embeddings": 77,
    "num_hidden_layers": 12,
    "projection_dim": 768,
    "torch_dtype": "float32",
    "vocab_size": 49408,
}
_CHECKER_TEXT_CONFIG = {**_TRANSFORMER_SIZE, "num_hidden_layers": 12}
_CHECKER_VISION_CONFIG = {**_TRANSFORMER_SIZE, "num_hidden_layers": 24, "patch_size": 14}
_CHECKER_CONFIG = {
    "architectures": ["StableDiffusionSafetyChecker"],
    "model_type": "clip",
    "projection_dim": 768,
    "text_config": _CHECKER_TEXT_CONFIG,
    "text_config_dict": _CHECKER_TEXT_CONFIG,
    "vision_config": {**_CHECKER_VISION_CONFIG, "image_size": 224},
    "vision_config_dict": _CHECKER_VISION_CONFIG,
}
_IMAGE_PROCESSOR_CONFIG = {
    "feature_extractor_type": "CLIPFeatureExtractor",
    "crop_size": 224,
    "size": 224,
    "resample": 3,
    "image_mean": [0.48145466, 0.4578275, 0.40821073],
    "image_std": [0.26862954, 0.26130258, 0.27577711],
}

UNUSED_FILE_NAMES = [
    "README.md",
    ".gitattributes",
    "v1-inference.yaml",
    *(f"v1-5-pruned{suffix}" for suffix in (".ckpt", ".safetensors", "-emaonly.ckpt", "-emaonly.safetensors")),
    *(
        f"{component}/{name}"
        for component in ("text_encoder", "safety_checker")
        for name in ("model.fp16.safetensors", "pytorch_model.bin", "pytorch_model.fp16.bin")
    ),
    *(
        f"{component}/diffusion_pytorch_model.{suffix}"
        for component in ("unet", "vae")
        for suffix in ("bin", "fp16.bin", "fp16.safetensors")
    ),
    *(f"unet/diffusion_pytorch_model.non_ema.{suffix}" for suffix in ("bin", "safetensors")),
]
"""The repository's files that agespan must not download. Their content is a placeholder."""


def build_stable_diffusion():
    """Return the repository's files, as a mapping from name to bytes."""
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        state_dicts = {
            "unet/diffusion_pytorch_model.safetensors": UNet2DConditionModel.from_config(_UNET_CONFIG).state_dict(),
            "vae/diffusion_pytorch_model.safetensors": _build_vae_state_dict(),
            "text_encoder/model.safetensors": _build_text_encoder_state_dict(),
            "safety_checker/model.safetensors": _build_checker_state_dict(),
        }
    configs = {
        "model_index.json": _MODEL_INDEX,
        "feature_extractor/preprocessor_config.json": _IMAGE_PROCESSOR_CONFIG,
        "scheduler/scheduler_config.json": _SCHEDULER_CONFIG,
        "unet/config.json": _UNET_CONFIG,
        "vae/config.json": _VAE_CONFIG,
        "text_encoder/config.json": _TEXT_ENCODER_CONFIG,
        "safety_checker/config.json": _CHECKER_CONFIG,
    }
    return {
        **{name: safetensors.torch.save(tensors, {"format": "pt"}) for name, tensors in state_dicts.items()},
        **{name: json.dumps(config).encode() for name, config in configs.items()},
        **_build_tokenizer_files(),
        **dict.fromkeys(UNUSED_FILE_NAMES, b"placeholder"),
    }


def halve_resolution(files):
    """Return `files` with a resolution of 256. Loaders ignore a small `sample_size` from diffusers before 0.9."""
    config = _UNET_CONFIG | {"sample_size": 32, "_diffusers_version": "0.9.0"}
    return files | {"unet/config.json": json.dumps(config).encode()}


def _build_vae_state_dict():
    """Return random weights, with the legacy names of the attention layers that the published file has."""
    legacy_names = {"to_q": "query", "to_k": "key", "to_v": "value", "to_out.0": "proj_attn"}
    tensors = AutoencoderKL.from_config(_VAE_CONFIG).state_dict()
    state_dict = {}
    for name, tensor in tensors.items():
        legacy_name = re.sub(r"to_(out\.0|[qkv])", lambda match: legacy_names[match[0]], name)
        state_dict[legacy_name] = tensor
    return state_dict


def _build_text_encoder_state_dict():
    """Return random weights, with the name prefix and the position ids that the published file has."""
    tensors = CLIPTextModel(CLIPTextConfig(**_TEXT_ENCODER_CONFIG)).state_dict()
    tensors["embeddings.position_ids"] = torch.arange(77)[None]
    return {f"text_model.{name.removeprefix('text_model.')}": tensor for name, tensor in tensors.items()}


def _build_checker_state_dict():
    """Return weights that flag no image: random 768-dimensional concepts have cosines far below the thresholds."""
    tensors = StableDiffusionSafetyChecker(CLIPConfig(**_CHECKER_CONFIG)).state_dict()
    tensors["vision_model.embeddings.position_ids"] = torch.arange(257)[None]
    for name in ("concept_embeds", "special_care_embeds"):
        tensors[name].normal_()
        tensors[f"{name}_weights"].fill_(0.2)
    return {re.sub(r"^(vision_model\.)+", "vision_model.vision_model.", name): tensors[name] for name in tensors}


def _build_tokenizer_files():
    """Return a tokenizer with the published vocabulary size and special ids, and with arbitrary merges."""
    characters = [chr(code) for code in chain(range(33, 127), range(161, 173), range(174, 324))]  # One for each byte.
    symbols = [*characters, *(f"{character}</w>" for character in characters)]
    merges = list(islice(product(characters, symbols), _MERGE_COUNT))
    tokens = [*symbols, *map("".join, merges), _START_TOKEN, _END_TOKEN]
    flags = {"lstrip": False, "normalized": True, "rstrip": False, "single_word": False}
    contents = {"bos_token": _START_TOKEN, "eos_token": _END_TOKEN, "unk_token": _END_TOKEN}
    special_tokens = {name: {"content": content, **flags} for name, content in contents.items()}
    config = {
        **{name: {"__type": "AddedToken", **token} for name, token in special_tokens.items()},
        "pad_token": _END_TOKEN,
        "model_max_length": 77,
        "tokenizer_class": "CLIPTokenizer",
    }
    return {
        "tokenizer/vocab.json": json.dumps({token: index for index, token in enumerate(tokens)}).encode(),
        "tokenizer/merges.txt": "\n".join(["#version: 0.2", *map(" ".join, merges), ""]).encode(),
        "tokenizer/tokenizer_config.json": json.dumps(config).encode(),
        "tokenizer/special_tokens_map.json": json.dumps({**special_tokens, "pad_token": _END_TOKEN}).encode(),
    }
