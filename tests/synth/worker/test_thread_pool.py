import threading
import time

import pytest

from agespan.synth.worker.thread_pool import BackgroundThreadPool

TASK_COUNT = 20


class RecordingTask:
    """A slow task that records each of its starts and ends."""

    def __init__(self):
        self.events = []
        self.has_started = threading.Event()

    def __call__(self):
        self.events.append("start")
        self.has_started.set()
        time.sleep(0.01)
        self.events.append("end")


def submit_tasks(thread_pool):
    """Queue more tasks than there are threads, and return once the first is running."""
    task = RecordingTask()
    for _ in range(TASK_COUNT):
        thread_pool.submit_task("reading", task)
    task.has_started.wait()
    return task


def test_no_task_runs_during_pause():
    thread_pool = BackgroundThreadPool(2)
    with thread_pool.track_job():
        task = submit_tasks(thread_pool)
        with thread_pool.pause_tasks():
            events_at_pause = list(task.events)
            assert events_at_pause.count("start") == events_at_pause.count("end")
            time.sleep(0.05)
            assert task.events == events_at_pause


def test_failed_job_waits_for_its_tasks():
    thread_pool = BackgroundThreadPool(2)
    with pytest.raises(KeyError), thread_pool.track_job():  # noqa: PT012
        task = submit_tasks(thread_pool)
        raise KeyError
    assert task.events.count("end") == TASK_COUNT
