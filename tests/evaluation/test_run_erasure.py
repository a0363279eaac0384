"""`agespan forget` erases an identity from the fine-tuning runs on its dataset."""

import shutil
from dataclasses import replace

import pytest

import agespan
from agespan.common.hashing import compute_file_sha256
from agespan.evaluation.leakage import load_training_templates, save_training_templates
from agespan.manifests.build_state.store import BuildStateStore
from agespan.manifests.dataset import Dataset
from agespan.manifests.run_record import RunRecord, register_run, write_run_record
from tests.support.markers import find_markers


@pytest.fixture
def dataset_path(release_outputs):
    return release_outputs / "finished"


@pytest.fixture
def run_path(release_outputs, dataset_path):
    """A run on the dataset, recorded and registered as `agespan finetune` does it."""
    path = release_outputs / "tuned"
    record = RunRecord(sources=["../finished"], source_settings="", benchmarks=[], breakdown=[], min_quality=0)
    write_run_record(path, record)
    register_run(Dataset(dataset_path), path)
    return path


@pytest.fixture
def training_name(run_path):
    return read_templates(run_path).names[0]


def read_templates(run_path):
    matcher_path = run_path / "matcher.onnx"
    return load_training_templates(matcher_path, compute_file_sha256(matcher_path))


@pytest.mark.parametrize("content", [b'{"seed": 0, "da', b"", b"[]", b"{}", None])
def test_unreadable_settings_do_not_stop_the_erasure(dataset_path, run_path, training_name, content):
    if content is None:
        (run_path / "settings.json").unlink()
    else:
        (run_path / "settings.json").write_bytes(content)
    checkpoint_path = run_path / "private/checkpoints/state.pt"
    checkpoint_path.write_text(training_name)
    agespan.forget(dataset_path, training_name)
    assert not checkpoint_path.exists()
    assert find_markers(run_path, [training_name]) == []


class TestSwappedNames:
    """The run was trained while a training identity and a test identity had each other's names."""

    @pytest.fixture
    def held_out_name(self, dataset_path):
        entries = BuildStateStore(Dataset(dataset_path)).read_identities()
        return next(entry.name for entry in entries if entry.split == "test")

    @pytest.fixture
    def correct_templates(self, run_path, held_out_name):
        """The templates under their current names. The stored record has the swapped name in place of the first."""
        templates = read_templates(run_path)
        swapped_templates = replace(templates, names=[held_out_name, *templates.names[1:]])
        save_training_templates(run_path / "matcher.onnx", swapped_templates)
        return templates

    def test_remaining_identity_stays_under_its_current_name(
        self, dataset_path, run_path, held_out_name, correct_templates
    ):
        agespan.forget(dataset_path, held_out_name)
        templates = read_templates(run_path)
        assert templates.names == correct_templates.names
        assert templates.index_by_crop_hash == correct_templates.index_by_crop_hash

    def test_forgotten_identity_is_found_by_its_crops(self, dataset_path, run_path, correct_templates):
        agespan.forget(dataset_path, correct_templates.names[0])
        assert read_templates(run_path).names == correct_templates.names[1:]


def test_identity_whose_photos_changed_is_found_by_name(dataset_path, run_path, training_name):
    templates = read_templates(run_path)
    index_by_crop_hash = {f"old {sha256}": index for sha256, index in templates.index_by_crop_hash.items()}
    save_training_templates(run_path / "matcher.onnx", replace(templates, index_by_crop_hash=index_by_crop_hash))
    agespan.forget(dataset_path, training_name)
    assert read_templates(run_path).names == templates.names[1:]


def list_run_notes(result, run_path):
    return [note for note in result["notes"] if str(run_path) in note]


def test_run_is_found_after_the_dataset_moved(dataset_path, run_path, training_name, tmp_path):
    moved_path = shutil.move(dataset_path, tmp_path / "moved")
    [note] = list_run_notes(agespan.forget(moved_path, training_name), run_path)
    assert note.startswith("Erased from")
    assert find_markers(run_path, [training_name]) == []


def test_run_is_found_after_both_moved_with_their_parent(release_outputs, training_name, tmp_path):
    parent = release_outputs.rename(tmp_path / "moved")
    result = agespan.forget(parent / "finished", training_name)
    assert list_run_notes(result, release_outputs) == []
    assert find_markers(parent / "tuned", [training_name]) == []


def test_moved_run_is_reported(dataset_path, run_path, training_name):
    run_path.rename(run_path.with_name("renamed"))
    [note] = list_run_notes(agespan.forget(dataset_path, training_name), run_path)
    assert "is no longer there" in note


def test_run_on_the_original_of_a_copy_is_reported_and_unchanged(dataset_path, run_path, training_name, tmp_path):
    copy_path = shutil.copytree(dataset_path, tmp_path / "copy")
    [note] = list_run_notes(agespan.forget(copy_path, training_name), run_path)
    assert "was not changed" in note
    assert training_name in read_templates(run_path).names


def test_run_that_registered_twice_is_reported_once(dataset_path, run_path, training_name, tmp_path):
    moved_path = dataset_path.rename(tmp_path / "moved")
    register_run(Dataset(moved_path), run_path)
    assert len(list_run_notes(agespan.forget(moved_path, training_name), run_path)) == 1
