"""Edit with a trained CUSP network."""

from collections.abc import Sequence
from pathlib import Path
from typing import Self

import torch
from torch import Tensor

from agespan.biometrics.framing import DEFAULT_FACE_BOX, FRAMINGS, Box
from agespan.common.errors import wrap_input_errors
from agespan.config.editing import EditSettings
from agespan.synth.backends.editing.cusp.generator import AGE_CLASS_COUNT, CuspGenerator, EncoderOutput
from agespan.synth.backends.editing.engine import EditRequest, create_sigma_tensor, generate_seeded_noise
from agespan.torch_utils.execution import StageRunner
from agespan.torch_utils.precision import create_autocast_context, get_compute_dtype
from agespan.weights import editor_file

_NOISE_CHANNEL_COUNT = 2


class NetworkEngine:
    """The `EditEngine` that edits in one forward pass of a `CuspGenerator`."""

    def __init__(
        self, network: CuspGenerator, settings: EditSettings, device: torch.device, box: Box = DEFAULT_FACE_BOX
    ) -> None:
        self.framing = FRAMINGS[network.architecture.framing]
        self.size = network.architecture.size
        self.box = box
        self.device = device
        self._network = network.requires_grad_(False)
        self._network.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        self._sigmas = create_sigma_tensor(settings, device)

    @classmethod
    def from_file(cls, path: Path, settings: EditSettings, device: torch.device) -> Self:
        """Load the editor that `agespan train-editor` wrote to `path`. Raise InputError if the file is invalid."""
        info = editor_file.read_editor_info(path)
        with wrap_input_errors(f"Cannot load the editor {path}"):
            with torch.device("meta"):
                network = CuspGenerator(info.shape)
            weights = {name: torch.from_numpy(array) for name, array in editor_file.read_editor_weights(path).items()}
            network.load_state_dict(weights, assign=True)
        return cls(network, settings, device, info.box)

    def compile_modules(self, runner: StageRunner) -> None:
        """Compile nothing, because scoring an edit already takes longer than generating it."""

    def encode_frames(self, frames: Tensor) -> tuple[Tensor, Sequence[Tensor]]:
        """Return `frames` as their reconstructions, and the network's `EncoderOutput`."""
        with create_autocast_context(self.device, get_compute_dtype(self.device)):
            return frames, self._network.encode_frames(frames)

    def generate_edits(self, codes: Sequence[Tensor], masks: Tensor, requests: Sequence[EditRequest]) -> Tensor:
        age_classes = [min(max(round(request.target_age), 0), AGE_CLASS_COUNT - 1) for request in requests]
        target_ages = torch.tensor(age_classes, device=self.device)
        noise = generate_seeded_noise(requests, (_NOISE_CHANNEL_COUNT, self.size, self.size), self.device)
        with create_autocast_context(self.device, get_compute_dtype(self.device)):
            return self._network.decode_features(EncoderOutput(*codes), masks, self._sigmas, target_ages, noise)
