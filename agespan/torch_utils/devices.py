"""Get the torch device of a process, and diagnose a GPU that torch cannot use."""

import re
import warnings
from functools import cache

import torch

from agespan.common.errors import InputError

GPU_DEVICE_TYPE = "cuda"
_MIN_DRIVER_VERSION_BY_CUDA_VERSION = {"12": 525, "13": 580}


def get_device(gpu: bool) -> torch.device:
    """Return the current GPU if `gpu` is true, and otherwise the CPU."""
    return torch.device(GPU_DEVICE_TYPE if gpu else "cpu")


def check_gpu_supported() -> None:
    """Raise InputError if this node has a GPU or a driver that torch does not support."""
    if problem := find_gpu_problem():
        raise InputError(f"A worker cannot use its GPU: {problem}")


def check_gpu() -> None:
    """Raise InputError if this worker cannot use the GPU that it was assigned."""
    check_gpu_supported()
    if not torch.cuda.is_available():
        raise InputError(f"A worker was assigned a GPU, but torch {torch.__version__} finds none on its node.")


@cache  # torch reports the cause only on its first attempt.
def find_gpu_problem() -> str | None:
    """Return why torch cannot use this machine's NVIDIA GPUs, or None if it can or there are none."""
    with warnings.catch_warnings(record=True) as caught_warnings:
        warnings.simplefilter("always")
        is_available = torch.cuda.is_available()
        gpu_count = torch.cuda.device_count()  # It asks NVML, which also works with an old driver.
        if is_available:
            problems = (_find_capability_problem(gpu_index) for gpu_index in range(gpu_count))
            return next((problem for problem in problems if problem), None)
    if not gpu_count:
        return None
    return _describe_driver_problem(caught_warnings)


def _describe_driver_problem(torch_warnings: list[warnings.WarningMessage]) -> str:
    """Return the driver version that torch needs, and the start of its first warning from initializing CUDA."""
    cuda_version = torch.version.cuda or ""
    major_version = cuda_version.partition(".")[0]
    min_driver_version = _MIN_DRIVER_VERSION_BY_CUDA_VERSION.get(major_version, f"for CUDA {cuda_version}")
    problem = (
        f"torch {torch.__version__} cannot initialize CUDA on this machine's GPU. It needs NVIDIA driver "
        f"{min_driver_version} or later; nvidia-smi shows the installed version."
    )
    if torch_warnings:
        first_sentence = str(torch_warnings[0].message).partition(". ")[0]
        problem += f" torch reports: {first_sentence}."
    return problem


def _find_capability_problem(gpu_index: int) -> str | None:
    """Return a description if the GPU at `gpu_index` is too old for this build of torch, and otherwise None."""
    major, minor = torch.cuda.get_device_capability(gpu_index)
    min_major, min_minor = _get_min_capability()
    if (major, minor) >= (min_major, min_minor):
        return None
    return (
        f"GPU {gpu_index} ({torch.cuda.get_device_name(gpu_index)}) has compute capability {major}.{minor}, and torch "
        f"{torch.__version__} needs {min_major}.{min_minor} or higher. If the machine also has a newer GPU, select it "
        "with CUDA_VISIBLE_DEVICES."
    )


def _get_min_capability() -> tuple[int, int]:
    """Return the lowest compute capability for which this build of torch has kernels."""
    matches = (re.match(r"sm_(\d+)(\d)", name) for name in torch.cuda.get_arch_list())
    capabilities = [(int(match[1]), int(match[2])) for match in matches if match]
    return min(capabilities, default=(0, 0))
