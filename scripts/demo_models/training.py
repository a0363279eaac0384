"""The optimizer, training loop and ONNX export that the demo's models share."""

import time
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

_WARMUP_STEP_COUNT = 30
_DECAY_FRACTION = 0.8
_MAX_GRAD_NORM = 1.0
_WEIGHT_DECAY = 0.05
_LOG_LINE_COUNT = 10
_NEWTON_SCHULZ_STEP_COUNT = 5


def seed_generators(seed: int) -> np.random.Generator:
    """Seed torch's global generator, and return a NumPy generator with the same `seed`."""
    torch.manual_seed(seed)
    return np.random.default_rng(seed)


def train_model(model: nn.Module, compute_loss: Callable[[], Tensor], step_count: int, learning_rate: float) -> None:
    """Minimize `compute_loss`, which samples a batch on each call, and leave `model` in evaluation mode.

    Weight matrices are updated with Muon, which suits runs of a few minutes, and the other parameters with Adam.
    `learning_rate` is the peak of a schedule with linear warm-up and linear decay.
    """
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    muon = _MuonOptimizer([parameter for parameter in parameters if parameter.ndim > 1])
    vector_parameters = [parameter for parameter in parameters if parameter.ndim <= 1]
    adam = torch.optim.Adam(vector_parameters, betas=(0.9, 0.99), fused=True)
    log_interval = step_count // _LOG_LINE_COUNT
    start_time = time.monotonic()
    recent_losses = []
    model.train()
    for step in range(step_count):
        model.zero_grad()
        loss = compute_loss()
        loss.backward()
        nn.utils.clip_grad_norm_(parameters, _MAX_GRAD_NORM, foreach=True)
        step_learning_rate = learning_rate * _compute_schedule_factor(step, step_count)
        adam.param_groups[0]["lr"] = step_learning_rate
        adam.step()
        muon.step(step_learning_rate)
        recent_losses.append(loss.item())
        if (step + 1) % log_interval == 0:
            elapsed_seconds = time.monotonic() - start_time
            print(f"step {step + 1}/{step_count}  loss {np.mean(recent_losses):.4f}  {elapsed_seconds:.0f} s")
            recent_losses.clear()
    model.eval()


def _compute_schedule_factor(step: int, step_count: int) -> float:
    """Return the fraction of the peak learning rate that applies at `step`."""
    warmup_factor = (step + 1) / _WARMUP_STEP_COUNT
    decay_factor = (step_count - step) / (_DECAY_FRACTION * step_count)
    return min(warmup_factor, 1, decay_factor)


class _MuonOptimizer:
    """Updates weights with orthogonalized Nesterov momentum and decoupled weight decay.

    `torch.optim.Muon` rejects convolution weights, and computes in bfloat16, which is emulated on many CPUs.
    """

    def __init__(self, parameters: Sequence[Tensor]) -> None:
        self._momentum_buffers = {parameter: torch.zeros_like(parameter) for parameter in parameters}

    @torch.no_grad()
    def step(self, learning_rate: float) -> None:
        for parameter, momentum in self._momentum_buffers.items():
            if parameter.grad is None:
                continue
            momentum.lerp_(parameter.grad, 0.1)
            direction = parameter.grad.lerp(momentum, 0.9).flatten(1)
            update = _orthogonalize_matrix(direction).reshape(parameter.shape)
            # This scale matches the size of a typical Adam update, so that both optimizers can share a learning rate.
            step_size = learning_rate * 0.2 * max(direction.shape) ** 0.5
            parameter.mul_(1 - _WEIGHT_DECAY * learning_rate)
            parameter.sub_(update, alpha=step_size)


def _orthogonalize_matrix(matrix: Tensor) -> Tensor:
    """Move the singular values of `matrix` towards 1, by Newton-Schulz iteration on its smaller Gram matrix."""
    if matrix.shape[0] > matrix.shape[1]:
        return _orthogonalize_matrix(matrix.T).T
    matrix = matrix / (matrix.norm() + 1e-12)
    gram = matrix @ matrix.T
    identity_matrix = torch.eye(len(gram))
    factor_product = identity_matrix
    for _ in range(_NEWTON_SCHULZ_STEP_COUNT):
        factor = torch.addmm(3.4445 * identity_matrix - 4.775 * gram, gram, gram, alpha=2.0315)
        factor_product = factor @ factor_product
        gram = factor @ gram @ factor
    return factor_product @ matrix


def create_conv_block(in_channels: int, out_channels: int, stride: int = 1) -> nn.Sequential:
    """Return a 3 × 3 convolution, followed by batch normalization and ReLU."""
    convolution = nn.Conv2d(in_channels, out_channels, 3, stride, padding=1, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(out_channels), nn.ReLU())


def export_onnx(
    model: nn.Module, path: Path, input_size: int, output_names: Sequence[str], dynamic_input_axes: dict[int, str]
) -> None:
    """Write `model` to `path` with opset 11, like insightface's models.

    `dynamic_input_axes` names the input's dynamic axes by index. The first axis of every output is dynamic.
    """
    dynamic_axes = {"input": dynamic_input_axes}
    for output_name in output_names:
        dynamic_axes[output_name] = {0: dynamic_input_axes.get(0, f"{output_name}_rows")}
    torch.onnx.export(
        model.eval(),
        (torch.zeros(1, 3, input_size, input_size),),
        path,
        input_names=["input"],
        output_names=output_names,
        dynamic_axes=dynamic_axes,
        opset_version=11,
        dynamo=False,
    )
