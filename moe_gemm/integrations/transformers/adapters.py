"""Modules around a `FusedMoE`, for the few models whose experts are not called just as it is."""

from typing import Any

import torch
from typing_extensions import override


class Adapter(torch.nn.Module):
    """Takes a module's place. `original` is that module, less its experts' weights."""

    experts: torch.nn.Module

    def __init__(self, original: Any) -> None:
        super().__init__()
        self.original: Any = original

    def _each_route(self, rows: torch.Tensor, ids: torch.Tensor) -> torch.Tensor:
        """From an input for each route, `[T, k, H]`, to its expert's output."""
        routes = ids.reshape(-1, 1)
        ones = torch.ones(routes.shape, dtype=torch.float32, device=routes.device)
        outputs: torch.Tensor = self.experts(rows.flatten(0, 1).contiguous(), routes, ones)
        return outputs.view(rows.shape)


class NormedOutputs(Adapter):
    """Each expert's output is normalised before the weighted sum."""

    @override
    def forward(self, x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
        outputs = self._each_route(x[:, None].expand(-1, ids.shape[1], -1), ids)
        normed: torch.Tensor = self.original._apply_post_expert_norm(
            outputs.flatten(0, 1), ids.flatten()
        )
        return (normed.view(outputs.shape) * weights[..., None]).sum(1).to(x.dtype)


class BatchedTokens(Adapter):
    """DBRX passes its tokens as `[batch, length, H]`."""

    @override
    def forward(self, x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
        out: torch.Tensor = self.experts(x.flatten(0, -2), ids, weights)
        return out.view(x.shape)


class Llama4Block(Adapter):
    """Llama 4 multiplies an expert's input by the routing weight, and not its output."""

    @override
    def forward(self, x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        tokens = x.flatten(0, -2)
        scores, logits = self.original.router(tokens)
        ids = logits.topk(self.original.top_k).indices
        routed = self._each_route(tokens[:, None] * scores.gather(1, ids)[..., None], ids)
        return self.original.shared_expert(tokens) + routed.sum(1), logits


class JetMoeBlock(Adapter):
    """JetMoE's router sorts the tokens itself, so only its linear layer is used."""

    @override
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        tokens, router = x.flatten(0, -2), self.original.router
        logits, ids = router.layer(tokens).float().topk(router.top_k)
        out: torch.Tensor = self.experts(tokens, ids, logits.softmax(1)) + self.original.bias
        return out.view(x.shape)
