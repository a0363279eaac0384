"""Kill actors, nodes and the driver at random times, and compare each resumed dataset with an uninterrupted one.

    python -m bench.faults [--kills 100] [--real 10] [--seed 0]

It runs two Ray nodes and a head, and SeaweedFS if `weed` is on PATH. Each round is one build, on a path or on S3.
"""

import argparse
import json
import os
import random
import shutil
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import psutil

from agespan.common.storage.paths import StoragePath, Url
from agespan.demo_data.faces import write_photos
from agespan.manifests.audit.files import audit_dataset_files
from agespan.manifests.dataset import Dataset
from tests.support import fake_worker, local_cluster

KILL_TARGETS = ("actor", "node", "driver")
# The stages in order, each with its relative probability of a kill.
_STAGE_WEIGHTS = {
    "Reading photos": 1,
    "Regularization set": 1,
    "Building people": 2,
    "Packing shards": 2,
    "Writing the manifest": 1,
}
_STAGES = list(_STAGE_WEIGHTS)
_MAX_KILLS_PER_ROUND = 5
_POLL_SECONDS = 0.05
_TIMEOUT_SECONDS = 600

_IDENTITY_COUNT = 120
_FAKE_JOB_SECONDS = 0.05
_FAKE_BUILD_OVERRIDES = {"sample.keep": 40}  # It gives several shards, whose writing lasts long enough for a kill.
_REAL_BUILD_OVERRIDES = {
    "regularization.per_group": 2,
    "personalize.steps": 8,
    "sample.steps": 6,
    "limits.similarity": -1,
}

type CommandFactory = Callable[[StoragePath, Path], list[str]]
"""Returns the command line of a build into a directory, which may log its jobs to a file."""


class KillEvent(NamedTuple):
    """One injected fault."""

    target: str
    stage: str
    """The last one in the driver's log."""
    real_models: bool
    storage: str


@dataclass(frozen=True)
class _DriverProcess:
    """A running build, whose stage is read from its log."""

    process: subprocess.Popen[Any]
    log_path: Path

    @property
    def is_running(self) -> bool:
        return self.process.poll() is None

    def read_stage(self) -> str:
        lines = reversed(self.log_path.read_text().splitlines())
        return next((stage for line in lines for stage in _STAGES if line.startswith(stage)), "Starting")

    def wait_for_stage(self, stage: str) -> bool:
        """Wait for `stage` or a later one, and return False if the build ends first."""
        accepted_stages = _STAGES[_STAGES.index(stage) :]
        local_cluster.wait_until(lambda: self.read_stage() in accepted_stages or not self.is_running, _TIMEOUT_SECONDS)
        return self.is_running

    def time_stages(self) -> dict[str, float]:
        """Let the build finish, and return the seconds of each stage."""
        poll_counts = Counter[str]()
        while self.is_running:
            time.sleep(_POLL_SECONDS)
            poll_counts[self.read_stage()] += 1
        self.wait_for_success()
        return {stage: count * _POLL_SECONDS for stage, count in poll_counts.items()}

    def wait_for_success(self) -> None:
        if self.process.wait(_TIMEOUT_SECONDS):
            raise RuntimeError(f"A build failed:\n{self.log_path.read_text()}")


