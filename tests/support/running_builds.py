"""Submit commands to a `LocalCluster`, and observe a build that runs in another process."""

import agespan
from tests.support.local_cluster import wait_until


def make_submit_command(cluster, *entrypoint, options=()):
    """Return the `ray job submit` command line, with `options`, that runs the command `entrypoint` on `cluster`."""
    return ["ray", "job", "submit", "--address", cluster.dashboard_url, *options, "--", *map(str, entrypoint)]


def wait_for_worker_count(dataset_directory, expected_count):
    """Wait until the build has `expected_count` workers and at least one finished identity, and return its status."""

    def read_matching_status():
        status = agespan.status(dataset_directory)
        if status["workers"] == expected_count and status["done"]:
            return status
        return None

    return wait_until(read_matching_status)
