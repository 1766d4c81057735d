"""The layer, FC1 and FC2 as the tuner sees them. Listing candidates needs no GPU or compiler."""

from abc import abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from types import MappingProxyType
from typing import Protocol

from typing_extensions import override

from autotune import Device, Runner, Trial, Tuner
from autotune.keys import Field
from autotune.runner import T
from moe_gemm.backends import registry
from moe_gemm.backends.base import Family, GemmTactic, Tiling
from moe_gemm.formats.precisions import PRECISIONS
from moe_gemm.jit.spec import KernelSpec
from moe_gemm.ops.moe import GEMMS, Problem
from moe_gemm.settings import TileRule

SEARCHED_TILINGS = 4
RIVALS_WITHIN = 1.15
"""Another backend's best tiling is timed if its estimate is this near: the models differ."""
Faults = Mapping[tuple[str, str], str]
"""By op and tactic name, how it failed its check on this architecture."""
UNCHECKED = "backend"
"""In place of an op, with a backend's name: its check could not run, so none of it is used."""
NO_FAULTS: Faults = MappingProxyType({})
IDENTITY_DEFAULTS: Mapping[str, Field] = MappingProxyType(
    {"biased": False, "only_backend": "auto", "batch_invariant": False}
)


class KernelRunner(Runner[T]):
    """A runner whose tactics may need compiling."""

    @abstractmethod
    def kernels(self, *, tuning: bool) -> Iterator[KernelSpec]:
        """The kernels that a call will launch, and when tuning, those that will be tried."""


class TrialInputs(Protocol):
    """Has the weights and the GPU that trials need."""

    def trial(self, fc1: GemmTactic, fc2: GemmTactic) -> Trial:
        """The whole layer with these tactics."""


@dataclass(frozen=True)
class Context:
    """What the three runners of a call share. With no trial_inputs they cannot be tuned."""

    problem: Problem
    device: Device
    tuner: Tuner
    trial_inputs: TrialInputs | None = None
    faults: Faults = field(default_factory=dict)
    only_backend: str = "auto"

    @cached_property
    def home(self) -> Family:
        """The family whose build stamps the rows."""
        return registry.home_family(self.device.arch, self.problem, self.only_backend)

    @cached_property
    def tilings(self) -> Mapping[Tiling, str | None]:
        """Every tiling, with why it cannot run whatever the pins, or None."""
        return registry.verdicts(self.device, self.problem, self.only_backend)

    def kernels(self, tactics: Mapping[str, GemmTactic]) -> list[KernelSpec]:
        """The kernels that a call with these tactics may launch."""
        return registry.layer_kernels(self.problem, tactics["fc1"], tactics["fc2"])

    def trial(self, tactics: Mapping[str, GemmTactic]) -> Trial:
        """Sets the whole layer up with these tactics."""
        if self.trial_inputs is None:
            raise RuntimeError("nothing can be tuned without a layer's weights")
        return self.trial_inputs.trial(tactics["fc1"], tactics["fc2"])


def _problem_identity(problem: Problem) -> dict[str, Field]:
    is_implied = problem.weights == PRECISIONS[problem.precision].implied_weights
    return {
        "hidden": problem.hidden,
        "intermediate": problem.intermediate,
        "num_experts": problem.num_experts,
        "local_experts": problem.local_experts,
        "top_k": problem.top_k,
        "dtype": problem.dtype,
        "activation": problem.activation.key_text,
        "precision": problem.precision,
        "deterministic": problem.deterministic,
        "batch_invariant": problem.batch_invariant,
        "biased": problem.biased,
        "weights": "" if is_implied else problem.weights,
    }


def tiling_name(tiling: Tiling) -> str:
    """Spells a tiling for a GEMM's key, whose `layout` field holds it."""
    return str(tiling) if tiling.backend == "cutedsl" else f"{tiling.backend} {tiling}"


def _rule_identity(op: str, rule: TileRule) -> dict[str, Field]:
    identity: dict[str, Field] = {f"{op}_pin": rule.pin.n_tile}
    if op == "fc2":
        identity["fc2_n256_allowed"] = rule.allows_n256
    return identity


def _too_many_tokens(tiling: Tiling, tokens: int) -> str | None:
    return f"takes {tiling.max_tokens} tokens at most" if tokens > tiling.max_tokens else None


