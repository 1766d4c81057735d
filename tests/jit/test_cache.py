import shutil

import pytest

from moe_gemm.cli import main as cli
from tests.support.cases import ROOT, finish, run_python, start_python

pytest.importorskip("cutlass")

# A plain script with no `__main__` guard, which must run once and not again in each worker.
SCRIPT = """
import sys
from pathlib import Path
from moe_gemm.jit.cache import KernelCache, counts
from moe_gemm.backends.cutedsl.kernels.specs import CombineSpec, SortSpec

kernels = KernelCache(Path(sys.argv[1]), "sm_90").load([SortSpec(), CombineSpec("float16")])
print(sum(map(callable, kernels)), "loaded,", counts["compiled"], "compiled")
"""


@pytest.fixture
def script(tmp_path):
    path = tmp_path / "script.py"
    path.write_text(SCRIPT)
    return path


def test_four_processes_share_a_cold_cache_and_mend_a_truncated_object(script, tmp_path):
    cache = tmp_path / "a cold cache"
    outputs = list(map(finish, [start_python(script, cache) for _ in range(4)]))
    assert all(output.startswith("2 loaded") for output in outputs)
    assert sum(int(output.split()[2]) for output in outputs) == 2
    assert run_python(script, cache) == "2 loaded, 0 compiled\n"
    first, _ = sorted((cache / "kernels").iterdir())
    first.write_bytes(first.read_bytes()[:5000])
    assert run_python(script, cache) == "2 loaded, 1 compiled\n"


@pytest.mark.every_compiler
def test_an_unwritable_cache_warns_and_works(script):
    process = start_python(script, script / "below a file")
    out, errors = process.communicate(timeout=600)
    assert out == "2 loaded, 2 compiled\n"
    assert "MOE_GEMM_CACHE_DIR" in errors


def test_an_edited_kernel_is_compiled_again(script, tmp_path):
    shutil.copytree(ROOT / "moe_gemm", tmp_path / "moe_gemm")
    assert run_python(script, "objects", cwd=tmp_path) == "2 loaded, 2 compiled\n"
    source = tmp_path / "moe_gemm/backends/cutedsl/kernels/sort.py"
    source.write_text(source.read_text().replace("LOADS_IN_FLIGHT = 8", "LOADS_IN_FLIGHT = 1"))
    assert run_python(script, "objects", cwd=tmp_path) == "2 loaded, 2 compiled\n"
    old, new = (path.stat().st_size for path in (tmp_path / "objects/kernels").glob("sort-*"))
    assert old != new

    source.write_text(source.read_text() + "\nraise RuntimeError('planted')\n")
    assert "planted" in start_python(script, "objects", cwd=tmp_path).communicate(timeout=600)[1]


def test_the_compile_command_fills_the_cache(capsys, monkeypatch, tmp_path):
    monkeypatch.setenv("MOE_GEMM_CACHE_DIR", str(tmp_path / "own"))
    flags = ["compile", "--arch", "sm_90", "--model", "qwen3_30b", "--num_tokens", "2"]
    assert cli.main([*flags, "--keep-ptx", str(tmp_path / "ptx")]) == 0
    assert len(list(tmp_path.glob("ptx/*.ptx"))) == len(list(tmp_path.glob("own/kernels/*"))) >= 5
    assert "CuTeDSL kernels that spill: none of" in capsys.readouterr().out
    assert cli.main(flags) == 0
    assert "compiling 0 of" in capsys.readouterr().out
