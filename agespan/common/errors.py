"""The two exception types that commands raise."""

from collections.abc import Iterator
from contextlib import contextmanager


class InputError(Exception):
    """An argument, a setting or an input file is invalid. The command line exits with status 2."""


class WorkError(Exception):
    """The input was valid, but the work failed. The command line exits with status 1."""


@contextmanager
def wrap_input_errors(message_prefix: str) -> Iterator[None]:
    """Convert an exception in the block to an InputError of `message_prefix` and the exception's first line.

    Model loaders need this, since they raise every type of exception, including AssertionError without a message.
    InputError and MemoryError propagate unchanged.
    """
    try:
        yield
    except InputError, MemoryError:
        raise
    except Exception as error:
        first_line = str(error).strip().partition("\n")[0]
        raise InputError(f"{message_prefix}: {first_line or type(error).__name__}") from error
