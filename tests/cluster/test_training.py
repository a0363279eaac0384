"""Two Ray Train workers on an embedded cluster. Training loops are nested, so that Ray pickles them by value."""

import os
import signal
from typing import NamedTuple

import psutil
import pytest
import torch
from torch import distributed

from agespan import WorkError
from agespan.cluster import session
from agespan.cluster.training import run_distributed_training
from agespan.config.finetune import FinetuneSettings
from agespan.manifests.dataset import Dataset
from agespan.manifests.face_set import FaceSet
from agespan.manifests.shard_index import ShardIndex
from agespan.recfinetune.train import MatcherTrainingJob, train_matcher
from agespan.torch_utils.checkpoints import CheckpointStore
from tests.support.common import DEMO_MODELS

STEP_COUNT = 9
KILL_STEP = 5


class RestartedRun(NamedTuple):
    reported_steps: list[int]
    """The steps of the uninterrupted reference job, followed by those of the restarted job."""
    reference_checkpoints: CheckpointStore
    restarted_checkpoints: CheckpointStore


class FailedRun(NamedTuple):
    reports: list[dict]
    """What rank 0 yielded, which is one item for each attempt."""
    error: WorkError


@pytest.fixture(scope="module", autouse=True)
def cluster():
    with session.start_embedded_cluster(cpu_count=2, gpu_count=0):
        yield


def run_two_ranks(loop, directory, reports):
    """Run `loop`, and append what rank 0 yields to `reports`."""
    run_distributed_training(
        loop, reports.extend, directory, worker_count=2, cpus_per_worker=1, gpu=False, timeout_seconds=60
    )


@pytest.fixture(scope="module")
def restarted_run(finished_run, tmp_path_factory):
    """Two identical jobs, of which the second loses rank 1 to SIGKILL after `KILL_STEP`."""
    run_directory, _ = finished_run
    train_faces = FaceSet.from_dataset(Dataset(run_directory / "dataset")).select_split("train")
    rows = [row for row in train_faces.rows if row.shard]
    settings = FinetuneSettings(steps=STEP_COUNT, batch=7, learning_rate=1e-3, loss="adaface", classes=1)
    directory = tmp_path_factory.mktemp("restarted")
    marker_path = directory / "killed"

    def create_job(name):
        return MatcherTrainingJob(DEMO_MODELS.matcher, ShardIndex(rows), settings, 0, CheckpointStore(directory / name))

    reference_job = create_job("reference")
    restarted_job = create_job("restarted")

    def train_and_kill_once():
        yield from train_matcher(reference_job)  # Both jobs share the workers, which are slow to start.
        for step in train_matcher(restarted_job):
            yield step
            if step == KILL_STEP and distributed.get_rank() == 1 and not marker_path.exists():
                marker_path.touch()
                os.kill(os.getpid(), signal.SIGKILL)

    reported_steps = []
    run_two_ranks(train_and_kill_once, directory, reported_steps)
    return RestartedRun(reported_steps, reference_job.checkpoints, restarted_job.checkpoints)


def test_each_step_is_reported_once(restarted_run):
    assert restarted_run.reported_steps[:STEP_COUNT] == list(range(1, STEP_COUNT + 1))


def test_restart_resumes_from_last_checkpoint(restarted_run):
    # Rank 0 may be stopped before or after it reports `KILL_STEP`. The last checkpoint is that of step 3.
    assert restarted_run.reported_steps[-7:] in ([5, 4, 5, 6, 7, 8, 9], [4, 4, 5, 6, 7, 8, 9])


def test_restart_does_not_change_losses(restarted_run):
    assert restarted_run.restarted_checkpoints.load_losses() == restarted_run.reference_checkpoints.load_losses()


def test_restart_does_not_change_weights(restarted_run):
    actual = restarted_run.restarted_checkpoints.load_weights(STEP_COUNT)
    expected = restarted_run.reference_checkpoints.load_weights(STEP_COUNT)
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


@pytest.fixture(scope="module")
def failed_run(tmp_path_factory):
    """A run in which rank 1 raises WorkError while rank 0 waits for it in a collective."""

    def report_and_fail():
        connections = psutil.Process().net_connections()
        addresses = [connection.laddr for connection in connections if connection.status == "LISTEN"]
        yield {
            "listening_ips": {address.ip.removeprefix("::ffff:") for address in addresses},
            "home_directory": os.environ["HOME"],
        }
        distributed.barrier()
        if distributed.get_rank() == 1:
            raise WorkError("not finite")
        distributed.barrier()

    reports = []
    with pytest.raises(WorkError) as raised:
        run_two_ranks(report_and_fail, tmp_path_factory.mktemp("failed"), reports)
    return FailedRun(reports, raised.value)


def test_error_on_one_rank_reaches_driver(failed_run):
    assert str(failed_run.error) == "not finite"


def test_work_error_is_not_retried(failed_run):
    assert len(failed_run.reports) == 1


def test_workers_listen_only_on_loopback(failed_run):
    assert failed_run.reports[0]["listening_ips"] == {"127.0.0.1"}


def test_embedded_workers_have_home_directory_of_user(failed_run):
    assert failed_run.reports[0]["home_directory"] == os.environ["HOME"]
