"""Builds with the demo's real models: the dataset's layout, resuming, and incremental changes."""

import json
import re
import shutil
import subprocess
import sys
import time

import pytest

import agespan
from agespan.cluster import session
from agespan.common.storage.paths import read_if_present
from agespan.demo_data.faces import write_photos
from agespan.manifests.build_state.store import BuildStateStore
from agespan.manifests.dataset import Dataset
from agespan.manifests.shards import read_shard
from tests.support.common import MINIMAL_OVERRIDES, REPOSITORY_ROOT, make_cli_command, read_shard_bytes
from tests.support.fake_worker import to_override_flags

ONE_WORKER_OVERRIDES = MINIMAL_OVERRIDES | {"workers": 1}
PHOTOS_PER_IDENTITY = 6
GENERATED_IMAGES_PER_IDENTITY = 7 * 2  # Age targets × `sample.keep`.


@pytest.fixture(scope="module")
def reference_dataset(finished_run):
    """The dataset of an uninterrupted build on two workers. Tests must not change it."""
    run_directory, _ = finished_run
    return run_directory / "dataset"


def build_dataset(photos, output_directory, overrides=None):
    return agespan.build(photos, output_directory, recipe="demo", overrides=ONE_WORKER_OVERRIDES | (overrides or {}))


def read_identities(dataset_directory):
    return BuildStateStore(Dataset(dataset_directory)).read_identities()


def list_names(dataset_directory, split):
    return [entry.name for entry in read_identities(dataset_directory) if entry.split == split]


def read_image_hashes(dataset_directory):
    """Return each image's hash by (identity name, key without the identity's number)."""
    names_by_identity = {entry.identity: entry.name for entry in read_identities(dataset_directory)}
    image_hashes = {}
    for row in Dataset(dataset_directory).read_rows():
        _, key_suffix = row.key.split("_", maxsplit=1)
        image_hashes[names_by_identity[row.identity], key_suffix] = row.sha256
    return image_hashes


def count_finished_identities(dataset_directory):
    """Return the count in the status file of a running build, or 0 before that file exists."""
    status = json.loads(read_if_present(dataset_directory / "private/status.json") or "{}")
    return status.get("done", 0)


def test_dataset_has_the_documented_files(reference_dataset):
    expected_files = {"manifest.parquet", "dataset.json", "README.md", "croissant.json", "report.html"}
    expected_directories = {"shards", "portraits", "real", "private"}
    assert {path.name for path in reference_dataset.glob("[!.]*")} == expected_files | expected_directories


def test_finished_build_has_no_staging_directory(reference_dataset):
    assert not (reference_dataset / "private/staging").exists()


def test_result_counts_identities_and_images(finished_run):
    _, result = finished_run
    expected_images = {"real": 8 * PHOTOS_PER_IDENTITY, "kept": 8 * GENERATED_IMAGES_PER_IDENTITY, "rejected": 0}
    assert result["build"]["people"] == {"train": 4, "validation": 2, "test": 2}
    assert result["build"]["images"] == expected_images


def test_each_sample_has_an_image_a_class_and_metadata(reference_dataset):
    samples = read_shard(reference_dataset / "shards/train-000000.tar")
    assert {tuple(files) for _, files in samples} == {("jpg", "cls", "json")}


def test_shard_interleaves_identities(reference_dataset):
    samples = list(read_shard(reference_dataset / "shards/train-000000.tar"))
    assert len({files["cls"] for _, files in samples[:10]}) > 2


class TestDocumentedLoader:
    @pytest.fixture
    def loader_code(self):
        """The Python block of docs/dataset.md that imports webdataset."""
        blocks = re.findall(r"```python\n(.*?)```", (REPOSITORY_ROOT / "docs/dataset.md").read_text(), re.DOTALL)
        [code] = [block for block in blocks if "webdataset" in block]
        return code

    def test_has_at_most_ten_lines(self, loader_code):
        assert len([line for line in loader_code.splitlines() if line]) <= 10

    def test_reads_the_shards_without_agespan(self, loader_code, finished_run, tmp_path):
        assert "agespan" not in loader_code
        run_directory, _ = finished_run
        (tmp_path / "out").symlink_to(run_directory)
        checks = ["import sys", "assert 'agespan' not in sys.modules", "print(sorted(set(labels.tolist())))"]
        script = "\n".join([loader_code, *checks])
        output_lines = subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, text=True).splitlines()
        assert output_lines[0] == "torch.Size([32, 3, 112, 112]) torch.Size([32])"
        assert set(json.loads(output_lines[-1])) <= set(range(4))


