"""A checkpoint's safetensors files, opened only when a tensor is wanted from them."""

import json
import math
import os
import re
from collections.abc import KeysView, Mapping
from pathlib import Path, PurePath
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError, safe_open

from moe_gemm._checks import expand_home

INDEX = "model.safetensors.index.json"
SINGLE_FILE = "model.safetensors"
_PICKLE_SUFFIXES = (".bin", ".pt", ".pth", ".ckpt", ".pkl")


class CheckpointError(ValueError):
    """A fault in a checkpoint. The message names the tensor or the file.

    Attributes:
        cause: Equal for faults that are one mistake, seen from several layers.
    """

    def __init__(self, message: str, cause: str | None = None) -> None:
        super().__init__(message)
        self.cause = cause or message


class Header(NamedTuple):
    """What a file says of a tensor. The dtype is safetensors' name, such as `BF16`."""

    dtype: str
    shape: tuple[int, ...]

    @property
    def nbytes(self) -> int:
        """The first number in a dtype's name is its bits; `BOOL` has none."""
        bits = re.search(r"\d+", self.dtype)
        return math.prod(self.shape) * (int(bits[0]) if bits else 8) // 8


def read_json(path: Path) -> dict[str, Any]:
    """Parses a file that must hold one JSON object."""
    try:
        content = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise CheckpointError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(content, dict):
        raise CheckpointError(f"{path} must hold a JSON object, got {type(content).__name__}")
    return content


def section(parent: Mapping[str, Any], key: str) -> dict[str, Any]:
    """The object under a key of a JSON object, or an empty one if there is anything else."""
    found = parent.get(key)
    return found if isinstance(found, dict) else {}


def stamp(path: Path) -> tuple[object, ...]:
    """A value that changes whenever a checkpoint's tensors or configs are written or replaced."""
    folder = path if path.is_dir() else path.parent
    files = sorted(f for f in folder.glob("*") if f.suffix in (".safetensors", ".json"))
    states = ((file.name, file.stat()) for file in files if file.exists())
    return tuple((name, s.st_ino, s.st_size, s.st_mtime_ns, s.st_ctime_ns) for name, s in states)


def some_of(names: list[str]) -> str:
    """Shortens a list of tensors for a message, to 'a and 2 more tensors'."""
    more = len(names) - 1
    return f"{names[0]} and {more} more tensor{'s' * (more > 1)}" if more else names[0]


