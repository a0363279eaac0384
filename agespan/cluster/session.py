"""Connect to a Ray cluster, or start an embedded one that uses only the loopback interface."""

import logging
import os
import secrets
import site
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from unittest.mock import patch

import ray
from ray._common.utils import get_system_memory
from ray._private import ray_constants, services
from ray._private.utils import get_num_cpus

from agespan.common.errors import wrap_input_errors
from agespan.common.signals import preserve_signal_handlers

_EMBEDDED_ENVIRONMENT = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # Despite its name, this binds Linux to loopback too.
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "off",  # Ray posts a report even if usage statistics are disabled.
    "PYTHONUSERBASE": site.getuserbase(),  # Ray runs with a temporary HOME, and still needs the user's packages.
    "RAY_AUTH_TOKEN": secrets.token_hex(32),  # Ray caches the token, so a process can only use one.
}
# A socket's path may have 103 bytes on macOS and 107 on Linux, and Ray appends up to 68.
_MAX_RAY_TMPDIR_BYTES = 35
_OBJECT_STORE_BYTES = 10**8


def has_external_cluster() -> bool:
    """Return whether this process is connected to a cluster, or `RAY_ADDRESS` names one, as in `ray job submit`."""
    return ray.is_initialized() or os.environ.get("RAY_ADDRESS", "local") not in ("", "local")


def get_local_resources() -> dict[str, float]:
    """Return this machine's `CPU` count and `memory` in bytes, within any container limits and CPU affinity."""
    cpu_count = get_num_cpus(override_docker_cpu_warning=True)
    if hasattr(os, "sched_getaffinity"):
        cpu_count = min(cpu_count, len(os.sched_getaffinity(0)))
    return {"CPU": max(cpu_count, 1), "memory": get_system_memory()}


@contextmanager
def connect_external_cluster() -> Iterator[None]:
    """Connect to `RAY_ADDRESS` during the block, or reuse an existing connection and leave it open.

    Raise InputError if the cluster is unreachable.
    """
    if ray.is_initialized():
        yield
        return
    with wrap_input_errors(f"Cannot reach the Ray cluster at {os.environ['RAY_ADDRESS']}"), preserve_signal_handlers():
        ray.init(logging_level=logging.ERROR, log_to_driver=False)
    try:
        yield
    finally:
        with preserve_signal_handlers():
            ray.shutdown()


@contextmanager
def start_embedded_cluster(cpu_count: int, gpu_count: int) -> Iterator[None]:
    """Run Ray on this machine during the block. Its head processes get a temporary HOME, its workers the user's."""
    with tempfile.TemporaryDirectory(prefix="agespan-ray-") as ray_home, _provide_ray_tmpdir() as ray_tmpdir:
        # Without this file in HOME, Ray queries the metadata addresses of three cloud providers.
        Path(ray_home, "ray_bootstrap_config.yaml").write_text("{}")
        # Workers inherit the raylet's environment. A runtime_env would start each of them twice, a second later.
        start_raylet = patch.dict(os.environ, HOME=str(Path.home()))(services.start_raylet)
        try:
            # Ray's subprocesses inherit the environment. This process read it on import, so its constants are patched.
            with (
                patch.dict(os.environ, _EMBEDDED_ENVIRONMENT, HOME=ray_home, RAY_TMPDIR=str(ray_tmpdir)),
                patch.multiple(ray_constants, ENABLE_RAY_CLUSTER=False, RAY_ENABLE_UV_RUN_RUNTIME_ENV=False),
                patch.object(services, "start_raylet", start_raylet),
                preserve_signal_handlers(),
            ):
                ray.init(
                    address="local",
                    num_cpus=cpu_count,
                    num_gpus=gpu_count,
                    include_dashboard=False,
                    object_store_memory=_OBJECT_STORE_BYTES,
                    logging_level=logging.ERROR,
                    log_to_driver=False,
                )
            yield
        finally:
            with preserve_signal_handlers():
                ray.shutdown()


@contextmanager
def _provide_ray_tmpdir() -> Iterator[Path]:
    """Yield the directory for Ray's session files, or a symbolic link to it if its path is too long for sockets."""
    directory = Path(os.environ.get("RAY_TMPDIR") or tempfile.gettempdir()).absolute()
    with wrap_input_errors(f"Cannot create Ray's session files in {directory}. Set RAY_TMPDIR to a writable directory"):
        (directory / "ray").mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=directory / "ray").close()
    if len(bytes(directory)) <= _MAX_RAY_TMPDIR_BYTES:
        yield directory
        return
    with ExitStack() as cleanup:
        with wrap_input_errors(
            f"The path {directory} is too long for Ray's sockets, and cannot be linked from /tmp. "
            f"Set RAY_TMPDIR to a path of at most {_MAX_RAY_TMPDIR_BYTES} bytes"
        ):
            link_directory = cleanup.enter_context(tempfile.TemporaryDirectory(prefix="agespan-", dir="/tmp"))
            link = Path(link_directory, "tmp")
            link.symlink_to(directory)
        yield link
