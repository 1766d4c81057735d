"""Who may write the kernel cache, and how processes split the compiling. No compiler runs."""

import multiprocessing
import os
import stat
import threading
import time

import pytest

from autotune.support.files import lock_beside, make_trusted_folder
from moe_gemm.backends.cutedsl.kernels.specs import CombineSpec, SortSpec
from moe_gemm.backends.triton.kernels.specs import combine_spec
from moe_gemm.jit import cache as kernel_cache
from moe_gemm.jit import claims, compilers
from moe_gemm.jit.cache import KernelCache
from moe_gemm.jit.naming import file_name
from moe_gemm.jit.worker import Built

SPECS = [SortSpec(), CombineSpec("float16"), combine_spec("bfloat16")]
FORK = multiprocessing.get_context("fork")


@pytest.fixture(autouse=True)
def compiled(monkeypatch):
    """Lists the kernels that a stand-in compiler is given."""
    given = []

    def begin(compiler, spec):
        given.append(spec)
        compiler._spec, (done, writer) = spec, os.pipe()
        os.close(writer)
        compiler.callback(os.close, done)
        return done

    def finish(compiler):
        return file_name(compiler._spec, "sm_90"), Built(b"code", b"", b"")

    monkeypatch.setattr(compilers._Compiler, "begin", begin)
    monkeypatch.setattr(compilers._Compiler, "finish", finish)
    monkeypatch.setattr(kernel_cache, "_loaded", {})
    return given


@pytest.fixture
def cache(tmp_path):
    return KernelCache(tmp_path / "above" / "cache", "sm_90")


def test_nothing_is_made_open_to_all_under_any_umask(cache, tmp_path):
    umask = os.umask(0)
    try:
        cache.compile(SPECS)
    finally:
        os.umask(umask)
    made = [tmp_path / "above", *(tmp_path / "above").rglob("*")]
    assert len(made) == 6 and cache.missing(SPECS) == []
    assert {stat.S_IMODE(path.stat().st_mode) for path in made} == {0o775, 0o664}


@pytest.mark.parametrize("spec", SPECS[1:], ids=["CuTeDSL", "Triton"])
def test_an_object_that_all_may_write_is_compiled_again(cache, spec):
    cache.compile(SPECS)
    cache.find(spec).chmod(0o666)
    assert cache.missing(SPECS) == [spec]
    cache.compile([spec])
    assert cache.missing(SPECS) == []


@pytest.mark.parametrize("level", range(3), ids=["kernels", "cache", "above"])
def test_a_folder_that_all_may_write_is_neither_read_nor_written(cache, level):
    cache.compile(SPECS)
    stored = cache.find(SPECS[0])
    stored.parents[level].chmod(0o777)
    assert cache.missing(SPECS) == SPECS
    with pytest.raises(OSError, match="every user may write"):
        cache.compile(SPECS, must_keep=True)
    with pytest.warns(UserWarning, match="every user may write.*for this process only"):
        cache.compile(SPECS)
    assert cache.find(SPECS[0]) not in (None, stored)


@pytest.fixture
def holder(cache):
    """Another process, which has claimed the first kernel."""
    path, holding = cache.folders[0] / file_name(SPECS[0], "sm_90"), FORK.Event()

    def hold():
        with lock_beside(path):
            holding.set()
            time.sleep(60)

    make_trusted_folder(path.parent)
    (process := FORK.Process(target=hold, daemon=True)).start()
    assert holding.wait(60)
    yield process
    process.kill()
    process.join()


@pytest.mark.parametrize("saves", [True, False])
def test_a_claimed_kernel_is_waited_for_and_taken_over_if_its_holder_dies(
    cache, compiled, holder, saves
):
    (thread := threading.Thread(target=cache.compile, args=[SPECS], daemon=True)).start()
    deadline = time.monotonic() + 60
    while cache.missing(SPECS[1:]):
        assert time.monotonic() < deadline
        time.sleep(0.01)
    assert thread.is_alive() and SPECS[0] not in compiled
    if saves:
        cache._save(file_name(SPECS[0], "sm_90"), b"code", must_keep=True)
    holder.kill()
    thread.join(60)
    assert (cache.missing(SPECS), SPECS[0] in compiled) == ([], not saves)
    assert not list(cache.folders[0].glob("*.lock"))


def test_a_holder_that_never_finishes_is_not_waited_for_forever(cache, holder, monkeypatch):
    monkeypatch.setattr(claims, "PATIENCE_SECONDS", 0.1)
    cache.compile(SPECS)
    assert holder.is_alive() and cache.missing(SPECS) == []
