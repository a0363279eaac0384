"""Builds on real workers from noisy collections, RecordIO files and AgeDB's layout."""

import shutil
from pathlib import Path
from typing import NamedTuple

import pytest
from PIL import Image

import agespan
from agespan.manifests.build_state.store import BuildStateStore
from agespan.manifests.dataset import Dataset
from tests.support.common import MINIMAL_OVERRIDES
from tests.support.recordio import write_like_mxnet

pytestmark = pytest.mark.usefixtures("warm_cluster")

BASE_OVERRIDES = MINIMAL_OVERRIDES | {
    "personalize.steps": 0,
    "sample.steps": 2,
    "sample.keep": 1,
    "sample.groups": ["old"],
    "workers": 1,
}
NAMES_WITH_OUTLIER = [f"J. Secret {number}" for number in range(2, 8)]
LARGEST_GROUP_OVERRIDES = {"split.protocol": "largest_group"}
AGEDB_AGES = (31, 8, 35, 70, 38, 44)


def build_dataset(photos, output_directory, overrides=None):
    return agespan.build(photos, output_directory, recipe="demo", overrides=BASE_OVERRIDES | (overrides or {}))


def write_noisy_collection(photos, collection):
    """Copy `photos` to `collection`, and add three kinds of fault.

    Half of the photos of `J. Secret 1` move to the name `Alias`. Each of `NAMES_WITH_OUTLIER` gets one photo of another
    identity. `J. Secret 2` also gets an empty file, a truncated file and a resized duplicate.
    """
    shutil.copytree(photos, collection)
    (collection / "Alias").mkdir()
    for number in (1, 2, 3):
        (collection / f"J. Secret 1/0{number}.jpg").rename(collection / f"Alias/{number}.jpg")
    for number, name in enumerate(NAMES_WITH_OUTLIER, start=1):
        (collection / f"<b>Secret é/0{number}.jpg").rename(collection / name / "outlier.jpg")
    original_path = collection / "J. Secret 2/01.jpg"
    original_path.with_name("empty.png").touch()
    original_path.with_name("truncated.jpg").write_bytes(original_path.read_bytes()[:2000])
    Image.open(original_path).resize((120, 120)).save(original_path.with_name("resized.webp"))


class NoisyBuild(NamedTuple):
    result: dict
    collection: Path
    output_directory: Path
    splits_by_name: dict[str, str]
    training_outlier_paths: list[str]


@pytest.fixture(scope="module")
def noisy_build(photos, tmp_path_factory):
    """A build of the noisy collection that drops outliers. Tests copy its output before changing it."""
    directory = tmp_path_factory.mktemp("noisy")
    collection = directory / "photos"
    output_directory = directory / "out"
    write_noisy_collection(photos, collection)
    result = build_dataset(collection, output_directory, {"photos.drop_strangers": True})
    entries = BuildStateStore(Dataset(output_directory)).read_identities()
    splits_by_name = {entry.name: entry.split for entry in entries}
    training_outlier_paths = [
        str(collection / name / "outlier.jpg") for name in NAMES_WITH_OUTLIER if splits_by_name[name] == "train"
    ]
    return NoisyBuild(result, collection, output_directory, splits_by_name, training_outlier_paths)


def test_both_names_of_duplicate_identity_are_in_training_split(noisy_build):
    assert noisy_build.splits_by_name["Alias"] == "train"
    assert noisy_build.splits_by_name["J. Secret 1"] == "train"


def test_duplicate_identity_gives_one_warning(noisy_build):
    warnings = noisy_build.result["warnings"]
    assert sum("seem to be one person" in warning and "'Alias'" in warning for warning in warnings) == 1


def test_invalid_files_and_training_outliers_are_skipped_with_reasons(noisy_build):
    identity_directory = noisy_build.collection / "J. Secret 2"
    expected_reasons = dict.fromkeys(noisy_build.training_outlier_paths, "looks like someone else") | {
        str(identity_directory / "truncated.jpg"): "unreadable",
        str(identity_directory / "empty.png"): "not an image",
        str(identity_directory / "resized.webp"): "the same picture as 01.jpg",
    }
    reasons = {file["path"]: file["reason"].split(":")[0] for file in noisy_build.result["skipped"]}
    assert reasons == expected_reasons


def test_held_out_outliers_are_kept_and_reported(noisy_build):
    dropped_count = len(noisy_build.training_outlier_paths)
    assert dropped_count > 0
    assert len(noisy_build.result["strangers"]) == len(NAMES_WITH_OUTLIER) - dropped_count


