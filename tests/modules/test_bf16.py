"""The layer on plain bfloat16 weights, on every backend."""

import copy

import pytest
import torch

import autotune
from moe_gemm import FusedMoE, GeGLU, ReLU2, SwiGLU, TilePolicy
from moe_gemm.backends.launch import Call
from moe_gemm.backends.torch import moe as torch_backend
from tests.support import reference
from tests.support.cases import Plain, assert_all, poison, uniform_inputs, uniform_matrices


def plain_uniform(device):
    return [matrix.dequantize().bfloat16() for matrix in uniform_matrices(device)]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_the_answer_known_by_hand(device, dtype):
    layer = FusedMoE(*plain_uniform(device))
    out = layer(*uniform_inputs(device, 129, dtype=dtype))
    assert (layer.precision, out.dtype) == ("bf16", dtype)
    assert layer.explain(129, 2, dtype)["fc1"]["choice"]["backend"] == layer.backend
    assert layer.backend == {"cpu": "torch", "cuda": "cutedsl"}[device]
    assert_all(out, 54)


@pytest.mark.parametrize("activation", [SwiGLU(limit=1), GeGLU(), ReLU2()], ids=repr)
def test_grouped_mm_matches(device, activation):
    case = Plain(device, 5, 208, 48, activation)
    layer = case.layer(backend="torch", num_experts=9, expert_offset=2)
    x, ids, weights = case.inputs(70, ids=(case.rand(70, 3) * 10 - 1).floor().long())
    weights[(ids < 2) | (ids > 6)] = torch.nan
    backend, tactic = layer._executor, torch_backend.GROUPED
    launcher = backend._build(backend._problem(3, x.dtype), tactic, tactic)
    call = Call(x, ids, weights, torch.full_like(x, torch.nan), poison(0, device), 2)
    launcher.launch(call, x.device.index)
    assert isinstance(launcher, torch_backend.Grouped)
    reference.assert_matches(call.out, case.expected((x, ids, weights), expert_offset=2))


def test_a_backend_without_biases_says_so(device):
    case = Plain(device)
    biases = case.biases()
    layer = case.layer(biases=biases)
    reasons = {t["name"]: t["reason"] for t in layer.explain(9, 2)["fc1"]["rejected"]}
    assert reasons["grouped_mm"] == "grouped_mm takes no biases"
    case.check(layer, case.inputs(9), biases=biases)


def test_backends_compete_and_the_winner_is_right(device):
    case = Plain(device)
    layer, inputs = case.layer(), case.inputs(16)
    with autotune.tuning():
        case.check(layer, inputs)
    report = layer.explain(16, 2)["layer"]
    assert report["source"] == "cache"
    assert "grouped_mm" in [tactic["name"] for tactic in report["candidates"]]


def test_the_state_dict_is_the_plain_matrices(device):
    case = Plain(device, 3, 80, 48)
    state = case.layer().state_dict()
    for name, matrix in zip(("gate", "up", "down"), case.matrices, strict=True):
        assert torch.equal(state[f"{name}.weight"], matrix)
    other = FusedMoE(*map(torch.zeros_like, case.matrices))
    other.load_state_dict(state)
    case.check(copy.deepcopy(other), case.inputs(9))
    with pytest.raises(RuntimeError, match="bfloat16 tensor, got torch"):
        other.load_state_dict({name: tensor.float() for name, tensor in state.items()})


def test_wrong_arguments_are_named():
    plain, quantized = plain_uniform("cpu"), uniform_matrices("cpu")
    with pytest.raises(TypeError, match="gate must be bfloat16 like up"):
        FusedMoE(quantized[0], *plain[1:])
    with pytest.raises(ValueError, match="precision 'w4a16' needs NVFP4, MXFP4 or INT4"):
        FusedMoE(*plain, precision="w4a16")
    with pytest.raises(ValueError, match="precision 'bf16' needs bfloat16 weights"):
        FusedMoE(*quantized, precision="bf16")
    with pytest.raises(ValueError, match="input_scales must be None"):
        FusedMoE(*plain, input_scales=(1, 1))


@pytest.mark.hopper
def test_a_pin_leaves_torch_out():
    layer = FusedMoE(*plain_uniform("cuda"), policy=TilePolicy(fc2_n_tile=128))
    assert {t["n_tile"] for t in layer.explain(9, 2)["fc2"]["candidates"]} == {128}
    with pytest.raises(ValueError, match="cannot be honoured"):
        FusedMoE(*plain_uniform("cuda"), policy=TilePolicy(fc2_n_tile=128), backend="torch")
