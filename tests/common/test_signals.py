import signal
from contextlib import contextmanager

import pytest

from agespan.common.signals import Terminated, create_temporary_directory, handle_termination


@contextmanager
def replace_signal_handler(signal_number, handler):
    previous_handler = signal.signal(signal_number, handler)
    try:
        yield
    finally:
        signal.signal(signal_number, previous_handler)


@pytest.mark.parametrize("signal_number", [signal.SIGTERM, signal.SIGHUP])
def test_signal_removes_temporary_directory(signal_number):
    with (
        replace_signal_handler(signal_number, signal.SIG_DFL),  # Ray may have installed a handler in this process.
        pytest.raises(Terminated) as exception_info,
        create_temporary_directory("agespan-test-") as directory,
    ):
        signal.raise_signal(signal_number)
    assert exception_info.value.code == 128 + signal_number
    assert not directory.exists()


def test_ignored_signal_stays_ignored():
    with replace_signal_handler(signal.SIGHUP, signal.SIG_IGN), handle_termination():
        assert signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
