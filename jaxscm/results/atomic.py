"""Writing a file so that it is either complete or left as it was."""

import contextlib
import os
import shutil
import uuid
from collections.abc import Iterator
from pathlib import Path

from jaxscm._core.filenames import PathLike, as_path, real_path


def writable(path: PathLike) -> Path:
    """The file that `path` means, if it can be written."""
    target = real_path(path)
    if target.exists() and not target.is_file():
        raise ValueError(f"Cannot write {path}: it is a folder or a device; give a file name.")
    if not target.parent.is_dir():
        raise ValueError(f"Cannot write {path}: its folder does not exist; create it first.")
    if not all(os.access(part, os.W_OK) for part in (target.parent, target) if part.exists()):
        raise ValueError(f"Cannot write {path}: permission denied; choose another place.")
    return target


@contextlib.contextmanager
def replacing(path: PathLike, replace: bool = True) -> Iterator[Path]:
    """Yields a path to write to, which takes the place of `path` if all goes well.

    Without `replace`, a file that has appeared there meanwhile stays.
    """
    target = writable(path)
    draft = target.with_name(f".jaxscm-{uuid.uuid4().hex}{as_path(path).suffix}")
    try:
        yield draft
        with draft.open("rb+") as file:
            os.fsync(file.fileno())
        if not replace:
            with contextlib.suppress(OSError):  # It exists, or the file system has no links.
                os.link(draft, target)
            if target.exists():
                return
        if target.exists():
            shutil.copymode(target, draft)
        draft.replace(target)
    except OSError as error:
        if error.errno and error.filename in (None, draft, str(draft)):
            error.filename = str(path)
        raise
    finally:
        draft.unlink(missing_ok=True)
