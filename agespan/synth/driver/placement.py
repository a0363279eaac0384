"""The memory that a build's CPU workers need."""

from agespan.common.errors import InputError
from agespan.config.recipe import Recipe
from agespan.synth.backends.registry import (
    get_backend_spec,
)
from agespan.torch_utils.device_selection import describe_missing_gpu

# These leave memory for the driver and the rest of the machine.
_SMALL_WORKER_BYTES = 3e9
_FULL_SIZE_WORKER_BYTES = 40e9


def get_cpu_worker_memory_bytes(recipe: Recipe) -> float:
    """Return the memory to reserve for a CPU worker. Raise InputError if a full-size model lacks `device: cpu`."""
    if not get_backend_spec(recipe.engine).is_full_size(recipe):
        return _SMALL_WORKER_BYTES
    if recipe.device == "auto":
        raise InputError(
            f"{describe_missing_gpu()} A full-size generator needs up to hours for each identity on a CPU. "
            "To use the CPU anyway, add --set device=cpu. To try agespan, run 'agespan demo'."
        )
    return _FULL_SIZE_WORKER_BYTES
