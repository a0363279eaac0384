"""Compute hexadecimal SHA-256 digests, and derive random seeds from them."""

import hashlib
import json
from typing import BinaryIO

from agespan.common import heartbeat
from agespan.common.storage.paths import StoragePath, open_sequential

_SEED_HEX_DIGITS = 12  # A 48-bit seed is exact in JSON readers that parse numbers as doubles.


def compute_sha256(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def compute_file_sha256(path: StoragePath) -> str:
    with open_sequential(path) as file:
        return compute_stream_sha256(file)


def compute_stream_sha256(file: BinaryIO) -> str:
    """Return the SHA-256 of all of `file`, regardless of its current position."""
    file.seek(0)
    heartbeat.record_progress()
    return hashlib.file_digest(file, "sha256").hexdigest()  # type: ignore[call-overload]


def compute_fingerprint(*parts: object) -> str:
    """Return the SHA-256 of the JSON-serializable `parts`. Unlike `hash`, it is the same in every process."""
    return compute_sha256(json.dumps(parts, sort_keys=True).encode())


def derive_seed(*parts: object) -> int:
    """Return a random seed that depends only on the JSON-serializable `parts`."""
    return int(compute_fingerprint(*parts)[:_SEED_HEX_DIGITS], 16)
