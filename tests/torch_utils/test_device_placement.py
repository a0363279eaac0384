"""Test device placement without a GPU. The simulated device changes global state, so it runs in a subprocess."""

import subprocess
import sys

from tests.support.common import REPOSITORY_ROOT

# Their presence shows that backpropagation, the optimizer and the matcher ran on the simulated device.
EXPECTED_OPERATORS = {"convolution_backward", "_fused_adamw_", "_prelu_kernel"}


def test_gpu_code_paths_never_mix_devices(photos, finished_run, tmp_path):
    run_directory = finished_run[0]
    command = [sys.executable, "-m", "tests.support.run_on_simulated_gpu", photos, run_directory / "dataset", tmp_path]
    process = subprocess.run(command, cwd=REPOSITORY_ROOT, capture_output=True, text=True, timeout=900)
    assert process.returncode == 0, process.stderr
    assert set(process.stdout.split()) >= EXPECTED_OPERATORS
