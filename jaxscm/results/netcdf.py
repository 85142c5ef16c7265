"""A Dataset as a netCDF file, and back. xarray does both.

A new file is read back and compared with its Dataset, so what xarray would store with a loss is
refused. Its checksum is that of what was read.

HDF5 crashes the process after a write has failed, hangs on some damage, and takes locks that many
cluster file systems refuse. So it only ever sees a Python file that never fails, and checked bytes.
"""

import contextlib
import hashlib
import io
import os
from collections.abc import Hashable
from pathlib import Path
from typing import Any, BinaryIO

from jaxscm._core.lazy import xarray
from jaxscm.results import attributes, stamp
from jaxscm.results.blocks import blocks, is_large, streamed

SIGNATURES = b"\x89HDF", b"CDF"
_CLASSIC = b"CDF\x01", b"CDF\x02"
_SEAL = b"jaxscm sha256:"
_DAMAGED = "is damaged or is not netCDF; restore it from a copy or solve it again."


class _Draft(io.FileIO):
    """Keeps the first error of a write, until HDF5 is out of the way."""

    error: OSError | None = None

    def write(self, data: Any) -> int:
        rest = memoryview(data).cast("B")
        try:
            while rest and not self.error:
                rest = rest[super().write(rest) :]
        except OSError as error:
            self.error = error
        return memoryview(data).nbytes

    def truncate(self, size: int | None = None) -> int:
        try:
            return super().truncate(size)
        except OSError as error:
            self.error = self.error or error
            return size or 0

    def check(self) -> None:
        if self.error:
            raise self.error


def write(dataset: "xarray.Dataset", path: Path) -> None:
    """The file ends in a digest of all its bytes, which HDF5 ignores."""
    # An encoding may ask for fewer digits. Some versions' `drop_encoding` would load a whole store.
    dataset = dataset.copy()
    dataset.encoding = {}
    for variable in dataset.variables.values():
        variable.encoding = {}
        if not is_large(variable):
            variable.load()
    with _Draft(path, "w+") as draft:
        try:
            checksum = _written_and_compared(dataset, draft)
            stamped = xarray.Dataset(attrs={"checksum": checksum})
            stamped.to_netcdf(draft, mode="a", engine="h5netcdf")
        finally:
            draft.check()
        draft.write(_SEAL + _digest(draft, draft.seek(0, os.SEEK_END)))
        draft.check()


def _written_and_compared(dataset: "xarray.Dataset", draft: _Draft) -> str:
    """Returns the checksum."""
    try:
        _stream(dataset, draft)
        draft.check()
        with _decoded(_opened(draft, "h5netcdf")) as found:
            _require_the_same(dataset, found)
            return stamp.checksum(found)
    except OSError:
        raise
    except Exception:
        draft.check()
        # A fault may also be the source's, such as a damaged chunk, and then stays as it is.
        for name in dataset.variables:
            _require_storable(name, dataset)
        raise


def _stream(dataset: "xarray.Dataset", draft: _Draft) -> None:
    large = {name: x for name, x in dataset.variables.items() if is_large(x)}
    if not large:
        dataset.to_netcdf(draft, engine="h5netcdf")
        return
    import dask

    lazy = dataset.assign({name: streamed(x, draft.check) for name, x in large.items()})
    with dask.config.set(scheduler="synchronous"):  # The draft cannot be sent to a cluster.
        lazy.to_netcdf(draft, engine="h5netcdf")


def _require_the_same(dataset: "xarray.Dataset", found: "xarray.Dataset") -> None:
    _require_the_same_attributes(dataset.attrs, found.attrs)
    for name, variable in dataset.variables.items():
        other = found.variables.get(name)
        if other is None or (name in dataset.coords) != (name in found.coords):
            raise _refusal(name, dataset, "netCDF would not keep it under that name; rename it")
        is_equal = variable.sizes == other.sizes and all(
            variable[block].compute().equals(other[block].compute()) for block in blocks(variable)
        )
        if not is_equal:
            raise _refusal(name, dataset, "netCDF would change its values; convert or drop it")
        _require_the_same_attributes(variable.attrs, other.attrs)


def _require_the_same_attributes(given: dict[Any, Any], found: dict[Any, Any]) -> None:
    for name, value in given.items():
        pair = (xarray.Dataset(attrs={name: x}) for x in (value, found.get(name)))
        if not xarray.Dataset.identical(*pair):
            raise ValueError(f"Cannot save the attribute {name!r}: netCDF would change it.")


def _require_storable(name: Hashable, dataset: "xarray.Dataset") -> None:
    """xarray's own errors often leave out which variable they are about."""
    variable = dataset.variables[name]
    if is_large(variable):
        variable = variable[(slice(1),) * variable.ndim].compute()
    try:
        trial = io.BytesIO()
        xarray.Dataset({name: variable}).to_netcdf(trial, engine="h5netcdf")
        _decoded(_opened(trial, "h5netcdf")).load().close()
    except Exception as error:  # Each kind of value fails in a way of its own.
        cause = " ".join(str(error).split()).rstrip(".")
        raise _refusal(name, dataset, f"{cause}. Convert, rename or drop it") from error


def _refusal(name: Hashable, dataset: "xarray.Dataset", reason: str) -> ValueError:
    role = "coordinate" if name in dataset.coords else "variable"
    return ValueError(f"Cannot save the {role} {name!r}: {reason}.")


def read(path: Path) -> "xarray.Dataset":
    """Raises `ValueError`, whose message continues a sentence that begins with the file's name."""
    with path.open("rb") as file:
        signature = file.read(4)
        if signature == b"CDF\x05":
            raise ValueError("is netCDF in the format CDF-5; convert it with `nccopy -k netCDF-4`.")
        _require_a_true_seal(file)
        try:
            with _opened(file, "scipy" if signature in _CLASSIC else "h5netcdf") as undecoded:
                undecoded.load()
        except Exception as error:  # What HDF5 raises depends on where the damage is.
            raise ValueError(_DAMAGED) from error
    stamp.require_ours(undecoded.attrs)
    if "checksum" not in undecoded.attrs:  # xarray has written it.
        return _decoded(undecoded).load()
    with contextlib.suppress(ValueError, OverflowError, TypeError):
        return stamp.unchanged(_decoded(undecoded).load())
    attributes.take_literally(undecoded)
    return stamp.unchanged(_decoded(undecoded).load())


def _opened(file: Any, engine: str) -> "xarray.Dataset":
    file.seek(0)
    return xarray.open_dataset(file, engine=engine, decode_cf=False, cache=False)


def _decoded(undecoded: "xarray.Dataset") -> "xarray.Dataset":
    durations = xarray.coders.CFTimedeltaCoder(decode_via_units=False)  # "days" is only a label.
    return xarray.decode_cf(undecoded, decode_timedelta=durations)


def _require_a_true_seal(file: BinaryIO) -> None:
    """A file that another program has rewritten has none, and relies on its inner checksum."""
    size = file.seek(0, os.SEEK_END)
    file.seek(max(size - len(_SEAL) - hashlib.sha256().digest_size, 0))
    _, seal, digest = file.read().rpartition(_SEAL)
    if seal and digest != _digest(file, size - len(seal + digest)):
        raise ValueError(_DAMAGED)


def _digest(file: Any, size: int) -> bytes:
    """Of the first so many bytes, after which the file then stands."""
    digest = hashlib.sha256()
    file.seek(0)
    while piece := file.read(min(size - file.tell(), 2**18)):
        digest.update(piece)
    return digest.digest()
