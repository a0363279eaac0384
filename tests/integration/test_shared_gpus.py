"""Training on a cluster whose logical GPUs other jobs also use. `shared_gpus_driver` runs the scenarios."""

import json
import subprocess
import sys

import pytest

from tests.support import local_cluster
from tests.support.running_builds import make_submit_command

TIMEOUT_SECONDS = 300


@pytest.fixture(scope="module")
def cluster():
    with local_cluster.LocalCluster({}, with_dashboard=True, head_cpus=1, head_gpus=2) as cluster:
        yield cluster


@pytest.fixture(scope="module")
def observations(cluster, tmp_path_factory):
    """The result of `shared_gpus_driver`. Its second node is killed and replaced once distributed training starts."""
    directory = tmp_path_factory.mktemp("shared-gpus")
    log_path = directory / "log"
    node = cluster.add_node(gpus=1)
    command = make_submit_command(cluster, sys.executable, "-m", "tests.support.shared_gpus_driver", directory)
    with (
        log_path.open("w") as log_file,
        local_cluster.start_process(command, env=cluster.environment, stdout=log_file, stderr=log_file) as job,
    ):
        local_cluster.wait_until(lambda: (directory / "started").exists() or job.poll() is not None, TIMEOUT_SECONDS)
        local_cluster.kill_process_tree(node)
        (directory / "killed").touch()
        cluster.add_node(gpus=1)
        assert job.wait(TIMEOUT_SECONDS) == 0, log_path.read_text()
    return json.loads((directory / "observations.json").read_text())


def test_driver_trains_on_the_last_free_gpu_while_it_holds_the_reservation(observations):
    assert observations["one_free"]["result"] == {"in_driver": True, "gpu": True, "free_gpus": 0}


def test_driver_selects_the_gpu_that_ray_assigned(observations):
    assert observations["one_free"]["events"] == ["select GPU 1", "unload models"]


def test_driver_uses_the_cpu_when_its_gpus_are_busy(observations):
    assert observations["none_free"]["driver_has_gpu"] is False


def test_training_waits_when_no_gpu_is_free(observations):
    assert "other jobs leave capacity for 0" in observations["none_free"]["result"]


def test_driver_releases_its_gpu_to_the_workers_and_reserves_it_again(observations):
    assert observations["two_free"]["events"] == ["select GPU 1", "unload models"] * 2


def test_workers_use_every_free_gpu_including_that_of_the_driver(observations):
    result = observations["two_free"]["result"]
    assert result["world_size"] == 2
    assert result["assigned_gpu_count"] == 1


def test_training_restarts_after_the_loss_of_a_node(observations):
    assert observations["two_free"]["result"]["is_restart"]


def test_progress_queue_is_on_the_node_of_the_driver(observations):
    assert observations["two_free"]["result"]["queue_on_driver_node"]


def test_result_is_that_of_rank_zero(observations):
    assert observations["two_free"]["result"]["rank"] == 0


def test_each_warning_of_the_ranks_is_logged_once_by_the_driver(observations):
    assert sorted(observations["warnings"]) == ["Compilation failed", "Rank 0 is slow", "Rank 1 is slow"]


def test_gpu_of_a_job_entrypoint_counts_as_reserved(cluster, tmp_path):
    lines = ["import ray", "from agespan.cluster.gpu_reservation import has_inherited_gpu", "ray.init()"]
    script_path = tmp_path / "job.py"
    script_path.write_text("\n".join([*lines, "assert has_inherited_gpu()"]))
    command = make_submit_command(cluster, sys.executable, script_path, options=["--entrypoint-num-gpus", "1"])
    job = subprocess.run(command, env=cluster.environment, capture_output=True, text=True, timeout=TIMEOUT_SECONDS)
    assert job.returncode == 0, job.stdout + job.stderr
