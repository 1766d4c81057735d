"""The router and the whole block, on each backend, against float64."""

import copy
from functools import cache

import pytest
import torch

import autotune
from moe_gemm import ReLU2
from moe_gemm.jit.cache import KernelCache
from moe_gemm.modules import router as router_module
from moe_gemm.modules.block import MoEBlock
from moe_gemm.modules.router import Router
from moe_gemm.ops.route import RouteProblem, Routing, route_in_torch
from tests.support import reference, routing_reference
from tests.support.block_case import DEEPSEEK, RandomBlock
from tests.support.cases import assert_all, uniform
from tests.support.toy import CARD

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.hopper)]
BACKENDS = {"cpu": "torch", "cuda": "cutedsl"}
RULES = {
    "softmax": (Routing(), 60, 4),
    "plain softmax": (Routing(renormalize=False, scale=1.5), 60, 32),
    "deepseek": (Routing("sigmoid", True, 2.5, groups=8, top_groups=4), 256, 8),
    "a full group": (Routing("sigmoid", False, groups=3, top_groups=1), 33, 11),
    "deepseek v4": (Routing("sqrtsoftplus", scale=1.5), 70, 6),
    "deepseek v2": (Routing("softmax", False, 16, groups=5, top_groups=2), 40, 6),
}


def route_in_kernel(rule, top_k, logits, *biases):
    problem = RouteProblem(rule, logits.shape[1], top_k)
    return router_module._route_on(logits.device, "cutedsl", problem)(rule, top_k, logits, *biases)


@pytest.mark.parametrize("biased", [False, True])
@pytest.mark.parametrize("name", RULES)
@pytest.mark.parametrize(
    ("device", "form"),
    [
        ("cpu", route_in_torch),
        pytest.param("cuda", route_in_torch, marks=pytest.mark.hopper),
        pytest.param("cuda", route_in_kernel, marks=pytest.mark.hopper),
    ],
)
def test_routing_with_ties_nan_and_infinities(device, form, name, biased):
    rule, experts, top_k = RULES[name]
    biases = routing_reference.biases(experts) if biased else (None, None)
    tensors = [routing_reference.hard_logits(experts), *biases]
    tensors = [None if tensor is None else tensor.to(device) for tensor in tensors]
    routing_reference.assert_routes_match(
        form(rule, top_k, *tensors), routing_reference.route(rule, top_k, *tensors)
    )


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", ["softmax", "deepseek", "deepseek v4"])
def test_of_saturated_scores_the_larger_logit_wins(device, name):
    rule, experts, _ = RULES[name]
    logits = routing_reference.saturated_logits(experts).to(device)
    weight, options = torch.eye(experts, device=device), vars(rule) | {"top_groups": 1}
    for selection_bias in (None, weight.new_full((experts,), 0.25)):
        router = Router(weight, 1, selection_bias=selection_bias, **options)
        assert router.backend == BACKENDS[device]
        assert router(logits)[0].tolist() == [[experts - 1]] * len(logits)


@pytest.mark.parametrize("device", DEVICES)
def test_routes_known_by_hand(device):
    x, weight = torch.ones(1, 16, device=device), torch.zeros(8, 16, device=device)
    # Every score is a half. Expert 0 is the best, but the pairs 4, 5 and 6, 7 add up to more.
    nudge = torch.tensor([0.5, -0.5, 0, 0, 0.1, 0.2, 0.3, 0.15], device=device)
    ids, weights = Router(weight, 2, selection_bias=nudge, **vars(DEEPSEEK))(x)
    assert (ids.tolist(), weights.tolist()) == ([[6, 5]], [pytest.approx([1.25, 1.25])])
    odds = torch.tensor([1, 1, 6, 1, 1, 2, 2, 2], device=device)
    for renormalize, total in ((True, 8), (False, 16)):
        ids, weights = Router(weight, 2, bias=odds.log(), renormalize=renormalize)(x)
        assert ids.tolist() == [[2, 5]]
        assert weights.tolist() == [pytest.approx([6 / total, 2 / total], rel=1e-5)]


