"""Work in other threads, so that Ctrl-C reaches the main one while XLA compiles or runs."""

import atexit
import concurrent.futures
import sys
import threading
import time
from collections.abc import Callable, Collection
from concurrent.futures import Future
from typing import Any, TypeVar

from jaxscm._core.errors import users_line, working_for

Result = TypeVar("Result")

_NAME = "jaxscm worker"


def in_background(function: Callable[..., Result], *arguments: Any) -> Future[Result]:
    future = Future[Result]()
    line = users_line()

    def run() -> None:
        working_for.set(line)
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(function(*arguments))
            except BaseException as error:
                future.set_exception(error)

    threading.Thread(target=run, name=_NAME, daemon=True).start()
    return future


def first_finished(futures: Collection[Future[Result]]) -> set[Future[Result]]:
    """Waits in short turns, since on Windows a signal does not end a wait."""
    while not (done := concurrent.futures.wait(futures, 0.2, "FIRST_COMPLETED").done):
        pass
    return done


def wait_for(array: Any) -> None:
    """Python may exit while a thread waits here. In JAX's own wait, that aborts the process."""
    began = time.perf_counter()
    while not array.is_ready():
        time.sleep(min((time.perf_counter() - began) / 50, 0.1))


@atexit.register
def _finish() -> None:
    """XLA may crash if it is torn down while it works. Dying of Ctrl-C tears nothing down."""
    interrupted = isinstance(getattr(sys, "last_value", None), KeyboardInterrupt)
    deadline = time.monotonic() + 1
    for thread in threading.enumerate():
        if thread.name == _NAME:
            thread.join(max(deadline - time.monotonic(), 0) if interrupted else None)
