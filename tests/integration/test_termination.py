"""A command that receives SIGTERM reports it, and leaves no temporary file, lease or process."""

import json
import os
import signal
import subprocess
import time

import psutil

from tests.support import fake_worker
from tests.support.common import REPOSITORY_ROOT, make_cli_command


def wait_while_running(process, condition):
    """Poll until `condition` is true, and fail if `process` exits first."""
    while not condition():
        assert process.poll() is None, process.communicate()
        time.sleep(0.01)


def terminate_and_check_report(process):
    """Send SIGTERM to `process`, and check its JSON error and its exit status."""
    process.terminate()
    stdout, _ = process.communicate()
    assert json.loads(stdout) == {"error": "Interrupted by SIGTERM."}
    assert process.returncode == 128 + signal.SIGTERM


def test_sigterm_during_evaluate_removes_aligned_faces(photos, tmp_path):
    command = make_cli_command("evaluate", photos, "--recipe", "demo", "--json")
    with subprocess.Popen(command, env=os.environ | {"TMPDIR": str(tmp_path)}, stdout=subprocess.PIPE) as process:
        wait_while_running(process, lambda: list(tmp_path.glob("agespan-faces-*/*")))
        terminate_and_check_report(process)
    assert not list(tmp_path.glob("agespan-*"))


def test_sigterm_during_build_stops_workers_and_releases_lease(tmp_path):
    photos = fake_worker.write_empty_photos(tmp_path / "photos", identity_count=40, photos_per_identity=2)
    log_path = tmp_path / "log"
    output_directory = tmp_path / "out"
    command = fake_worker.make_fake_build_command(0.5, log_path, "build", photos, "--out", output_directory, "--json")
    with subprocess.Popen(command, cwd=REPOSITORY_ROOT, stdout=subprocess.PIPE) as process:
        wait_while_running(process, log_path.exists)
        descendants = psutil.Process(process.pid).children(recursive=True)
        terminate_and_check_report(process)
    assert not list(output_directory.glob(".agespan-lease-*"))
    _, remaining_descendants = psutil.wait_procs(descendants, timeout=30)
    assert [descendant for descendant in remaining_descendants if descendant.status() != psutil.STATUS_ZOMBIE] == []
