"""Renaming, merging and removing the identities of an existing dataset, and the names that a build excludes."""

import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
from PIL import Image

import agespan
from agespan.common.hashing import derive_seed
from agespan.manifests.build_state.store import BuildStateStore
from agespan.manifests.dataset import Dataset
from agespan.reports import pages
from agespan.reports.terminal.building import print_build_result
from tests.support.common import read_shard_bytes
from tests.support.crashes import interrupt_at_write
from tests.support.fake_worker import FAKE_BUILD_OVERRIDES
from tests.support.markers import find_markers
from tests.support.pixel_workers import PixelHashingTasks

pytestmark = pytest.mark.usefixtures("warm_cluster")


def write_noise_photos(directory, seed, photo_count=3):
    """Add images of random pixels to `directory`. Their content and their file names depend only on `seed`."""
    directory.mkdir(parents=True, exist_ok=True)
    for index in range(photo_count):
        photo_seed = derive_seed(seed, index)
        pixels = np.random.default_rng(photo_seed).integers(256, size=(8, 8, 3), dtype=np.uint8)
        Image.fromarray(pixels).save(directory / f"{photo_seed}.png")


class Assignment(NamedTuple):
    """The number and the split that a dataset gives to a name."""

    identity: int
    split: str


@dataclass(frozen=True)
class Project:
    """A photo collection and the dataset that is built from it."""

    photos: Path
    dataset: Path

    @classmethod
    def from_directory(cls, directory):
        return cls(directory / "photos", directory / "dataset")

    def build_dataset(self, overrides=None, **options):
        """Return the result of `agespan.build` with `options`, on one fake worker."""
        all_overrides = FAKE_BUILD_OVERRIDES | {"workers": 1} | (overrides or {})
        with PixelHashingTasks().patch_build_tasks():
            return agespan.build(self.photos, self.dataset, recipe="demo", overrides=all_overrides, **options)

    def read_assignments(self):
        """Return the Assignment of each name in the dataset."""
        entries = BuildStateStore(Dataset(self.dataset)).read_identities()
        return {entry.name: Assignment(entry.identity, entry.split) for entry in entries}

    def list_names(self, split):
        return sorted(name for name, assignment in self.read_assignments().items() if assignment.split == split)

    def move_photos(self, source_name, target_name):
        """Rename an identity's directory, or merge it into `target_name` if that exists."""
        shutil.copytree(self.photos / source_name, self.photos / target_name, dirs_exist_ok=True)
        shutil.rmtree(self.photos / source_name)

    def swap_names(self, first_name, second_name):
        self.move_photos(first_name, "temporary")
        self.move_photos(second_name, first_name)
        self.move_photos("temporary", second_name)


@pytest.fixture(scope="module")
def template_directory(warm_cluster, tmp_path_factory):
    """The directory of a Project with eight built identities. Tests copy it before changing it."""
    directory = tmp_path_factory.mktemp("membership")
    for index in range(8):
        write_noise_photos(directory / f"photos/Subject {index}", index)
    Project.from_directory(directory).build_dataset()
    return directory


@pytest.fixture
def project(template_directory, tmp_path):
    return Project.from_directory(shutil.copytree(template_directory, tmp_path / "project"))


def test_rename_keeps_number_split_and_images(project):
    assignments = project.read_assignments()
    shards = read_shard_bytes(project.dataset)
    project.move_photos("Subject 1", "Renamed Quill")
    assignments["Renamed Quill"] = assignments.pop("Subject 1")
    result = project.build_dataset()
    assert result["renamed"] == [{"from": "Subject 1", "to": "Renamed Quill"}]
    assert result["built"] == 0
    assert project.read_assignments() == assignments
    assert read_shard_bytes(project.dataset) == shards


def test_rename_with_added_photos_rebuilds_only_that_identity(project):
    [name, _] = project.list_names("test")
    expected = project.read_assignments()[name]
    project.move_photos(name, "Renamed Quill")
    write_noise_photos(project.photos / "Renamed Quill", "added", photo_count=5)
    assert project.build_dataset()["built"] == 1
    assert project.read_assignments()["Renamed Quill"] == expected


def test_forget_after_swap_erases_the_identity_that_now_has_the_name(project):
    first = project.list_names("train")[0]
    second = project.list_names("test")[0]
    assignments = project.read_assignments()
    project.swap_names(first, second)
    assert project.build_dataset()["built"] == 0
    assert agespan.forget(project.dataset, first)["identity"] == assignments[second].identity
    assert project.build_dataset()["built"] == 0
    assert project.read_assignments()[second] == assignments[first]


def test_forget_after_rename_erases_both_names(project):
    Image.new("RGB", (8, 8)).save(project.photos / "Subject 1/faceless.png")
    project.build_dataset()
    project.move_photos("Subject 1", "Renamed Quill")
    project.build_dataset()
    agespan.forget(project.dataset, "Renamed Quill")
    assert find_markers(project.dataset, ["Subject 1", "Renamed Quill"]) == []


def test_merge_of_a_training_identity_into_a_test_identity_stays_in_the_training_split(project):
    training_name = project.list_names("train")[0]
    test_name = project.list_names("test")[0]
    assignments = project.read_assignments()
    project.move_photos(training_name, test_name)
    assignments[test_name] = assignments.pop(training_name)
    result = project.build_dataset()
    assert result["merged"] == [{"from": training_name, "to": test_name, "split": "train"}]
    assert result["renamed"] == []
    assert result["built"] == 1
    assert result["images"]["real"] == 24
    assert project.read_assignments() == assignments
    assert agespan.audit(project.dataset)["findings"] == []


