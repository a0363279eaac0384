"""Validate an export, select its images, and replace any earlier export in its directory."""

import json
from collections.abc import Callable, Collection
from dataclasses import dataclass

from agespan.common.errors import InputError
from agespan.common.storage.files import remove_files, wrap_storage_errors
from agespan.common.storage.lease import acquire_lease
from agespan.common.storage.output_guard import OutputGuard, check_no_foreign_files
from agespan.common.storage.paths import StoragePath, is_subpath, read_if_present
from agespan.manifests.age_groups import AGE_RANGES
from agespan.manifests.build_state.store import BuildStateStore
from agespan.manifests.dataset import Dataset
from agespan.manifests.formats.export_results import ExportResult, ExportSummary
from agespan.manifests.formats.exports import (
    CARD_FILE_NAME,
    EXPORT_GROUPS,
    FORMATS,
    ExportSelection,
    filter_by_age_groups,
    list_age_groups,
    list_export_files,
)
from agespan.manifests.schema import SPLITS, DatasetInfo

_RELEASE_RECORD_NAME = ".agespan-export"  # The record that agespan 0.1.0 wrote.

type CardWriter = Callable[[StoragePath, DatasetInfo, ExportSummary, str], None]
"""Writes an export's README.md, given a description of its files."""


@dataclass(frozen=True)
class ExportRequest:
    """The options of an export. Empty `splits` and `groups` select the defaults."""

    format_name: str
    splits: Collection[str]
    groups: frozenset[str]
    include_real: bool
    include_names: bool

    def __post_init__(self) -> None:
        if self.format_name not in FORMATS:
            raise InputError(f"There is no format '{self.format_name}'. Choose from {', '.join(FORMATS)}.")
        if unknown_splits := set(self.splits).difference(SPLITS):
            raise InputError(f"There is no split '{min(unknown_splits)}'. Choose from {', '.join(SPLITS)}.")
        if unknown_groups := self.groups.difference(EXPORT_GROUPS):
            raise InputError(f"There is no group '{min(unknown_groups)}'. Choose from {', '.join(EXPORT_GROUPS)}.")
        if self.format_name == "bin" and len(self.groups) == 1 and not self.include_real:
            raise InputError("The genuine pairs of a .bin file cross two groups. Add a second --group, or --real.")
        if self.format_name == "bin" and self.include_names:
            raise InputError("A .bin file cannot hold names. Leave out --names.")


class DatasetExporter:
    """Exports one audited dataset to one directory."""

    def __init__(self, dataset: Dataset, request: ExportRequest, directory: StoragePath) -> None:
        """Select the images, and raise InputError if `dataset` lacks anything that `request` names."""
        if is_subpath(directory, dataset.root):
            raise InputError(f"{directory} lies inside the dataset, and would become part of it. Choose another --out.")
        if request.include_real and not dataset.has_real_photos:
            raise InputError(f"--real asks for real photos, and {dataset.root} has none.")
        names = BuildStateStore(dataset).read_identity_names() if request.include_names else {}
        if request.include_names and not names:
            raise InputError(f"--names asks for names, and {dataset.root} has no private/ directory that holds them.")
        self._dataset = dataset
        self._request = request
        self._directory = directory
        self._format = FORMATS[request.format_name]
        self._info = dataset.read_info()
        self._requested_splits = list(request.splits or self._format.default_splits)
        self._requested_groups = sorted(request.groups or AGE_RANGES)

        all_rows = dataset.read_rows_by_shard_group(include_real=request.include_real, splits=self._requested_splits)
        self._available_groups = list_age_groups(all_rows)
        splits_text = " or ".join(self._requested_splits)
        if empty_groups := request.groups.difference(self._available_groups):
            raise InputError(
                f"{dataset.root} has no images of the group '{min(empty_groups)}' in {splits_text}. "
                f"Groups with images there: {', '.join(self._available_groups) or 'none'}."
            )
        selected_rows = filter_by_age_groups(all_rows, self._requested_groups)
        present_splits = {rows[0].split for rows in selected_rows.values()}
        if not present_splits:
            raise InputError(f"{dataset.root} has no aged images to export in {splits_text}. Choose another --split.")
        self._exported_splits = [split for split in SPLITS if split in present_splits]
        self._exported_groups = list_age_groups(selected_rows)
        self._selection = ExportSelection(
            dataset, selected_rows, request.include_real, names, self._info.recipe["seed"]
        )

    def write_export(self, write_card: CardWriter, *, overwrite: bool) -> ExportResult:
        """Write the files, and last the README.md that marks the export as complete."""
        request = self._request
        directory = self._directory
        arguments = {
            "dataset": self._dataset.root,
            "to": request.format_name,
            "splits": sorted(set(self._requested_splits)),
            "groups": self._requested_groups,
            "real": request.include_real,
            "names": request.include_names,
        }
        guard = OutputGuard(directory, "export", arguments, overwrite=overwrite)
        previous_files = self._list_replaceable_files(guard, overwrite=overwrite)
        with wrap_storage_errors(), acquire_lease(directory):
            guard.write_record()
            (directory / CARD_FILE_NAME).unlink(missing_ok=True)
            counts = self._format.write_files(self._selection, directory)
            files = self._format.list_files(self._selection)
            remove_files(directory, previous_files - files)  # They may hold real photos, or a forgotten identity.
            (directory / _RELEASE_RECORD_NAME).unlink(missing_ok=True)
            summary: ExportSummary = {
                "format": request.format_name,
                "splits": self._exported_splits,
                "groups": self._exported_groups,
                "real": request.include_real,
                "names": request.include_names,
                **counts,
            }
            write_card(directory / CARD_FILE_NAME, self._info, summary, self._format.files_description)
            guard.write_record([CARD_FILE_NAME, *(name for name in files if name.endswith((".csv", ".json")))])
        return {"out": str(directory), **summary}

    def _list_replaceable_files(self, guard: OutputGuard, *, overwrite: bool) -> set[str]:
        """Return the files of an earlier export, or raise OutputConflictError if they may not be replaced."""
        release_record = read_if_present(self._directory / _RELEASE_RECORD_NAME)
        if not guard.has_record and release_record is None:
            if not overwrite:
                check_no_foreign_files(self._directory)
            return set()
        files = list_export_files(self._directory, FORMATS if overwrite else [self._request.format_name])
        guard.check_conflicts(files, lambda: self._matches_release_record(release_record))
        return files

    def _matches_release_record(self, record: bytes | None) -> bool:
        """Return whether agespan 0.1.0 wrote `record` for this export. It had no --group, and wrote every group."""
        request = self._request
        if request.groups and request.groups != set(self._available_groups):
            return False
        values = [
            self._info.manifest_sha256,
            request.format_name,
            self._exported_splits,
            request.include_real,
            request.include_names,
        ]
        return record == json.dumps(values).encode()
