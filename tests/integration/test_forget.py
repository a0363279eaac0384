"""`agespan forget` erases an identity from every file of a dataset, and later builds do not restore it."""

import base64
import itertools
import shutil
from functools import partial

import pyarrow.parquet as pq
import pytest
from PIL import Image
from typer.testing import CliRunner

import agespan
from agespan.cli import app
from agespan.demo_data.faces import write_photos
from agespan.manifests.build_state import sharding
from agespan.manifests.build_state.store import BuildStateStore
from agespan.manifests.dataset import Dataset
from agespan.manifests.schema import get_key_prefix
from agespan.manifests.shards import read_shard
from tests.support.common import MINIMAL_OVERRIDES, read_shard_bytes, upload_directory
from tests.support.crashes import interrupt_at_write
from tests.support.fake_worker import FAKE_BUILD_OVERRIDES, FakeTasks, read_job_log, write_empty_photos

NAME = "<b>Secret é"
DECOMPOSED_NAME = "<b>Secret e\u0301"
NAME_FRAGMENTS = ("Secret é", "Secret \\u00e9")  # What remains of NAME after HTML or JSON escaping.


def read_identities(dataset_directory):
    return BuildStateStore(Dataset(dataset_directory)).read_identities()


def find_entry(dataset_directory, name):
    return next(entry for entry in read_identities(dataset_directory) if entry.name == name)


def list_markers(dataset_directory):
    """Return the name, the key prefix and the images of NAME, in each encoding that a file could contain."""
    key_prefix = get_key_prefix(find_entry(dataset_directory, NAME).identity)
    images = []
    for shard_path in dataset_directory.glob("*/*.tar"):
        images += [files["jpg"] for key, files in read_shard(shard_path) if key.startswith(key_prefix)]
    texts = [text.encode() for text in (NAME, *NAME_FRAGMENTS, key_prefix)]
    return [*texts, *images, *map(base64.b64encode, images)]


def find_files_containing(directory, markers):
    """Return the files below `directory` that have one of `markers` in their path, bytes or Parquet rows."""
    matching_paths = []
    for path in directory.rglob("*"):
        if not path.is_file():
            continue
        content = bytes(path.relative_to(directory)) + path.read_bytes()
        if path.suffix == ".parquet":
            content += repr(pq.read_table(path).to_pylist()).encode()
        if any(marker in content for marker in markers):
            matching_paths.append(path)
    return matching_paths


@pytest.fixture(scope="module")
def original_dataset(finished_run):
    """The dataset before any erasure. Tests must not change it."""
    run_directory, _ = finished_run
    return run_directory / "dataset"


@pytest.fixture(scope="module")
def markers(original_dataset):
    return list_markers(original_dataset)


class TestCommand:
    @pytest.fixture(scope="class")
    @classmethod
    def erasure(cls, original_dataset, markers, tmp_path_factory):
        """A dataset that had a study and an audit page, and the CLI result of forgetting NAME in it."""
        directory = shutil.copytree(original_dataset, tmp_path_factory.mktemp("forget") / "dataset")
        agespan.study(directory)
        (directory / "private/audit.html").write_text(NAME)
        assert len(find_files_containing(directory, markers)) > 10
        return directory, CliRunner().invoke(app, ["forget", str(directory), DECOMPOSED_NAME])

    @pytest.fixture
    def erased_dataset(self, erasure):
        directory, _ = erasure
        return directory

    def test_output_warns_of_exports_and_matchers(self, erasure):
        _, cli_result = erasure
        assert cli_result.exit_code == 0
        assert "Earlier exports" in cli_result.stdout
        assert "matchers" in cli_result.stdout

    def test_no_file_contains_the_identity(self, erased_dataset, markers):
        assert find_files_containing(erased_dataset, markers) == []

    def test_dataset_passes_its_audit(self, erased_dataset):
        assert agespan.audit(erased_dataset)["findings"] == []

    def test_only_the_shards_of_the_identity_change(self, erased_dataset, original_dataset):
        split = find_entry(original_dataset, NAME).split
        changed_shards = read_shard_bytes(erased_dataset).items() - read_shard_bytes(original_dataset).items()
        expected_paths = {f"{directory}/{split}-000000.tar" for directory in ("shards", "portraits", "real")}
        assert {path for path, _ in changed_shards} == expected_paths

    def test_reports_are_rewritten(self, erased_dataset):
        assert "7 identities" in (erased_dataset / "README.md").read_text()
        assert (erased_dataset / "report.html").exists()

    def test_status_counts_the_remaining_identities(self, erased_dataset):
        status = agespan.status(erased_dataset)
        assert status["state"] == "finished"
        assert status["people"] == 7
        assert status["done"] == 7

    def test_repeating_it_rewrites_no_shard(self, erased_dataset):
        assert agespan.forget(erased_dataset, NAME)["rewritten"] == []


