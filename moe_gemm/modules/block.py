"""A model's whole mixture-of-experts block."""

from collections.abc import Sequence

import torch

from moe_gemm._checks import ACTIVATION_DTYPES, check_tensor
from moe_gemm.modules.branches import side_by_side
from moe_gemm.modules.fused_moe import FusedMoE
from moe_gemm.modules.linear import DTYPES, Linear
from moe_gemm.modules.parallel import ParallelMoE
from moe_gemm.modules.router import Router
from moe_gemm.modules.shared_experts import DenseExpert, DenseMatrices
from moe_gemm.modules.whole_loads import LoadsWhole


def _shared_module(shared: object, layer: FusedMoE) -> DenseExpert | FusedMoE | None:
    hidden = layer.hidden_size
    if shared is None:
        return None
    if isinstance(shared, tuple | list) and len(shared) == 3:
        return DenseExpert(tuple(shared), layer.activation, hidden, layer.device, layer.precision)
    if not isinstance(shared, FusedMoE):
        raise TypeError(
            "shared_experts must be (gate, up, down), a FusedMoE or None, "
            f"got {type(shared).__name__}"
        )
    found = shared.num_experts, shared.hidden_size, shared.device
    if found != (1, hidden, layer.device):
        raise ValueError(
            f"shared_experts must be one expert of hidden size {hidden} on {layer.device}, got "
            f"{found[0]} of hidden size {found[1]} on {found[2]}; join several along I"
        )
    return shared


class MoEBlock(LoadsWhole):
    """From hidden states to hidden states: router, routed experts, shared experts. Inference only.

    Args:
        router: Chooses among all E experts.
        experts: A `FusedMoE`, or a `ParallelMoE` if they are spread over ranks.
        shared_experts: What every token also passes through: `(gate, up, down)` of `[I, H]`,
            `[I, H]` and `[H, I]`, plain or quantised, with the experts' activation; or a
            one-expert `FusedMoE`.
        shared_gate: `[1, H]`. The sigmoid of its product with a token weighs the shared experts.
    """

    def __init__(
        self,
        router: Router,
        experts: FusedMoE | ParallelMoE,
        *,
        shared_experts: DenseMatrices | FusedMoE | None = None,
        shared_gate: torch.Tensor | None = None,
    ) -> None:
        super().__init__()
        if not isinstance(router, Router):
            raise TypeError(f"router must be a Router, got {type(router).__name__}")
        layer = experts.layer if isinstance(experts, ParallelMoE) else experts
        if not isinstance(layer, FusedMoE):
            raise TypeError(
                f"experts must be a FusedMoE or a ParallelMoE, got {type(experts).__name__}"
            )
        self._hidden = layer.hidden_size
        shape = layer.num_experts, self._hidden
        check_tensor("router's weight", router.weight, DTYPES, shape, layer.device)
        if shared_gate is not None:
            if shared_experts is None:
                raise ValueError("shared_gate needs shared_experts, got None")
            check_tensor("shared_gate", shared_gate, DTYPES, (1, self._hidden), layer.device)
        self.router, self.experts = router, experts
        self.shared_experts = _shared_module(shared_experts, layer)
        self.shared_gate = (
            None if shared_gate is None else Linear(shared_gate, out_dtype=torch.float32)
        )

    def forward(
        self, x: torch.Tensor, *, token_counts: Sequence[int] | None = None
    ) -> torch.Tensor:
        """Returns a tensor like x.

        Args:
            x: `[..., H]`, bfloat16 or float16.
            token_counts: For a `ParallelMoE`; see there.
        """
        check_tensor("x", x, ACTIVATION_DTYPES)
        if x.ndim == 0 or x.shape[-1] != self._hidden:
            raise ValueError(f"x must have shape [..., {self._hidden}], got {list(x.shape)}")
        experts, tokens = self.experts, x.detach().reshape(-1, self._hidden)
        if token_counts is not None and not isinstance(experts, ParallelMoE):
            raise ValueError("token_counts must be None unless experts is a ParallelMoE")
        options = {} if token_counts is None else {"token_counts": token_counts}

        def routed() -> torch.Tensor:
            sums: torch.Tensor = experts(tokens, *self.router(tokens), **options)
            return sums

        if (shared := self.shared_experts) is None:
            return routed().view(x.shape)
        # The routed experts keep the caller's stream, and so do their collectives.
        out, extra = side_by_side(routed, lambda: self._shared(shared, tokens), tokens)
        return out.add_(extra).view(x.shape)

    def _shared(self, shared: DenseExpert | FusedMoE, x: torch.Tensor) -> torch.Tensor:
        gate, column = self.shared_gate, (x.shape[0], 1)
        factors = None if gate is None else gate(x).sigmoid()
        if isinstance(shared, FusedMoE):
            factors = x.new_ones(column, dtype=torch.float32) if factors is None else factors
            out: torch.Tensor = shared(x, x.new_zeros(column, dtype=torch.int32), factors)
            return out
        result: torch.Tensor = shared(x) if factors is None else shared(x) * factors
        return result

    def warmup(self, max_tokens: int, dtype: torch.dtype = torch.bfloat16) -> None:
        """Warms up every part, as `FusedMoE.warmup` does. It joins no collective.

        `max_tokens` counts the tokens of all ranks.
        """
        self.experts.warmup(max_tokens, self.router.top_k, dtype)
        self._warm_up_dense(max_tokens, dtype)
        if isinstance(self.shared_experts, FusedMoE):
            self.shared_experts.warmup(max_tokens, 1, dtype)

    def _warm_up_dense(self, max_tokens: int, dtype: torch.dtype) -> None:
        for module in self.modules():
            if isinstance(module, Linear | Router):
                module.warmup(max_tokens, dtype)