class GemmRunner(KernelRunner[GemmTactic]):
    """`fc1` or `fc2` under one tiling. It knows nothing of the other's pin."""

    identity_defaults = IDENTITY_DEFAULTS

    def __init__(
        self, context: Context, op: str, tiling: Tiling, rule: TileRule, tokens: int
    ) -> None:
        super().__init__(context.device, tokens)
        self.context, self.op, self.tiling, self.rule = context, op, tiling, rule
        self.build = context.home.build

    @override
    def identity(self) -> Mapping[str, Field]:
        own = {"layout": tiling_name(self.tiling), **_rule_identity(self.op, self.rule)}
        return {**_problem_identity(self.context.problem), **own}

    @override
    def candidates(self) -> Sequence[GemmTactic]:
        return sorted(self.tiling.tactics(self.context.problem, self.op), key=self.estimate)

    @override
    def rejection(self, tactic: GemmTactic) -> str | None:
        context, family = self.context, registry.FAMILIES[tactic.family]
        # The CPU has no tiles, so there a pin is unused.
        rule = self.rule if self.device.sm_count else TileRule()
        return (
            family.rejection(self.device, context.problem)
            or _too_many_tokens(self.tiling, self.tokens)
            or rule.rejection(tactic.n_tile)
            or tactic.rejection(context.problem, self.op)
            or context.faults.get((self.op, str(tactic)))
            or context.faults.get((UNCHECKED, tactic.backend))
        )

    def estimate(self, tactic: GemmTactic) -> float:
        """The cost model's time, in microseconds."""
        return tactic.estimate(self.context.problem, self.op, self.tokens, self.device)

    def partner(self) -> "GemmRunner":
        """The other GEMM, unpinned. Its default completes the layer while this one is tried."""
        other = "fc2" if self.op == "fc1" else "fc1"
        return GemmRunner(self.context, other, self.tiling, TileRule(), self.tokens)

    def trial(self, tactic: GemmTactic) -> Trial:
        """Timed inside the layer: the GEMMs overlap, so the faster one alone can lose there."""
        return self.context.trial(self._completed(tactic))

    def _completed(self, tactic: GemmTactic) -> dict[str, GemmTactic]:
        partner = self.partner()
        return {self.op: tactic, partner.op: partner.default()}

    def kernels(self, *, tuning: bool) -> Iterator[KernelSpec]:
        """The kernels that tuning will try. The layer's runner names those of a call."""
        if tuning and self.context.tuner.lookup(self).needs_tuning:
            for tactic in self.search():
                yield from self.context.kernels(self._completed(tactic))


class LayerRunner(KernelRunner[Tiling]):
    """Chooses the tiling, by timing the whole layer with the best FC1 and FC2 under each."""

    op = "layer"
    identity_defaults = IDENTITY_DEFAULTS

    def __init__(self, context: Context, rules: Mapping[str, TileRule], tokens: int) -> None:
        super().__init__(context.device, tokens)
        self.context, self.rules, self.build = context, rules, context.home.build

    @cached_property
    def gemms(self) -> dict[Tiling, list[GemmRunner]]:
        """FC1's and FC2's runners under each tiling."""
        return {
            tiling: [
                GemmRunner(self.context, op, tiling, self.rules[op], self.tokens) for op in GEMMS
            ]
            for tiling in self.context.tilings
        }

    @override
    def identity(self) -> Mapping[str, Field]:
        identity = _problem_identity(self.context.problem)
        for op in GEMMS:
            identity |= _rule_identity(op, self.rules[op])
        identity["only_backend"] = self.context.only_backend
        return identity

    def candidates(self) -> Sequence[Tiling]:
        """Sorts by backend first, since estimates only compare one backend's tactics."""
        order = registry.BACKENDS
        return sorted(self.gemms, key=lambda t: (order.index(t.backend), self.estimate(t)))

    def rejection(self, tactic: Tiling) -> str | None:
        """A tiling is eligible if both GEMMs have an eligible tactic under it."""
        if reason := self.context.tilings[tactic] or _too_many_tokens(tactic, self.tokens):
            return reason
        for gemm in self.gemms[tactic]:
            if not gemm.eligible:
                reasons = (f"{t} {gemm.rejection(t)}" for t in gemm.candidates())
                return f"{gemm.op} has no tactic: {'; '.join(reasons)}"
        return None

    def estimate(self, tiling: Tiling) -> float:
        """The cost model's time for the two GEMMs' defaults under a tiling."""
        return sum(
            gemm.estimate(gemm.default()) if gemm.eligible else float("inf")
            for gemm in self.gemms[tiling]
        )

    @override
    def search(self) -> Sequence[Tiling]:
        default = self.default()
        best = self.estimate(default)
        own = [tiling for tiling in self.eligible if tiling.backend == default.backend]
        rivals = {tiling.backend: tiling for tiling in reversed(self.eligible[len(own) :])}
        limit = self.context.home.search_within * best
        return [
            *(tiling for tiling in own[:SEARCHED_TILINGS] if self.estimate(tiling) <= limit),
            *(rival for rival in rivals.values() if self.estimate(rival) <= RIVALS_WITHIN * best),
        ]

    @override
    def parts(self, tactic: Tiling) -> Sequence[GemmRunner]:
        return self.gemms[tactic]

    @override
    def kernels(self, *, tuning: bool) -> Iterator[KernelSpec]:
        lookup = self.context.tuner.lookup
        choice = lookup(self)
        tried = self.search() if tuning and choice.needs_tuning else []
        for tiling in dict.fromkeys([choice.tactic, *tried]):
            yield from self.context.kernels({g.op: lookup(g).tactic for g in self.gemms[tiling]})
            for gemm in self.gemms[tiling]:
                yield from gemm.kernels(tuning=tuning)

    def trial(self, tactic: Tiling) -> Trial:
        """Tunes FC1 and FC2 under the tiling first, so the search is a sum and not a product."""
        choose = self.context.tuner.choose
        return self.context.trial({g.op: choose(g).tactic for g in self.gemms[tactic]})