def test_unknown_name_changes_nothing(dataset):
    previous_shards = read_shard_bytes(dataset)
    with pytest.raises(agespan.InputError, match=r"no identity named 'J\. secret 1'.*Did you mean 'J\. Secret 1'"):
        agespan.forget(dataset, "J. secret 1")
    assert read_shard_bytes(dataset) == previous_shards
    assert agespan.audit(dataset)["ok"]


def test_erasure_interrupted_at_any_write_finishes_when_repeated(dataset, markers, tmp_path, monkeypatch):
    reference = shutil.copytree(dataset, tmp_path / "reference")
    agespan.forget(reference, NAME)
    for write_index in itertools.count():
        interrupted = shutil.copytree(dataset, tmp_path / str(write_index))
        if not interrupt_at_write(write_index, monkeypatch, partial(agespan.forget, interrupted, NAME)):
            break
        is_unchanged = write_index == 0
        assert agespan.audit(interrupted)["ok"] == is_unchanged
        agespan.forget(interrupted, NAME)
        assert find_files_containing(interrupted, markers) == []
        assert agespan.audit(interrupted)["ok"]
        assert read_shard_bytes(interrupted) == read_shard_bytes(reference)
        assert Dataset(interrupted).read_info() == Dataset(reference).read_info()
    assert write_index > 12


def test_corrupt_shard_still_fails_the_audit_after_erasure(dataset, markers):
    shard_path = dataset / f"shards/{find_entry(dataset, NAME).split}-000000.tar"
    content = bytearray(shard_path.read_bytes())
    content[30_000:50_000] = bytes(20_000)
    shard_path.write_bytes(content)
    agespan.forget(dataset, NAME)
    assert find_files_containing(dataset, markers) == []
    assert any("lacks samples" in finding["message"] for finding in agespan.audit(dataset)["findings"])


def test_erasure_on_s3_equals_local_erasure(dataset, bucket):
    upload_directory(dataset, bucket)
    agespan.forget(bucket, NAME)
    agespan.forget(dataset, NAME)
    assert agespan.audit(bucket)["ok"]
    assert Dataset(bucket).read_info() == Dataset(dataset).read_info()


def build_with_fake_workers(photos, output_directory, log_path=None):
    with FakeTasks(log_path=log_path).patch_build_tasks():
        return agespan.build(photos, output_directory, recipe="demo", overrides=FAKE_BUILD_OVERRIDES)


