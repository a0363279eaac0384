"""Read the tensors of a checkpoint file without running any code that it contains."""

import pickle
import re
from collections import OrderedDict
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from agespan.common.model_formats import check_not_legacy_torch_format

StateDict = dict[str, Tensor]

_CORRUPT_CHECKPOINT_MESSAGE = "it is cut off, corrupt or not a checkpoint"

# The keys under which Lightning and arcface_torch store the weights of a training checkpoint.
_STATE_DICT_KEYS = ("state_dict", "state_dict_backbone")
# A safetensors file starts with the length of its JSON header, in this many bytes.
_SAFETENSORS_HEADER_OFFSET = 8


class Checkpoint(NamedTuple):
    """The content of a checkpoint file."""

    tensors: StateDict
    metadata: dict[str, str]
    """The metadata in a safetensors header. It is empty for a file that `torch.save` wrote."""


def read_checkpoint(path: Path) -> Checkpoint:
    """Read a safetensors or `torch.save` file onto the CPU.

    The format is detected from the content, because files in a download cache have no suffix. Raise ValueError if the
    file is corrupt, has no state dict, or cannot be read without running code.
    """
    with path.open("rb") as file:
        file.seek(_SAFETENSORS_HEADER_OFFSET)
        is_safetensors = file.read(1) == b"{"
    if is_safetensors:
        return _read_safetensors(path)
    return Checkpoint(_read_pickled_tensors(path), metadata={})


def _read_safetensors(path: Path) -> Checkpoint:
    try:
        with safe_open(path, "pt") as file:
            return Checkpoint(file.get_tensors(), file.metadata() or {})
    except SafetensorError as error:
        raise ValueError(_CORRUPT_CHECKPOINT_MESSAGE) from error


def _read_pickled_tensors(path: Path) -> StateDict:
    """Return the tensors of the state dict that `torch.save` wrote to `path`. Raise ValueError for an unusable file.

    Objects outside the state dict, such as Lightning's callbacks, are ignored, and so are NumPy values inside it.
    """
    content = _unwrap_state_dict(_unpickle_with_stubs(path))
    if not isinstance(content, dict) or not any(isinstance(value, Tensor) for value in content.values()):
        raise ValueError("it holds no state dict. Save model.state_dict(), not the model")
    for value in content.values():
        if isinstance(value, _StubClass) and not value.global_name.startswith("numpy."):
            raise ValueError(_describe_unsafe_object(value.global_name))
    return {str(name): value for name, value in content.items() if isinstance(value, Tensor)}


def _unwrap_state_dict(content: object) -> object:
    """Return the innermost value under `_STATE_DICT_KEYS`, or `content` if it has none of those keys."""
    while isinstance(content, dict):
        keys = [key for key in _STATE_DICT_KEYS if key in content]
        if not keys:
            break
        content = content[keys[0]]
    return content


class _StubClass:
    """Replaces the class or function `global_name` while a checkpoint is unpickled, and does nothing."""

    global_name: str

    def __init__(self, *_: object) -> None: ...

    def __setstate__(self, _: object) -> None: ...


class _StubDict:
    """Replaces a dictionary subclass, because torch's restricted unpickler fills only the standard dictionaries."""

    def __new__(cls, *_: object) -> Any:
        return OrderedDict()


def _create_stub(global_name: str) -> type:
    """Return an inert class for the unpickler to use in place of `global_name`."""
    if global_name.lower().endswith("dict"):
        return _StubDict
    return type("Stub", (_StubClass,), {"global_name": global_name})


def _unpickle_with_stubs(path: Path) -> object:
    """Load `path` with `weights_only`, and with a stub for each global that this mode would reject."""
    check_not_legacy_torch_format(path)
    try:
        global_names = torch.serialization.get_unsafe_globals_in_checkpoint(path)
        stubs: list[Any] = [(_create_stub(name), name) for name in global_names]
        with torch.serialization.safe_globals(stubs):
            return torch.load(path, map_location="cpu", weights_only=True, mmap=True)
    except MemoryError:
        raise
    except pickle.UnpicklingError as error:  # torch's message is replaced, since it advises disabling `weights_only`.
        if match := re.search(r"GLOBAL (\S+)", str(error)):
            raise ValueError(_describe_unsafe_object(match[1])) from error
        raise ValueError("it cannot be read without running code. Save its state dict alone") from error
    except Exception as error:  # A corrupt archive or pickle raises almost any type.
        if "torchscript" in str(error):
            raise ValueError("it is a TorchScript program. Save its state dict alone") from error
        raise ValueError(_CORRUPT_CHECKPOINT_MESSAGE) from error


def _describe_unsafe_object(global_name: str) -> str:
    return f"it holds a Python object, {global_name}, which could run code. Save its state dict as safetensors"
