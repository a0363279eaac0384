"""Allow only one command at a time to write to a directory, on any storage.

Lease files are numbered, and the highest number is the current lease. A command takes over by creating the next file,
which only one process can do. No clocks are compared between machines: a holder is alive if its file keeps changing.
A holder also locks a local file, so that a command on the same machine can tell without waiting.
"""

import logging
import re
import socket
import tempfile
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import filelock

from agespan.common.errors import InputError, WorkError
from agespan.common.signals import handle_termination
from agespan.common.storage.files import (
    create_exclusive_file,
    describe_os_error,
    is_disk_full,
    remove_partial_files,
    write_bytes,
)
from agespan.common.storage.listing import list_entry_names
from agespan.common.storage.paths import StoragePath, read_if_present

log = logging.getLogger(__name__)

RENEW_INTERVAL_SECONDS = 2.0
LEASE_TIMEOUT_SECONDS = 20.0
"""Another command may take over after the lease file has not changed for this long."""

_LEASE_FILE_PREFIX = ".agespan-lease-"
_TOKEN_PATTERN = "[0-9a-f]{32}"
_MAX_OUTAGE_SECONDS = 600
_POLLS_PER_RENEWAL = 8


class Lease:
    """The right to write to `directory`. It lasts while `path` has the highest number and starts with `token`."""

    def __init__(self, directory: StoragePath, number: int, token: str) -> None:
        self.directory = directory
        self.token = token
        self.path = _get_lease_path(directory, number)
        self._number = number
        self._last_renewal_time = time.monotonic()
        self._is_lost = False
        self._renewal_lock = threading.Lock()

    @property
    def is_recently_renewed(self) -> bool:
        """Whether the lease was renewed so recently that no other command can have taken over."""
        return not self._is_lost and time.monotonic() - self._last_renewal_time < LEASE_TIMEOUT_SECONDS / 2

    def check_ownership(self) -> None:
        """Raise WorkError if another command has taken over. Call this before writing to `directory`.

        During a storage outage, block for up to `_MAX_OUTAGE_SECONDS`, and then raise the OSError.
        """
        deadline = time.monotonic() + _MAX_OUTAGE_SECONDS
        while not self.is_recently_renewed:
            if self._is_lost:
                raise WorkError(f"Another agespan command took over {self.directory} while this one was stalled.")
            try:
                self.renew_ownership()
            except OSError as error:
                if is_disk_full(error) or time.monotonic() > deadline:
                    raise
                time.sleep(RENEW_INTERVAL_SECONDS)

    def renew_ownership(self) -> None:
        """Rewrite the lease file, or mark the lease as lost if another command has taken over."""
        with self._renewal_lock:
            start_time = time.monotonic()
            is_latest = max(_list_lease_numbers(self.directory), default=None) == self._number
            if not is_latest or not has_lease_token(self.path, self.token):
                self._is_lost = True
            if not self._is_lost:
                write_bytes(self.path, _make_lease_content(self.token))
                self._last_renewal_time = start_time


@contextmanager
def acquire_lease(directory: StoragePath) -> Iterator[Lease]:
    """Hold the lease of `directory` during the block, and renew it on a background thread.

    Remove the partial files of killed commands. Raise InputError if a running command holds the lease, or if
    `directory` is not writable.
    """
    token = uuid.uuid4().hex
    stop_event = threading.Event()
    with handle_termination(), _hold_local_lock(token):
        lease = _create_lease(directory, token)
        remove_partial_files(directory)
        renewal_thread = threading.Thread(target=_renew_until_stopped, args=[lease, stop_event], daemon=True)
        renewal_thread.start()
        try:
            yield lease
        finally:
            stop_event.set()
            renewal_thread.join()
            with suppress(OSError):  # A lease that cannot be removed expires.
                if has_lease_token(lease.path, token):
                    remove_partial_files(directory)
                    lease.path.unlink()


def get_lease_holder(directory: StoragePath, timeout_seconds: float) -> str | None:
    """Return the hostname of the running command that holds the lease of `directory`, or None if there is none.

    A holder on another machine counts as dead if it does not renew the lease within `timeout_seconds`.
    """
    lease_numbers = _list_lease_numbers(directory)
    if not lease_numbers:
        return None
    return _find_live_holder(_get_lease_path(directory, lease_numbers[-1]), timeout_seconds)


def has_lease_token(lease_path: StoragePath, token: str) -> bool:
    """Return whether `lease_path` exists and was written by the holder of `token`."""
    content = read_if_present(lease_path)
    return content is not None and content.startswith(token.encode())