def test_killed_build_on_one_worker_resumes_to_the_bytes_of_two_workers(photos, reference_dataset, tmp_path):
    output_directory = tmp_path / "dataset"
    flags = to_override_flags(ONE_WORKER_OVERRIDES)
    command = make_cli_command("build", photos, "--out", output_directory, "--recipe", "demo", *flags)
    with subprocess.Popen(command) as process:
        while process.poll() is None and count_finished_identities(output_directory) < 2:
            time.sleep(0.02)
        process.kill()
    assert "unfinished" in agespan.audit(output_directory)["findings"][0]["message"]

    result = build_dataset(photos, output_directory)
    assert result["resumed"] >= 2
    assert result["built"] >= 1
    assert read_shard_bytes(output_directory) == read_shard_bytes(reference_dataset)
    expected_manifest = (reference_dataset / "manifest.parquet").read_bytes()
    assert (output_directory / "manifest.parquet").read_bytes() == expected_manifest


def test_repeating_a_finished_run_starts_no_worker_and_rewrites_no_output(photos, finished_run, monkeypatch):
    run_directory, first_result = finished_run
    monkeypatch.setattr(session, "start_embedded_cluster", None)
    output_paths = [*run_directory.glob("dataset/*/*.tar"), *run_directory.glob("finetune/[!.]*")]
    modification_times = {path: path.stat().st_mtime_ns for path in output_paths}
    result = agespan.run(photos, run_directory, recipe="demo", overrides=MINIMAL_OVERRIDES | {"workers": 2})
    assert result["build"]["built"] == 0
    assert result["build"]["resumed"] == 8
    assert result["finetune"] == first_result["finetune"]
    assert {path: path.stat().st_mtime_ns for path in output_paths} == modification_times


@pytest.mark.usefixtures("warm_cluster")
class TestRunningCluster:
    def test_only_new_changed_and_damaged_identities_are_built(self, photos, dataset, tmp_path):
        previous_hashes = read_image_hashes(dataset)
        previous_entries = read_identities(dataset)
        changed_photos = shutil.copytree(photos, tmp_path / "photos")
        write_photos(tmp_path / "new", identity_count=1, photos_per_identity=3, seed=1)
        shutil.copytree(tmp_path / "new", changed_photos, dirs_exist_ok=True)
        changed_name = list_names(dataset, "train")[0]
        min((changed_photos / changed_name).iterdir()).unlink()
        (dataset / "portraits/validation-000000.tar").write_bytes(b"corrupt")  # It holds two identities.
        shutil.copy(dataset / "shards/test-000000.tar", dataset / "shards/test-000001.tar")  # A stale shard.

        result = build_dataset(changed_photos, dataset)
        assert result["built"] == 4
        assert result["resumed"] == 5
        assert agespan.audit(dataset)["ok"]
        assert read_identities(dataset)[:8] == previous_entries
        changed_images = previous_hashes.items() - read_image_hashes(dataset).items()
        assert {name for (name, _), _ in changed_images} == {changed_name}

    def test_images_do_not_depend_on_other_identities(self, photos, reference_dataset, tmp_path):
        name = list_names(reference_dataset, "train")[-1]
        shutil.copytree(photos / name, tmp_path / "photos" / name)
        build_dataset(tmp_path / "photos", tmp_path / "dataset", {"split.test": 0, "split.validation": 0})
        image_hashes = read_image_hashes(tmp_path / "dataset")
        assert len(image_hashes) == PHOTOS_PER_IDENTITY + GENERATED_IMAGES_PER_IDENTITY
        assert image_hashes.items() <= read_image_hashes(reference_dataset).items()

    def test_face_under_two_names_is_used_for_neither(self, photos, tmp_path):
        duplicated_photos = shutil.copytree(photos, tmp_path / "photos")
        shutil.rmtree(duplicated_photos / "J. Secret 2")
        for directory in duplicated_photos.glob("J. Secret [3-7]"):
            shutil.rmtree(directory)
            shutil.copytree(duplicated_photos / "J. Secret 1", directory)
        with pytest.raises(agespan.InputError, match="Too few identities: there are 1 with usable photos"):
            build_dataset(duplicated_photos, tmp_path / "dataset")
        # No identity was built, so the output directory still accepts another recipe.
        result = build_dataset(duplicated_photos, tmp_path / "dataset", {"split.test": 0})
        assert {skipped["reason"] for skipped in result["skipped"]} == {"also filed under another person"}
        assert result["built"] == 1

    def test_missing_real_shards_are_restored_without_training(self, photos, dataset, reference_dataset):
        shutil.rmtree(dataset / "real")
        (dataset / "private/regularization/old.safetensors").write_text("Training would fail on this file.")
        (dataset / "shards/Thumbs.db").touch()
        build_dataset(photos, dataset)
        assert read_shard_bytes(dataset) == read_shard_bytes(reference_dataset)
        assert agespan.audit(dataset)["ok"]

    def test_more_workers_than_the_cluster_capacity_are_rejected(self, photos, tmp_path):
        with pytest.raises(agespan.InputError, match="3 workers need 1 CPU each, and there is capacity for 2"):
            build_dataset(photos, tmp_path, {"workers": 3})


