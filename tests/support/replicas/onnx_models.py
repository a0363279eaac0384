"""Random-weight replicas of the default ONNX models, with their operators, opsets, tensor names and declared shapes.

Each builder is deterministic and returns an `onnx.ModelProto`. `width` is the channel count of the first convolution,
and scales every hidden layer; its default gives the published size. Only NumPy and onnx are imported.
"""

import numpy as np
from onnx import TensorProto, helper, numpy_helper


class _GraphBuilder:
    """Appends nodes named `Type_index`, as torch's exporter names them. Methods return the output tensor's name."""

    def __init__(self, input_name, input_shape, seed):
        self._rng = np.random.default_rng(seed)
        self._input = helper.make_tensor_value_info(input_name, TensorProto.FLOAT, input_shape)
        self._nodes = []
        self._initializers = []
        self._channel_counts = {input_name: input_shape[1]}

    def add_initializer(self, values, name=None, dtype=np.float32):
        """Add a constant tensor that has `values`, and return its name."""
        name = name or f"initializer_{len(self._initializers)}"
        self._initializers.append(numpy_helper.from_array(np.asarray(values, dtype), name))
        return name

    def add_random_initializer(self, shape, mean=0.0, std=0.05):
        return self.add_initializer(mean + std * self._rng.standard_normal(shape, np.float32))

    def add_constant(self, values, dtype=np.int64):
        return self.add_node("Constant", [], value=numpy_helper.from_array(np.asarray(values, dtype)))

    def add_node(self, operator, inputs, output=None, channel_count=None, **attributes):
        """Add an `operator` node. `channel_count` is its output's, and defaults to that of its first input."""
        index = len(self._nodes)
        output = output or f"tensor_{index}"
        self._nodes.append(helper.make_node(operator, inputs, [output], f"{operator}_{index}", **attributes))
        if inputs:
            self._channel_counts[output] = channel_count or self._channel_counts.get(inputs[0])
        return output

    def add_convolution(self, tensor, channel_count, kernel=3, stride=1, *, group=1, bias=0.0, gain=1.0, padding=None):
        """Add a Conv node. `bias` is the mean of the bias, or None for none. `gain` scales the He initialization."""
        group_size = self._channel_counts[tensor] // group
        std = gain * np.sqrt(2 / (group_size * kernel**2))
        inputs = [tensor, self.add_random_initializer((channel_count, group_size, kernel, kernel), std=std)]
        if bias is not None:
            inputs.append(self.add_random_initializer(channel_count, mean=bias))
        if padding is None:
            padding = kernel // 2
        return self.add_node(
            "Conv",
            inputs,
            channel_count=channel_count,
            dilations=[1, 1],
            group=group,
            kernel_shape=[kernel] * 2,
            pads=[padding] * 4,
            strides=[stride] * 2,
        )

    def add_depthwise_convolution(self, tensor, **options):
        channel_count = self._channel_counts[tensor]
        return self.add_convolution(tensor, channel_count, group=channel_count, **options)

    def add_batch_normalization(self, tensor, epsilon=1e-5, output=None):
        # Scale, bias, running mean and running variance.
        parameters = [self.add_random_initializer(self._channel_counts[tensor], mean) for mean in (1, 0, 0, 1)]
        return self.add_node("BatchNormalization", [tensor, *parameters], output, epsilon=epsilon, momentum=0.9)

    def add_relu(self, tensor):
        return self.add_node("Relu", [tensor])

    def add_prelu(self, tensor):
        slopes = self.add_random_initializer((self._channel_counts[tensor], 1, 1), mean=0.25)
        return self.add_node("PRelu", [tensor, slopes])

    def add_gemm(self, tensor, input_size, output_size, *, bias=0.0, gain=1.0, output=None):
        weight = self.add_random_initializer((output_size, input_size), std=gain / np.sqrt(input_size))
        inputs = [tensor, weight, self.add_random_initializer(output_size, mean=bias, std=0.01)]
        return self.add_node("Gemm", inputs, output, output_size, alpha=1.0, beta=1.0, transB=1)

    def build_model(self, output_shapes, opset, ir_version):
        """Return the ModelProto. `output_shapes` maps the name of each output to its declared shape."""
        outputs = [
            helper.make_tensor_value_info(name, TensorProto.FLOAT, shape) for name, shape in output_shapes.items()
        ]
        graph = helper.make_graph(self._nodes, "replica", [self._input], outputs, self._initializers)
        return helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=ir_version)


def build_w600k_r50(width=64, seed=0):
    """Build buffalo_l's matcher, an IResNet-50. Its input has a dynamic batch size, but its output declares 1."""
    graph = _GraphBuilder("input.1", ["None", 3, 112, 112], seed)
    tensor = graph.add_prelu(graph.add_convolution("input.1", width))
    for stage_index, block_count in enumerate((3, 4, 14, 3)):
        channel_count = width * 2**stage_index
        for stride in (2, *[1] * (block_count - 1)):
            residual = graph.add_prelu(graph.add_convolution(graph.add_batch_normalization(tensor), channel_count))
            residual = graph.add_convolution(residual, channel_count, stride=stride, gain=0.2)
            if stride == 2:
                tensor = graph.add_convolution(tensor, channel_count, kernel=1, stride=2, gain=0.7)
            tensor = graph.add_node("Add", [residual, tensor])
    tensor = graph.add_node("Flatten", [graph.add_batch_normalization(tensor)], axis=1)
    graph.add_batch_normalization(graph.add_gemm(tensor, 8 * width * 7 * 7, 512), output="683")
    return graph.build_model({"683": [1, 512]}, opset=11, ir_version=6)


