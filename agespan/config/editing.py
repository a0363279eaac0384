"""The settings of photo editing, and of the CUSP network and its training."""

from typing import Annotated, Any, Literal, NamedTuple

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, field_validator

from agespan.common.settings import BatchSize, Settings

REFERENCE_FRAME_SIZE = 224
"""Every σ is in pixels of a frame of this size."""
MAX_BLUR_SIGMA = 9


class BlurSigmas(NamedTuple):
    """The Gaussian blur of CUSP's skip connections. More blur preserves less of the source's structure."""

    mask_sigma: float
    """σm, the blur inside the mask."""
    global_sigma: float
    """σg, the blur everywhere."""


BLUR_PRESETS = {"high": BlurSigmas(0, 0), "custom": BlurSigmas(8, 1.8), "low": BlurSigmas(8, 4.5)}


class EditSettings(Settings):
    """The section `edit`. Every key but `preserve` applies only to the engine `diffusion`."""

    preserve: BlurSigmas = BLUR_PRESETS["custom"]
    steps: Annotated[int, Field(ge=2, le=200)] = 10
    depth: Annotated[float, Field(gt=0, le=1)] = 0.5
    hold: Annotated[float, Field(ge=0, lt=1)] = 0.7
    guidance: Annotated[float, Field(gt=0, le=30)] = 3.3
    identity_guidance: NonNegativeFloat = 0.3

    @field_validator("preserve", mode="before")
    @classmethod
    def _parse_blur_sigmas(cls, value: Any) -> BlurSigmas:
        """Accept a preset's name, a pair of numbers, or such a pair as comma-separated text."""
        parts = BLUR_PRESETS.get(value, value.split(",")) if isinstance(value, str) else value
        try:
            sigmas = BlurSigmas(*map(float, parts))
            if all(0 <= sigma <= MAX_BLUR_SIGMA for sigma in sigmas):
                return sigmas
        except TypeError, ValueError:
            pass
        raise ValueError(
            f"choose from {', '.join(BLUR_PRESETS)}, or give σm,σg from 0 to {MAX_BLUR_SIGMA}, such as 8,1.8"
        )


class ArchitectureSettings(Settings):
    """The shape of the CUSP network. The defaults are those of the paper's FFHQ-RR model."""

    size: Annotated[int, Field(ge=32, le=1024, multiple_of=32)] = REFERENCE_FRAME_SIZE
    width: Annotated[int, Field(ge=16, le=1024, multiple_of=8)] = 512
    framing: Literal["head", "tight"] = "head"

    @property
    def downsampling_count(self) -> int:
        """Frames below 128 pixels are halved once less, or the bottleneck would be too coarse to locate the eyes."""
        return 5 if self.size >= 128 else 4


class EditorLossWeights(Settings):
    """The section `editor.losses`: the weight of each term of the CUSP objective."""

    reconstruction: NonNegativeFloat = 10
    cycle: NonNegativeFloat = 10
    adversarial: NonNegativeFloat = 1
    age: NonNegativeFloat = 0.1
    activations: NonNegativeFloat = 1


class EditorSettings(ArchitectureSettings):
    """The section `editor`: the network that `agespan train-editor` trains."""

    steps: PositiveInt = 200_000
    batch: BatchSize = 14
    learning_rate: PositiveFloat = 0.0025
    momentum: Annotated[float, Field(ge=0, lt=1)] = 0.0
    warm_up: NonNegativeInt = 0
    losses: EditorLossWeights = EditorLossWeights()

    def compute_loss_weights(self, step: int) -> dict[str, float]:
        """Return the loss weights at `step`, with the age and adversarial terms rising over `warm_up` steps.

        A network that cannot yet reconstruct a face would minimize the age loss by fooling the estimator.
        """
        weights: dict[str, float] = dict(self.losses)
        warm_up_factor = min(step / max(self.warm_up, 1), 1) ** 2
        weights["age"] *= warm_up_factor
        weights["adversarial"] *= warm_up_factor
        return weights
