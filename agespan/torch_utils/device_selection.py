"""Decide whether this machine's GPUs can be used. Importing it does not import torch."""

import logging
from functools import cache

from agespan.common.errors import InputError
from agespan.config.recipe import Recipe

log = logging.getLogger(__name__)


def count_local_gpus(device: str) -> int:
    """Return how many of this machine's GPUs the recipe's `device` may use. Raise or warn if they are unusable."""
    return 0 if device == "cpu" else _count_usable_gpus(is_required=device == "cuda")


def _count_usable_gpus(*, is_required: bool) -> int:
    """Return how many GPUs torch can use. An unusable one raises InputError if `is_required`, or else is logged."""
    import torch

    from agespan.torch_utils.devices import find_gpu_problem

    if problem := find_gpu_problem():
        if is_required:
            raise InputError(f"The recipe's device is cuda, but {problem}")
        _log_warning_once(f"The GPU is not used: {problem}")
        return 0
    return torch.cuda.device_count() if torch.cuda.is_available() else 0


def describe_missing_gpu() -> str:
    """Return a sentence that says why this machine has no usable GPU."""
    from agespan.torch_utils.devices import find_gpu_problem

    return find_gpu_problem() or "There is no GPU that torch can use."


def should_use_local_gpu(recipe: Recipe) -> bool:
    """Return whether the calling process computes on a GPU. Raise InputError if `device: cuda` has none."""
    return recipe.hardware.should_use_gpu(count_local_gpus(recipe.device))


@cache
def _log_warning_once(message: str) -> None:
    log.warning("%s", message)
