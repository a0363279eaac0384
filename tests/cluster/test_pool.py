"""WorkerPool on an embedded cluster. Job functions are nested, so that Ray pickles them by value."""

import errno
import logging
import os
import signal
import tempfile
import time
from contextlib import closing

import pytest

from agespan import InputError, WorkError
from agespan.cluster import session
from agespan.cluster.capacity import ResourceRequest
from agespan.cluster.pool import WorkerPool
from agespan.cluster.settings import ClusterSettings
from agespan.common import heartbeat


@pytest.fixture(scope="module", autouse=True)
def cluster(tmp_path_factory):
    """A cluster of 4 CPUs and 2 logical GPUs. Starting it also checks that a long TMPDIR works and HOME is restored."""
    home_directory = os.environ["HOME"]
    long_directory = str(tmp_path_factory.mktemp("a-temporary-directory-too-long-for-sockets"))
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TMPDIR", long_directory)
        patch.setattr(tempfile, "tempdir", long_directory)
        with session.start_embedded_cluster(cpu_count=4, gpu_count=2):
            assert os.environ["HOME"] == home_directory
            yield


def run_jobs(function, jobs, *, setup=lambda oom_level: oom_level, gpus=0, max_workers=2, **settings):
    """Return the result of each job on a new pool. By default, an actor's state is its OOM level."""
    with closing(WorkerPool(ResourceRequest(1, gpus), max_workers, ClusterSettings(**settings))) as pool:
        return dict(pool.map_jobs(function, jobs, len(jobs), setup=setup))


@pytest.mark.parametrize(("gpu_share", "expected_devices"), [(1, ["0", "1"]), (0.5, ["0", "0", "1", "1"])])
def test_each_gpu_share_gets_one_persistent_actor(tmp_path, gpu_share, expected_devices):
    def describe_actor(previous_jobs, job):
        """Wait until every actor has a job, and return this actor's device, process id and job count."""
        previous_jobs.append(job)
        (tmp_path / str(os.getpid())).touch()
        while len(list(tmp_path.iterdir())) < len(expected_devices):
            time.sleep(0.05)
        return os.environ["CUDA_VISIBLE_DEVICES"], os.getpid(), len(previous_jobs)

    results = run_jobs(describe_actor, range(20), setup=lambda _: [], gpus=gpu_share, max_workers=None).values()
    assert len(set(results)) == 20
    assert sorted(device for device, _, job_count in results if job_count == 1) == expected_devices


class TestRetries:
    @pytest.fixture(scope="class")
    @classmethod
    def attempt_directory(cls, tmp_path_factory):
        """Has a file for each job, with one byte for each attempt."""
        return tmp_path_factory.mktemp("attempts")

    @pytest.fixture(scope="class")
    @classmethod
    def results(cls, attempt_directory):
        def run_job(_, job):
            attempts_path = attempt_directory / job
            is_first_attempt = not attempts_path.exists()
            with attempts_path.open("a") as file:
                file.write("x")
            if job == "exits" or (job == "exits once" and is_first_attempt):
                os._exit(1)
            if job == "raises WorkError":
                raise WorkError("The input changed.")
            if job == "raises ZeroDivisionError":
                raise ZeroDivisionError
            return "done"

        jobs = ["exits", "exits once", "raises ZeroDivisionError", "raises WorkError", "succeeds"]
        return run_jobs(run_job, jobs, attempts=2)

    @pytest.mark.parametrize(
        ("job", "reason"),
        [
            ("exits", "worker died"),
            ("raises ZeroDivisionError", "ZeroDivisionError"),
            ("raises WorkError", "work refused"),
        ],
    )
    def test_failure_has_reason(self, results, job, reason):
        assert results[job].reason == reason

    def test_job_succeeds_on_retry(self, results):
        assert results["exits once"] == "done"

    def test_failures_do_not_affect_other_jobs(self, results):
        assert results["succeeds"] == "done"

    def test_only_unexpected_failures_are_retried(self, results, attempt_directory):
        attempt_counts = {job: (attempt_directory / job).stat().st_size for job in results}
        assert attempt_counts == {
            "exits": 2,
            "exits once": 2,
            "raises ZeroDivisionError": 2,
            "raises WorkError": 1,
            "succeeds": 1,
        }


