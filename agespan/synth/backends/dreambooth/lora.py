"""LoRA for several identities in one batch. Each identity's rows pass through only that identity's adapters.

peft can mix adapters in a batch only for inference.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from agespan.synth.backends.stable_diffusion.denoiser import NamedWeights
from agespan.torch_utils.flat_parameters import FlatParameters, ParameterSlot

# The attention projections of the U-Net, and of the text encoder.
_ATTENTION_LAYER_SUFFIXES = ("to_q", "to_k", "to_v", "to_out.0", "q_proj", "k_proj", "v_proj", "out_proj")


def is_lora_target(name: str, layer: nn.Module, layer_selection: str) -> bool:
    """Return whether `layer` gets an adapter under `layer_selection`, a value of `personalize.lora_layers`.

    `all` excludes the timestep embedding, and the input and output convolutions, which are narrower than an adapter.
    """
    if layer_selection == "attention":
        return name.endswith(_ATTENTION_LAYER_SUFFIXES)
    return isinstance(layer, nn.Linear | nn.Conv2d) and "time_emb" not in name and name not in ("conv_in", "conv_out")


class BatchedLoraLayer(nn.Module):
    """A frozen linear layer or convolution, plus one adapter for each identity.

    A batch must have the same number of consecutive rows for each identity, in order. `FlatParameters` installs `down`
    and `up` for each identity batch, since their first axis depends on it.
    """

    down: Tensor
    """Identities × input channels × (rank × kernel taps)."""
    up: Tensor
    """Identities × rank × output channels."""
    tap_sum_kernel: Tensor
    """For a convolution: the constant kernel that shifts and sums the taps of each rank."""

    def __init__(self, base: Any, rank: int) -> None:
        super().__init__()
        self.base = base
        self.rank = rank
        output_count, input_count, *kernel_size = base.weight.shape
        self.tap_count = base.weight[0, 0].numel()
        self.down_shape = (input_count, rank * self.tap_count)
        self.up_shape = (rank, output_count)
        if kernel_size:
            # A convolution is a matrix product for each tap, which differs by identity, and then a sum, which does not.
            kernel = torch.eye(rank * self.tap_count).view(-1, rank, *kernel_size).transpose(0, 1)
            kernel = kernel.to(base.weight).contiguous(memory_format=torch.channels_last)
            self.register_buffer("tap_sum_kernel", kernel, persistent=False)

    def forward(self, inputs: Tensor) -> Tensor:
        base = self.base
        if isinstance(base, nn.Linear):
            return _add_product_by_identity(base(inputs), _multiply_by_identity(inputs, self.down), self.up)
        low_rank = _multiply_by_identity(inputs.movedim(1, -1), self.down).movedim(-1, 1)
        if self.tap_count > 1:
            low_rank = F.conv2d(low_rank, self.tap_sum_kernel, None, base.stride, base.padding)
        outputs = _add_product_by_identity(base(inputs).movedim(1, -1), low_rank.movedim(1, -1), self.up)
        return outputs.movedim(-1, 1)

    def compute_merged_weight(self, identity_index: int) -> Tensor:
        """Return the weight of a plain layer that equals this one for the identity at `identity_index`."""
        return self.merge_adapter(self.down[identity_index], self.up[identity_index])

    def merge_adapter(self, down: Tensor, up: Tensor) -> Tensor:
        """Return the base weight plus the update of one adapter, whose matrices have `down_shape` and `up_shape`."""
        update = torch.einsum("irt,ro->oit", down.float().unflatten(1, (self.rank, self.tap_count)), up.float())
        return self.base.weight + update.reshape(self.base.weight.shape)


def _multiply_by_identity(inputs: Tensor, matrices: Tensor) -> Tensor:
    """Multiply the last axis of each identity's rows of `inputs` by that identity's entry in `matrices`."""
    inputs_by_identity = inputs.reshape(len(matrices), -1, inputs.size(-1))
    return (inputs_by_identity @ matrices).view(*inputs.shape[:-1], -1)


def _add_product_by_identity(addend: Tensor, inputs: Tensor, matrices: Tensor) -> Tensor:
    """Return `addend + _multiply_by_identity(inputs, matrices)`, in one kernel."""
    addend_by_identity = addend.reshape(len(matrices), -1, addend.size(-1))
    inputs_by_identity = inputs.reshape(len(matrices), -1, inputs.size(-1))
    return torch.baddbmm(addend_by_identity, inputs_by_identity, matrices).view(addend.shape)


class BatchedLora:
    """The `TuningStrategy` that trains adapters. All adapters of one identity are one row of one tensor."""

    def __init__(self, models: Sequence[nn.Module], rank: int, layer_selection: str) -> None:
        """Wrap the selected layers of `models` in place. The adapters compute in the dtype of the models."""
        self.layers_by_model = [_wrap_layers(model, rank, layer_selection) for model in models]
        generator = torch.Generator().manual_seed(0)
        initial_values = []
        for layer in self._iter_layers():
            initial_values.append(torch.randn(layer.down_shape, generator=generator).flatten() / rank)
            initial_values.append(torch.zeros(layer.up_shape).flatten())
        base_weight = next(models[0].parameters())
        self._initial_values = torch.cat(initial_values).to(base_weight.device)
        self._dtype = base_weight.dtype

    def reset_parameters(self, identity_count: int) -> FlatParameters:
        """Start every identity from the same values, with which the adapters have no effect."""
        slots = []
        for layer in self._iter_layers():
            slots.append(ParameterSlot(layer, "down", (identity_count, *layer.down_shape)))
            slots.append(ParameterSlot(layer, "up", (identity_count, *layer.up_shape)))
        return FlatParameters(slots, self._initial_values.repeat(identity_count, 1), self._dtype)

    def get_tuned_weights(self, identity_index: int) -> list[NamedWeights]:
        """Return each model's merged weights. They are computed lazily, so only one at a time takes memory."""
        return [
            ((f"{name}.weight", layer.compute_merged_weight(identity_index)) for name, layer in layers.items())
            for layers in self.layers_by_model
        ]

    def _iter_layers(self) -> Iterator[BatchedLoraLayer]:
        for layers in self.layers_by_model:
            yield from layers.values()


def _wrap_layers(model: nn.Module, rank: int, layer_selection: str) -> dict[str, BatchedLoraLayer]:
    """Replace each selected layer of `model` with a `BatchedLoraLayer`, and return those by name."""
    lora_layers = {
        name: BatchedLoraLayer(layer, rank)
        for name, layer in model.named_modules()
        if is_lora_target(name, layer, layer_selection)
    }
    for name, lora_layer in lora_layers.items():
        model.set_submodule(name, lora_layer)
    return lora_layers
