"""Random-weight replicas of the models that score image realism."""

import json
from pathlib import Path

import numpy as np
import timm
import torch
from PIL import Image
from safetensors.torch import save_file
from transformers import CLIPConfig, CLIPModel

from tests.support.common import DEMO_MODELS, TINY_CLIP_PREPROCESSOR_CONFIG, TINY_TRANSFORMER_CONFIG, TINY_VISION_CONFIG


def initialize_and_calibrate(model, calibration_batch):
    """Reinitialize `model`, set its batch norm statistics from `calibration_batch`, and return it in evaluation mode.

    With its default initialization, a deep network gives every image the same features, or infinite ones.
    """
    torch.manual_seed(0)
    for name, parameter in model.named_parameters():
        if parameter.ndim > 1:
            torch.nn.init.kaiming_normal_(parameter)
        elif name.endswith("weight"):
            torch.nn.init.ones_(parameter)
        else:
            torch.nn.init.zeros_(parameter)
    for module in model.modules():
        module.momentum = 1  # One forward pass then sets the running statistics.
    model.requires_grad_(False)
    model.train()
    model(calibration_batch)
    return model.eval()


def create_gradient_images(image_count, seed, sizes=((32, 32), (50, 20), (70, 90))):
    """Return uint8 RGB images of random colour gradients, cycling through the (width, height) pairs of `sizes`."""
    rng = np.random.default_rng(seed)
    corner_colours = rng.integers(0, 256, (image_count, 2, 2, 3), np.uint8)
    images = []
    for index, colours in enumerate(corner_colours):
        size = sizes[index % len(sizes)]
        images.append(np.asarray(Image.fromarray(colours).resize(size)))
    return images


def create_square_batch(size):
    """Return random images as a uint8 tensor of shape (16, 3, `size`, `size`)."""
    images = create_gradient_images(16, seed=9, sizes=[(size, size)])
    return torch.from_numpy(np.stack(images)).permute(0, 3, 1, 2)


def save_inception(output_directory, architecture="test_resnet", size=32):
    """Write a random timm `architecture` with the file layout of timm/inception_v3.tv_in1k, and return the model."""
    model = initialize_and_calibrate(
        timm.create_model(architecture, num_classes=10), create_square_batch(size) / 127.5 - 1
    )
    output_directory.mkdir(parents=True, exist_ok=True)
    auxiliary_head = {"AuxLogits.fc.bias": torch.zeros(10)}
    save_file(model.state_dict() | auxiliary_head, output_directory / "model.safetensors")
    pretrained_config = {"tag": "tv_in1k", "input_size": [3, size, size], "mean": [0.5] * 3, "std": [0.5] * 3}
    config = {"architecture": architecture, "num_classes": 10, "pretrained_cfg": pretrained_config}
    (output_directory / "config.json").write_text(json.dumps(config))
    return model


def save_clip(output_directory):
    """Write a tiny random CLIP with the file layout of openai/clip-vit-base-patch32, and return the model.

    It has the vocabulary of the demo's generator.
    """
    tokenizer_path = Path(DEMO_MODELS.generator.source, "tokenizer/tokenizer.json")
    tokenizer = json.loads(tokenizer_path.read_bytes())["model"]
    model = _create_clip(vocabulary_size=len(tokenizer["vocab"]))
    model.config.save_pretrained(output_directory)
    torch.save(model.state_dict(), output_directory / "pytorch_model.bin")
    (output_directory / "vocab.json").write_text(json.dumps(tokenizer["vocab"]))
    merge_lines = [" ".join(merge) for merge in tokenizer["merges"]]
    (output_directory / "merges.txt").write_text("\n".join(["#version: 0.2", *merge_lines, ""]))
    preprocessor_config = {**TINY_CLIP_PREPROCESSOR_CONFIG, "image_mean": [0.4] * 3, "image_std": [0.3] * 3}
    (output_directory / "preprocessor_config.json").write_text(json.dumps(preprocessor_config))
    return model.requires_grad_(False)


def _create_clip(vocabulary_size):
    text_config = {**TINY_TRANSFORMER_CONFIG, "vocab_size": vocabulary_size, "bos_token_id": 0, "eos_token_id": 2}
    torch.manual_seed(0)
    model = CLIPModel(CLIPConfig(text_config=text_config, vision_config=dict(TINY_VISION_CONFIG), projection_dim=8))
    # Give both encoders the same bias and projection, so that cosines are positive like those of a trained model.
    model.visual_projection.weight.data = model.text_projection.weight.data.clone()
    model.text_model.final_layer_norm.bias.data.fill_(1)
    model.vision_model.post_layernorm.bias.data.fill_(1)
    return model.eval()
