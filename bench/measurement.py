"""Run each measurement in its own process, so that none inherits another's memory or compiled kernels."""

import gc
import logging
import multiprocessing
import sys
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from itertools import batched
from multiprocessing.connection import Connection

import torch

from agespan.torch_utils import execution
from agespan.torch_utils.devices import get_device

GIB = 2**30
HAS_GPU = torch.cuda.is_available()
DEVICE = get_device(HAS_GPU)

Benchmark = Callable[[Callable[[], None]], dict[str, float]]
"""Warms up, calls its argument, and then returns the seconds of each stage in the steady state."""


@dataclass(frozen=True)
class Measurement:
    warm_up_seconds: float
    stage_seconds: dict[str, float]
    peak_gib: float | None
    """Reserved by torch after the warm-up. None on a CPU."""


class FallbackError(Exception):
    """agespan left its tuned path, so a timing would describe other code."""


class _RaiseOnFallback(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        raise FallbackError(record.getMessage())


def read_clock() -> float:
    """Return the time after the GPU has finished its queued work."""
    if HAS_GPU:
        torch.cuda.synchronize()
    return time.perf_counter()


def describe_machine() -> str:
    hardware = torch.cuda.get_device_name() if HAS_GPU else f"CPU, {torch.get_num_threads()} thread(s)"
    return f"{hardware}, torch {torch.__version__}"


def measure_in_process(
    benchmark: Benchmark, wait_for_exclusive_use: Callable[[], object] = lambda: None
) -> Measurement:
    """Raise FallbackError if compilation or graph capture fails. `wait_for_exclusive_use` follows the warm-up."""
    start_time = read_clock()
    warm_up_seconds = []

    def finish_warm_up() -> None:
        warm_up_seconds.append(read_clock() - start_time)
        gc.collect()
        torch.cuda.empty_cache()
        wait_for_exclusive_use()
        if HAS_GPU:
            torch.cuda.reset_peak_memory_stats()

    handler = _RaiseOnFallback(logging.WARNING)
    execution.log.addHandler(handler)
    try:
        stage_seconds = benchmark(finish_warm_up)
    finally:
        execution.log.removeHandler(handler)
    return Measurement(warm_up_seconds[0], stage_seconds, torch.cuda.max_memory_reserved() / GIB if HAS_GPU else None)


def measure_benchmarks[Key](benchmarks: Mapping[Key, Benchmark], job_count: int) -> dict[Key, Measurement]:
    """Warm up `job_count` benchmarks at once, and time each while the others wait. The result omits any that fail."""
    context = multiprocessing.get_context("spawn")
    measurements = {}
    for keys in batched(benchmarks, job_count):
        children = {}
        for key in keys:
            connection, child_connection = context.Pipe()
            process = context.Process(target=_serve_benchmark, args=(benchmarks[key], child_connection), name=str(key))
            process.start()
            child_connection.close()  # Otherwise a dead child would never close the pipe.
            children[key] = process, connection
        ready_keys = [key for key, (_, connection) in children.items() if _receive_message(connection)]
        for key, (process, connection) in children.items():
            if key in ready_keys:
                connection.send("start")
                if isinstance(measurement := _receive_message(connection), Measurement):
                    print(f"{key}: {measurement}", file=sys.stderr, flush=True)
                    measurements[key] = measurement
            process.join()
    return measurements


def _receive_message(connection: Connection) -> object:
    try:
        return connection.recv()
    except EOFError:  # The child has printed its traceback.
        return None


def _serve_benchmark(benchmark: Benchmark, connection: Connection) -> None:
    def wait_for_exclusive_use() -> None:
        connection.send("ready")
        connection.recv()

    multiprocessing.set_start_method("fork", force=True)  # The peers' data loaders cannot be pickled.
    connection.send(measure_in_process(benchmark, wait_for_exclusive_use))
