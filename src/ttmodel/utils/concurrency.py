"""Threads that run tasks in order of priority.

The standard executor has no priorities, and it makes Ctrl-C wait for every stalled socket.
"""

import contextvars
import itertools
import queue
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_EXCEPTION, CancelledError, Future, wait
from contextlib import closing
from functools import partial

POLL_INTERVAL_SECONDS = 0.1
Task = Callable[[], None]


class PriorityThreadPool:
    """At most `size` daemon threads, which stop taking tasks once `cancelled` is set."""

    def __init__(self, size: int, cancelled: threading.Event) -> None:
        self.cancelled = cancelled
        self._size = size
        self._task_numbers = itertools.count()
        self._queue: queue.PriorityQueue[tuple[Sequence[float], int, Task, Future[None]]] = queue.PriorityQueue()

    def submit(self, task: Task, priority: tuple[float, ...] = ()) -> Future[None]:
        """Queue `task`. The lowest `priority` runs first, and equal ones run in the order of submission.

        The task runs in a copy of the caller's context variables.
        """
        future: Future[None] = Future()
        task_number = next(self._task_numbers)
        try:
            self._queue.put((priority, task_number, partial(contextvars.copy_context().run, task), future))
        except queue.ShutDown:
            raise CancelledError from None
        if task_number < self._size:
            threading.Thread(target=self._run_worker, daemon=True).start()
        return future

    def wait(self, futures: list[Future[None]]) -> None:
        """Wait for all `futures`, or raise the first error. A running task may append to the list."""
        while True:
            done, pending = wait(list(futures), POLL_INTERVAL_SECONDS, FIRST_EXCEPTION)
            for future in done:
                future.result()
            if not pending and len(done) == len(futures):
                return
            if self.cancelled.is_set():
                raise CancelledError

    def close(self) -> None:
        """Cancel the queued tasks, without waiting for those that are running."""
        self.cancelled.set()
        self._queue.shutdown(immediate=True)

    def _run_worker(self) -> None:
        while True:
            try:
                _, _, task, future = self._queue.get()
            except queue.ShutDown:
                return
            if self.cancelled.is_set():
                return
            try:
                task()
                future.set_result(None)
            except Exception as error:
                future.set_exception(error)


def map_concurrently[Item, Result](
    function: Callable[[Item], Result], items: Sequence[Item], max_workers: int | None = None
) -> list[Result]:
    """Return `function(item)` for all `items`, computed in threads. The first error is raised after all have ended."""
    if len(items) < 2:
        return [function(item) for item in items]
    results: dict[int, Result] = {}

    def store_result(index: int) -> None:
        results[index] = function(items[index])

    with closing(PriorityThreadPool(max_workers or len(items), threading.Event())) as pool:
        futures = [pool.submit(partial(store_result, index)) for index in range(len(items))]
        wait(futures)
    for future in futures:
        future.result()
    return [results[index] for index in range(len(items))]
