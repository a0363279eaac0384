"""A differentiable age estimator, for refinement, the editor's age loss and guided backpropagation."""

from typing import Self

import onnx
import torch
from torch import Tensor, nn

from agespan.biometrics.age_kinds import AGE_MODEL_SPECS, AgeModelSpec, compute_square_around_box
from agespan.biometrics.differentiable_crop import DifferentiableCrop
from agespan.biometrics.framing import DEFAULT_FACE_BOX, Box, Framing
from agespan.common.errors import wrap_input_errors
from agespan.config.models import AgeSettings


class AgeNetwork(nn.Module):
    """A frozen age estimator that takes aligned frames as RGB in [−1, 1]."""

    mean: Tensor
    years: Tensor
    """`AgeModelSpec.output_ages` as a tensor."""

    def __init__(
        self, layers: nn.Module, spec: AgeModelSpec, framing: Framing, frame_size: int, box: Box = DEFAULT_FACE_BOX
    ) -> None:
        """Wrap `layers`, which must return logits if `spec.is_classifier`.

        `box` is the typical position of the detector's box in the aligned crop of these faces.
        """
        super().__init__()
        self.layers = layers
        self.spec = spec
        self.frame_size = frame_size
        window = spec.crop_window or compute_square_around_box(box)
        self.extract_windows = DifferentiableCrop(framing, frame_size, window, spec.input_size)
        self.register_buffer("mean", torch.tensor(spec.mean).view(3, 1, 1))
        self.register_buffer("years", torch.tensor(spec.output_ages, dtype=torch.float32))
        self.relu_layers = [layer for layer in layers.modules() if isinstance(layer, nn.ReLU | nn.ReLU6)]
        self.eval().requires_grad_(False)

    @classmethod
    def from_settings(
        cls, settings: AgeSettings, framing: Framing, frame_size: int, box: Box = DEFAULT_FACE_BOX
    ) -> Self:
        """Convert the ONNX file `settings.source`. Raise InputError if guided backpropagation cannot use it."""
        from agespan.biometrics.networks.from_onnx import convert_onnx_to_torch  # onnx2torch takes seconds to import.

        spec = AGE_MODEL_SPECS[settings.kind]
        with wrap_input_errors(f"Cannot backpropagate through the age estimator {settings.source} (models.age)"):
            model = onnx.load(settings.source, format="protobuf")
            if spec.is_classifier:
                _remove_final_softmax(model.graph)
            network = cls(convert_onnx_to_torch(model), spec, framing, frame_size, box)
            if not network.relu_layers:
                raise ValueError("it has no ReLU layers")
            network._check_backward_pass()
        return network

    def forward(self, frames: Tensor) -> Tensor:
        """Return one float32 row of outputs for each frame. Those of a classifier are logits."""
        pixels = (self.extract_windows(frames) + 1) * 127.5
        return self.layers((pixels - self.mean) / self.spec.std).flatten(1).float()

    def compute_ages(self, outputs: Tensor) -> Tensor:
        """Convert the `outputs` of `forward` to ages in years."""
        if self.spec.is_classifier:
            outputs = outputs.softmax(1)
        return (outputs * self.years).sum(1)

    @torch.enable_grad()
    def _check_backward_pass(self) -> None:
        """Backpropagate through a batch of grey frames, so that an unsupported layer raises its error now."""
        frames = torch.zeros(2, 3, self.frame_size, self.frame_size, requires_grad=True)
        self.compute_ages(self(frames)).sum().backward()


def _remove_final_softmax(graph: onnx.GraphProto) -> None:
    """Make `graph` return logits. Raise ValueError if its last node is not a Softmax."""
    last_node = graph.node.pop()
    if last_node.op_type != "Softmax":
        raise ValueError("it does not end in a Softmax, so it has no logits")
    graph.output[0].name = last_node.input[0]
