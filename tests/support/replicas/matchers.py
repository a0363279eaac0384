"""Tiny random matchers in the torch formats of their publishers, and functions that compare embeddings.

A builder takes only a `path`, saves a matcher there, and returns its embeddings of `CROPS`.
"""

import argparse
import json
import re
from pathlib import Path

import numpy as np
import timm
import torch
from safetensors.torch import save_file

from agespan.biometrics.embed import Matcher, l2_normalize
from agespan.biometrics.networks.iresnet import IResNet
from agespan.biometrics.runtime import InferenceRuntime
from agespan.config.models import MatcherSettings

CROPS = np.random.default_rng(1).integers(0, 256, (5, 4, 4, 3), dtype=np.uint8).repeat(28, axis=1).repeat(28, axis=2)
RAW_IMAGES = torch.from_numpy(CROPS).permute(0, 3, 1, 2).float()
RGB_IMAGES = RAW_IMAGES / 127.5 - 1
BGR_IMAGES = RGB_IMAGES.flip(1)

_STAGE_DEPTHS = (1, 2, 1, 1)
_ARCFACE_BLOCK_NAMES = ["layer1.0", "layer2.0", "layer2.1", "layer3.0", "layer4.0"]


def create_settings(path, **overrides):
    return MatcherSettings(source=str(path), **overrides)


def embed_crops(path, **overrides):
    """Return the embeddings of `CROPS` that `Matcher` computes for the model at `path`."""
    return Matcher(create_settings(path, **overrides), InferenceRuntime(thread_count=1))(CROPS)


def are_parallel(first_embeddings, second_embeddings):
    """Return whether two arrays or tensors have the same direction in every row."""
    first = l2_normalize(torch.as_tensor(first_embeddings).detach().numpy())
    second = l2_normalize(torch.as_tensor(second_embeddings).detach().numpy())
    return (first * second).sum(1).min() > 0.9999


def create_iresnet(width=16, **options):
    return _randomize_network(IResNet(_STAGE_DEPTHS, width, embedding_size=24, **options))


@torch.no_grad()
def _randomize_network(network):
    """Make all parameters distinct, and fit BatchNorm to `CROPS` so that their embeddings differ."""
    for parameter in network.parameters():
        parameter += 0.05 * torch.randn_like(parameter)
    for layer in network.modules():
        layer.momentum = 1
    network.train()(RGB_IMAGES)
    return network.eval()


def _rename_to_arcface(tensors):
    """Return the state dict of an `IResNet` with the tensor names of arcface_torch."""
    replacements = {
        r"body\.(\d)": lambda match: _ARCFACE_BLOCK_NAMES[int(match[1])],
        r"res_layer\.(\d)": lambda match: ["bn1", "conv1", "bn2", "prelu", "conv2", "bn3"][int(match[1])],
        r"input_layer\.(\d)": lambda match: ["conv1", "bn1", "prelu"][int(match[1])],
        r"output_layer\.(\d)": lambda match: {"0": "bn2", "3": "fc", "4": "features"}[match[1]],
        "shortcut_layer": "downsample",
    }
    for pattern, replacement in replacements.items():
        tensors = {re.sub(pattern, replacement, name): tensor for name, tensor in tensors.items()}
    return tensors


def save_arcface(path, width=16):
    network = create_iresnet(width, arcface_variant=True)
    torch.save(_rename_to_arcface(network.state_dict()), path)
    return network(RGB_IMAGES)


def save_narrow_arcface(path):
    """Save a network with so few channels that its strided shortcuts are rewritten."""
    return save_arcface(path, width=4)


class AttributeDict(dict):
    """A replica of the class in which Lightning stores hyperparameters."""


def save_adaface(path):
    """Save a Lightning checkpoint, with class centres and Python objects beside the network."""
    network = create_iresnet(squeeze_excitation=True)
    head_tensors = {"head.kernel": torch.ones(24, 9), "head.t": torch.zeros(1)}
    checkpoint = {
        "state_dict": dict(network.state_dict(prefix="model.")) | head_tensors,
        "callbacks": {AttributeDict: {"best_model_score": np.float64(0.9), "dirpath": Path("experiments")}},
        "hyper_parameters": AttributeDict(arch="ir_se_50", rest=argparse.Namespace(steps=np.arange(3))),
    }
    torch.save(checkpoint, path)
    return network(BGR_IMAGES)


def save_cvlface(path):
    network = create_iresnet()
    save_file(network.state_dict(prefix="model.net."), path)
    return network(RGB_IMAGES)


def _save_timm_directory(path, architecture, class_count, **model_args):
    """Return the saved network, and `CROPS` with the normalization that its configuration specifies."""
    network = _randomize_network(timm.create_model(architecture, num_classes=class_count, **model_args))
    input_config = network.pretrained_cfg | {"mean": [0.2, 0.5, 0.7], "std": [0.2, 0.3, 0.4]}
    config = {
        "architecture": architecture,
        "num_classes": class_count,
        "model_args": model_args,
        "pretrained_cfg": input_config,
    }
    path.mkdir()
    (path / "config.json").write_text(json.dumps(config))
    save_file(network.state_dict(), path / "model.safetensors")
    mean = torch.tensor(input_config["mean"]).view(3, 1, 1)
    std = torch.tensor(input_config["std"]).view(3, 1, 1)
    return network, (RAW_IMAGES / 255 - mean) / std


def save_timm_classifier(path):
    """Save a classifier, whose embeddings are the inputs of its last layer."""
    network, images = _save_timm_directory(path, "test_resnet", class_count=10)
    return network.forward_head(network.forward_features(images), pre_logits=True)


def save_timm_transformer(path):
    model_args = {"img_size": 112, "depth": 1, "embed_dim": 24}
    network, images = _save_timm_directory(path, "vit_tiny_patch16_224", class_count=128, **model_args)
    return network(images)
