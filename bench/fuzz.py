"""Fuzz the RecordIO and .bin readers, with limits on memory and time: python -m bench.fuzz

A reader must either read each corrupted file or raise an InputError that names it. Any other outcome ends the run.
"""

import argparse
import io
import pickle
import random
import resource
import signal
import tempfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import numpy as np

from agespan import InputError
from agespan.manifests.formats.recordio import write_recordio
from agespan.manifests.formats.verification_bin import decode_verification_image, read_verification_set
from agespan.manifests.images import InvalidImageError, encode_jpeg, read_photo
from agespan.manifests.readers.collection import PhotoSettings, read_collection

FuzzFunction = Callable[[Path, random.Random], None]

_MEMORY_LIMIT_BYTES = 2**30
_TIMEOUT_SECONDS = 5
_HEADER_BYTE_COUNT = 64
_JPEG = encode_jpeg(np.zeros((8, 8, 3), np.uint8), synthetic=False)
_BOUNDARY_VALUES = [
    b"\xff" * 4,
    b"\0" * 4,
    b"\xff\xff\xff\x1f",  # The maximum length of a RecordIO record.
    b"\x0a\x23\xd7\xce",  # RecordIO's magic number.
    b"\0\0\xc0\x7f",  # A float32 NaN.
    b"9" * 18,
    b"\n",
    b"-",
]


def _corrupt_bytes(data: bytes, rng: random.Random) -> bytes:
    """Apply one to four random insertions, replacements, deletions or truncations, half of them to the header."""
    for _ in range(rng.randint(1, 4)):
        max_offset = min(len(data), rng.choice((_HEADER_BYTE_COUNT, len(data))))
        offset = rng.randrange(max_offset + 1)
        inserted = rng.choice([rng.randbytes(1), rng.choice(_BOUNDARY_VALUES), data[offset // 2 : offset], b""])
        # Overwriting is the likeliest mutation, because it keeps the offsets of later records valid.
        deleted_count = rng.choice((0, len(inserted), len(inserted), len(inserted), 40, len(data)))
        data = data[:offset] + inserted + data[offset + deleted_count :]
    return data


def _fuzz_recordio(directory: Path, rng: random.Random) -> None:
    """Write a corrupted RecordIO file and its index to `directory`, and read all of its images."""
    image = _JPEG[: rng.choice((9, len(_JPEG)))]
    record_file = io.BytesIO()
    index_file = io.BytesIO()
    write_recordio(record_file, index_file, [[image] * 2] * 3)
    for file_name, file in (("train.rec", record_file), ("train.idx", index_file)):
        content = file.getvalue()
        if rng.random() < 0.7:
            content = _corrupt_bytes(content, rng)
        (directory / file_name).write_bytes(content)
    collection = read_collection(directory / "train.rec", PhotoSettings(), 0)
    for photo_paths in collection.paths_by_name.values():
        for photo_path in photo_paths:
            with suppress(InvalidImageError):
                read_photo(photo_path)


def _fuzz_verification_bin(directory: Path, rng: random.Random) -> None:
    """Write a corrupted .bin verification set to `directory`, and read all of its images."""
    image = rng.choice([_JPEG, np.frombuffer(_JPEG, np.uint8)])
    genuine_flags = rng.choice([[True, False] * 5, np.arange(10) % 2 == 0])
    content = pickle.dumps(([image] * 20, genuine_flags), protocol=rng.randint(0, 5))
    path = directory / "pack.bin"
    path.write_bytes(_corrupt_bytes(content, rng))
    for encoded_image in set(read_verification_set(path).encoded_images):
        with suppress(InvalidImageError):
            decode_verification_image(encoded_image)


def _run_trial(fuzz_reader: FuzzFunction, directory: Path, seed: int) -> bool:
    """Return True if the file was read, and False if it was rejected with an InputError that names it."""
    signal.alarm(_TIMEOUT_SECONDS)  # SIGALRM terminates the process, so a reader cannot catch the timeout.
    try:
        fuzz_reader(directory, random.Random(seed))
    except InputError as error:
        if str(directory) not in str(error):
            raise
        return False
    finally:
        signal.alarm(0)
    return True


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--files", dest="file_count", type=int, default=50_000, help="number of files per reader")
    file_count = parser.parse_args().file_count
    resource.setrlimit(resource.RLIMIT_DATA, (_MEMORY_LIMIT_BYTES, _MEMORY_LIMIT_BYTES))
    with tempfile.TemporaryDirectory() as directory:
        for format_name, fuzz_reader in (("recordio", _fuzz_recordio), ("bin", _fuzz_verification_bin)):
            read_count = sum(_run_trial(fuzz_reader, Path(directory), seed) for seed in range(file_count))
            print(f"{format_name}: {read_count:,} read and {file_count - read_count:,} rejected")


if __name__ == "__main__":
    main()
