"""This process's devices, and how many points to give one of them at a time."""

import contextlib
import functools
import queue
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax

from jaxscm._core.batching import cores, default_device, on_cpu

_MOST_ON_A_CORE = 256
_MOST_ON_A_GPU = 2**16
_WORK_ON_A_CORE = 2**16
_BYTES_ON_A_CORE = 2**26
_TABLE_BYTES_ON_A_CORE = 2**22
_BATCHES_PER_GPU = 2  # One runs while the host prepares the next.
_LANES_ON_A_CORE = 64  # XLA vectorises no shorter loop well, and a longer one leaves the cache.
_POINTS_WORTH_LANES = 2048  # Their program takes two more seconds to compile.
_WORK_IN_THE_LANES_OF_A_GPU = 2**22


class Demand(NamedTuple):
    """What one point needs, roughly."""

    work: int  # The numbers in one evaluation of the rates.
    result_bytes: int
    working_bytes: int
    table_bytes: int
    fills_vectors: bool  # Whether its own loops are long enough for a CPU's vector units.


class Capacity(NamedTuple):
    batches: int  # How many can run at once.
    devices: int
    is_cpu: bool
    memory: int  # In bytes, for one batch.

    def room(self, demand: Demand, points: int) -> int:
        """The size of a batch: a power of two, since each size is a separate compilation."""
        if self.is_cpu:  # Short enough to show progress, and to lose little if it is killed.
            most = min(_WORK_ON_A_CORE // demand.work, self.memory // demand.result_bytes)
            cached = _TABLE_BYTES_ON_A_CORE // max(demand.table_bytes, 1)
            return _power_of_two(min(most, cached, _MOST_ON_A_CORE))
        needed = demand.result_bytes + demand.working_bytes + demand.table_bytes
        most = min(self.memory // needed, _MOST_ON_A_GPU)
        return _power_of_two(min(most, 2 * points - 1))

    def lanes(self, demand: Demand, points: int) -> int | None:
        """How many of so many points take their steps together, or None for one after another."""
        if not self.is_cpu:
            return _power_of_two(_WORK_IN_THE_LANES_OF_A_GPU // demand.work)
        is_enough = points >= _POINTS_WORTH_LANES and self.room(demand, points) >= _LANES_ON_A_CORE
        return _LANES_ON_A_CORE if is_enough and not demand.fills_vectors else None


def _power_of_two(at_most: int) -> int:
    return 1 << max(at_most, 1).bit_length() - 1


def local_capacity() -> Capacity:
    devices = _devices()
    if on_cpu():
        return Capacity(max(cores(), len(devices)), len(devices), True, _BYTES_ON_A_CORE)
    free = min(_free_memory(device) for device in devices)
    batches = _BATCHES_PER_GPU * len(devices)
    return Capacity(batches, len(devices), False, free // (2 * _BATCHES_PER_GPU))


def _devices() -> list[Any]:
    """All local ones, or those that `jax.default_device` names."""
    chosen = default_device()
    return jax.local_devices(backend=chosen) if isinstance(chosen, str | None) else [chosen]


def _free_memory(device: Any) -> int:
    stats = device.memory_stats() or {}
    return stats.get("bytes_limit", 2**32) - stats.get("bytes_in_use", 0)


@functools.cache
def _idle(*devices: Any) -> "queue.SimpleQueue[Any]":
    idle = queue.SimpleQueue[Any]()
    for batch in range(local_capacity().batches):
        idle.put(devices[batch % len(devices)])
    return idle


@contextlib.contextmanager
def idle_device() -> Iterator[Any]:
    """Waits for its turn, so that a Dask worker with many threads does not overfill its GPU."""
    idle = _idle(*_devices())
    device = idle.get()
    try:
        yield device
    finally:
        idle.put(device)
