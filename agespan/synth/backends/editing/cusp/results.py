"""The JSON types of `agespan train-editor`. This module does not import torch."""

from typing import TypedDict

from agespan.manifests.results import SkippedPath


class EditorTrainingRecord(TypedDict):
    """The content of `training.json`."""

    steps: int
    faces: int
    """The number of training frames."""
    ages: list[int]
    """The minimum and the maximum age of the training frames."""
    losses: list[dict[str, float]]
    """For each logging interval, its last `step` and the mean of each loss in `train.EDITOR_LOSS_NAMES`."""


class TrainEditorResult(EditorTrainingRecord):
    """The result of `agespan.train_editor`."""

    editor: str
    """The path of `editor.safetensors`."""
    skipped: list[SkippedPath]
