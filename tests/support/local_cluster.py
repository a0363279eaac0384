"""Run Ray nodes and an S3 server on loopback, each as a real process that a test can kill."""

import json
import os
import random
import secrets
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from itertools import islice
from pathlib import Path
from typing import Any

import psutil

REPOSITORY_ROOT = Path(__file__).parents[2]

_POLL_INTERVAL_SECONDS = 0.05
_S3_ACCESS_KEY = "agespan"
# Above Ray's default worker ports, and below the ports that the kernel assigns to any socket that binds port 0.
_SERVER_PORTS = range(20_000, 32_768)
_HEAD_NODE_ID = "f" * 51 + "00000"  # Ray's `fake_multinode` provider requires this id.
_HEAD_LOG_NAME = "head.log"
_HEAD_NODE_TYPE = "ray.head.default"
# With these settings, Ray detects a killed node within two seconds.
_HEALTH_CHECK_CONFIG = {
    "health_check_initial_delay_ms": 0,
    "health_check_period_ms": 500,
    "health_check_failure_threshold": 3,
}
_AUTOSCALER_VARIABLES = {
    "RAY_FAKE_CLUSTER": "1",
    "AUTOSCALER_UPDATE_INTERVAL_S": "1",
    "RAY_CLOUD_INSTANCE_ID": _HEAD_NODE_ID,
}


def wait_until(condition: Callable[[], Any], timeout_seconds: float = 120) -> Any:
    """Poll `condition`, and return its first truthy result. Raise TimeoutError after `timeout_seconds`."""
    deadline = time.monotonic() + timeout_seconds
    while not (result := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"Waited {timeout_seconds} s for {condition}.")
        time.sleep(_POLL_INTERVAL_SECONDS)
    return result


def list_descendants(process: subprocess.Popen[Any]) -> list[psutil.Process]:
    """Return the descendants of `process`, or an empty list if it has exited."""
    if process.poll() is not None:
        return []
    try:
        return psutil.Process(process.pid).children(recursive=True)
    except psutil.NoSuchProcess:
        return []


def kill_process_tree(process: subprocess.Popen[Any]) -> None:
    """Send SIGKILL to `process` and its descendants, and wait for `process` to exit."""
    descendants = list_descendants(process)
    process.kill()
    for descendant in descendants:
        with suppress(psutil.NoSuchProcess):
            descendant.kill()
    process.wait()


@contextmanager
def start_process(command: Sequence[object], **popen_options: Any) -> Iterator[subprocess.Popen[Any]]:
    """Run `command` during the `with` block, and then kill its process tree."""
    with subprocess.Popen([str(argument) for argument in command], **popen_options) as process:
        try:
            yield process
        finally:
            kill_process_tree(process)


@contextmanager
def start_s3_server(weed_executable: str) -> Iterator[dict[str, str]]:
    """Run SeaweedFS with the buckets `photos` and `datasets`, and yield the environment variables for its clients."""
    services = ("master", "volume", "filer", "s3")
    port_names = [f"{service}.{option}" for service in services for option in ("port", "port.grpc")]
    ports = dict(zip(port_names, find_free_ports(len(port_names)), strict=True))
    endpoint_url = f"http://127.0.0.1:{ports['s3.port']}"
    secret_key = secrets.token_hex(16)
    with tempfile.TemporaryDirectory(prefix="agespan-s3-") as data_directory:
        config_path = Path(data_directory, "s3.json")
        _write_s3_config(config_path, secret_key)
        options = {
            **ports,
            "dir": data_directory,
            "ip": "127.0.0.1",
            "s3.config": config_path,
            "s3.port.iceberg": 0,
            "s3.localSocket": f"{data_directory}/s3",
            "filer.localSocket": f"{data_directory}/filer",
            "volume.max": 64,
            "master.telemetry": "false",
            "master.peers": "none",
            "master.volumeSizeLimitMB": 1000,
        }
        flags = [f"-{name}={value}" for name, value in options.items()]
        command = [weed_executable, "server", "-s3", *flags]
        with start_process(command, cwd=data_directory, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL):
            wait_until(lambda: _is_listening(ports["s3.port"]))
            _create_buckets(endpoint_url, secret_key)
            yield {
                "AWS_ACCESS_KEY_ID": _S3_ACCESS_KEY,
                "AWS_SECRET_ACCESS_KEY": secret_key,
                "AWS_ENDPOINT_URL": endpoint_url,
                "AWS_EC2_METADATA_DISABLED": "true",
            }


