"""Convert an ONNX model to trainable torch layers, and write the trained weights back into its graph."""

import copy
from operator import attrgetter
from typing import Any

import numpy as np
import onnx
import onnx2torch
import torch
from numpy.typing import NDArray
from onnx import helper, numpy_helper
from torch import Tensor, fx, nn

from agespan.biometrics.embed import Matcher
from agespan.biometrics.framing import CROP_SIZE
from agespan.biometrics.networks.adapter import PROBE_CROPS, MatcherAdapter
from agespan.biometrics.networks.onnx_export import ONNX_BATCH_AXIS_NAME, ONNX_INPUT_NAME, ONNX_OUTPUT_NAME
from agespan.biometrics.networks.onnx_rewrites import rewrite_for_onnx2torch
from agespan.biometrics.onnx_interface import get_image_input, load_crop_model, remove_unused_initializers
from agespan.biometrics.runtime import InferenceRuntime
from agespan.common.errors import wrap_input_errors
from agespan.config.models import MatcherSettings

# onnx2torch runs these entirely on the device. For others, such as Reshape, it copies a tensor to the host.
_DEVICE_ONLY_OPERATORS = frozenset(
    {"Conv", "Gemm", "MatMul", "BatchNormalization", "PRelu", "Relu", "Add", "Sub", "Mul", "Flatten"}
)
# An initializer with at most one value for each colour channel is a mean or a scale, and is not trained.
_MAX_CONSTANT_SIZE = 3


def load_onnx_matcher(settings: MatcherSettings) -> MatcherAdapter:
    """Convert the file `settings.source`. Raise InputError unless its embeddings match those of onnxruntime."""
    original = Matcher(settings, InferenceRuntime(thread_count=torch.get_num_threads()))
    with wrap_input_errors(f"Cannot convert the matcher {settings.source} for training"):
        model = load_crop_model(settings.source)
        if original.fixed_batch_size:
            # `rewrite_for_onnx2torch` makes a fixed batch size dynamic only if the input declares it.
            batch_axis = get_image_input(model.graph).type.tensor_type.shape.dim[0]
            batch_axis.dim_value = original.fixed_batch_size
        network = _OnnxMatcherAdapter(model, original)
        network.check_probe_embeddings(original(PROBE_CROPS))
    return network


class _OnnxMatcherAdapter(MatcherAdapter):
    """Exports its original graph with new weights, because tracing onnx2torch's layers can give a fixed batch size."""

    def __init__(self, model: onnx.ModelProto, original: Matcher) -> None:
        layers = convert_onnx_to_torch(model)
        requires_host_sync = any(node.op_type not in _DEVICE_ONLY_OPERATORS for node in model.graph.node)
        super().__init__(layers, original.preprocessing, requires_host_sync=requires_host_sync)
        self._model = model
        self._embedding_size = original.embedding_size

    def to_onnx_model(self) -> onnx.ModelProto:
        model = copy.deepcopy(self._model)
        graph = model.graph
        _write_weights(self.layers, graph)
        # The operations of `forward` are prepended in reverse order.
        if self.rescales_input:
            _prepend_node(graph, "Add", self.shift.numpy())
            _prepend_node(graph, "Mul", self.scale.numpy())
        if self.reverses_channels:
            _prepend_node(graph, "Gather", np.array([2, 1, 0]), axis=1)
        _rename_node_inputs(graph, graph.input[0].name, ONNX_INPUT_NAME)
        graph.node.append(helper.make_node("Flatten", [graph.output[0].name], [ONNX_OUTPUT_NAME]))
        graph.input[0].CopyFrom(_declare_batch(ONNX_INPUT_NAME, [3, CROP_SIZE, CROP_SIZE]))
        graph.output[0].CopyFrom(_declare_batch(ONNX_OUTPUT_NAME, [self._embedding_size]))
        return model


def convert_onnx_to_torch(model: onnx.ModelProto) -> nn.Module:
    """Return `model` as torch layers whose weights are parameters. `model` is rewritten in place."""
    rewrite_for_onnx2torch(model)
    with torch.random.fork_rng(devices=[]):  # Initializing layers must not advance the caller's random generator.
        layers = onnx2torch.convert(model, attach_onnx_mapping=True)
    for layer in layers.modules():
        if isinstance(layer, nn.LayerNorm):  # onnx2torch leaves 0 where it could not infer the shape.
            layer.normalized_shape = tuple(layer.weight.shape)
    # onnx2torch stores PReLU slopes and most weights of a transformer as buffers, which would not be trained.
    initializers = getattr(layers, "initializers", nn.Module())
    for name, tensor in list(initializers.named_buffers()):
        if tensor.is_floating_point() and tensor.numel() > _MAX_CONSTANT_SIZE:
            setattr(initializers, name, nn.Parameter(tensor))
    return layers


def _write_weights(layers: Any, graph: onnx.GraphProto) -> None:
    """Replace the weights of `graph` with those of the `layers` that were converted from it.

    Each node gets separate initializers, because nodes that shared one have diverged in training.
    """
    calls = [call for call in layers.graph.nodes if call.op == "call_module"]
    for node, call in zip(graph.node, calls, strict=True):
        if isinstance(layers.get_submodule(call.target), nn.Linear):
            # onnx2torch has folded Gemm's attributes into the weights.
            del node.attribute[:]
            node.attribute.append(helper.make_attribute("transB", 1))
        for input_index, weight in _get_weights_by_input_index(layers, call, node).items():
            name = f"{node.output[0]}.{input_index}"
            graph.initializer.append(numpy_helper.from_array(weight.detach().numpy(), name))
            # A slice can also append, which is needed where the conversion added a bias.
            node.input[input_index : input_index + 1] = [name]
    remove_unused_initializers(graph)


def _get_weights_by_input_index(layers: Any, call: fx.Node, node: onnx.NodeProto) -> dict[int, Tensor]:
    """Return the parameters that `call` uses, by the index of the corresponding input of `node`."""
    layer = layers.get_submodule(call.target)
    weights: dict[int, Tensor] = dict(enumerate(layer.parameters(), 1))  # The weight precedes the bias, as in ONNX.
    arguments: list[Any] = [*filter(None, call.args), *call.kwargs.values()]
    input_names = filter(None, layer.onnx_mapping.inputs)
    for input_name, argument in zip(input_names, arguments, strict=True):
        if argument.op != "get_attr":
            continue
        tensor = attrgetter(argument.target)(layers)
        if isinstance(tensor, nn.Parameter):
            weights[list(node.input).index(input_name)] = tensor
    return weights


def _prepend_node(graph: onnx.GraphProto, operator: str, operand: NDArray[Any], **attributes: Any) -> None:
    """Apply the binary `operator` to the input of `graph` and the constant `operand`, before all other nodes."""
    input_name = graph.input[0].name
    output_name = f"input.{len(graph.node)}"
    operand_name = f"{output_name}.1"
    _rename_node_inputs(graph, input_name, output_name)
    graph.initializer.append(numpy_helper.from_array(operand, operand_name))
    graph.node.insert(0, helper.make_node(operator, [input_name, operand_name], [output_name], **attributes))


def _rename_node_inputs(graph: onnx.GraphProto, old_name: str, new_name: str) -> None:
    for node in graph.node:
        node.input[:] = [new_name if name == old_name else name for name in node.input]


def _declare_batch(name: str, item_shape: list[int]) -> onnx.ValueInfoProto:
    """Return the declaration of a float32 tensor with a dynamic batch axis before `item_shape`."""
    return helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, [ONNX_BATCH_AXIS_NAME, *item_shape])
