"""Commands on a Ray head with two more nodes and an S3 server, submitted with `ray job submit` or run directly."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
import uuid
from contextlib import contextmanager
from pathlib import Path

import pytest

import agespan
from agespan.common.storage.listing import ListingCache
from agespan.common.storage.paths import Url
from tests.support import fake_worker, local_cluster
from tests.support.common import (
    DEMO_MODELS,
    MINIMAL_OVERRIDES,
    REPOSITORY_ROOT,
    read_shard_bytes,
    run_cli,
    upload_directory,
)
from tests.support.running_builds import make_submit_command, wait_for_worker_count

CACHE_NAMES = ("cache-0", "cache-1")  # One for each node.
JOB_SECONDS = 0.7
TIMEOUT_SECONDS = 120


@pytest.fixture(scope="module")
def cluster(s3):
    with local_cluster.LocalCluster(s3, with_dashboard=True) as cluster:
        for cache_name in CACHE_NAMES:
            cluster.add_node(XDG_CACHE_HOME=str(cluster.home_directory / cache_name))
        yield cluster


def run_on_cluster(cluster, command):
    """Run `command` with the variables that connect it to `cluster`, and return the CompletedProcess."""
    return subprocess.run(command, env=cluster.environment, capture_output=True, text=True, timeout=600)


def submit_job(cluster, *arguments, options=()):
    """Run `agespan ARGUMENTS` as a Ray job. The `stdout` of the returned CompletedProcess has the job's log."""
    return run_on_cluster(cluster, make_submit_command(cluster, "agespan", *arguments, options=options))


def make_build_command(photos, output_directory, log_path):
    return fake_worker.make_fake_build_command(JOB_SECONDS, log_path, "build", photos, "--out", output_directory)


@contextmanager
def suspend_process(process):
    """Stop `process` during the `with` block, so that its build cannot finish meanwhile."""
    process.send_signal(signal.SIGSTOP)
    yield
    process.send_signal(signal.SIGCONT)


@pytest.fixture(scope="module")
def submitted_build(cluster, photos):
    """The dataset's URL and the log of a build job whose photos and generator are on S3 too."""
    name = uuid.uuid4().hex
    photos_url = upload_directory(photos, Url(f"s3://photos/{name}"))
    generator_url = upload_directory(Path(DEMO_MODELS.generator.source), Url(f"s3://photos/{name}-generator"))
    dataset_url = Url(f"s3://datasets/{name}")
    flags = fake_worker.to_override_flags(MINIMAL_OVERRIDES | {"models.generator.source": str(generator_url)})
    process = submit_job(cluster, "build", photos_url, "--out", dataset_url, "--recipe", "demo", *flags)
    assert process.returncode == 0, process.stdout + process.stderr
    return dataset_url, process.stdout


@pytest.fixture(scope="module")
def dataset_url(submitted_build):
    url, _ = submitted_build
    return url


def test_job_log_shows_progress(submitted_build):
    _, job_log = submitted_build
    assert re.search(r"^Building people: 8/8, took", job_log, re.MULTILINE)


def test_build_from_s3_to_s3_has_the_shards_of_a_local_build(dataset_url, finished_run):
    run_directory, _ = finished_run
    expected_shards = read_shard_bytes(run_directory / "dataset")
    assert {name: (dataset_url / name).read_bytes() for name in expected_shards} == expected_shards
    assert run_cli("audit", dataset_url).returncode == 0


def test_dataset_info_contains_no_url(dataset_url):
    assert b"s3://" not in (dataset_url / "dataset.json").read_bytes()


@pytest.mark.usefixtures("submitted_build")
@pytest.mark.parametrize("cache_name", CACHE_NAMES)
def test_each_node_caches_one_copy_of_the_generator(cluster, cache_name):
    assert len(list(cluster.home_directory.glob(f"{cache_name}/agespan/*/*/unet"))) == 1


