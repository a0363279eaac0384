"""Matchers from checkpoint files and timm directories."""

import logging
import re
import shutil

import pytest
import timm
import torch
from safetensors.torch import save_file
from torch import nn

from agespan import InputError
from agespan.torch_utils.state_dict import read_checkpoint
from tests.support.replicas.matchers import (
    BGR_IMAGES,
    RGB_IMAGES,
    are_parallel,
    create_iresnet,
    embed_crops,
    save_arcface,
    save_cvlface,
    save_timm_classifier,
)


def test_overrides_that_match_the_format_give_no_warning(matcher_path, caplog):
    expected = save_cvlface(matcher_path)
    assert are_parallel(embed_crops(matcher_path, mean=127.5, channels="rgb"), expected)
    assert not [record for record in caplog.records if record.levelno >= logging.WARNING]


def test_override_that_contradicts_the_format_applies_with_a_warning(matcher_path, caplog):
    rgb_embeddings = save_cvlface(matcher_path)
    assert not are_parallel(embed_crops(matcher_path, channels="bgr"), rgb_embeddings)
    assert "channels bgr in place of rgb" in caplog.text


def test_checkpoint_without_a_prefix_requires_channels(matcher_path):
    torch.save(create_iresnet().state_dict(), matcher_path)
    with pytest.raises(InputError, match="Set channels"):
        embed_crops(matcher_path)


def test_checkpoint_without_a_prefix_uses_the_specified_channels(matcher_path):
    network = create_iresnet()
    torch.save(network.state_dict(), matcher_path)
    assert are_parallel(embed_crops(matcher_path, channels="bgr"), network(BGR_IMAGES))


def save_legacy_checkpoint(path):
    """Save a float16 checkpoint of a distributed run in the format from before torch 1.6, and return its embeddings."""
    embeddings = save_arcface(path)
    tensors = {
        f"module.{name}": tensor.half() for name, tensor in torch.load(path).items() if "num_batches" not in name
    }
    torch.save({"epoch": 3, "state_dict_backbone": tensors}, path, _use_new_zipfile_serialization=False)
    return embeddings


def test_legacy_checkpoint_is_rejected(matcher_path):
    save_legacy_checkpoint(matcher_path)
    with pytest.raises(InputError, match=r"before torch 1\.6"):
        embed_crops(matcher_path)


def test_legacy_checkpoint_loads_after_the_suggested_conversion(matcher_path):
    expected = save_legacy_checkpoint(matcher_path)
    torch.save(torch.load(matcher_path, "cpu", weights_only=False), matcher_path)
    assert are_parallel(embed_crops(matcher_path), expected)


def test_transformer_with_a_fixed_input_size_gets_resized_crops(matcher_path):
    network = timm.create_model("test_vit", num_classes=0).eval()
    timm.models.save_for_hf(network, matcher_path, safe_serialization=True)
    expected = network(nn.functional.interpolate(RGB_IMAGES, 160, mode="bilinear"))
    assert are_parallel(embed_crops(matcher_path), expected)


@pytest.mark.parametrize(
    ("save_matcher", "tensor_name", "replacement", "message"),
    [
        (save_arcface, "layer2.1.bn3.bias", None, r"lacks 1 tensor\(s\), such as layer2.1.bn3.bias"),
        (save_arcface, "conv1.weight", None, "lacks the tensor conv1.weight"),
        (save_arcface, "extra.weight", torch.ones(1), "has 1 unexpected tensor"),
        (save_arcface, "fc.weight", torch.ones(24, 32), r"fc.weight has the shape \[24, 32\], not \[24, 6272\]"),
        (save_arcface, "fc.bias", torch.full([24], torch.nan), "not finite"),
        (save_cvlface, "model.net.body.1.shortcut_layer.0.weight", None, "such as body.1.shortcut_layer.0.weight"),
        (save_timm_classifier, "bn1.bias", None, "Missing.*bn1.bias"),
        (save_timm_classifier, "extra.weight", torch.ones(1), "Unexpected.*extra.weight"),
        (save_timm_classifier, "bn1.bias", torch.ones(1), "size mismatch for bn1.bias"),
    ],
)
def test_invalid_tensor_is_reported(matcher_path, save_matcher, tensor_name, replacement, message):
    save_matcher(matcher_path)
    weights_path = matcher_path / "model.safetensors" if matcher_path.is_dir() else matcher_path
    tensors = {name: tensor.clone() for name, tensor in read_checkpoint(weights_path).tensors.items()}
    if replacement is None:
        del tensors[tensor_name]
    else:
        tensors[tensor_name] = replacement
    save_file(tensors, weights_path)
    with pytest.raises(InputError, match=f"{re.escape(str(matcher_path))}.*{message}"):
        embed_crops(matcher_path)


@pytest.mark.parametrize(("is_zip_format", "message"), [(True, "no state dict"), (False, "running its code")])
def test_checkpoint_runs_no_code(matcher_path, tmp_path, is_zip_format, message):
    class CopyOnUnpickling:
        def __reduce__(self):
            return shutil.copy, (__file__, str(tmp_path / "copy"))

    torch.save({"state_dict": CopyOnUnpickling()}, matcher_path, _use_new_zipfile_serialization=is_zip_format)
    with pytest.raises(InputError, match=message):
        embed_crops(matcher_path)
    assert not (tmp_path / "copy").exists()
