import pytest
import torch
from torch import nn

from agespan.torch_utils.devices import get_device
from agespan.torch_utils.execution import StageRunner
from agespan.torch_utils.group_norm import convert_group_norms

pytestmark = pytest.mark.gpu

DEVICE = get_device(torch.cuda.is_available())


@pytest.mark.parametrize("shape", [(3, 12, 5, 4), (2, 12, 7)])
def test_compiled_group_norm_matches_torch(shape, compile_counter):
    torch.manual_seed(0)
    layer = nn.GroupNorm(4, 12, device=DEVICE)
    nn.init.normal_(layer.weight)
    nn.init.normal_(layer.bias)
    values = (torch.randn(shape, device=DEVICE) * 3 + 5).requires_grad_()

    def compute_output_and_gradients():
        output = layer(values)
        return output, torch.autograd.grad(output.sin().sum(), [values, *layer.parameters()])

    expected = compute_output_and_gradients()
    convert_group_norms(layer)
    runner = StageRunner(DEVICE)
    runner.compile_modules([layer])
    actual = runner.run_stage("training", compute_output_and_gradients)
    assert compile_counter.frame_count == 1
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)
