"""WorkerPool on a cluster of one healthy node and one faulty node. Each test runs a separate driver process."""

import subprocess
import sys
import textwrap
from contextlib import contextmanager
from typing import NamedTuple

import pytest

from tests.support import local_cluster

DRIVER_PROGRAM = '''
import io, logging, os, time
from agespan.cluster import session
from agespan.cluster.capacity import ResourceRequest, wait_for_free_slots
from agespan.cluster.pool import WorkerPool, check_nodes
from agespan.cluster.settings import ClusterSettings

log_buffer = io.StringIO()
logging.basicConfig(handlers=[logging.StreamHandler(), logging.StreamHandler(log_buffer)])

def is_faulty_node():
    return "FAULTY" in os.environ

def raise_on_faulty_node(message="CUDA error"):
    if is_faulty_node():
        raise RuntimeError(message)

def run_pool(stop_text, on_job=lambda oom_level: None, setup=lambda oom_level: oom_level):
    """Print the distinct results, each an OOM level and whether the node is faulty.

    Stop ten jobs after `stop_text` appears in the results or in the log.
    """
    def run_job(oom_level, job):
        on_job(oom_level)
        time.sleep(0.1)
        return oom_level, is_faulty_node()

    pool = WorkerPool(ResourceRequest(1), None, ClusterSettings())
    results = (result for _, result in pool.map_jobs(run_job, range(1500), 1500, setup=setup))
    distinct_results = set()
    while stop_text not in str(distinct_results) + log_buffer.getvalue():
        distinct_results.add(next(results))
    for _ in range(10):
        distinct_results.add(next(results))
    print(sorted(distinct_results))

with session.connect_external_cluster():
'''


class DriverOutput(NamedTuple):
    results: str
    """The last line of standard output."""
    log: str


@pytest.fixture(scope="module")
def cluster():
    with local_cluster.LocalCluster({}) as cluster:
        cluster.add_node()
        cluster.add_node(FAULTY="1")
        yield cluster


def run_driver(cluster, statements):
    """Run `statements` as the body of the `with` block that ends `DRIVER_PROGRAM`."""
    program = DRIVER_PROGRAM + textwrap.indent(textwrap.dedent(statements), "    ")
    command = [sys.executable, "-c", program]
    process = subprocess.run(command, env=cluster.environment, cwd="/", capture_output=True, text=True, timeout=200)
    last_line = process.stdout.strip().rpartition("\n")[2]
    return DriverOutput(last_line, process.stderr)


@contextmanager
def add_node_without_agespan(cluster, module_directory):
    """Run a node on which `import agespan` fails during the block."""
    (module_directory / "agespan.py").write_text("raise ImportError('not installed here')")
    node_process = cluster.add_node(PYTHONPATH=f"{module_directory}:{local_cluster.REPOSITORY_ROOT}")
    try:
        yield
    finally:
        local_cluster.kill_process_tree(node_process)


def test_node_whose_setup_fails_first_is_excluded(cluster):
    statements = """
        def load_slowly(oom_level):
            raise_on_faulty_node()
            time.sleep(2)
            return oom_level

        run_pool("cannot work", setup=load_slowly)
    """
    output = run_driver(cluster, statements)
    assert output.results == "[(0, False)]", output.log
    assert "(127.0.0.1) cannot work: RuntimeError: CUDA error" in output.log


def test_node_that_fails_every_job_is_excluded_after_three_retries(cluster):
    output = run_driver(cluster, "run_pool('in a row', on_job=lambda _: raise_on_faulty_node())")
    assert output.results == "[(0, False)]", output.log
    assert output.log.count("Retrying it") == 3, output.log


def test_oom_level_increases_only_on_affected_node(cluster):
    statements = """
        def require_oom_level_one(oom_level):
            if oom_level < 1:
                raise_on_faulty_node("CUDA out of memory")

        run_pool("True", on_job=require_oom_level_one)
    """
    output = run_driver(cluster, statements)
    assert output.results == "[(0, False), (1, True)]", output.log


def test_wait_for_free_slots_times_out(cluster):
    output = run_driver(cluster, "wait_for_free_slots(ResourceRequest(1), worker_count=3, timeout_seconds=1)")
    assert "leave capacity for 2, after 1 s" in output.log


class TestNodeWithoutAgespan:
    @pytest.fixture(scope="class", autouse=True)
    @classmethod
    def broken_node(cls, cluster, tmp_path_factory):
        with add_node_without_agespan(cluster, tmp_path_factory.mktemp("modules")):
            yield

    def test_check_nodes_names_node(self, cluster):
        output = run_driver(cluster, "check_nodes(lambda: None, ResourceRequest(1), timeout_seconds=60)")
        assert "(127.0.0.1) cannot work: it cannot load agespan" in output.log

    def test_pool_continues_on_other_nodes(self, cluster):
        output = run_driver(cluster, "run_pool('Is agespan installed')")
        assert output.results == "[(0, False), (0, True)]", output.log


def test_pool_raises_if_no_node_can_start_actor(tmp_path):
    with local_cluster.LocalCluster({}) as cluster, add_node_without_agespan(cluster, tmp_path):
        output = run_driver(cluster, "run_pool('never logged')")
    assert "WorkError: Ray cannot start a worker" in output.log
    assert output.log.count("Is agespan installed") == 1, output.log
