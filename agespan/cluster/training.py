"""Run one loop on several Ray Train workers that form a torch process group."""

import ipaddress
import logging
import math
import os
import signal
import socket
import threading
import uuid
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import pyarrow.fs
import ray
import ray.train
from ray.train.backend import Backend
from ray.train.collective import broadcast_from_rank_zero
from ray.train.torch import TorchConfig, TorchTrainer
from torch import distributed

from agespan.cluster.training_events import EventSender, receive_events
from agespan.common.errors import InputError, WorkError
from agespan.common.generators import consume_generator
from agespan.common.storage.files import remove_tree
from agespan.common.storage.paths import StoragePath, Url

_GPU_BACKEND = "nccl"
_MAX_RESTARTS = 3
_WORKER_START_TIMEOUT_SECONDS = 60  # Ray Train counts a controller failure if its workers take longer to start.
_LOOPBACK_INTERFACE_INDEX = 1


class _NoRendezvousBackend(Backend):
    """A backend that creates no process group. `_init_process_group` creates it instead."""

    share_cuda_visible_devices = True


class _FileStoreTorchConfig(TorchConfig):
    """Disables Ray Train's TCP rendezvous, which listens on every interface without authentication."""

    @property
    def backend_cls(self) -> type[Backend]:
        return _NoRendezvousBackend


def run_distributed_training[Item](
    loop: Callable[[], Iterator[Item]],
    on_progress: Callable[[Iterator[Item]], None],
    directory: StoragePath,
    *,
    worker_count: int,
    cpus_per_worker: int,
    gpu: bool,
    timeout_seconds: float,
) -> Any:
    """Run the generator `loop` on every rank. Pass what rank 0 yields to `on_progress`, and return its result.

    An InputError or WorkError on any rank stops all ranks and is raised here. After any other failure, all ranks
    start `loop` again, so it must resume. A restart waits about `timeout_seconds` for resources.

    Every node must see `directory`. If it is a URL, the ranks use Ray Train's rendezvous instead of a FileStore.
    """
    scratch_directory = directory / f"ray-{uuid.uuid4().hex}"
    store_directory = scratch_directory if isinstance(scratch_directory, Path) else None
    backend = _GPU_BACKEND if gpu else "gloo"
    scaling_config = ray.train.ScalingConfig(
        num_workers=worker_count, use_gpu=gpu, resources_per_worker={"CPU": cpus_per_worker}
    )
    failure_limits: dict[str, Any] = {
        "max_failures": 0,  # Ray Train would restart after every type of error, so `_fit_with_restarts` decides.
        "controller_failure_limit": math.ceil(timeout_seconds / _WORKER_START_TIMEOUT_SECONDS),
    }
    with ExitStack() as cleanup:
        cleanup.callback(remove_tree, scratch_directory)
        storage_options = _prepare_run_storage(scratch_directory)
        sender = cleanup.enter_context(receive_events(on_progress))
        cleanup.enter_context(_isolate_ray_train())

        def create_trainer() -> TorchTrainer:
            return TorchTrainer(
                partial(_run_rank, loop, sender, store_directory, backend),
                torch_config=_FileStoreTorchConfig() if store_directory else TorchConfig(backend),
                scaling_config=scaling_config,
                run_config=ray.train.RunConfig(
                    name=uuid.uuid4().hex,  # Ray Train would resume an earlier run of the same name.
                    failure_config=ray.train.FailureConfig(**failure_limits),
                    **storage_options,
                ),
            )

        return _fit_with_restarts(create_trainer)


def _fit_with_restarts(create_trainer: Callable[[], TorchTrainer]) -> Any:
    """Fit a new trainer, and return its result. Restart up to `_MAX_RESTARTS` times after a worker fails."""
    restart_count = 0
    while True:
        try:
            result: Any = create_trainer().fit()  # Its annotation is the `Result` of Ray Train's previous API.
            return result.return_value
        except ray.train.TrainingFailedError as error:
            rank_errors = error.worker_failures if isinstance(error, ray.train.WorkerGroupError) else {}
            for rank_error in rank_errors.values():
                if isinstance(rank_error, InputError | WorkError):  # A restart would only repeat it.
                    raise rank_error from None
            if not rank_errors or restart_count == _MAX_RESTARTS:
                raise WorkError(f"Training keeps failing. Repeat the command to resume.\n{error}") from None
        except SystemExit:  # Ray Train handles SIGINT by exiting with status 0.
            raise KeyboardInterrupt from None
        restart_count += 1


def _prepare_run_storage(directory: StoragePath) -> dict[str, Any]:
    """Create `directory` if it is local, and return the keyword arguments that make a `RunConfig` use it."""
    if not isinstance(directory, Url):
        directory.mkdir(parents=True)
        return {"storage_path": str(directory)}
    with directory.open_filesystem() as (filesystem, path):
        arrow_filesystem = pyarrow.fs.PyFileSystem(pyarrow.fs.FSSpecHandler(filesystem))
        return {"storage_path": path, "storage_filesystem": arrow_filesystem}


def _init_process_group(store_directory: Path, backend: str) -> None:
    """Join the torch process group through a new FileStore in `store_directory`. Every rank must call this."""
    context = ray.train.get_context()
    store_path = store_directory / broadcast_from_rank_zero(uuid.uuid4().hex)
    if ipaddress.ip_address(ray.util.get_node_ip_address()).is_loopback:
        interface_name = socket.if_indextoname(_LOOPBACK_INTERFACE_INDEX)
        os.environ["GLOO_SOCKET_IFNAME"] = interface_name
        os.environ["NCCL_SOCKET_IFNAME"] = interface_name
    world_size = context.get_world_size()
    store = distributed.FileStore(str(store_path), world_size)  # type: ignore[attr-defined]
    distributed.init_process_group(backend, store=store, rank=context.get_world_rank(), world_size=world_size)


def _run_rank(
    loop: Callable[[], Iterator[Any]], sender: EventSender, store_directory: Path | None, backend: str
) -> Any:
    """Run `loop` on this worker, and return its result. Without `store_directory`, Ray Train joins the process group.

    An error must propagate: Ray Train then stops the other ranks, which may be blocked in a collective.
    """

    def report_progress(items: Iterator[Any]) -> None:
        for item in items:
            if distributed.get_rank() == 0:
                sender.send_progress(item)

    if store_directory:
        _init_process_group(store_directory, backend)
    with sender.forward_warnings():
        result = consume_generator(loop(), report_progress)
    if store_directory:
        distributed.destroy_process_group()
    return result


@contextmanager
def _isolate_ray_train() -> Iterator[None]:
    """Silence Ray Train's logger during the block, and then restore the SIGINT handler that Ray Train replaces."""

    def reject_record(record: logging.LogRecord) -> bool:
        return False

    sigint_handler = signal.getsignal(signal.SIGINT)
    train_logger = logging.getLogger("ray.train")
    train_logger.addFilter(reject_record)
    try:
        yield
    finally:
        train_logger.removeFilter(reject_record)
        if threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGINT, sigint_handler)
