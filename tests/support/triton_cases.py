"""Runs the Triton pipelines against float64, with kernels from the GPU or the interpreter."""

from dataclasses import dataclass, field, replace
from functools import partial
from itertools import product

import torch

from moe_gemm import FP8Tensor, GeGLU, MXFP4Tensor, ReLU2, SwiGLU, quantize_fp8
from moe_gemm.backends.launch import Call, Padding
from moe_gemm.backends.triton.family import TritonFamily
from moe_gemm.backends.triton.linear import TILES, TritonLinear
from moe_gemm.backends.triton.tactics import TOKEN_TILES, TritonTactic
from moe_gemm.formats.precisions import PRECISIONS
from moe_gemm.formats.registry import MAIN_FORMATS
from moe_gemm.formats.storage import PackedWeights
from moe_gemm.ops.linear import LinearProblem, Operands, pack_operands
from moe_gemm.ops.moe import Problem
from tests.support import reference
from tests.support.cases import InFormat, Random, nvfp4, poison
from tests.support.every_value import INT4_KERNELS, as_multiplied, every_matrix

TRITON = TritonFamily()

NAMES = ("gate", "up", "down")
GUARD = 64
CLAMPED = SwiGLU(limit=0.7, alpha=1.702, beta=1)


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
    weights: str = ""
    mapped: bool = False
    padding: Padding | None = None
    weighted: bool = True
    fp8_x: bool = False

    def __str__(self):
        usual = vars(LayerCase())
        changed = [f"{k}={v}" for k, v in vars(self).items() if v != usual[k] and k != "rows"]
        return " ".join(changed) or "usual"

    @property
    def problem(self):
        local = len(self.rows)
        options = self.dtype, self.activation, self.precision, self.deterministic, self.biased
        weights = self.weights or PRECISIONS[self.precision].implied_weights
        return Problem(*self.sizes, local * self.share, local, self.top_k, *options, weights)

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

    def random(self, device):
        arguments = device, len(self.rows), *self.sizes, self.activation
        if self.problem.weights == "nvfp4":
            return Random(*arguments)
        return InFormat(self.problem.weights, *arguments)

    def routing(self, random):
        """The call's ids, its other ways to place rows, and the local experts that they mean."""
        experts, rows = len(self.rows), torch.tensor(self.rows, device=random.device)
        if self.padding:
            capacity = self.padding.capacity
            is_used = torch.arange(capacity, device=random.device) < rows[:, None]
            local = torch.arange(experts, device=random.device)[:, None].where(is_used, -1)
            return rows.to(self.id_dtype), {"padding": self.padding}, local.view(-1, 1)
        ids = self.ids(random)
        if not self.mapped:
            return ids, {}, ids - self.offset
        # Scattered over the global ids, with the first expert twice.
        slots = torch.full((self.problem.num_experts,), -1, device=random.device)
        slots[: 2 * experts : 2], slots[1] = torch.arange(experts).flip(0).to(slots), 0
        ids[0, 0], ids[-1, -1] = 1, len(slots)
        is_known = (ids >= 0) & (ids < len(slots))
        local = slots[ids.clamp(0, len(slots) - 1).long()].where(is_known, -1)
        return ids, {"expert_map": slots.int()}, local

    def prepare(self, device):
        """The weights, a call into poison, and the check of its output."""
        random, problem = self.random(device), self.problem
        biases = random.biases() if self.biased else [None] * 3
        ids, placement, local = self.routing(random)
        packing = TRITON.packings[problem.weights, self.precision]
        weights = PackedWeights(by_name(random.matrices), ids.device, packing, by_name(biases))

        x, _, factors = random.inputs(len(local), dtype=getattr(torch, problem.x_dtype), ids=local)
        is_local = (local >= 0) & (local < len(self.rows))
        if problem.inputs.is_quantized and not self.biased:
            x *= 10 ** (5 * random.rand(len(x), 1) - 4)
        x[~is_local.any(1)], factors[~is_local] = torch.nan, torch.nan
        x = x.new_full((len(x), x.shape[1] + 8), torch.nan)[:, :-8].copy_(x)
        if self.fp8_x:
            x = quantize_fp8(x.nan_to_num(), "channel")
        out, check_guards = guarded(x.shape, getattr(torch, self.dtype), device)
        scratch = poison(TRITON.scratch_bytes(self.arch, problem, len(local)), device)
        given = factors if self.weighted else None
        call = Call(x, ids, given, out, scratch, self.offset, **placement)
        inputs = x, local, factors if self.weighted else torch.ones_like(factors)

        def check():
            if problem.inputs.is_quantized:
                own = out.new_zeros((*local.shape, self.sizes[1]), dtype=torch.bfloat16)
                routes = is_local.flatten().nonzero().flatten()
                own[is_local] = self.launcher(weights, self.specs).read_hidden(call, routes)
                layer = random.matrices, self.activation
                expected = reference.moe_in_two_steps(*layer, *inputs, own, biases)
            else:
                expected = random.expected(inputs, biases=biases)
            is_written = is_local.any(1) | (not self.padding or self.padding.zero_unused)
            reference.assert_matches(out[is_written], expected[is_written], str(self))
            assert out[~is_written].isnan().all()
            check_guards()

        return weights, call, check

    def launcher(self, weights, kernels):
        return TRITON.launcher(self.problem, weights, self.tactics, kernels, 132)


