"""Invalid input ends a command with exit status 2 and one line that names the cause, before any worker starts."""

import json
import shutil

import pytest
import torch
from typer.testing import CliRunner

from agespan.cli import app
from agespan.cluster import session
from tests.support.common import DEMO_MODELS, MINIMAL_OVERRIDES
from tests.support.fake_worker import to_override_flags

DEMO_FLAGS = ["--recipe", "demo", *to_override_flags(MINIMAL_OVERRIDES)]


@pytest.fixture(autouse=True)
def machine_without_workers(monkeypatch):
    """A machine that has no GPU, and on which starting Ray raises TypeError."""
    monkeypatch.setattr(session, "start_embedded_cluster", None)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)


def get_input_error(*arguments):
    """Run a command that must exit with status 2 and print only one line, to stderr, and return that line."""
    result = CliRunner().invoke(app, [str(argument) for argument in arguments])
    assert result.exit_code == 2, result.output
    assert result.stdout == ""
    [error_line] = result.stderr.splitlines()
    return error_line


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        ([], "There is no GPU"),
        (["--recipe", "demo", "--set", "device=cuda"], "no GPU"),
        (["--recipe", "unknown"], "neither a file nor a preset"),
        ([*DEMO_FLAGS, "--set", "sample.kep=2"], "Did you mean 'sample.keep'"),
        ([*DEMO_FLAGS, "--set", "models.generator=./missing"], "There is no generator model at"),
        ([*DEMO_FLAGS, "--set", "models.matcher=missing.onnx"], "There is no matcher model at"),
        ([*DEMO_FLAGS, "--set", f"models.matcher={DEMO_MODELS.age.source}"], "Cannot load the matcher"),
        ([*DEMO_FLAGS, "--set", "models.generator=/"], "not a diffusers directory"),
        ([*DEMO_FLAGS, "--set", "regularization.source=/missing"], "no directory or table of regularization photos"),
        ([*DEMO_FLAGS, "--set", "finetune.batch=1000000000"], "less than or equal to 4096"),
        ([*DEMO_FLAGS, "--people", "3"], "Too few identities"),
        ([*DEMO_FLAGS, "--people", "9"], "Too few identities"),
        ([*DEMO_FLAGS, "--min-photos", "7"], "at least 7 photo"),
    ],
)
def test_invalid_option_is_rejected_before_any_output(photos, tmp_path, arguments, expected_message):
    output_directory = tmp_path / "out"
    assert expected_message in get_input_error("run", photos, "--out", output_directory, *arguments)
    assert not output_directory.exists()


def test_missing_photo_directory_is_rejected(tmp_path):
    error = get_input_error("run", tmp_path / "missing", "--out", tmp_path, *DEMO_FLAGS)
    assert "no directory or table of photos" in error


def test_directory_of_one_identity_is_rejected(photos, tmp_path):
    assert "directory per identity" in get_input_error("run", photos / "J. Secret 1", "--out", tmp_path, *DEMO_FLAGS)


def test_output_directory_inside_the_photo_directory_is_rejected(photos):
    assert "inside the directory of photos" in get_input_error("run", photos, "--out", photos / "out", *DEMO_FLAGS)


def test_output_directory_with_user_files_is_rejected_and_unchanged(photos, tmp_path):
    user_file = tmp_path / "README.md"
    user_file.write_text("user content")
    assert "other files, such as README.md" in get_input_error("build", photos, "--out", tmp_path, *DEMO_FLAGS)
    assert user_file.read_text() == "user content"


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        (["--set", "sample.keep=1"], "another recipe (sample.keep was 2, not 1). A build may raise sample.keep"),
        (["--set", "finetune.steps=5"], "another recipe (finetune.steps was 4, not 5)"),
        (["--people", "6"], "A build only adds identities"),
    ],
)
def test_output_directory_of_another_recipe_is_rejected(photos, finished_run, arguments, expected_message):
    run_directory, _ = finished_run
    assert expected_message in get_input_error("run", photos, "--out", run_directory, *DEMO_FLAGS, *arguments)


def test_changed_model_file_counts_as_another_recipe(photos, dataset, finished_run):
    run_directory, _ = finished_run
    matcher_override = f"models.matcher={json.dumps(str(run_directory / 'finetune/matcher.onnx'))}"
    error = get_input_error("build", photos, "--out", dataset, *DEMO_FLAGS, "--set", matcher_override)
    assert "matcher (hash) was" in error


def test_finetune_rejects_the_dataset_as_its_output_directory(dataset):
    assert "other files" in get_input_error("finetune", dataset, "--out", dataset)


def test_finetune_rejects_the_output_directory_of_another_dataset(dataset, finished_run, tmp_path):
    run_directory, _ = finished_run
    output_directory = shutil.copytree(run_directory / "finetune", tmp_path / "run")
    shutil.rmtree(dataset / "real")
    assert "another dataset" in get_input_error("finetune", dataset, "--out", output_directory)


def test_finetune_rejects_a_dataset_with_a_missing_shard(dataset, tmp_path):
    (dataset / "shards/train-000000.tar").unlink()
    assert "fails its audit" in get_input_error("finetune", dataset, "--out", tmp_path / "out")