def _create_lease(directory: StoragePath, token: str) -> Lease:
    """Create the next lease file in `directory`, and remove the previous ones. Raise as `acquire_lease` does."""
    try:
        previous_numbers = _list_lease_numbers(directory)
        if previous_numbers:
            hostname = _find_live_holder(_get_lease_path(directory, previous_numbers[-1]), LEASE_TIMEOUT_SECONDS)
            if hostname:
                raise InputError(f"Another agespan command, on {hostname}, is writing to {directory}.")
        lease = Lease(directory, max(previous_numbers, default=0) + 1, token)
        create_exclusive_file(lease.path, _make_lease_content(token))
        for number in previous_numbers:
            _get_lease_path(directory, number).unlink(missing_ok=True)
    except FileExistsError:
        raise InputError(f"Another agespan command is writing to {directory}.") from None
    except OSError as error:
        if is_disk_full(error):
            raise
        raise InputError(f"Cannot write to {directory}: {describe_os_error(error)}.") from None
    return lease


def _renew_until_stopped(lease: Lease, stop_event: threading.Event) -> None:
    while not stop_event.wait(RENEW_INTERVAL_SECONDS):
        with suppress(OSError):  # `check_ownership` reports an outage that persists.
            lease.renew_ownership()


def _find_live_holder(lease_path: StoragePath, timeout_seconds: float) -> str | None:
    """Return the hostname in `lease_path` if its holder is alive, otherwise None. Wait up to `timeout_seconds`."""
    initial_content = read_if_present(lease_path)
    deadline = time.monotonic() + timeout_seconds
    first_line = (initial_content or b"").decode(errors="replace").partition("\n")[0]
    token, _, hostname = first_line.partition(" ")
    if hostname == socket.gethostname() and re.fullmatch(_TOKEN_PATTERN, token):
        is_alive = _is_local_lock_held(token)
        if is_alive is not None:
            return hostname if is_alive else None
    if timeout_seconds == LEASE_TIMEOUT_SECONDS:  # The shorter wait of `agespan status` needs no message.
        log.info("Waiting up to %d s for the previous lease of %s to expire.", timeout_seconds, lease_path.parent)
    if _wait_for_renewal(lease_path, initial_content, deadline):
        return hostname or "another machine"
    return None


def _wait_for_renewal(lease_path: StoragePath, initial_content: bytes | None, deadline: float) -> bool:
    """Return True once `lease_path` differs from `initial_content`, or False if it is removed or `deadline` passes."""
    while True:
        content = read_if_present(lease_path)
        if content is None:
            return False
        if content != initial_content:
            return True
        if time.monotonic() >= deadline:
            return False
        time.sleep(RENEW_INTERVAL_SECONDS / _POLLS_PER_RENEWAL)


def _is_local_lock_held(token: str) -> bool | None:
    """Return whether a process holds the local lock of `token`, or None if the lock file is missing or inaccessible."""
    lock_path = _get_local_lock_path(token)
    if not lock_path.exists():
        return None
    try:
        with filelock.FileLock(lock_path, blocking=False):
            return False
    except filelock.Timeout:
        return True
    except PermissionError:  # The file belongs to another user.
        return None


@contextmanager
def _hold_local_lock(token: str) -> Iterator[None]:
    """Hold the local lock of `token` during the block. The operating system releases it if the process dies."""
    try:
        with filelock.FileLock(_get_local_lock_path(token)):
            yield
    finally:
        _get_local_lock_path(token).unlink(missing_ok=True)


def _get_local_lock_path(token: str) -> Path:
    return Path(tempfile.gettempdir(), f"agespan-{token}.lock")


def _make_lease_content(token: str) -> bytes:
    """Return `token`, the hostname, and a timestamp whose only purpose is to make each renewal differ."""
    return f"{token} {socket.gethostname()}\n{time.time_ns()}\n".encode()


def _get_lease_path(directory: StoragePath, number: int) -> StoragePath:
    return directory / f"{_LEASE_FILE_PREFIX}{number}"


def _list_lease_numbers(directory: StoragePath) -> list[int]:
    """Return the numbers of the lease files in `directory`, in ascending order."""
    matches = [re.fullmatch(rf"{_LEASE_FILE_PREFIX}(\d+)", name) for name in list_entry_names(directory)]
    return sorted(int(match[1]) for match in matches if match)
