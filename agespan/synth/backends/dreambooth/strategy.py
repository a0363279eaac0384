"""Define which weights DreamBooth trains: all of them for one identity, or `lora` adapters for several."""

from collections.abc import Sequence
from typing import Protocol

import torch
from torch import nn

from agespan.synth.backends.stable_diffusion.denoiser import NamedWeights
from agespan.torch_utils.flat_parameters import FlatParameters, ParameterSlot, flatten_tensors

_ALIGNMENT = 64  # In elements. cuBLAS and cuDNN select slower kernels for misaligned weights.


class TuningStrategy(Protocol):
    """Manages the trainable parameters of a list of models."""

    def reset_parameters(self, identity_count: int) -> FlatParameters:
        """Give the models untrained parameters for `identity_count` identities, and return them."""

    def get_tuned_weights(self, identity_index: int) -> list[NamedWeights]:
        """Return each model's weights for the identity at `identity_index` in the batch."""


class FullFinetuning:
    """The `TuningStrategy` that trains every weight, and so only one identity at a time."""

    def __init__(self, models: Sequence[nn.Module], dtype: torch.dtype) -> None:
        """Keep the float32 weights of `models` on the host. Training computes in `dtype`."""
        self._models = models
        self._dtype = dtype
        self._slots = [
            ParameterSlot(module, name, tuple(weight.shape))
            for model in models
            for module in model.modules()
            for name, weight in module.named_parameters(recurse=False)
        ]
        # Weights of other sizes go last, because each would misalign every weight after it.
        self._slots.sort(key=lambda slot: slot.module.get_parameter(slot.name).numel() % _ALIGNMENT != 0)
        weights = flatten_tensors([slot.module.get_parameter(slot.name) for slot in self._slots], row_count=1)
        self._device = weights.device
        # From pinned memory, the copy back to a GPU is several times as fast.
        self._base_weights = torch.empty_like(weights, device="cpu", pin_memory=weights.is_cuda).copy_(weights)

    def reset_parameters(self, identity_count: int) -> FlatParameters:
        assert identity_count == 1
        initial_values = self._base_weights.to(self._device, copy=True, non_blocking=True)
        return FlatParameters(self._slots, initial_values, self._dtype)

    def get_tuned_weights(self, identity_index: int) -> list[NamedWeights]:
        return [model.named_parameters() for model in self._models]
