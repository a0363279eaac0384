"""Select the floating-point precision of a device, and compute in it."""

import torch


def get_compute_dtype(device: torch.device) -> torch.dtype:
    """Return bfloat16 for a GPU that supports it natively, and otherwise float32."""
    has_bf16 = device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.bfloat16 if has_bf16 else torch.float32


def create_autocast_context(device: torch.device, dtype: torch.dtype) -> torch.autocast:
    """Return an autocast context for `device`, which is disabled unless `dtype` is bfloat16."""
    # The cache is disabled, because a CUDA graph would replay cached casts of outdated weights.
    return torch.autocast(device.type, torch.bfloat16, enabled=dtype == torch.bfloat16, cache_enabled=False)
