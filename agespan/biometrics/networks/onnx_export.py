"""Run torch's ONNX exporter on a matcher, and clean up the graph that it returns."""

import warnings

import onnx
import torch
from torch import Tensor, nn

from agespan.biometrics.onnx_interface import remove_unused_initializers, remove_unused_nodes

ONNX_INPUT_NAME = "images"
ONNX_OUTPUT_NAME = "embeddings"
ONNX_BATCH_AXIS_NAME = "batch"

_OPSET = 18  # The oldest that the exporter writes without a conversion.
_IR_VERSION = 8  # The oldest for that opset, so that older releases of onnxruntime load the file.


def export_module(module: nn.Module, example_images: Tensor) -> onnx.ModelProto:
    """Return `module` as an ONNX model with a dynamic batch size. Raise ValueError if torch cannot export it."""
    try:
        with warnings.catch_warnings(action="ignore"):
            program = torch.onnx.export(
                module,
                (example_images,),
                dynamo=True,
                verbose=False,  # Progress lines would corrupt the output of --json.
                opset_version=_OPSET,
                input_names=[ONNX_INPUT_NAME],
                output_names=[ONNX_OUTPUT_NAME],
                dynamic_shapes=({0: ONNX_BATCH_AXIS_NAME},),
            )
    except torch.onnx.OnnxExporterError as error:  # Its message starts with advice for torch's developers.
        raise ValueError(str(error.__cause__ or error)) from error
    assert program is not None
    model = program.model_proto
    _replace_flattening_reshapes(model.graph)
    _remove_debug_metadata(model.graph)
    model.ir_version = _IR_VERSION
    return model


def _replace_flattening_reshapes(graph: onnx.GraphProto) -> None:
    """Replace each Reshape from batch × … to batch × features by a Flatten.

    onnx2torch copies the target shape of a Reshape to the host, which would prevent CUDA graphs when the exported
    matcher is trained again.
    """
    axis_names = {
        value.name: [axis.dim_param for axis in value.type.tensor_type.shape.dim]
        for value in (*graph.input, *graph.value_info, *graph.output)
    }
    for node in graph.node:
        if node.op_type != "Reshape":
            continue
        input_axes = axis_names.get(node.input[0], [])
        output_axes = axis_names.get(node.output[0], [])
        if len(output_axes) == 2 and input_axes[:1] == output_axes[:1] == [ONNX_BATCH_AXIS_NAME]:
            node.CopyFrom(onnx.helper.make_node("Flatten", node.input[:1], node.output))
    remove_unused_nodes(graph)
    remove_unused_initializers(graph)


def _remove_debug_metadata(graph: onnx.GraphProto) -> None:
    """Remove the exporter's annotations, whose stack traces contain local paths, and its intermediate shapes."""
    del graph.value_info[:]
    graph.ClearField("metadata_props")
    for entries in (graph.node, graph.input, graph.output, graph.initializer):
        for entry in entries:
            entry.ClearField("metadata_props")
