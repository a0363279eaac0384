"""A short run of `bench.fuzz`."""

import subprocess
import sys

from tests.support.common import REPOSITORY_ROOT


def test_binary_readers_stay_within_resource_limits_under_fuzzing():
    command = [sys.executable, "-m", "bench.fuzz", "--files=1500"]
    process = subprocess.run(command, cwd=REPOSITORY_ROOT, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    assert [line.split(":")[0] for line in process.stdout.splitlines()] == ["recordio", "bin"]
