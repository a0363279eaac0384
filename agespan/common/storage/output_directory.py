"""Check that an output directory is either unused, or contains resumable work that has the same settings."""

import json
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from agespan.common.storage.output_guard import OutputConflictError, check_no_foreign_files
from agespan.common.storage.paths import StoragePath

SETTINGS_FILE_NAME = "settings.json"
_MAX_LISTED_DIFFERENCES = 4


def flatten_mapping(mapping: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield each leaf of a nested `mapping` with its dotted key."""
    for key, value in mapping.items():
        if isinstance(value, Mapping):
            yield from flatten_mapping(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value


def check_unused_directory(directory: StoragePath, private_names: Collection[str] = ()) -> None:
    """Raise OutputConflictError if `directory` contains anything except `private_names` inside `private/`."""
    check_no_foreign_files(directory, {"private"})
    check_no_foreign_files(directory / "private", private_names)


def read_stored_settings(directory: StoragePath, command: str, required_key: str) -> dict[str, Any] | None:
    """Return the settings that `command` stored in `directory`, or None if the directory is unused.

    Raise OutputConflictError if it contains other files, or settings that lack `required_key`.
    """
    path = directory / SETTINGS_FILE_NAME
    if not path.exists():
        check_unused_directory(directory)
        return None
    try:
        settings = json.loads(path.read_bytes())
    except ValueError:
        settings = None
    if not isinstance(settings, dict) or required_key not in settings:
        raise OutputConflictError(f"{path} was not written by 'agespan {command}'")
    return settings


def check_same_settings(directory: StoragePath, stored: Mapping[str, Any], expected: Mapping[str, Any]) -> None:
    """Raise OutputConflictError, naming the dotted keys, if the settings `stored` in `directory` are not `expected`."""
    stored_values = dict(flatten_mapping(stored))
    expected_values = dict(flatten_mapping(expected))
    differences = [
        f"{key} was {stored_values.get(key)}, not {expected_values.get(key)}"
        for key in stored_values | expected_values
        if stored_values.get(key) != expected_values.get(key)
    ]
    if differences:
        details = "; ".join(differences[:_MAX_LISTED_DIFFERENCES])
        raise OutputConflictError(f"{directory} was made with another recipe ({details})")
