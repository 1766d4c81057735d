"""Every activation on every backend, value by value, against formulas written apart."""

import math
from dataclasses import replace

import pytest
import torch

from moe_gemm import GELU, FusedMoE, GeGLU, ReLU2, SiTU, StepSwiGLU, SwiGLU
from moe_gemm.backends.cutedsl.kernels.specs import ACTIVATION_INPUTS
from moe_gemm.backends.launch import Call
from moe_gemm.backends.triton.activations import FORMULAS
from moe_gemm.formats.packings.nvfp4_fragments import NVFP4_FRAGMENTS
from moe_gemm.formats.storage import PackedWeights
from moe_gemm.ops.activations import ACTIVATIONS, from_key_text
from tests.support.activation_probe import EVERY, EXPERTS, WIDTH, Probe
from tests.support.cases import poison
from tests.support.triton_cases import TRITON, LayerCase

every_activation = pytest.mark.parametrize("activation", EVERY, ids=lambda a: a.key_text)


def test_every_kernel_family_has_every_activation():
    assert {name: 1 + a.gated for name, a in ACTIVATIONS.items()} == ACTIVATION_INPUTS
    assert FORMULAS.keys() == ACTIVATIONS.keys()


def test_keys_are_those_that_tables_hold():
    assert [a.key_text for a in (SwiGLU(), SwiGLU(7, 1.702, 1), GeGLU(), ReLU2())] == [
        "swiglu",
        "swiglu alpha=1.702 beta=1.0 limit=7.0",
        "geglu",
        "relu2",
    ]


def test_each_activation_has_a_key_of_its_own_that_reads_back():
    assert len({activation.key_text for activation in EVERY}) == len(EVERY)
    assert [from_key_text(activation.key_text) for activation in EVERY] == EVERY


@pytest.mark.parametrize(
    ("activation", "change", "error", "message"),
    [
        (GeGLU(), {"approximate": "erf"}, ValueError, "approximate must be 'none' or 'tanh'"),
        (GELU(), {"approximate": None}, ValueError, "GELU's approximate must be"),
        (StepSwiGLU(), {"limit": 0}, ValueError, "limit must be positive"),
        (StepSwiGLU(), {"limit": None}, TypeError, "limit must be a number"),
        (SiTU(), {"beta": 1e-60}, ValueError, "beta must be positive, from"),
        (SiTU(), {"linear_beta": 1e60}, ValueError, "linear_beta must be positive, from"),
        (SiTU(), {"beta": math.nan}, ValueError, "beta must be finite"),
    ],
)
def test_bad_parameters_are_named(activation, change, error, message):
    with pytest.raises(error, match=message):
        replace(activation, **change)


@every_activation
@pytest.mark.parametrize(
    ("place", "backend"),
    [
        ("cpu", "torch"),
        pytest.param("cuda", "cutedsl", marks=pytest.mark.hopper),
        pytest.param("cuda", "triton", marks=pytest.mark.hopper),
    ],
)
def test_a_layer_computes_it(activation, place, backend):
    probe = Probe(activation, place)
    matrices, biases = (
        [parts.get(name) for name in ("gate", "up", "down")]
        for parts in (probe.matrices, probe.biases)
    )
    layer = FusedMoE(*matrices, activation=activation, biases=biases, backend=backend)
    assert layer.backend == backend
    probe.check(layer(*probe.inputs))


@every_activation
def test_the_interpreted_triton_kernels_compute_it(activation, monkeypatch):
    interpreter = pytest.importorskip("tests.support.triton_interpreter")
    monkeypatch.setattr("moe_gemm.backends.launch.current_stream", lambda _: 0)
    probe, shape = Probe(activation), {"sizes": (2 * WIDTH, WIDTH), "rows": (0,) * EXPERTS}
    case = LayerCase("w4a16", 32, (128, 128), activation, biased=True, top_k=1, **shape)
    x = probe.inputs[0]
    weights = PackedWeights(probe.matrices, x.device, NVFP4_FRAGMENTS, probe.biases)
    scratch = poison(TRITON.scratch_bytes(case.arch, case.problem, len(x)), "cpu")
    call = Call(*probe.inputs, torch.empty_like(x), scratch, 0)
    tensors = [part for part in (*call, *weights.fc1, *weights.fc2) if torch.is_tensor(part)]
    kernels = [interpreter.Interpreted(spec, tensors) for spec in case.specs]
    case.launcher(weights, kernels).launch(call, 0)
    probe.check(call.out)


def test_parameters_are_judged_in_float32():
    assert SwiGLU(limit=1e60) == SwiGLU()
    for name, value in (("limit", 1e-60), ("alpha", 1e60), ("beta", -1e60)):
        with pytest.raises(ValueError, match=f"SwiGLU's {name} must be"):
            SwiGLU(**{name: value})
