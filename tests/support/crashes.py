"""Simulate a crash between two storage operations."""

import itertools
from pathlib import Path


def interrupt_at_write(write_index, monkeypatch, operation):
    """Call `operation`, and raise KeyboardInterrupt in it instead of completing its atomic write number `write_index`.

    Writes count from 0, and exclude lease files. Return True if it was interrupted, and False if it finished first.
    """
    write_indices = itertools.count()
    original_replace = Path.replace

    def replace_or_interrupt(temporary_path, final_path):
        if "lease" not in final_path.name and next(write_indices) == write_index:
            raise KeyboardInterrupt
        return original_replace(temporary_path, final_path)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", replace_or_interrupt)
        try:
            operation()
        except KeyboardInterrupt:
            return True
    return False
