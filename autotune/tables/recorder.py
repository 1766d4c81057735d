"""Appends records to CSV files, from a process that is serving: it never raises and never waits.

A process writes files of its own, so none needs a lock, even on a network file system.
"""

import atexit
import errno
import logging
import os
import re
import threading
import time
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import torch

from autotune.keys import Key
from autotune.support.files import make_folder
from autotune.tables.csv_text import write_lines

SHAPES_FORMAT = 1
RETRY_S = 5.0
log = logging.getLogger(__name__)


class _File(NamedTuple):
    folder: Path
    kind: str
    columns: tuple[str, ...]


waiting: dict[_File, list[tuple[str, ...]]] = {}
"""What a graph capture or a disk fault has held back. A warm call tests it, and calls `retry`."""


def is_capturing() -> bool:
    """Returns whether this thread is capturing a CUDA graph."""
    try:
        return torch.cuda.is_current_stream_capturing()
    except RuntimeError:  # torch has no CUDA, or the machine has no driver
        return False


def _append(path: Path, header: bytes, lines: bytes) -> None:
    """Appends all of the lines or none."""
    make_folder(path.parent)
    with path.open("ab", buffering=0) as file:
        size = file.tell()
        data = lines if size else header + lines
        if file.write(data) < len(data):
            file.truncate(size)
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


class _Recorder:
    def __init__(self) -> None:
        waiting.clear()
        self.seen: set[tuple[Path, Key]] = set()
        self.lock = threading.RLock()
        self.retry_at = 0.0
        self._names: dict[_File, str] = {}
        self._failing: set[Path] = set()

    def write(self, file: _File) -> None:
        if file not in self._names:
            kind = re.sub(r"\W", "_", file.kind)
            self._names[file] = f"{kind}-{time.strftime('%Y%m%d')}-{os.urandom(6).hex()}.csv"
        try:
            header, lines = write_lines([file.columns]), write_lines(waiting[file])
            _append(file.folder / self._names[file], header, lines)
        except OSError as error:
            self.retry_at = time.monotonic() + RETRY_S
            if file.folder not in self._failing:
                # Not a warning, which a filter could turn into an exception.
                log.warning("cannot record in %s (%s); will try again", file.folder, error)
            self._failing.add(file.folder)
        else:
            del waiting[file]


_recorder = _Recorder()


@atexit.register
def flush() -> None:
    """Writes what is waiting, unless a graph is being captured."""
    if waiting and not is_capturing():
        with _recorder.lock:
            for file in list(waiting):
                _recorder.write(file)


def retry() -> None:
    """Flushes, but leaves a failing disk alone for a while."""
    if time.monotonic() >= _recorder.retry_at:
        flush()


def append(folder: Path, kind: str, record: Mapping[str, str]) -> None:
    """Adds a line to this process's file for such records, whose name begins with `kind`."""
    with _recorder.lock:
        waiting.setdefault(_File(folder, kind, tuple(record)), []).append(tuple(record.values()))
    flush()


def record_shape(folder: Path, key: Key) -> None:
    """Records a key, unless this process already has."""
    with _recorder.lock:
        if (folder, key) not in _recorder.seen:
            _recorder.seen.add((folder, key))
            append(folder, key.fields["op"], {"format": str(SHAPES_FORMAT), **key.fields})


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=lambda: _Recorder.__init__(_recorder))