class Files:
    """Tensors by name, from a folder or from one file.

    Args:
        path: The folder or the file.
        homes: An earlier reading's, if the files have not changed since.

    Attributes:
        homes: The name of each tensor's file.
        mapped_limit: Mapped pages count as the process's memory, so after this many bytes of
            partial reads the files are unmapped.
    """

    def __init__(
        self, path: str | os.PathLike[str], homes: Mapping[str, str] | None = None
    ) -> None:
        self.path = expand_home(path)
        if not self.path.exists():
            raise FileNotFoundError(f"{path} is not a local folder or file")
        self.folder = self.path if self.path.is_dir() else self.path.parent
        self.mapped_limit = 1 << 28
        self._opened: dict[str, Any] = {}
        self._faults: dict[str, str] = {}
        self._mapped: dict[str, Any] = {}
        self._mapped_bytes = 0
        self.homes: Mapping[str, str] = {}
        self.homes = homes or self._read_index() or self._scan()

    @property
    def names(self) -> KeysView[str]:
        """The names of all tensors."""
        return self.homes.keys()

    @property
    def unindexed(self) -> list[Path]:
        """The files that the index leaves out, as it may a prediction head's."""
        homes = set(self.homes.values())
        return [
            path for path in sorted(self.path.glob("[!.]*.safetensors")) if path.name not in homes
        ]

    @property
    def may_lack_shards(self) -> bool:
        """Whether tensors could be absent without a trace: shards, with no index to list them."""
        is_sharded = any("-of-" in file for file in set(self.homes.values()))
        return is_sharded and not (self.path / INDEX).is_file()

    def header(self, name: str) -> Header:
        """A tensor's dtype and shape, for which no data is read."""
        file = self.homes[name]
        try:
            tensor = self._open(file).get_slice(name)
        except SafetensorError:
            raise CheckpointError(f"{name} is missing from {file}, where {INDEX} puts it") from None
        return Header(tensor.get_dtype(), tuple(tensor.get_shape()))

    def read(self, name: str, *index: int | range) -> torch.Tensor:
        """The whole tensor, or a part. A part is a view of the file: copy it and let it go."""
        shape, file = self.header(name).shape, self.homes[name]
        try:
            if index and index != tuple(map(range, shape)):
                return self._map(file, name, index)
            tensor: torch.Tensor = self._open(file).get_tensor(name)
        except SafetensorError as error:
            raise CheckpointError(f"{name} cannot be read from {file}: {error}") from None
        return tensor

    def _map(self, file: str, name: str, index: tuple[int | range, ...]) -> torch.Tensor:
        # The pread backend would read the whole tensor, all experts of it, to return a part.
        if self._mapped_bytes > self.mapped_limit:
            self._mapped, self._mapped_bytes = {}, 0
        if file not in self._mapped:
            self._mapped[file] = safe_open(self.folder / file, "pt", backend="mmap")
        slices = [slice(i.start, i.stop, i.step) if isinstance(i, range) else i for i in index]
        part: torch.Tensor = self._mapped[file].get_slice(name)[tuple(slices)]
        # The system maps in large pieces, so a part can cost as much as the matrix around it.
        self._mapped_bytes += math.prod(self.header(name).shape[-2:]) * part.itemsize
        return part

    def _open(self, file: str) -> Any:
        if file not in self._opened and file not in self._faults:
            try:
                self._opened[file] = safe_open(self.folder / file, "pt", backend="pread")
            except (SafetensorError, OSError) as error:
                self._faults[file] = self._diagnose(file, error)
        if file in self._faults:
            raise CheckpointError(self._faults[file])
        return self._opened[file]

    def _diagnose(self, file: str, error: Exception) -> str:
        path = self.folder / file
        listed = [name for name, home in self.homes.items() if home == file]
        holding = f", which holds {some_of(listed)}," if listed else ""
        if not path.is_file():
            return f"{path}{holding} is missing"
        if isinstance(error, OSError):
            return f"{path}{holding} cannot be read: {error}"
        return (
            f"{path}{holding} is truncated, or is not a safetensors file (a Git LFS pointer?): "
            f"it has {path.stat().st_size} bytes; {error}"
        )

    def _read_index(self) -> dict[str, str]:
        index = self.path / INDEX
        if not index.is_file():
            return {}
        homes = read_json(index).get("weight_map")
        if not isinstance(homes, dict) or not all(isinstance(f, str) for f in homes.values()):
            raise CheckpointError(f"{index} must have a weight_map from tensors to file names")
        files = set(homes.values())
        for file in files:
            if PurePath(file).is_absolute() or ".." in PurePath(file).parts:
                raise CheckpointError(f"{index} names {file}, which is outside its folder")
        # Exporters copy the source model's index along, even when they write a single file.
        is_stale = (self.path / SINGLE_FILE).exists() and SINGLE_FILE not in files
        return {} if is_stale else homes

    def _scan(self) -> dict[str, str]:
        homes: dict[str, str] = {}
        for file in self._list_files():
            for name in self._open(file).keys():  # noqa: SIM118
                if homes.setdefault(name, file) != file:
                    raise CheckpointError(
                        f"{name} is in both {homes[name]} and {file}, and no {INDEX} chooses"
                    )
        return homes

    def _list_files(self) -> list[str]:
        paths = sorted(self.path.glob("[!.]*")) if self.path.is_dir() else [self.path]
        if files := [path.name for path in paths if path.suffix == ".safetensors"]:
            return files
        pickles = [path.name for path in paths if path.suffix in _PICKLE_SUFFIXES]
        why = f": {pickles[0]} is a pickle, and those are never opened" if pickles else ""
        raise CheckpointError(f"found no .safetensors file at {self.path}{why}")
