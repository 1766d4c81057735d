"""Runs the Triton pipelines against float64, with kernels from the GPU or the interpreter."""

from dataclasses import dataclass, field

import torch

from moe_gemm import GeGLU, NVFP4Tensor, ReLU2, SwiGLU
from moe_gemm.backends.launch import Call
from moe_gemm.backends.triton.family import TritonFamily
from moe_gemm.backends.triton.linear import TILES, TritonLinear
from moe_gemm.backends.triton.tactics import TOKEN_TILES, TritonTactic
from moe_gemm.formats.bf16 import BF16_ROWS
from moe_gemm.formats.nvfp4_fragments import NVFP4_FRAGMENTS
from moe_gemm.formats.storage import PackedWeights
from moe_gemm.ops.linear import LinearProblem, Operands, pack_operands
from moe_gemm.ops.moe import Problem
from tests.support import reference
from tests.support.cases import Random, nvfp4, poison

TRITON = TritonFamily()

NAMES = ("gate", "up", "down")
GUARD = 64
CLAMPED = SwiGLU(limit=0.7, alpha=1.702, beta=1)


def exact_in_bfloat16(matrix):
    """With a global scale that is a power of two."""
    return NVFP4Tensor(matrix.codes, matrix.block_scales, matrix.global_scale.log2().round().exp2())


def by_name(parts):
    return {name: part for name, part in zip(NAMES, parts, strict=True) if part is not None}


def guarded(shape, dtype, device):
    """NaN between words of -0.0, which a stray store or addition changes; and a check of those."""
    whole = torch.full((2 * GUARD + shape[0] * shape[1],), -0.0, dtype=dtype, device=device)

    def check():
        guards = torch.cat([whole[:GUARD], whole[-GUARD:]])
        assert (guards == 0).all() and guards.signbit().all()

    return whole[GUARD:-GUARD].view(shape).fill_(torch.nan), check


@dataclass(frozen=True)
class LayerCase:
    """No tile divides the sizes. `rows` are per local expert; other routes are not local."""

    precision: str = "w4a16"
    token_tile: int = 16
    n_tiles: tuple = (128, 256)
    activation: object = field(default_factory=SwiGLU)
    dtype: str = "bfloat16"
    deterministic: bool = False
    biased: bool = False
    id_dtype: torch.dtype = torch.int32
    offset: int = 0
    top_k: int = 2
    sizes: tuple = (272, 144)
    rows: tuple = (1, 0, 17, 16)
    share: int = 1
    arch: str = "sm_90"

    def __str__(self):
        usual = vars(LayerCase())
        changed = [f"{k}={v}" for k, v in vars(self).items() if v != usual[k] and k != "rows"]
        return " ".join(changed) or "usual"

    @property
    def problem(self):
        local = len(self.rows)
        options = self.dtype, self.activation, self.precision, self.deterministic, self.biased
        return Problem(*self.sizes, local * self.share, local, self.top_k, *options)

    @property
    def tactics(self):
        return tuple(TritonTactic(n_tile, self.token_tile, self.arch) for n_tile in self.n_tiles)

    @property
    def specs(self):
        return TRITON.kernels(self.problem, *self.tactics)

    def ids(self, random):
        local = torch.arange(len(self.rows)).repeat_interleave(torch.tensor(self.rows))
        others = [-1, self.offset - 1, self.offset + len(self.rows)]
        if self.id_dtype == torch.int64:
            others += [self.offset + 2**32, self.offset - 2**32]
        others += [-1] * (-(len(local) + len(others)) % self.top_k)
        ids = torch.cat([local + self.offset, torch.tensor(others)]).to(random.device)
        return ids[random.rand(len(ids)).argsort()].view(-1, self.top_k).to(self.id_dtype)

    def prepare(self, device):
        """The weights, a call into poison, and the check of its output."""
        random = Random(device, len(self.rows), *self.sizes, self.activation)
        matrices, packing = by_name(random.matrices), NVFP4_FRAGMENTS
        if self.precision == "bf16":
            random.matrices = [m if m is None else exact_in_bfloat16(m) for m in random.matrices]
            matrices = {n: m.dequantize().bfloat16() for n, m in by_name(random.matrices).items()}
            packing = BF16_ROWS
        biases = random.biases() if self.biased else [None] * 3
        ids = self.ids(random)
        weights = PackedWeights(matrices, ids.device, packing, by_name(biases))

        x, _, factors = random.inputs(
            len(ids), dtype=getattr(torch, self.problem.fc1_dtype), ids=ids
        )
        x = x.new_full((len(x), x.shape[1] + 8), torch.nan)[:, :-8].copy_(x)
        factors[(ids < self.offset) | (ids >= self.offset + len(self.rows))] = torch.nan
        expected = random.expected((x, ids, factors), expert_offset=self.offset, biases=biases)
        out, check_guards = guarded(x.shape, getattr(torch, self.dtype), device)
        size = TRITON.scratch_bytes(self.arch, self.problem, len(ids))

        def check():
            reference.assert_matches(out, expected, str(self))
            check_guards()

        return weights, Call(x, ids, factors, out, poison(size, device), self.offset), check

    def launcher(self, weights, kernels):
        return TRITON.launcher(self.problem, weights, self.tactics, kernels, 132)


