"""From hidden states to each token's experts and their weights."""

from collections.abc import Callable
from functools import cache
from typing import Any, Self

import torch
from typing_extensions import override

from moe_gemm._checks import check_choice, check_int, check_tensor
from moe_gemm.backends.base import Route
from moe_gemm.backends.registry import route_verdicts
from moe_gemm.modules import moves
from moe_gemm.modules.limits import check_tokens
from moe_gemm.modules.linear import DTYPES, own_copy, register_buffers
from moe_gemm.modules.product import Product
from moe_gemm.modules.whole_loads import LoadsWhole
from moe_gemm.ops.linear import Operands
from moe_gemm.ops.route import RouteProblem, Routing
from moe_gemm.settings import read_settings
from moe_gemm.tuning.dispatcher import Dispatcher
from moe_gemm.tuning.moe import UNCHECKED
from moe_gemm.verify.first_use import known_faults

_BIASES = ("bias", "selection_bias")


def _dispatcher(device: torch.device, backend: str) -> Dispatcher[Route]:
    return Dispatcher("Router", "max_tokens", read_settings(), device, backend)


@cache
def _route_on(device: torch.device, backend: str, problem: RouteProblem) -> Route:
    """Compiles if need be. Later calls are a lookup."""
    dispatcher = _dispatcher(device, backend)
    tactic, _ = route_verdicts(dispatcher.device.arch, problem)[backend]
    return tactic.bind(dispatcher.load(tactic.kernels(problem)))


@torch.library.custom_op("moe_gemm::route", mutates_args=())
def _route_op(
    logits: torch.Tensor,
    bias: torch.Tensor | None,
    selection_bias: torch.Tensor | None,
    top_k: int,
    backend: str,
    scoring: str,
    renormalize: bool,
    scale: float,
    groups: int,
    top_groups: int,
) -> tuple[torch.Tensor, torch.Tensor]:
    routing = Routing(scoring, renormalize, scale, groups, top_groups)
    route = _route_on(logits.device, backend, RouteProblem(routing, logits.shape[1], top_k))
    return route(routing, top_k, logits.contiguous(), bias, selection_bias)


@_route_op.register_fake
def _route_shapes(
    logits: torch.Tensor, bias: object, selection_bias: object, top_k: int, *rule: object
) -> tuple[torch.Tensor, torch.Tensor]:
    shape = logits.shape[0], top_k
    return logits.new_empty(shape, dtype=torch.int32), logits.new_empty(shape)


