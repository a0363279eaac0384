"""Read each export, and the dataset itself, with readers that are independent of agespan."""

import csv
import io
import json
import pickle
import shutil
from pathlib import Path, PurePosixPath
from typing import NamedTuple

import datasets
import mlcroissant
import pyarrow.parquet as pq
import pytest
import ray.data
from PIL import Image
from typer.testing import CliRunner

import agespan
from agespan.cli import app
from agespan.cluster import session
from agespan.manifests.age_groups import AGE_RANGES
from agespan.manifests.dataset import Dataset
from agespan.manifests.formats.exports import EXPORT_GROUPS, FORMATS
from agespan.manifests.formats.verification_bin import read_verification_set
from agespan.manifests.schema import ManifestRow
from tests.support.recordio import read_like_arcface_torch

JPEG_TAIL_LENGTH = 200  # This many final bytes identify an image in any format.
FOLD_COUNT = 10


class StoredImage(NamedTuple):
    row: ManifestRow
    jpeg: bytes


class ExportRun(NamedTuple):
    directory: Path
    result: dict


@pytest.fixture(scope="module")
def source_directory(finished_run):
    """The shared dataset, which tests must not modify."""
    run_directory, _ = finished_run
    return run_directory / "dataset"


@pytest.fixture(scope="module")
def images_by_key(source_directory):
    dataset = Dataset(source_directory)
    return {row.key: StoredImage(row, jpeg) for row, jpeg in dataset.iter_images(dataset.read_rows())}


@pytest.fixture(scope="module")
def generated_images(images_by_key):
    return [image for image in images_by_key.values() if image.row.kind != "real"]


@pytest.fixture(scope="module")
def aged_images(generated_images):
    return [image for image in generated_images if image.row.is_aged]


def list_files(directory):
    return [path for path in directory.rglob("*") if path.is_file()]


def read_exported_bytes(directory):
    """Concatenate the paths and contents of an export's files. Parquet is compressed, so its rows are decoded."""
    chunks = []
    for path in list_files(directory):
        chunks.append(bytes(path.relative_to(directory)))
        if path.suffix == ".parquet":
            chunks += [row["image"]["bytes"] + row.get("name", "").encode() for row in pq.read_table(path).to_pylist()]
        else:
            chunks.append(path.read_bytes())
    return b"".join(chunks)


def find_exported_rows(images, directory):
    """Return the rows of those `images` whose bytes are in the export, whatever its format."""
    content = read_exported_bytes(directory)
    return [row for row, jpeg in images if jpeg[-JPEG_TAIL_LENGTH:] in content]


def find_exported_groups(images, directory):
    return {row.group for row in find_exported_rows(images, directory)}


def invoke_export(dataset_directory, output_directory, *flags):
    """Run `agespan export` in this process, and return its standard output."""
    return CliRunner().invoke(app, ["export", str(dataset_directory), "--out", str(output_directory), *flags]).stdout


@pytest.mark.parametrize("format_name", FORMATS)
def test_default_export_has_only_the_aged_groups(source_directory, generated_images, tmp_path, format_name):
    result = agespan.export(source_directory, tmp_path, to=format_name)
    assert find_exported_groups(generated_images, tmp_path) == set(AGE_RANGES)
    assert set(result["groups"]) == set(AGE_RANGES)


@pytest.mark.parametrize("format_name", FORMATS)
def test_group_option_selects_the_generated_images(source_directory, generated_images, tmp_path, format_name):
    flags = ["--group", "old", "--group", "reconstruction", "--split", "validation", "--split", "test"]
    stdout = invoke_export(source_directory, tmp_path, "--to", format_name, *flags)
    assert "Groups: old, reconstruction." in stdout
    assert find_exported_groups(generated_images, tmp_path) == {"old", "reconstruction"}