@pytest.mark.parametrize("device", DEVICES)
def test_logits_are_not_rounded_even_under_autocast(device):
    weight = torch.zeros(8, 16, dtype=torch.bfloat16, device=device)
    weight[:, 0], weight[5, 1] = 1, 2**-12
    with torch.autocast(device, torch.bfloat16):
        assert Router(weight, 1)(weight.new_ones(1, 16))[0].item() == 5


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("rule", "shared", "gated"),
    [
        (Routing(), None, False),
        (DEEPSEEK, "dense", False),
        (DEEPSEEK, "nvfp4", False),
        (Routing(renormalize=False), "dense", True),
        (Routing(renormalize=False), "nvfp4", True),
    ],
)
def test_the_block_matches(device, rule, shared, gated):
    case = RandomBlock(device, rule, shared, gated)
    block, x = case.block(), case.tokens(14)
    assert block.router.backend == block.experts.backend == BACKENDS[device]
    out = block(x.view(2, 7, -1).requires_grad_())
    assert (out.shape, out.dtype, out.requires_grad) == ((2, 7, 256), x.dtype, False)
    reference.assert_matches(out.flatten(0, 1), case.expected(x))
    assert block(x[:0]).shape == (0, 256)


def test_float16_and_experts_with_no_gate():
    case = RandomBlock("cpu", DEEPSEEK, "dense", activation=ReLU2())
    x = case.tokens(5).half()
    reference.assert_matches(case.block()(x), case.expected(x))


@pytest.mark.parametrize("device", DEVICES)
def test_a_block_known_by_hand_and_nan_stays_in_its_row(device):
    router = Router(torch.zeros(8, 256, dtype=torch.bfloat16, device=device), 2)
    x = torch.full((9, 256), 6.0, dtype=torch.bfloat16, device=device)
    x[3, 0] = torch.nan
    out = MoEBlock(router, uniform(device))(x)
    assert_all(torch.cat([out[:3], out[4:]]), 54)
    assert out[3].isnan().all()