def every_tactic(rows_for, **options):
    """Each N tile once as FC1 and once as FC2."""
    return [
        LayerCase(precision, tile, n_tiles, rows=rows_for(tile), **options)
        for precision in ("w4a16", "bf16")
        for tile in TOKEN_TILES
        for n_tiles in ((128, 256), (256, 128))
    ]


OPTIONS = [
    LayerCase(activation=CLAMPED, biased=True, id_dtype=torch.int64, offset=4, share=3),
    LayerCase(activation=GeGLU(), dtype="float16"),
    LayerCase(activation=ReLU2(), biased=True, deterministic=True, id_dtype=torch.int64, offset=2),
    LayerCase("bf16", activation=GeGLU(), dtype="float16", biased=True),
    LayerCase(dtype="float16", top_k=22),
    LayerCase(sizes=(16, 16)),
    LayerCase("bf16", sizes=(16, 16)),
    # Far more tiles than the grid expects, and then none at all.
    LayerCase(rows=(150, 3), share=64, sizes=(272, 16)),
    LayerCase(rows=(0, 0)),
]


@dataclass(frozen=True)
class LinearCase:
    weights: str = "nvfp4"
    tile: tuple = (64, 16)
    splits: int = 1
    tokens: int = 19
    n: int = 136
    k: int = 400
    dtype: str = "bfloat16"
    in_float32: bool = False
    biased: bool = True
    arch: str = "sm_90"

    def __str__(self):
        usual = vars(LinearCase())
        return " ".join(f"{k}={v}" for k, v in vars(self).items() if v != usual[k]) or "usual"

    @property
    def problem(self):
        out_dtype = "float32" if self.in_float32 else self.dtype
        return LinearProblem(self.n, self.k, self.weights, self.dtype, out_dtype, self.biased)

    @property
    def tactic(self):
        return TritonLinear(*self.tile, self.splits, self.arch)

    @property
    def specs(self):
        return self.tactic.kernels(self.problem)

    def prepare(self, device):
        """x, the operands, and the check of an output."""
        random, dtype = Random(device, 1, 16, 16), getattr(torch, self.dtype)
        x = (random.rand(self.tokens, self.k + 8) - 0.5).to(dtype)[:, :-8]
        bias = random.rand(self.n) - 0.5 if self.biased else None
        if self.weights == "nvfp4":
            matrix = random.matrix(self.n, self.k)
            values = reference.decode(matrix.codes, matrix.block_scales, matrix.global_scale)[0]
            operands = pack_operands("nvfp4", matrix[0], bias)
        else:
            values = (random.rand(self.n, self.k) - 0.5).to(dtype)
            operands = Operands(values, None, None if bias is None else bias.to(dtype))
        expected = x.double() @ values.double().T + (operands.bias.double() if self.biased else 0)

        def check(out):
            assert out.dtype == getattr(torch, self.problem.out_dtype)
            reference.assert_matches(out, expected, str(self))
            if self.in_float32:
                assert (out - expected).norm() <= 1e-4 * expected.norm()

        return x, operands, check


def every_linear_tile(**options):
    """Alternately whole and split, the other way round for the other format."""
    return [
        LinearCase(weights, tile, 1 + (index + turn) % 2, tile[1] + 3, **options)
        for turn, weights in enumerate(("nvfp4", "bfloat16"))
        for index, tile in enumerate(TILES)
    ]


LINEAR_OPTIONS = [
    LinearCase("bfloat16", n=1, k=77, biased=False),
    LinearCase("float16", splits=4, n=13, k=520, dtype="float16"),
    LinearCase(splits=32, tokens=2, n=67, k=7168, in_float32=True),
    LinearCase("bfloat16", splits=2, in_float32=True, biased=False),
]


def exact_products(dtype, device):
    """Every code under every scale. Each token picks out one column, so no sum rounds."""
    codes = torch.arange(16, dtype=torch.uint8, device=device)
    codes = torch.stack([codes.roll(step) for step in range(4)]).flatten()
    scales = torch.arange(127 * 4, device=device).remainder(127).to(torch.uint8).view(1, 127, 4)
    matrix = nvfp4((codes[::2] | codes[1::2] << 4).repeat(1, 127, 1), scales, 1.0)
    case = LinearCase(tokens=64, n=127, k=64, dtype=dtype, in_float32=True, biased=False)
    x = torch.eye(64, dtype=getattr(torch, dtype), device=device)
    expected = reference.decode(matrix.codes, matrix.block_scales, matrix.global_scale)[0].T
    return case, x, pack_operands("nvfp4", matrix[0], None), expected