@pytest.mark.usefixtures("shared_cluster")
class TestLaterBuilds:
    @pytest.fixture(scope="class")
    @classmethod
    def rebuild(cls, shared_cluster, original_dataset, photos, tmp_path_factory):
        """A dataset that was built again after NAME was forgotten, its shards before that build, and the result.

        The collection has the photos of NAME under a second name too, and an identity without a face.
        """
        directory = tmp_path_factory.mktemp("rebuild")
        dataset_directory = shutil.copytree(original_dataset, directory / "dataset")
        agespan.forget(dataset_directory, NAME)
        previous_shards = read_shard_bytes(dataset_directory)

        changed_photos = shutil.copytree(photos, directory / "photos")
        (changed_photos / NAME / "notes.txt").touch()
        write_photos(directory / "duplicate", identity_count=1, photos_per_identity=7, seed=0)
        shutil.copytree(directory / "duplicate/person-01", changed_photos / "Secret é (withdrawn)")
        (changed_photos / "Faceless").mkdir()
        Image.new("RGB", (99, 99)).save(changed_photos / "Faceless/1.png")
        overrides = MINIMAL_OVERRIDES | {"workers": 1}
        result = agespan.build(changed_photos, dataset_directory, recipe="demo", overrides=overrides)
        return dataset_directory, previous_shards, result

    @pytest.fixture
    def fake_project(self, tmp_path, monkeypatch):
        """The photos of 12 identities, and their dataset with two identities in each shard."""
        monkeypatch.setattr(sharding, "IDENTITIES_PER_SHARD_BOUNDS", (2, 2))
        photos = write_empty_photos(tmp_path / "photos", identity_count=12, photos_per_identity=3)
        build_with_fake_workers(photos, tmp_path / "out")
        return photos, tmp_path / "out"

    def test_forgotten_identity_is_not_restored_under_any_name(self, rebuild, markers):
        dataset_directory, previous_shards, result = rebuild
        assert result["built"] == 0
        assert result["resumed"] == 7
        assert result["measures"]["people"] == 7
        assert read_shard_bytes(dataset_directory) == previous_shards
        assert find_files_containing(dataset_directory, markers) == []
        assert agespan.audit(dataset_directory)["ok"]

    def test_name_without_a_usable_photo_can_be_forgotten(self, rebuild, tmp_path):
        rebuilt_directory, _, _ = rebuild
        dataset_directory = shutil.copytree(rebuilt_directory, tmp_path / "dataset")
        assert find_files_containing(dataset_directory, [b"Faceless"])
        assert agespan.forget(dataset_directory, "Faceless")["identity"] is None
        assert find_files_containing(dataset_directory, [b"Faceless"]) == []

    def test_build_finishes_an_interrupted_erasure_and_changes_no_other_shard(self, fake_project, monkeypatch):
        photos, dataset_directory = fake_project
        first, second, *_ = [entry for entry in read_identities(dataset_directory) if entry.split == "train"]
        markers = [entry.name.encode() for entry in (first, second)]
        markers += [get_key_prefix(entry.identity).encode() for entry in (first, second)]
        modification_times = {path: path.stat().st_mtime_ns for path in dataset_directory.glob("*/train-*.tar")}
        agespan.forget(dataset_directory, first.name)
        assert interrupt_at_write(1, monkeypatch, partial(agespan.forget, dataset_directory, second.name))

        assert build_with_fake_workers(photos, dataset_directory)["built"] == 0
        assert find_files_containing(dataset_directory, markers) == []
        assert agespan.audit(dataset_directory)["ok"]
        changed_names = {
            path.name
            for path, modification_time in modification_times.items()
            if not path.exists() or path.stat().st_mtime_ns != modification_time
        }
        assert changed_names == {"train-000000.tar"}

    def test_new_identity_does_not_reuse_a_forgotten_number(self, fake_project, tmp_path):
        photos, dataset_directory = fake_project
        last_name = read_identities(dataset_directory)[-1].name
        agespan.forget(dataset_directory, last_name)
        shutil.rmtree(photos / last_name)
        write_empty_photos(photos, identity_count=1, photos_per_identity=3, first_index=12)
        log_path = tmp_path / "log"
        build_with_fake_workers(photos, dataset_directory, log_path)
        assert [job.identity for job in read_job_log(log_path)] == [12]
        assert agespan.audit(dataset_directory)["ok"]