def _write_s3_config(path: Path, secret_key: str) -> None:
    """Write a SeaweedFS configuration with one administrator."""
    credentials = {"accessKey": _S3_ACCESS_KEY, "secretKey": secret_key}
    user = {"name": _S3_ACCESS_KEY, "credentials": [credentials], "actions": ["Admin"]}
    path.write_text(json.dumps({"identities": [user]}))


def _create_buckets(endpoint_url: str, secret_key: str) -> None:
    import s3fs

    client = s3fs.S3FileSystem(endpoint_url=endpoint_url, key=_S3_ACCESS_KEY, secret=secret_key)
    client.mkdir("photos")
    client.mkdir("datasets")
    # A new server delays its second write by about 12 seconds, which must not happen during a test.
    for _ in range(2):
        client.pipe_file("datasets/.ready", b"ready")


class LocalCluster(ExitStack):
    """A Ray head with token authentication, and the nodes added to it. Closing the stack kills them all."""

    def __init__(
        self,
        variables: Mapping[str, str],
        *,
        with_dashboard: bool = False,
        node_types: Mapping[str, Any] | None = None,
        head_cpus: int = 0,
        head_gpus: int = 0,
    ) -> None:
        """Start the head, and wait until it is ready. Every node gets the environment `variables`.

        `ray job submit` requires `with_dashboard`. With `node_types`, Ray's autoscaler starts and stops nodes of those
        types as local processes.
        """
        super().__init__()
        with ExitStack() as stack:
            home_name = stack.enter_context(tempfile.TemporaryDirectory(prefix="ray", dir="/tmp"))
            self.home_directory = Path(home_name)
            # Without this file, Ray probes the metadata addresses of cloud providers.
            (self.home_directory / "ray_bootstrap_config.yaml").write_text("{}")
            gcs_port, dashboard_port, agent_port, client_port = find_free_ports(4)
            self.address = f"127.0.0.1:{gcs_port}"
            self.dashboard_url = f"http://127.0.0.1:{dashboard_port}"
            self._variables = {**os.environ, **variables, **_create_ray_variables(self.home_directory)}
            head_options: dict[str, object] = {
                "port": gcs_port,
                "num-cpus": head_cpus,
                "num-gpus": head_gpus,
                "object-store-memory": 10**8,
                "include-dashboard": with_dashboard,
                "dashboard-port": dashboard_port,
                "dashboard-agent-listen-port": agent_port,
                "min-worker-port": 0,
                "max-worker-port": 0,
                "ray-client-server-port": client_port,
                "system-config": json.dumps(_HEALTH_CHECK_CONFIG),
            }
            if node_types:
                config_path = self.home_directory / "autoscaler.json"
                config_path.write_text(json.dumps(_create_autoscaler_config(node_types, self.address)))
                head_options["autoscaling-config"] = config_path
                self._variables |= _AUTOSCALER_VARIABLES
            self.head_process = stack.enter_context(_start_head(head_options, self._variables, self.home_directory))
            self.push(stack.pop_all())

    @property
    def environment(self) -> dict[str, str]:
        """The environment variables that connect a driver or `ray job` to this cluster."""
        return {**self._variables, "RAY_ADDRESS": self.address, "RAY_API_SERVER_ADDRESS": self.dashboard_url}

    def add_node(
        self, cpus: int = 1, gpus: int = 0, *, wait: bool = True, prefix: Sequence[str] = (), **variables: str
    ) -> subprocess.Popen[Any]:
        """Start a node with additional environment `variables`, and return its process.

        `prefix` is a wrapper command. With `wait`, block until the node is ready, or raise RuntimeError if it exits.
        """
        command = [*prefix, sys.executable, "-m", "tests.support.cluster_node", self.address, cpus, gpus]
        node_process = self.enter_context(
            start_process(command, env=self._variables | variables, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL)
        )
        if wait:
            assert node_process.stdout is not None
            node_id = node_process.stdout.readline()
            if not node_id:
                head_log = (self.home_directory / _HEAD_LOG_NAME).read_text()
                raise RuntimeError(f"A Ray node exited before it joined {self.address}. The head's log:\n{head_log}")
        return node_process


