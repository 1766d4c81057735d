"""Every tactic of the warp-MMA family, on Hopper. `test_neighbours` runs them beside other work."""

from functools import partial

import pytest
import torch

import autotune
from moe_gemm import GeGLU, ReLU2, SwiGLU
from moe_gemm.backends.registry import FAMILIES
from moe_gemm.formats.registry import FORMATS
from tests.backends.sm90 import test_a8
from tests.backends.sm90.test_tactics import BF16, FP16, K64, K128, K256, SCALES, check_every_tactic
from tests.support import reference
from tests.support.cases import InFormat, Random, layer_in
from tests.support.tactics import call_of, launchers_of, result_of

pytestmark = pytest.mark.hopper
BACKEND = "warp_mma"
check = partial(check_every_tactic, backend=BACKEND)
each_nvfp4_precision = pytest.mark.parametrize(
    "options", [{}, {"input_scales": SCALES}], ids=["w4a16", "w4a4"]
)
# INT4's variants differ only in the decoder, which Hopper's own tests go through.
UNROUNDED = [
    (weights, precision)
    for weights, precision in FAMILIES[BACKEND].packings
    if not precision.endswith(("a4", "a8")) and not weights.startswith("int4_")
]


def in_whole_blocks(sizes, weights):
    return [size + -size % FORMATS[weights].size_multiple for size in sizes]


@each_nvfp4_precision
@pytest.mark.parametrize(
    ("sizes", "activation", "dtype", "biased"),
    [(K256, SwiGLU(), BF16, False), (K128, GeGLU(), FP16, False), (K64, ReLU2(), BF16, True)],
    ids=str,
)
def test_every_nvfp4_tactic_matches(sizes, activation, dtype, biased, options):
    check(*sizes, activation, dtype, deterministic=biased, biased=biased, **options)


@each_nvfp4_precision
def test_they_match_with_so_few_tiles_that_k_is_split(options):
    check(2304, 1536, SwiGLU(), BF16, ids=torch.tensor([[2, -1]] * 3, device="cuda"), **options)


@pytest.mark.parametrize(("weights", "precision"), [p for p in UNROUNDED if p[0] != "nvfp4"])
def test_every_tactic_matches_in_the_other_formats(weights, precision):
    kind = partial(InFormat, weights)
    check(*in_whole_blocks(K256, weights), SwiGLU(), BF16, kind=kind, precision=precision)


@pytest.mark.parametrize(
    ("weights", "activation", "dtype", "is_biased"),
    [
        ("fp8", SwiGLU(), BF16, False),
        ("fp8_channel", ReLU2(), FP16, True),
        ("mxfp4", SwiGLU(), BF16, False),
        ("nvfp4", SwiGLU(), BF16, False),
    ],
    ids=str,
)
def test_every_tactic_matches_with_8_bit_activations(weights, activation, dtype, is_biased):
    ids = test_a8.ids_of_every_width()
    case = test_a8.Uneven(weights, int(ids.max()) + 1, 1760, 992, activation)
    case.backend, biases = BACKEND, case.biases() if is_biased else (None,) * 3
    inputs = case.inputs(len(ids), dtype=dtype, ids=ids)
    assert len(list(test_a8.outputs_of_every_tactic(case, inputs, biases))) >= 8


@pytest.mark.parametrize(("weights", "precision"), UNROUNDED)
def test_a_few_tokens_match_in_the_direct_kernels_and_all_others(weights, precision):
    case = InFormat(weights, "cuda", 20, *in_whole_blocks(K256, weights))
    launchers = launchers_of(layer := layer_in(case, precision, backend=BACKEND), 6, BACKEND)
    assert weights != "nvfp4" or any("direct" in name for _, name, _ in launchers)
    for inputs in (case.inputs(1, 6), case.inputs(8, 6)):
        expected = case.expected(inputs)
        for _, name, launcher in launchers:
            reference.assert_matches(result_of(launcher, call_of(layer, inputs)), expected, name)


@pytest.mark.parametrize("precision", ["w4a16", "w4a4"])
def test_batch_invariant_tactics_give_the_same_bits_in_any_batch(precision):
    case = InFormat("nvfp4", "cuda", 12, *K256)
    layer = layer_in(case, precision, backend=BACKEND, batch_invariant=True)
    inputs = case.inputs(600, 4)
    whole = layer(*inputs)
    for _, name, launcher in launchers_of(layer, 4, BACKEND):
        for tokens in (1, 600):
            call = call_of(layer, [part[-tokens:] for part in inputs])
            assert torch.equal(result_of(launcher, call), whole[-tokens:]), (name, tokens)


def test_a_layer_is_tuned_among_them_and_says_that_it_runs_them():
    case = Random("cuda", 8, *K256)
    layer, inputs = case.layer(backend=BACKEND), case.inputs(100)
    with autotune.tuning():
        case.check(layer, inputs)
    report = layer.explain(100, 2)
    assert layer.backend == BACKEND and report["layer"]["source"] == "cache"
    assert {part["choice"]["backend"] for part in report.values()} == {BACKEND}
