"""A sweep's folder: `sweep.npz` says what was asked, and `chunk-*.npz` hold what is finished.

Every file appears whole or not at all, and carries the identity of its sweep. It is NumPy's .npz
with one more member, `about.json`. Zip's checksums cover every member.
"""

import io
import json
import os
import zipfile
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from jaxscm._core.errors import Status, warn
from jaxscm._core.filenames import PathLike, real_path
from jaxscm._core.lazy import xarray
from jaxscm.results.atomic import replacing
from jaxscm.results.stamp import require_readable
from jaxscm.results.sweep_table import Chunked, Table, Variable, bytes_per_point, filler

_MANIFEST = "sweep.npz"
_LOADED_AT_ONCE = 2**23  # A result of up to so many bytes does not depend on its folder.
_ABOUT = "about.json"


class Store(Chunked):
    def __init__(self, folder: Path, table: Table, identity: dict[str, str]) -> None:
        self.folder = folder
        self.table = table
        self.identity = identity
        self.done = set()

    @classmethod
    def resumed(cls, path: PathLike, table: Table, identity: dict[str, str]) -> "Store":
        """The store for this sweep, which need not exist yet. Nothing is written before `begin`."""
        if not isinstance(path, str | os.PathLike) or not str(path):
            raise ValueError(f"store must be the path of a folder, got {path!r}.")
        store = cls(real_path(path), table, identity)
        if store.folder.exists() and not store.folder.is_dir():
            raise ValueError(f"The store {path} is a file; give a new folder, or a sweep's.")
        about = _about(store.folder)
        if about is None:
            if any(not file.name.startswith(".") for file in store.folder.glob("*")):
                raise ValueError(f"{path} holds other files and no sweep; give a new folder.")
            return store
        store._require_the_same(about)
        # An earlier version kept fewer variables, and its finished chunks stay as they are.
        kept = about.get("variables", table.layout)
        store.table = table._replace(layout={x: y for x, y in table.layout.items() if x in kept})
        store.chunk_size = about["chunk_size"]
        store.done = {chunk for chunk in store.missing() if store._is_intact(chunk)}
        return store

    def begin(self, chunk_size: int) -> None:
        super().begin(chunk_size)
        self.folder.mkdir(parents=True, exist_ok=True)
        path = self.folder / _MANIFEST
        if _read_archive(path) is None:
            self._write_manifest(path, replace=path.exists())
        # Another process may have begun at the same moment.
        self._require_the_same(about := _about(self.folder) or self._stamp())
        self.chunk_size = about["chunk_size"]

    def write(self, chunk: int, variables: Mapping[str, np.ndarray]) -> None:
        _write_archive(self._path(chunk), self._stamp() | {"chunk": chunk}, variables)
        self.done.add(chunk)

    def dataset(self) -> "xarray.Dataset":
        from jaxscm.results.lazy import lazy_array

        dataset = self.table.dataset({name: lazy_array(self, name) for name in self.table.layout})
        small = self.table.points * bytes_per_point(self.table.layout) <= _LOADED_AT_ONCE
        return dataset.load() if small else dataset

    def read(self, chunk: int, name: str) -> np.ndarray:
        if chunk not in self.done:
            _, shape, kind = self.table.layout[name]
            return np.full((len(self.points_of(chunk)), *shape), filler(name, Status.PENDING), kind)
        found = self._read(chunk, [name])
        if found is None:
            raise ValueError(
                f"{self._path(chunk)} is damaged or gone; run the sweep again to compute it anew."
            )
        return found[name]

    def _path(self, chunk: int) -> Path:
        return self.folder / f"chunk-{chunk:07}.npz"

    def _stamp(self) -> dict[str, Any]:
        version = self.table.template.attrs["format_version"]
        return {"format_version": version, "identity": self.identity, "chunk_size": self.chunk_size}

    def _read(self, chunk: int, names: list[str]) -> dict[str, np.ndarray] | None:
        found = _read_archive(self._path(chunk), names)
        if found is None:
            return None
        expected = {"identity": self.identity, "chunk_size": self.chunk_size, "chunk": chunk}
        return found[1] if expected.items() <= found[0].items() else None

    def _is_intact(self, chunk: int) -> bool:
        return self._read(chunk, list(self.table.layout)) is not None

    def _require_the_same(self, about: dict[str, Any]) -> None:
        theirs = about["identity"]
        keys = self.identity | theirs
        differing = [key for key in keys if theirs.get(key) != self.identity.get(key)]
        if differing:
            raise ValueError(
                f"The store {self.folder} was made for other settings: it differs in "
                f"{', '.join(differing)}. Give a new folder, or open this one with jaxscm.load."
            )

    def _write_manifest(self, path: Path, replace: bool) -> None:
        template = self.table.template
        about = self._stamp() | {
            "attributes": template.attrs,
            "sizes": self.table.sizes,
            "variables": self.table.layout,
            "coordinates": {name: x.dims for name, x in template.coords.items()},
        }
        arrays = {str(name): x.values for name, x in template.coords.items()}
        _write_archive(path, about, arrays, replace=replace)


