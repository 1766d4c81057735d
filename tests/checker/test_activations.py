"""The activations in the CuTeDSL kernels: value by value on Hopper, and in a layer on Blackwell."""

import pytest
import torch

from moe_gemm import GELU, GeGLU, SiTU, StepSwiGLU
from moe_gemm.backends.launch import Call
from moe_gemm.backends.registry import home_family
from moe_gemm.backends.sm100.tactics import Sm100Tactic
from moe_gemm.formats.storage import PackedWeights
from tests.ptxsim import layer
from tests.ptxsim.layer_case import LayerCase
from tests.ptxsim.machine import Machine
from tests.ptxsim.ptx_cache import compile_ptx
from tests.support.activation_probe import EVERY, EXPERTS, WIDTH, Probe

pytest.importorskip("cutlass")


def each_activation(*quick):
    """The others are slow. Both architectures compile the same functions."""
    marks = {a: [] if a in quick else [pytest.mark.slow] for a in EVERY}
    cases = [pytest.param(a, id=a.key_text, marks=marks[a]) for a in EVERY]
    return pytest.mark.parametrize("activation", cases)


@each_activation(StepSwiGLU(0.5), SiTU(), SiTU(1, None), GeGLU("none"))
def test_hopper_computes_it(activation, kernel_folder):
    probe = Probe(activation)
    x = probe.inputs[0]
    case = LayerCase(0, len(x), 2 * WIDTH, WIDTH, EXPERTS, 1, activation, biased=True)
    tactics, family = layer.all_tactics(case)[0], home_family(case.arch, case.problem)
    specs, packing = layer.kernels(case, tactics), family.packings["nvfp4", "w4a16"]
    weights = PackedWeights(probe.matrices, x.device, packing, probe.biases)
    launcher = family.launcher(case.problem, weights, tactics, specs, 1)
    scratch = torch.empty(family.scratch_bytes(case.arch, case.problem, len(x)), dtype=torch.uint8)
    call = Call(*probe.inputs, torch.empty_like(x), scratch, 0)
    ptx = compile_ptx(specs, case.arch, kernel_folder / "ptxsim")
    layer.simulate(launcher, call, ptx, Machine(0, 1))
    probe.check(call.out)


@each_activation(GELU())
def test_blackwell_computes_it(activation, kernel_folder):
    case = LayerCase(0, 8, 64, 48, 2, 2, activation, arch="sm_100", precision="w4a4")
    tactics = (Sm100Tactic(128, 16),) * 2
    ptx = compile_ptx(layer.kernels(case, tactics), case.arch, kernel_folder / "ptxsim")
    assert layer.run_layer(case, tactics, ptx, Machine(0, 2)) > 0
