"""Mixed-precision AdamW over flat buffers, so that a step casts, clips and updates in a few large kernels."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.optim.adamw import adamw

# In elements. It bounds the float32 copy of the gradients that an eager update makes.
_CHUNK_SIZE = 2**26
_CLIPPING_EPSILON = 1e-6  # As in `torch.nn.utils.clip_grad_norm_`.


class ParameterSlot(NamedTuple):
    """The attribute `name` of `module`, to which `FlatParameters` assigns a parameter of `shape`."""

    module: nn.Module
    name: str
    shape: tuple[int, ...]


def flatten_tensors(tensors: Sequence[Tensor], row_count: int) -> Tensor:
    """Concatenate `tensors` into `row_count` rows. Convolution kernels are stored channels-last."""
    ordered = (tensor.movedim(1, -1) if tensor.dim() == 4 else tensor for tensor in tensors)
    return torch.cat([tensor.reshape(row_count, -1) for tensor in ordered], dim=1)


def _unflatten_tensor(columns: Tensor, shape: tuple[int, ...]) -> Tensor:
    """Return the `columns` that `flatten_tensors` made of one tensor as a view of that tensor's `shape`."""
    if len(shape) != 4:
        return columns.view(shape)
    output_channels, input_channels, height, width = shape
    return columns.view(output_channels, height, width, input_channels).movedim(-1, 1)


class FlatParameters:
    """Model parameters as views of one buffer, which has a row for each independently trained model."""

    def __init__(self, slots: Sequence[ParameterSlot], initial_values: Tensor, dtype: torch.dtype) -> None:
        """Assign a new parameter of `dtype` to each slot. `initial_values` is float32, from `flatten_tensors`."""
        self.master = initial_values
        """float32 weights. At a learning rate of 1e-6, updates to bf16 weights would round to zero."""
        self.working = initial_values.to(dtype)
        """The weights that the models compute with. In float32 this is `master` itself."""
        sizes = [math.prod(slot.shape) // len(initial_values) for slot in slots]
        self._parameters = []
        for slot, columns in zip(slots, self.working.split(sizes, dim=1), strict=True):
            parameter = nn.Parameter(_unflatten_tensor(columns, slot.shape))
            setattr(slot.module, slot.name, parameter)
            self._parameters.append(parameter)

    def compute_gradients(self, loss: Tensor) -> Tensor:
        """Return the gradient of the scalar `loss`, in the layout and dtype of `working`."""
        gradients = torch.autograd.grad(loss, self._parameters, materialize_grads=True)
        return flatten_tensors(gradients, len(self.master))


class ChunkState(NamedTuple):
    """The weights and the AdamW state of a contiguous part of one row of `FlatParameters`."""

    master: Tensor
    working: Tensor | None
    """None if the models compute with `master`."""
    first_moment: Tensor
    second_moment: Tensor
    step_count: Tensor


def update_chunk(state: ChunkState, gradients: Tensor, gradient_scale: Tensor, learning_rate: float) -> None:
    """Take one AdamW step with torch's default hyperparameters. Compiled, this is one pass over memory."""
    is_compiling = torch.compiler.is_compiling()
    adamw(
        [state.master],
        [gradients * gradient_scale],
        [state.first_moment],
        [state.second_moment],
        [],
        [state.step_count],
        foreach=False,
        fused=not is_compiling,
        capturable=is_compiling,
        amsgrad=False,
        beta1=0.9,
        beta2=0.999,
        lr=learning_rate,
        weight_decay=0.01,
        eps=1e-8,
        maximize=False,
    )
    if state.working is not None:
        state.working.copy_(state.master)


class FlatAdamW:
    """AdamW with gradient clipping for `FlatParameters`.

    Each row is clipped separately, and Adam is elementwise, so rows never affect each other.
    """

    def __init__(
        self,
        parameters: FlatParameters,
        learning_rate: float,
        max_grad_norm: float | None,
        update: Callable[..., None] = update_chunk,
    ) -> None:
        """`update` is `update_chunk`, or its compiled form."""
        self._learning_rate = learning_rate
        self._max_grad_norm = max_grad_norm
        self._update = update
        self._row_states = [
            _create_row_states(master_row, working_row)
            for master_row, working_row in zip(parameters.master, parameters.working, strict=True)
        ]

    @torch.no_grad()
    def step(self, gradients: Tensor) -> None:
        """Update the weights with the result of `FlatParameters.compute_gradients`."""
        for states, row in zip(self._row_states, gradients, strict=True):
            scale = self._compute_gradient_scale(row)
            for state, chunk in zip(states, _split_row(row), strict=True):
                self._update(state, chunk, scale, self._learning_rate)

    def _compute_gradient_scale(self, row: Tensor) -> Tensor:
        """Return the factor that clips the norm of `row` to `max_grad_norm`.

        The result has one axis, because a scalar would not promote bf16 gradients to float32.
        """
        if self._max_grad_norm is None:
            return row.new_ones(1, dtype=torch.float32)
        norm = torch.linalg.vector_norm(row, dim=0, keepdim=True, dtype=torch.float32)
        return (self._max_grad_norm / (norm + _CLIPPING_EPSILON)).clamp(max=1)


def _split_row(row: Tensor) -> list[Tensor]:
    return [chunk.detach() for chunk in row.split(_CHUNK_SIZE)]


def _create_row_states(master_row: Tensor, working_row: Tensor) -> list[ChunkState]:
    """Return the initial optimizer state of each chunk of one row."""
    chunk_pairs = zip(_split_row(master_row), _split_row(working_row), strict=True)
    return [_create_chunk_state(master, working) for master, working in chunk_pairs]


def _create_chunk_state(master: Tensor, working: Tensor) -> ChunkState:
    return ChunkState(
        master=master,
        working=None if working.dtype == master.dtype else working,
        first_moment=torch.zeros_like(master),
        second_moment=torch.zeros_like(master),
        step_count=master.new_zeros(()),
    )
