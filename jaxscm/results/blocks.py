"""Going through a variable a few numbers at a time, since a store may not fit into the memory."""

import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from jaxscm._core.lazy import xarray

AT_ONCE = 2**20  # Numbers.
Block = tuple[slice, ...]
Chunks = tuple[tuple[int, ...], ...]  # As in Dask: the lengths of the blocks along each axis.


def is_large(variable: "xarray.Variable") -> bool:
    is_index = isinstance(variable, xarray.IndexVariable)
    return variable.size > AT_ONCE and variable.dtype.kind in "biufc" and not is_index


def blocks(variable: "xarray.Variable") -> Iterator[Block]:
    """They cover it once. Unless Dask holds it, they follow the order of its numbers."""
    edges = [itertools.accumulate(lengths, initial=0) for lengths in _chunks(variable)]
    return itertools.product(*(itertools.starmap(slice, itertools.pairwise(x)) for x in edges))


def streamed(variable: "xarray.Variable", before_each: Callable[[], None]) -> "xarray.Variable":
    """As a Dask array, which xarray writes block by block.

    Each block is fetched on its own, so the user's cluster may compute it while the writing stays
    in this thread.
    """
    import dask.array

    users_scheduler = dask.config.get("scheduler", None)

    def fetch(block_info: dict[Any, Any]) -> np.ndarray:
        before_each()
        block = tuple(itertools.starmap(slice, block_info[None]["array-location"]))
        with dask.config.set(scheduler=users_scheduler):
            return variable[block].values

    empty = np.empty((0,) * variable.ndim, variable.dtype)
    # A name of its own keeps Dask from hashing all the numbers.
    name = f"block-{id(variable)}"
    data = dask.array.map_blocks(fetch, chunks=_chunks(variable), meta=empty, name=name)
    return variable.copy(data=data)


def _chunks(variable: "xarray.Variable") -> Chunks:
    if not is_large(variable):
        return tuple((size,) for size in variable.shape)
    if variable.chunks:
        # Small chunks are joined. A part of a large one would cost as much as all of it.
        numbers = max(AT_ONCE, math.prod(map(max, variable.chunks)))
        limit = numbers * variable.dtype.itemsize
        return variable.data.rechunk("auto", block_size_limit=limit).chunks
    chunks = []
    for axis, size in enumerate(variable.shape):
        length = max(AT_ONCE // math.prod(variable.shape[axis + 1 :]), 1)
        chunks.append(tuple(min(length, size - first) for first in range(0, size, length)))
    return tuple(chunks)
