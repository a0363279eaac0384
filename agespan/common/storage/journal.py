"""An append-only list of JSON values, for storage that cannot append to a file."""

import json
from collections.abc import Callable, Iterator
from itertools import batched
from typing import Any

from agespan.common.storage.files import write_bytes
from agespan.common.storage.listing import list_visible_names
from agespan.common.storage.paths import StoragePath, map_concurrently

_ENTRIES_PER_PAGE = 1000
_PREFETCHED_PAGE_COUNT = 16
_PAGE_SUFFIX = ".json"


class Journal:
    """Stores entries in numbered JSON files, called pages, in `directory`.

    Each instance starts a new page, and `flush` rewrites that page until it is full. Entries appended since the last
    `flush` are lost if the process ends.
    """

    def __init__(self, directory: StoragePath) -> None:
        self._directory = directory
        stems = [name[: -len(_PAGE_SUFFIX)] for name in list_visible_names(directory)]
        self._previous_page_numbers = sorted(int(stem) for stem in stems if stem.isdecimal())
        self._pending_pages: list[list[str]] = []
        """The serialized entries of each page that has not yet been written as a full page."""
        self._current_page_number = max(self._previous_page_numbers, default=-1) + 1
        """The number of the first pending page."""
        self._has_unflushed_entries = False

    def iter_previous_entries(self) -> Iterator[Any]:
        """Yield the entries of the pages that existed when this instance was created, oldest first."""
        for page_numbers in batched(self._previous_page_numbers, _PREFETCHED_PAGE_COUNT):
            for content in map_concurrently(self._read_page, page_numbers, self._directory):
                yield from json.loads(content)

    def remove_entries(self, should_remove: Callable[[Any], bool]) -> None:
        """Remove the entries that satisfy `should_remove` from those that `iter_previous_entries` yields."""
        for page_number in self._previous_page_numbers:
            entries = json.loads(self._read_page(page_number))
            retained_entries = [entry for entry in entries if not should_remove(entry)]
            if len(retained_entries) < len(entries):
                write_bytes(self._get_page_path(page_number), json.dumps(retained_entries).encode())

    def append_entry(self, entry: object) -> None:
        """Buffer `entry`, which must be serializable as JSON, until the next `flush`."""
        if not self._pending_pages or len(self._pending_pages[-1]) == _ENTRIES_PER_PAGE:
            self._pending_pages.append([])
        self._pending_pages[-1].append(json.dumps(entry))
        self._has_unflushed_entries = True

    def flush(self) -> None:
        """Write every page that has new entries."""
        if not self._has_unflushed_entries:
            return
        while self._pending_pages:
            entries = self._pending_pages[0]
            write_bytes(self._get_page_path(self._current_page_number), f"[{','.join(entries)}]".encode())
            if len(entries) < _ENTRIES_PER_PAGE:
                break
            self._pending_pages.pop(0)
            self._current_page_number += 1
        self._has_unflushed_entries = False

    def _read_page(self, page_number: int) -> bytes:
        return self._get_page_path(page_number).read_bytes()

    def _get_page_path(self, page_number: int) -> StoragePath:
        return self._directory / f"{page_number:06d}{_PAGE_SUFFIX}"
