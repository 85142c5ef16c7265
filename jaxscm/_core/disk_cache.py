"""Keeping programs from one process to the next.

JAX's cache holds compiled programs, but finds one only after tracing it again, which takes seconds.
So the traces are kept too. A trace is kept only if it holds nothing of a user's code, so that its
name covers all it depends on: the arguments' kinds, JAX's settings, and the code of jaxscm and of
the libraries.
"""

import contextlib
import dataclasses
import gzip
import hashlib
import os
import time
import zlib
from importlib.metadata import version
from pathlib import Path
from typing import Any

import jax
from jax.experimental.compilation_cache import compilation_cache

from jaxscm._core import internals

_LIBRARIES = "jax", "jaxlib", "diffrax", "equinox", "optimistix", "numpy", "scipy"
# Taken at import, since a file that is edited later is not the code that runs.
_SOURCES = [
    (path, (status := path.stat()).st_mtime_ns, status.st_size)
    for path in sorted(Path(__file__).parents[1].rglob("*.py"))
]

_trace_folder: Path | None = None


def enable_disk_cache(folder: str | os.PathLike[str] | None = None) -> Path:
    """Keep compiled programs on disk, so that a restarted notebook need not compile them again.

    This sets JAX's cache for the whole process. JAX runs what it finds there, so choose a folder
    that only you can write to. It is safe to delete.

    Args:
        folder: by default `JAX_COMPILATION_CACHE_DIR` if that is set, or else `jaxscm` in
            `XDG_CACHE_HOME` or `~/.cache`.

    Returns:
        The folder.

    Raises:
        OSError: if the folder cannot be made or written to.
    """
    if not isinstance(folder, str | os.PathLike | None):
        raise ValueError(f"folder must be a path or None, got {folder!r}.")
    usual = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "jaxscm"
    path = Path(folder or os.environ.get("JAX_COMPILATION_CACHE_DIR") or usual)
    path = path.expanduser().absolute()
    path.mkdir(mode=0o700, parents=True, exist_ok=True)
    _remove_damaged(path)
    jax.config.update("jax_compilation_cache_dir", str(path))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.05)
    compilation_cache.reset_cache()  # JAX looks for its folder only once.
    global _trace_folder
    _trace_folder = path
    return path


def _remove_damaged(folder: Path) -> None:
    """JAX never rewrites an entry that a killed process cut off. Each is read once to see."""
    if internals.decompress_executable is None:
        return  # JAX then warns of such an entry, and compiles its program again.
    marker = folder / "checked"
    began = time.time()
    checked = marker.stat().st_mtime if marker.exists() else 0
    for entry in folder.glob("*-cache"):
        try:
            if entry.stat().st_ctime >= checked:
                internals.decompress_executable(entry.read_bytes())
        except Exception:  # Each compression has an error of its own.
            entry.unlink(missing_ok=True)
    marker.touch()
    os.utime(marker, (began - 2, began - 2))  # Some file systems count in steps of two seconds.


def with_kept_trace(function: Any, leaves: list[Any], signature: tuple[Any, ...]) -> Any:
    """The jitted `function`, or its equal from disk. It must return built-in containers."""
    settings = jax.config.values
    folder = _trace_folder
    on_cpu = jax.default_backend() == "cpu"  # Elsewhere, a trace would also depend on the device.
    if not (folder and settings["jax_enable_compilation_cache"] and on_cpu and _is_ours(signature)):
        return function
    context = sorted(settings.items()), [*map(version, _LIBRARIES)], _SOURCES
    path = folder / f"{hashlib.sha256(repr((signature, context)).encode()).hexdigest()}-trace"
    try:
        trace = gzip.decompress(path.read_bytes())
    except (OSError, EOFError, zlib.error):
        trace = b""
    if not trace:
        trace = bytes(jax.export.export(function)(*leaves).serialize())
        with contextlib.suppress(OSError):  # A full disk costs only time.
            path.write_bytes(gzip.compress(trace, 1))
    return jax.jit(jax.export.deserialize(bytearray(trace)).call)


def _is_ours(x: object) -> bool:
    """Whether its `repr` and our source say all about it."""
    if isinstance(x, jax.tree_util.PyTreeDef):
        return _is_ours((x.node_data(), *x.children()))
    if isinstance(x, type):
        return x.__module__.partition(".")[0] in ("jaxscm", "builtins", "collections")
    if isinstance(x, tuple | list):
        return all(map(_is_ours, x))
    if dataclasses.is_dataclass(x):
        return _is_ours((type(x), *(getattr(x, field.name) for field in dataclasses.fields(x))))
    return internals.is_blank_field(x) or isinstance(x, int | float | str | None)
