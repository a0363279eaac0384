"""Make SIGTERM and SIGHUP unwind the stack as SIGINT does, so that `finally` blocks remove temporary files."""

import shutil
import signal
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import FrameType

_TERMINATION_SIGNALS = [number for number in signal.Signals if number.name in ("SIGTERM", "SIGHUP")]


class Terminated(SystemExit):
    """Raised once cleanup is complete. The exit status is 128 + the signal number, as shells report it."""

    def __init__(self, signal_number: int) -> None:
        super().__init__(128 + signal_number)
        self.signal_name = signal.Signals(signal_number).name


@contextmanager
def handle_termination() -> Iterator[None]:
    """Raise KeyboardInterrupt in the block on SIGTERM or SIGHUP, and `Terminated` after it.

    A signal that is ignored, as under nohup, or that already has a handler is left unchanged, so blocks may nest.
    """
    received_signals: list[int] = []

    def raise_interrupt(signal_number: int, frame: FrameType | None) -> None:
        if received_signals:  # A repeated signal must not interrupt the cleanup.
            return
        received_signals.append(signal_number)
        sigint_handler = signal.getsignal(signal.SIGINT)
        if callable(sigint_handler):  # Ray Train installs one that stops its workers.
            sigint_handler(signal.SIGINT, frame)
        raise KeyboardInterrupt

    handled_signals = [number for number in _get_settable_signals() if signal.getsignal(number) == signal.SIG_DFL]
    for number in handled_signals:
        signal.signal(number, raise_interrupt)
    try:
        yield
    finally:
        for number in handled_signals:
            signal.signal(number, signal.SIG_DFL)
        if received_signals:
            raise Terminated(received_signals[0]) from None


@contextmanager
def preserve_signal_handlers() -> Iterator[None]:
    """Restore the SIGTERM and SIGHUP handlers after the block. `ray.init` and `ray.shutdown` both replace them."""
    handlers = {number: signal.getsignal(number) for number in _get_settable_signals()}
    try:
        yield
    finally:
        for number, handler in handlers.items():
            if handler is not None:  # None means a handler that was not installed from Python.
                signal.signal(number, handler)


@contextmanager
def create_temporary_directory(prefix: str) -> Iterator[Path]:
    """Yield a directory that is also removed after SIGINT, SIGTERM or SIGHUP."""
    with handle_termination():
        directory = tempfile.mkdtemp(prefix=prefix)
        try:
            yield Path(directory)
        finally:
            try:
                shutil.rmtree(directory, ignore_errors=True)
            except KeyboardInterrupt:  # The signal arrived during the removal.
                shutil.rmtree(directory, ignore_errors=True)
                raise


def _get_settable_signals() -> list[signal.Signals]:
    """Return SIGTERM and SIGHUP, or an empty list on any thread but the main one, which alone may set handlers."""
    return _TERMINATION_SIGNALS if threading.current_thread() is threading.main_thread() else []
