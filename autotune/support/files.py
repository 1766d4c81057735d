"""Saves and locks files that several processes, and several users, may share."""

import errno
import os
import shutil
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock

_NOT_OPEN_TO_ALL = 0o775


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


def make_folder(folder: Path) -> None:
    """Makes a folder and its missing parents. Whatever the umask, they are not open to all."""
    for each in reversed([folder, *folder.parents]):
        if not each.exists():
            each.mkdir(_NOT_OPEN_TO_ALL, exist_ok=True)


def _is_ours(status: os.stat_result) -> bool:
    groups = os.getegid(), *os.getgroups()
    return status.st_uid in (0, os.geteuid()) or status.st_gid in groups


def check_trusted(path: Path) -> None:
    """Raises `OSError` unless a path exists, and only its owners and their groups can replace it.

    In a sticky folder that all may write, such as /tmp, only an entry's owner can replace it. But
    anyone could have made it, so it must belong to this user, to one of its groups or to root.
    """
    for whole in dict.fromkeys((path.absolute(), real_path(path))):
        entry = None
        for each in (whole, *whole.parents):
            mode = each.stat().st_mode
            if mode & stat.S_IWOTH:
                is_guarded = mode & stat.S_ISVTX and not mode & stat.S_ISGID
                if not (is_guarded and entry and _is_ours(entry.lstat())):
                    why = f"every user may write to {each}, so no code there is trusted"
                    raise PermissionError(errno.EACCES, why)
            entry = each


def make_trusted_folder(folder: Path) -> None:
    """Makes a folder for code, or raises `OSError`. A group that may write its parent shares it."""
    make_folder(folder.parent)
    with suppress(FileExistsError):
        folder.mkdir(_NOT_OPEN_TO_ALL)
        if not (parent_mode := folder.parent.stat().st_mode) & stat.S_ISVTX:
            with suppress(OSError):  # some file systems have no modes
                folder.chmod(stat.S_IMODE(parent_mode) & ~stat.S_IWOTH)
    check_trusted(folder)


def read_trusted(path: Path) -> bytes:
    """Reads a file that is or vouches for code. Raises `OSError` if anyone could replace it."""
    check_trusted(path)
    return path.read_bytes()


def write_trusted(path: Path, data: bytes) -> None:
    """Saves a file so that `read_trusted` takes it, or raises `OSError`."""
    make_trusted_folder(path.parent)
    with suppress(FileNotFoundError):
        try:
            check_trusted(path)
        except PermissionError:
            path.unlink()  # A save would keep its mode.
    write_whole(path, data, mode=0o666 & _NOT_OPEN_TO_ALL)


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


def write_whole(
    path: Path, data: bytes, *, access_like: Path | None = None, mode: int = 0o666
) -> None:
    """Saves all of the data or none. The file keeps its owner and mode, or takes `access_like`'s.

    A new file has `mode`, less the umask.

    The file is replaced in one step, unless that would take it from another user who lets us
    write to it. It is then overwritten, once the data has been shown to fit on the disk.
    """
    target = real_path(path)
    exists = check_replaceable(target)
    partial = target.with_name(f".{os.urandom(8).hex()}.part")
    model = target if exists else access_like
    try:
        partial.touch(0o600 if model else mode, exist_ok=False)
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
