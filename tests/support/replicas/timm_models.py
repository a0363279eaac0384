"""Random-weight replicas of the timm repositories that `cusp` uses. Their convolutions have the full width."""

import json

import safetensors.torch
import timm
import torch
from timm.models.vgg import VGG, cfgs


def build_vgg16():
    """Return the files of `timm/vgg16.tv_in1k`, with a narrow classifier, which LPIPS does not read."""
    return _build_repository("vgg16.tv_in1k", lambda: VGG(cfgs["vgg16"], mlp_ratio=1 / 64))


def build_inception_v3():
    """Return the files of `timm/inception_v3.tv_in1k`, which include the auxiliary head."""
    return _build_repository("inception_v3.tv_in1k", lambda: timm.create_model("inception_v3", aux_logits=True))


def _build_repository(name, create_model):
    """Return the files of the repository `timm/NAME`, by file name, with the weights of `create_model()`."""
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        model = create_model()
        for layer in model.modules():
            if isinstance(layer, torch.nn.Conv2d):  # This keeps the activations' scale constant with depth.
                torch.nn.init.kaiming_normal_(layer.weight)
    config = {
        "architecture": name.partition(".")[0],
        "num_classes": 1000,
        "pretrained_cfg": timm.models.get_pretrained_cfg(name).to_dict(remove_source=True),
    }
    return {
        "config.json": json.dumps(config).encode(),
        "model.safetensors": safetensors.torch.save(model.state_dict()),
        **dict.fromkeys([".gitattributes", "README.md", "pytorch_model.bin"], b"placeholder"),
    }
