"""Random problems for FlashInfer's Blackwell GEMMs, and their launches.

These kernels are in service on Blackwell, so the checker has to get their results right and
find no fault in them. Arguments follow the kernels' parameter lists; None is one they never read.
"""

import json
import struct
from collections.abc import Collection, Iterable
from dataclasses import astuple, dataclass
from importlib import metadata
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from filelock import FileLock

from moe_gemm import NVFP4Tensor, SwiGLU
from moe_gemm.formats.nvfp4 import NVFP4
from tests.ptxsim.faults import Kind, Leniency, require
from tests.ptxsim.launch import Argument, KernelLaunch, TensorMap
from tests.ptxsim.layer_case import as_bytes, check_accuracy
from tests.ptxsim.machine import Machine
from tests.ptxsim.memory import GlobalMemory
from tests.support import reference
from tests.support.cases import run_python

VERSION = "0.7.2.post1"
COMPILER_VERSIONS = ("4.8.0", "4.8.1")
"""Other versions of CuTeDSL give these kernels other parameter lists."""
NEEDS = f"needs flashinfer-python {VERSION} and nvidia-cutlass-dsl {' or '.join(COMPILER_VERSIONS)}"
TOKENS, TOP_K = 230, 2
ROWS_PER_EXPERT = (37, 0, 300, 5)
N, K = 512, 768
"""With these, each cluster has several tiles and goes round its ring of stages."""
CLUSTERS = 2
STEP_K, INTERLEAVE = 64, 64
SCALE_TILE_BYTES = 512
"""Scales are stored in tiles of 128 rows by 4."""
HIDDEN_SCALE = 1 / 64
MAX_DIFFERING = 0.001
_MMA_STATE = bytes(12)


@dataclass(frozen=True)
class Variant:
    """`ctas` share an MMA, a cluster has `groups` of those, and a stage `steps` of 64 values.

    In the dense kernel the groups share the rows of A, and in the low-latency one they split K.
    """

    op: str
    ctas: int
    n_tile: int
    groups: int = 1
    steps: int = 4

    def __str__(self) -> str:
        groups, steps = f"_x{self.groups}" * (self.groups > 1), f"_s{self.steps}" * (self.steps < 4)
        return f"{self.op}_c{self.ctas}_n{self.n_tile}{groups}{steps}"

    @property
    def cluster_ctas(self) -> int:
        return self.ctas * self.groups


class Compiled(NamedTuple):
    ptx: str
    cubin: Path
    threads: int
    shared_bytes: int
    stages: int


def is_installed() -> bool:
    try:
        found = metadata.version("flashinfer-python"), metadata.version("nvidia-cutlass-dsl")
    except metadata.PackageNotFoundError:
        return False
    return found[0] == VERSION and found[1] in COMPILER_VERSIONS


def compile_variants(variants: Iterable[Variant], cache_dir: Path) -> dict[Variant, Compiled]:
    folder = cache_dir / f"flashinfer-{VERSION}-{metadata.version('nvidia-cutlass-dsl')}"
    folder.mkdir(parents=True, exist_ok=True)
    paths = {variant: folder / f"{variant}-k{TOP_K}.json" for variant in variants}
    with FileLock(folder / "lock"):
        if jobs := [(str(p), *astuple(v), TOP_K) for v, p in paths.items() if not p.exists()]:
            run_python("-m", "tests.ptxsim.flashinfer_build", json.dumps(jobs))
    return {
        variant: Compiled(
            path.with_suffix(".ptx").read_text(),
            path.with_suffix(".cubin"),
            *json.loads(path.read_text()),
        )
        for variant, path in paths.items()
    }


def longs(*values: int) -> bytes:
    return struct.pack(f"<{len(values)}q", *values)


def divisor(value: int) -> bytes:
    """With the multiplier and shifts of Granlund and Montgomery's division."""
    bits = (value - 1).bit_length()
    multiplier = ((1 << bits) - value << 32) // value + 1
    return struct.pack("<IIBB", value, multiplier, min(bits, 1), max(bits - 1, 0))


def _scale_offsets(rows: int, blocks: int) -> np.ndarray:
    """Where each row's and block's scale lies in the tiled layout."""
    row, block = np.arange(rows)[:, None], np.arange(blocks)
    tile = row // 128 * (blocks // 4) + block // 4
    return tile * SCALE_TILE_BYTES + row % 32 * 16 + row % 128 // 32 * 4 + block % 4


