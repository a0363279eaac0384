"""Rewrite an ONNX graph into a form that onnx2torch can convert and train, without changing what it computes."""

import onnx
from onnx import numpy_helper

from agespan.biometrics.networks.onnx_export import ONNX_BATCH_AXIS_NAME
from agespan.biometrics.onnx_interface import get_image_input
from agespan.biometrics.preprocessing import get_constant_tensors

_MAX_ONNX2TORCH_OPSET = 17
_MIN_IR_VERSION = 4  # Earlier versions require every initializer to be declared as an input.
# Attributes that onnx2torch or its opset lacks, with the default at which each has no effect.
_DEFAULTS_OF_NEWER_ATTRIBUTES = {"noop_with_empty_axes": 0, "antialias": 0, "keep_aspect_ratio_policy": b"stretch"}


def rewrite_for_onnx2torch(model: onnx.ModelProto) -> None:
    """Apply every rewrite in this module to `model`, in place."""
    _convert_weight_nodes_to_initializers(model.graph)
    _remove_slope_batch_axes(model.graph)
    _lower_opset(model)
    _remove_trailing_empty_inputs(model.graph)
    _make_batch_size_dynamic(model.graph)
    _remove_declared_shapes(model)
    _renumber_tensors(model.graph)


def _convert_weight_nodes_to_initializers(graph: onnx.GraphProto) -> None:
    """Replace nodes that only supply a weight, because onnx2torch builds layers only from initializers.

    Exporters share equal weights through Identity nodes, and give Constant nodes to a BatchNorm without parameters.
    """
    initializers = {tensor.name: tensor for tensor in graph.initializer}
    constants = get_constant_tensors(graph)
    batch_norm_inputs = {name for node in graph.node if node.op_type == "BatchNormalization" for name in node.input}
    for node in list(graph.node):
        if node.op_type == "Identity" and node.input[0] in initializers:
            original = initializers[node.input[0]]
        elif node.op_type == "Constant" and node.output[0] in batch_norm_inputs:
            original = constants[node.output[0]]
        else:
            continue
        clone = graph.initializer.add()
        clone.CopyFrom(original)
        clone.name = node.output[0]
        initializers[clone.name] = clone
        graph.node.remove(node)


def _remove_slope_batch_axes(graph: onnx.GraphProto) -> None:
    """Reshape PReLU slopes of 1×C×1×1 to C×1×1. onnx2torch runs the former by an assignment that fails in bf16."""
    slope_names = {node.input[1] for node in graph.node if node.op_type == "PRelu"}
    for tensor in graph.initializer:
        if tensor.name in slope_names and len(tensor.dims) == 4 and tensor.dims[0] == 1:
            del tensor.dims[0]


def _lower_opset(model: onnx.ModelProto) -> None:
    """Convert `model` to the newest opset that onnx2torch reads.

    Later opsets mainly add element types. Callers compare the outputs, which detects any change that this misses.
    """
    for opset in model.opset_import:
        if not opset.domain:
            opset.version = min(opset.version, _MAX_ONNX2TORCH_OPSET)
    constants = get_constant_tensors(model.graph)
    for node in model.graph.node:
        # Opset 18 moved `axes` from an attribute to an input. ReduceSum already had that input.
        if node.op_type.startswith("Reduce") and node.op_type != "ReduceSum" and len(node.input) == 2:
            axes_name = node.input.pop()
            axes = numpy_helper.to_array(constants[axes_name]).tolist()
            node.attribute.append(onnx.helper.make_attribute("axes", axes))
        for attribute in list(node.attribute):
            if _is_redundant_attribute(attribute):
                node.attribute.remove(attribute)


def _is_redundant_attribute(attribute: onnx.AttributeProto) -> bool:
    """Return whether `attribute` is unsupported after `_lower_opset`, and has no effect on the result."""
    if attribute.name in _DEFAULTS_OF_NEWER_ATTRIBUTES:
        return onnx.helper.get_attribute_value(attribute) == _DEFAULTS_OF_NEWER_ATTRIBUTES[attribute.name]
    # A matcher has no empty tensor to which Reshape's `allowzero` applies, and Split can count its outputs.
    return attribute.name in ("allowzero", "num_outputs")


def _remove_trailing_empty_inputs(graph: onnx.GraphProto) -> None:
    """Remove omitted optional inputs. onnx2torch mistakes the empty maximum of a Clip for a computed one."""
    for node in graph.node:
        while node.input and not node.input[-1]:
            node.input.pop()


def _make_batch_size_dynamic(graph: onnx.GraphProto) -> None:
    """Replace a declared batch size in each Reshape by 0, which keeps the size of the input's first axis."""
    batch_axis = get_image_input(graph).type.tensor_type.shape.dim[0]
    batch_size = batch_axis.dim_value
    if batch_size < 1:
        return
    batch_axis.dim_param = ONNX_BATCH_AXIS_NAME
    constants = get_constant_tensors(graph)
    for node in graph.node:
        if node.op_type != "Reshape" or node.input[0] in constants or node.input[1] not in constants:
            continue
        shape_tensor = constants[node.input[1]]
        shape = numpy_helper.to_array(shape_tensor).copy()
        if shape[0] == batch_size:
            shape[0] = 0
            shape_tensor.CopyFrom(numpy_helper.from_array(shape, shape_tensor.name))


def _remove_declared_shapes(model: onnx.ModelProto) -> None:
    """Remove all shapes but that of the image input. The rewrites may contradict them, and onnx2torch infers them."""
    graph = model.graph
    initializer_names = {tensor.name for tensor in graph.initializer}
    for value in list(graph.input):
        if value.name in initializer_names:
            graph.input.remove(value)
    model.ir_version = max(model.ir_version, _MIN_IR_VERSION)
    del graph.value_info[:]
    graph.output[0].type.tensor_type.ClearField("shape")


def _renumber_tensors(graph: onnx.GraphProto) -> None:
    """Name the tensors t1, t2, …, so that the names that an export adds are unique even in an earlier export."""
    new_names = {"": ""}  # An empty name marks an omitted optional input.

    def assign_name(old_name: str) -> str:
        return new_names.setdefault(old_name, f"t{len(new_names)}")

    for tensor in (*graph.input, *graph.initializer, *graph.output):
        tensor.name = assign_name(tensor.name)
    for node in graph.node:
        node.input[:] = [assign_name(name) for name in node.input]
        node.output[:] = [assign_name(name) for name in node.output]