def test_private_report_lists_skipped_files_and_outliers(noisy_build):
    report = (noisy_build.output_directory / "private/report.html").read_text()
    skipped_paths = [file["path"] for file in noisy_build.result["skipped"]]
    for path in skipped_paths + noisy_build.result["strangers"]:
        assert path in report


def test_keeping_outliers_rebuilds_only_affected_identities(noisy_build, tmp_path):
    output_directory = shutil.copytree(noisy_build.output_directory, tmp_path / "out")
    result = build_dataset(noisy_build.collection, output_directory)
    assert result["built"] == len(noisy_build.training_outlier_paths)
    assert len(result["strangers"]) == len(NAMES_WITH_OUTLIER)


def test_forget_notes_remaining_name_of_duplicate_identity(noisy_build, tmp_path):
    output_directory = shutil.copytree(noisy_build.output_directory, tmp_path / "out")
    notes = agespan.forget(output_directory, "Alias")["notes"]
    assert "'J. Secret 1' seems to be the same person" in notes[0]


class AlignedCollections(NamedTuple):
    recordio: Path
    directories: Path


@pytest.fixture
def aligned_collections(finished_run, tmp_path):
    """The finished dataset's real crops, both as RecordIO and as one directory per identity."""
    run_directory, _ = finished_run
    dataset = Dataset(run_directory / "dataset")
    real_rows = [row for row in dataset.read_rows() if row.kind == "real"]
    labelled_crops = sorted((row.identity, jpeg) for row, jpeg in dataset.iter_images(real_rows))
    collections = AlignedCollections(tmp_path / "recordio", tmp_path / "directories")
    write_like_mxnet(collections.recordio, labelled_crops)
    for index, (identity, jpeg) in enumerate(labelled_crops):
        identity_directory = collections.directories / str(identity)
        identity_directory.mkdir(parents=True, exist_ok=True)
        (identity_directory / f"{index:02d}.jpg").write_bytes(jpeg)
    return collections


def test_recordio_builds_same_rows_as_aligned_directories(aligned_collections, tmp_path):
    build_dataset(aligned_collections.recordio, tmp_path / "actual")
    build_dataset(aligned_collections.directories, tmp_path / "expected", {"photos.aligned": True})
    assert Dataset(tmp_path / "actual").read_rows() == Dataset(tmp_path / "expected").read_rows()


def test_recordio_gives_same_rates_as_aligned_directories(aligned_collections):
    actual = agespan.evaluate(aligned_collections.recordio, recipe="demo")
    expected = agespan.evaluate(aligned_collections.directories, recipe="demo", overrides={"photos.aligned": True})
    assert actual["scenarios"] == expected["scenarios"]


@pytest.fixture(scope="module")
def agedb_dataset(photos, tmp_path_factory):
    """The dataset of the protocol `largest_group`, from four identities in AgeDB's layout with `AGEDB_AGES`."""
    directory = tmp_path_factory.mktemp("agedb")
    collection = directory / "AgeDB"
    collection.mkdir()
    photo_number = 0
    for letter, identity_directory in zip("ABCD", sorted(photos.iterdir())[:4], strict=True):
        for age, path in zip(AGEDB_AGES, sorted(identity_directory.iterdir()), strict=True):
            shutil.copy(path, collection / f"{photo_number}_Name{letter}_{age}_f.jpg")
            photo_number += 1
    build_dataset(collection, directory / "out", LARGEST_GROUP_OVERRIDES)
    return Dataset(directory / "out")


def test_largest_group_protocol_uses_largest_age_group_as_source(agedb_dataset):
    real_rows = [row for row in agedb_dataset.read_rows() if row.kind == "real"]
    assert {row.role for row in real_rows} == {"source", "gallery"}
    assert {row.labelled_age for row in real_rows if row.role == "source"} == {31, 35, 38}
    assert {row.labelled_age for row in real_rows if row.role == "gallery"} == {8, 44, 70}


def test_dataset_card_states_terms_of_agedb(agedb_dataset):
    assert "AgeDB, which is for non-commercial research" in (agedb_dataset.root / "README.md").read_text()


def test_largest_group_protocol_rejects_photos_without_ages(photos, tmp_path):
    with pytest.raises(agespan.InputError, match="needs ages"):
        build_dataset(photos, tmp_path / "out", LARGEST_GROUP_OVERRIDES)
