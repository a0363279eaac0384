"""Measure the perceptual distance of an edit from its source: LPIPS (Zhang et al., CVPR 2018) with VGG-16."""

from importlib.resources import files
from pathlib import Path

import torch
from safetensors import safe_open
from torchmetrics.functional.image.lpips import _LPIPS

from agespan.common.errors import wrap_input_errors
from agespan.manifests.images import Pixels
from agespan.torch_utils.conversion import to_frames


class LpipsMetric:
    """LPIPS from local weights. The public class of torchmetrics would download a copy of VGG-16."""

    def __init__(self, directory: Path, device: torch.device) -> None:
        """Load timm's `vgg16.tv_in1k` from `directory`. Raise InputError if it holds another model."""
        self._device = device
        with wrap_input_errors(f"Cannot load {directory} as the VGG-16 of LPIPS"), torch.random.fork_rng(devices=[]):
            self._network = _LPIPS(pretrained=False, net="vgg", pnet_rand=True)
            # The channel weights ship with torchmetrics, in a format that is too old for `weights_only`.
            with files("torchmetrics").joinpath("functional/image/lpips_models/vgg.pth").open("rb") as channel_file:
                for name, weight in torch.load(channel_file, "cpu", weights_only=False).items():
                    self._network.get_parameter(name).copy_(weight)
            with safe_open(directory / "model.safetensors", "torch") as vgg_file:
                for name, weight in self._network.net.named_parameters():
                    _, _, layer_parameter = name.partition(".")  # `slice1.0.weight` is timm's `features.0.weight`.
                    weight.copy_(vgg_file.get_tensor(f"features.{layer_parameter}"))
        self._network.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]

    @torch.no_grad()
    def __call__(self, source: Pixels, edit: Pixels) -> float:
        """Return the distance between two images of one size."""
        source_frame, edit_frame = to_frames([source, edit], self._device).split(1)
        return float(self._network(source_frame, edit_frame))
