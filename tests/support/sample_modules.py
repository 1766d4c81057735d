"""The modules whose states are among the stored samples. Only public names of 0.1.0 are used."""

import torch

from moe_gemm import FusedMoE, Linear, MoEBlock, Router, quantize_nvfp4

EXPERTS, HIDDEN, INTERMEDIATE, TOP_K, TOKENS = 2, 32, 16, 2, 3


def draw(*shape):
    return (torch.randn(shape) / 4).bfloat16()


def fused_moe(convert=quantize_nvfp4, **options):
    shapes = (INTERMEDIATE, HIDDEN), (INTERMEDIATE, HIDDEN), (HIDDEN, INTERMEDIATE)
    matrices = [convert(draw(EXPERTS, *shape)) for shape in shapes]
    return FusedMoE(*matrices, biases=tuple(draw(EXPERTS, rows) for rows, _ in shapes), **options)


def router():
    biases = {"bias": draw(EXPERTS), "selection_bias": draw(EXPERTS)}
    return Router(draw(EXPERTS, HIDDEN), TOP_K, scoring="sigmoid", **biases)


def block():
    shared = draw(INTERMEDIATE, HIDDEN), draw(INTERMEDIATE, HIDDEN), draw(HIDDEN, INTERMEDIATE)
    return MoEBlock(router(), fused_moe(), shared_experts=shared, shared_gate=draw(1, HIDDEN))


BUILDERS = {
    "fused_moe_nvfp4": fused_moe,
    "fused_moe_w4a4": lambda: fused_moe(precision="w4a4", input_scales=(0.001, 0.002)),
    "fused_moe_bf16": lambda: fused_moe(torch.clone),
    "linear_nvfp4": lambda: Linear(quantize_nvfp4(draw(16, HIDDEN)), draw(16)),
    "linear_bf16": lambda: Linear(draw(16, HIDDEN), draw(16)),
    "router": router,
    "block": block,
}


def output_of(module):
    x = torch.arange(TOKENS * HIDDEN).view(TOKENS, HIDDEN).sin().bfloat16()
    if isinstance(module, FusedMoE):
        ids = torch.arange(TOP_K, dtype=torch.int32).repeat(TOKENS, 1)
        return module(x, ids, torch.tensor([0.75, 0.25]).repeat(TOKENS, 1))
    return torch.cat(module(x), dim=1) if isinstance(module, Router) else module(x)
