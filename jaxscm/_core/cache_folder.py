"""The disk cache's own folder: keeping it within its size, and free of entries that were cut off.

JAX has a limit of its own, but that one would miss our traces, and takes a file lock.
"""

import contextlib
import os
import re
import time
from pathlib import Path
from typing import NamedTuple

from jaxscm._core import internals

NAME = "jaxscm-compiled"
# JAX's programs, our traces, and what XLA keeps for a GPU. Nothing else is ever deleted.
_ENTRY = re.compile(r".+-[0-9a-f]{64}-cache|[0-9a-f]{64}-trace|xla_gpu_.+")


class CacheFolder(NamedTuple):
    path: Path
    most_bytes: int

    def trim(self) -> None:
        """Deletes the entries that were used longest ago, until the others fit."""
        found = {}
        for entry in self._entries():
            with contextlib.suppress(OSError):  # Another process may be trimming too.
                found[entry] = entry.stat()
        excess = sum(status.st_size for status in found.values()) - self.most_bytes
        for entry in sorted(found, key=lambda x: max(found[x].st_atime, found[x].st_mtime)):
            if excess <= 0:
                return
            with contextlib.suppress(OSError):
                entry.unlink()
            excess -= found[entry].st_size

    def remove_damaged(self) -> None:
        """JAX never rewrites an entry that a killed process cut off. Each is read once to see."""
        if internals.decompress_executable is None:
            return  # JAX then warns of such an entry, and compiles its program again.
        marker = self.path / "checked"
        began = time.time()
        checked = marker.stat().st_mtime if marker.exists() else 0
        for entry in self._entries():
            try:
                if entry.name.endswith("-cache") and entry.stat().st_ctime >= checked:
                    internals.decompress_executable(entry.read_bytes())
            except Exception:  # Each compression has an error of its own.
                entry.unlink(missing_ok=True)
        marker.touch()
        os.utime(marker, (began - 2, began - 2))  # Some file systems count in steps of two seconds.

    def _entries(self) -> list[Path]:
        files = (Path(home, name) for home, _, names in os.walk(self.path) for name in names)
        return [x for x in files if _ENTRY.fullmatch(x.relative_to(self.path).parts[0])]
