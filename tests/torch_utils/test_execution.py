import pytest
import torch

from agespan.torch_utils.devices import get_device
from agespan.torch_utils.execution import StageRunner

pytestmark = pytest.mark.gpu

DEVICE = get_device(torch.cuda.is_available())


def test_compiler_error_is_logged_once_and_the_stage_runs_eagerly(broken_compiler, caplog):
    runner = StageRunner(DEVICE)
    double_values = runner.compile_function(lambda values: values * 2)
    results = [runner.run_stage("sampling", lambda: double_values(torch.ones(2)).tolist()) for _ in range(2)]
    assert results == [[2, 2], [2, 2]]
    assert runner.paths == {"sampling": "eager"}
    assert caplog.text.count("Compilation for sampling failed (OSError: no C compiler)") == 1


def test_compiler_errors_of_other_code_are_not_suppressed(broken_compiler):
    runner = StageRunner(DEVICE)
    double_values = runner.compile_function(lambda values: values * 2)
    runner.run_stage("sampling", lambda: double_values(torch.ones(2)))
    with pytest.raises(RuntimeError, match="no C compiler"):
        torch.compile(lambda values: values * 3)(torch.ones(2))


def test_error_in_the_operation_is_raised(compile_counter):
    runner = StageRunner(DEVICE)
    square_matrix = runner.compile_function(lambda values: values @ values)
    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        runner.run_stage("sampling", lambda: square_matrix(torch.ones(2, 3)))


@pytest.mark.usefixtures("requires_gpu")
@pytest.mark.parametrize("synchronize", [torch.Tensor.item, lambda _: torch.cuda.synchronize()])
def test_capture_error_is_logged_and_the_steps_run_eagerly(synchronize, caplog):
    def run_step(values):
        total = values.sum()
        synchronize(total)
        return total

    runner = StageRunner(DEVICE)
    batches = [(torch.full((4,), float(value)),) for value in range(3)]
    totals = runner.run_stage("training", lambda: [total.item() for total in runner.run_steps(run_step, batches)])
    assert totals == [0, 4, 8]
    assert runner.paths == {"training": "eager"}
    assert "CUDA graph capture for training failed" in caplog.text
