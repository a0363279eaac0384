"""Convert one identity's adapters to and from the safetensors file that diffusers' `load_lora_weights` reads.

The file has peft's layout and no alpha, which gives the scale of 1 that training used.
"""

from collections.abc import Mapping

import safetensors.torch
from torch import Tensor

from agespan.synth.backends.dreambooth.lora import BatchedLora, BatchedLoraLayer
from agespan.synth.backends.stable_diffusion.denoiser import NamedWeights

# diffusers names the text encoder's layers as transformers 4 did, and removes `text_model.` for later versions.
_KEY_PREFIXES = ("unet.", "text_encoder.text_model.")


def serialize_adapters(lora: BatchedLora, identity_index: int) -> bytes:
    """Return the adapters of the identity at `identity_index` in the batch, in the dtype of computation."""
    tensors = {}
    for prefix, layers in zip(_KEY_PREFIXES, lora.layers_by_model, strict=False):
        for name, layer in layers.items():
            _, input_count, *kernel_size = layer.base.weight.shape
            down = layer.down[identity_index].reshape(input_count, layer.rank, *kernel_size)
            up = layer.up[identity_index].reshape(layer.rank, -1, *(1 for _ in kernel_size))
            tensors[f"{prefix}{name}.lora_A.weight"] = down.detach().transpose(0, 1).contiguous().cpu().clone()
            tensors[f"{prefix}{name}.lora_B.weight"] = up.detach().transpose(0, 1).contiguous().cpu().clone()
    return safetensors.torch.save(tensors, {"format": "pt"})


def merge_serialized_adapters(lora: BatchedLora, content: bytes) -> list[NamedWeights]:
    """Return what `lora.get_tuned_weights` returned for the identity that `serialize_adapters` wrote as `content`."""
    tensors = safetensors.torch.load(content)
    return [
        _iter_merged_weights(layers, tensors, prefix)
        for prefix, layers in zip(_KEY_PREFIXES, lora.layers_by_model, strict=False)
    ]


def _iter_merged_weights(
    layers: Mapping[str, BatchedLoraLayer], tensors: Mapping[str, Tensor], prefix: str
) -> NamedWeights:
    for name, layer in layers.items():
        down = tensors[f"{prefix}{name}.lora_A.weight"].transpose(0, 1).reshape(layer.down_shape)
        up = tensors[f"{prefix}{name}.lora_B.weight"].transpose(0, 1).reshape(layer.up_shape)
        device = layer.base.weight.device
        yield f"{name}.weight", layer.merge_adapter(down.contiguous().to(device), up.contiguous().to(device))