class FaultInjector:
    """Runs builds on a cluster of two nodes, kills their processes, and records the results."""

    def __init__(
        self, cluster: local_cluster.LocalCluster, log_directory: Path, output_roots: list[StoragePath], seed: int
    ) -> None:
        self._cluster = cluster
        self._log_directory = log_directory
        self._output_roots = output_roots
        self._rng = random.Random(seed)
        self._nodes = [cluster.add_node(), cluster.add_node()]
        self._round_count = 0
        self.kill_events: list[KillEvent] = []
        self.mismatched_datasets: list[str] = []
        self.repeated_job_count = 0

    def run_rounds(self, make_command: CommandFactory, kill_count: int, *, real_models: bool) -> None:
        """Build once without faults, and then in rounds with faults until `kill_count` processes were killed."""
        reference_directory = self._allocate_output_directory()
        with self._start_driver(make_command(reference_directory, self._log_directory / "reference.log")) as driver:
            stage_seconds = driver.time_stages()
        expected_hashes = _read_hashes(reference_directory)

        total_kill_count = len(self.kill_events) + kill_count
        while len(self.kill_events) < total_kill_count:
            directory = self._allocate_output_directory()
            job_log_path = self._log_directory / f"{self._round_count}.log"
            round_kill_count = min(total_kill_count - len(self.kill_events), _MAX_KILLS_PER_ROUND)
            self._run_round(
                make_command(directory, job_log_path),
                self._sample_kill_stages(stage_seconds, round_kill_count),
                stage_seconds,
                real_models=real_models,
                storage="s3" if isinstance(directory, Url) else "path",
            )
            job_counts = Counter(identity for identity, *_ in fake_worker.read_job_log(job_log_path))
            self.repeated_job_count += job_counts.total() - len(job_counts)
            has_other_hashes = _read_hashes(directory) != expected_hashes
            if has_other_hashes or audit_dataset_files(Dataset(directory), read_all_shards=True):
                self.mismatched_datasets.append(str(directory))
            print(f"{len(self.kill_events)} kills, {len(self.mismatched_datasets)} datasets differ", file=sys.stderr)

    def _sample_kill_stages(self, stage_seconds: Mapping[str, float], kill_count: int) -> list[str]:
        """Return the stage of each kill in order, from the stages that the build has."""
        stages = [stage for stage in _STAGES if stage in stage_seconds]
        weights = [_STAGE_WEIGHTS[stage] for stage in stages]
        return sorted(self._rng.choices(stages, weights, k=kill_count), key=_STAGES.index)

    def _run_round(
        self,
        command: list[str],
        kill_stages: list[str],
        stage_seconds: Mapping[str, float],
        *,
        real_models: bool,
        storage: str,
    ) -> None:
        """Finish one build, with a kill partway into each of `kill_stages`. A killed driver is started again."""
        while True:
            with self._start_driver(command) as driver:
                while kill_stages:
                    stage = kill_stages.pop(0)
                    if not driver.wait_for_stage(stage):
                        kill_stages.clear()
                        continue
                    time.sleep(self._rng.uniform(0, stage_seconds[stage] / (2 + kill_stages.count(stage))))
                    target = KILL_TARGETS[len(self.kill_events) % len(KILL_TARGETS)]
                    event = KillEvent(target, driver.read_stage(), real_models, storage)
                    if driver.is_running and self._kill_target(target, driver):
                        self.kill_events.append(event)
                        if target == "driver":
                            break
                else:
                    driver.wait_for_success()
                    return

    def _kill_target(self, target: str, driver: _DriverProcess) -> bool:
        """Kill a process of the kind `target`, and return False if there is none. A killed node is replaced."""
        if target == "driver":
            local_cluster.kill_process_tree(driver.process)
            return True
        busy_nodes = [node for node in self._nodes if local_cluster.list_actor_processes(node)]
        if not busy_nodes:
            return False
        node = self._rng.choice(busy_nodes)
        if target == "node":
            local_cluster.kill_process_tree(node)
            self._nodes[self._nodes.index(node)] = self._cluster.add_node(wait=False)
            return True
        with suppress(psutil.NoSuchProcess, IndexError):  # The actor may have ended meanwhile.
            local_cluster.list_actor_processes(node)[0].kill()
            return True
        return False

    def _allocate_output_directory(self) -> StoragePath:
        """Return a new directory, on each kind of storage in turn."""
        self._round_count += 1
        return self._output_roots[self._round_count % len(self._output_roots)] / f"round-{self._round_count}"

    @contextmanager
    def _start_driver(self, command: list[str]) -> Iterator[_DriverProcess]:
        log_path = self._log_directory / "driver.log"
        with (
            log_path.open("w") as log,
            local_cluster.start_process(command, env=self._cluster.environment, stdout=log, stderr=log) as process,
        ):
            yield _DriverProcess(process, log_path)


def run_fault_injection(
    kill_count: int,
    real_model_kill_count: int,
    seed: int,
    *,
    identity_count: int = _IDENTITY_COUNT,
    s3_environment: Mapping[str, str] = {},
) -> FaultInjector:
    """Inject `kill_count` faults: `real_model_kill_count` with the demo's models, and the others with fake workers.

    With `s3_environment`, the variables that address a server, every second build is on S3.
    """
    with tempfile.TemporaryDirectory() as name, local_cluster.LocalCluster(s3_environment) as cluster:
        directory = Path(name)
        output_roots: list[StoragePath] = [directory]
        if s3_environment:
            output_roots.append(Url(f"s3://datasets/{directory.name}"))
        injector = FaultInjector(cluster, directory, output_roots, seed)
        empty_photos = fake_worker.write_empty_photos(directory / "empty-photos", identity_count, 3)
        drawings = directory / "drawings"

        def make_fake_command(output_directory: StoragePath, job_log_path: Path) -> list[str]:
            arguments = ["build", empty_photos, "--out", output_directory]
            command = fake_worker.make_fake_build_command(_FAKE_JOB_SECONDS, job_log_path, *arguments)
            return command + fake_worker.to_override_flags(_FAKE_BUILD_OVERRIDES)

        def make_real_command(output_directory: StoragePath, _: Path) -> list[str]:
            arguments = ["build", str(drawings), "--out", str(output_directory), "--recipe", "demo"]
            return [sys.executable, "-m", "agespan", *arguments, *fake_worker.to_override_flags(_REAL_BUILD_OVERRIDES)]

        injector.run_rounds(make_fake_command, kill_count - real_model_kill_count, real_models=False)
        if real_model_kill_count:
            write_photos(drawings, identity_count=10, photos_per_identity=4, seed=0)
            injector.run_rounds(make_real_command, real_model_kill_count, real_models=True)
        return injector


def _read_hashes(directory: StoragePath) -> dict[str, str | None]:
    info = Dataset(directory).read_info()
    return {"manifest": info.manifest_sha256, **{path: shard.sha256 for path, shard in info.shards.items()}}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--kills", type=int, default=100)
    parser.add_argument("--real", type=int, default=10, help="how many of the kills are in builds with real models")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    with ExitStack() as cleanup:
        weed_path = shutil.which("weed")
        s3_environment = cleanup.enter_context(local_cluster.start_s3_server(weed_path)) if weed_path else {}
        os.environ.update(s3_environment)
        injector = run_fault_injection(options.kills, options.real, options.seed, s3_environment=s3_environment)
    events = injector.kill_events
    summary = {
        "kills": len(events),
        **{field: Counter(str(getattr(event, field)) for event in events) for field in KillEvent._fields},
        "jobs_repeated": injector.repeated_job_count,
        "mismatches": injector.mismatched_datasets,
    }
    print(json.dumps(summary, indent=2))
    sys.exit(1 if injector.mismatched_datasets else 0)


if __name__ == "__main__":
    main()
