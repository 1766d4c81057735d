"""The routing kernel's PTX against an independent reference."""

from dataclasses import replace

import pytest
import torch

from moe_gemm.backends.cutedsl import route as route_kernel
from moe_gemm.ops.route import Routing
from tests.ptxsim.launch import KernelLaunch
from tests.ptxsim.layer_case import as_bytes
from tests.ptxsim.machine import Machine
from tests.ptxsim.ptx_cache import compile_ptx
from tests.support import routing_reference as reference

pytest.importorskip("cutlass")
DEEPSEEK = Routing("sigmoid", True, 2.5, groups=8, top_groups=4)
CASES = {
    "softmax": (Routing(), 60, 4),
    "softmax, not renormalised": (Routing(renormalize=False, scale=1.5), 60, 32),
    "deepseek": (DEEPSEEK, 256, 8),
    "idle lanes and a full group": (Routing("sigmoid", False, groups=3, top_groups=1), 33, 11),
    "sigmoid with no groups": (Routing("sigmoid", scale=2.827), 5, 5),
    "deepseek v4": (Routing("sqrtsoftplus", scale=1.5), 70, 6),
    "deepseek v2": (Routing("softmax", False, 16, groups=5, top_groups=2), 40, 6),
}


@pytest.fixture(scope="module")
def ptx(kernel_folder):
    specs = [route_kernel.spec_of(rule, experts) for rule, experts, _ in CASES.values()]
    blackwell = [route_kernel.spec_of(DEEPSEEK, 256)]
    return {
        arch: compile_ptx(dict.fromkeys(wanted), arch, kernel_folder / "ptxsim")
        for arch, wanted in (("sm_90", specs), ("sm_100", blackwell))
    }


def simulate(kernels, rule, top_k, logits, biases):
    machine, spec = Machine(0, 2), route_kernel.spec_of(rule, logits.shape[1])
    outputs = [torch.empty(len(logits), top_k, dtype=d) for d in (torch.int32, torch.float32)]
    args, ctas = route_kernel.arguments(rule, logits, *biases, *outputs)
    inputs = dict(zip(("logits", "bias", "selection_bias"), (logits, *biases), strict=True))
    moved = {n: machine.memory.input(n, as_bytes(t)) for n, t in inputs.items() if t is not None}
    moved |= {name: machine.memory.output(name, outputs[0].nbytes) for name in ("ids", "weights")}
    moved |= {"top_groups": None} if rule.groups == 1 else {}
    launch = KernelLaunch(
        spec.name, kernels[spec], args._replace(**moved), (ctas, 1, 1), spec.threads
    )
    machine.run([launch])
    return [
        torch.from_numpy(machine.memory.result(address)).view(like.dtype).view(like.shape)
        for address, like in zip((moved["ids"], moved["weights"]), outputs, strict=True)
    ]


def check(kernels, rule, experts, top_k, biased):
    logits = reference.hard_logits(experts)
    biases = reference.biases(experts) if biased else (None, None)
    reference.assert_routes_match(
        simulate(kernels, rule, top_k, logits, biases),
        reference.route(rule, top_k, logits, *biases),
    )


@pytest.mark.parametrize("biased", [False, True])
@pytest.mark.parametrize("name", CASES)
def test_the_kernel_matches_with_ties_nan_and_infinities(ptx, name, biased):
    check(ptx["sm_90"], *CASES[name], biased)


@pytest.mark.every_compiler
@pytest.mark.parametrize("name", CASES)
def test_of_saturated_scores_the_larger_logit_wins(ptx, name):
    rule, experts, _ = CASES[name]
    logits = reference.saturated_logits(experts)
    for selection_bias in (None, torch.full((experts,), 0.25)):
        rule = replace(rule, top_groups=1)
        ids, _ = simulate(ptx["sm_90"], rule, 1, logits, (None, selection_bias))
        assert ids.tolist() == [[experts - 1]] * len(logits)


def test_blackwell_gets_the_same_kernel(ptx):
    assert all(".target sm_100a" in text for text in ptx["sm_100"].values())
    check(ptx["sm_100"], replace(DEEPSEEK, top_groups=3), 256, 6, biased=True)
