"""Detect a model's format from its content, since files in a download cache have no suffix."""

from pathlib import Path
from typing import Literal

ModelFormat = Literal["onnx", "safetensors", "torch", "timm"]

_SAFETENSORS_HEADER_OFFSET = 8  # The header's length precedes it.
_SAFETENSORS_HEADER_PREFIX = b'{"'
_ZIP_PREFIX = b"PK"
_PICKLE_PREFIX = b"\x80"
_ONNX_PREFIX = b"\x08"
_LEGACY_TORCH_PREFIX = b"\x80\x02\x8a\x0a"


def detect_model_format(path: Path) -> ModelFormat:
    """Return the format of the file at `path`, or `timm` for a directory. Raise ValueError for an unknown format."""
    if path.is_dir():
        return "timm"
    with path.open("rb") as file:
        prefix = file.read(_SAFETENSORS_HEADER_OFFSET + len(_SAFETENSORS_HEADER_PREFIX))
    # This test comes first, because the bytes of the header's length may equal any of the other prefixes.
    if prefix[_SAFETENSORS_HEADER_OFFSET:] == _SAFETENSORS_HEADER_PREFIX:
        return "safetensors"
    if prefix.startswith((_ZIP_PREFIX, _PICKLE_PREFIX)):
        return "torch"
    if prefix.startswith(_ONNX_PREFIX):
        return "onnx"
    raise ValueError("it is not an ONNX, safetensors or torch file. It may be a failed download or a Git LFS pointer")


def check_not_legacy_torch_format(path: Path) -> None:
    """Raise ValueError if `path` has the format from before torch 1.6, which cannot be loaded safely."""
    with path.open("rb") as file:
        prefix = file.read(len(_LEGACY_TORCH_PREFIX))
    if prefix == _LEGACY_TORCH_PREFIX:
        raise ValueError(
            "it has the format from before torch 1.6, which torch cannot read without running its code. If you "
            "trust the file, convert it: torch.save(torch.load(OLD, 'cpu', weights_only=False), NEW)"
        )
