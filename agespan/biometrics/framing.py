"""The geometry of the aligned crop, and of the larger frames around it on which generators train.

The aligned crop is the 112 × 112 image that matchers take. A frame is the same warp with a margin, at any resolution.
"""

from dataclasses import dataclass

Box = tuple[float, float, float, float]
"""The left, top, right and bottom coordinates of a rectangle."""
Square = tuple[float, float, float]
"""The left coordinate, top coordinate and side length of a square."""

CROP_SIZE = 112
DEFAULT_FACE_BOX: Box = (14, 2, 98, 116)
"""The typical position of a detector's box in the aligned crop of a real face."""


@dataclass(frozen=True)
class Framing:
    """The extent of a frame, in pixels of the aligned crop."""

    margin: int
    """How far the frame extends beyond each side of the crop."""
    vertical_offset: int = 0
    """How far the crop lies below the centre of the frame."""

    @property
    def side_length(self) -> int:
        return CROP_SIZE + 2 * self.margin

    @property
    def crop_origin(self) -> tuple[int, int]:
        """The x and y coordinates of the aligned crop's top left corner in the frame."""
        return self.margin, self.margin + self.vertical_offset


CROP_FRAMING = Framing(margin=0)
FRAMINGS = {"head": Framing(margin=28, vertical_offset=10), "tight": Framing(margin=8)}
