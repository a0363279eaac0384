"""Test single-file checkpoints, made by giving tiny diffusers models the original CompVis key names."""

import shutil
import socket
import sys
import types
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
from diffusers import AutoencoderKL, UNet2DConditionModel
from safetensors.torch import save_file
from transformers import CLIPTextConfig, CLIPTextModel

from agespan.synth.backends.stable_diffusion.single_file import load_single_file_checkpoint
from tests.support.common import DEMO_MODELS
from tests.support.replicas.single_file import (
    COMPONENT_CLASSES,
    TEXT_ENCODER_PREFIX,
    UNET_PREFIX,
    VAE_PREFIX,
    convert_pipeline_tensors,
    export_checkpoint,
    save_checkpoint,
)

FILE_NAMES = ["model.safetensors", "model.ckpt"]


class FileCopier:
    """Unpickling it without restriction copies this file to `target_path`."""

    def __init__(self, target_path):
        self.target_path = target_path

    def __reduce__(self):
        return shutil.copy, (__file__, str(self.target_path))


@pytest.fixture(scope="module")
def pipeline_directory(tmp_path_factory):
    """Models with every block and shortcut of Stable Diffusion 1.x's U-Net and VAE, and few channels."""
    directory = tmp_path_factory.mktemp("diffusers")
    torch.manual_seed(0)
    shared_config = {"block_out_channels": (4, 8, 16, 16), "layers_per_block": 2, "norm_num_groups": 2}
    vae_config = {"down_block_types": ["DownEncoderBlock2D"] * 4, "up_block_types": ["UpDecoderBlock2D"] * 4}
    text_config = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 2, "num_attention_heads": 2}
    models = [
        UNet2DConditionModel(cross_attention_dim=8, attention_head_dim=2, **shared_config),
        AutoencoderKL(**vae_config, **shared_config),
        CLIPTextModel(CLIPTextConfig(vocab_size=10, bos_token_id=8, eos_token_id=9, **text_config)),
    ]
    for component, model in zip(COMPONENT_CLASSES, models, strict=True):
        for weight in model.parameters():  # All normalization layers start equal, which would hide a swap of two.
            weight.data += 0.1 * torch.randn_like(weight)
        model.save_pretrained(directory / component)
    return directory


@pytest.fixture
def tensors(pipeline_directory):
    return convert_pipeline_tensors(pipeline_directory)


@torch.no_grad()
def compute_outputs(unet, vae, text_encoder):
    image = torch.randn(1, 3, 64, 64, generator=torch.Generator().manual_seed(0))
    context = text_encoder(torch.arange(10)[None]).last_hidden_state
    latents = vae.encode(image).latent_dist.mean
    return context, latents, unet(latents, 500, context).sample, vae.decode(latents).sample


def assert_loads_models(checkpoint_path, pipeline_directory, stored_dtype=torch.float32, config_directory=None):
    """Assert that the checkpoint has the weights and outputs of `pipeline_directory`, rounded to `stored_dtype`."""
    models = load_single_file_checkpoint(checkpoint_path, config_directory or pipeline_directory)
    expected_models = [
        model_class.from_pretrained(pipeline_directory / component, dtype=torch.float32)
        for component, model_class in COMPONENT_CLASSES.items()
    ]
    for model, expected_model in zip(models, expected_models, strict=True):
        assert not model.training
        for weight in expected_model.parameters():
            weight.data = weight.data.to(stored_dtype).float()
        torch.testing.assert_close(model.state_dict(), expected_model.state_dict(), rtol=0, atol=0)
    torch.testing.assert_close(compute_outputs(*models), compute_outputs(*expected_models))


def remove_text_model_prefix(tensors):
    return {key.replace("text_model.", ""): tensor.clone() for key, tensor in tensors.items()}


def add_unprefixed_duplicates(tensors):
    unprefixed_tensors = remove_text_model_prefix(tensors)
    return tensors | {
        key: tensor + 1 for key, tensor in unprefixed_tensors.items() if key.startswith(TEXT_ENCODER_PREFIX)
    }


def add_text_projection(tensors):
    return tensors | {f"{TEXT_ENCODER_PREFIX}text_projection.weight": torch.eye(8)}


