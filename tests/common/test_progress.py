"""The log lines of `track_progress`, with a fake clock."""

import logging
from types import SimpleNamespace

import pytest

from agespan.common import progress

ITEMS = list("abcdef")


@pytest.fixture(autouse=True)
def fake_clock(monkeypatch):
    """A clock that starts at 0, and at which two items complete each minute."""
    times = iter([0, 60, 60, 120, 120, 180, 180])
    monkeypatch.setattr(progress, "time", SimpleNamespace(monotonic=lambda: next(times)))


@pytest.fixture(autouse=True)
def info_log_level(caplog):
    caplog.set_level(logging.INFO, "agespan")


def track_items(estimated_seconds=None):
    return list(progress.track_progress(ITEMS, len(ITEMS), "Jobs", lambda: estimated_seconds))


def test_items_are_yielded_unchanged():
    assert track_items() == ITEMS


def test_first_line_reports_total(caplog):
    track_items()
    assert caplog.messages[0] == "Jobs: 0/6"


def test_remaining_time_comes_from_callback(caplog):
    track_items(estimated_seconds=120)
    assert caplog.messages[1] == "Jobs: 1/6, 0:02:00 left"


def test_remaining_time_is_extrapolated_without_estimate(caplog):
    track_items()
    assert caplog.messages[1:3] == ["Jobs: 1/6, 0:05:00 left", "Jobs: 3/6, 0:02:00 left"]


def test_last_line_reports_elapsed_time(caplog):
    track_items()
    assert caplog.messages[-1] == "Jobs: 6/6, took 0:03:00"
