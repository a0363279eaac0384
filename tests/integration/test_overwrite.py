"""Without `overwrite`, a command replaces only what the same command line wrote."""

import inspect
import shutil
from contextlib import contextmanager

import pytest
from PIL import Image
from typer.main import get_command

import agespan
from agespan.cli import app
from agespan.cluster import session
from tests.support.common import MINIMAL_OVERRIDES

TINY_EDITOR_OVERRIDES = {"editor.size": 32, "editor.width": 16, "editor.batch": 4, "editor.steps": 1}
CLI_COMMANDS = get_command(app).commands


@pytest.fixture
def output_directory(tmp_path):
    return tmp_path / "out"


def read_files(root):
    """Return the content of each file below `root`, by relative path."""
    return {str(path.relative_to(root)): path.read_bytes() for path in root.rglob("*") if path.is_file()}


@contextmanager
def expect_output_conflict(root):
    """Assert that the block raises an InputError that suggests --overwrite, and changes no file below `root`."""
    expected_files = read_files(root)
    with pytest.raises(agespan.InputError, match="or add --overwrite"):
        yield
    assert read_files(root) == expected_files


def write_user_file(path):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text('{"owner": "user"}')


def test_every_command_with_an_output_takes_overwrite():
    for name, command in CLI_COMMANDS.items():
        parameter_names = {parameter.name for parameter in command.params}
        assert ("out" in parameter_names) == ("overwrite" in parameter_names), name


def test_every_function_with_an_output_takes_overwrite():
    for name in CLI_COMMANDS:
        function = getattr(agespan, name.replace("-", "_"))
        parameter_names = inspect.signature(function).parameters
        assert ("out" in parameter_names) == ("overwrite" in parameter_names), name


@pytest.mark.parametrize(
    ("function_name", "file_name"),
    [
        ("audit", "audit.html"),
        ("study", "study.html"),
        ("evaluate", "evaluation.json"),
        ("evaluate", "evaluation.html"),
        ("evaluate", "scores/matcher-1-ori-ori-genuine.txt"),
        ("export", "labels.csv"),
        ("finetune", "settings.json"),
        ("finetune", "matcher.onnx"),
        ("train_editor", "settings.json"),
        ("build", "private/recipe.yaml"),
        ("run", "finetune/report.html"),
        ("compare", "private/report.html"),
        ("compare", "private/compare.json"),
        ("demo", "drawings/person-01/01.jpg"),
    ],
)
def test_user_file_is_not_replaced(photos, dataset, output_directory, monkeypatch, function_name, file_name):
    monkeypatch.setattr(session, "start_embedded_cluster", None)
    write_user_file(output_directory / file_name)
    arguments_by_function = {
        "export": {"dataset": dataset, "to": "folders"},
        "train_editor": {"source": dataset, "overrides": TINY_EDITOR_OVERRIDES},
        "audit": {"dataset": dataset},
        "study": {"dataset": dataset},
        "evaluate": {"source": dataset},
        "finetune": {"source": dataset},
        "build": {"photos": photos, "recipe": "demo"},
        "run": {"photos": photos, "recipe": "demo"},
        "compare": {"photos": photos, "recipe": "demo", "vary": {"sample.steps": [4, 5]}},
        "demo": {},
    }
    function = getattr(agespan, function_name)
    with expect_output_conflict(output_directory):
        function(out=output_directory, **arguments_by_function[function_name])


@pytest.mark.parametrize(
    ("function_name", "first_options", "second_options"),
    [
        ("audit", {"deep": True}, {}),
        ("study", {"anonymous": True}, {}),
        ("evaluate", {"scores": True}, {"split": "validation"}),
        ("export", {"to": "folders", "real": True}, {"to": "recordio"}),
        ("train_editor", {"overrides": TINY_EDITOR_OVERRIDES}, {"overrides": TINY_EDITOR_OVERRIDES | {"seed": 1}}),
        (
            "finetune",
            {"controls": True, "overrides": {"finetune.choose": False}},
            {"overrides": {"finetune.choose": False}},
        ),
    ],
)
def test_different_command_line_needs_overwrite(
    dataset, output_directory, function_name, first_options, second_options
):
    """With `overwrite`, the first command's scores, images and controls are deleted, and a user's file is kept."""
    function = getattr(agespan, function_name)
    function(dataset, out=output_directory, **first_options)
    write_user_file(output_directory / "notes.json")
    with expect_output_conflict(output_directory):
        function(dataset, out=output_directory, **second_options)

    function(dataset, out=output_directory, overwrite=True, **second_options)
    file_names = list(read_files(output_directory))
    assert "notes.json" in file_names
    assert [name for name in file_names if name.endswith((".txt", ".jpg")) or "control" in name] == []