def has_begun(path: PathLike | None) -> bool:
    return isinstance(path, str | os.PathLike) and (real_path(path) / _MANIFEST).exists()


def _about(folder: Path) -> dict[str, Any] | None:
    """From the manifest or, if that is lost, from any chunk."""
    for path in (folder / _MANIFEST, *sorted(folder.glob("chunk-*.npz"))):
        found = _read_archive(path, [])
        if found is not None:
            _require_version(folder, found[0])
            return found[0]
    return None


def _require_version(folder: Path, about: dict[str, Any]) -> None:
    try:
        require_readable(about)
    except ValueError as error:
        raise ValueError(f"{folder} {error}") from None


def open_store(folder: Path) -> "xarray.Dataset":
    found = _read_archive(folder / _MANIFEST)
    if found is None:
        if _about(folder) is None:
            raise ValueError(f"{folder} is a folder that holds no sweep; give a store or a file.")
        raise ValueError(
            f"{folder / _MANIFEST} is damaged or gone; run the sweep again to mend it."
        )
    about, arrays = found
    _require_version(folder, about)
    coordinates = {name: (dims, arrays[name]) for name, dims in about["coordinates"].items()}
    layout = {
        name: Variable(tuple(dims), tuple(shape), kind)
        for name, (dims, shape, kind) in about["variables"].items()
    }
    template = xarray.Dataset(coords=coordinates, attrs=about["attributes"])
    store = Store(real_path(folder), Table(template, about["sizes"], layout), about["identity"])
    store.chunk_size = about["chunk_size"]
    store.done = {chunk for chunk in store.missing() if store._path(chunk).exists()}
    lacking = sum(len(store.points_of(chunk)) for chunk in store.missing())
    if lacking:
        warn(
            f"{folder} lacks {lacking:,} of its {store.table.points:,} points, which have the "
            "status PENDING; run the sweep again to finish it.",
            UserWarning,
        )
    return store.dataset()


def _write_archive(
    path: Path, about: Mapping[str, Any], arrays: Mapping[str, np.ndarray], replace: bool = True
) -> None:
    with replacing(path, replace) as draft, zipfile.ZipFile(draft, "w") as archive:
        archive.writestr(_ABOUT, json.dumps(about))
        for name, values in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                is_text = values.dtype.kind in "OT"  # As objects, it would need a pickle.
                np.save(member, values.astype(str) if is_text else values, allow_pickle=False)


def _read_archive(
    path: Path, names: Iterable[str] | None = None
) -> tuple[dict[str, Any], dict[str, np.ndarray]] | None:
    """None if the file is missing, or damaged in these members."""
    try:
        with zipfile.ZipFile(path) as archive:
            about = json.loads(archive.read(_ABOUT))
            names = about["coordinates"] if names is None else names
            members = {name: io.BytesIO(archive.read(f"{name}.npy")) for name in names}
        return about, {name: np.load(data, allow_pickle=False) for name, data in members.items()}
    except PermissionError:
        raise
    except Exception:  # What zipfile raises depends on where the damage is.
        return None
