"""The output directory of `agespan train-editor`, which belongs to one recipe and one set of faces."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TypedDict

from agespan.common.storage.files import remove_files, remove_tree, write_bytes, write_json
from agespan.common.storage.output_directory import SETTINGS_FILE_NAME, check_same_settings, read_stored_settings
from agespan.common.storage.output_guard import OutputConflictError
from agespan.common.storage.paths import StoragePath, read_if_present
from agespan.common.storage.strict_yaml import JsonObject
from agespan.manifests.results import SkippedPath
from agespan.synth.backends.editing.cusp.results import EditorTrainingRecord, TrainEditorResult
from agespan.torch_utils.checkpoints import STATE_FILE_NAME, CheckpointStore
from agespan.torch_utils.loop import MeanLossHistory
from agespan.weights.editor_file import EDITOR_FILE_NAME

_RECORD_FILE = "training.json"
_SKIPPED_FILE = "private/skipped.json"
_STATE_FILE = f"private/{STATE_FILE_NAME}"


class EditorRunSettings(TypedDict):
    """The content of `settings.json`: everything that determines the weights, apart from the number of steps."""

    seed: int
    editor: JsonObject
    """The fields of `EditorSettings`, without `steps`."""
    age: dict[str, str]
    """The `kind` and the `sha256` of the age estimator."""
    faces: str
    """The fingerprint of the source."""


@dataclass(frozen=True)
class EditorDirectory:
    """Reads and writes the files under `root`."""

    root: StoragePath

    @property
    def settings_path(self) -> StoragePath:
        return self.root / SETTINGS_FILE_NAME

    @property
    def private_directory(self) -> StoragePath:
        return self.root / "private"

    @property
    def frames_directory(self) -> StoragePath:
        """The directory of the training frames, which exists only until the run finishes."""
        return self.private_directory / "frames"

    @property
    def checkpoints(self) -> CheckpointStore:
        return CheckpointStore(self.private_directory)

    @property
    def _editor_path(self) -> StoragePath:
        return self.root / EDITOR_FILE_NAME

    def check_settings(self, settings: EditorRunSettings) -> None:
        """Raise OutputConflictError if `root` holds other files, or weights that were trained with other `settings`.

        A run that stopped before its first checkpoint has nothing to lose, so its settings may differ.
        """
        stored_settings = self._read_settings()
        if stored_settings is None or not (self._editor_path.exists() or self.checkpoints.has_state()):
            return
        if stored_settings["faces"] != settings["faces"]:
            raise OutputConflictError(f"{self.root} holds an editor that was trained on other faces")
        check_same_settings(self.root, stored_settings, settings)

    def initialize_run(self, settings: EditorRunSettings, total_steps: int, *, overwrite: bool) -> int:
        """Store `settings`, and return the number of completed steps from which training resumes.

        If the stored run cannot be resumed to `total_steps`, delete it with `overwrite`, and otherwise raise
        OutputConflictError.
        """
        try:
            self.check_settings(settings)
            if not self._has_reusable_frames(settings):
                remove_tree(self.frames_directory)
            completed_steps = self._read_completed_steps(total_steps)
        except OutputConflictError:
            if not overwrite:
                raise
            remove_files(self.root, [_RECORD_FILE, EDITOR_FILE_NAME, _STATE_FILE, _SKIPPED_FILE])
            remove_tree(self.frames_directory)
            completed_steps = 0
        write_json(self.settings_path, settings)
        return completed_steps

    def has_result(self) -> bool:
        """Return whether a run has finished, with any number of steps."""
        return self._editor_path.exists() and (self.root / _RECORD_FILE).exists()

    def read_result(self) -> TrainEditorResult:
        """Return the result of the finished run. In a copy without `private/`, it lists no skipped images."""
        skipped_paths: list[SkippedPath] = json.loads(read_if_present(self.root / _SKIPPED_FILE) or "[]")
        record: EditorTrainingRecord = json.loads((self.root / _RECORD_FILE).read_bytes())
        return {"editor": str(self._editor_path), **record, "skipped": skipped_paths}

    def write_result(
        self, serialized_editor: bytes, record: EditorTrainingRecord, skip_reasons_by_path: Mapping[str, str]
    ) -> None:
        """Write the run's files and delete its frames. `record` is written last, and marks the run as finished."""
        skipped_paths = [SkippedPath(path=path, reason=reason) for path, reason in skip_reasons_by_path.items()]
        write_bytes(self._editor_path, serialized_editor)
        write_json(self.root / _SKIPPED_FILE, skipped_paths)
        write_json(self.root / _RECORD_FILE, record)
        remove_tree(self.frames_directory)

    def _read_settings(self) -> JsonObject | None:
        return read_stored_settings(self.root, "train-editor", required_key="faces")

    def _has_reusable_frames(self, settings: EditorRunSettings) -> bool:
        """Return whether any stored frames were extracted with `settings`."""
        return self._read_settings() == dict(settings)

    def _read_completed_steps(self, total_steps: int) -> int:
        """Return the step of the checkpoint. Raise OutputConflictError if training cannot resume to `total_steps`."""
        completed_steps = MeanLossHistory(self.checkpoints.load_state()).completed_steps
        if completed_steps > total_steps:
            raise OutputConflictError(f"{self.root} has trained for {completed_steps} steps, more than editor.steps")
        if completed_steps == 0 and self.has_result() and self.read_result()["steps"] < total_steps:
            raise OutputConflictError(
                f"Cannot resume training to editor.steps={total_steps}: checkpoint {self.checkpoints.state_path} does "
                "not exist"
            )
        return completed_steps
