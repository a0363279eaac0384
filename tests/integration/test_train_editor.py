"""`agespan train-editor`, from its inputs to an editor that `agespan edit` can use."""

import shutil
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
import safetensors.numpy
import torch

import agespan
from agespan import InputError, WorkError
from agespan.biometrics.age import AgeEstimator
from agespan.biometrics.age_network import AgeNetwork
from agespan.biometrics.detect import Detector
from agespan.biometrics.runtime import InferenceRuntime
from agespan.config.editing import EditSettings
from agespan.manifests.dataset import Dataset
from agespan.manifests.images import hash_pixels, read_photo
from agespan.synth.backends.editing.network_engine import NetworkEngine
from agespan.torch_utils.conversion import to_frames
from agespan.weights import editor_file
from tests.support.aged_photos import write_aged_photos
from tests.support.common import DEMO_MODELS, run_cli, save_safety_checker
from tests.support.fake_worker import to_override_flags

TINY_EDITOR = {"editor.size": 32, "editor.width": 16, "editor.batch": 4, "editor.steps": 4}


class TrainedEditor(NamedTuple):
    directory: Path
    result: dict


def train_tiny_editor(source, output_directory, overrides=None):
    return agespan.train_editor(source, output_directory, recipe="demo", overrides=TINY_EDITOR | (overrides or {}))


def read_weights(editor_directory):
    return safetensors.numpy.load_file(editor_directory / "editor.safetensors")


@pytest.fixture(scope="module")
def aged_photos(tmp_path_factory):
    """A collection of 12 photos with ages, of which `3.jpg` is not an image."""
    directory = write_aged_photos(tmp_path_factory.mktemp("editor") / "photos", 12)
    (directory / "3.jpg").write_text("not a JPEG")
    return directory


@pytest.fixture(scope="module")
def trained_editor(aged_photos):
    directory = aged_photos.with_name("editor")
    return TrainedEditor(directory, train_tiny_editor(aged_photos, directory))


def test_result_has_step_count_face_count_and_age_range(trained_editor):
    result = trained_editor.result
    assert result["steps"] == 4
    assert result["faces"] == 11
    assert result["ages"] == [4, 84]


def test_unreadable_photo_is_skipped(trained_editor, aged_photos):
    assert trained_editor.result["skipped"] == [{"path": str(aged_photos / "3.jpg"), "reason": "not an image"}]


def test_frame_shards_are_removed(trained_editor):
    assert not list(trained_editor.directory.rglob("*.tar"))


def test_repeated_command_returns_the_stored_result(trained_editor, aged_photos):
    assert train_tiny_editor(aged_photos, trained_editor.directory) == trained_editor.result


def test_editor_produces_different_images_for_different_ages(trained_editor, aged_photos, tmp_path):
    overrides = {"models.editor": trained_editor.directory}
    result = agespan.edit(
        aged_photos / "0.jpg", tmp_path / "out.png", ages=[20, 70], recipe="demo", overrides=overrides
    )
    younger_edit, older_edit = np.hsplit(read_photo(result["out"]), 2)
    assert result["engine"] == "network"
    assert not np.array_equal(younger_edit, older_edit)


def test_editor_rejects_an_age_outside_its_training_range(trained_editor, aged_photos, tmp_path):
    editor = trained_editor.directory
    with pytest.raises(InputError, match="--age asks for age 90, and the editor knows only 4 to 84"):
        agespan.edit(aged_photos / "0.jpg", tmp_path / "out.png", ages=[90], editor=editor, recipe="demo")


def test_stored_face_box_reproduces_the_measured_ages(trained_editor, aged_photos):
    """With the default box, which suits real faces, the ages of these drawings would be wrong by eight years."""
    runtime = InferenceRuntime(thread_count=1)
    detector = Detector(DEMO_MODELS.detector, runtime)
    age_estimator = AgeEstimator(DEMO_MODELS.age, runtime)
    faces = [detector(read_photo(aged_photos / f"{index}.jpg"))[0] for index in range(4, 12)]
    expected_ages = [age_estimator(face) for face in faces]

    engine = NetworkEngine.from_file(trained_editor.result["editor"], EditSettings(), torch.device("cpu"))
    age_network = AgeNetwork.from_settings(DEMO_MODELS.age, engine.framing, 64, engine.box)
    frames = to_frames([face.extract_frame(engine.framing, 64) for face in faces], engine.device)
    ages = age_network.compute_ages(age_network(frames))
    assert np.abs(ages.numpy() - expected_ages).mean() < 1.5


def test_run_resumed_after_an_error_and_extended_equals_uninterrupted_run(trained_editor, aged_photos, tmp_path):
    directory = tmp_path / "editor"
    with pytest.raises(InputError, match="most frequent reason is: no face"):
        train_tiny_editor(aged_photos, directory, {"models.detector.threshold": 0.999999999})
    train_tiny_editor(aged_photos, directory, {"editor.steps": 2})
    train_tiny_editor(aged_photos, directory)
    np.testing.assert_equal(read_weights(directory), read_weights(trained_editor.directory))


