"""Corrupt files reproducibly."""

import random


def iter_bit_flips(path, flip_count):
    """Yield `flip_count` times, each time after rewriting `path` as its original content with one bit flipped."""
    original_content = path.read_bytes()
    rng = random.Random(0)
    for _ in range(flip_count):
        content = bytearray(original_content)
        byte_index = rng.randrange(len(content))
        content[byte_index] ^= 1 << rng.randrange(8)
        path.write_bytes(content)
        yield
