"""Check that a node sees the same storage as the driver."""

import uuid
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass

from agespan.common.errors import InputError
from agespan.common.storage import lease
from agespan.common.storage.files import PARTIAL_SUFFIX, create_exclusive_file
from agespan.common.storage.listing import ListingCache
from agespan.common.storage.paths import StoragePath, get_file_size, is_url, parse_path, read_ranges

_SUGGESTED_FIX = "Use a URL, or a path that every node shares."


@dataclass(frozen=True)
class NodeCheck:
    """A sample of the driver's files, small enough to check with a few requests."""

    lease_file: StoragePath
    lease_token: str
    file_sizes: Mapping[str, int]
    """The sizes in bytes of a few input files, by path."""
    check_inputs: Callable[[], None] | None = None
    """Raises InputError if the node lacks any other input."""

    def check_storage_access(self) -> None:
        """Raise unless this node can write to the driver's output directory and read its inputs."""
        output_directory = self.lease_file.parent
        if not lease.has_lease_token(self.lease_file, self.lease_token):
            raise InputError(f"It does not see the driver's {output_directory}. {_SUGGESTED_FIX}")
        probe_path = output_directory / f".{uuid.uuid4().hex}{PARTIAL_SUFFIX}"
        create_exclusive_file(probe_path, b"probe")
        probe_path.unlink(missing_ok=True)

        for path, expected_size in self.file_sizes.items():
            if _get_size_if_present(path) != expected_size:
                raise InputError(f"It does not see the driver's {path}. {_SUGGESTED_FIX}")
            if expected_size:  # S3 refuses a range of an empty object.
                read_ranges([(parse_path(path), 0, 1)])
        if self.check_inputs:
            self.check_inputs()


def _get_size_if_present(path: str) -> int | None:
    """Return None if there is no such file. At a URL, a ListingCache would list the file's whole directory."""
    if not is_url(path):
        return ListingCache().get_size(path)
    with suppress(FileNotFoundError):
        return get_file_size(parse_path(path))
    return None
