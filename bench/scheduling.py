"""The overhead of a build: the utilization of many workers, and the driver's cost for very many identities.

    python -m bench.scheduling busy [--workers 32] [--seconds 10] [--people 640]
    python -m bench.scheduling many [--people 100000] [--photos 10]

Both run the real `agespan build` on this machine, with the workers of `tests.support.fake_worker`.
"""

import argparse
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil

from tests.support import fake_worker, local_cluster

_POLL_SECONDS = 0.05
_DEFAULT_JOBS_PER_WORKER = 20
_DEFAULT_LARGE_IDENTITY_COUNT = 100_000


class DriverRun(NamedTuple):
    """One process of a build's driver."""

    start_time: float
    end_time: float
    peak_rss_bytes: int


def measure_worker_utilization(directory: Path, worker_count: int, job_seconds: float, identity_count: int) -> None:
    """Print the fraction of the time in which workers run jobs, until the last job starts."""
    photos = fake_worker.write_empty_photos(directory / "photos", identity_count, 3)
    log_path = directory / "log"
    arguments = ["build", photos, "--out", directory / "out", "--set", f"workers={worker_count}"]
    _run_driver(fake_worker.make_fake_build_command(job_seconds, log_path, *arguments))
    jobs = fake_worker.read_job_log(log_path)
    start_times = [start_time for _, start_time, _ in jobs]
    last_start_time = max(start_times)
    busy_seconds = sum(min(end_time, last_start_time) - start_time for _, start_time, end_time in jobs)
    utilization = busy_seconds / worker_count / (last_start_time - min(start_times))
    print(f"{worker_count} workers were {utilization:.2%} busy from the first job to an empty queue.")


def measure_driver_overhead(directory: Path, identity_count: int, photos_per_identity: int) -> None:
    """Print the driver's time and memory, for a build that is killed halfway through its jobs and then resumed."""
    photos = fake_worker.write_empty_photos(directory / "photos", identity_count, photos_per_identity)
    log_path = directory / "log"
    command = fake_worker.make_fake_build_command(0, log_path, "build", photos, "--out", directory / "out")
    killed = _run_driver(command, kill_trigger=directory / f"out/private/people/{identity_count // 2:06d}.json")
    resumed = _run_driver(command)

    start_times = [start_time for _, start_time, _ in fake_worker.read_job_log(log_path)]
    first_job_time = min(start_times)
    last_job_time = max(start_times)
    first_resumed_job_time = min(start_time for start_time in start_times if start_time > resumed.start_time)
    stage_seconds = {
        "listing and face detection": first_job_time - killed.start_time,
        "identity jobs": (killed.end_time - first_job_time) + (last_job_time - first_resumed_job_time),
        "shards, manifest and report": resumed.end_time - last_job_time,
    }
    stage_seconds["total"] = sum(stage_seconds.values())
    for stage, seconds in stage_seconds.items():
        print(f"{stage}: {1000 * seconds / identity_count:.2f} ms per identity")
    print(f"The driver's peak memory: {max(killed.peak_rss_bytes, resumed.peak_rss_bytes) / 2**30:.2f} GiB")
    print(f"From repeating the command to the first new job: {first_resumed_job_time - resumed.start_time:.1f} s")
    print(f"Jobs run twice: {len(start_times) - identity_count}")


def _run_driver(command: list[str], kill_trigger: Path | None = None) -> DriverRun:
    """Run `command` to its end, or kill it when the file `kill_trigger` appears."""
    start_time = time.time()
    peak_rss_bytes = 0
    with local_cluster.start_process(command, cwd=local_cluster.REPOSITORY_ROOT, stdout=sys.stderr) as driver:
        while driver.poll() is None and not (kill_trigger and kill_trigger.exists()):
            with suppress(psutil.NoSuchProcess):
                peak_rss_bytes = max(peak_rss_bytes, psutil.Process(driver.pid).memory_info().rss)
            time.sleep(_POLL_SECONDS)
        if driver.returncode:
            raise SystemExit("The build failed.")
    return DriverRun(start_time, time.time(), peak_rss_bytes)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("measure", choices=["busy", "many"])
    parser.add_argument("--people", type=int, help="the number of identities")
    parser.add_argument("--photos", type=int, default=10, help="the number of photos of each identity")
    parser.add_argument("--workers", type=int, default=32)
    parser.add_argument("--seconds", type=float, default=10, help="the duration of each job")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        if options.measure == "busy":
            identity_count = options.people or _DEFAULT_JOBS_PER_WORKER * options.workers
            measure_worker_utilization(Path(directory), options.workers, options.seconds, identity_count)
        else:
            measure_driver_overhead(Path(directory), options.people or _DEFAULT_LARGE_IDENTITY_COUNT, options.photos)


if __name__ == "__main__":
    main()
