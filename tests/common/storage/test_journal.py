"""Journals on a local path, on S3 and on another fsspec file system."""

import itertools
import json

import pytest

from agespan.common.storage import journal
from agespan.common.storage.journal import Journal
from agespan.common.storage.listing import list_entry_names

ENTRIES_PER_PAGE = 3


@pytest.fixture(autouse=True)
def small_pages(monkeypatch):
    monkeypatch.setattr(journal, "_ENTRIES_PER_PAGE", ENTRIES_PER_PAGE)


def append_and_flush(writer, entries):
    for entry in entries:
        writer.append_entry(entry)
    writer.flush()


def test_each_instance_reads_only_previously_flushed_entries(storage_directory):
    numbers = itertools.count()
    flushed_entries = []
    for flush_sizes in ([1, 1, 1, 1], [7, 0, 2], [3]):
        writer = Journal(storage_directory)
        assert list(writer.iter_previous_entries()) == flushed_entries
        for flush_size in flush_sizes:
            entries = list(itertools.islice(numbers, flush_size))
            append_and_flush(writer, entries)
            flushed_entries += entries
        writer.append_entry("not flushed")
    assert list(Journal(storage_directory).iter_previous_entries()) == list(range(16))


def test_page_size_is_limited(storage_directory):
    writer = Journal(storage_directory)
    for flush_size in (1, 7, 2):
        append_and_flush(writer, range(flush_size))
    pages = [json.loads((storage_directory / name).read_bytes()) for name in list_entry_names(storage_directory)]
    assert max(len(page) for page in pages) == ENTRIES_PER_PAGE