def test_replica_has_key_names_of_published_checkpoints(tensors):
    assert [sum(key.startswith(prefix) for key in tensors) for prefix in (UNET_PREFIX, VAE_PREFIX)] == [686, 248]
    assert tensors[f"{VAE_PREFIX}decoder.mid.attn_1.q.weight"].shape == (16, 16, 1, 1)
    assert tensors.keys() >= {
        f"{UNET_PREFIX}input_blocks.9.0.op.weight",
        f"{UNET_PREFIX}output_blocks.2.1.conv.weight",
        f"{UNET_PREFIX}output_blocks.5.2.conv.weight",
        f"{UNET_PREFIX}output_blocks.11.0.skip_connection.weight",
        f"{VAE_PREFIX}decoder.up.0.block.0.nin_shortcut.weight",
        f"{VAE_PREFIX}decoder.up.3.upsample.conv.bias",
        f"{TEXT_ENCODER_PREFIX}text_model.embeddings.position_embedding.weight",
    }


@pytest.mark.parametrize("file_name", FILE_NAMES)
@pytest.mark.parametrize("use_demo_models", [False, True])
def test_checkpoint_loads_original_models_offline(
    pipeline_directory, tmp_path, monkeypatch, file_name, use_demo_models
):
    directory = Path(DEMO_MODELS.generator.source) if use_demo_models else pipeline_directory
    export_checkpoint(directory, tmp_path / file_name, tmp_path / "config")
    monkeypatch.setattr(socket, "getaddrinfo", lambda *_, **__: pytest.fail("The loader used the network."))
    assert_loads_models(tmp_path / file_name, directory, config_directory=tmp_path / "config")


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_checkpoint_with_ema_loads_trained_weights(pipeline_directory, tensors, tmp_path, dtype):
    half_tensors = {key: tensor.to(dtype) for key, tensor in tensors.items()}
    ema_tensors = {
        "model_ema." + "".join(key.split(".")[1:]): tensor + 1
        for key, tensor in half_tensors.items()
        if key.startswith(UNET_PREFIX)
    }
    assert_loads_models(
        save_checkpoint(half_tensors | ema_tensors, tmp_path / "model.safetensors"), pipeline_directory, dtype
    )


@pytest.mark.parametrize("convert_keys", [remove_text_model_prefix, add_unprefixed_duplicates, add_text_projection])
def test_text_encoder_keys_of_other_tools_load(pipeline_directory, tensors, tmp_path, convert_keys):
    assert_loads_models(save_checkpoint(convert_keys(tensors), tmp_path / "model.ckpt"), pipeline_directory)


@pytest.mark.parametrize("file_name", FILE_NAMES)
def test_changing_weights_does_not_modify_mapped_file(pipeline_directory, tensors, tmp_path, file_name):
    path = save_checkpoint(tensors, tmp_path / file_name)
    original_content = path.read_bytes()
    unet, _, _ = load_single_file_checkpoint(path, pipeline_directory)
    for weight in unet.parameters():
        weight.data.zero_()
    assert path.read_bytes() == original_content


@pytest.mark.parametrize(
    ("removed_prefix", "added_shapes", "message"),
    [
        (VAE_PREFIX, {}, "holds no VAE under"),
        (TEXT_ENCODER_PREFIX, {}, "holds no text encoder under"),
        ("", {"conv_in.weight": [1]}, "holds no U-Net and no VAE and no text encoder"),
        (f"{UNET_PREFIX}middle_block.1.norm.", {}, "U-Net lacks 2 tensors"),
        (f"{UNET_PREFIX}input_blocks.3.0.op.bias", {}, "U-Net lacks 1 tensors"),
        (f"{UNET_PREFIX}output_blocks.2.1.conv.bias", {}, "lacks the tensor output_blocks.2.1.conv.bias"),
        (f"{VAE_PREFIX}encoder.", {}, "VAE lacks"),
        (f"{TEXT_ENCODER_PREFIX}text_model.final_layer_norm.bias", {}, "text encoder lacks 1 tensors"),
        (None, {f"{TEXT_ENCODER_PREFIX}text_model.encoder.layers.2.mlp.fc1.bias": [8]}, "that the configuration lacks"),
        (None, {f"{UNET_PREFIX}time_embed.0.bias": [3]}, r"is \[3\], where the configuration has \[16\]"),
        ("", {"lora_unet_mid_block_attentions_0_proj_in.lora_down.weight": [1]}, "LoRA"),
        ("", {"unet.mid_block.attentions.0.proj_in.lora_A.weight": [1]}, "LoRA"),
        (TEXT_ENCODER_PREFIX, {"cond_stage_model.model.token_embedding.weight": [1]}, "Stable Diffusion 2"),
        (TEXT_ENCODER_PREFIX, {"conditioner.embedders.1.model.positional_embedding": [1]}, "SDXL"),
        (None, {f"{UNET_PREFIX}input_blocks.0.0.weight": [4, 9, 3, 3]}, "inpainting"),
        (None, {"v_pred": [0]}, "v-prediction"),
    ],
)
def test_incomplete_or_unsupported_model_raises_one_line_error(
    pipeline_directory, tensors, tmp_path, removed_prefix, added_shapes, message
):
    if removed_prefix is not None:
        tensors = {key: tensor for key, tensor in tensors.items() if not key.startswith(removed_prefix)}
    tensors |= {key: torch.zeros(shape) for key, shape in added_shapes.items()}
    with pytest.raises(ValueError, match=message) as error_info:
        load_single_file_checkpoint(save_checkpoint(tensors, tmp_path / "model.safetensors"), pipeline_directory)
    assert "\n" not in str(error_info.value)