def every_tactic(rows_for, formats=(("nvfp4", "w4a16"), ("bf16", "bf16")), **options):
    """Each N tile that fits, once as FC1 and once as FC2."""
    cases = {}
    for (weights, precision), tile in product(formats, TOKEN_TILES):
        case = LayerCase(precision, tile, rows=rows_for(tile), weights=weights, **options)
        fit = [t.n_tile for t in case.tactics if not t.rejection(case.problem, "fc1")]
        for n_tiles in ((fit[0], fit[-1]), (fit[-1], fit[0])):
            cases[replace(case, n_tiles=n_tiles)] = None
    return [case for case in cases if TRITON.serves(case.arch, case.problem)]


# FP8 blocks end in the middle of these, and MXFP4's chunks too.
ODD = {"sizes": (288, 160)}
FURTHER_FORMATS = [p for p in TRITON.packings if p[0] in MAIN_FORMATS.keys() - {"nvfp4", "bf16"}]
FORMATS = [
    *(LayerCase(precision, weights=name, **ODD) for name, precision in FURTHER_FORMATS),
    LayerCase("w4a16", weights="mxfp4", activation=CLAMPED, biased=True, dtype="float16", **ODD),
    LayerCase(weights="int4_g128_zp_f16", dtype="float16", sizes=(256, 128), rows=(3, 5)),
    LayerCase(weights="int4_channel_f32", activation=ReLU2(), sizes=(144, 80)),
    LayerCase("w8a16", activation=ReLU2(), dtype="float16", deterministic=True),
    LayerCase("w8a8", activation=CLAMPED, biased=True, dtype="float16", offset=4, share=3),
    LayerCase("w8a8", weights="fp8_channel", activation=ReLU2(), fp8_x=True),
    LayerCase("w8a8", rows=(150, 3), share=64, sizes=(272, 16)),
    LayerCase("w8a8", rows=(0, 0)),
]
_SMALL = partial(LayerCase, sizes=(32, 16))
# A count may be negative, or beyond the capacity.
_PADDED = partial(_SMALL, top_k=1, rows=(3, 0, 25, -2, 17))
PLACEMENTS = [
    _SMALL(mapped=True, share=3),
    _SMALL(mapped=True, share=2, deterministic=True, id_dtype=torch.int64),
    _PADDED(padding=Padding(20, 100, True)),
    _PADDED(padding=Padding(20, 1, False), weighted=False),
    _PADDED(padding=Padding(20, 8, True), deterministic=True, dtype="float16", weighted=False),
    _PADDED(
        padding=Padding(20, 8, False),
        deterministic=True,
        id_dtype=torch.int64,
        rows=(2**32, 1, -(2**32) + 5, 2**31),
    ),
    _PADDED("w8a8", padding=Padding(20, 1, False)),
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
    precision: str = ""

    def __str__(self):
        usual = vars(LinearCase())
        return " ".join(f"{k}={v}" for k, v in vars(self).items() if v != usual[k]) or "usual"

    @property
    def problem(self):
        call = self.n, self.k, self.weights, self.dtype, self.in_float32
        return LinearProblem.of(*call, biased=self.biased, precision=self.precision)

    @property
    def tactic(self):
        return TritonLinear(*self.tile, self.splits, self.arch)

    @property
    def specs(self):
        return self.tactic.kernels(self.problem)

    def prepare(self, device):
        """x, the operands, and the check of an output."""
        random, dtype = Random(device, 1, 16, 16), getattr(torch, self.problem.dtype)
        x = (random.rand(self.tokens, self.k + 8) - 0.5).to(dtype)[:, :-8]
        bias = random.rand(self.n) - 0.5 if self.biased else None
        if self.problem.format:
            maker = random if self.weights == "nvfp4" else InFormat(self.weights, device, 1, 32, 32)
            matrix = maker.matrix(self.n, self.k)[0]
            values, operands = reference.values(matrix), pack_operands(self.weights, matrix, bias)
        else:
            values = (random.rand(self.n, self.k) - 0.5).to(dtype)
            operands = Operands(values, None, None if bias is None else bias.to(dtype))
        rounded = reference.round_tokens_to_fp8(x) if self.precision == "w8a8" else x.double()
        expected = rounded @ values.double().T + (operands.bias.double() if self.biased else 0)

        def check(out):
            assert out.dtype == getattr(torch, self.problem.out_dtype)
            reference.assert_matches(out, expected, str(self))
            if self.in_float32 and self.precision != "w8a8":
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
LINEAR_FORMATS = [
    *(
        LinearCase(weights, splits=1 + index % 2, k=416, precision=precision)
        for index, (weights, precision) in enumerate(FURTHER_FORMATS)
    ),
    LinearCase("mxfp4", k=96, dtype="float16"),
    LinearCase("fp8", n=130, k=264, dtype="float16", in_float32=True, precision="w8a16"),
    LinearCase("fp8", n=13, k=264, dtype="float16", precision="w8a8"),
    LinearCase("fp8_channel", n=3, k=77, precision="w8a8"),
]


EXACT = [(w, d) for w in ("nvfp4", "fp8_tensor") for d in ("bfloat16", "float16")]
EXACT += [(weights, "bfloat16") for weights in ("mxfp4", "fp12", *INT4_KERNELS)]


def every_value(weights, device):
    """`[127, 64]`, with every code under every scale; for MXFP4, the 101 that a matrix may span."""
    if weights in ("fp12", *INT4_KERNELS):
        return every_matrix(weights, 127, 64, device)
    if weights == "fp8_tensor":
        codes = torch.arange(127 * 64, device=device) % 256
        codes = codes.where(codes % 128 != 127, 0).to(torch.uint8).view(127, 64)
        return FP8Tensor(codes.view(torch.float8_e4m3fn), torch.ones(1, 1, device=device))
    codes = torch.arange(16, dtype=torch.uint8, device=device)
    codes = torch.stack([codes.roll(step) for step in range(4)]).flatten()
    codes = (codes[::2] | codes[1::2] << 4).repeat(1, 127, 1)
    scales = torch.arange(127 * 4, device=device).remainder(127).to(torch.uint8).view(1, 127, 4)
    if weights == "mxfp4":
        return MXFP4Tensor(codes, scales[..., :2] % 101 + 60)[0]
    return nvfp4(codes, scales, 1.0)[0]


def exact_products(weights, dtype, device):
    """Each token picks out one column, so no sum rounds."""
    matrix, x = every_value(weights, device), torch.eye(64, device=device).to(getattr(torch, dtype))
    case = LinearCase(weights, tokens=64, n=127, k=64, dtype=dtype, in_float32=True, biased=False)
    return case, x, pack_operands(weights, matrix), as_multiplied(matrix).T