@pytest.mark.usefixtures("warm_cluster")
class TestNonFiniteLoss:
    @pytest.fixture(scope="class")
    @classmethod
    def failing_entry(cls, reference_dataset):
        return next(entry for entry in read_identities(reference_dataset) if entry.split == "test")

    @pytest.fixture(scope="class")
    @classmethod
    def failed_run(cls, photos, reference_dataset, failing_entry, tmp_path_factory):
        """The directory and the JSON result of a run in which the loss of `failing_entry` is NaN."""
        rows = [row for row in Dataset(reference_dataset).read_rows() if row.identity == failing_entry.identity]
        seed = next(row.personalize_seed for row in rows if row.personalize_seed)
        run_directory = tmp_path_factory.mktemp("non-finite-loss")
        program = [sys.executable, "-m", "tests.support.non_finite_loss", str(seed)]
        flags = ["--recipe", "demo", *to_override_flags(ONE_WORKER_OVERRIDES), "--json"]
        command = [*program, "run", photos, "--out", run_directory, *flags]
        process = subprocess.run(command, cwd=REPOSITORY_ROOT, capture_output=True, text=True)
        assert process.returncode == 1, process.stderr
        return run_directory, json.loads(process.stdout)

    def test_only_that_identity_fails(self, failed_run, failing_entry):
        run_directory, result = failed_run
        expected_failure = {"identity": failing_entry.identity, "name": failing_entry.name, "reason": "non-finite loss"}
        assert result["build"]["failed"] == [expected_failure]
        rows = Dataset(run_directory / "dataset").read_rows()
        failures = {(row.identity, row.reason) for row in rows if row.reason}
        assert failures == {(failing_entry.identity, "non-finite loss")}
        assert result["audit"]["ok"]

    def test_its_probes_count_as_failures_to_acquire(self, failed_run):
        _, result = failed_run
        assert result["finetune"]["test"]["failure_to_acquire"]["probes"] == 0.5

    def test_repeated_run_builds_only_that_identity(self, failed_run, photos, finished_run, tmp_path):
        failed_directory, _ = failed_run
        reference_directory, reference_result = finished_run
        run_directory = shutil.copytree(failed_directory, tmp_path / "run")
        result = agespan.run(photos, run_directory, recipe="demo", overrides=ONE_WORKER_OVERRIDES)
        assert result["build"]["failed"] == []
        assert result["build"]["built"] == 1
        expected_metrics = reference_result["finetune"]["test"]["scenarios"]["ori-mod"]["before"]
        assert result["finetune"]["test"]["scenarios"]["ori-mod"]["before"] == expected_metrics
        assert read_shard_bytes(run_directory / "dataset") == read_shard_bytes(reference_directory / "dataset")
