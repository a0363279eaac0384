"""The version, and what happens between a command's result and the end of its process."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from hatchling.metadata.core import ProjectMetadata
from hatchling.plugin.manager import PluginManager

import agespan
from tests.support.common import REPOSITORY_ROOT, make_cli_command, run_cli

FAILING_EXIT_HANDLER = "atexit.register(lambda: 1 / 0)"


def run_main(*arguments, before_import="", after_import=""):
    """Run `main` in a new interpreter, with one statement before and one after the import of the command line."""
    lines = ["import atexit, threading, time", before_import, "from agespan.cli import main", after_import, "main()"]
    return subprocess.run([sys.executable, "-c", "\n".join(lines), *arguments], capture_output=True, text=True)


def test_version_option_prints_the_package_version():
    process = run_cli("--version")
    assert process.returncode == 0
    assert process.stdout == f"agespan {agespan.__version__}\n"


def test_distribution_has_the_package_version():
    assert ProjectMetadata(str(REPOSITORY_ROOT), PluginManager()).version == agespan.__version__


def test_version_needs_no_installed_distribution(tmp_path):
    (tmp_path / "agespan").mkdir()
    shutil.copy(agespan.__file__, tmp_path / "agespan")
    isolation_flags = ["-S", "-E"]  # Ignore site-packages and PYTHONPATH.
    command = [sys.executable, *isolation_flags, "-c", "import agespan; print(agespan.__version__)"]
    assert subprocess.check_output(command, cwd=tmp_path, text=True).strip() == agespan.__version__


@pytest.mark.parametrize("position", ["before_import", "after_import"])
def test_error_in_an_exit_handler_is_printed_once(position):
    process = run_main("--version", **{position: FAILING_EXIT_HANDLER})
    assert process.stderr.count("ZeroDivisionError") == 1


def test_exit_waits_for_running_threads():
    process = run_main("--version", after_import="threading.Timer(0.5, print, ['thread finished']).start()")
    assert "thread finished" in process.stdout


def test_exit_keeps_the_status_of_a_failed_command(tmp_path):
    assert run_cli("audit", tmp_path / "missing").returncode == 2


def test_exit_prints_no_triton_leak_report():
    pytest.importorskip("triton")
    process = run_main("--version", after_import="import gc, triton; gc.freeze()")
    assert process.returncode == 0
    assert process.stderr == ""


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="there is no /dev/full")
def test_output_that_cannot_be_flushed_is_an_error(monkeypatch):
    monkeypatch.delenv("PYTHONUNBUFFERED", raising=False)
    with Path("/dev/full").open("w") as full_device:
        process = subprocess.run(make_cli_command("--version"), stdout=full_device, stderr=subprocess.PIPE, text=True)
    assert process.returncode != 0
    assert "No space left on device" in process.stderr
