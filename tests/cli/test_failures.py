"""A command that cannot keep its work fails with the cause, and leaves nothing behind."""

import base64
import hashlib
import os
import signal
import time
from pathlib import Path

import pytest

from moe_gemm.backends.cutedsl.kernels.specs import CombineSpec
from moe_gemm.cli import doctor
from moe_gemm.cli import main as cli
from moe_gemm.cli.wheel_records import damaged_files
from moe_gemm.jit import cache as kernel_cache
from moe_gemm.jit.naming import file_name
from moe_gemm.jit.worker import Built
from tests.support.cases import start_python
from tests.support.disks import file_size_limit

COMPILE = ["compile", "--arch", "sm_90", "--model", "qwen3_30b", "--num_tokens", "1"]
NEARLY_FULL = 12 << 10


@pytest.fixture
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("MOE_GEMM_CACHE_DIR", str(folder := tmp_path / "own"))
    monkeypatch.setattr(kernel_cache, "_loaded", {})
    return folder


@pytest.fixture
def instant_compiler(monkeypatch):
    def compile_all(specs, arch, keep, claims):
        for spec in specs:
            keep(spec, file_name(spec, arch), Built(bytes(2 * NEARLY_FULL), b"", b""))

    monkeypatch.setattr(kernel_cache, "compile_all", compile_all)


def only_error(capsys):
    (line,) = capsys.readouterr().err.splitlines()
    return line.removeprefix("moe-gemm: error: ")


@pytest.mark.parametrize(
    "make", [Path.touch, lambda path: path.symlink_to(path.name)], ids=["a file", "a link loop"]
)
@pytest.mark.filterwarnings("ignore:cannot read")
def test_compile_fails_if_the_cache_cannot_be_written(own_cache, instant_compiler, capsys, make):
    make(own_cache)
    assert cli.main(COMPILE) == 2
    assert only_error(capsys).startswith(f"cannot write to {own_cache}/kernels (")


def test_compile_fails_on_a_nearly_full_disk(own_cache, instant_compiler, capsys):
    with file_size_limit(NEARLY_FULL):
        assert cli.main(COMPILE) == 2
    assert "File too large" in only_error(capsys)
    assert list(own_cache.glob("kernels/*")) == []


def test_a_layer_goes_on_when_its_cache_is_nearly_full(own_cache, instant_compiler, monkeypatch):
    save = kernel_cache.write_trusted

    def save_on_a_full_cache(path, code):
        with file_size_limit(NEARLY_FULL):
            save(path, code)

    monkeypatch.setattr(kernel_cache, "write_trusted", save_on_a_full_cache)
    cache, spec = kernel_cache.KernelCache(own_cache, "sm_90"), CombineSpec("float16")
    with pytest.warns(UserWarning, match="compiled for this process only"):
        cache.compile([spec])
    cache.find(spec).unlink()
    assert list(own_cache.glob("kernels/*")) == []


def test_a_compiler_with_no_room_for_its_scratch_files_says_so(own_cache, capsys, monkeypatch):
    pytest.importorskip("cutlass")
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")  # Python would save its bytecode cut short.
    with file_size_limit(1 << 10):
        assert cli.main(COMPILE) == 2
    message = capsys.readouterr().err
    assert "Traceback" not in message and len(message.splitlines()) == 1, message
    assert "File too large" in message and "TMPDIR" in message


@pytest.mark.parametrize("command", [COMPILE, ["explain"], ["tune", "--model", "qwen3_30b"]])
def test_the_home_of_a_user_who_does_not_exist_is_refused(monkeypatch, capsys, command):
    monkeypatch.setenv("MOE_GEMM_CACHE_DIR", "~nobody-such/cache")
    assert cli.main(command) == 2
    assert "there is no such user" in only_error(capsys)


@pytest.mark.parametrize("command", ["check", "audit", "compile", "tune"])
@pytest.mark.parametrize("name", ["~nobody-such/file", "loop"])
@pytest.mark.filterwarnings("ignore:cannot read")
def test_an_input_that_leads_nowhere_is_named(tmp_path, monkeypatch, capsys, command, name):
    monkeypatch.chdir(tmp_path)
    Path("loop").symlink_to("loop")
    assert cli.main([command, name]) != 0
    assert name in "".join(capsys.readouterr())


def test_tuning_an_empty_folder_is_no_success(tmp_path, capsys, cache_dir):
    (folder := tmp_path / "empty").mkdir()
    assert cli.main(["tune", str(folder)]) == 2
    assert only_error(capsys) == f"no recorded shape was found in {folder}"
    assert [path.name for path in cache_dir.iterdir()] == ["kernels"]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM], ids=["Ctrl-C", "SIGTERM"])
def test_a_stopped_compile_leaves_no_worker_and_no_file(own_cache, tmp_path, number):
    pytest.importorskip("cutlass")
    (scratch := tmp_path / "scratch").mkdir()
    # A shell starts its background jobs with Ctrl-C ignored.
    program = (
        "import signal; signal.signal(2, signal.default_int_handler); import moe_gemm.__main__"
    )
    process = start_python("-c", program, *COMPILE, TMPDIR=str(scratch))
    assert "compiling" in process.stdout.readline()
    children = Path(f"/proc/{process.pid}/task/{process.pid}/children")
    while not (workers := children.read_text().split()):
        assert process.poll() is None
        time.sleep(0.02)
    time.sleep(0.5)
    process.send_signal(number)
    errors = process.communicate(timeout=60)[1]
    assert (process.returncode, errors) == (128 + number, "moe-gemm: interrupted.\n")
    assert [pid for pid in workers if Path("/proc", pid).exists()] == []
    assert [*scratch.glob("moe-gemm-*"), *own_cache.rglob("*.lock")] == []


def install_wheel(site, name, files):
    (info := site / f"{name}-1.dist-info").mkdir(parents=True)
    (info / "METADATA").write_text(f"Name: {name}\nVersion: 1\n")
    with (info / "RECORD").open("w") as record:
        for file, data in files.items():
            (site / file).write_bytes(data)
            digest = base64.urlsafe_b64encode(hashlib.sha256(data).digest()).rstrip(b"=").decode()
            print(f"{file},sha256={digest},{len(data)}", file=record)


def test_doctor_names_files_that_differ_from_their_wheels(tmp_path, monkeypatch):
    site = tmp_path / "site"
    install_wheel(site, "toy_dsl", {"altered.py": b"1", "lost.py": b"2", "shared.py": b"3"})
    install_wheel(site, "toy_dsl_libs", {"sound.py": b"4", "shared.py": b"5"})
    monkeypatch.syspath_prepend(site)
    assert damaged_files(("toy-dsl",)) == {}
    (site / "altered.py").write_bytes(b"6")
    (site / "lost.py").unlink()
    monkeypatch.setattr(doctor, "NEEDED", ("toy-dsl",))
    assert [remark.text for remark in doctor._installed_files() if remark.is_fault] == [
        f"{site / 'altered.py'} differs from its wheel's record",
        f"{site / 'lost.py'} cannot be read ({os.strerror(2)})",
    ]