@pytest.mark.parametrize(
    ("format_name", "group", "message"),
    [
        ("folders", "senior", "There is no group 'senior'. Choose from child, .*, old, reconstruction"),
        ("bin", "old", "Add a second --group, or --real"),
    ],
)
def test_invalid_group_is_rejected_before_any_write(source_directory, tmp_path, format_name, group, message):
    with pytest.raises(agespan.InputError, match=message):
        agespan.export(source_directory, tmp_path / "out", to=format_name, groups=[group])
    assert not (tmp_path / "out").exists()


def test_order_of_groups_does_not_change_the_export(source_directory, tmp_path):
    expected = agespan.export(source_directory, tmp_path, to="folders", groups=["old", "child"])
    assert agespan.export(source_directory, tmp_path, to="folders", groups=["child", "old"]) == expected


def test_different_groups_need_overwrite(source_directory, generated_images, tmp_path):
    agespan.export(source_directory, tmp_path, to="folders", groups=["old", "child"])
    with pytest.raises(agespan.InputError, match="--overwrite"):
        agespan.export(source_directory, tmp_path, to="folders", groups=["old"])
    agespan.export(source_directory, tmp_path, to="folders", groups=["old"], overwrite=True)
    assert find_exported_groups(generated_images, tmp_path) == {"old"}


def test_repeated_export_needs_no_overwrite(source_directory, tmp_path):
    expected = agespan.export(source_directory, tmp_path, to="folders", real=True, splits=["test"])
    assert agespan.export(source_directory, tmp_path, to="folders", real=True, splits=["test"]) == expected


def test_export_with_different_options_is_rejected(source_directory, tmp_path):
    agespan.export(source_directory, tmp_path, to="folders", real=True, splits=["test"])
    with pytest.raises(agespan.InputError, match="a different 'agespan export' command line"):
        agespan.export(source_directory, tmp_path, to="folders", splits=["test"])


def test_output_directory_inside_the_dataset_is_rejected(dataset):
    with pytest.raises(agespan.InputError, match="inside the dataset"):
        agespan.export(dataset, dataset / "out", to="folders", splits=["test"])


def test_dataset_with_a_missing_shard_is_rejected(dataset, tmp_path):
    (dataset / "shards/test-000000.tar").unlink()
    with pytest.raises(agespan.InputError, match="fails its audit"):
        agespan.export(dataset, tmp_path / "out", to="bin")


@pytest.mark.parametrize("format_name", FORMATS)
def test_export_to_s3_has_the_files_of_a_local_export(source_directory, bucket, tmp_path, format_name):
    agespan.export(source_directory, bucket, to=format_name, splits=["test"])
    agespan.export(source_directory, tmp_path, to=format_name, splits=["test"])
    visible_paths = [path for path in list_files(tmp_path) if not path.name.startswith(".")]
    for path in visible_paths:
        assert bucket.joinpath(*path.relative_to(tmp_path).parts).read_bytes() == path.read_bytes(), path


@pytest.mark.parametrize("format_name", FORMATS, scope="class")
@pytest.mark.parametrize("is_requested", [False, True], scope="class")
class TestPrivateContent:
    @pytest.fixture(scope="class")
    @classmethod
    def includes_names(cls, format_name, is_requested):
        return is_requested and format_name != "bin"  # A .bin file cannot hold names.

    @pytest.fixture(scope="class")
    @classmethod
    def directory(cls, source_directory, tmp_path_factory, format_name, is_requested, includes_names):
        directory = tmp_path_factory.mktemp("export")
        agespan.export(source_directory, directory, to=format_name, real=is_requested, names=includes_names)
        return directory

    def test_real_photos_are_exported_only_on_request(self, directory, images_by_key, is_requested):
        exported_kinds = {row.kind for row in find_exported_rows(images_by_key.values(), directory)}
        assert ("real" in exported_kinds) == is_requested

    def test_names_are_exported_only_on_request(self, directory, includes_names):
        assert (b"Secret" in read_exported_bytes(directory)) == includes_names

    def test_card_says_whether_there_are_real_photos(self, directory, is_requested):
        assert ("**real photos**" in (directory / "README.md").read_text()) == is_requested

    def test_card_has_the_recipe_and_the_models(self, directory):
        card = (directory / "README.md").read_text()
        assert "## Recipe" in card
        assert "| generator |" in card


