"""Every tactic that is offered, on the GPU."""

from functools import partial

import pytest
import torch

from moe_gemm import GeGLU, ReLU2, SwiGLU
from moe_gemm.backends.cutedsl import pipeline
from moe_gemm.backends.cutedsl.family import gemm_specs
from moe_gemm.backends.launch import Call
from tests.support import a8, reference
from tests.support.cases import InFormat, Plain, Random, poison
from tests.support.every_value import INT4_KERNELS
from tests.support.tactics import hidden_by_slot, tactic_pairs

pytestmark = pytest.mark.hopper
EDGES = [1, 127, 0, 128, 129, 255, 256, 257, 700, 2700]
# One row count for every wgmma width, so that each of a kernel's main loops runs.
ROWS_PER_EXPERT = EDGES + [rows - index % 8 for index, rows in enumerate(range(8, 257, 8))]


# By the longest stage that K allows. No tile divides any of these sizes.
K256, K128, K64 = (1776, 1008), (1648, 880), (1680, 304)
BF16, FP16 = torch.bfloat16, torch.float16
SCALES = (2.0**-10, 0.0078)


class MXFP4(Random):
    def matrix(self, rows, width):
        return a8.random_matrix("mxfp4", (self.experts, rows, width), self.generator)


def ids_of_every_width():
    counts = torch.tensor([300 + sum(ROWS_PER_EXPERT) % 2, *ROWS_PER_EXPERT])
    ids = torch.arange(-1, len(ROWS_PER_EXPERT)).repeat_interleave(counts)
    order = torch.randperm(len(ids), generator=torch.Generator().manual_seed(0))
    return ids[order].view(-1, 2).cuda()


def check_every_tactic(hidden, intermediate, activation, dtype, deterministic=False, **options):
    """The `options` that are not taken out here go to both the layer and the reference."""
    kind, ids = options.pop("kind", Random), options.pop("ids", ids_of_every_width())
    name = options.pop("backend", "cutedsl")
    case = kind("cuda", len(ROWS_PER_EXPERT), hidden, intermediate, activation)
    inputs = case.inputs(len(ids), dtype=dtype, ids=ids)
    if options.pop("biased", False):
        options["biases"] = case.biases()
    precision = options.pop("precision", "w4a4" if "input_scales" in options else "auto")
    expected = case.expected(inputs, **options)

    layer = case.layer(deterministic=deterministic, precision=precision, backend=name, **options)
    backend = layer._executor
    problem = backend._problem(2, dtype)
    pairs = tactic_pairs(problem, backend=name)
    backend._dispatcher.kernels.load(spec for pair in pairs for spec in gemm_specs(problem, *pair))
    for fc1, fc2 in pairs:
        out = torch.full_like(inputs[0], torch.nan)
        scratch = poison(layer.workspace_bytes(len(ids), 2), "cuda")
        call = Call(*inputs, out, scratch, 0, backend.scales)
        built = backend._build(problem, fc1, fc2)
        built.launch(call, out.device.index)
        if problem.w4a4:
            expected = case.expected(inputs, own_hidden=hidden_by_slot(built, call), **options)
        reference.assert_matches(out, expected, f"{fc1} with {fc2}:")


@pytest.mark.parametrize("sizes", [K256, K128, K64], ids=str)
@pytest.mark.parametrize("activation", [SwiGLU(), GeGLU(), ReLU2()], ids=repr)
@pytest.mark.parametrize("dtype", [BF16, FP16], ids=str)
def test_every_tactic_matches(sizes, activation, dtype):
    check_every_tactic(*sizes, activation, dtype, deterministic=activation == GeGLU())


@pytest.mark.parametrize(
    ("sizes", "activation", "dtype", "biased"),
    [
        (K256, SwiGLU(), BF16, False),
        (K128, GeGLU(), FP16, False),
        (K64, ReLU2(), BF16, False),
        (K64, SwiGLU(), BF16, True),
    ],
    ids=str,
)
def test_every_tactic_matches_as_w4a4(sizes, activation, dtype, biased):
    check_every_tactic(*sizes, activation, dtype, input_scales=SCALES, biased=biased)


@pytest.mark.parametrize(
    ("sizes", "activation", "options"),
    [(K256, SwiGLU(), {}), (K64, ReLU2(), {"biased": True, "deterministic": True})],
    ids=str,
)
def test_every_tactic_matches_on_bfloat16_weights(sizes, activation, options):
    check_every_tactic(*sizes, activation, BF16, kind=Plain, **options)


@pytest.mark.parametrize(("sizes", "biased"), [((1760, 992), False), ((1696, 288), True)], ids=str)
def test_every_tactic_matches_on_mxfp4_weights(sizes, biased):
    check_every_tactic(*sizes, SwiGLU(), BF16, kind=MXFP4, biased=biased)


@pytest.mark.parametrize(
    ("weights", "sizes", "biased"),
    [
        *((weights, (2304, 1536), False) for weights in INT4_KERNELS),
        ("int4", (1696, 288), True),
        ("int4_g128_zp_f16", (2304, 1536), False),
        ("fp12", (2304, 1536), False),
        ("fp12", K64, True),
    ],
    ids=str,
)
def test_every_tactic_matches_on_int4_and_fp12_weights(weights, sizes, biased):
    check_every_tactic(*sizes, SwiGLU(), BF16, kind=partial(InFormat, weights), biased=biased)


def test_every_tactic_matches_with_biases():
    check_every_tactic(*K64, SwiGLU(limit=7, alpha=1.702, beta=1), BF16, biased=True)


@pytest.mark.parametrize("offset", [0, 8], ids=["busy", "idle"])
def test_fc2_in_slabs_of_columns(monkeypatch, offset):
    monkeypatch.setattr(pipeline, "SLAB_BYTES", 2 * 1000 * 768)
    case = Random("cuda", 8, 2576, 48)
    layer = case.layer(num_experts=16, expert_offset=offset)
    inputs = case.inputs(1000, 3)
    assert layer._executor.launcher(1000, 3, BF16)._sizes(1000, 132).slab_blocks in (3, 6)
    case.check(layer, inputs, expert_offset=offset)
