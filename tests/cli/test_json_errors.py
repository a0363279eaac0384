"""With `--json`, every failure prints one JSON document and sets the exit status."""

import json

import pytest
from typer.testing import CliRunner

import agespan
from agespan.cli import app


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        (["build", "--json"], "Missing argument"),
        (["build", "photos", "--json"], "--out"),
        (["build", "photos", "--out", "dataset", "--people", "many", "--json"], "--people"),
        (["evaluate", "photos", "--json", "--unknown"], "--unknown"),
        (["unknown", "--json"], "unknown"),
        (["--json", "status", "dataset"], "--json"),
    ],
)
def test_usage_error_prints_json_error(arguments, expected_message):
    result = CliRunner().invoke(app, arguments)
    assert result.exit_code == 2
    assert expected_message in json.loads(result.stdout)["error"]


def test_usage_error_without_json_flag_prints_nothing_to_stdout():
    assert CliRunner().invoke(app, ["build"]).stdout == ""


@pytest.mark.parametrize(
    ("error", "expected_status", "expected_message"),
    [
        (KeyError("rows"), 1, "Unexpected KeyError: 'rows'"),
        (SystemExit(0), 1, "Unexpected SystemExit: 0"),
        (KeyboardInterrupt(), 130, "Interrupted by SIGINT."),
        (agespan.WorkError("No worker started."), 1, "No worker started."),
    ],
)
def test_exception_prints_json_error(monkeypatch, error, expected_status, expected_message):
    def raise_error(_):
        raise error

    monkeypatch.setattr(agespan, "status", raise_error)
    result = CliRunner().invoke(app, ["status", "dataset", "--json"])
    assert result.exit_code == expected_status
    assert json.loads(result.stdout) == {"error": expected_message}


def test_unserializable_result_prints_json_error(monkeypatch):
    monkeypatch.setattr(agespan, "status", lambda _: {"yield": float("nan")})
    result = CliRunner().invoke(app, ["status", "dataset", "--json"])
    assert "Unexpected ValueError" in json.loads(result.stdout)["error"]


def test_input_error_prints_json_error(tmp_path):
    result = CliRunner().invoke(app, ["inspect", str(tmp_path / "\x1b[2J[bold]"), "--json"])
    assert "no directory or table of photos" in json.loads(result.stdout)["error"]


def test_control_characters_and_markup_in_a_path_are_printed_as_text(tmp_path):
    result = CliRunner().invoke(app, ["inspect", str(tmp_path / "\x1b[2J[bold]"), "--json"])
    assert "\\x1b[2J[bold]" in result.stderr
