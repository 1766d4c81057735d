"""The rule that turns a token's logits into expert ids and weights, and its plain-torch form."""

import math
import numbers
from dataclasses import dataclass
from typing import NamedTuple

import torch

from moe_gemm._checks import check_choice, check_int

LEAST_SUM = 1e-20
"""Added to the sum that renormalises, as DeepSeek does: sigmoids can all be zero."""


@dataclass(frozen=True)
class Routing:
    """All of a `Router`'s options but its sizes and tensors."""

    scoring: str = "softmax"
    renormalize: bool = True
    scale: float = 1.0
    groups: int = 1
    top_groups: int = 1

    def __post_init__(self) -> None:
        check_choice("scoring", self.scoring, ("softmax", "sigmoid"))
        if not isinstance(self.renormalize, bool):
            raise TypeError(f"renormalize must be True or False, got {self.renormalize!r}")
        if isinstance(self.scale, bool) or not isinstance(self.scale, numbers.Real):
            raise TypeError(f"scale must be a number, got {self.scale!r}")
        if not 0 < self.scale < math.inf:
            raise ValueError(f"scale must be positive and finite, got {self.scale}")
        object.__setattr__(self, "scale", float(self.scale))
        for name in ("groups", "top_groups"):
            object.__setattr__(self, name, check_int(name, getattr(self, name), 1))
        if self.top_groups > self.groups:
            raise ValueError(
                f"top_groups must be at most groups = {self.groups}, got {self.top_groups}"
            )
        if self.groups > 1 and self.scoring != "sigmoid":
            raise ValueError(f"groups must be 1 unless scoring is 'sigmoid', got {self.groups}")

    def check_sizes(self, experts: int, top_k: int) -> None:
        """Raises `ValueError` unless the rule can choose `top_k` of so many experts."""
        size, rest = divmod(experts, self.groups)
        if self.groups > 1 and (rest or size < 2):
            raise ValueError(
                f"groups must share the {experts} experts out evenly, at least 2 to each, "
                f"got {self.groups}"
            )
        if top_k > size * self.top_groups:
            where = f" in top_groups = {self.top_groups} groups" if self.groups > 1 else ""
            raise ValueError(
                f"top_k must be at most the {size * self.top_groups} experts{where}, got {top_k}"
            )


class RouteProblem(NamedTuple):
    """A rule, with the sizes that it is applied to."""

    routing: Routing
    experts: int
    top_k: int


def _best(scores: torch.Tensor, count: int) -> torch.Tensor:
    """Unlike `topk`, a stable sort says which of equal scores wins."""
    # CUDA sorts by bits, so that a NaN with its sign set would come last.
    scores = torch.where(scores.isnan(), torch.nan, scores)
    return scores.argsort(dim=-1, descending=True, stable=True)[..., :count]


def _best_in_best_groups(routing: Routing, scores: torch.Tensor, top_k: int) -> torch.Tensor:
    size = scores.shape[1] // routing.groups
    group_scores = scores.unflatten(1, (routing.groups, size)).topk(2).values.sum(-1)
    kept = _best(group_scores, routing.top_groups).sort().values
    members = (kept[..., None] * size + torch.arange(size, device=scores.device)).flatten(1)
    return members.gather(1, _best(scores.gather(1, members), top_k))


def route_in_torch(
    routing: Routing,
    top_k: int,
    logits: torch.Tensor,
    bias: torch.Tensor | None,
    selection_bias: torch.Tensor | None,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Int32 ids, best first, and weights in the dtype of the logits."""
    ranked = logits if bias is None else logits + bias
    if routing.scoring == "softmax":
        scores = ranked.softmax(-1)
    else:
        scores = ranked.sigmoid()
        ranked = scores if selection_bias is None else scores + selection_bias
    ids = (
        _best_in_best_groups(routing, ranked, top_k) if routing.groups > 1 else _best(ranked, top_k)
    )
    weights = scores.gather(1, ids)
    if routing.renormalize:
        weights = weights / (weights.sum(-1, keepdim=True) + LEAST_SUM)
    return ids.int().contiguous(), weights * routing.scale
