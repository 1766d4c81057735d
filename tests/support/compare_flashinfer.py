"""Prints our Blackwell GEMMs beside FlashInfer's, by what can be counted without running them."""

import re
import sys
from itertools import product

from moe_gemm.backends.sm100.kernels.spec import Sm100Spec
from moe_gemm.cli.resources import read_usage
from moe_gemm.settings import N_TILES, read_settings
from tests.ptxsim import flashinfer_cases
from tests.ptxsim.flashinfer_cases import Variant
from tests.ptxsim.ptx_cache import compile_files
from tests.support import sass

OPS = {"gather": ("FC1", "swiglu", "nvfp4"), "finalize": ("FC2", "atomic", "bfloat16")}
TITLES = ("GEMM", "Tile", "Stages", "Registers", "Shared bytes")
TITLES += ("Per K step", "Per epilogue tile", "Fences per tile")
MMA, LOAD_SUMS = "UTCOMMA", "LDTM"
DEVICE_FENCE = re.compile(r"MEMBAR\S*\.(GPU|SYS)")


def instructions_per_step(lines):
    """Of the MMA warp: its innermost loop, shared among the MMAs in it."""
    loop = sass.loops_around(lines, MMA)[0]
    return len(loop) / sum(line.startswith(MMA) for line in loop)


def instructions_per_tile(lines, columns):
    """Of an epilogue warp: its loop over tiles, with the loop over columns unrolled."""
    loops = sass.loops_around(lines, LOAD_SUMS)
    at_once = sum(map(int, re.findall(rf"{LOAD_SUMS}\.x(\d+)", " ".join(loops[0]))))
    return len(loops[-1]) + (columns // at_once - 1) * len(loops[0])


def device_fences(lines):
    """How many of the fences that wait for the whole device are in a loop, and how many in all."""
    marked = [f"FENCE_AT {i} ;" if DEVICE_FENCE.match(x) else x for i, x in enumerate(lines)]
    in_loops = {line for loop in sass.loops_around(marked, "FENCE_AT") for line in loop}
    return tuple(sum(x.startswith("FENCE_AT") for x in some) for some in (in_loops, marked))


def counts(kernel, cubin, columns):
    lines = sass.disassemble(cubin)
    loops = round(instructions_per_step(lines)), instructions_per_tile(lines, columns)
    fences, _ = device_fences(lines)
    return kernel.stages, read_usage(cubin).registers, kernel.shared_bytes, *loops, fences


def table(cache_dir):
    """In Markdown. Each cell has ours, then FlashInfer's."""
    ours = {
        Variant(op, ctas, n_tile): Sm100Spec(*OPS[op][1:], n_tile, 128 * ctas)
        for op, ctas, n_tile in product(OPS, (1, 2), N_TILES)
    }
    cubins = compile_files(ours.values(), "sm_100", cache_dir)
    rows = [f"| {' | '.join(TITLES)} |", "|---" * len(TITLES) + "|"]
    for variant, theirs in flashinfer_cases.compile_variants(ours, cache_dir).items():
        spec = ours[variant]
        both = counts(spec, cubins[spec], spec.n_tile), counts(theirs, theirs.cubin, spec.n_tile)
        cells = (f"{own} / {other}" for own, other in zip(*both, strict=True))
        names = OPS[variant.op][0], f"{spec.token_tile} x {spec.n_tile}"
        rows.append(f"| {' | '.join([*names, *cells])} |")
    return "\n".join(rows)


if __name__ == "__main__":
    if not flashinfer_cases.is_installed():
        sys.exit(flashinfer_cases.NEEDS)
    print(table(read_settings().cache_dir))