def build_genderage(width=16, seed=0):
    """Build buffalo_l's age estimator, a MobileNet on unnormalized pixels.

    Its outputs are two sex logits and age ÷ 100, near 0.4. Below a `width` of 8, the age barely depends on the input.
    """
    graph = _GraphBuilder("data", ["None", 3, 96, 96], seed)

    def add_activation(tensor):
        return graph.add_relu(graph.add_batch_normalization(tensor, epsilon=1e-3))

    def add_separable_block(tensor, channel_count, stride):
        tensor = add_activation(graph.add_depthwise_convolution(tensor, stride=stride, bias=None))
        return add_activation(graph.add_convolution(tensor, channel_count, kernel=1, bias=None))

    tensor = graph.add_node("Sub", ["data", graph.add_initializer([127.5], "scalar_op1")])
    tensor = graph.add_node("Mul", [tensor, graph.add_initializer([1 / 128], "scalar_op2")])
    tensor = add_activation(graph.add_convolution(tensor, width, stride=2, bias=None))
    for multiplier, stride in [(2, 1), (2, 2), (2, 1), (4, 2), (4, 1), (8, 2), *[(8, 1)] * 5]:
        tensor = add_separable_block(tensor, multiplier * width, stride)
    branches = []
    for output_size, bias in [(2, 0.0), (1, 0.4)]:
        branch = add_separable_block(add_separable_block(tensor, 16 * width, 2), 16 * width, 1)
        branch = graph.add_node("Flatten", [graph.add_node("GlobalAveragePool", [branch])])
        branches.append(graph.add_gemm(branch, 16 * width, output_size, bias=bias, gain=0.2))
    graph.add_node("Concat", branches, "fc1", axis=1)
    return graph.build_model({"fc1": [1, 3]}, opset=12, ir_version=7)


def build_det_10g(width=28, seed=0, score_bias=-4.0):
    """Build buffalo_l's detector, an SCRFD for one image of any size, whose outputs are declared as at 640 × 640.

    Only the interface is that of the published file. The layers follow SCRFD-10GF's design, with the shape arithmetic
    that torch exports for a dynamic image size. `score_bias` is the mean face logit; at 0, many anchors detect one.
    """
    graph = _GraphBuilder("input.1", [1, 3, "?", "?"], seed)
    stage_outputs = _add_scrfd_backbone(graph, "input.1", width)
    levels = _add_feature_pyramid(graph, stage_outputs[1:], 2 * width)
    score_shapes = {"448": [12800, 1], "471": [3200, 1], "494": [800, 1]}
    box_shapes = {"451": [12800, 4], "474": [3200, 4], "497": [800, 4]}
    landmark_shapes = {"454": [12800, 10], "477": [3200, 10], "500": [800, 10]}
    level_outputs = zip(levels, score_shapes, box_shapes, landmark_shapes, strict=True)
    for tensor, score_name, box_name, landmark_name in level_outputs:
        for _ in range(3):
            tensor = graph.add_relu(graph.add_convolution(tensor, 3 * width))
        logits = graph.add_convolution(tensor, 2, bias=score_bias, gain=0.3)
        graph.add_node("Sigmoid", [_add_reshape_to_rows(graph, logits, 1)], score_name)
        distances = graph.add_convolution(tensor, 8, bias=3.0, gain=0.3)
        scaled_distances = graph.add_node("Mul", [distances, graph.add_initializer(0.9)])
        _add_reshape_to_rows(graph, scaled_distances, 4, box_name)
        landmark_offsets = graph.add_convolution(tensor, 20)
        _add_reshape_to_rows(graph, landmark_offsets, 10, landmark_name)
    return graph.build_model(score_shapes | box_shapes | landmark_shapes, opset=11, ir_version=6)


def _add_scrfd_backbone(graph, tensor, width):
    """Add a ResNet, and return the outputs of its four stages."""
    pooling = {"kernel_shape": [2, 2], "pads": [0] * 4, "strides": [2, 2]}

    def add_basic_block(tensor, channel_count, stride):
        residual = graph.add_relu(graph.add_convolution(tensor, channel_count, stride=stride))
        residual = graph.add_convolution(residual, channel_count, gain=0.2)
        if stride == 2:
            tensor = graph.add_node("AveragePool", [tensor], ceil_mode=1, **pooling)
            tensor = graph.add_convolution(tensor, channel_count, kernel=1)
        return graph.add_relu(graph.add_node("Add", [residual, tensor]))

    for channel_count, stride in [(width, 2), (width, 1), (2 * width, 1)]:
        tensor = graph.add_relu(graph.add_convolution(tensor, channel_count, stride=stride))
    tensor = graph.add_node("MaxPool", [tensor], ceil_mode=0, **pooling)
    stage_outputs = []
    for multiplier, block_count, first_stride in [(2, 3, 1), (3, 4, 2), (3, 2, 2), (8, 3, 2)]:
        tensor = add_basic_block(tensor, multiplier * width, first_stride)
        for _ in range(block_count - 1):
            tensor = add_basic_block(tensor, multiplier * width, stride=1)
        stage_outputs.append(tensor)
    return stage_outputs


