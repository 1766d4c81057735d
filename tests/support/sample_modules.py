"""The modules whose states are among the stored samples. Only public names of 0.1.0 are used."""

from functools import partial

import torch

from moe_gemm import (
    FusedMoE,
    Linear,
    MoEBlock,
    Router,
    quantize_fp8,
    quantize_mxfp4,
    quantize_nvfp4,
)

EXPERTS, HIDDEN, INTERMEDIATE, TOP_K, TOKENS = 2, 32, 16, 2, 3


def draw(*shape):
    return (torch.randn(shape) / 4).bfloat16()


def fused_moe(convert=quantize_nvfp4, width=INTERMEDIATE, **options):
    shapes = (width, HIDDEN), (width, HIDDEN), (HIDDEN, width)
    matrices = [convert(draw(EXPERTS, *shape)) for shape in shapes]
    return FusedMoE(*matrices, biases=tuple(draw(EXPERTS, rows) for rows, _ in shapes), **options)


def router():
    biases = {"bias": draw(EXPERTS), "selection_bias": draw(EXPERTS)}
    return Router(draw(EXPERTS, HIDDEN), TOP_K, scoring="sigmoid", **biases)


def block():
    shared = draw(INTERMEDIATE, HIDDEN), draw(INTERMEDIATE, HIDDEN), draw(HIDDEN, INTERMEDIATE)
    return MoEBlock(router(), fused_moe(), shared_experts=shared, shared_gate=draw(1, HIDDEN))


def quantized_block(convert, width):
    shared = [
        convert(draw(*shape)) for shape in ((width, HIDDEN), (width, HIDDEN), (HIDDEN, width))
    ]
    return MoEBlock(router(), fused_moe(convert, width), shared_experts=shared)


def linear(convert, width):
    return Linear(convert(draw(width, HIDDEN)), draw(width))


QUANTIZERS = {
    "fp8": (quantize_fp8, 144),  # It has two blocks, of which one is short.
    "fp8_channel": (lambda tensor: quantize_fp8(tensor, "channel"), 16),
    "fp8_tensor": (lambda tensor: quantize_fp8(tensor, "tensor"), 144),
    "mxfp4": (quantize_mxfp4, 32),
}
"""By format, its quantiser and an intermediate size."""
_KINDS = {"fused_moe": fused_moe, "linear": linear, "block": quantized_block}
BUILDERS = {
    **{
        f"{kind}_{name}": partial(build, *arguments)
        for kind, build in _KINDS.items()
        for name, arguments in QUANTIZERS.items()
    },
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