class TestFoldersFormat:
    @pytest.fixture(scope="class")
    @classmethod
    def export(cls, source_directory, tmp_path_factory):
        directory = tmp_path_factory.mktemp("export")
        stdout = invoke_export(source_directory, directory, "--to", "folders", "--names", "--json")
        return ExportRun(directory, json.loads(stdout))

    def test_result_counts_the_aged_images(self, export, aged_images):
        assert export.result["images"] == len(aged_images)

    def test_labels_give_the_path_and_identity_of_each_image(self, export, images_by_key):
        with (export.directory / "labels.csv").open() as file:
            labels = list(csv.DictReader(file))
        for label in labels:
            row, jpeg = images_by_key[PurePosixPath(label["path"]).stem]
            assert (export.directory / label["path"]).read_bytes() == jpeg
            assert int(label["identity"]) == row.identity

    def test_export_is_readable_as_a_collection_with_ages(self, export, aged_images):
        collection = agespan.inspect(export.directory)
        assert collection["identities"] == 8
        assert collection["photos"] == len(aged_images)
        assert collection["items"][0]["age"] is not None


class TestRecordIoFormat:
    @pytest.fixture(scope="class")
    @classmethod
    def directory(cls, source_directory, tmp_path_factory):
        directory = tmp_path_factory.mktemp("export")
        agespan.export(source_directory, directory, to="recordio")
        return directory

    @pytest.fixture(scope="class")
    @classmethod
    def train_identities(cls, source_directory):
        return Dataset(source_directory).read_info().identities["train"]

    def test_arcface_torch_reads_each_image_with_its_class(self, directory, aged_images, train_identities):
        records = (directory / "train.rec").read_bytes()
        labelled_images, class_ranges = read_like_arcface_torch(records, (directory / "train.idx").read_text())
        expected = [(train_identities.index(row.identity), jpeg) for row, jpeg in aged_images if row.split == "train"]
        assert sorted(labelled_images) == sorted(expected)
        assert len(class_ranges) == len(train_identities)

    def test_property_file_has_the_class_count_and_image_size(self, directory, train_identities):
        assert (directory / "property").read_text() == f"{len(train_identities)},112,112"

    def test_classes_file_lists_the_identities_in_class_order(self, directory, train_identities):
        classes = json.loads((directory / "classes.json").read_bytes())
        assert [entry["identity"] for entry in classes] == train_identities


@pytest.mark.parametrize("includes_real", [False, True], scope="class")
class TestBinFormat:
    @pytest.fixture(scope="class")
    @classmethod
    def directory(cls, source_directory, tmp_path_factory, includes_real):
        directory = tmp_path_factory.mktemp("export")
        agespan.export(source_directory, directory, to="bin", real=includes_real)
        return directory

    @pytest.fixture
    def unpickled_set(self, directory):
        """The encoded images and the genuine flags, as insightface loads them."""
        return pickle.loads((directory / "pairs.bin").read_bytes(), encoding="bytes")

    @pytest.fixture
    def row_pairs(self, directory, images_by_key):
        key_pairs = json.loads((directory / "pairs.json").read_bytes())
        return [(images_by_key[first].row, images_by_key[second].row) for first, second in key_pairs]

    def test_images_are_those_of_the_listed_pairs(self, unpickled_set, row_pairs, images_by_key):
        encoded_images, _ = unpickled_set
        assert encoded_images == [images_by_key[row.key].jpeg for pair in row_pairs for row in pair]

    def test_genuine_flags_follow_the_identities(self, unpickled_set, row_pairs):
        _, genuine_flags = unpickled_set
        assert genuine_flags == [first.identity == second.identity for first, second in row_pairs]

    def test_folds_are_balanced(self, unpickled_set):
        _, genuine_flags = unpickled_set
        half_fold_size = len(genuine_flags) // (2 * FOLD_COUNT)
        expected_fold = [True] * half_fold_size + [False] * half_fold_size
        assert genuine_flags == expected_fold * FOLD_COUNT

    def test_pairs_come_from_the_test_split(self, row_pairs):
        assert {row.split for pair in row_pairs for row in pair} == {"test"}

    def test_pairs_cross_age_groups(self, row_pairs, includes_real):
        assert all(first.group != second.group for first, second in row_pairs)
        assert {first.role for first, _ in row_pairs} == {"gallery" if includes_real else "probe"}
        assert all(second.is_aged for _, second in row_pairs)

    def test_agespan_reads_the_same_images(self, directory, unpickled_set):
        encoded_images, _ = unpickled_set
        assert read_verification_set(directory / "pairs.bin").encoded_images == encoded_images


