"""Find the external data files in which an ONNX model stores its tensors."""

from collections.abc import Iterator
from pathlib import Path

import onnx
from google.protobuf.message import DecodeError, Message  # type: ignore[import-untyped]

from agespan.common.model_formats import detect_model_format


def list_external_data(path: Path) -> list[str]:
    """Return the sorted locations, relative to its directory, of the external data that the model at `path` uses.

    The list is empty for other formats, and for an invalid file, whose error the model's loader reports.
    """
    try:
        if detect_model_format(path) != "onnx":
            return []
        model = onnx.load(path, format="protobuf", load_external_data=False)
    except ValueError, DecodeError:
        return []
    tensors = (tensor for tensor in _iterate_tensors(model) if tensor.data_location == onnx.TensorProto.EXTERNAL)
    return sorted({entry.value for tensor in tensors for entry in tensor.external_data if entry.key == "location"})


def _iterate_tensors(message: Message) -> Iterator[onnx.TensorProto]:
    """Yield every tensor in `message`, including those of attributes, subgraphs, functions and sparse initializers."""
    if isinstance(message, onnx.TensorProto):
        yield message
        return
    for field, value in message.ListFields():
        if field.message_type:
            children = [value] if isinstance(value, Message) else value
            for child in children:
                yield from _iterate_tensors(child)
