"""Builds on a real Ray cluster with fake workers: failing jobs, lost state, added identities and a full disk."""

import os
import shutil
import subprocess
from collections import Counter
from pathlib import Path
from typing import NamedTuple
from unittest.mock import patch

import pytest
from typer.testing import CliRunner

import agespan
from agespan.cli import app
from agespan.manifests.build_state import sharding
from agespan.manifests.build_state.store import BuildStateStore
from agespan.manifests.dataset import Dataset
from agespan.manifests.splits import IdentityEntry
from agespan.synth.results import BuildResult
from tests.support.common import read_shard_bytes
from tests.support.fake_worker import (
    FAKE_BUILD_OVERRIDES,
    FakeTasks,
    read_job_log,
    to_override_flags,
    write_empty_photos,
)
from tests.support.faulty_worker import Fault, FaultyTasks

IDENTITY_COUNT = 12
PHOTOS_PER_IDENTITY = 3
ROWS_PER_IDENTITY = 5
FAILING_NAMES = ("person 000004", "person 000007")
NO_RETRIES = {"cluster.attempts": 1}


def build_dataset(photos, output_directory, tasks=None, overrides=None):
    """Run a build whose workers execute `tasks`, which by default never fail."""
    with (tasks or FakeTasks()).patch_build_tasks():
        return agespan.build(
            photos, output_directory, recipe="demo", overrides=FAKE_BUILD_OVERRIDES | (overrides or {})
        )


def read_identities(dataset_directory):
    return BuildStateStore(Dataset(dataset_directory)).read_identities()


@pytest.fixture(scope="module")
def empty_photos(tmp_path_factory):
    """A collection that tests copy before changing it."""
    return write_empty_photos(tmp_path_factory.mktemp("faults") / "photos", IDENTITY_COUNT, PHOTOS_PER_IDENTITY)


@pytest.mark.usefixtures("shared_cluster")
class TestFaults:
    @pytest.fixture(scope="class")
    @classmethod
    def expected_shards(cls, shared_cluster, empty_photos, tmp_path_factory):
        """The shards of a build without a fault."""
        output_directory = tmp_path_factory.mktemp("reference")
        build_dataset(empty_photos, output_directory)
        return read_shard_bytes(output_directory)

    @pytest.fixture(scope="class")
    @classmethod
    def failed_build(cls, shared_cluster, empty_photos, tmp_path_factory):
        """The dataset and the CLI result of a build in which every attempt for FAILING_NAMES raises."""
        output_directory = tmp_path_factory.mktemp("failed")
        flags = to_override_flags(FAKE_BUILD_OVERRIDES | {"cluster.attempts": 2})
        arguments = ["build", str(empty_photos), "--out", str(output_directory), "--recipe", "demo", *flags]
        with FaultyTasks(fault=Fault.JOB_ERROR, affected_names=FAILING_NAMES).patch_build_tasks():
            return output_directory, CliRunner().invoke(app, arguments)

    def test_failed_identities_are_printed_with_their_errors(self, failed_build, empty_photos):
        _, cli_result = failed_build
        assert cli_result.exit_code == 1, cli_result.output
        assert f"Failed: {FAILING_NAMES[0]} (ValueError: Cannot process {empty_photos}" in cli_result.stdout
        assert "To retry these 2, repeat the build command" in cli_result.stdout

    def test_failed_identities_have_manifest_rows(self, failed_build):
        output_directory, _ = failed_build
        assert agespan.audit(output_directory)["ok"]
        counts_by_reason = Counter(row.reason for row in Dataset(output_directory).read_rows())
        assert counts_by_reason == {None: 10 * ROWS_PER_IDENTITY, "worker error": 2 * ROWS_PER_IDENTITY}

    def test_status_lists_the_failed_identities(self, failed_build):
        output_directory, _ = failed_build
        status = agespan.status(output_directory)
        assert status["state"] == "finished"
        assert status["done"] == 10
        assert {failure["name"] for failure in status["failed"]} == set(FAILING_NAMES)

    def test_repeated_build_runs_only_the_failed_jobs(self, failed_build, empty_photos, expected_shards, tmp_path):
        failed_directory, _ = failed_build
        output_directory = shutil.copytree(failed_directory, tmp_path / "out")
        result = build_dataset(empty_photos, output_directory)
        assert result["built"] == 2
        assert result["resumed"] == 10
        assert result["failed"] == []
        assert agespan.status(output_directory)["done"] == IDENTITY_COUNT
        assert read_shard_bytes(output_directory) == expected_shards

    def test_identity_with_unreadable_photos_is_added_later_and_then_keeps_its_images(self, empty_photos, tmp_path):
        photos = shutil.copytree(empty_photos, tmp_path / "photos")
        output_directory = tmp_path / "out"
        name = FAILING_NAMES[0]
        faulty_tasks = FaultyTasks(fault=Fault.UNREADABLE_PHOTOS, affected_names=(name,))
        [failure] = build_dataset(photos, output_directory, faulty_tasks, NO_RETRIES)["failed"]
        assert failure["identity"] is None
        assert failure["name"] == name
        assert build_dataset(photos, output_directory)["built"] == 1

        previous_shards = read_shard_bytes(output_directory)
        os.utime(photos / name / "photo 00.jpg")  # This invalidates the stored detections.
        [failure] = build_dataset(photos, output_directory, faulty_tasks, NO_RETRIES)["failed"]
        assert failure["identity"] == IDENTITY_COUNT - 1
        assert read_shard_bytes(output_directory) == previous_shards

    @pytest.mark.parametrize(
        ("fault", "expected_reason"), [(Fault.PROCESS_EXIT, "worker died"), (Fault.UNREADABLE_PHOTOS, "Cannot reach")]
    )
    def test_identical_failures_stop_the_build_early(self, empty_photos, tmp_path, fault, expected_reason):
        expected_error = rf"(?s)3 identities in a row failed in the same way.*{expected_reason}"
        with pytest.raises(agespan.WorkError, match=expected_error):
            build_dataset(empty_photos, tmp_path, FaultyTasks(fault=fault), NO_RETRIES | {"workers": 1})
        status = agespan.status(tmp_path)
        assert status["state"] == "stopped"
        assert status["done"] == 0
        assert "3 identities in a row" in status["error"]

    def test_out_of_memory_reduces_the_batch_size_and_fails_no_identity(self, empty_photos, tmp_path):
        result = build_dataset(empty_photos, tmp_path, FaultyTasks(fault=Fault.OUT_OF_MEMORY), NO_RETRIES)
        assert result["built"] == IDENTITY_COUNT
        assert result["failed"] == []

    @pytest.mark.skipif(os.geteuid() != 0, reason="Only root can mount a small file system")
    def test_build_resumes_after_a_full_disk_at_any_stage(self, empty_photos, expected_shards, tmp_path):
        mount_point = tmp_path / "disk"
        mount_point.mkdir()
        output_directory = mount_point / "out"
        subprocess.run(["mount", "-t", "tmpfs", "-o", "size=4k", "tmpfs", mount_point], check=True)
        try:
            for disk_size in ("100k", "280k"):
                subprocess.run(["mount", "-o", f"remount,size={disk_size}", mount_point], check=True)
                with pytest.raises(agespan.WorkError, match=r"The disk is full .* free some space, and repeat"):
                    build_dataset(empty_photos, output_directory)
            subprocess.run(["mount", "-o", "remount,size=9m", mount_point], check=True)
            assert build_dataset(empty_photos, output_directory)["resumed"] == IDENTITY_COUNT
            assert read_shard_bytes(output_directory) == expected_shards
            assert agespan.audit(output_directory)["ok"]
        finally:
            subprocess.run(["umount", "--lazy", mount_point], check=True)


