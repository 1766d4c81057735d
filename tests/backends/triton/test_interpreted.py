"""The Triton kernels, run on the CPU through their pipelines."""

from functools import partial
from types import SimpleNamespace

import pytest
import torch

from moe_gemm.backends.launch import Padding
from moe_gemm.backends.triton.kernels import specs
from moe_gemm.formats.base import parts_of
from moe_gemm.tuning import trial_inputs
from moe_gemm.verify.worker import random_weights
from tests.support.triton_cases import (
    EXACT,
    FORMATS,
    FURTHER_FORMATS,
    LINEAR_FORMATS,
    LINEAR_OPTIONS,
    ODD,
    OPTIONS,
    PLACEMENTS,
    TRITON,
    LayerCase,
    LinearCase,
    every_linear_tile,
    every_tactic,
    exact_products,
)

pytest.importorskip("triton")
from tests.support.triton_interpreter import Interpreted


def sampled(cases, step):
    """The others are slow."""
    slow = pytest.mark.slow
    return [
        pytest.param(c, id=str(c), marks=[slow] if i % step else []) for i, c in enumerate(cases)
    ]


@pytest.fixture(autouse=True)
def no_stream(monkeypatch):
    monkeypatch.setattr("moe_gemm.backends.launch.current_stream", lambda _: 0)


def tensors_of(gemm):
    return [gemm.data, gemm.scales, gemm.biases]


def interpret(case, weights, call):
    tensors = [*parts_of(call.x), *call[1:5], call.expert_map]
    tensors += [*tensors_of(weights.fc1), *tensors_of(weights.fc2)]
    kernels = [Interpreted(spec, tensors) for spec in case.specs]
    case.launcher(weights, kernels).launch(call, 0)


def check_layer(case):
    weights, call, check = case.prepare("cpu")
    interpret(case, weights, call)
    check()


@pytest.mark.parametrize("case", sampled(every_tactic(lambda tile: (tile + 1, 0, 1)), 11))
def test_every_tactic_matches(case):
    check_layer(case)


@pytest.mark.slow
@pytest.mark.parametrize(
    "case", every_tactic(lambda tile: (tile + 1, 1), FURTHER_FORMATS, **ODD)[::3], ids=str
)
def test_the_further_formats_match_in_every_tile(case):
    check_layer(case)


@pytest.mark.parametrize("case", [*OPTIONS, *FORMATS, *PLACEMENTS], ids=str)
def test_options_match(case):
    check_layer(case)


@pytest.mark.parametrize(
    ("arch", "dtype"), [("sm_80", "float16"), ("sm_120", "bfloat16"), ("sm_100", "bfloat16")]
)
def test_other_architectures_match(arch, dtype):
    check_layer(LayerCase(arch=arch, dtype=dtype, rows=(3, 5), sizes=(144, 48)))


def test_a_sort_in_several_shares_and_blocks(monkeypatch):
    monkeypatch.setattr(specs, "SORT_BLOCK", 16)
    monkeypatch.setattr(specs, "CLEAR_BLOCK", 512)
    monkeypatch.setattr("moe_gemm.backends.triton.pipeline.SORT_CTAS", 15)
    check_layer(LayerCase(rows=(33, 0, 1, 48, 15), sizes=(32, 16)))
    padding = Padding(50, 100, zero_unused=False)
    check_layer(LayerCase(rows=(49, 1, 0) + (2,) * 15, sizes=(32, 16), top_k=1, padding=padding))
    check_layer(LayerCase(rows=(49, 35), sizes=(32, 16), top_k=1, padding=padding))


def test_mxfp4_matches_on_mma_sync():
    check_layer(LayerCase(weights="mxfp4", arch="sm_80", rows=(3, 5), sizes=(160, 96)))


@pytest.mark.parametrize("precision", ["w4a16", "w8a8"])
def test_nan_in_one_row_stays_there(precision):
    case = LayerCase(precision, sizes=(32, 16), top_k=1)
    weights, call, _ = case.prepare("cpu")
    interpret(case, weights, call)
    clean, token = call.out.clone(), int((call.ids == 2).nonzero()[0, 0])
    call.x[token] = clean[token] = torch.nan
    interpret(case, weights, call)
    torch.testing.assert_close(call.out, clean, rtol=0, atol=0, equal_nan=True)


def multiply(case, x, operands, monkeypatch):
    tensors, new_empty = [x, *operands], torch.Tensor.new_empty

    def poisoned(*arguments, **options):
        tensors.append(new_empty(*arguments, **options))
        tensors[-1].view(torch.uint8).fill_(0xFF)
        return tensors[-1]

    monkeypatch.setattr(torch.Tensor, "new_empty", poisoned)
    kernels = [Interpreted(spec, tensors) for spec in case.specs]
    return case.tactic.bind(case.problem, kernels)(x, operands)


@pytest.mark.parametrize(
    "case",
    sampled(every_linear_tile(), 11)
    + sampled([*LINEAR_OPTIONS, *LINEAR_FORMATS, LinearCase(arch="sm_89")], 1),
)
def test_linear_matches(case, monkeypatch):
    x, operands, check = case.prepare("cpu")
    check(multiply(case, x, operands, monkeypatch))


@pytest.mark.parametrize(("weights", "dtype"), EXACT)
def test_every_code_under_every_scale_is_exact(weights, dtype, monkeypatch):
    case, x, operands, expected = exact_products(weights, dtype, "cpu")
    assert torch.equal(multiply(case, x, operands, monkeypatch).double(), expected)


@pytest.mark.parametrize(
    ("weights", "precision"), [("mxfp4", "w4a16"), ("fp8", "w8a8"), ("fp8_channel", "w8a16")]
)
def test_the_tuners_check_passes_sound_kernels(weights, precision, monkeypatch):
    """A false alarm would retire every tactic at its first use."""
    case = LayerCase(precision, weights=weights, sizes=(320, 64), dtype="float16", arch="sm_100")
    stored = random_weights(case.problem, torch.device("cpu"), case.arch)
    size = TRITON.scratch_bytes(case.arch, case.problem, 8)
    monkeypatch.setattr(trial_inputs, "_scratch_bytes", lambda *_: size)

    def build(*_):
        launch = partial(interpret, case, stored)
        reader = case.launcher(stored, [None] * len(case.specs))
        return SimpleNamespace(
            launch=lambda call, _: launch(call), read_hidden=reader.read_hidden, rounds_inputs=True
        )

    assert (
        trial_inputs.LayerTrialInputs(case.problem, stored, 8, build).trial(*case.tactics).check()
        > 0
    )
