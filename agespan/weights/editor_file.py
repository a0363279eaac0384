"""The file format of a trained editor: one safetensors file with metadata. Reading it needs no torch."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy
from numpy.typing import NDArray
from pydantic import BaseModel

from agespan.common.errors import wrap_input_errors
from agespan.config.editing import ArchitectureSettings

EDITOR_FILE_NAME = "editor.safetensors"
EDITOR_FORMAT_VERSION = 1
_METADATA_KEY = "agespan.editor"
_PHOTO_HASHES_TENSOR = "pictures"
_HASH_HEX_DIGITS = 15  # The most that fit a signed 64-bit integer.


class EditorInfo(BaseModel):
    """The metadata of an editor file."""

    format_version: int = EDITOR_FORMAT_VERSION
    shape: ArchitectureSettings
    ages: tuple[int, int]
    """The minimum and maximum age of its training faces."""
    box: tuple[float, float, float, float]
    """The median detection box of those faces, in the aligned crop."""
    faces_only: bool
    """Whether it trained on the demo's drawings or the testbed generator's faces, and so needs no safety checker."""


def serialize_editor(info: EditorInfo, weights: Mapping[str, NDArray[Any]], photo_hashes: Iterable[str]) -> bytes:
    """Return the bytes of an editor file. `photo_hashes` are the pixel hashes of its training photos."""
    tensors = {name: np.ascontiguousarray(weight).reshape(weight.shape) for name, weight in weights.items()}
    tensors[_PHOTO_HASHES_TENSOR] = np.unique(_truncate_hashes(photo_hashes))
    return safetensors.numpy.save(tensors, {_METADATA_KEY: info.model_dump_json()})


def read_editor_info(path: Path) -> EditorInfo:
    """Read the metadata at `path`, or raise InputError if it is not an editor file of a known version."""
    with wrap_input_errors(f"Cannot load the editor {path}"), safetensors.safe_open(path, "numpy") as file:
        metadata = file.metadata() or {}
        if not metadata.get(_METADATA_KEY):
            raise ValueError("'agespan train-editor' did not write it")
        info = EditorInfo.model_validate_json(metadata[_METADATA_KEY])
        if info.format_version > EDITOR_FORMAT_VERSION:
            raise ValueError("it is in a newer format than this agespan reads. Upgrade agespan")
        return info


def read_editor_weights(path: Path) -> dict[str, NDArray[Any]]:
    tensors = safetensors.numpy.load_file(path)
    return {name: tensor for name, tensor in tensors.items() if name != _PHOTO_HASHES_TENSOR}


def is_in_training_set(path: Path, photo_hashes: Iterable[str]) -> NDArray[np.bool_]:
    """Return, for each of `photo_hashes`, whether the editor at `path` was trained on that photo."""
    with safetensors.safe_open(path, "numpy") as file:
        return np.isin(_truncate_hashes(photo_hashes), file.get_tensor(_PHOTO_HASHES_TENSOR))


def _truncate_hashes(photo_hashes: Iterable[str]) -> NDArray[np.int64]:
    return np.array([int(photo_hash[:_HASH_HEX_DIGITS], 16) for photo_hash in photo_hashes], np.int64)
