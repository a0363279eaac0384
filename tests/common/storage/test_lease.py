"""Leases against a second process that is running, stopped or killed."""

import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from unittest.mock import patch

import pytest

from agespan import InputError, WorkError
from agespan.common.storage import lease
from agespan.common.storage.files import PARTIAL_SUFFIX, write_bytes
from agespan.common.storage.lease import acquire_lease, get_lease_holder
from agespan.common.storage.listing import list_entry_names
from tests.support.local_cluster import start_process

RENEW_INTERVAL_SECONDS = 0.1
LEASE_TIMEOUT_SECONDS = 1.5
HOLDER_PROGRAM = f"""
import sys, tempfile
from agespan.common.storage import lease, paths

tempfile.tempdir = sys.argv[2] or None
lease.RENEW_INTERVAL_SECONDS = {RENEW_INTERVAL_SECONDS}
lease.LEASE_TIMEOUT_SECONDS = {LEASE_TIMEOUT_SECONDS}
with lease.acquire_lease(paths.parse_path(sys.argv[1])) as held_lease:
    print(flush=True)
    input()
    held_lease.check_ownership()
"""


@pytest.fixture(autouse=True)
def short_timeouts(monkeypatch):
    monkeypatch.setattr(lease, "RENEW_INTERVAL_SECONDS", RENEW_INTERVAL_SECONDS)
    monkeypatch.setattr(lease, "LEASE_TIMEOUT_SECONDS", LEASE_TIMEOUT_SECONDS)


@contextmanager
def start_holder(directory, lock_directory=""):
    """Yield a process that holds the lease of `directory`, and kill it after the block.

    A separate `lock_directory` hides its local lock, so that it appears to be on another machine.
    """
    command = [sys.executable, "-c", HOLDER_PROGRAM, directory, lock_directory]
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with start_process(command, text=True, **pipes) as process:
        assert process.stdout.readline(), process.stderr.read()
        yield process


def test_remote_lease_lasts_until_holder_dies(storage_directory, tmp_path):
    with start_holder(storage_directory, lock_directory=tmp_path), patch.object(lease, "LEASE_TIMEOUT_SECONDS", 60):
        assert get_lease_holder(storage_directory, timeout_seconds=60)
        with pytest.raises(InputError, match="Another agespan command, on"), acquire_lease(storage_directory):
            pass
    assert get_lease_holder(storage_directory, timeout_seconds=0.3) is None
    with acquire_lease(storage_directory):
        lease_names = [name for name in list_entry_names(storage_directory) if not name.endswith(PARTIAL_SUFFIX)]
        assert len(lease_names) == 1
    assert list_entry_names(storage_directory) == set()


def test_stopped_local_holder_keeps_lease(tmp_path):
    with start_holder(tmp_path) as process:
        process.send_signal(signal.SIGSTOP)
        with pytest.raises(InputError, match="Another agespan command"), acquire_lease(tmp_path):
            pass


def test_lease_of_dead_local_holder_is_acquired_without_waiting(tmp_path, monkeypatch):
    with start_holder(tmp_path):
        pass
    monkeypatch.setattr(lease.time, "sleep", lambda _: pytest.fail("acquire_lease waited"))
    with acquire_lease(tmp_path) as held_lease:
        assert held_lease.is_recently_renewed


def test_acquisition_removes_partial_files(tmp_path):
    partial_path = tmp_path / f".shard.1{PARTIAL_SUFFIX}"
    partial_path.touch()
    with acquire_lease(tmp_path):
        assert not partial_path.exists()


def test_stalled_holder_fails_without_damaging_new_lease(bucket, tmp_path):
    with start_holder(bucket, lock_directory=tmp_path) as process:
        process.send_signal(signal.SIGSTOP)
        with acquire_lease(bucket) as new_lease:
            process.send_signal(signal.SIGCONT)
            _, stderr = process.communicate("\n")
            assert "took over" in stderr
            new_lease.renew_ownership()
            new_lease.check_ownership()


def test_only_one_concurrent_takeover_succeeds(bucket, tmp_path):
    def try_acquire_lease(cleanup):
        try:
            cleanup.enter_context(acquire_lease(bucket))
        except InputError:
            return False
        return True

    thread_count = 6
    with start_holder(bucket, lock_directory=tmp_path):
        pass
    with ExitStack() as cleanup, ThreadPoolExecutor(thread_count) as executor:
        results = list(executor.map(try_acquire_lease, [cleanup] * thread_count))
    assert results.count(True) == 1


def test_ownership_check_blocks_until_outage_ends(tmp_path, monkeypatch):
    outage_end_time = time.monotonic() + 1.2

    def write_after_outage(path, data):
        if time.monotonic() < outage_end_time:
            raise ConnectionError
        write_bytes(path, data)

    monkeypatch.setattr(lease, "write_bytes", write_after_outage)
    with acquire_lease(tmp_path) as held_lease:
        time.sleep(0.6 * LEASE_TIMEOUT_SECONDS)  # The lease is fresh for half of its timeout.
        held_lease.check_ownership()
        assert time.monotonic() >= outage_end_time


def test_lease_is_lost_to_higher_number(tmp_path):
    with acquire_lease(tmp_path) as held_lease:
        (tmp_path / ".agespan-lease-2").touch()
        held_lease.renew_ownership()
        with pytest.raises(WorkError, match="took over"):
            held_lease.check_ownership()
