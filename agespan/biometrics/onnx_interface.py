"""Rewrite an ONNX crop model to the standard interface: one float32 input of N × 3 × 112 × 112, and one output."""

from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from agespan.biometrics.framing import CROP_SIZE
from agespan.biometrics.preprocessing import FloatArray
from agespan.biometrics.runtime import InferenceRuntime

_OTHER_FLOAT_TYPES = (TensorProto.FLOAT16, TensorProto.DOUBLE)
_MIN_PARALLEL_COSINE = 0.9999


def load_crop_model(path: str, *, prefer_scalar: bool = False) -> onnx.ModelProto:
    """Return the model at `path` with the standard interface, or raise ValueError.

    Of several outputs it keeps the embedding, or with `prefer_scalar` the one that has a single number for each image.
    """
    model = onnx.load(Path(path), format="protobuf")
    graph = model.graph
    image_input = get_image_input(graph)
    input_type = image_input.type.tensor_type.elem_type
    if input_type not in (TensorProto.FLOAT, *_OTHER_FLOAT_TYPES):
        type_name = TensorProto.DataType.Name(input_type).lower()
        raise ValueError(f"its input is {type_name}. Export it with a floating-point input")
    _convert_to_float32(graph)
    _standardize_input(graph, image_input)
    if len(graph.output) > 1:
        selected_index = _select_output(model, prefer_scalar)
        del graph.output[selected_index + 1 :]
        del graph.output[:selected_index]
        remove_unused_nodes(graph)
    return model


def get_image_input(graph: onnx.GraphProto) -> onnx.ValueInfoProto:
    """Return the only input of `graph` that is not a weight. Raise ValueError unless there is exactly one."""
    weight_names = {tensor.name for tensor in graph.initializer}
    inputs = [value for value in graph.input if value.name not in weight_names]
    if len(inputs) != 1:
        raise ValueError(f"it has {len(inputs)} inputs, but must take only the images")
    return inputs[0]


def _convert_to_float32(graph: onnx.GraphProto) -> None:
    """Convert the float16 and float64 tensors, casts and declared types of `graph`, in place."""
    attributes = [attribute for node in graph.node for attribute in node.attribute]
    attribute_tensors = [attribute.t for attribute in attributes if attribute.HasField("t")]
    for tensor in (*graph.initializer, *attribute_tensors):
        if tensor.data_type in _OTHER_FLOAT_TYPES:
            tensor.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(tensor).astype(np.float32), tensor.name))
    for attribute in attributes:
        if attribute.name == "to" and attribute.i in _OTHER_FLOAT_TYPES:
            attribute.i = TensorProto.FLOAT
    for value in (*graph.input, *graph.output, *graph.value_info):
        if value.type.tensor_type.elem_type in _OTHER_FLOAT_TYPES:
            value.type.tensor_type.elem_type = TensorProto.FLOAT


def _standardize_input(graph: onnx.GraphProto, image_input: onnx.ValueInfoProto) -> None:
    """Set dynamic image sizes to 112, and transpose the input of a channels-last model."""
    image_dimensions = image_input.type.tensor_type.shape.dim[1:]
    declared_shape = [dimension.dim_value if dimension.dim_value > 0 else CROP_SIZE for dimension in image_dimensions]
    if declared_shape == [CROP_SIZE, CROP_SIZE, 3]:
        transposed_name = image_input.name
        image_input.name += ".channels_first"
        graph.node.insert(0, helper.make_node("Transpose", [image_input.name], [transposed_name], perm=[0, 2, 3, 1]))
    elif declared_shape != [3, CROP_SIZE, CROP_SIZE]:
        shape_text = "×".join(str(dimension.dim_value or "?") for dimension in image_dimensions)
        raise ValueError(f"it takes images of {shape_text}, not 3×112×112 or 112×112×3")
    for dimension, size in zip(image_dimensions, (3, CROP_SIZE, CROP_SIZE), strict=True):
        dimension.dim_value = size


def _select_output(model: onnx.ModelProto, prefer_scalar: bool) -> int:
    """Return the index of the output to keep. Vectors that differ only in norm count as one embedding."""
    image_input = get_image_input(model.graph)
    batch_size = max(image_input.type.tensor_type.shape.dim[0].dim_value, 1)
    images = np.random.default_rng(0).random((batch_size, 3, CROP_SIZE, CROP_SIZE), np.float32)
    session = InferenceRuntime(thread_count=1).create_session(model.SerializeToString())
    outputs = session.run(None, {image_input.name: images})
    scalar_indices = [index for index, output in enumerate(outputs) if output.size == batch_size]
    if prefer_scalar and len(scalar_indices) == 1:
        return scalar_indices[0]
    vector_indices = [index for index, output in enumerate(outputs) if _is_embedding(output)]
    if vector_indices and all(_are_parallel(outputs[vector_indices[0]], outputs[index]) for index in vector_indices):
        return vector_indices[0]
    descriptions = (
        f"{value.name} ({_count_features(output)})" for value, output in zip(model.graph.output, outputs, strict=True)
    )
    raise ValueError(f"it is unclear which output to use: {', '.join(descriptions)}. Export it with only that one")


def _count_features(output: FloatArray) -> int:
    """Return how many numbers `output` has for each image."""
    return int(np.prod(output.shape[1:]))


def _is_embedding(output: FloatArray) -> bool:
    """Return whether `output` has one vector of several numbers for each image, ignoring axes of length 1."""
    feature_count = _count_features(output)
    return feature_count > 1 and feature_count == max(output.shape[1:])


def _are_parallel(first_output: FloatArray, second_output: FloatArray) -> bool:
    """Return whether two outputs have vectors of the same direction for the first image."""
    if first_output.size != second_output.size:
        return False
    first_vector = first_output[0].ravel()
    second_vector = second_output[0].ravel()
    min_product = _MIN_PARALLEL_COSINE * np.linalg.norm(first_vector) * np.linalg.norm(second_vector)
    return bool(first_vector @ second_vector > min_product)


def remove_unused_nodes(graph: onnx.GraphProto) -> None:
    """Delete the nodes on which no output of `graph` depends, so that they are not converted or exported."""
    used_names = {value.name for value in graph.output}
    for index in reversed(range(len(graph.node))):
        if used_names.isdisjoint(graph.node[index].output):
            del graph.node[index]
        else:
            used_names.update(graph.node[index].input)


def remove_unused_initializers(graph: onnx.GraphProto) -> None:
    """Delete the initializers that no node of `graph` reads."""
    used_names = {name for node in graph.node for name in node.input}
    for index in reversed(range(len(graph.initializer))):
        if graph.initializer[index].name not in used_names:
            del graph.initializer[index]
