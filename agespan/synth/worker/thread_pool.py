"""Background threads that read, score and store images, so that the main thread keeps the GPU busy."""

import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from agespan.common.timer import StageTimer


class BackgroundThreadPool:
    """Starts tasks in submission order, so a task may wait for an earlier one without a deadlock.

    The threads last as long as the worker, because GPU libraries repeat their initialization in each new thread.
    """

    def __init__(self, thread_count: int) -> None:
        self._executor = ThreadPoolExecutor(thread_count)
        self._timer = StageTimer()
        self._submitted_futures: list[Future[Any]] = []
        self._state_changed = threading.Condition()
        self._running_count = 0
        self._is_paused = False

    @contextmanager
    def track_job(self) -> Iterator[StageTimer]:
        """Yield a new timer for the stages of one job. On exit, even by an exception, wait for all its tasks."""
        self._timer = StageTimer()
        try:
            yield self._timer
        finally:
            wait(self._submitted_futures)
            self._submitted_futures.clear()

    def time_stage(self, stage: str) -> AbstractContextManager[None]:
        """Return a context that adds its duration to `stage` in the current job's timer."""
        return self._timer(stage)

    def submit_task[Result](self, stage: str, task: Callable[..., Result], *arguments: Any) -> Future[Result]:
        """Queue `task(*arguments)`, and count its running time towards `stage`."""
        future = self._executor.submit(self._run_task, self.time_stage(stage), task, *arguments)
        self._submitted_futures.append(future)
        return future

    def map[Result](self, task: Callable[[Any], Result], items: Iterable[Any]) -> Iterator[Result]:
        """Apply `task` to `items` on the same threads. These calls are neither timed nor paused."""
        return self._executor.map(task, items)

    def wait_for_results[Result](self, futures: Iterable[Future[Result]]) -> list[Result]:
        """Return the results of `futures`. The GPU is idle meanwhile, which the stage `waiting` records."""
        with self.time_stage("waiting"):
            return [future.result() for future in futures]

    @contextmanager
    def pause_tasks(self) -> Iterator[None]:
        """Wait for running tasks and start no others until exit, as onnxruntime could break a CUDA graph capture."""
        with self._state_changed:
            self._is_paused = True
            try:
                self._state_changed.wait_for(lambda: self._running_count == 0)
                yield
            finally:
                self._is_paused = False
                self._state_changed.notify_all()

    def _run_task[Result](
        self, timing_context: AbstractContextManager[None], task: Callable[..., Result], *arguments: Any
    ) -> Result:
        """Wait until the pool is not paused, and return `task(*arguments)`."""
        with self._state_changed:
            self._state_changed.wait_for(lambda: not self._is_paused)
            self._running_count += 1
        try:
            with timing_context:
                return task(*arguments)
        finally:
            with self._state_changed:
                self._running_count -= 1
                self._state_changed.notify_all()
