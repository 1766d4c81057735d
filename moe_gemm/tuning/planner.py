"""From a call's shape to its tactics and its kernels."""

from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from autotune import Choice, Device, Runner, Tuner
from autotune.catalog import lookups
from autotune.keys import buckets_up_to
from moe_gemm.jit.cache import KernelCache
from moe_gemm.ops.linear import LinearProblem
from moe_gemm.ops.moe import GEMMS, Problem
from moe_gemm.settings import Settings
from moe_gemm.tuning.linear import LinearRunner
from moe_gemm.tuning.moe import NO_FAULTS, Context, Faults, LayerRunner, TrialInputs


class Planner:
    """The tuner and the kernel cache, for one kind of device under one set of settings."""

    def __init__(
        self, settings: Settings, device: Device, faults: Faults = NO_FAULTS, backend: str = "auto"
    ) -> None:
        self.settings, self.device, self.faults, self.backend = settings, device, faults, backend
        self.kernels = KernelCache(settings.cache_dir, device.arch)
        self.tuner = Tuner(
            settings.cache_table,
            settings.tables,
            shipped=settings.shipped_tables,
            record_dir=settings.record_dir,
        )

    def runner(
        self, problem: Problem, tokens: int, bench: TrialInputs | None = None
    ) -> LayerRunner:
        """The layer's runner for a call."""
        context = Context(problem, self.device, self.tuner, bench, self.faults, self.backend)
        return LayerRunner(context, self.settings.rules(tokens), tokens)

    def linear_runner(self, problem: LinearProblem, tokens: int) -> LinearRunner:
        """The dense product's runner for a call."""
        stores = self.tuner, self.kernels
        return LinearRunner(problem, self.device, tokens, *stores, self.backend, self.faults)

    def token_counts(self, max_tokens: int) -> list[int]:
        """One count for each key that calls of up to `max_tokens` can have, in rising order."""
        tops = set(buckets_up_to(max_tokens))
        tops.add(self.settings.fc2_n256_min_tokens - 1)
        return sorted({min(top, max_tokens) for top in tops if top > 0})

    def lookup(self, runner: Runner[Any]) -> list[Choice[Any]]:
        """The choices for a runner and for its parts, with no tuning."""
        return [choice for _, choice in lookups(self.tuner, runner)]

    def choose(self, runner: Runner[Any]) -> list[Choice[Any]]:
        """The same, tuned first if tuning is on."""
        choice = self.tuner.choose(runner)
        return [choice, *map(self.tuner.choose, runner.parts(choice.tactic))]

    def explain(self, problem: Problem, tokens: int) -> dict[str, dict[str, Any]]:
        """Keys, candidates, rejections and choices, ready for JSON."""
        layer = self.runner(problem, tokens)
        tiling = self.tuner.lookup(layer).tactic
        report = {"layer": self.explain_one(layer)}
        for index, op in enumerate(GEMMS):
            verdicts = [
                (tactic, layer.context.tilings[other] or gemms[index].rejection(tactic))
                for other, gemms in layer.gemms.items()
                for tactic in gemms[index].candidates()
            ]
            report[op] = self.explain_one(layer.gemms[tiling][index], verdicts)
        return report

    def explain_one(
        self, runner: Runner[Any], verdicts: Sequence[tuple[Any, str | None]] = ()
    ) -> dict[str, Any]:
        """`verdicts` pairs tactics with their rejections, and is the runner's own by default."""
        choice = self.tuner.lookup(runner)
        verdicts = verdicts or [(t, runner.rejection(t)) for t in runner.candidates()]
        return {
            "key": str(runner.key),
            "candidates": [_describe(tactic) for tactic, reason in verdicts if reason is None],
            "rejected": [{**_describe(t), "reason": reason} for t, reason in verdicts if reason],
            "choice": _describe(choice.tactic),
            "source": choice.source,
            "path": choice.path,
            "stale": choice.stale,
            "notes": [*self.unused_pins(), *choice.notes, *self.tuner.other_devices(runner)],
        }

    def unused_pins(self) -> list[str]:
        """Returns a note for each pin that has no effect on this device."""
        pins = [] if self.device.sm_count else self.settings.pins
        return [f"{pin} is valid, but unused: the torch backend has no tiles" for pin in pins]


def _describe(tactic: Any) -> dict[str, Any]:
    return {"name": str(tactic), "backend": tactic.backend, **asdict(tactic)}
