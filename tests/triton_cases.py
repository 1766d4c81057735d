"""Runs the Triton pipelines against float64, with kernels from the GPU or the interpreter."""

from dataclasses import dataclass, field

import torch

from moe_gemm import GeGLU, NVFP4Tensor, ReLU2, SwiGLU
from moe_gemm.hopper.packing import PACKING
from moe_gemm.pipeline import Call
from moe_gemm.portable import backend
from moe_gemm.portable.tactics import GemmTactic
from moe_gemm.problem import Problem
from moe_gemm.triton_kernels.toolchain import lacks_atomics
from moe_gemm.weights import PLAIN, PackedWeights
from moe_gemm.workspace import plan_workspace
from tests import reference
from tests.cases import Random, poison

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
        return tuple(GemmTactic(n_tile, self.token_tile, self.arch) for n_tile in self.n_tiles)

    @property
    def specs(self):
        return backend.kernels(self.problem, *self.tactics)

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
        matrices, packing = by_name(random.matrices), PACKING
        if self.precision == "bf16":
            random.matrices = [m if m is None else exact_in_bfloat16(m) for m in random.matrices]
            matrices = {n: m.dequantize().bfloat16() for n, m in by_name(random.matrices).items()}
            packing = PLAIN
        biases = random.biases() if self.biased else [None] * 3
        ids = self.ids(random)
        weights = PackedWeights(matrices, ids.device, packing, by_name(biases))

        x, _, factors = random.inputs(len(ids), dtype=getattr(torch, self.problem.fc1_dtype), ids=ids)
        x = x.new_full((len(x), x.shape[1] + 8), torch.nan)[:, :-8].copy_(x)
        factors[(ids < self.offset) | (ids >= self.offset + len(self.rows))] = torch.nan
        expected = random.expected((x, ids, factors), expert_offset=self.offset, biases=biases)
        out, check_guards = guarded(x.shape, getattr(torch, self.dtype), device)
        size = plan_workspace(self.problem, len(ids), ordered=lacks_atomics(self.arch)).size

        def check():
            reference.assert_matches(out, expected, str(self))
            check_guards()

        return weights, Call(x, ids, factors, out, poison(size, device), self.offset), check

    def launcher(self, weights, kernels):
        return backend.launcher(self.problem, weights, self.tactics, kernels, 132)


def every_tactic(rows_for, **options):
    """Each N tile once as FC1 and once as FC2."""
    return [
        LayerCase(precision, tile, n_tiles, rows=rows_for(tile), **options)
        for precision in ("w4a16", "bf16")
        for tile in backend.TOKEN_TILES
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
