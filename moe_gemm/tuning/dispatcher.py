"""Remembers what each bucket of an op runs, so that a warm call is a dictionary lookup."""

import logging
from collections.abc import Callable, Hashable, Iterable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Generic, NamedTuple, TypeVar

import torch

import autotune
from autotune import recorder
from autotune.state import counts as tuner_counts
from moe_gemm.jit.cache import KernelCache
from moe_gemm.jit.spec import KernelSpec
from moe_gemm.tuning.moe import KernelRunner
from moe_gemm.tuning.planner import Planner

L = TypeVar("L")
log = logging.getLogger(__name__)


def on_device(device: torch.device) -> AbstractContextManager[object]:
    """Makes a GPU the current one."""
    return torch.cuda.device(device) if device.type == "cuda" else nullcontext()


class _Plan(NamedTuple):
    launcher: Any
    needs_tuning: bool
    keys_tuned: int
    """The process's count when the plan was made. Any layer's tuning may bring a better row."""


class Plans(Generic[L]):
    """`warmup_arguments` is for the advice in errors."""

    def __init__(self, planner: Planner, kernels: KernelCache, warmup_arguments: str) -> None:
        self._planner, self._kernels = planner, kernels
        self._advice = f"call warmup({warmup_arguments}, dtype)"
        self._plans: dict[Hashable, _Plan] = {}

    def get(self, key: Hashable) -> L | None:
        """None if there is no plan, or it should be made again."""
        if recorder.waiting:
            recorder.retry()
        plan = self._plans.get(key)
        if (
            plan is None
            or plan.keys_tuned != tuner_counts["tuned"]
            or (plan.needs_tuning and autotune.is_tuning())
        ):
            return None
        launcher: L = plan.launcher
        return launcher

    def make(self, key: Hashable, runner: KernelRunner[Any], build: Callable[..., L]) -> L:
        """`build` takes the runner's tactic, and then those of its parts."""
        self.load([runner])
        if autotune.is_tuning() and self._planner.tuner.lookup(runner).needs_tuning:
            log.info("tuning the %s for %d tokens", runner.op, runner.tokens)
        choices = self._planner.choose(runner)
        launcher = build(*(choice.tactic for choice in choices))
        needs_tuning = any(choice.needs_tuning for choice in choices)
        self._plans[key] = _Plan(launcher, needs_tuning, tuner_counts["tuned"])
        return launcher

    def load(self, runners: Iterable[KernelRunner[Any]]) -> None:
        """Loads what these calls need, after refusing what capture or strict mode forbids."""
        tuning, capturing = autotune.is_tuning(), recorder.is_capturing()
        is_strict = self._planner.settings.strict and not tuning
        specs: list[KernelSpec] = []
        for runner in runners:
            choices = self._planner.lookup(runner)
            if tuning and capturing and any(choice.needs_tuning for choice in choices):
                raise RuntimeError(
                    f"cannot tune during CUDA graph capture: {self._advice} under "
                    f"autotune.tuning() first ({runner.key})"
                )
            if is_strict and any(choice.source == "default" for choice in choices):
                # So that the miss is counted and recorded.
                self._planner.choose(runner)
                raise RuntimeError(f"MOE_GEMM_STRICT=1, and no tuned row has the key {runner.key}")
            specs += runner.kernels(tuning=tuning)
        if capturing:
            self._refuse_to_compile(specs, f"during CUDA graph capture: {self._advice} first")
        if is_strict:
            self._refuse_to_compile(specs, "under MOE_GEMM_STRICT=1: run `moe-gemm compile` first")
        self._kernels.load(specs)

    def _refuse_to_compile(self, specs: Iterable[KernelSpec], when: str) -> None:
        if missing := self._kernels.missing(specs):
            raise RuntimeError(f"cannot compile {missing[0].name} {when}")
