"""Crop and resize aligned frames in torch, with gradients."""

import torch
from torch import Tensor, nn

from agespan.biometrics.framing import Framing, Square


class DifferentiableCrop(nn.Module):
    """Extracts the same square from every frame of a batch, by bicubic interpolation.

    The frames are aligned, so the square has fixed coordinates. Cropping and resizing is then one matrix product for
    the rows and one for the columns.
    """

    row_weights: Tensor
    column_weights: Tensor
    is_inside_frame: Tensor

    def __init__(self, framing: Framing, frame_size: int, square: Square, output_size: int) -> None:
        """`square` is in pixels of the aligned crop. Edge pixels fill the part outside the frame."""
        super().__init__()
        left, top, side_length = square
        crop_x, crop_y = framing.crop_origin
        scale = frame_size / framing.side_length
        offsets = (torch.arange(output_size) + 0.5) * side_length / output_size
        column_centres = (crop_x + left + offsets) * scale
        row_centres = (crop_y + top + offsets) * scale
        kernel_scale = max(side_length / output_size * scale, 1)  # A wider kernel prevents aliasing in a reduction.

        column_weights = _compute_interpolation_weights(column_centres, frame_size, kernel_scale)
        row_weights = _compute_interpolation_weights(row_centres, frame_size, kernel_scale)
        is_column_inside = (column_centres > 0) & (column_centres < frame_size)
        is_row_inside = (row_centres > 0) & (row_centres < frame_size)
        self.register_buffer("column_weights", column_weights, persistent=False)
        self.register_buffer("row_weights", row_weights, persistent=False)
        self.register_buffer("is_inside_frame", torch.outer(is_row_inside, is_column_inside), persistent=False)

    def forward(self, frames: Tensor) -> Tensor:
        """Return the square of each frame. Filled pixels pass no gradient, which would accumulate on the edge."""
        squares = self.row_weights @ frames @ self.column_weights.T
        return squares.where(self.is_inside_frame, squares.detach())


def _compute_interpolation_weights(sample_centres: Tensor, frame_size: int, kernel_scale: float) -> Tensor:
    """Return the weight of each pixel along one axis of the frame, in one normalized row for each sample."""
    pixel_centres = torch.arange(frame_size) + 0.5
    offsets = sample_centres.clamp(0.5, frame_size - 0.5)[:, None] - pixel_centres
    weights = _evaluate_catmull_rom_kernel(offsets / kernel_scale)
    return weights / weights.sum(1, keepdim=True)


def _evaluate_catmull_rom_kernel(offsets: Tensor) -> Tensor:
    x = offsets.abs()
    inner_lobe = (1.5 * x - 2.5) * x * x + 1
    outer_lobe = (((5 - x) * x - 8) * x + 4) / 2
    return torch.where(x < 1, inner_lobe, torch.where(x < 2, outer_lobe, 0))