def test_repeated_command_does_not_replace_a_modified_result(dataset, output_directory):
    agespan.export(dataset, output_directory, to="folders")
    write_user_file(output_directory / "labels.csv")
    with expect_output_conflict(output_directory):
        agespan.export(dataset, output_directory, to="folders")


def test_repeated_export_removes_the_directory_of_a_forgotten_identity(dataset, output_directory):
    agespan.export(dataset, output_directory, to="folders", names=True)
    agespan.forget(dataset, "J. Secret 1")
    agespan.export(dataset, output_directory, to="folders", names=True)
    assert len(list(output_directory.glob("*/*"))) == 7


def test_overwrite_does_not_replace_an_input(dataset, finished_run, output_directory):
    run_directory, _ = finished_run
    shutil.copytree(run_directory / "finetune", output_directory)
    overrides = {"models.matcher": output_directory / "matcher.onnx"}
    with pytest.raises(agespan.InputError, match="which this command reads"):
        agespan.finetune(dataset, output_directory, overrides=overrides, overwrite=True)


def test_run_does_not_replace_the_matcher_of_another_dataset(photos, dataset, finished_run, output_directory):
    run_directory, _ = finished_run
    shutil.copytree(run_directory, output_directory)
    agespan.finetune(dataset, output_directory / "finetune")
    with expect_output_conflict(output_directory):
        agespan.run(photos, output_directory, recipe="demo", overrides=MINIMAL_OVERRIDES)


def test_demo_does_not_read_user_photos(photos, tmp_path):
    shutil.copytree(photos, tmp_path / "drawings")
    with pytest.raises(agespan.InputError, match="not one of the demo's drawings"):
        agespan.demo(tmp_path, overwrite=True)


def edit_photo(photo_path, output_path, age=60, **options):
    return agespan.edit(photo_path, output_path, ages=[age], recipe="demo", overrides={"edit.steps": 2}, **options)


class TestEdit:
    @pytest.fixture
    def photo_path(self, photos):
        return photos / "J. Secret 1/01.jpg"

    def test_another_photo_is_not_replaced(self, photo_path, photos, tmp_path):
        Image.open(photos / "J. Secret 2/01.jpg").save(tmp_path / "out.png")
        with expect_output_conflict(tmp_path):
            edit_photo(photo_path, tmp_path / "out.png")

    def test_user_mask_is_not_replaced(self, photo_path, tmp_path):
        Image.new("L", Image.open(photo_path).size).save(tmp_path / "mask.png")
        with expect_output_conflict(tmp_path):
            edit_photo(photo_path, tmp_path / "out.png", save_mask=tmp_path / "mask.png")

    @pytest.mark.parametrize("suffix", ["png", "jpg", "webp"])
    def test_repeated_edit_needs_no_overwrite(self, photo_path, tmp_path, suffix):
        output_path = tmp_path / f"out.{suffix}"
        mask_path = tmp_path / f"mask.{suffix}"
        expected = edit_photo(photo_path, output_path, save_mask=mask_path)
        assert edit_photo(photo_path, output_path, save_mask=mask_path) == expected

    def test_different_age_needs_overwrite(self, photo_path, tmp_path):
        output_path = tmp_path / "out.png"
        edit_photo(photo_path, output_path)
        first_files = read_files(tmp_path)
        with expect_output_conflict(tmp_path):
            edit_photo(photo_path, output_path, age=20)
        edit_photo(photo_path, output_path, age=20, overwrite=True)
        assert read_files(tmp_path) != first_files
