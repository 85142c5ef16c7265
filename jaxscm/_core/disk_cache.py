"""Keeping programs from one process to the next.

JAX's cache holds compiled programs, but finds one only after tracing it again, which takes seconds.
So the traces are kept too. A trace is kept only if it holds nothing of a user's code, so that its
name covers all it depends on: the arguments' kinds, JAX's settings, and the code of jaxscm and of
the libraries.
"""

import contextlib
import dataclasses
import enum
import gzip
import hashlib
import os
import zlib
from collections.abc import Iterator
from importlib.metadata import version
from pathlib import Path
from typing import Any

import jax
from jax.experimental.compilation_cache import compilation_cache

from jaxscm._core import cache_folder, internals
from jaxscm._core.cache_folder import CacheFolder
from jaxscm._core.filenames import PathLike, as_path

_LIBRARIES = "jax", "jaxlib", "diffrax", "equinox", "optimistix", "numpy", "scipy"
# Taken at import, since a file that is edited later is not the code that runs.
_SOURCES = [
    (path, (status := path.stat()).st_mtime_ns, status.st_size)
    for path in sorted(Path(__file__).parents[1].rglob("*.py"))
]

_USUAL_LIMIT = 2**30
_LEAST_SECONDS = 0.05  # A program that compiles faster is not kept.

_cache: CacheFolder | None = None


def enable_disk_cache(folder: PathLike | None = None) -> Path:
    """Keep compiled programs on disk, so that a restarted notebook need not compile them again.

    They go into the subfolder `jaxscm-compiled`, which is safe to delete. It is kept below 1 GiB,
    or below `JAX_COMPILATION_CACHE_MAX_SIZE` bytes if that is set. This sets JAX's cache for the
    whole process. JAX runs what it finds there, so choose a folder that only you can write to.

    Args:
        folder: by default `JAX_COMPILATION_CACHE_DIR` if that is set, or else `jaxscm` in
            `XDG_CACHE_HOME` or `~/.cache`.

    Returns:
        The folder.

    Raises:
        OSError: if the folder cannot be made or written to.
    """
    global _cache
    if not isinstance(folder, str | os.PathLike | None):
        raise ValueError(f"folder must be a path or None, got {folder!r}.")
    usual = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "jaxscm"
    folder = folder or os.environ.get("JAX_COMPILATION_CACHE_DIR") or usual
    if "://" in str(folder):
        raise ValueError(f"The cache needs a folder on this machine, got {folder}; give one.")
    path = as_path(folder).absolute()
    limit = jax.config.values["jax_compilation_cache_max_size"]
    if limit < 0:
        limit = _USUAL_LIMIT if _cache is None else _cache.most_bytes
    cache = CacheFolder(path / cache_folder.NAME, limit)
    for each in (path, cache.path):
        each.mkdir(mode=0o700, parents=True, exist_ok=True)
    cache.remove_damaged()
    cache.trim()

    jax.config.update("jax_compilation_cache_dir", str(cache.path))
    jax.config.update("jax_compilation_cache_max_size", -1)  # `trim` takes its place.
    jax.config.update("jax_persistent_cache_min_compile_time_secs", _LEAST_SECONDS)
    compilation_cache.reset_cache()  # JAX looks for its folder only once.
    if _cache is None:
        jax.monitoring.register_event_duration_secs_listener(_trim_after_compiling)
    _cache = cache
    return path


def _trim_after_compiling(event: str, duration_secs: float, **_: object) -> None:
    """JAX has written its entry by now, for our programs and for the user's alike."""
    if _cache and event == internals.COMPILED_EVENT and duration_secs >= _LEAST_SECONDS:
        _cache.trim()


def with_kept_trace(function: Any, leaves: list[Any], signature: tuple[Any, ...]) -> Any:
    """The jitted `function`, or its equal from disk. It must return built-in containers."""
    settings = jax.config.values
    cache = _cache
    on_cpu = jax.default_backend() == "cpu"  # Elsewhere, a trace would also depend on the device.
    if not (cache and settings["jax_enable_compilation_cache"] and on_cpu):
        return function
    parts = [*_parts(signature)]
    if None in parts:
        return function
    context = sorted(settings.items()), [*map(version, _LIBRARIES)], _SOURCES
    path = cache.path / f"{hashlib.sha256(repr((parts, context)).encode()).hexdigest()}-trace"
    try:
        trace = gzip.decompress(path.read_bytes())
    except (OSError, EOFError, zlib.error):
        trace = b""
    if not trace:
        trace = bytes(jax.export.export(function)(*leaves).serialize())
        with contextlib.suppress(OSError):  # A full disk costs only time.
            path.write_bytes(gzip.compress(trace, 1))
        cache.trim()
    return jax.jit(jax.export.deserialize(bytearray(trace)).call)


def _parts(x: object) -> Iterator[str | None]:
    """Its classes and plain values, which with our source say all about it. None for any other."""
    if isinstance(x, jax.tree_util.PyTreeDef):
        yield from _parts((x.node_data(), *x.children()))
    elif isinstance(x, type):
        is_ours = x.__module__.partition(".")[0] in ("jaxscm", "builtins", "collections")
        yield f"{x.__module__}.{x.__qualname__}" if is_ours else None
    elif isinstance(x, tuple | list):
        for item in (type(x), len(x), *x):
            yield from _parts(item)
    elif isinstance(x, enum.Enum):
        yield from _parts((type(x), x.value))
    elif dataclasses.is_dataclass(x):
        yield from _parts((type(x), *(getattr(x, field.name) for field in dataclasses.fields(x))))
    else:
        is_plain = x is None or type(x) in (bool, int, float, str) or internals.is_blank_field(x)
        yield repr(x) if is_plain else None