def test_a_block_is_saved_copied_and_cast_with_its_biases_intact():
    case = RandomBlock("cpu", DEEPSEEK, "dense", gated=True)
    with torch.inference_mode():
        block = case.block()
    x, state = case.tokens(3), copy.deepcopy(block.state_dict())
    before = block(x)
    block.load_state_dict({**state, "router.weight": -state["router.weight"]})
    assert not torch.equal(block(x), before)
    block.load_state_dict(state)
    assert torch.equal(copy.deepcopy(block)(x), before)
    router = block.half().router
    assert (router.weight.dtype, router.selection_bias.dtype) == (torch.float16, torch.float32)
    assert torch.equal(router.selection_bias, case.selection_bias)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"weight": torch.zeros(8)}, r"weight must be \[E, H\]"),
        ({"top_k": 9}, "top_k must be at most the 8 experts"),
        ({"scoring": "tanh"}, "scoring must be"),
        ({"renormalize": 1}, "renormalize must be True or False"),
        *(({"scale": scale}, "scale must be positive") for scale in (torch.nan, 1e-60, 1e60)),
        ({"bias": torch.zeros(7)}, r"bias must have shape \[8\]"),
        ({"selection_bias": torch.zeros(7)}, r"selection_bias must have shape \[8\]"),
        ({"scoring": "sigmoid", "groups": 3}, "share the 8 experts out evenly"),
        ({"scoring": "sigmoid", "groups": 8}, "at least 2 to each"),
        ({"scoring": "sigmoid", "groups": 2, "top_groups": 3}, "top_groups must be at most"),
        ({"scoring": "sigmoid", "groups": 4, "top_groups": 1}, "at most the 2 experts in"),
        ({"backend": "cutedsl"}, "cannot run this Router.*cpu"),
    ],
)
def test_a_router_names_what_is_wrong(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        Router(**{"weight": torch.zeros(8, 16), "top_k": 3, **options})


def test_a_block_names_what_is_wrong():
    router, layer, up = Router(torch.zeros(8, 256), 2), uniform("cpu"), torch.zeros(32, 256)
    block, x = MoEBlock(router, layer), torch.zeros(1, 256, dtype=torch.bfloat16)
    for call, message in (
        (lambda: MoEBlock(up, layer), "router must be a Router"),
        (lambda: MoEBlock(router, up), "experts must be a FusedMoE"),
        (lambda: MoEBlock(Router(up, 2), layer), r"router's weight must have shape \[8, 256\]"),
        (lambda: MoEBlock(router, layer, shared_experts=layer), "must be one expert"),
        (lambda: MoEBlock(router, layer, shared_experts=up), r"must be \(gate, up, down\)"),
        (lambda: MoEBlock(router, layer, shared_experts=(up, up, up)), "down must have shape"),
        (lambda: MoEBlock(router, layer, shared_experts=(None, up, up.T)), "gate must be a tensor"),
        (lambda: MoEBlock(router, layer, shared_gate=up[:1]), "needs shared_experts"),
        (lambda: block(x.view(2, 128)), r"x must have shape \[\.\.\., 256\]"),
        (lambda: block(x.float()), "x must have dtype"),
        (lambda: block(x, token_counts=[1]), "unless experts is a ParallelMoE"),
    ):
        with pytest.raises((TypeError, ValueError), match=message):
            call()


def test_on_hopper_a_call_is_one_launch_and_building_is_what_compiles(monkeypatch, tmp_path):
    calls = []
    monkeypatch.setattr(autotune.Device, "of", lambda _: CARD)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: None)
    monkeypatch.setattr("moe_gemm.backends.launch.current_stream", lambda _: 77)
    monkeypatch.setattr(router_module, "_route_on", cache(router_module._route_on.__wrapped__))
    monkeypatch.setattr(KernelCache, "load", lambda *_: [lambda *values: calls.append(values)])
    router = Router(torch.zeros(9, 16), 2)
    monkeypatch.setattr(KernelCache, "load", lambda _, specs: pytest.fail() if specs else [])
    ids, _ = router(torch.zeros(5, 16))
    router(torch.zeros(0, 16))
    ((values, grid, stream),) = calls
    assert (router.backend, grid, stream, ids.data_ptr() in values) == ("cutedsl", 2, 77, True)
    with pytest.raises(ValueError, match="at most 32 routes per token"):
        Router(torch.zeros(64, 16), 33, backend="cutedsl")
    monkeypatch.setenv("MOE_GEMM_STRICT", "1")
    with pytest.raises(RuntimeError, match="route_softmax_e10_g1 under MOE_GEMM_STRICT"):
        Router(torch.zeros(10, 16), 2)


@pytest.mark.hopper
def test_a_router_beyond_the_kernel_says_so():
    with pytest.warns(UserWarning, match="Router falls back.*at most 1024 experts"):
        assert Router(torch.zeros(1025, 16, device="cuda"), 2).backend == "torch"


@pytest.mark.hopper
def test_a_moved_block_runs_our_kernels_in_a_graph():
    case = RandomBlock("cpu", DEEPSEEK, "dense", gated=True)
    block, x = case.block().to("cuda"), case.tokens(14).cuda()
    block.warmup(14)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        outs = [block(x) for _ in range(10)]
    tokens = case.tokens(14)
    x.copy_(tokens)
    graph.replay()
    for out in outs:
        reference.assert_matches(out.cpu(), case.expected(tokens))
    activities = [torch.profiler.ProfilerActivity.CUDA]
    with torch.profiler.profile(activities=activities, acc_events=True) as profile:
        block(x)
        torch.cuda.synchronize()
    names = [e.name for e in profile.events() if e.device_type == torch.autograd.DeviceType.CUDA]
    assert sum("RouteSpec" in name for name in names) == 1, names
