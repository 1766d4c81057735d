"""A random `MoEBlock`, and what it should give in float64."""

import torch

from moe_gemm import SwiGLU
from moe_gemm.modules.block import MoEBlock
from moe_gemm.modules.router import Router
from moe_gemm.ops.route import Routing
from tests.support import reference, routing_reference
from tests.support.cases import Random

DEEPSEEK = Routing("sigmoid", True, 2.5, groups=4, top_groups=2)
TOP_K = 2


class RandomBlock:
    """`shared` is None, `dense` or `nvfp4`."""

    def __init__(self, device, rule, shared=None, gated=False, activation=SwiGLU()):
        self.rule, self.shared_kind, self.activation = rule, shared, activation
        self.routed = Random(device, activation=activation)
        self.shared = Random(device, experts=1, activation=activation)
        self.dense = tuple(w and w.dequantize()[0].bfloat16() for w in self.shared.matrices)
        self.weight, self.bias = self.tokens(8) / 16, self.routed.rand(8)
        self.selection_bias = self.routed.rand(8) / 5 if rule.scoring == "sigmoid" else None
        self.gate = self.tokens(1) / 16 if gated else None

    def tokens(self, count):
        return self.routed.inputs(count)[0]

    def block(self, experts=None):
        biases = {"bias": self.bias, "selection_bias": self.selection_bias}
        shared = self.shared.layer() if self.shared_kind == "nvfp4" else self.dense
        return MoEBlock(
            Router(self.weight, TOP_K, **biases, **vars(self.rule)),
            experts or self.routed.layer(),
            shared_experts=self.shared_kind and shared,
            shared_gate=self.gate,
        )

    def expected(self, x):
        x = x.double()
        logits = x @ self.weight.double().T
        routes = routing_reference.route(self.rule, TOP_K, logits, self.bias, self.selection_bias)
        factors = 1 if self.gate is None else (x @ self.gate.double().T).sigmoid()
        return self.routed.expected((x, *routes)) + factors * self._shared(x)

    def _shared(self, x):
        if self.shared_kind == "nvfp4":
            ones = torch.ones_like(x[:, :1])
            return self.shared.expected((x, ones.int() - 1, ones))
        if self.shared_kind == "dense":
            gate, up = (None if w is None else x @ w.double().T for w in self.dense[:2])
            return reference.activate(self.activation, gate, up) @ self.dense[2].double().T
        return 0
