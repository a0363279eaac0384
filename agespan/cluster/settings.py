"""The `cluster` section of a recipe."""

from typing import Annotated

from pydantic import Field, PositiveFloat, PositiveInt

from agespan.common.settings import Settings


class ClusterSettings(Settings):
    """How jobs are scheduled and retried. None of these settings changes a result."""

    gpu_share: Annotated[float, Field(ge=0.01, le=1)] = 1.0
    """The fraction of one GPU that each worker reserves."""
    attempts: PositiveInt = 3
    """The maximum number of times that a failing job runs."""
    timeout: PositiveFloat = 600
    """The seconds without progress after which a worker is killed."""
    wait: PositiveFloat = 1800
    """The maximum seconds to wait for a node with free resources."""
