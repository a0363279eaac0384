"""Run the shell commands of docs/tutorial.md, and check the results that the page describes."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from markdown_it import MarkdownIt

ROOT = Path(__file__).parents[2]
TOKENS = MarkdownIt().enable("table").parse((ROOT / "docs/tutorial.md").read_text(encoding="utf-8"))
OUTPUT_PREFIX = "out/tutorial/"
TIMEOUT_SECONDS = 900

# Equivalent to activating the virtual environment that runs the tests.
SHELL_PRELUDE = """
python() { "$TUTORIAL_PYTHON" "$@"; }
agespan() { python -m agespan "$@"; }
"""


@pytest.fixture(scope="module")
def working_directory(tmp_path_factory):
    """Return the directory in which every `sh` block of the tutorial has run successfully."""
    directory = tmp_path_factory.mktemp("tutorial")
    commands = "".join(token.content for token in TOKENS if token.type == "fence" and token.info == "sh")
    # The tutorial runs in the repository root, where `bench` is importable.
    environment = os.environ | {"TUTORIAL_PYTHON": sys.executable, "PYTHONPATH": str(ROOT), "HF_HUB_OFFLINE": "1"}
    result = subprocess.run(
        ["bash", "-ec", SHELL_PRELUDE + commands],
        cwd=directory,
        env=environment,
        capture_output=True,
        text=True,
        timeout=TIMEOUT_SECONDS,
    )
    assert result.returncode == 0, result.stdout + result.stderr
    return directory


@pytest.fixture(scope="module")
def report(working_directory):
    return json.loads((working_directory / OUTPUT_PREFIX / "finetune/report.json").read_bytes())


def test_output_paths_named_in_text_exist(working_directory):
    code_spans = [token.content for block in TOKENS for token in block.children or [] if token.type == "code_inline"]
    paths = [span for span in code_spans if span.startswith(OUTPUT_PREFIX)]
    assert OUTPUT_PREFIX + "finetune/matcher.onnx" in paths
    assert [path for path in paths if not (working_directory / path).exists()] == []


def test_report_has_four_test_identities(report):
    assert report["test"]["people"] == 4


@pytest.mark.parametrize("matcher", ["before", "after"])
def test_report_has_ori_mod_fnmr(report, matcher):
    point = report["test"]["scenarios"]["ori-mod"][matcher]["points"][0]
    assert 0 <= point["fnmr"] <= 1


def test_report_has_too_few_impostor_pairs_for_ori_ori(report):
    points = report["test"]["scenarios"]["ori-ori"]["after"]["points"]
    assert {point["fnmr"] for point in points} == {None}