class Extension(NamedTuple):
    """A dataset of 12 identities, to which a second build added 5."""

    photos: Path
    dataset_directory: Path
    log_path: Path
    """The job log of the second build."""
    result: BuildResult
    previous_entries: list[IdentityEntry]
    rewritten_shard_names: set[str]


@pytest.mark.usefixtures("shared_cluster", "small_shards")
class TestExtendedDataset:
    @pytest.fixture(scope="class")
    @classmethod
    def small_shards(cls):
        with patch.object(sharding, "IDENTITIES_PER_SHARD_BOUNDS", (3, 3)):
            yield

    @pytest.fixture(scope="class")
    @classmethod
    def extension(cls, shared_cluster, small_shards, empty_photos, tmp_path_factory):
        directory = tmp_path_factory.mktemp("extension")
        photos = shutil.copytree(empty_photos, directory / "photos")
        output_directory = directory / "out"
        log_path = directory / "log"
        build_dataset(photos, output_directory)
        previous_entries = read_identities(output_directory)
        modification_times = {path: path.stat().st_mtime_ns for path in output_directory.glob("*/*.tar")}
        write_empty_photos(photos, 5, PHOTOS_PER_IDENTITY, first_index=IDENTITY_COUNT)
        result = build_dataset(photos, output_directory, FakeTasks(log_path=log_path))
        rewritten_names = {path.name for path, time in modification_times.items() if path.stat().st_mtime_ns != time}
        return Extension(photos, output_directory, log_path, result, previous_entries, rewritten_names)

    @pytest.fixture
    def extended_dataset(self, extension, tmp_path):
        """A copy of the dataset, which the test may change."""
        return shutil.copytree(extension.dataset_directory, tmp_path / "out")

    def test_extension_builds_only_the_new_identities(self, extension):
        assert sorted(job.identity for job in read_job_log(extension.log_path)) == list(range(12, 17))
        assert extension.result["resumed"] == IDENTITY_COUNT
        assert read_identities(extension.dataset_directory)[:IDENTITY_COUNT] == extension.previous_entries

    def test_extension_rewrites_only_the_last_shards(self, extension):
        assert extension.rewritten_shard_names == {"train-000002.tar", "validation-000000.tar"}
        shard_names = sorted(path.name for path in extension.dataset_directory.glob("shards/train-*"))
        assert shard_names == [f"train-{index:06d}.tar" for index in range(4)]
        assert agespan.audit(extension.dataset_directory)["ok"]

    def test_without_journals_only_an_identity_without_a_job_record_is_built(self, extension, extended_dataset):
        for state_directory in ("private/outcomes", "private/lots", "private/surveys"):
            shutil.rmtree(extended_dataset / state_directory)
        (extended_dataset / "private/people/000003.json").unlink()
        assert build_dataset(extension.photos, extended_dataset)["built"] == 1
        assert read_shard_bytes(extended_dataset) == read_shard_bytes(extension.dataset_directory)

    def test_setup_error_is_recorded_and_leaves_the_dataset_finished(self, extension, extended_dataset, tmp_path):
        photos = shutil.copytree(extension.photos, tmp_path / "photos")
        write_empty_photos(photos, 1, PHOTOS_PER_IDENTITY, first_index=17)
        with pytest.raises(agespan.WorkError, match="no models"):
            build_dataset(photos, extended_dataset, FaultyTasks(fault=Fault.SETUP_ERROR))
        status = agespan.status(extended_dataset)
        assert status["state"] == "stopped"
        assert "no models" in status["error"]

        shutil.rmtree(extended_dataset / "private")  # The status then comes from the shareable files.
        status = agespan.status(extended_dataset)
        assert status["state"] == "finished"
        assert status["done"] == 17
        assert status["yield"] == 1
