"""The checker's page lists what our Blackwell kernels use and no kernel that has met a GPU does."""

import re

import pytest

from tests.checker import test_blackwell, test_flashinfer, test_hopper, test_probes
from tests.checker import test_split_k as test_parts
from tests.ptxsim import flashinfer_cases, layer
from tests.ptxsim.parser import parse
from tests.ptxsim.ptx_cache import compile_ptx
from tests.support.cases import ROOT

pytest.importorskip("cutlass")
pytestmark = test_flashinfer.pytestmark
# Which integer instructions the compiler picks changes with any edit, so only `slow` minds them.
INTEGER = re.compile(r"[\w.]+\.([bsu](16|32|64)|pred)$")
MEMORY = ("ld", "st", "red", "atom", "mbarrier", "cp", "tcgen05")


def listed():
    text = (
        (ROOT / "docs/internals/checker.md").read_text().split("### Forms that no calibration")[1]
    )
    rows = [line for line in text.split("\n#")[0].splitlines() if line.startswith("| `")]
    return {form for row in rows for form in re.findall("`(.*?)`", row.split("|")[1])}


def opcodes(texts):
    return {statement.opcode for text in texts for statement in parse(text).statements}


def test_no_unlisted_opcode_is_ours_alone(kernel_folder):
    cache = kernel_folder / "ptxsim"
    flashinfer = flashinfer_cases.compile_variants(test_flashinfer.VARIANTS, cache).values()
    proven = opcodes(kernel.ptx for kernel in flashinfer)
    hopper = test_hopper.kernels() + test_parts.kernels(test_parts.HOPPER) + test_probes.KERNELS
    proven |= opcodes(compile_ptx(hopper, "sm_90", cache).values())
    blackwell = test_blackwell.kernels() + test_parts.kernels(test_parts.BLACKWELL)
    ours = opcodes(compile_ptx(blackwell, "sm_100", cache).values())
    unlisted = ours - proven - listed()
    assert {op for op in unlisted if op.startswith(MEMORY) or not INTEGER.match(op)} == set()


@pytest.mark.slow
def test_the_list_is_exactly_what_only_our_runs_execute(kernel_folder):
    cache, proven, ours = kernel_folder / "ptxsim", test_probes.all_forms(kernel_folder), set()
    for variant in test_flashinfer.VARIANTS:
        proven |= test_flashinfer.run(variant, kernel_folder)[1]
    for case, layout in test_hopper.RUNS.values():
        proven |= test_hopper.run(case, layout, cache)[1]
    for run in test_parts.HOPPER.values():
        proven |= test_parts.execute(run, cache)[1]
    for run in test_parts.BLACKWELL.values():
        ours |= test_parts.execute(run, cache)[1]
    for run in test_blackwell.RUNS.values():
        ours |= test_blackwell.execute(run.case, run.tactics, cache)[1]
    for tactics in layer.all_tactics(test_blackwell.SMALL):
        ours |= test_blackwell.execute(test_blackwell.SMALL, tactics, cache)[1]
    assert ours - proven == listed()
