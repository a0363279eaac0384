import copy
from functools import partial

import pytest
import torch
from torch import nn

from agespan.torch_utils import flat_parameters
from agespan.torch_utils.devices import get_device
from agespan.torch_utils.execution import StageRunner
from agespan.torch_utils.flat_parameters import FlatAdamW, FlatParameters, ParameterSlot, flatten_tensors, update_chunk

pytestmark = pytest.mark.gpu

DEVICE = get_device(torch.cuda.is_available())


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setattr(flat_parameters, "_CHUNK_SIZE", 64)


def flatten_model(model, dtype):
    """Move the parameters of the `nn.Sequential` `model` into one flat buffer of `dtype`."""
    slots = [
        ParameterSlot(layer, name, tuple(weight.shape)) for layer in model for name, weight in layer.named_parameters()
    ]
    return FlatParameters(slots, flatten_tensors(list(model.parameters()), row_count=1).detach(), dtype)


@pytest.mark.parametrize("use_compiled", [False, True])
@pytest.mark.parametrize("max_grad_norm", [None, 0.01])
def test_training_matches_torch_adamw_with_clipping(max_grad_norm, use_compiled, compile_counter):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(3, 4, (2, 3)), nn.Flatten(), nn.Linear(8, 5)).to(DEVICE)
    reference = copy.deepcopy(model)
    parameters = flatten_model(model, torch.float32)
    runner = StageRunner(DEVICE)
    optimizer = FlatAdamW(parameters, 0.01, max_grad_norm, runner.compile_function(update_chunk))
    reference_optimizer = torch.optim.AdamW(reference.parameters(), 0.01)

    # Adam would hide wrong clipping if every step had the same gradient norm.
    for scale in (1, 30, 0.1, 5):
        images = torch.randn(6, 3, 3, 3, device=DEVICE) * scale
        gradients = parameters.compute_gradients(model(images).square().mean())
        runner.run_stage("update", partial(optimizer.step, gradients), use_compiled=use_compiled)
        reference(images).square().mean().backward()
        nn.utils.clip_grad_norm_(reference.parameters(), max_grad_norm or torch.inf)
        reference_optimizer.step()
        reference_optimizer.zero_grad()
    assert runner.paths == {"update": "compiled" if use_compiled else "eager"}
    torch.testing.assert_close(list(model.parameters()), list(reference.parameters()), rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("use_compiled", [False, True])
def test_bf16_parameters_follow_their_master_weights(use_compiled, compile_counter):
    model = nn.Sequential(nn.Linear(16, 16)).to(DEVICE)
    parameters = flatten_model(model, torch.bfloat16)
    learning_rate = 0.1
    weight_decay = 0.01
    # Adam's first step moves each weight by the learning rate.
    expected = parameters.master * (1 - learning_rate * weight_decay) - learning_rate
    runner = StageRunner(DEVICE)
    optimizer = FlatAdamW(parameters, learning_rate, None, runner.compile_function(update_chunk))
    runner.run_stage("update", lambda: optimizer.step(torch.ones_like(parameters.working)), use_compiled=use_compiled)
    torch.testing.assert_close(parameters.master, expected)
    assert flatten_tensors(list(model.parameters()), row_count=1).equal(parameters.master.bfloat16())
