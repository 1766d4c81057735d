"""Tuning results in a file that processes share."""

import errno
import hashlib
import os
import stat
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path

from autotune.keys import Key
from autotune.support.files import (
    check_replaceable,
    describe_error,
    lock_beside,
    make_folder,
    real_path,
    write_whole,
)
from autotune.tables.csv_text import describe_faults, read_file
from autotune.tables.table_format import FORMAT, Row, TableContents, parse_table, render_table

_LOCK_TIMEOUT_S = 60


class LockedFile:
    """A table that no other process writes meanwhile."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._data = read_file(path) if check_replaceable(path) else b""
        self.contents: TableContents = parse_table(self._data)

    def keep_copy(self, why: str) -> Path:
        """Saves the file, as it was found, beside itself."""
        digest = hashlib.sha256(self._data).hexdigest()[:8]
        copy = self._path.with_name(f"{self._path.name}.{why}-{digest}")
        write_whole(copy, self._data, access_like=self._path)
        return copy

    def write(self) -> None:
        """Saves `contents`, which leaves out the damaged lines."""
        write_whole(self._path, render_table(self.contents))


@contextmanager
def locked(path: Path) -> Iterator[LockedFile]:
    """Raises `OSError` if the table cannot be read or written."""
    path = real_path(path)
    check_replaceable(path)  # first, so that no lock file is made beside a device
    make_folder(path.parent)
    with lock_beside(path, _LOCK_TIMEOUT_S):
        yield LockedFile(path)


class Table:
    """One file, as last read, plus the rows that could not be written to it."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._rows = parse_table(b"").rows
        self._unsaved: dict[Key, Row] = {}
        self._version: object = None
        self._lock = threading.Lock()
        self._is_deferring = self._has_warned = False

    def get(self, key: Key) -> Row | None:
        """Touches no file."""
        return self._unsaved.get(key) or self._rows.get(key)

    def rows_like(self, key: Key) -> list[Row]:
        """Returns the rows that differ from a key in the device alone."""
        wanted = key.without_device()
        near = {row.key: row for row in self._rows.having(wanted)} | self._unsaved
        return [row for k, row in near.items() if k != key and k.without_device() == wanted]

    def refresh(self) -> None:
        """Reads the file if it has changed. Whatever is wrong with it is only a warning."""
        with self._lock:
            try:
                version = self._file_version()
                if version == self._version:
                    return
                contents = parse_table(read_file(self.path))
            except (FileNotFoundError, NotADirectoryError):
                version, contents = None, parse_table(b"")
            except OSError as error:
                warnings.warn(f"cannot read {self.path} ({error.strerror})", stacklevel=2)
                return
            self._rows, self._version = contents.rows, version
        if contents.faults:
            faults = describe_faults(self.path, contents.faults)
            warnings.warn(f"{faults}\nThey count as misses.", stacklevel=2)
        if contents.newer:
            warnings.warn(
                f"{self.path} has {len(contents.newer)} rows of a format later than {FORMAT}. "
                "They are kept, and count as misses.",
                stacklevel=2,
            )

    def save(self, row: Row) -> None:
        """Merges a row into the file. If that fails, this process still has the row."""
        with self._lock:
            self._unsaved[row.key] = row
            if not self._is_deferring:
                self._write()

    @contextmanager
    def saving_once(self) -> Iterator[None]:
        """Writes the block's rows at its end. A long file is as slow to write as a row to tune."""
        self._is_deferring = True
        try:
            yield
        finally:
            with self._lock:
                self._is_deferring = False
                if self._unsaved:
                    self._write()

    def _write(self) -> None:
        try:
            with locked(self.path) as file:
                self._merge(file)
        except OSError as error:
            had_warned, self._has_warned = self._has_warned, True
            if not had_warned:
                warnings.warn(
                    f"cannot write {self.path} ({describe_error(error)}), so tuning results "
                    "are kept for this process only.",
                    stacklevel=3,
                )
        else:
            self._has_warned = False

    def _merge(self, file: LockedFile) -> None:
        rows, faults = file.contents.rows, file.contents.faults
        if faults:
            copy = file.keep_copy("damaged")
            warnings.warn(
                f"{describe_faults(self.path, faults)}\nThe file as it was is kept in {copy}.",
                stacklevel=2,
            )
        for key, row in self._unsaved.items():
            rows[key] = row.with_notes_of(rows.get(key))
        file.write()
        self._rows, self._version, self._unsaved = rows, self._file_version(), {}

    def _file_version(self) -> object:
        status = self.path.stat()
        if stat.S_ISFIFO(status.st_mode):  # reading it could wait for ever
            raise OSError(errno.EINVAL, "Not a regular file")
        return status.st_ino, status.st_mtime_ns, status.st_size


_table_at = cache(Table)


def open_table(path: str | os.PathLike[str]) -> Table:
    """Returns the process's one view of a file, brought up to date."""
    table = _table_at(real_path(path))
    table.refresh()
    return table
