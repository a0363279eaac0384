"""Record when this process last made progress, so that the driver can distinguish a hung job from a slow one."""

import time

LONG_CALL_GRACE_SECONDS = 3600
"""The `grace_seconds` for one library call that reports no progress, such as a download."""

_last_progress_time = time.monotonic()


def record_progress(grace_seconds: float = 0) -> None:
    """Record progress now, and do not count the next `grace_seconds` as idle. A longer grace period stays in effect."""
    global _last_progress_time
    _last_progress_time = max(_last_progress_time, time.monotonic() + grace_seconds)


def reset_heartbeat() -> None:
    """Record progress now, and cancel any grace period."""
    global _last_progress_time
    _last_progress_time = time.monotonic()


def get_idle_seconds() -> float:
    """Return the seconds since the last progress or the end of its grace period, or 0 during that period."""
    return max(time.monotonic() - _last_progress_time, 0)
