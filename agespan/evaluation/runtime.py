"""Select the device on which evaluation runs its models."""

import ctypes

from agespan.biometrics.runtime import InferenceRuntime
from agespan.config.recipe import Recipe
from agespan.torch_utils.device_selection import should_use_local_gpu


def create_evaluation_runtime(recipe: Recipe) -> InferenceRuntime:
    """Create the runtime of a command that trains nothing. Without an NVIDIA driver, skip the slow import of torch."""
    may_use_gpu = recipe.device == "cuda" or _has_cuda_driver()
    return InferenceRuntime(use_gpu=may_use_gpu and should_use_local_gpu(recipe))


def _has_cuda_driver() -> bool:
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:
        return False
    return True