def decoded(matrix: NVFP4Tensor) -> torch.Tensor:
    return reference.decode(matrix.codes, matrix.block_scales, matrix.global_scale)


def tensor_maps(
    memory: GlobalMemory,
    name: str,
    matrix: NVFP4Tensor,
    rows: int,
    scale_box: tuple[int, ...],
    steps: int = 4,
) -> list[TensorMap]:
    """For codes and for scales. The expert is a dimension if `scale_box` has one for it."""
    experts, height, _ = matrix.shape
    rank = len(scale_box)
    scales = np.empty(matrix.block_scales.numel(), np.uint8)
    scales[_scale_offsets(experts * height, K // 16).ravel()] = as_bytes(matrix.block_scales)
    panel_bytes = K // 64 * SCALE_TILE_BYTES
    outer = [(K // 64, SCALE_TILE_BYTES), (height // 128, panel_bytes)]
    # Where a box has one step, the compiler puts the panels' dimension first.
    outer = [*outer[:: -1 if steps == 1 else 1], (experts, height // 128 * panel_bytes)]
    sizes, strides = zip(*outer[:rank], strict=True)
    return [
        TensorMap(
            memory.input(f"{name} codes", as_bytes(matrix.codes)),
            4,
            (K, height, experts)[:rank],
            (K // 2, height * K // 2)[: rank - 1],
            (steps * STEP_K, rows, 1)[:rank],
            swizzle=steps * STEP_K // 2,
        ),
        TensorMap(
            memory.input(f"{name} scales", scales),
            16,
            (SCALE_TILE_BYTES // 2, *sizes),
            strides,
            (SCALE_TILE_BYTES // 2, *scale_box),
        ),
    ]


class _Problem:
    """What both kernels take: weights, and routes sorted into padded tiles."""

    def __init__(self, variant: Variant, machine: Machine, seed: int) -> None:
        self.variant, self.machine = variant, machine
        self.memory, self.generator = self.machine.memory, torch.Generator().manual_seed(seed)
        self.weights = NVFP4.random((len(ROWS_PER_EXPERT), N, K), self.generator)
        tile, experts, limits = 128 * variant.ctas, [], []
        for expert, rows in enumerate(ROWS_PER_EXPERT):
            for done in range(0, rows, tile):
                limits.append(len(experts) * tile + min(rows - done, tile))
                experts.append(expert)
        # One more tile than is used, as in a launch that is sized for the worst routing.
        self.height = (len(experts) + 1) * tile
        rows = torch.cat([torch.arange(i * tile, limit) for i, limit in enumerate(limits)])
        self.rows, self.experts = rows, torch.tensor(experts)[rows // tile]
        self.routes = torch.randperm(TOKENS * TOP_K, generator=self.generator)[: len(rows)]
        row_routes = torch.full((self.height,), -1).index_put((rows,), self.routes)
        self.tile_experts, self.tile_limits, self.tile_count, self.row_routes = (
            longs(self.memory.input(name, np.asarray(values).astype(np.int32)))
            for name, values in {
                "tile experts": experts,
                "tile limits": limits,
                "tile count": [len(experts)],
                "row routes": row_routes.tolist(),
            }.items()
        )

    def input(self, name: str, tensor: torch.Tensor, *sizes: int) -> bytes:
        """A tensor argument: the address, then those sizes and strides that are not static."""
        return longs(self.memory.input(name, as_bytes(tensor)), *sizes)

    def alphas(self, tokens: NVFP4Tensor) -> bytes:
        return self.input("alphas", self.weights.global_scale * tokens.global_scale)

    def products(self, rows: torch.Tensor) -> torch.Tensor:
        """Of each used row with its expert's weights."""
        by_expert = rows @ decoded(self.weights).mT
        return by_expert[self.experts, torch.arange(len(rows))]

    def weight_maps(self) -> list[Argument]:
        # The CTAs of a pair each load half of the scales, and send them to both.
        ctas, panels = self.variant.ctas, self.variant.n_tile // 128
        box = (4 * min(panels, ctas) // ctas, max(panels // ctas, 1), 1)
        codes, scales = tensor_maps(
            self.memory, "B", self.weights, self.variant.n_tile // ctas, box
        )
        return [codes, scales]

    def run(self, kernel: Compiled, arguments: list[Argument]) -> None:
        ctas, blocks = self.variant.ctas, N // self.variant.n_tile
        tiles = self.height // 128
        schedule = [tiles, blocks, divisor(blocks), divisor(tiles // ctas), *[None] * 4]
        launch = KernelLaunch(
            self.variant.op,
            kernel.ptx,
            [_MMA_STATE, _MMA_STATE, *arguments, *schedule],
            (ctas, 1, CLUSTERS),
            kernel.threads,
            kernel.shared_bytes,
            (ctas, 1, 1),
        )
        self.machine.run([launch])

    def random_tokens(self, rows: int) -> NVFP4Tensor:
        """With values of about 1."""
        tokens = NVFP4.random((1, rows, K), self.generator)
        return NVFP4Tensor(tokens.codes, tokens.block_scales, tokens.global_scale * K**0.5)


def _run_gather(problem: _Problem, kernel: Compiled) -> float:
    memory, height, width = problem.memory, problem.height, N // 2
    x = problem.random_tokens(TOKENS)
    codes_at = memory.scratch("hidden codes", height * width // 2)
    scales_at = memory.scratch("hidden scales", height * width // 16)
    b_codes, b_scales = problem.weight_maps()
    panel_bytes = width // 64 * SCALE_TILE_BYTES
    arguments = [
        problem.input("x codes", x.codes, TOKENS, K, K),
        *(b_codes, None),
        problem.input("x scales", x.block_scales, TOKENS, K // 16, K // 16),
        *(b_scales, None),
        *(TensorMap(codes_at, 4, (width, height), (width // 2,), (64, 128), swizzle=32), None),
        longs(scales_at) + struct.pack("<3i", height // 128, width // 64, panel_bytes),
        problem.input("hidden scale", torch.tensor([1 / HIDDEN_SCALE])),
        *(problem.tile_experts, problem.tile_limits, problem.row_routes, problem.tile_count),
        problem.alphas(x),
    ]
    problem.run(kernel, arguments)

    rows = problem.rows.numpy()
    codes = memory.result(codes_at, rows[:, None] * (width // 2) + np.arange(width // 2))
    scales = memory.result(scales_at, _scale_offsets(height, width // 16)[rows])
    require((scales < 0x7F).all(), Kind.WRONG_RESULT, "a scale is negative or not a number")
    actual = reference.decode(*map(torch.tensor, (codes, scales, HIDDEN_SCALE)))
    sums = problem.products(decoded(x)[0, problem.routes // TOP_K])
    up, gate = (half.flatten(1) for half in sums.unflatten(1, (-1, 2, INTERLEAVE)).unbind(2))
    expected = reference.round_to_nvfp4(reference.activate(SwiGLU(), gate, up), HIDDEN_SCALE)
    wrong = (actual - expected).abs().unflatten(1, (-1, 16))
    # The widest step between two codes, from 4 to 6, is a third of a block's largest value.
    step = torch.maximum(actual.abs(), expected.abs()).unflatten(1, (-1, 16)).amax(2, True) / 3
    share = float((wrong > 0).double().mean())
    close = share <= MAX_DIFFERING and (wrong <= step).all()
    require(
        close, Kind.WRONG_RESULT, f"{share:.2%} of the values differ, by up to {wrong.max():.3g}"
    )
    return share


def _run_finalize(problem: _Problem, kernel: Compiled) -> float:
    memory, height = problem.memory, problem.height
    hidden = problem.random_tokens(height)
    factors = 0.1 + torch.rand(TOKENS * TOP_K, generator=problem.generator)
    out_at = memory.output("out", TOKENS * N * 2, np.zeros(TOKENS * N, np.uint16))
    a_codes, a_scales = tensor_maps(memory, "A", hidden, 128, (4, 1))
    b_codes, b_scales = problem.weight_maps()
    arguments = [
        *(a_codes, longs(height, K), b_codes, None, a_scales, None, b_scales, None),
        longs(out_at, TOKENS, N, N),
        *(problem.tile_experts, problem.tile_count, problem.tile_limits),
        problem.alphas(hidden),
        problem.row_routes,
        problem.input("routing weights", factors, TOKENS, TOP_K, TOP_K),
        TOP_K,
    ]
    problem.run(kernel, arguments)

    rows = problem.products(decoded(hidden)[0, problem.rows]) * factors[problem.routes, None]
    expected = torch.zeros(TOKENS, N).double().index_add(0, problem.routes // TOP_K, rows)
    actual = torch.from_numpy(memory.result(out_at)).view(torch.bfloat16).view(TOKENS, N)
    return check_accuracy(actual, expected)


def _run_dense(variant: Variant, kernel: Compiled, machine: Machine, seed: int) -> float:
    """It has the narrow MMAs, the multicast and the clusters of four that the other two lack.

    The output is one cluster wide. Further tiles of N16 would copy scales from beyond their stage,
    into rows that they never use, and the checker reports that as a race.
    """
    memory, (_, ctas, n_tile, groups, steps) = machine.memory, astuple(variant)
    height, width, generator = N + 128 * ctas, n_tile * groups, torch.Generator().manual_seed(seed)
    a, b = (NVFP4.random((1, rows, K), generator) for rows in (height, max(width, 128)))
    a_codes, a_scales = tensor_maps(memory, "A", a, 128 // groups, (steps // groups, 1), steps)
    b_codes, b_scales = tensor_maps(memory, "B", b, n_tile // ctas, (steps // ctas, 1), steps)
    out_at, strip = memory.output("out", height * width * 2), min(n_tile, 32)
    out = TensorMap(out_at, 16, (width, height), (width * 2,), (strip, 128), swizzle=2 * strip)
    arguments = [
        *(_MMA_STATE, _MMA_STATE, a_codes, struct.pack("<2i", height, K), b_codes, None),
        *(a_scales, None, b_scales, None, out, None),
        *(height // 128, groups, divisor(height // 128 // ctas), divisor(1), *[None] * 4),
        longs(memory.input("alpha", as_bytes(a.global_scale * b.global_scale))),
    ]
    shape = (ctas, groups, CLUSTERS), kernel.threads, kernel.shared_bytes, (ctas, groups, 1)
    machine.run([KernelLaunch(variant.op, kernel.ptx, arguments, *shape)])
    actual = torch.from_numpy(memory.result(out_at)).view(torch.bfloat16).view(height, width)
    return check_accuracy(actual, decoded(a)[0] @ decoded(b)[0, :width].T)


def _run_low_latency(variant: Variant, kernel: Compiled, machine: Machine, seed: int) -> float:
    """Its CTAs send each other their sums with `st.async`. It stores the output transposed."""
    memory, (_, _, width, splits, steps) = machine.memory, astuple(variant)
    height, generator = 256, torch.Generator().manual_seed(seed)
    a, b = (NVFP4.random((1, rows, K), generator) for rows in (height, 128))
    a_codes, a_scales = tensor_maps(memory, "A", a, 128, (steps, 1, 1), steps)
    b_codes, b_scales = tensor_maps(memory, "B", b, width, (steps, 1, 1), steps)
    out_at = memory.output("out", height * width * 2)
    arguments = [
        *(_MMA_STATE, _MMA_STATE, a_codes, struct.pack("<3i", height, K, 1), b_codes, None),
        *(a_scales, None, b_scales, None),
        longs(out_at) + struct.pack("<5i", height, width, 1, height, height * width),
        longs(memory.input("alpha", as_bytes(a.global_scale * b.global_scale))),
    ]
    shape = (height // 128, 1, splits), kernel.threads, kernel.shared_bytes, (1, 1, splits)
    machine.run([KernelLaunch(variant.op, kernel.ptx, arguments, *shape)])
    actual = torch.from_numpy(memory.result(out_at)).view(torch.bfloat16).view(width, height)
    return check_accuracy(actual, decoded(b)[0, :width] @ decoded(a)[0].T)


def run_variant(
    variant: Variant, kernel: Compiled, seed: int, allowed: Collection[Leniency]
) -> tuple[float, set[str]]:
    """The error and the forms that ran. For the gather, the error is the share that differs."""
    machine = Machine(seed, CLUSTERS * variant.cluster_ctas, allowed)
    if run_gemm := {"dense": _run_dense, "low_latency": _run_low_latency}.get(variant.op):
        return run_gemm(variant, kernel, machine, seed), machine.forms
    run = {"gather": _run_gather, "finalize": _run_finalize}[variant.op]
    return run(_Problem(variant, machine, seed), kernel), machine.forms