def test_two_ray_workers_have_the_losses_of_one(trained_editor, aged_photos, tmp_path):
    directory = tmp_path / "editor"
    flags = to_override_flags(TINY_EDITOR | {"workers": 2})
    process = run_cli("train-editor", aged_photos, "--out", directory, "--recipe", "demo", *flags)
    assert process.returncode == 0, process.stderr
    assert "4 steps on 11 faces, aged 4 to 84" in process.stdout
    # The discriminator computes its minibatch deviation on each worker's slice, so the losses are only close.
    expected = pytest.approx(trained_editor.result["losses"][0], rel=0.05)
    assert train_tiny_editor(aged_photos, directory)["losses"] == [expected]


def test_editor_that_is_not_known_to_be_faces_only_uses_the_safety_checker(aged_photos, tmp_path):
    train_tiny_editor(aged_photos, tmp_path / "editor", {"photos.aligned": True, "editor.steps": 1})
    checker_directory = tmp_path / "checker"
    save_safety_checker(checker_directory, checker_directory, threshold=-2)
    overrides = {"models.safety_checker": checker_directory, "models.editor": tmp_path / "editor", "engine": "network"}
    with pytest.raises(WorkError, match="safety checker"):
        agespan.edit(aged_photos / "0.jpg", tmp_path / "out.png", ages=[20], recipe="demo", overrides=overrides)


class TestDatasetSource:
    @pytest.fixture(scope="class")
    @classmethod
    def training_portraits(cls, finished_run):
        rows = Dataset(finished_run[0] / "dataset").read_rows()
        return [row for row in rows if row.shard and row.kind != "real" and row.split == "train"]

    @pytest.fixture(scope="class")
    @classmethod
    def result(cls, finished_run, tmp_path_factory):
        directory = tmp_path_factory.mktemp("dataset-editor")
        return agespan.train_editor(finished_run[0] / "dataset", directory, overrides=TINY_EDITOR | {"editor.steps": 1})

    def test_only_training_portraits_are_read(self, result, training_portraits):
        assert result["faces"] + len(result["skipped"]) == len(training_portraits)

    def test_editor_inherits_faces_only_from_the_dataset(self, result):
        assert editor_file.read_editor_info(result["editor"]).faces_only

    def test_editor_records_the_source_photos_of_training_identities(self, result, training_portraits, photos):
        photo_hashes = [hash_pixels(read_photo(path)) for path in sorted(photos.glob("*/01.jpg"))]
        is_training_photo = editor_file.is_in_training_set(result["editor"], photo_hashes)
        assert is_training_photo.sum() == len({row.identity for row in training_portraits})


@contextmanager
def assert_rejected_without_change(editor_directory, message):
    """Assert that the block raises an InputError that matches `message`, and leaves the editor's weights unchanged."""
    initial_weights = read_weights(editor_directory)
    with pytest.raises(InputError, match=message):
        yield
    np.testing.assert_equal(read_weights(editor_directory), initial_weights)


class TestInvalidInput:
    def test_photos_without_ages_are_rejected(self, photos, tmp_path):
        with pytest.raises(InputError, match=r"no training face .* has one"):
            train_tiny_editor(photos, tmp_path / "editor")
        assert not (tmp_path / "editor").exists()

    def test_unusable_age_estimator_is_rejected(self, aged_photos, tmp_path):
        with pytest.raises(InputError, match="Cannot backpropagate through the age estimator"):
            train_tiny_editor(aged_photos, tmp_path / "editor", {"models.age": DEMO_MODELS.matcher.source})
        assert not (tmp_path / "editor").exists()

    def test_output_directory_with_other_files_is_rejected(self, aged_photos, tmp_path):
        directory = shutil.copytree(aged_photos, tmp_path / "copy")
        with pytest.raises(InputError, match="already holds other files"):
            train_tiny_editor(aged_photos, directory)

    def test_output_directory_inside_the_source_is_rejected(self, aged_photos):
        with pytest.raises(InputError, match="lies inside"):
            train_tiny_editor(aged_photos, aged_photos / "editor")

    def test_resuming_on_other_faces_is_rejected(self, trained_editor, aged_photos, tmp_path):
        fewer_photos = shutil.copytree(aged_photos, tmp_path / "photos")
        (fewer_photos / "0.jpg").unlink()
        with assert_rejected_without_change(trained_editor.directory, "trained on other faces"):
            train_tiny_editor(fewer_photos, trained_editor.directory)

    def test_resuming_with_other_settings_is_rejected(self, trained_editor, aged_photos):
        with assert_rejected_without_change(trained_editor.directory, "editor.width was 16, not 24"):
            train_tiny_editor(aged_photos, trained_editor.directory, {"editor.width": 24})

    def test_resuming_to_fewer_steps_is_rejected(self, trained_editor, aged_photos):
        with assert_rejected_without_change(trained_editor.directory, "more than editor.steps"):
            train_tiny_editor(aged_photos, trained_editor.directory, {"editor.steps": 3})

    def test_resuming_without_a_checkpoint_is_rejected(self, trained_editor, aged_photos, tmp_path):
        directory = tmp_path / "editor"
        shutil.copytree(trained_editor.directory, directory, ignore=shutil.ignore_patterns("private"))
        with assert_rejected_without_change(directory, "state.pt does not exist"):
            train_tiny_editor(aged_photos, directory, {"editor.steps": 99})
