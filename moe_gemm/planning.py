"""From a call's shape to its tactics and its kernels."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict
from typing import Any

from autotune import Choice, Device, Runner, Tuner, bucket
from moe_gemm.kernels.specs import KernelSpec
from moe_gemm.pipeline import kernel_specs
from moe_gemm.problem import Problem
from moe_gemm.runners import NO_FAULTS, Context, Faults, LayerRunner, Workbench
from moe_gemm.settings import Settings
from moe_gemm.tactics import GEMMS, gemm_specs


class Planner:
    """The tuner, for one kind of device under one set of settings."""

    def __init__(self, settings: Settings, device: Device, faults: Faults = NO_FAULTS) -> None:
        self.settings, self.device, self.faults = settings, device, faults
        self.tuner = Tuner(settings.cache_table, settings.tables)

    def runner(self, problem: Problem, tokens: int, bench: Workbench | None = None) -> LayerRunner:
        """The layer's runner for a call."""
        context = Context(problem, self.device, self.tuner, bench, self.faults)
        return LayerRunner(context, self.settings.rules(tokens), tokens)

    def token_counts(self, max_tokens: int) -> list[int]:
        """One count for each key that calls of up to `max_tokens` can have, in rising order."""
        tops = {1 << power for power in range(bucket(max_tokens).bit_length())}
        tops.add(self.settings.fc2_n256_min_tokens - 1)
        return sorted({min(top, max_tokens) for top in tops if top > 0})

    def lookup(self, layer: LayerRunner) -> list[Choice[Any]]:
        """The choices for the layer, FC1 and FC2, with no tuning."""
        choice = self.tuner.lookup(layer)
        return [choice, *map(self.tuner.lookup, layer.gemms[choice.tactic])]

    def choose(self, layer: LayerRunner) -> list[Choice[Any]]:
        """The same, tuned first if tuning is on."""
        choice = self.tuner.choose(layer)
        return [choice, *map(self.tuner.choose, layer.gemms[choice.tactic])]

    def kernels(self, layer: LayerRunner, *, tuning: bool) -> Iterator[KernelSpec]:
        """Those that a call will launch, and when tuning, those that will be tried."""
        problem = layer.context.problem
        layout, fc1, fc2 = self.lookup(layer)
        yield from kernel_specs(problem, *gemm_specs(problem, fc1.tactic, fc2.tactic))
        if not tuning:
            return
        for tried in layer.search() if layout.needs_tuning else [layout.tactic]:
            for gemm in layer.gemms[tried]:
                choice = self.tuner.lookup(gemm)
                yield choice.tactic.kernel(problem, gemm.op)
                if choice.needs_tuning:
                    partner = gemm.partner()
                    yield partner.default().kernel(problem, partner.op)
                    yield from (tactic.kernel(problem, gemm.op) for tactic in gemm.search())

    def explain(self, problem: Problem, tokens: int) -> dict[str, dict[str, Any]]:
        """Keys, candidates, rejections and choices, ready for JSON."""
        layer = self.runner(problem, tokens)
        layout = self.tuner.lookup(layer).tactic
        report = {"layer": self._explain(layer, [layer])}
        for index, op in enumerate(GEMMS):
            under_every_layout = [gemms[index] for gemms in layer.gemms.values()]
            report[op] = self._explain(layer.gemms[layout][index], under_every_layout)
        return report

    def _explain(self, chosen: Runner[Any], runners: Sequence[Runner[Any]]) -> dict[str, Any]:
        choice = self.tuner.lookup(chosen)
        verdicts = [(t, runner.rejection(t)) for runner in runners for t in runner.candidates()]
        return {
            "key": str(chosen.key),
            "candidates": [_describe(tactic) for tactic, reason in verdicts if reason is None],
            "rejected": [{**_describe(t), "reason": reason} for t, reason in verdicts if reason],
            "choice": _describe(choice.tactic),
            "source": choice.source,
            "path": choice.path,
            "stale": choice.stale,
            "notes": [*choice.notes, *self.tuner.other_devices(chosen)],
        }


def _describe(tactic: Any) -> dict[str, Any]:
    return {"name": str(tactic), "backend": tactic.backend, **asdict(tactic)}
