"""Where chunks run: in this process's threads, or on a Dask cluster."""

import contextlib
import itertools
import math
import threading
import time
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import CancelledError
from typing import Any

import jax

from jaxscm._core.background import first_finished, in_background
from jaxscm._core.batching import default_device
from jaxscm._core.errors import warn
from jaxscm.sweeps.chunk import Chunk, Task, solve_chunk
from jaxscm.sweeps.devices import Capacity, local_capacity
from jaxscm.sweeps.grid import Points

# A cluster may fill up later, so its work is cut for at least so many threads and workers.
_THREADS_TO_COME = 64
_DEVICES_TO_COME = 32
_PATIENCE = 5.0  # Seconds without a worker.
KILLED = (
    "The workers of one chunk died more often than Dask's distributed.scheduler.allowed-failures. "
    "Give them more memory or time, lower chunk_size, or raise that setting; a store resumes."
)


class Workers:
    def __init__(self, client: Any) -> None:
        if client is not None and not hasattr(client, "nthreads"):
            raise ValueError(
                f"client must be a dask.distributed.Client, got {type(client).__name__}; write "
                "Client(cluster) or Client(address)."
            )
        self._client, self._last_worker = client, time.monotonic()

    def capacity(self) -> Capacity:
        """On a cluster it waits for the first worker, whose devices may differ from ours."""
        if self._client is None:
            return local_capacity()
        asked = self._client.submit(local_capacity, pure=False)
        while not self._wait([asked]):
            pass
        threads = self._client.nthreads().values()
        batches = max(sum(threads), _THREADS_TO_COME)
        return asked.result()._replace(batches=batches, devices=max(len(threads), _DEVICES_TO_COME))

    def run(
        self, tasks: Iterable[tuple[Points, Task]]
    ) -> Generator[tuple[Points, Chunk], None, None]:
        """Chunks as they finish. Only a few are under way at a time, which bounds the memory."""
        if self._client is None:
            yield from _in_threads(tasks)
            return

        def send(task: Task) -> Any:
            return self._client.submit(_unpacked, _packed(task), pure=False)

        def window() -> int:  # An adaptive cluster grows only while tasks are waiting.
            return 2 * sum(self._client.nthreads().values()) + 4

        from distributed import KilledWorker

        try:
            yield from _as_finished(tasks, send, self._wait, window)
        except KilledWorker as error:
            error.add_note(KILLED)
            raise

    def _wait(self, futures: list[Any]) -> Iterable[Any]:
        """Returns within a second, so that a worker which joins gets work at once."""
        import distributed

        with contextlib.suppress(TimeoutError, CancelledError), self._client.as_current():
            distributed.wait(futures, 1, "FIRST_COMPLETED")
        if (done := [x for x in futures if x.done()]) or self._client.nthreads():
            self._last_worker = time.monotonic()
        elif time.monotonic() - self._last_worker > _PATIENCE:
            self._last_worker = math.inf
            warn(
                "The Dask cluster has no worker, so the sweep is waiting for one; scale the "
                "cluster up, or look at its queue and its logs. Ctrl-C ends the wait.",
                UserWarning,
            )
        return done


def _in_threads(tasks: Iterable[tuple[Points, Task]]) -> Iterator[tuple[Points, Chunk]]:
    """After Ctrl-C, each thread ends at its next pause."""
    batches = local_capacity().batches
    device = default_device()
    ended = threading.Event()

    def check_wanted() -> None:
        if ended.is_set():
            raise CancelledError

    def solve(task: Task) -> Chunk:
        with jax.default_device(device):
            return solve_chunk(task, check_wanted)

    try:
        yield from _as_finished(
            tasks, lambda task: in_background(solve, task), first_finished, lambda: batches + 1
        )
    finally:
        ended.set()


def _as_finished(
    tasks: Iterable[tuple[Points, Task]],
    submit: Callable[[Task], Any],
    wait: Callable[[list[Any]], Iterable[Any]],
    window: Callable[[], int],
) -> Iterator[tuple[Points, Chunk]]:
    waiting, running = iter(tasks), dict[Any, Points]()
    try:
        while True:
            for points, task in itertools.islice(waiting, max(window() - len(running), 0)):
                running[submit(task)] = points
            if not running:
                return
            for future in wait(list(running)):
                yield running.pop(future), future.result()
    finally:
        for future in running:
            future.cancel()


def _packed(task: Task) -> tuple[bool, bytes]:
    """Dask would search a task for its own objects, and hide a failure to unpickle it."""
    import cloudpickle

    return task.float64, cloudpickle.dumps(task)


def _unpacked(packed: tuple[bool, bytes]) -> Chunk:
    import cloudpickle

    float64, task = packed
    with jax.enable_x64(float64):
        return solve_chunk(cloudpickle.loads(task))
