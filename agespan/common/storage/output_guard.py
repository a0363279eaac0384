"""The rule for existing files: without `overwrite`, a command replaces only what the same command line wrote."""

import json
import os
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError

from agespan.common.errors import InputError
from agespan.common.hashing import compute_file_sha256, compute_fingerprint
from agespan.common.storage.files import write_json
from agespan.common.storage.listing import list_visible_names
from agespan.common.storage.paths import (
    StoragePath,
    Url,
    is_subpath,
    is_url,
    read_if_present,
    resolve_local_path,
)


class OutputConflictError(InputError):
    """Writing would replace or delete a user's file, or the results of a different command line."""

    def __init__(self, cause: str, option: str = "--out") -> None:
        super().__init__(f"{cause}. Choose another {option}, or add --overwrite.")


def check_no_foreign_files(directory: StoragePath, expected_names: Collection[str] = ()) -> None:
    """Raise OutputConflictError if `directory` has a visible entry that is not among `expected_names`."""
    if foreign_names := sorted(list_visible_names(directory).difference(expected_names)):
        raise OutputConflictError(f"{directory} already holds other files, such as {foreign_names[0]}")


def check_inputs_outside(inputs: Iterable[StoragePath], outputs: Sequence[StoragePath]) -> None:
    """Raise InputError if one of `inputs` lies inside one of `outputs`, which `overwrite` would delete."""
    for path in inputs:
        if any(is_subpath(path, output) for output in outputs):
            raise InputError(f"--overwrite would replace {path}, which this command reads. Choose another --out.")


def get_relative_location(path: StoragePath, directory: StoragePath) -> str:
    """Return `path` relative to `directory` if both are local, so that the value survives moving their parent."""
    return os.path.relpath(path, directory) if isinstance(path, Path) and isinstance(directory, Path) else str(path)


def resolve_relative_location(location: str, directory: StoragePath) -> StoragePath:
    """Invert `get_relative_location`."""
    if is_url(location):
        return Url(location)
    return resolve_local_path(location, directory) if isinstance(directory, Path) else resolve_local_path(location)


class _OutputRecord(BaseModel):
    """It contains only hashes, since the output directory may be shared."""

    arguments: str
    additions: set[str]
    file_hashes: dict[str, str]


class OutputGuard:
    """Records in `directory` which command line wrote the files there."""

    def __init__(
        self,
        directory: StoragePath,
        command: str,
        arguments: Mapping[str, Any],
        *,
        additions: Iterable[object] = (),
        overwrite: bool,
    ) -> None:
        """A repetition has equal `arguments`, and at least the earlier `additions`: options that only add results."""
        self._directory = directory
        self._command = command
        self._overwrite = overwrite
        self._record_path = directory / f".agespan-{command}.json"
        self._arguments = self._hash_argument(arguments)
        self._additions = set(map(self._hash_argument, additions))

    @property
    def has_record(self) -> bool:
        return self._read_record() is not None

    def check_conflicts(self, existing_names: Collection[str], is_unrecorded_repetition: Callable[[], bool]) -> None:
        """Raise OutputConflictError unless the files `existing_names` in the directory may be replaced.

        agespan 0.1.0 wrote no record. For its files, `is_unrecorded_repetition` decides by their content.
        """
        if self._overwrite or not existing_names:
            return
        record = self._read_record()
        if record is None:
            if is_unrecorded_repetition():
                return
            raise OutputConflictError(
                f"{self._directory / min(existing_names)} exists, and this command line did not write it"
            )
        if record.arguments != self._arguments or not record.additions <= self._additions:
            raise OutputConflictError(
                f"{self._directory} holds the results of a different 'agespan {self._command}' command line"
            )
        for name, expected_hash in record.file_hashes.items():
            if name in existing_names and compute_file_sha256(self._directory / name) != expected_hash:
                raise OutputConflictError(f"{self._directory / name} was modified after agespan wrote it")

    def write_record(self, finished_names: Iterable[str] = ()) -> None:
        """Call it before the first write, and after the last with the names of files that a user might edit."""
        file_hashes = {name: compute_file_sha256(self._directory / name) for name in finished_names}
        record = {"arguments": self._arguments, "additions": sorted(self._additions), "file_hashes": file_hashes}
        write_json(self._record_path, record)

    def _read_record(self) -> _OutputRecord | None:
        with suppress(ValidationError):
            return _OutputRecord.model_validate_json(read_if_present(self._record_path) or b"")
        return None

    def _hash_argument(self, value: object) -> str:
        return compute_fingerprint(json.dumps(value, sort_keys=True, default=self._serialize_argument))

    def _serialize_argument(self, value: object) -> str:
        if isinstance(value, Path):
            return get_relative_location(resolve_local_path(value), self._directory)
        return str(value)