def test_hugging_face_datasets_loads_the_export(source_directory, images_by_key, tmp_path):
    agespan.export(source_directory, tmp_path / "out", to="huggingface", groups=EXPORT_GROUPS, real=True)
    splits = datasets.load_dataset(str(tmp_path / "out"), cache_dir=tmp_path / "cache")
    assert set(splits) == {"train", "validation", "test"}
    assert sum(len(split) for split in splits.values()) == len(images_by_key)
    sample = splits["test"][0]
    expected_image = Image.open(io.BytesIO(images_by_key[sample["key"]].jpeg))
    assert sample["image"].tobytes() == expected_image.tobytes()


def test_hugging_face_datasets_loads_the_shards(source_directory, generated_images, tmp_path):
    # `datasets` would read the special characters of the source's path as a glob pattern.
    shard_directory = shutil.copytree(source_directory / "shards", tmp_path / "shards")
    data_files = {"train": [str(path) for path in shard_directory.glob("*.tar")]}
    [samples] = datasets.load_dataset("webdataset", data_files=data_files, cache_dir=tmp_path / "cache").values()
    actual = {
        sample["__key__"]: (sample["cls"], sample["jpg"].size, sample["json"]["target_age"]) for sample in samples
    }
    assert actual == {row.key: (row.identity, (112, 112), row.target_age) for row, _ in generated_images}


def test_ray_data_loads_the_shards(source_directory, generated_images, monkeypatch):
    monkeypatch.setenv("RAY_DATA_USAGE_DISABLED", "1")
    shard_paths = [str(path) for path in source_directory.glob("shards/*.tar")]
    with session.start_embedded_cluster(cpu_count=2, gpu_count=0):
        samples = ray.data.read_webdataset(shard_paths).take_all()
    actual = {sample["__key__"]: (sample["cls"], sample["jpg"].shape, sample["json"]["group"]) for sample in samples}
    assert actual == {row.key: (row.identity, (112, 112, 3), row.group) for row, _ in generated_images}


class TestCroissantMetadata:
    @pytest.fixture
    def croissant_dataset(self, dataset, tmp_path, monkeypatch):
        monkeypatch.setattr("mlcroissant._src.operation_graph.operations.extract.EXTRACT_PATH", tmp_path / "cache")
        return mlcroissant.Dataset(dataset / "croissant.json")

    def test_metadata_is_valid(self, croissant_dataset):
        assert not croissant_dataset.metadata.issues.errors

    def test_manifest_has_a_record_per_row(self, croissant_dataset, dataset):
        assert len(list(croissant_dataset.records("manifest"))) == len(Dataset(dataset).read_rows())

    def test_crops_are_the_generated_images(self, croissant_dataset, generated_images):
        keys = {record["crops/key"].decode() for record in croissant_dataset.records("crops")}
        assert keys == {image.row.key for image in generated_images}

    def test_real_photos_are_not_listed(self, source_directory):
        assert "real/" not in (source_directory / "croissant.json").read_text()
