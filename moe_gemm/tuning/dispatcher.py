"""How every module chooses, tunes, loads and warms up its kernels, and announces a fallback."""

import logging
import warnings
from collections.abc import Callable, Hashable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Generic, NamedTuple, TypeVar

import torch

import autotune
from autotune import Device
from autotune.state import counts as tuner_counts
from autotune.tables import recorder
from moe_gemm.jit.spec import Kernel, KernelSpec
from moe_gemm.settings import Settings
from moe_gemm.tuning.moe import NO_FAULTS, Faults, KernelRunner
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


class Dispatcher(Planner, Generic[L]):
    """Remembers what each bucket of one module runs, so that a warm call is a dictionary lookup.

    Args:
        module: The class's name, for messages.
        warmup_arguments: Those of its `warmup` before the dtype, for the advice in errors.
        settings: As the module read them.
        device: Where it runs.
        backend: The only one that may run, or `auto`.
        faults: The tactics that failed their first-use check.
    """

    def __init__(
        self,
        module: str,
        warmup_arguments: str,
        settings: Settings,
        device: torch.device,
        backend: str,
        faults: Faults = NO_FAULTS,
    ) -> None:
        super().__init__(settings, Device.of(device), faults, backend)
        self.module, self._torch_device = module, device
        self._advice = f"call warmup({warmup_arguments}, dtype)"
        self._plans: dict[Hashable, _Plan] = {}

    def get(self, key: Hashable) -> L | None:
        """The launcher that was made for a key; None if there is none, or it is outdated."""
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

    def make(self, key: Hashable, runner: KernelRunner[Any], bind: Callable[..., L]) -> L:
        """Chooses and remembers. `bind` takes the runner's tactic, and then those of its parts."""
        self._load_for([runner])
        if autotune.is_tuning() and self.tuner.lookup(runner).needs_tuning:
            log.info("tuning the %s for %d tokens", runner.op, runner.tokens)
        choices = self.choose(runner)
        launcher = bind(*(choice.tactic for choice in choices))
        needs_tuning = any(choice.needs_tuning for choice in choices)
        self._plans[key] = _Plan(launcher, needs_tuning, tuner_counts["tuned"])
        return launcher

    def warm_up(
        self,
        token_counts: Sequence[int],
        runner: Callable[[int], KernelRunner[Any]],
        launcher: Callable[[int], L],
        launch_idly: Callable[[L], object],
    ) -> None:
        """Compiles for all the counts at once, tunes if tuning is on, and launches each kernel."""
        with on_device(self._torch_device):
            self._load_for(map(runner, token_counts))
            for tokens in token_counts:
                launcher(tokens)
            # Tuning has outdated the earlier plans, and the driver loads code at its first launch.
            for tokens in token_counts:
                launch_idly(launcher(tokens))

    def load(self, specs: Sequence[KernelSpec]) -> list[Kernel]:
        """Loads kernels, and compiles them first unless graph capture or strict mode forbids it."""
        if recorder.is_capturing():
            self._refuse_to_compile(specs, f"during CUDA graph capture: {self._advice} first")
        if self._is_strict():
            self._refuse_to_compile(specs, "under MOE_GEMM_STRICT=1: run `moe-gemm compile` first")
        return self.kernels.load(specs)

    def announce_fallback(self, what_and_why: str) -> None:
        """Warns that a GPU runs a slower backend, unless the user asked for one by name."""
        if self.backend == "auto" and self.device.sm_count:
            warnings.warn(f"{self.module} falls back to {what_and_why}", stacklevel=4)

    def refusal(self, reason: str | None) -> ValueError:
        """The error for a backend that was asked for by name, and cannot run."""
        return ValueError(f"backend {self.backend!r} cannot run this {self.module}: {reason}")

    def _is_strict(self) -> bool:
        return self.settings.strict and not autotune.is_tuning()

    def _load_for(self, runners: Iterable[KernelRunner[Any]]) -> None:
        tuning, specs = autotune.is_tuning(), []
        for runner in runners:
            choices = self.lookup(runner)
            needs_tuning = any(choice.needs_tuning for choice in choices)
            if tuning and needs_tuning and recorder.is_capturing():
                raise RuntimeError(
                    f"cannot tune during CUDA graph capture: {self._advice} under "
                    f"autotune.tuning() first ({runner.key})"
                )
            if self._is_strict() and any(choice.source == "default" for choice in choices):
                # So that the miss is counted and recorded.
                self.choose(runner)
                raise RuntimeError(f"MOE_GEMM_STRICT=1, and no tuned row has the key {runner.key}")
            specs += list(runner.kernels(tuning=tuning))
        self.load(specs)

    def _refuse_to_compile(self, specs: Iterable[KernelSpec], when: str) -> None:
        if missing := self.kernels.missing(specs):
            raise RuntimeError(f"cannot compile {missing[0].name} {when}")
