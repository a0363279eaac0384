"""The settings of matcher fine-tuning."""

from typing import Annotated, Literal

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from agespan.common.settings import BatchSize, Settings


class FinetuneSettings(Settings):
    """The section `finetune`."""

    steps: NonNegativeInt = 300
    batch: BatchSize = 64
    learning_rate: PositiveFloat = 1e-5
    loss: Literal["arcface", "cosface", "adaface"] = "arcface"
    margin: Annotated[float, Field(ge=0, lt=1.5)] | None = None
    scale: PositiveFloat = 64.0
    classes: PositiveInt = 10_000
    real_share: Annotated[float, Field(ge=0, le=1)] = 0.5
    age_gaps: NonNegativeFloat = 1.0
    augment: bool = True
    checkpoints: Annotated[int, Field(gt=0, le=100)] = 3
    choose: bool = True
    figure6: bool = False

    @property
    def checkpoint_steps(self) -> list[int]:
        """The evenly spaced steps after which a checkpoint is saved. The last is `steps`."""
        steps = {self.steps * number // self.checkpoints for number in range(1, self.checkpoints + 1)}
        return sorted(steps - {0})
