"""A second torch device that computes on the CPU and, like CUDA, raises an error when devices are mixed.

Registering it changes the whole process, so only a script that runs in a separate process may import this module.
"""

from functools import partial

import torch
from torch import Tensor
from torch.utils._python_dispatch import return_and_correct_aliasing
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

from agespan.torch_utils import devices

aten = torch.ops.aten

_setup_privateuseone_for_python_backend("simulated")
torch.simulated.get_amp_supported_dtype = lambda: [torch.bfloat16]
Tensor.pin_memory = lambda tensor: tensor
devices.GPU_DEVICE_TYPE = "simulated"
DEVICE = torch.device("simulated", 0)

_TRANSFER_OPERATIONS = {aten.copy_, aten._to_copy}
_INDEXING_OPERATIONS = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}
operation_names = set()
"""The names of the ATen operations that have run on the simulated device."""


class SimulatedTensor(Tensor):
    """A tensor that reports DEVICE as its device, and stores its data in the CPU tensor `host_values`."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, values):
        layout = {"strides": values.stride(), "storage_offset": values.storage_offset()}
        tensor = Tensor._make_wrapper_subclass(cls, values.shape, dtype=values.dtype, device=DEVICE, **layout)
        tensor.host_values = values
        return tensor

    def __tensor_flatten__(self):
        return ["host_values"], None

    @staticmethod
    def __tensor_unflatten__(tensors, *_):
        return SimulatedTensor(tensors["host_values"])

    def __repr__(self):
        return f"SimulatedTensor({self.host_values!r})"

    def __reduce_ex__(self, protocol):
        """Pickle as a CPU tensor, because a checkpoint of CUDA tensors can also be loaded on the CPU."""
        return self.host_values.__reduce_ex__(protocol)

    def tolist(self):
        return self.host_values.tolist()

    @classmethod
    def __torch_dispatch__(cls, operation, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        operation_names.add(operation.overloadpacket.__name__)
        _check_devices(operation, args, kwargs)
        result = _run_on_host(operation, *args, **kwargs)
        is_moved_to_host = kwargs.get("device") == torch.device("cpu")
        is_copied_to_host = operation is aten.copy_.default and args[0].is_cpu
        if is_moved_to_host or is_copied_to_host:
            return result
        simulated_result = tree_map_only(Tensor, SimulatedTensor, result)
        return return_and_correct_aliasing(operation, args, kwargs, simulated_result)


def _check_devices(operation, args, kwargs):
    """Raise RuntimeError for a CPU tensor, unless it is a scalar operand, an index or part of a transfer."""
    if operation.overloadpacket in _TRANSFER_OPERATIONS:
        return
    operands = (args, kwargs)
    if operation.overloadpacket in _INDEXING_OPERATIONS:
        operands = (args[0], args[2:])  # The indices are in args[1].
    writes_to_host = operation._schema.is_mutable and isinstance(args[0], Tensor) and args[0].is_cpu
    host_tensors = [value for value in tree_leaves(operands) if isinstance(value, Tensor) and value.is_cpu]
    if writes_to_host or any(tensor.dim() for tensor in host_tensors):
        raise RuntimeError(f"Expected all tensors to be on the same device in {operation}.")


def _run_on_host(operation, *args, **kwargs):
    """Run `operation` on the CPU tensors that back its simulated arguments."""
    args, kwargs = tree_map_only(SimulatedTensor, lambda tensor: tensor.host_values, (args, kwargs))
    if "device" in kwargs:
        kwargs["device"] = torch.device("cpu")
    return operation(*args, **kwargs)


def _run_factory_operation(operation, *args, **kwargs):
    """Run an `operation` that creates a tensor and has no tensor argument to dispatch on."""
    return SimulatedTensor(_run_on_host(operation, *args, **kwargs))


def _copy_from_host(source, target, _non_blocking=False):
    target.host_values.copy_(source)
    return target


_library = torch.library.Library("aten", "IMPL", "PrivateUse1")
for _operation in (aten.empty.memory_format, aten.empty_strided.default, aten.arange.start_step):
    _library.impl(_operation, partial(_run_factory_operation, _operation))
# `torch.tensor` copies with Python dispatch disabled.
_library.impl(aten._copy_from.default, _copy_from_host)
