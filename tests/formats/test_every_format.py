"""Every registered format, in every precision, through every family that takes it."""

import pytest
import torch

from autotune import Device
from moe_gemm import ReLU2, SwiGLU
from moe_gemm.backends.registry import FAMILIES, family_on, offered, packing_for
from moe_gemm.backends.torch.moe import LOOP
from moe_gemm.formats.base import parts_of, values_of
from moe_gemm.formats.registry import FORMATS, MAIN_FORMATS, format_of
from moe_gemm.formats.storage import PackedWeights, RowMajorWeights
from moe_gemm.ops.moe import Problem
from moe_gemm.ops.reference import run_experts
from tests.support import reference

# Neither size is a whole number of panels, chunks or FP8 blocks.
EXPERTS, HIDDEN, INTERMEDIATE, TOKENS = 3, 288, 160, 24
NAMES, CPU = ("gate", "up", "down"), torch.device("cpu")
INPUT_SCALES = (0.002, 0.004)
ERROR_BOUNDS = {"w4a8": 0.065, "w8a8": 0.05}
"""Against unrounded activations. The other precisions have the usual bound."""

ROW_MAJOR = [(name, p, None) for name, weights in MAIN_FORMATS.items() for p in weights.precisions]
PACKED = [
    (*pair, name)
    for name, family in FAMILIES.items()
    for pair in family.packings
    if pair[0] in MAIN_FORMATS
]


def make_case(weights, precision, activation=SwiGLU()):
    sizes = HIDDEN, INTERMEDIATE, EXPERTS, EXPERTS, 2
    problem = Problem(*sizes, "bfloat16", activation, precision, weights=weights)
    assert problem.weights == weights
    generator, matrices = torch.Generator().manual_seed(0), {}
    for name in NAMES[not activation.gated :]:
        rows, width = (HIDDEN, INTERMEDIATE) if name == "down" else (INTERMEDIATE, HIDDEN)
        # Rows of different sizes, so that a scale in the wrong place shows.
        row_sizes = 2 ** (3 * torch.rand(EXPERTS, rows, 1, generator=generator) - 2) / width**0.5
        values = torch.randn(EXPERTS, rows, width, generator=generator) * row_sizes
        matrices[name] = FORMATS[weights].quantize(values)
    factors, ids = torch.rand(TOKENS, EXPERTS, generator=generator).topk(2)
    x = torch.randn(TOKENS, HIDDEN, generator=generator).bfloat16()
    return problem, matrices, (x, ids, factors)


def check_output(out, problem, matrices, inputs):
    scales = INPUT_SCALES if problem.inputs.is_calibrated else None
    plain = [values_of(matrices[name]) if name in matrices else None for name in NAMES]
    expected = reference.moe(plain, problem.activation, *inputs, input_scales=scales)
    if bound := ERROR_BOUNDS.get(problem.precision):
        assert (out - expected).norm() <= bound * expected.norm()
    else:
        reference.assert_matches(out, expected)


@pytest.mark.parametrize("activation", [SwiGLU(), ReLU2()], ids=["gated", "ungated"])
@pytest.mark.parametrize(("weights", "precision", "family"), ROW_MAJOR + PACKED)
def test_pack_unpack_and_the_reference(weights, precision, family, activation):
    problem, matrices, inputs = make_case(weights, precision, activation)
    if family is None:
        stored = RowMajorWeights(matrices, CPU)
    else:
        stored = PackedWeights(matrices, CPU, FAMILIES[family].packings[weights, precision])
    for name, matrix in stored.row_major().items():
        assert format_of(name, matrix).name == weights
        assert torch.equal(values_of(matrix), values_of(matrices[name]))
    out = run_experts(problem, stored, *inputs, INPUT_SCALES, torch.float64)
    check_output(out, problem, matrices, inputs)


@pytest.mark.parametrize("weights", MAIN_FORMATS.values(), ids=MAIN_FORMATS)
def test_a_format_describes_its_matrices(weights):
    matrix = weights.random((2, 256, 512), torch.Generator().manual_seed(0))
    parts = parts_of(matrix)
    assert (weights.holds(matrix), len(parts)) == (True, len(weights.part_names))
    assert torch.equal(values_of(weights.from_parts(parts)), values_of(matrix))
    blank = parts_of(weights.blank((2, 256, 512), torch.empty))
    assert [(p.shape, p.dtype) for p in blank] == [(p.shape, p.dtype) for p in parts]
    size = sum(part.nbytes for part in parts)
    assert size == pytest.approx(2 * 256 * 512 * weights.bytes_per_weight, rel=0.01)


@pytest.mark.parametrize(("weights", "precision", "family"), PACKED)
def test_families_that_compete_read_one_packing(weights, precision, family):
    """A layer keeps one copy of its weights, and a family that is named gets its own packing."""
    problem, _, _ = make_case(weights, precision)
    for arch in filter(FAMILIES[family].runs_on, ("sm_80", "sm_90", "sm_100", "sm_120")):
        card, key = Device(arch, "a card", 100), (weights, precision)
        if FAMILIES[family].rejection(card, problem) is not None:
            continue
        for wanted in ("auto", FAMILIES[family].backend):
            readers = {t.backend for t in offered(card, problem, wanted) if t != LOOP}
            packings = {family_on(arch, backend).packings[key] for backend in readers}
            assert packings == {packing_for(card, problem, wanted)} - {None}
