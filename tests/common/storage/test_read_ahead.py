"""ReadAheadFile behaves like a file, and adapts its request size to the access pattern."""

import io

import pytest
from hypothesis import given
from hypothesis import strategies as st

from agespan.common.storage.read_ahead import MAX_BLOCK_BYTES, MIN_BLOCK_BYTES, ReadAheadFile

CONTENT = bytes(range(200))
reads = st.tuples(st.just("read"), st.none() | st.integers(-1, 250))
absolute_seeks = st.tuples(st.just("seek"), st.integers(0, 250))
seeks_from_end = st.tuples(st.just("seek"), st.integers(-200, 20), st.just(io.SEEK_END))
relative_seeks = st.tuples(st.just("seek"), st.integers(0, 20), st.just(io.SEEK_CUR))


def open_zeros(size, request_sizes):
    """Open a file of `size` zero bytes that appends the size of each request to `request_sizes`."""

    def fetch_range(offset, byte_count):
        request_sizes.append(byte_count)
        return bytes(byte_count)

    return ReadAheadFile(fetch_range, lambda: None, size, MIN_BLOCK_BYTES)


@given(st.lists(reads | absolute_seeks | seeks_from_end | relative_seeks), st.integers(1, 64))
def test_reads_and_seeks_match_a_file_in_memory(operations, min_block_bytes):
    def fetch_range(offset, byte_count):
        assert 0 <= offset < offset + byte_count <= len(CONTENT)
        return CONTENT[offset : offset + byte_count]

    actual = ReadAheadFile(fetch_range, lambda: None, len(CONTENT), min_block_bytes)
    expected = io.BytesIO(CONTENT)
    for method, *arguments in operations:
        assert getattr(actual, method)(*arguments) == getattr(expected, method)(*arguments)
        assert actual.tell() == expected.tell()


def test_sequential_reads_grow_to_the_largest_block():
    request_sizes = []
    file = open_zeros(4 * MAX_BLOCK_BYTES, request_sizes)
    while file.read(5000):
        pass
    assert sum(request_sizes) == 4 * MAX_BLOCK_BYTES
    assert max(request_sizes) == MAX_BLOCK_BYTES
    assert len(request_sizes) == 16


@pytest.mark.parametrize("offset", [0, 10**8])
def test_distant_seek_resets_the_block_size(offset):
    request_sizes = []
    file = open_zeros(10**9, request_sizes)
    file.seek(10**7)
    file.read(10**6)
    file.seek(offset)
    file.read(1)
    assert request_sizes == [10**6, MIN_BLOCK_BYTES]