def list_actor_processes(node_process: subprocess.Popen[Any]) -> list[psutil.Process]:
    """Return the processes of the build's workers on a node."""
    actor_processes = []
    for process in list_descendants(node_process):
        with suppress(psutil.Error):
            if " ".join(process.cmdline()).startswith("ray::WorkerActor"):
                actor_processes.append(process)
    return actor_processes


def _create_ray_variables(home_directory: Path) -> dict[str, str]:
    """Return environment variables that keep Ray on loopback and in `home_directory`, with a new token."""
    return {
        "HOME": str(home_directory),
        "RAY_TMPDIR": str(home_directory),
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_USAGE_STATS_REPORT_URL": "off",
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": secrets.token_hex(32),
        "PYTHONPATH": str(REPOSITORY_ROOT),
        "PATH": os.pathsep.join((str(Path(sys.executable).parent), os.environ["PATH"])),
    }


@contextmanager
def _start_head(
    options: Mapping[str, object], variables: Mapping[str, str], home_directory: Path
) -> Iterator[subprocess.Popen[Any]]:
    """Run `ray start --head`, and yield its process when it is ready. Raise RuntimeError with its log if it exits."""
    flags = [f"--{name}={value}" for name, value in options.items()]
    command = ["ray", "start", "--head", "--block", *flags]
    log_path = home_directory / _HEAD_LOG_NAME
    address_path = home_directory / "ray/ray_current_cluster"
    with (
        log_path.open("w") as log_file,
        start_process(command, env=variables, cwd=home_directory, stdout=log_file, stderr=log_file) as process,
    ):
        wait_until(lambda: address_path.exists() or process.poll() is not None)
        if process.poll() is not None:
            raise RuntimeError(log_path.read_text())
        yield process


def _create_autoscaler_config(node_types: Mapping[str, Any], address: str) -> dict[str, Any]:
    """Return a Ray cluster configuration whose provider starts nodes of `node_types` as local processes."""
    all_node_types = {_HEAD_NODE_TYPE: {"resources": {"CPU": 0}, "max_workers": 0}, **node_types}
    node_type_defaults = {"node_config": {}, "min_workers": 0}
    command_stages = ("initialization", "setup", "head_setup", "worker_setup", "head_start_ray", "worker_start_ray")
    return {
        "cluster_name": "loopback",
        "provider": {
            "type": "fake_multinode",
            "gcs_address": address,
            "head_node_id": _HEAD_NODE_ID,
            "launch_multiple": True,
            "use_node_id_as_ip": True,
            "disable_node_updaters": True,
            "disable_launch_config_check": True,
        },
        "available_node_types": {name: {**node_type_defaults, **config} for name, config in all_node_types.items()},
        "head_node_type": _HEAD_NODE_TYPE,
        "max_workers": 8,
        "upscaling_speed": 1.0,
        "idle_timeout_minutes": 0.1,
        "auth": {},
        "docker": {},
        "file_mounts": {},
        **{f"{stage}_commands": [] for stage in command_stages},
        "cluster_synced_files": [],
    }


def find_free_ports(port_count: int) -> list[int]:
    """Return distinct loopback ports that are free now, and that the kernel will not assign before a server binds them.

    They are chosen at random, because other test processes choose theirs at the same time.
    """
    candidates = random.SystemRandom().sample(_SERVER_PORTS, len(_SERVER_PORTS))
    return list(islice(filter(_can_bind, candidates), port_count))


def _can_bind(port: int) -> bool:
    with suppress(OSError), socket.create_server(("127.0.0.1", port)):
        return True
    return False


def _is_listening(port: int) -> bool:
    with socket.socket() as client_socket:
        return client_socket.connect_ex(("127.0.0.1", port)) == 0