def test_status_is_read_from_s3(dataset_url):
    status = json.loads(run_cli("status", dataset_url, "--json").stdout)
    assert status["state"] == "finished"
    assert status["done"] == 8
    assert status["yield"] == 1
    assert status["gpu_hours"] == 0


def test_documented_webdataset_code_reads_from_s3(dataset_url):
    [code] = re.findall(r"```python\n(.*?)```", (REPOSITORY_ROOT / "docs/cluster.md").read_text(), re.DOTALL)
    assert "agespan" not in code
    script = code.replace("s3://datasets/aged", str(dataset_url))
    output_lines = subprocess.check_output([sys.executable, "-c", script], text=True).splitlines()
    assert len(output_lines) == 4 * 7 * 2  # Training identities × age targets × `sample.keep`.


class TestFinetuneOnTwoNodes:
    @pytest.fixture(scope="class")
    @classmethod
    def run_url(cls, cluster, dataset_url):
        url = Url(f"{dataset_url}-run")
        process = submit_job(cluster, "finetune", dataset_url, "--out", url, "--set", "workers=2")
        assert process.returncode == 0, process.stdout + process.stderr
        return url

    @pytest.fixture
    def report(self, run_url):
        return json.loads((run_url / "report.json").read_bytes())

    def test_losses_equal_those_of_one_machine(self, report, finished_run):
        _, local_result = finished_run
        expected_losses = local_result["finetune"]["training"]["after"]["losses"]
        assert report["training"]["after"]["losses"] == pytest.approx(expected_losses, abs=1e-3)

    def test_checkpoints_are_removed(self, run_url):
        assert [parts for parts in ListingCache().list_files(run_url) if "checkpoints" in parts] == []

    def test_exported_matcher_has_the_reported_eer(self, run_url, report, dataset_url):
        scenarios = agespan.evaluate(dataset_url, matchers=[f"{run_url}/matcher.onnx"])["scenarios"]
        assert scenarios["ori-mod"]["eer"] == report["test"]["scenarios"]["ori-mod"]["after"]["eer"]


def test_output_in_the_temporary_working_directory_of_a_job_is_rejected(cluster, photos, tmp_path):
    (tmp_path / "recipe.yaml").write_text("seed: 1")
    options = ["--working-dir", tmp_path]
    process = submit_job(cluster, "build", photos, "--out", "out", "--recipe", "demo", options=options)
    assert process.returncode == 1
    assert "temporary copy of its working directory" in process.stdout


def test_worker_that_fits_no_node_is_rejected(cluster, photos, tmp_path):
    arguments = ["build", photos, "--out", tmp_path / "out", "--recipe", "demo", "--set", "threads=2"]
    process = run_cli(*arguments, env=cluster.environment)
    assert process.returncode == 2, process.stderr
    assert "A worker needs 2 CPU, and no node has that" in process.stderr


class TestRunningBuild:
    IDENTITY_COUNT = 60

    @pytest.fixture(scope="class")
    @classmethod
    def directory(cls, tmp_path_factory):
        return tmp_path_factory.mktemp("running-build")

    @pytest.fixture(scope="class")
    @classmethod
    def observations(cls, cluster, directory):
        """The status of a running build, and the process of a second build in the same output directory.

        A third node joins the first build, and is killed once it has a worker.
        """
        photos = fake_worker.write_empty_photos(directory / "photos", cls.IDENTITY_COUNT, photos_per_identity=3)
        output_directory = directory / "out"
        command = make_build_command(photos, output_directory, directory / "log")
        with local_cluster.start_process(command, env=cluster.environment) as driver:
            local_cluster.wait_until((output_directory / "private/status.json").exists)
            status = wait_for_worker_count(output_directory, 2)
            with suspend_process(driver):
                second_build = run_on_cluster(cluster, command)
                third_node = cluster.add_node()
            wait_for_worker_count(output_directory, 3)
            assert len(local_cluster.list_actor_processes(third_node)) == 1
            local_cluster.kill_process_tree(third_node)
            wait_for_worker_count(output_directory, 2)
            assert driver.wait(TIMEOUT_SECONDS) == 0
        return status, second_build

    def test_status_shows_the_stage_and_the_remaining_time(self, observations):
        status, _ = observations
        assert status["state"] == "running"
        assert status["stage"] == "Building people"
        assert status["people"] == self.IDENTITY_COUNT
        remaining_count = self.IDENTITY_COUNT - status["done"]
        assert status["seconds_left"] == pytest.approx(remaining_count * JOB_SECONDS / 2, rel=0.5)

    def test_second_build_is_rejected(self, observations):
        _, second_build = observations
        assert second_build.returncode == 2
        assert "Another agespan command" in second_build.stderr

    @pytest.mark.usefixtures("observations")
    def test_loss_of_a_node_repeats_at_most_one_job(self, directory):
        job_count = len(fake_worker.read_job_log(directory / "log"))
        assert self.IDENTITY_COUNT <= job_count <= self.IDENTITY_COUNT + 1
        assert agespan.audit(directory / "out")["ok"]


