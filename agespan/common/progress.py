"""Report progress and the remaining time: as a bar on a terminal, otherwise as log lines."""

import logging
import math
import time
from collections.abc import Callable, Iterable, Iterator
from datetime import timedelta

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

log = logging.getLogger(__name__)

EtaCallback = Callable[[], float | None] | None
"""Returns the estimated remaining seconds, or None if it has no estimate."""

_LOG_INTERVAL_SECONDS = 10


def track_progress[Item](
    items: Iterable[Item], total: int, label: str, estimate_remaining_seconds: EtaCallback = None, batch_size: int = 1
) -> Iterator[Item]:
    """Yield `items`, and report under `label` how many of `total` are complete.

    The remaining time comes from `estimate_remaining_seconds`, or else from the rate so far. That rate assumes that
    items complete in batches of `batch_size`.
    """
    if total == 1:
        log.info("%s.", label)
        yield from items
        return
    console = Console(stderr=True)
    show_bar = console.is_terminal and total > 0 and log.isEnabledFor(logging.INFO)
    columns = [TextColumn(label), BarColumn(), MofNCompleteColumn(), TextColumn("{task.description}")]
    with Progress(*columns, console=console, disable=not show_bar, redirect_stdout=False) as bar:
        task_id = bar.add_task("", total=total)
        start_time = time.monotonic()
        last_log_time = start_time
        if total and not show_bar:
            log.info("%s: 0/%d", label, total)
        for item_count, item in enumerate(items, 1):
            now = time.monotonic()
            elapsed_seconds = now - start_time
            remaining_seconds = estimate_remaining_seconds() if estimate_remaining_seconds else None
            if remaining_seconds is None:
                remaining_seconds = _extrapolate_remaining_seconds(elapsed_seconds, item_count, total, batch_size)
            if item_count < total:
                status = f"{_format_duration(remaining_seconds)} left"
            else:
                status = f"took {_format_duration(elapsed_seconds)}"
            bar.update(task_id, completed=item_count, description=status)
            if not show_bar and (item_count == total or now - last_log_time >= _LOG_INTERVAL_SECONDS):
                log.info("%s: %d/%d, %s", label, item_count, total, status)
                last_log_time = now
            yield item


def _extrapolate_remaining_seconds(elapsed_seconds: float, item_count: int, total: int, batch_size: int) -> float:
    """Assume a constant rate, and that the whole batch of item number `item_count` is complete."""
    batch_count = math.ceil(item_count / batch_size)
    completed_count = min(batch_count * batch_size, total)
    return elapsed_seconds / completed_count * (total - completed_count)


def _format_duration(seconds: float) -> str:
    return str(timedelta(seconds=round(seconds)))