class TestOutOfMemory:
    @pytest.fixture(scope="class")
    @classmethod
    def failure_directory(cls, tmp_path_factory):
        """Has a file named `JOB OOM_LEVEL` for each failed attempt."""
        return tmp_path_factory.mktemp("failures")

    @pytest.fixture(scope="class")
    @classmethod
    def results(cls, failure_directory):
        def require_oom_level_two(oom_level, job):
            if oom_level < 2:
                (failure_directory / f"{job} {oom_level}").touch()
                raise RuntimeError("CUDA out of memory. Tried to allocate 2.00 GiB")
            return oom_level

        return run_jobs(require_oom_level_two, ["first", "second"], max_workers=1, attempts=1)

    def test_oom_level_increases_until_job_fits(self, results):
        assert results == {"first": 2, "second": 2}

    @pytest.mark.usefixtures("results")
    def test_oom_level_persists_for_later_jobs(self, failure_directory):
        assert {path.name for path in failure_directory.iterdir()} == {"first 0", "first 1"}

    def test_oom_level_is_restored_after_job_that_never_fits(self):
        def get_oom_level(oom_level, job):
            if job == "oversized":
                raise MemoryError
            return oom_level

        results = run_jobs(get_oom_level, ["oversized", "small"], max_workers=1, attempts=1)
        assert results["oversized"].reason == "out of memory"
        assert results["small"] == 0


class TestTimeouts:
    @pytest.fixture(scope="class")
    @classmethod
    def results(cls, tmp_path_factory):
        marker_path = tmp_path_factory.mktemp("timeouts") / "stopped"

        def run_job(_, job):
            if job == "stops once" and not marker_path.exists():
                marker_path.touch()
                os.kill(os.getpid(), signal.SIGSTOP)
            if job == "hangs":
                time.sleep(1000)
            if job == "slow":
                for _ in range(80):  # 8 s, which exceeds the timeout.
                    time.sleep(0.1)
                    heartbeat.record_progress()
            return "done"

        # Both GPUs are in use, so a retry can start only after an unresponsive actor has released its GPU.
        return run_jobs(run_job, ["stops once", "hangs", "slow"], gpus=1, timeout=6, attempts=2)

    def test_job_of_stopped_process_is_retried(self, results):
        assert results["stops once"] == "done"

    def test_job_without_progress_times_out(self, results):
        assert results["hangs"].reason == "timed out"

    def test_slow_job_with_progress_does_not_time_out(self, results):
        assert results["slow"] == "done"


def test_input_error_in_setup_stops_pool():
    def raise_input_error(_):
        raise InputError("bad model")

    with pytest.raises(InputError, match=r"^bad model$"):
        run_jobs(print, [0], setup=raise_input_error)


def test_full_disk_stops_pool():
    def raise_disk_full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    with pytest.raises(WorkError, match="The disk is full"):
        run_jobs(raise_disk_full, [0])


def test_unsatisfiable_resource_request_times_out():
    with pytest.raises(WorkError, match=r"No worker could start for 1 s .* No node has 1 CPU, 3 GPU"):
        run_jobs(print, [0], gpus=3, wait=1)


def test_failed_batch_is_retried_per_job():
    def compute_reciprocals(jobs):
        """Return each job's reciprocal with the size of its batch."""
        return [(1 / job, len(jobs)) for job in jobs]

    with closing(WorkerPool(ResourceRequest(1), 2, ClusterSettings(attempts=1))) as pool:
        results = dict(pool.map_jobs(compute_reciprocals, [1, 0, 2, 4, 5], job_count=5, jobs_per_call=3))
    assert results.pop(0).reason == "ZeroDivisionError"
    assert results == {1: (1, 1), 2: (0.5, 1), 4: (0.25, 2), 5: (0.2, 2)}


def test_worker_warning_is_logged_once_by_driver(caplog):
    def log_warning(_, job):
        logging.getLogger("agespan.torch_utils").warning("Compilation for %s failed.", "sampling")
        return job

    assert run_jobs(log_warning, range(4)) == {0: 0, 1: 1, 2: 2, 3: 3}
    assert caplog.text.count("Compilation for sampling failed.") == 1
