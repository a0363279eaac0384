"""Send progress and warnings from training workers to the driver."""

import logging
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from ray.util.queue import Queue

from agespan.cluster.capacity import get_local_node_selector

log = logging.getLogger("agespan")


class _ProgressEvent(NamedTuple):
    """An item that the training loop of rank 0 yielded."""

    item: Any


class _LogMessage(NamedTuple):
    """A picklable log record."""

    level: int
    text: str


class EventSender:
    """The workers' end of the queue. It can be pickled."""

    def __init__(self, queue: Queue) -> None:
        self._queue = queue

    def send_progress(self, item: Any) -> None:
        self._queue.put_nowait(_ProgressEvent(item))

    @contextmanager
    def forward_warnings(self) -> Iterator[None]:
        """Send what this process logs to the `agespan` logger at level WARNING or above."""
        handler = _QueueHandler(self._queue)
        log.addHandler(handler)
        try:
            yield
        finally:
            log.removeHandler(handler)


class _QueueHandler(logging.Handler):
    """Puts this process's warnings and errors on `queue`."""

    def __init__(self, queue: Queue) -> None:
        super().__init__(logging.WARNING)
        self._queue = queue
        self._process_id = os.getpid()

    def emit(self, record: logging.LogRecord) -> None:
        if os.getpid() == self._process_id:  # A forked data loader inherits the handler, and cannot call Ray.
            self._queue.put_nowait(_LogMessage(record.levelno, record.getMessage()))


@contextmanager
def receive_events(on_progress: Callable[[Iterator[Any]], None]) -> Iterator[EventSender]:
    """Yield a sender. On a thread, pass an iterator of its items to `on_progress`, and log its warnings."""
    # On the driver's node, the queue outlives the loss of any worker's node.
    placement_options = {"num_cpus": 0, "label_selector": get_local_node_selector()}
    queue = Queue(actor_options={**placement_options, "max_restarts": -1, "max_task_retries": -1})
    reader_thread = threading.Thread(target=on_progress, args=[_read_progress(queue)], daemon=True)
    reader_thread.start()
    try:
        yield EventSender(queue)
    finally:
        queue.put(None)
        reader_thread.join()
        queue.shutdown(force=True)


def _read_progress(queue: Queue) -> Iterator[Any]:
    """Yield the progress items from `queue` until it delivers None, and log each distinct message once."""
    logged_messages = set[_LogMessage]()
    for event in iter(queue.get, None):
        if isinstance(event, _ProgressEvent):
            yield event.item
        elif event not in logged_messages:
            logged_messages.add(event)
            log.log(event.level, "%s", event.text)
