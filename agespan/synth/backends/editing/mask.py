"""Locate the regions of a face that show its age, by guided backpropagation through an age estimator."""

from contextlib import ExitStack

import torch
from torch import Tensor, nn

from agespan.biometrics.age_network import AgeNetwork
from agespan.config.editing import REFERENCE_FRAME_SIZE
from agespan.synth.backends.editing.blur import apply_gaussian_blur

# At `REFERENCE_FRAME_SIZE`. The code of CUSP's authors swaps these two arguments, which makes every mask uniform.
_BLUR_SIGMA = 4.85
_BLUR_KERNEL_SIZE = 29

_SATURATION_DEVIATIONS = 2
_MIN_DEVIATION = 1e-20


def compute_age_masks(age_network: AgeNetwork, frames: Tensor) -> Tensor:
    """Return N × 1 × size × size masks for `frames`, from 0 (preserve) to 1 (editable)."""
    saliency = _compute_guided_gradient(age_network, frames).abs().mean(1, keepdim=True)
    scale = frames.size(-1) / REFERENCE_FRAME_SIZE
    sigma = torch.full((1,), _BLUR_SIGMA * scale, device=frames.device)
    kernel_size = round(_BLUR_KERNEL_SIZE * scale)
    blurred_saliency = apply_gaussian_blur(saliency / _compute_deviations(saliency), sigma, kernel_size).float()
    return (blurred_saliency / (_SATURATION_DEVIATIONS * _compute_deviations(blurred_saliency))).clamp(max=1)


@torch.enable_grad()
def _compute_guided_gradient(age_network: AgeNetwork, frames: Tensor) -> Tensor:
    """Return the guided gradient of the sum of all age outputs with respect to `frames`, so no class is favoured."""
    frames = frames.detach().requires_grad_()
    with ExitStack() as hooks:
        for relu_layer in age_network.relu_layers:
            hooks.enter_context(relu_layer.register_forward_hook(_block_negative_gradients))
        outputs = age_network(frames)
    age_output_mask = age_network.years > 0
    return torch.autograd.grad((outputs * age_output_mask).sum(), frames)[0]


def _block_negative_gradients(_layer: nn.Module, _inputs: object, output: Tensor) -> None:
    output.register_hook(torch.relu)


def _compute_deviations(maps: Tensor) -> Tensor:
    """Return the standard deviation of each of `maps`, bounded away from zero."""
    return maps.std((1, 2, 3), keepdim=True).clamp(min=_MIN_DEVIATION)