def add_node_without_directory(cluster, hidden_directory):
    """Start a node in a mount namespace where `hidden_directory` is empty, and return its process."""
    prefix = ["unshare", "--mount", "sh", "-c", 'mount -t tmpfs tmpfs "$0" && exec "$@"', str(hidden_directory)]
    return cluster.add_node(prefix=prefix)


@pytest.mark.skipif(os.geteuid() != 0 or not shutil.which("unshare"), reason="Only root can create a mount namespace")
class TestNodeWithoutSharedStorage:
    @pytest.fixture(scope="class")
    @classmethod
    def hidden_directory(cls, tmp_path_factory):
        return tmp_path_factory.mktemp("hidden")

    @pytest.fixture(scope="class")
    @classmethod
    def shared_photos(cls, tmp_path_factory):
        directory = tmp_path_factory.mktemp("shared") / "photos"
        return fake_worker.write_empty_photos(directory, identity_count=60, photos_per_identity=3)

    @pytest.fixture(scope="class", autouse=True)
    @classmethod
    def first_build(cls, cluster, hidden_directory, shared_photos):
        """The exit status and the stderr of a build in `hidden_directory`, which a node without that directory joins.

        The node stays in the cluster for all tests of the class.
        """
        log_path = shared_photos.parent / "log"
        command = make_build_command(shared_photos, hidden_directory / "first", log_path)
        with local_cluster.start_process(command, env=cluster.environment, stderr=subprocess.PIPE, text=True) as driver:
            local_cluster.wait_until(log_path.exists)
            with suspend_process(driver):
                node = add_node_without_directory(cluster, hidden_directory)
            _, stderr = driver.communicate(timeout=TIMEOUT_SECONDS)
        yield driver.returncode, stderr
        local_cluster.kill_process_tree(node)

    def test_running_build_excludes_the_node(self, first_build, hidden_directory):
        exit_status, stderr = first_build
        assert "It does not see the driver's" in stderr
        assert exit_status == 0
        assert agespan.audit(hidden_directory / "first")["ok"]

    def test_unshared_output_directory_is_rejected(self, cluster, shared_photos, hidden_directory, tmp_path):
        output_directory = hidden_directory / "out"
        process = run_on_cluster(cluster, make_build_command(shared_photos, output_directory, tmp_path / "log"))
        assert process.returncode == 2, process.stderr
        assert f"does not see the driver's {output_directory}" in process.stderr

    def test_unshared_photos_are_rejected(self, cluster, shared_photos, hidden_directory, tmp_path):
        photos = shutil.copytree(shared_photos, hidden_directory / "photos")
        process = run_on_cluster(cluster, make_build_command(photos, tmp_path / "out", tmp_path / "log"))
        assert process.returncode == 2, process.stderr
        assert f"does not see the driver's {photos}" in process.stderr