class Router(LoadsWhole):
    """The router's GEMM, then one kernel that scores, chooses and weighs. Inference only.

    Args:
        weight: `[E, H]`. The router keeps a copy of it and of the biases.
        top_k: Experts per token.
        scoring: `softmax`, `sigmoid`, or `sqrtsoftplus`: the square root of softplus.
        renormalize: Divide the chosen scores by their sum.
        scale: Multiplies the weights last.
        bias: `[E]`, added to the logits.
        selection_bias: `[E]`, added to the scores for choosing but not for weighing.
        groups: Equal runs of experts, ranked by the sum of their two best scores; or by their
            best alone under `softmax` with no `selection_bias`.
        top_groups: How many groups a token may choose from. All by default.
        backend: `cutedsl`, `torch` or `auto`.
    """

    weight: torch.Tensor
    bias: torch.Tensor | None
    selection_bias: torch.Tensor | None

    def __init__(
        self,
        weight: torch.Tensor,
        top_k: int,
        *,
        scoring: str = "softmax",
        renormalize: bool = True,
        scale: float = 1.0,
        bias: torch.Tensor | None = None,
        selection_bias: torch.Tensor | None = None,
        groups: int = 1,
        top_groups: int | None = None,
        backend: str = "auto",
    ) -> None:
        super().__init__()
        check_tensor("weight", weight, DTYPES)
        if weight.ndim != 2 or 0 in weight.shape:
            raise ValueError(f"weight must be [E, H] and not empty, got {list(weight.shape)}")
        check_choice("backend", backend, ("auto", "cutedsl", "torch"))
        kept = groups if top_groups is None else top_groups
        self._routing = Routing(scoring, renormalize, scale, groups, kept)
        self._top_k = check_int("top_k", top_k, 1)
        self._routing.check_sizes(len(weight), self._top_k)
        self.register_buffer("weight", own_copy(weight))
        biases = dict(zip(_BIASES, (bias, selection_bias), strict=True))
        for name, vector in biases.items():
            if vector is not None:
                check_tensor(name, vector, DTYPES, weight.shape[:1], weight.device)
        register_buffers(self, {name: own_copy(v, torch.float32) for name, v in biases.items()})
        self._problem = RouteProblem(self._routing, len(weight), self._top_k)
        self._wanted_backend = backend
        self._backend = self._backend_on(weight.device)
        # In float32: rounded logits would tie, and change the choice of experts.
        shape, gemm_backend = (len(weight), weight.shape[1]), backend.replace("cutedsl", "auto")
        self._logits = Product(shape, None, True, weight.device, read_settings(), gemm_backend)

    def _backend_on(self, device: torch.device) -> str:
        """Loads the kernel too, so that no call has to compile."""
        dispatcher = _dispatcher(device, moves.backend_on(device, self._wanted_backend))
        verdicts = route_verdicts(dispatcher.device.arch, self._problem)
        faults = known_faults(self._problem, device, dispatcher.settings, dispatcher.backend)
        reasons = {
            name: why or faults.get(("route", name)) or faults.get((UNCHECKED, name))
            for name, (_, why) in verdicts.items()
            if dispatcher.backend in ("auto", name)
        }
        backend = next((name for name, why in reasons.items() if why is None), None)
        if backend is None:
            raise dispatcher.refusal(reasons[dispatcher.backend])
        if why := next(iter(reasons.values())):
            dispatcher.announce_fallback(
                f"the {backend} backend, which takes many launches. "
                f"The routing kernel is not eligible: {why}."
            )
        _route_on(device, backend, self._problem)
        return backend

    @property
    def backend(self) -> str:
        """What routes the logits: `cutedsl` or `torch`."""
        return self._backend

    @property
    def top_k(self) -> int:
        """Experts per token."""
        return self._top_k

    def forward(self, x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Returns int32 ids and float32 weights for `[T, H]`, both `[T, k]` with the best first."""
        weight, rule, top_k = self.weight, self._routing, self._top_k
        check_tensor("x", x, DTYPES, device=weight.device)
        if x.ndim != 2 or x.shape[1] != weight.shape[1]:
            raise ValueError(f"x must have shape [tokens, {weight.shape[1]}], got {list(x.shape)}")
        tensors = self._logits(x, Operands(weight, None, None)), self.bias, self.selection_bias
        if not torch.compiler.is_compiling():
            return _route_on(weight.device, self._backend, self._problem)(rule, top_k, *tensors)
        options = rule.scoring, rule.renormalize, rule.scale, rule.groups, rule.top_groups
        routes: tuple[torch.Tensor, torch.Tensor] = _route_op(
            *tensors, top_k, self._backend, *options
        )
        return routes

    def warmup(self, max_tokens: int, dtype: torch.dtype = torch.bfloat16) -> None:
        """Compiles and loads all that calls of up to `max_tokens` need, as `Linear.warmup` does."""
        check_choice("dtype", dtype, DTYPES)
        if max_tokens := check_tokens("max_tokens", max_tokens, 0, self._top_k):
            self._logits.warmup(Operands(self.weight, None, None), max_tokens, dtype)
            self(self.weight.new_zeros((1, self.weight.shape[1]), dtype=dtype))

    def explain(self, tokens: int, dtype: torch.dtype = torch.bfloat16) -> dict[str, Any]:
        """Returns what the GEMM of a call would run and why, as `Linear.explain` does."""
        check_choice("dtype", dtype, DTYPES)
        operands = Operands(self.weight, None, None)
        return self._logits.explain(operands, check_tokens("tokens", tokens, 1, self._top_k), dtype)

    @override
    def extra_repr(self) -> str:
        rule = "".join(f"{name}={value}, " for name, value in vars(self._routing).items())
        return f"experts={len(self.weight)}, top_k={self.top_k}, {rule}backend={self.backend}"

    def __setstate__(self, attributes: dict[str, Any]) -> None:
        super().__setstate__(attributes)  # type: ignore[no-untyped-call]
        self._backend = self._backend_on(self.weight.device)

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Self:
        # The biases follow a move but no cast: rounding them would change the choice of experts.
        self._settle(fn(self.weight))
        return self

    def _load_from_state_dict(self, *arguments: Any) -> None:
        super()._load_from_state_dict(*arguments)
        # With `assign=True` the buffers are the caller's, of any dtype and on any device.
        self._settle(self.weight)

    def _settle(self, weight: torch.Tensor) -> None:
        """Takes the weight, and puts all else on its device in the form that the kernel reads."""
        if weight.device != self._logits.device:
            self._backend = self._backend_on(weight.device)
            self._logits = self._logits.on(weight.device)
        self.weight = weight
        for name in _BIASES:
            if (vector := getattr(self, name)) is not None:
                setattr(self, name, moves.moved(vector, weight.device).float().contiguous())
