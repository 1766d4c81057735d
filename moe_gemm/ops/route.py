"""The rule that turns a token's logits into expert ids and weights, and its plain-torch form."""

import numbers
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch

from moe_gemm._checks import FLOAT32, check_choice, check_int

LEAST_SUM = 1e-20
"""Added to the sum that renormalises, as DeepSeek does: sigmoids can all be zero."""
SCORINGS: dict[str, Callable[[torch.Tensor], torch.Tensor]] = {
    "softmax": lambda logits: logits.softmax(-1),
    "sigmoid": torch.sigmoid,
    "sqrtsoftplus": lambda logits: torch.nn.functional.softplus(logits).sqrt(),
}
"""From `[T, E]` logits to scores. Each keeps the order of a token's logits."""


@dataclass(frozen=True)
class Routing:
    """All of a `Router`'s options but its sizes and tensors."""

    scoring: str = "softmax"
    renormalize: bool = True
    scale: float = 1.0
    groups: int = 1
    top_groups: int = 1

    def __post_init__(self) -> None:
        check_choice("scoring", self.scoring, tuple(SCORINGS))
        if not isinstance(self.renormalize, bool):
            raise TypeError(f"renormalize must be True or False, got {self.renormalize!r}")
        if isinstance(self.scale, bool) or not isinstance(self.scale, numbers.Real):
            raise TypeError(f"scale must be a number, got {self.scale!r}")
        if not FLOAT32.tiny <= self.scale <= FLOAT32.max:
            raise ValueError(f"scale must be positive and finite in float32, got {self.scale}")
        object.__setattr__(self, "scale", float(self.scale))
        for name in ("groups", "top_groups"):
            object.__setattr__(self, name, check_int(name, getattr(self, name), 1))
        if self.top_groups > self.groups:
            raise ValueError(
                f"top_groups must be at most groups = {self.groups}, got {self.top_groups}"
            )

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


def _falling(values: torch.Tensor) -> torch.Tensor:
    """Unlike `topk`, a stable sort says which of equal values wins."""
    # CUDA sorts by bits, so that a NaN with its sign set would come last.
    values = torch.where(values.isnan(), torch.nan, values)
    return values.argsort(dim=-1, descending=True, stable=True)


def _best(count: int, logits: torch.Tensor, scores: torch.Tensor | None) -> torch.Tensor:
    """Ranks by score, if there are scores, and then by logit, since scores saturate and tie."""
    order = _falling(logits)
    if scores is not None:
        order = order.gather(1, _falling(scores.gather(1, order)))
    return order[:, :count]


def _in_best_groups(
    routing: Routing, logits: torch.Tensor, scores: torch.Tensor | None
) -> torch.Tensor:
    """The experts that each token may choose from, in rising order."""
    shape = routing.groups, logits.shape[1] // routing.groups
    sums = None if scores is None else scores.unflatten(1, shape).topk(2).values.sum(-1)
    kept = _best(routing.top_groups, logits.unflatten(1, shape).amax(-1), sums).sort().values
    return (kept[..., None] * shape[1] + torch.arange(shape[1], device=logits.device)).flatten(1)


def route_in_torch(
    routing: Routing,
    top_k: int,
    logits: torch.Tensor,
    bias: torch.Tensor | None,
    selection_bias: torch.Tensor | None,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Int32 ids, best first, and weights in the dtype of the logits."""
    logits = logits if bias is None else logits + bias
    scores = SCORINGS[routing.scoring](logits)
    biased = None if selection_bias is None else scores + selection_bias
    if routing.groups > 1:
        # DeepSeek-V2, with a plain softmax, ranks each group by its best expert alone.
        summed = scores if biased is None and routing.scoring != "softmax" else biased
        members = _in_best_groups(routing, logits, summed)
        biased = None if biased is None else biased.gather(1, members)
        ids = members.gather(1, _best(top_k, logits.gather(1, members), biased))
    else:
        ids = _best(top_k, logits, biased)
    weights = scores.gather(1, ids)
    if routing.renormalize:
        weights = weights / (weights.sum(-1, keepdim=True) + LEAST_SUM)
    return ids.int().contiguous(), weights * routing.scale