def _add_feature_pyramid(graph, stage_outputs, channel_count):
    """Add a top-down and a bottom-up path over three `stage_outputs`, and return the three levels."""
    levels = [graph.add_convolution(tensor, channel_count, kernel=1, gain=0.3) for tensor in stage_outputs]
    for index in (1, 0):
        upsampled = _add_resize(graph, levels[index + 1], target=levels[index])
        levels[index] = graph.add_node("Add", [levels[index], upsampled])
    levels = [graph.add_convolution(level, channel_count, gain=0.5) for level in levels]
    for index in (1, 2):
        downsampled = graph.add_convolution(levels[index - 1], channel_count, stride=2, gain=0.5)
        levels[index] = graph.add_node("Add", [levels[index], downsampled])
    return levels


def _add_resize(graph, tensor, target):
    """Resize `tensor` to the height and width that `target` has at run time."""
    sides = []
    for axis in (2, 3):
        side = graph.add_node("Gather", [graph.add_node("Shape", [target]), graph.add_constant(axis)], axis=0)
        sides.append(graph.add_node("Unsqueeze", [side], axes=[0]))
    target_size = graph.add_node("Cast", [graph.add_node("Concat", sides, axis=0)], to=TensorProto.INT64)
    bounds = [graph.add_constant([value]) for value in (0, 2, 0)]  # Starts, ends and axes.
    batch_and_channels = graph.add_node("Slice", [graph.add_node("Shape", [tensor]), *bounds])
    sizes = graph.add_node("Concat", [batch_and_channels, target_size], axis=0)
    empty_tensor = graph.add_constant([], np.float32)
    modes = {"coordinate_transformation_mode": "asymmetric", "mode": "nearest", "nearest_mode": "floor"}
    return graph.add_node("Resize", [tensor, empty_tensor, empty_tensor, sizes], **modes)


def _add_reshape_to_rows(graph, tensor, column_count, output=None):
    """Reshape a feature map to one row of `column_count` values per anchor."""
    tensor = graph.add_node("Transpose", [tensor], perm=[2, 3, 0, 1])
    return graph.add_node("Reshape", [tensor, graph.add_constant([-1, column_count])], output)


def build_ediffiqa(width=64, seed=0, batch_size=1, opset=11):
    """Build the quality scorer, a MobileFaceNet with a regression head. Its scores are near 0.6.

    The published file's opset, tensor names and batch axis are unknown. A string as `batch_size` makes it dynamic.
    """
    graph = _GraphBuilder("input", [batch_size, 3, 112, 112], seed)

    def add_bottleneck(tensor, hidden_count, channel_count, stride):
        hidden = graph.add_prelu(graph.add_convolution(tensor, hidden_count, kernel=1))
        hidden = graph.add_prelu(graph.add_depthwise_convolution(hidden, stride=stride))
        if stride == 2:
            return graph.add_convolution(hidden, channel_count, kernel=1, gain=0.7)
        return graph.add_node("Add", [tensor, graph.add_convolution(hidden, channel_count, kernel=1, gain=0.2)])

    def add_gelu(tensor):
        scaled = graph.add_node("Div", [tensor, graph.add_constant(np.sqrt(2), np.float32)])
        gate = graph.add_node("Add", [graph.add_node("Erf", [scaled]), graph.add_constant(1, np.float32)])
        return graph.add_node("Mul", [graph.add_node("Mul", [tensor, gate]), graph.add_constant(0.5, np.float32)])

    tensor = graph.add_prelu(graph.add_convolution("input", width, stride=2))
    tensor = graph.add_prelu(graph.add_depthwise_convolution(tensor))
    for expansion, multiplier, block_count in [(2, 1, 4), (4, 2, 6), (8, 2, 2)]:
        tensor = add_bottleneck(tensor, expansion * width, multiplier * width, 2)
        for _ in range(block_count):
            tensor = add_bottleneck(tensor, 2 * multiplier * width, multiplier * width, 1)
    tensor = graph.add_prelu(graph.add_convolution(tensor, 8 * width, kernel=1))
    tensor = graph.add_node("Flatten", [graph.add_depthwise_convolution(tensor, kernel=7, padding=0)], axis=1)
    tensor = graph.add_batch_normalization(graph.add_gemm(tensor, 8 * width, 8 * width))
    tensor = add_gelu(graph.add_gemm(tensor, 8 * width, 16 * width))
    graph.add_gemm(tensor, 16 * width, 1, bias=0.6, gain=0.05, output="output")
    return graph.build_model({"output": [batch_size, 1]}, opset=opset, ir_version=7)
