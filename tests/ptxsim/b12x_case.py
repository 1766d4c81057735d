"""A random problem for FlashInfer's dense NVFP4 GEMM for sm_120, which is in service there.

It calibrates the checker's block-scaled `mma.sync`. None is an argument that it never reads.
"""

import json
import struct
from collections.abc import Collection
from importlib import metadata
from pathlib import Path
from typing import NamedTuple

import torch
from filelock import FileLock

from moe_gemm.formats.nvfp4 import NVFP4
from tests.ptxsim.faults import Leniency
from tests.ptxsim.flashinfer_cases import VERSION, K, decoded, divisor, longs, tensor_maps
from tests.ptxsim.launch import KernelLaunch, TensorMap
from tests.ptxsim.layer_case import as_bytes, check_accuracy
from tests.ptxsim.machine import Machine
from tests.support.cases import run_python

TILE, STEPS = 128, 2
HEIGHT, WIDTH = 2 * TILE, TILE
"""Its one CTA takes two tiles, and goes round its ring of stages in each."""


class Compiled(NamedTuple):
    ptx: str
    threads: int
    shared_bytes: int


def compile_kernel(cache_dir: Path) -> Compiled:
    path = cache_dir / f"flashinfer-{VERSION}-{metadata.version('nvidia-cutlass-dsl')}-b12x.json"
    cache_dir.mkdir(parents=True, exist_ok=True)
    with FileLock(path.with_suffix(".lock")):
        if not path.exists():
            run_python("-m", "tests.ptxsim.b12x_build", str(path))
    return Compiled(path.with_suffix(".ptx").read_text(), *json.loads(path.read_text()))


def run_kernel(kernel: Compiled, allowed: Collection[Leniency]) -> tuple[float, set[str]]:
    """Returns the error against float64, and the forms that ran."""
    machine, generator = Machine(0, 1, allowed), torch.Generator().manual_seed(0)
    memory = machine.memory
    a, b = (NVFP4.random((1, rows, K), generator) for rows in (HEIGHT, WIDTH))
    a_codes, a_scales = tensor_maps(memory, "A", a, TILE, (STEPS, 1), STEPS)
    b_codes, b_scales = tensor_maps(memory, "B", b, TILE, (STEPS, 1), STEPS)
    out_at = memory.output("out", HEIGHT * WIDTH * 2)
    out = TensorMap(out_at, 16, (WIDTH, HEIGHT), (WIDTH * 2,), (64, TILE), swizzle=128)
    tiles = HEIGHT // TILE, WIDTH // TILE
    arguments = [
        *(a_codes, struct.pack("<2i", HEIGHT, K), None),
        *(each for operand in (b_codes, a_scales, b_scales, out) for each in (operand, None, None)),
        *[None] * 6,
        *(*tiles, *map(divisor, tiles), *[None] * 4),
        longs(memory.input("alpha", as_bytes(a.global_scale * b.global_scale))),
    ]
    shape = (1, 1, 1), kernel.threads, kernel.shared_bytes
    machine.run([KernelLaunch("b12x", kernel.ptx, arguments, *shape)])
    actual = torch.from_numpy(memory.result(out_at)).view(torch.bfloat16).view(HEIGHT, WIDTH)
    return check_accuracy(actual, decoded(a)[0] @ decoded(b)[0].T), machine.forms
