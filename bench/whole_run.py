"""A whole `agespan run` with random weights: each stage's time, how busy the GPU is in it, and the peak memory."""

import tempfile
import threading
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple
from unittest.mock import patch

import torch

import agespan
from agespan.cluster.executor import Executor
from agespan.synth.results import BuildResult
from agespan.torch_utils.execution import COMPILED, CUDA_GRAPH
from bench.measurement import GIB, HAS_GPU, FallbackError
from tests.support.substitution import substitute_photos

_POLL_SECONDS = 0.1


@dataclass(frozen=True)
class RunWorkload:
    """The arguments of a run, and the photos that replace its generated images."""

    photo_directory: Path
    replacement_directory: Path
    preset: str
    overrides: Mapping[str, Any]


class _GpuSample(NamedTuple):
    stage: str
    utilization: float
    """The fraction of the time in which a kernel was running, from NVML."""
    used_bytes: int
    """Of all processes, with their CUDA contexts."""


def measure_run(workload: RunWorkload, *, finetune: bool = True) -> dict[str, Any]:
    """Return the stages and the peak memory of `agespan run`, or of `agespan build` if not `finetune`."""
    with (
        tempfile.TemporaryDirectory() as directory,
        substitute_photos(workload.replacement_directory),
        _record_stages() as transitions,
        _sample_gpu(transitions) as samples,
    ):
        build = _run_workload(workload, Path(directory, "out"), finetune=finetune)
        end_time = time.perf_counter()

    stage_seconds = defaultdict[str, float](float)
    end_times = [start_time for _, start_time in transitions[1:]] + [end_time]
    for (stage, start_time), stage_end_time in zip(transitions, end_times, strict=True):
        stage_seconds[stage] += stage_end_time - start_time
    stages = {}
    for stage, seconds in stage_seconds.items():
        utilizations = [sample.utilization for sample in samples if sample.stage == stage]
        stages[stage] = {"seconds": seconds, "busy": fmean(utilizations) if utilizations else None}
    used_bytes = [sample.used_bytes for sample in samples]
    return {
        "identity_count": build["built"],
        "stages": stages,
        "identity_seconds": build["seconds"]["person"],
        "execution": build["execution"],
        "peak_gib": (max(used_bytes) - used_bytes[0]) / GIB if used_bytes else None,
    }


def _run_workload(workload: RunWorkload, output_directory: Path, *, finetune: bool) -> BuildResult:
    """Return the result of the build, or raise FallbackError if any stage left its optimized path."""
    is_compiled = workload.overrides["compile"] == "always"
    photos = workload.photo_directory
    if finetune:
        result = agespan.run(photos, output_directory, recipe=workload.preset, overrides=workload.overrides)
        build = result["build"]
        if is_compiled:
            arms = result["finetune"]["training"].values()
            _check_paths("fine-tuning", [arm.get("execution") or "" for arm in arms], COMPILED)
    else:
        build = agespan.build(photos, output_directory, recipe=workload.preset, overrides=workload.overrides)
    check_build_execution(build, use_gpu=HAS_GPU, is_compiled=is_compiled)
    return build


def check_build_execution(build: BuildResult, *, use_gpu: bool, is_compiled: bool) -> None:
    """Raise unless every identity of `build` succeeded on the optimized path."""
    if build["failed"]:
        raise RuntimeError(f"An identity failed: {build['failed'][0]['reason']}")
    paths_by_stage = build["execution"]
    if use_gpu:
        _check_paths("training", paths_by_stage["training"], CUDA_GRAPH)
        for model in paths_by_stage.keys() - {"training", "sampling"}:
            _check_paths(model, paths_by_stage[model], "cuda")
    if is_compiled:
        _check_paths("sampling", paths_by_stage["sampling"], COMPILED)
        # A partial identity batch is deliberately not compiled.
        if not any(COMPILED in path for path in paths_by_stage["training"]):
            _check_paths("training", paths_by_stage["training"], COMPILED)


def _check_paths(stage: str, paths: Iterable[str], feature: str) -> None:
    for path in paths:
        if feature not in path:
            raise FallbackError(f"{stage} ran as '{path}', not as '{feature}'.")


@contextmanager
def _record_stages() -> Iterator[list[tuple[str, float]]]:
    """Yield a list that receives the name and start time of each stage."""
    transitions = [("Starting", time.perf_counter())]
    start_stage = Executor.start_stage

    def record_stage(executor: Executor, stage: str) -> None:
        transitions.append((stage, time.perf_counter()))
        start_stage(executor, stage)

    with patch.object(Executor, "start_stage", record_stage):
        yield transitions


@contextmanager
def _sample_gpu(transitions: list[tuple[str, float]]) -> Iterator[list[_GpuSample]]:
    """Yield a list that a thread fills with samples of the GPU, each with the last stage in `transitions`."""
    samples: list[_GpuSample] = []
    finished = threading.Event()

    def poll_gpu() -> None:
        while HAS_GPU and not finished.is_set():
            stage, _ = transitions[-1]
            samples.append(_GpuSample(stage, torch.cuda.utilization(0) / 100, torch.cuda.device_memory_used(0)))
            finished.wait(_POLL_SECONDS)

    thread = threading.Thread(target=poll_gpu)
    thread.start()
    try:
        yield samples
    finally:
        finished.set()
        thread.join()
