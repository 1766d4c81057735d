"""What lets families share a GPU and a kernel cache."""

import ast
import inspect
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

import pytest

from autotune import Device
from moe_gemm import SwiGLU
from moe_gemm.backends import registry
from moe_gemm.backends.sm90.a16_tactics import Sm90Tiling
from moe_gemm.backends.sm90.family import Sm90Family
from moe_gemm.jit.naming import source_files
from moe_gemm.ops.moe import Problem
from tests.support.cases import ROOT
from tests.support.tactics import main_pairs, pairs_under

PROBLEM = Problem(4096, 2048, 8, 8, 2, "bfloat16", SwiGLU())


@dataclass(frozen=True)
class SecondTiling(Sm90Tiling):
    family: ClassVar[str] = "second"


class SecondFamily(Sm90Family):
    name = "second"

    def tilings(self, device, problem):
        return [SecondTiling(64)]

    def rejection(self, device, problem):
        return None

    def scratch_bytes(self, arch, problem, tokens):
        return 1 << 40


def test_two_cutedsl_families_serve_one_gpu(monkeypatch):
    monkeypatch.setitem(registry.FAMILIES, "second", SecondFamily())
    card = Device("sm_90", "a GPU with two families", 132)
    assert {t.family for t in registry.offered(card, PROBLEM, "cutedsl")} == {"sm90", "second"}
    assert registry.scratch_bytes(card, PROBLEM, "cutedsl", 1) == 1 << 40
    too_many = Problem(256, 128, 2000, 2000, 2, "bfloat16", SwiGLU())
    assert registry.rejection("cutedsl", card, too_many) is None
    assert registry.offered(card, too_many, "cutedsl") == [SecondTiling(64)]


def imported_files(path):
    """The project's files that a file imports, but for packages' `__init__.py`."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import | ast.ImportFrom):
            package = getattr(node, "module", None) or ""
            for name in (package, *(f"{package}.{alias.name}".lstrip(".") for alias in node.names)):
                if (file := ROOT / f"{name.replace('.', '/')}.py").is_file():
                    yield file


def spec_classes():
    found = set()
    for family in registry.FAMILIES.values():
        card = Device(getattr(family, "archs", ["sm_90"])[0], "a GPU", 132)
        for weights, precision in main_pairs(family):
            problem = Problem(256, 256, 8, 8, 2, "bfloat16", SwiGLU(), precision, weights=weights)
            pairs = (p for t in family.tilings(card, problem) for p in pairs_under(t, problem))
            found |= {type(spec) for pair in pairs for spec in family.kernels(problem, *pair)}
    return sorted(found, key=lambda kind: kind.__name__)


@pytest.mark.parametrize("kind", spec_classes(), ids=lambda kind: kind.__name__)
def test_a_kernels_cache_key_covers_every_file_that_it_can_import(kind):
    hashed = set(source_files(kind))
    assert Path(inspect.getfile(kind)) in hashed
    # The compiler's own process imports the worker, which only passes messages on.
    imported = {file for path in hashed for file in imported_files(path)}
    assert imported - hashed <= {ROOT / "moe_gemm/jit/worker.py"}
