"""Convert between images and frames, the batches that networks take: N × RGB × height × width, in [−1, 1]."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from agespan.manifests.images import Pixels


def to_frames(images: Sequence[Pixels], device: torch.device) -> Tensor:
    """Stack `images` of equal size into a batch of frames on `device`."""
    pixels = torch.from_numpy(np.stack(images)).to(device)
    return pixels.permute(0, 3, 1, 2) / 127.5 - 1


def quantize_frames(frames: Tensor) -> Tensor:
    """Return `frames` as the bytes that are stored, in the same layout and on the same device."""
    return ((frames + 1) * 127.5).round().clamp(0, 255).byte()


def to_pixels(frames: Tensor) -> list[Pixels | None]:
    """Return each frame as an image, or None if it is not finite: quantization would make such a frame black."""
    finite_flags = frames.isfinite().flatten(1).all(1).tolist()
    pixels = quantize_frames(frames).permute(0, 2, 3, 1).contiguous().cpu().numpy()
    return [image if is_finite else None for image, is_finite in zip(pixels, finite_flags, strict=True)]
