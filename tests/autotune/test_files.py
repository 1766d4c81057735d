"""A save keeps what is not its own, whoever makes it."""

import errno
import os
import stat
import tempfile
from contextlib import contextmanager
from pathlib import Path

import pytest
from filelock import FileLock

from autotune import Tuner
from autotune.support.files import make_trusted_folder, read_trusted, write_trusted, write_whole
from tests.support.disks import file_size_limit
from tests.support.scripted import command, row, shape, write_csv
from tests.support.toy import ToyRunner, tune

OWNER, OTHER, GROUP = 1234, 1235, 4321
needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="acts as several users")


@contextmanager
def acting_as(user):
    os.setresgid(GROUP, GROUP, 0)
    os.setresuid(user, user, 0)
    try:
        yield
    finally:
        os.setresuid(0, 0, 0)
        os.setresgid(0, 0, 0)


@pytest.fixture
def open_folder(tmp_path):
    """Outside pytest's own folder, which only its owner may enter."""
    tune(tmp_path / "imports.csv")  # other users may not be able to read Python's own files
    with tempfile.TemporaryDirectory() as name:
        Path(name).chmod(0o777)
        yield Path(name)


def access(path):
    status = path.stat()
    return stat.S_IMODE(status.st_mode), status.st_uid, status.st_gid


@needs_root
@pytest.mark.parametrize("user", [0, OWNER, OTHER])
@pytest.mark.parametrize("folder_mode", [0o777, 0o1777], ids=oct)
def test_a_table_keeps_its_mode_and_owner(open_folder, folder_mode, user):
    open_folder.chmod(folder_mode)
    tune(path := open_folder / "tuned.csv")
    os.chown(path, OWNER, GROUP)
    path.chmod(0o660)
    with acting_as(user):
        tune(path, ToyRunner(tokens=16))
    assert (access(path), len(path.read_text().splitlines())) == ((0o660, OWNER, GROUP), 3)
    assert list(open_folder.iterdir()) == [path]


@needs_root
def test_two_users_take_turns_in_a_folder_that_their_group_may_write(open_folder):
    os.chown(open_folder, OWNER, GROUP)
    open_folder.chmod(0o2775)
    for user, tokens in ((OWNER, 1), (OTHER, 2), (OWNER, 4)):
        with acting_as(user):
            tune(open_folder / "tuned.csv", ToyRunner(tokens=tokens))
            write_trusted(open_folder / "kernels" / str(tokens), b"code")
            assert read_trusted(open_folder / "kernels" / "1") == b"code"
    assert len((open_folder / "tuned.csv").read_text().splitlines()) == 4
    assert len(list(open_folder.glob("kernels/*"))) == 3


def test_a_subfolder_of_a_sticky_folder_is_not_opened_to_all(tmp_path):
    tmp_path.chmod(0o1777)
    make_trusted_folder(tmp_path / "kernels")
    (tmp_path / "plain").mkdir()
    assert access(tmp_path / "kernels") == access(tmp_path / "plain")


@needs_root
@pytest.mark.parametrize("as_link", [False, True])
def test_what_a_stranger_put_in_a_sticky_folder_is_not_trusted(tmp_path, as_link):
    write_trusted(tmp_path / "real" / "object", b"code")
    (sticky := tmp_path / "sticky").mkdir()
    sticky.chmod(0o1777)
    entry = sticky / "kernels"
    entry.symlink_to(tmp_path / "real") if as_link else (tmp_path / "real").rename(entry)
    assert read_trusted(entry / "object") == b"code"
    os.lchown(entry, OTHER, GROUP)
    with pytest.raises(PermissionError, match=r"every user may write to .*sticky"):
        read_trusted(entry / "object")


@needs_root
def test_a_file_that_is_marked_read_only_is_not_replaced(open_folder):
    with acting_as(OWNER):
        write_whole(path := open_folder / "kept", b"old")
        path.chmod(0o444)
        with pytest.raises(PermissionError, match="read-only"):
            write_whole(path, b"new")
    assert path.read_bytes() == b"old"


def test_the_copy_of_a_private_table_is_as_private(tmp_path):
    table = write_csv(tmp_path / "table.csv", [row(), row(n=1, tactic="gone")])
    table.chmod(0o600)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("autotune.offline.commands.visible_places", lambda cpu: {})
        assert command("audit", table, "--fix") == 0
    assert [access(path)[0] for path in tmp_path.glob("table.csv*")] == [0o600, 0o600]


def test_a_save_goes_through_a_link(tmp_path):
    (link := tmp_path / "link").symlink_to("file")
    write_whole(link, b"data")
    assert link.is_symlink() and (tmp_path / "file").read_bytes() == b"data"


def test_a_save_that_does_not_fit_leaves_the_old_file_alone(tmp_path):
    (folder := tmp_path / "full").mkdir()
    write_whole(path := folder / "file", b"old")
    with pytest.raises(OSError, match="full/file"), file_size_limit(100):
        write_whole(path, bytes(1000))
    assert (path.read_bytes(), list(folder.iterdir())) == (b"old", [path])


@pytest.mark.parametrize("name", ["tune", "merge"])
@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (os.mkfifo, "Not a regular file"),
        (Path.mkdir, "Not a regular file"),
        (lambda path: path.symlink_to(path.name), os.strerror(errno.ELOOP)),
    ],
    ids=["pipe", "folder", "link loop"],
)
def test_an_output_that_is_no_file_is_refused_and_kept(tmp_path, capsys, name, make, cause):
    make(output := tmp_path / "output")
    before = output.lstat()
    assert command(name, write_csv(tmp_path / "in.csv", [row()]), "-o", output) == 2
    assert capsys.readouterr().err.endswith(f"error: {output}: {cause}\n")
    assert (output.lstat()[:2], list(tmp_path.glob("*.lock"))) == (before[:2], [])


def test_a_cache_that_is_a_link_loop_or_a_pipe_only_warns(tmp_path):
    (loop := tmp_path / "loop").symlink_to("loop")
    os.mkfifo(pipe := tmp_path / "pipe")
    for path in (loop, loop / "tuned.csv", pipe):
        with pytest.warns(UserWarning, match="cannot (read|write)"):
            assert tune(path).source == "cache"


def test_with_no_locks_a_cache_is_one_that_cannot_be_written(tmp_path, monkeypatch, capsys):
    def no_flock(*_):
        raise NotImplementedError("FileSystem does not appear to support flock")

    monkeypatch.setattr(FileLock, "_acquire", no_flock)
    with pytest.warns(UserWarning, match="cannot write .*has no locks"):
        tune(path := tmp_path / "tuned.csv")
    assert Tuner(path).lookup(ToyRunner()).source == "cache"
    assert command("tune", write_csv(tmp_path / "in.csv", [shape()]), "-o", path) == 2
    assert "has no locks" in capsys.readouterr().err
