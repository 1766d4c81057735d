"""The modules of a transformers model that a `FusedMoE` replaces, and what they compute."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from moe_gemm.integrations.transformers import adapters
from moe_gemm.ops.activations import Activation

_EXPERT_TENSORS = [
    f"{leaf}{suffix}"
    for leaf in ("gate_up_proj", "up_proj", "down_proj")
    for suffix in ("", "_bias")
]


class Site(NamedTuple):
    """One layer's experts in a model.

    Attributes:
        tensors: The module's own that the layer stands in for.
        sizes: E, H and I.
        activate: The model's code, from the sums of gate, if there is one, and of up.
        adapter: Holds the layer, if the layer cannot take the module's place as it is.
    """

    tensors: list[str]
    sizes: tuple[int, ...]
    activate: Callable[..., torch.Tensor]
    is_gated: bool = True
    has_bias: bool = False
    adapter: type[adapters.Adapter] | None = None

    def computes(self, activation: Activation) -> bool:
        """Whether the model's code agrees with one of our activations."""
        values = torch.linspace(-40, 40, 161, dtype=torch.float64, device="cpu")
        gate, up = torch.meshgrid(values, values, indexing="ij")
        sums = (gate, up) if self.is_gated else (up,)
        return activation.gated == self.is_gated and torch.allclose(
            self.activate(*sums).double(), activation(*sums), atol=1e-4
        )


def _gating(function: Callable[[torch.Tensor], torch.Tensor]) -> Callable[..., torch.Tensor]:
    return lambda gate, up: function(gate) * up


def _standard(module: Any) -> Site:
    def gated(gate: torch.Tensor, up: torch.Tensor) -> Any:
        both = torch.stack([gate, up], -2 if module.is_concatenated else -1)
        return module._apply_gate(both.flatten(-2))

    has_norm = getattr(module, "has_post_expert_norm", False)
    own = [
        name
        for name in module.state_dict()
        if not (has_norm and name.startswith("post_expert_norm."))
    ]
    if extra := [name for name in own if name not in _EXPERT_TENSORS]:
        raise ValueError(f"{type(module).__name__}'s {extra[0]} has no counterpart in FusedMoE")
    return Site(
        own,
        (module.down_proj.mT if module.is_transposed else module.down_proj).shape,
        gated if module.has_gate else module.act_fn,
        module.has_gate,
        module.has_bias,
        adapters.NormedOutputs if has_norm else None,
    )


def _llama4(block: Any) -> Site:
    tensors, experts = ["experts.gate_up_proj", "experts.down_proj"], block.experts
    sizes = experts.down_proj.mT.shape
    return Site(tensors, sizes, _gating(experts.act_fn), adapter=adapters.Llama4Block)


def _jetmoe(block: Any) -> Site:
    tensors, sizes = (
        ["input_linear.weight", "output_linear.weight"],
        block.output_linear.weight.shape,
    )
    return Site(tensors, sizes, _gating(block.activation), adapter=adapters.JetMoeBlock)


def _dbrx(experts: Any) -> Site:
    sizes = (experts.num_experts, experts.hidden_size, experts.ffn_hidden_size)
    activate = _gating(experts.mlp.activation_fn)
    return Site(["mlp.w1", "mlp.v1", "mlp.w2"], sizes, activate, adapter=adapters.BatchedTokens)


_BY_CLASS = {"Llama4TextMoe": _llama4, "JetMoeMoE": _jetmoe, "DbrxExperts": _dbrx}
"""The models that are older than transformers' experts interface, or do not fit it."""


def find_sites(model: torch.nn.Module) -> dict[str, Site]:
    """By the module's name."""
    sites = {}
    for name, module in model.named_modules():
        # transformers gives this flag to the modules that take tokens, ids and weights.
        describe = (
            _standard if hasattr(module, "has_gate") else _BY_CLASS.get(type(module).__name__)
        )
        if describe:
            sites[name] = describe(module)
    return sites