def test_new_identity_fills_the_test_split_after_a_merge(project):
    project.move_photos(project.list_names("test")[0], project.list_names("train")[0])
    project.build_dataset()
    write_noise_photos(project.photos / "New identity", "newcomer")
    assert project.build_dataset()["built"] == 1
    assert project.read_assignments()["New identity"] == Assignment(identity=8, split="test")


def test_merge_resumes_after_a_kill_at_any_write(template_directory, tmp_path, monkeypatch):
    monkeypatch.setattr(pages, "write_dataset_pages", lambda *_: None)  # Writing the pages is slow.
    reference = Project.from_directory(shutil.copytree(template_directory, tmp_path / "reference"))
    training_name = reference.list_names("train")[0]
    test_name = reference.list_names("test")[0]
    reference.move_photos(training_name, test_name)
    reference.build_dataset()
    for write_index in range(2, 22, 3):
        project = Project.from_directory(shutil.copytree(template_directory, tmp_path / str(write_index)))
        project.move_photos(training_name, test_name)
        assert interrupt_at_write(write_index, monkeypatch, project.build_dataset)
        project.build_dataset()
        assert project.read_assignments() == reference.read_assignments()
        assert read_shard_bytes(project.dataset) == read_shard_bytes(reference.dataset)


def test_renumbering_may_reuse_a_forgotten_name(project):
    agespan.forget(project.dataset, "Subject 5")
    assignments = project.read_assignments()
    shutil.rmtree(project.photos / "Subject 5")
    project.move_photos("Subject 6", "Subject 5")
    project.move_photos("Subject 7", "Subject 6")
    assert sum(project.build_dataset(dry_run=True)["people"].values()) == 7
    result = project.build_dataset()
    assert result["built"] == 0
    assert result["passed_over"] == []
    assert project.read_assignments()["Subject 5"] == assignments["Subject 6"]
    assert agespan.forget(project.dataset, "Subject 5")["identity"] == assignments["Subject 6"].identity


def test_rename_keeps_an_identity_in_a_subset(project):
    for index in range(40):
        write_noise_photos(project.photos / f"Unselected {index}", f"unselected {index}")
    project.move_photos("Subject 1", "Subject One")
    result = project.build_dataset({"photos.people": 8})
    assert result["built"] == 0
    assert result["resumed"] == 8


@pytest.mark.parametrize("dry_run", [False, True])
def test_missing_identity_is_rejected_and_the_dataset_stays_finished(project, dry_run):
    shutil.rmtree(project.photos / "Subject 1")
    with pytest.raises(agespan.InputError, match=r"such as 'Subject 1'.*--overwrite"):
        project.build_dataset(dry_run=dry_run)
    assert agespan.status(project.dataset)["state"] == "finished"
    assert agespan.audit(project.dataset)["ok"]


def test_identity_removed_by_overwrite_may_return(project):
    shutil.rmtree(project.photos / "Subject 1")
    assert project.build_dataset(overwrite=True)["removed"] == ["Subject 1"]
    assert agespan.audit(project.dataset)["ok"]
    write_noise_photos(project.photos / "Subject 1", 1)
    assert project.build_dataset()["built"] == 1


def test_other_collection_with_the_same_names_is_rejected(project, tmp_path):
    project = Project(tmp_path / "other", project.dataset)
    for index in range(8):
        write_noise_photos(project.photos / f"Subject {index}", f"other {index}")
    with pytest.raises(agespan.InputError, match=r"built from other photos.*--overwrite"):
        project.build_dataset()


def test_overwrite_replaces_another_recipe_but_keeps_exclusions_and_user_files(project):
    agespan.forget(project.dataset, "Subject 1")
    (project.dataset / "private/consent.txt").write_text("signed")
    result = project.build_dataset({"sample.steps": 2}, overwrite=True)
    assert result["built"] == 7
    assert [excluded["name"] for excluded in result["passed_over"]] == ["Subject 1"]
    assert (project.dataset / "private/consent.txt").read_text() == "signed"
    assert agespan.audit(project.dataset)["ok"]
    assert project.build_dataset({"sample.steps": 2}, overwrite=True)["built"] == 0


def test_edited_dataset_card_is_kept(project):
    (project.dataset / "README.md").write_text("Edited card")
    project.build_dataset()
    assert (project.dataset / "README.md").read_text() == "Edited card"


def test_every_excluded_name_is_reported_with_its_reason(project, capsys):
    agespan.forget(project.dataset, "Subject 1")
    agespan.forget(project.dataset, "Subject 2")
    project.move_photos("Subject 2", "Alias")
    for index in range(25):
        write_noise_photos(project.photos / f"Single {index:02d}", f"single {index}", photo_count=1)
    for relative_path in ("Faceless/1.png", "Faceless/2.png", "Unsupported/1.pdf"):
        path = project.photos / relative_path
        path.parent.mkdir(exist_ok=True)
        Image.new("RGB", (8, 8)).save(path)
    result = project.build_dataset({"photos.min_photos": 2})
    expected = {
        **dict.fromkeys(("Subject 1", "Alias"), "removed with 'agespan forget'"),
        **{f"Single {index:02d}": "fewer than 2 photos (--min-photos)" for index in range(25)},
        "Faceless": "no usable photo: no face",
        "Unsupported": "no file in a supported image format",
    }
    assert {excluded["name"]: excluded["reason"] for excluded in result["passed_over"]} == expected
    print_build_result(result)
    output = capsys.readouterr().out
    assert [name for name in expected if name not in output] == []
    assert find_markers(project.dataset, ["Subject 1", "Subject 2", "Alias"]) == []
