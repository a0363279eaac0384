"""The input and output conventions of each kind of age estimator."""

from collections.abc import Iterable
from dataclasses import dataclass

from agespan.biometrics.framing import Square

_BOX_ENLARGEMENT = 1.5  # As in insightface's attribute model.


@dataclass(frozen=True)
class AttributeInputSpec:
    """The input of an age or sex model, which takes RGB images as (pixels − `mean`) ÷ `std`."""

    crop_window: Square | None
    """The region that the model takes, in pixels of the aligned crop. None means `compute_square_around_box`."""
    input_size: int
    mean: tuple[float, float, float]
    std: float


@dataclass(frozen=True)
class AgeModelSpec(AttributeInputSpec):
    """Describes one value of `models.age.kind`."""

    output_ages: tuple[float, ...]
    """A weight in years for each output. The estimated age is the weighted sum of the outputs."""
    is_classifier: bool = False
    """Whether the outputs are probabilities from a final Softmax."""


def compute_square_around_box(box: Iterable[float]) -> Square:
    """Return the square that is centred on a detector's `box` and 1.5 times as large as its longer side."""
    left, top, right, bottom = box
    side_length = _BOX_ENLARGEMENT * max(right - left, bottom - top)
    return (left + right - side_length) / 2, (top + bottom - side_length) / 2, side_length


AGE_MODEL_SPECS = {
    # The outputs are two gender scores and the age in centuries.
    "insightface": AgeModelSpec(crop_window=None, input_size=96, mean=(0, 0, 0), std=1, output_ages=(0, 0, 100)),
    "dlib": AgeModelSpec(
        crop_window=(8, 26, 96),
        input_size=64,
        mean=(122.782, 117.001, 104.298),
        std=256,
        output_ages=(0.25, *range(1, 81)),
        is_classifier=True,
    ),
}
