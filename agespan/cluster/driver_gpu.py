"""The GPU on which a training command's own process aligns, embeds, validates and may train."""

import gc
import logging
import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

import torch

from agespan.cluster import session
from agespan.cluster.gpu_reservation import has_inherited_gpu, reserve_local_gpu

log = logging.getLogger(__name__)


class DriverGpu:
    """On an external cluster, the driver uses a GPU only under a Ray reservation, and otherwise the CPU.

    It never waits for a busy GPU, and releases its own before its training workers ask for theirs.
    """

    def __init__(self, local_gpu_count: int) -> None:
        self.local_gpu_count = local_gpu_count
        self.is_reserved = False
        """Whether it holds a reservation that `release` would return to the cluster."""
        self._is_shared = session.has_external_cluster() and self.local_gpu_count > 0
        self._is_usable: bool | None = None
        self._reservation = ExitStack()
        self._unload_models: Callable[[], None] | None = None

    @contextmanager
    def open_scope(self, unload_models: Callable[[], None] = lambda: None) -> Iterator[None]:
        """Allow `acquire`, and release at the end. `unload_models` drops every model whose device `acquire` chose."""
        with ExitStack() as cleanup:
            if self._is_shared:
                cleanup.enter_context(session.connect_external_cluster())
            cleanup.callback(self._close_scope)
            self._unload_models = unload_models
            yield

    def acquire(self) -> bool:
        """Return whether the driver may use torch's current GPU. The result holds until `release`."""
        if not self._is_shared:
            return self.local_gpu_count > 0
        if self._unload_models is None:
            raise RuntimeError("DriverGpu.acquire was called outside open_scope.")
        if self._is_usable is None:
            self._is_usable = has_inherited_gpu() or self._reserve_gpu()
        return self._is_usable

    def release(self) -> None:
        """Unload the driver's models and end its reservation. The next `acquire` may choose another device."""
        if self._is_usable is None or self._unload_models is None:
            return
        self._is_usable = None
        with self._reservation:
            self.is_reserved = False
            self._unload_models()
            gc.collect()
            torch.cuda.empty_cache()

    def _close_scope(self) -> None:
        self.release()
        self._unload_models = None

    def _reserve_gpu(self) -> bool:
        """Reserve a free GPU on this node and make it current in torch. Return False if there is none."""
        with ExitStack() as reservation:
            gpu_id = reservation.enter_context(reserve_local_gpu())
            visible_ids = self._get_visible_ids()
            if gpu_id not in visible_ids:
                log.info("The driver computes on the CPU, because it cannot reserve a GPU on its node.")
                return False
            torch.cuda.set_device(visible_ids.index(gpu_id))
            self._reservation = reservation.pop_all()
        self.is_reserved = True
        return True

    def _get_visible_ids(self) -> list[str]:
        """Return the id of each GPU, in the order of torch's device indices."""
        if visible_devices := os.environ.get("CUDA_VISIBLE_DEVICES"):
            return [gpu_id.strip() for gpu_id in visible_devices.split(",")][: self.local_gpu_count]
        return [str(index) for index in range(self.local_gpu_count)]
