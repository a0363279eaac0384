"""The output directory of a fine-tuning run, which belongs to one recipe, one matcher and one set of training data."""

import json
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from agespan.common.errors import wrap_input_errors
from agespan.common.hashing import compute_file_sha256
from agespan.common.storage.files import remove_tree, write_json
from agespan.common.storage.output_directory import SETTINGS_FILE_NAME, check_same_settings, read_stored_settings
from agespan.common.storage.output_guard import OutputConflictError
from agespan.common.storage.paths import StoragePath, read_if_present
from agespan.evaluation import leakage
from agespan.manifests.run_record import RunRecord, write_run_record
from agespan.recfinetune.controls import CONTROL_ARMS, TRAINED_ARMS, TUNED_ARM
from agespan.recfinetune.results import ArmRecord, ExperimentSettings, FinetuneReport, FinetuneResult, PrivateDetails
from agespan.torch_utils.checkpoints import CheckpointStore


@dataclass(frozen=True)
class RunDirectory:
    """Reads and writes the files under `root`. Files that may name an identity or a photo are in `private/`."""

    root: StoragePath

    # Paths

    @property
    def settings_path(self) -> StoragePath:
        return self.root / SETTINGS_FILE_NAME

    @property
    def page_path(self) -> StoragePath:
        return self.root / "report.html"

    @property
    def _report_path(self) -> StoragePath:
        return self.root / "report.json"

    @property
    def _private_directory(self) -> StoragePath:
        return self.root / "private"

    @property
    def _private_details_path(self) -> StoragePath:
        return self._private_directory / "names.json"

    def get_matcher_path(self, arm: str) -> StoragePath:
        return self.root / ("matcher.onnx" if arm == TUNED_ARM else f"control-{arm}.onnx")

    def get_checkpoints(self, arm: str) -> CheckpointStore:
        return CheckpointStore(self._private_directory / "checkpoints" / arm)

    def _get_arm_record_path(self, arm: str) -> StoragePath:
        return self._private_directory / f"{arm}.json"

    def list_outputs(self) -> list[StoragePath]:
        """Return the files and directories that a run replaces or deletes."""
        matcher_paths = [self.get_matcher_path(arm) for arm in TRAINED_ARMS]
        return [self.settings_path, self._report_path, self.page_path, self._private_directory, *matcher_paths]

    @contextmanager
    def open_temporary_directory(self) -> Iterator[StoragePath]:
        """Yield a path for aligned photos, and delete it on exit. It is under `root`, which all workers can read."""
        directory = self._private_directory / ".agespan-faces"
        try:
            yield directory
        finally:
            remove_tree(directory)

    # Settings

    def read_data_fingerprints(self, settings: ExperimentSettings) -> list[str] | None:
        """Return the fingerprints of the stored run's sources, or None if the directory is unused.

        Raise OutputConflictError if it holds other files, or a run whose settings are not `settings`.
        """
        stored_settings = read_stored_settings(self.root, "finetune", required_key="data")
        if stored_settings is None:
            return None
        data_fingerprints = stored_settings.pop("data")
        check_same_settings(self.root, stored_settings, settings)
        return data_fingerprints

    def is_trained_on(self, settings: ExperimentSettings, data_fingerprints: list[str]) -> bool:
        """Return whether the directory holds a run, finished or not, with these settings and data."""
        try:
            return self.read_data_fingerprints(settings) == data_fingerprints
        except OutputConflictError:
            return False

    def initialize_run(
        self, settings: ExperimentSettings, data_fingerprints: list[str], record: RunRecord, *, keep_controls: bool
    ) -> None:
        """Delete the report and any arms that were trained with other settings or data, then store the new settings.

        The deletion comes first, so that after an interruption no stale file is attributed to the new run.
        """
        for path in (self._report_path, self.page_path, self._private_details_path):
            path.unlink(missing_ok=True)
        if not keep_controls:
            self._remove_arms(CONTROL_ARMS)
        if not self.is_trained_on(settings, data_fingerprints):
            self._remove_arms(TRAINED_ARMS)
            write_json(self.settings_path, {**settings, "data": data_fingerprints})
        write_run_record(self.root, record)

    # Arms

    def has_controls(self) -> bool:
        return any(self.get_matcher_path(arm).exists() for arm in CONTROL_ARMS)

    def read_arm_record(self, arm: str) -> ArmRecord | None:
        """Return the record of `arm`, or None unless both it and the arm's matcher exist."""
        record_path = self._get_arm_record_path(arm)
        if not (record_path.exists() and self.get_matcher_path(arm).exists()):
            return None
        return json.loads(record_path.read_bytes())

    def finalize_arm(self, arm: str, record: ArmRecord) -> None:
        """Write `record`, which marks `arm` as finished, and delete the arm's checkpoints."""
        write_json(self._get_arm_record_path(arm), record)
        remove_tree(self.get_checkpoints(arm).directory)

    def remove_stale_training_records(self) -> None:
        """Delete the names and embeddings of training identities that belong to no stored matcher.

        agespan 0.1.0 kept them after it deleted a matcher.
        """
        for arm in TRAINED_ARMS:
            matcher_path = self.get_matcher_path(arm)
            record_path = leakage.get_training_record_path(matcher_path)
            if record_path.exists() and not _has_current_training_record(matcher_path):
                record_path.unlink()

    def _remove_arms(self, arms: Iterable[str]) -> None:
        for arm in arms:
            matcher_path = self.get_matcher_path(arm)
            self._get_arm_record_path(arm).unlink(missing_ok=True)
            matcher_path.unlink(missing_ok=True)
            leakage.get_training_record_path(matcher_path).unlink(missing_ok=True)
            remove_tree(self.get_checkpoints(arm).directory)

    # Results

    def read_report(self) -> FinetuneReport | None:
        """Return the content of `report.json`, or None if it does not exist. Raise InputError if it is not JSON."""
        content = read_if_present(self._report_path)
        if content is None:
            return None
        with wrap_input_errors(f"Cannot read {self._report_path}"):
            return json.loads(content)

    def has_result(self) -> bool:
        """Return whether every file of a finished run exists."""
        paths = (self._report_path, self._private_details_path, self.page_path, self.get_matcher_path(TUNED_ARM))
        return all(path.exists() for path in paths)

    def read_result(self) -> FinetuneResult:
        """Return the report of a finished run, with its private details and the paths of its matcher and page."""
        report: FinetuneReport = json.loads(self._report_path.read_bytes())
        private_details: PrivateDetails = json.loads(self._private_details_path.read_bytes())
        matcher_path = self.get_matcher_path(TUNED_ARM)
        return {"matcher": str(matcher_path), "report": str(self.page_path), **report, **private_details}

    def write_result(self, report: FinetuneReport, private_details: PrivateDetails) -> None:
        """Write both documents. `report.json` comes last, and marks the run as finished."""
        write_json(self._private_details_path, private_details)
        write_json(self._report_path, report)


def _has_current_training_record(matcher_path: StoragePath) -> bool:
    """Return whether `matcher_path` exists and has the hash that its training record stores."""
    if not matcher_path.exists():
        return False
    return leakage.load_training_templates(matcher_path, compute_file_sha256(matcher_path)) is not None
