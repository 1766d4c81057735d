"""Saves and locks files that several processes, and several users, may share."""

import errno
import os
import shutil
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock


def real_path(path: str | os.PathLike[str]) -> Path:
    """Follows links. Unlike `Path.resolve`, it leaves a loop to be an `OSError` at first use."""
    return Path(os.path.realpath(path))


def describe_error(error: Exception) -> str:
    """Gives an `OSError` as its file and its cause, with no number."""
    if isinstance(error, OSError) and error.strerror:
        return f"{error.filename}: {error.strerror}" if error.filename else error.strerror
    return str(error)


def check_replaceable(path: Path) -> bool:
    """Returns whether the file exists. Raises `OSError` if a save must leave it alone."""
    try:
        mode = path.stat().st_mode
    except FileNotFoundError:
        return False
    if not stat.S_ISREG(mode):
        raise OSError(errno.EINVAL, "Not a regular file", str(path))
    if not (mode & stat.S_IWUSR or os.access(path, os.W_OK)):
        raise PermissionError(errno.EACCES, "The file is read-only", str(path))
    return True


def make_subfolder(folder: Path) -> None:
    """Whoever could replace the new folder, by way of its parent, may also write in it."""
    folder.parent.mkdir(parents=True, exist_ok=True)
    with suppress(FileExistsError):
        folder.mkdir()
        if not (parent_mode := folder.parent.stat().st_mode) & stat.S_ISVTX:
            with suppress(OSError):  # some file systems have no modes
                folder.chmod(stat.S_IMODE(parent_mode))


def _copy_access(source: Path, target: Path) -> bool:
    """Returns whether the owner could be copied too, which takes root if it is another user."""
    wanted = source.stat()
    for owner, group in ((-1, wanted.st_gid), (wanted.st_uid, -1)):
        with suppress(OSError):
            os.chown(target, owner, group)
    with suppress(OSError):
        shutil.copystat(source, target)
    return target.stat().st_uid == wanted.st_uid


def _write_through(descriptor: int, data: bytes) -> None:
    with os.fdopen(descriptor, "wb") as file:
        file.write(data)
        file.truncate()
        os.fsync(descriptor)


def write_whole(path: Path, data: bytes, *, access_like: Path | None = None) -> None:
    """Saves all of the data or none. The file keeps its owner and mode, or takes `access_like`'s.

    The file is replaced in one step, unless that would take it from another user who lets us
    write to it. It is then overwritten, once the data has been shown to fit on the disk.
    """
    target = real_path(path)
    exists = check_replaceable(target)
    partial = target.with_name(f".{os.urandom(8).hex()}.part")
    model = target if exists else access_like
    try:
        partial.touch(0o600 if model else 0o666, exist_ok=False)
        descriptor = os.open(partial, os.O_WRONLY)
        keeps_owner = model is None or _copy_access(model, partial)
        _write_through(descriptor, data)
        if keeps_owner or not os.access(target, os.W_OK):
            partial.replace(target)
        else:
            partial.unlink()
            _write_through(os.open(target, os.O_WRONLY), data)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from error
    finally:
        with suppress(OSError):
            partial.unlink()


@contextmanager
def lock_beside(path: Path, timeout: float = -1) -> Iterator[None]:
    """Holds `path.lock`, which any user may take, and removes it. Raises `OSError` if it cannot."""
    lock_file = Path(f"{path}.lock")
    lock = FileLock(lock_file, timeout=timeout, mode=0o666)
    try:
        lock.acquire()
    except NotImplementedError as error:
        raise OSError(errno.ENOLCK, "The file system has no locks", str(path)) from error
    try:
        yield
    finally:
        # Before the release, so that a process that has it open finds it gone and starts again.
        with suppress(OSError):
            lock_file.unlink()
        lock.release()
