"""A remote file that fetches little for random reads, and large blocks for sequential ones."""

import io
from collections.abc import Callable

MIN_BLOCK_BYTES = 8 * 2**10
MAX_BLOCK_BYTES = 32 * 2**20
# Downloading a gap of this size takes less time than the round trip of another request.
_MAX_GAP_BYTES = 256 * 2**10


class ReadAheadFile(io.BufferedIOBase):
    """A read-only file of `size` bytes that caches one block.

    Each block is as long as the current run of sequential reads, between `min_block_bytes` and `MAX_BLOCK_BYTES`, so
    blocks double in size until a seek ends the run. `fetch_range(offset, byte_count)` makes one request, and
    `close_source` closes the underlying file.
    """

    def __init__(
        self,
        fetch_range: Callable[[int, int], bytes],
        close_source: Callable[[], None],
        size: int,
        min_block_bytes: int,
    ) -> None:
        self._fetch_range = fetch_range
        self._close_source = close_source
        self._size = size
        self._min_block_bytes = min_block_bytes
        self._position = 0
        self._block = b""
        self._block_start = 0
        self._run_start = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        origin = {io.SEEK_SET: 0, io.SEEK_CUR: self._position, io.SEEK_END: self._size}[whence]
        if origin + offset < 0:
            raise ValueError(f"Cannot seek to the negative position {origin + offset}.")
        self._position = origin + offset
        return self._position

    def read(self, size: int | None = -1) -> bytes:
        if self.closed:
            raise ValueError("Cannot read from a closed file.")
        remaining_bytes = max(self._size - self._position, 0)
        byte_count = remaining_bytes if size is None or size < 0 else min(size, remaining_bytes)
        data = self._read_from_block(byte_count)
        missing_bytes = byte_count - len(data)
        if missing_bytes:
            self._fetch_block(missing_bytes)
            data += self._read_from_block(missing_bytes)
        return data

    def close(self) -> None:
        if not self.closed:
            super().close()
            self._block = b""
            self._close_source()

    def _read_from_block(self, byte_count: int) -> bytes:
        """Return up to `byte_count` cached bytes at the current position, and advance the position past them."""
        start = self._position - self._block_start
        data = self._block[start : start + byte_count] if start >= 0 else b""
        self._position += len(data)
        return data

    def _fetch_block(self, required_bytes: int) -> None:
        """Replace the cached block with one that starts at the current position and has at least `required_bytes`."""
        gap_bytes = self._position - (self._block_start + len(self._block))
        is_sequential = bool(self._block) and 0 <= gap_bytes <= _MAX_GAP_BYTES
        if not is_sequential:
            self._run_start = self._position
        run_bytes = self._position - self._run_start
        read_ahead_bytes = min(max(run_bytes, self._min_block_bytes), MAX_BLOCK_BYTES)
        byte_count = min(max(required_bytes, read_ahead_bytes), self._size - self._position)
        self._block = self._fetch_range(self._position, byte_count)
        self._block_start = self._position