def test_epsilon_prediction_in_metadata_is_accepted(pipeline_directory, tensors, tmp_path):
    save_file(tensors, tmp_path / "model.safetensors", {"modelspec.prediction_type": "epsilon"})
    assert_loads_models(tmp_path / "model.safetensors", pipeline_directory)


def test_v_prediction_in_metadata_is_rejected(pipeline_directory, tensors, tmp_path):
    save_file(tensors, tmp_path / "model.safetensors", {"modelspec.prediction_type": "v"})
    with pytest.raises(ValueError, match="v-prediction"):
        load_single_file_checkpoint(tmp_path / "model.safetensors", pipeline_directory)


@pytest.mark.parametrize("file_name", FILE_NAMES)
def test_failed_download_is_reported_as_corrupt(pipeline_directory, tensors, tmp_path, file_name):
    path = save_checkpoint(tensors, tmp_path / file_name)
    content = path.read_bytes()
    git_lfs_pointer = b"version https://git-lfs.github.com/spec/v1"
    for corrupt_content in (b"", content[:100], content[:-100], b"<!doctype html>", git_lfs_pointer):
        path.write_bytes(corrupt_content)
        with pytest.raises(ValueError, match="cut off"):
            load_single_file_checkpoint(path, pipeline_directory)


def test_object_in_state_dict_is_rejected_without_running(pipeline_directory, tensors, tmp_path):
    path = save_checkpoint(tensors | {"extra": FileCopier(tmp_path / "copy")}, tmp_path / "model.ckpt")
    with pytest.raises(ValueError, match=r"Python object, shutil\.copy"):
        load_single_file_checkpoint(path, pipeline_directory)
    assert not (tmp_path / "copy").exists()


def test_object_outside_state_dict_is_ignored_without_running(pipeline_directory, tensors, tmp_path):
    torch.save({"state_dict": tensors, "hyper_parameters": FileCopier(tmp_path / "copy")}, tmp_path / "model.ckpt")
    assert_loads_models(tmp_path / "model.ckpt", pipeline_directory)
    assert not (tmp_path / "copy").exists()


@pytest.mark.parametrize("module_name", [b"numpy.core", b"numpy._core"])
def test_checkpoint_with_numpy_scalars_loads(pipeline_directory, tensors, tmp_path, module_name):
    state_dict = tensors | {"model_ema.decay": np.float32(0.9999)}
    content = {"state_dict": state_dict, "global_step": np.int64(7), "lr_schedulers": [{"lr": np.float64(1e-4)}]}
    torch.save(content, tmp_path / "saved.ckpt")
    with zipfile.ZipFile(tmp_path / "saved.ckpt") as source, zipfile.ZipFile(tmp_path / "model.ckpt", "w") as target:
        for name in source.namelist():
            target.writestr(name, source.read(name).replace(b"numpy._core", module_name))
    assert module_name + b".multiarray\nscalar" in (tmp_path / "model.ckpt").read_bytes()
    assert_loads_models(tmp_path / "model.ckpt", pipeline_directory)


def test_checkpoint_with_lightning_callback_loads(pipeline_directory, tensors, tmp_path, monkeypatch):
    module_name = "pytorch_lightning.callbacks.model_checkpoint"
    callback = type("ModelCheckpoint", (), {"__module__": module_name})
    with monkeypatch.context() as patch:
        for name in ("pytorch_lightning", module_name):
            patch.setitem(sys.modules, name, types.SimpleNamespace(ModelCheckpoint=callback))
        torch.save({"callbacks": {callback: {"best_model_path": ""}}, "state_dict": tensors}, tmp_path / "model.ckpt")
    assert_loads_models(tmp_path / "model.ckpt", pipeline_directory)


@pytest.mark.parametrize("file_name", FILE_NAMES)
def test_file_without_suffix_loads(pipeline_directory, tensors, tmp_path, file_name):
    cache_path = save_checkpoint(tensors, tmp_path / file_name).rename(tmp_path / "0a1b")
    assert_loads_models(cache_path, pipeline_directory)
