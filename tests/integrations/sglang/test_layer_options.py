"""What models ask of SGLang's layer beyond plain SwiGLU experts."""

import pytest
import torch

from tests.support.sglang.server import EXPORTS, OURS, call, routed_tokens, start

# isort: split
from sglang.srt.layers.moe.fused_moe_triton import FusedMoE as Layer

HIDDEN, INTERMEDIATE = 64, 32
silu, gelu = torch.nn.functional.silu, torch.nn.functional.gelu


def loaded(flags=OURS, rank=0, experts=4, top_k=2, **options):
    """A layer of random BF16 experts, and their matrices as `w1`, `w3` and `w2`."""
    start(EXPORTS / "qwen3_modelopt", flags, rank)
    layer = Layer(experts, HIDDEN, INTERMEDIATE, 0, top_k, params_dtype=torch.bfloat16, **options)
    torch.manual_seed(0)
    shards = ("w1", "w3", "w2") if options.get("is_gated", True) else ("w1", "w2")
    matrices = {s: torch.randn(experts, INTERMEDIATE, HIDDEN).bfloat16() / 4 for s in shards}
    matrices["w2"] = matrices["w2"].mT
    for shard, stack in matrices.items():
        name = "w2_weight" if shard == "w2" else "w13_weight"
        for expert, matrix in enumerate(stack):
            layer.weight_loader(getattr(layer, name), matrix, name, shard, expert)
    layer.quant_method.process_weights_after_loading(layer)
    return layer, matrices


def exact(matrices, x, ids, weights, activation=lambda gate, up: silu(gate) * up):
    *inward, down = (stack.double()[ids] for stack in matrices.values())
    hidden = activation(*(torch.einsum("tkih,th->tki", w, x.double()) for w in inward))
    return torch.einsum("tkhi,tki,tk->th", down, hidden, weights.double())


def assert_near(result, expected):
    assert (result.double() - expected).norm() < 0.006 * expected.norm()


def clamped_swiglu(limit, alpha=1, beta=0):
    def activation(gate, up):
        gate = gate.clamp(max=limit)
        return gate * torch.sigmoid(alpha * gate) * (up.clamp(-limit, limit) + beta)

    return activation


ACTIVATIONS = {
    "deepseek_v4": ({"swiglu_limit": 1.0}, clamped_swiglu(1)),
    "minimax_m3": (
        {
            "gemm1_alpha": 1.7,
            "gemm1_beta": 1.0,
            "gemm1_clamp_limit": 2,
            "gate_up_interleaved": False,
        },
        clamped_swiglu(2, 1.7, 1),
    ),
    "gemma": ({"activation": "gelu_tanh"}, lambda g, u: gelu(g, approximate="tanh") * u),
    "exact_geglu": ({"activation": "gelu"}, lambda gate, up: gelu(gate) * up),
    "step": ({"gemm1_clamp_limit": 1.0}, lambda g, u: silu(g).clamp(max=1) * u.clamp(-1, 1)),
    "kimi_k3": (
        {"activation": "situ", "gemm1_alpha": 2.0, "gemm1_clamp_limit": 3.0},
        lambda g, u: 2 * (g / 2).tanh() * g.sigmoid() * 3 * (u / 3).tanh(),
    ),
    "ungated_silu": ({"is_gated": False}, silu),
    "ungated_gelu": ({"activation": "gelu", "is_gated": False}, gelu),
    "nemotron": ({"activation": "relu2", "is_gated": False}, lambda up: up.relu() ** 2),
}


@pytest.mark.parametrize(("options", "activation"), ACTIVATIONS.values(), ids=ACTIVATIONS)
def test_activation(options, activation):
    (layer, matrices), inputs = loaded(**options), routed_tokens(HIDDEN)
    assert_near(call(layer, *inputs), exact(matrices, *inputs, activation))


def test_the_scaling_factor_is_applied_here_for_a_model_that_would_not_fold_it():
    (layer, matrices), inputs = loaded(routed_scaling_factor=2.5), routed_tokens(HIDDEN)
    assert not layer.should_fuse_routed_scaling_factor_in_topk
    assert_near(call(layer, *inputs), 2.5 * exact(matrices, *inputs))


def test_router_weights_on_the_input():
    layer, matrices = loaded(top_k=1, apply_router_weight_on_input=True)
    x, ids, weights = routed_tokens(HIDDEN, top_k=1)
    expected = exact(matrices, (x * weights).bfloat16(), ids, torch.ones_like(weights))
    assert_near(call(layer, x, ids, weights), expected)


def test_a_fused_shared_expert_is_on_every_rank():
    flags = f"{OURS} --tp-size 2 --ep-size 2"
    layer, matrices = loaded(flags, rank=1, experts=5, top_k=3, num_fused_shared_experts=1)
    x, ids, weights = routed_tokens(HIDDEN, top_k=3)
    ids[:, 2] = 4
    assert_near(call(layer, x, ids, weights), exact(matrices, x, ids, weights * (ids >= 2)))


def test_a_rank_without_tokens():
    layer, _ = loaded()
    assert call(layer, *routed_tokens(HIDDEN, tokens=0)).shape == (0, HIDDEN)
