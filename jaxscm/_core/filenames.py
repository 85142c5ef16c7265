"""File names as users give them."""

import os
from pathlib import Path

PathLike = str | os.PathLike[str]


def as_path(path: PathLike) -> Path:
    """As in a shell, a leading ~ that names no user is part of the name."""
    if not isinstance(path, str | os.PathLike):
        raise ValueError(f"The first argument must be a path, got {type(path).__name__}.")
    return Path(os.path.expanduser(path))


def real_path(path: PathLike) -> Path:
    """Absolute, and past any links. `Path.resolve` would raise a RuntimeError on a loop of them."""
    return Path(os.path.realpath(as_path(path)))
