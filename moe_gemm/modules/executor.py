"""Runs a layer's calls on whichever backend the tuner chooses for their size."""

import warnings
from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any

import torch

import autotune
from autotune import Device
from moe_gemm.backends import registry
from moe_gemm.backends.base import GemmTactic, Launcher
from moe_gemm.backends.launch import Call, Launch, Padding, dense_copy, has_aligned_rows, is_dense
from moe_gemm.backends.registry import build_launcher
from moe_gemm.backends.torch.moe import LOOP
from moe_gemm.formats.base import Matrix
from moe_gemm.formats.nvfp4 import InputScales
from moe_gemm.formats.storage import Weights
from moe_gemm.ops.moe import MAX_ROUTES, Problem
from moe_gemm.settings import Settings
from moe_gemm.tuning.dispatcher import Dispatcher
from moe_gemm.tuning.moe import UNCHECKED
from moe_gemm.tuning.trial_inputs import LayerTrialInputs
from moe_gemm.verify.first_use import known_faults

ProblemMaker = Callable[[int, torch.dtype], Problem]


def _workspace_bytes(
    problem: ProblemMaker, card: Device, backend: str, tokens: int, top_k: int
) -> int:
    """The size is the same for both dtypes."""
    return registry.scratch_bytes(card, problem(top_k, torch.bfloat16), backend, tokens)


class Executor:
    """A warm call is a lookup and the launches. `name` is that of the default's backend."""

    def __init__(
        self,
        weights: Weights,
        problem: ProblemMaker,
        settings: Settings,
        scales: InputScales | None = None,
        backend: str = "auto",
    ) -> None:
        self.weights, self._problem, self._settings = weights, problem, settings
        self._device_index = weights.device.index
        self.scales = scales
        card, sample = Device.of(weights.device), problem(1, torch.bfloat16)
        self._checked = {(sample.dtype, sample.ordered)}
        faults = known_faults(sample, weights.device, settings, backend)
        if all((UNCHECKED, t.backend) in faults for t in registry.offered(card, sample, backend)):
            backend = "torch"
        tilings = registry.offered(card, sample, backend)
        preferred = next(t for t in tilings if (UNCHECKED, t.backend) not in faults)
        self.name, self.is_capturable = preferred.backend, preferred != LOOP
        self._dispatcher: Dispatcher[Launcher] = Dispatcher(
            "FusedMoE", "max_tokens, top_k", settings, weights.device, backend, faults
        )
        self._check_pins(sample)
        self._takes_bfloat16 = problem(1, torch.float16).x_dtype == "bfloat16"
        sizes = partial(_workspace_bytes, problem, card, backend)
        self.workspace_bytes = lru_cache(maxsize=256)(sizes)

    def announce_fallback(self) -> None:
        """Warns if the layer runs on less than its user would expect."""
        dispatcher = self._dispatcher
        if notice := registry.fallback_notice(dispatcher.device, self._problem(1, torch.bfloat16)):
            dispatcher.announce_fallback(notice)

    def _check_pins(self, problem: Problem) -> None:
        pins, planner = self._settings.pins, self._dispatcher
        for note in planner.unused_pins():
            warnings.warn(note, stacklevel=5)
        if pins and planner.device.sm_count and self.name == "torch":
            raise ValueError(
                f"{pins[0]} cannot be honoured: the torch backend has no N tile. "
                "Leave it unset or 0; 128 and 256 need the cutedsl or the triton backend."
            )
        if pins or planner.faults:
            # Raises, with every reason, if the faults and the pins leave nothing to run.
            planner.runner(problem, 1).default()

    def _checked_problem(self, top_k: int, dtype: torch.dtype) -> Problem:
        """Another dtype or kind of sum has its own kernels, which are checked at first use."""
        problem, planner = self._problem(top_k, dtype), self._dispatcher
        if (variant := (problem.dtype, problem.ordered)) not in self._checked:
            where = self.weights.device, self._settings, planner.backend
            planner.faults = {
                **planner.faults,
                **known_faults(problem, *where, may_fall_back=False),
            }
            self._checked.add(variant)
        return problem

    def explain(self, tokens: int, top_k: int, dtype: torch.dtype) -> dict[str, dict[str, Any]]:
        """What a call would run, and why."""
        return self._dispatcher.explain(self._checked_problem(top_k, dtype), tokens)

    def warmup(self, max_tokens: int, top_k: int, dtype: torch.dtype) -> None:
        """Prepares every bucket up to `max_tokens`."""
        self.prepare(self._dispatcher.token_counts(max_tokens), top_k, dtype)

    def prepare(self, token_counts: list[int], top_k: int, dtype: torch.dtype) -> None:
        """Compiles for all the counts at once, tunes if tuning is on, and launches each kernel."""
        problem, device = self._checked_problem(top_k, dtype), self.weights.device
        out = torch.empty(1, problem.hidden, dtype=dtype, device=device)
        x = torch.zeros_like(out, dtype=getattr(torch, problem.x_dtype))
        ids = torch.full((1, top_k), -1, dtype=torch.int32, device=device)
        scratch = x.new_empty(self.workspace_bytes(1, top_k), dtype=torch.uint8)
        idle = Call(x, ids, ids.float(), out, scratch, 0, self.scales)
        self._dispatcher.warm_up(
            token_counts,
            partial(self._dispatcher.runner, problem),
            lambda tokens: self.launcher(tokens, top_k, dtype),
            lambda launcher: launcher.launch(idle, device.index),
        )

    def launches(self, call: Call) -> list[Launch]:
        """What a call launches, for timing its parts."""
        tokens, top_k = call.ids.shape
        return self.launcher(tokens, top_k, call.out.dtype).launches(call)

    def run(
        self,
        x: Matrix,
        ids: torch.Tensor,
        weights: torch.Tensor | None,
        out: torch.Tensor,
        scratch: torch.Tensor | None,
        offset: int,
        expert_map: torch.Tensor | None = None,
        padding: Padding | None = None,
        max_sms: int | None = None,
    ) -> None:
        """Fills `out`, as `Call` describes. What the kernels cannot take as it is gets copied."""
        if self._device_index is not None and torch.cuda.current_device() != self._device_index:
            with torch.cuda.device(self._device_index):
                self.run(x, ids, weights, out, scratch, offset, expert_map, padding, max_sms)
            return
        tokens, top_k = ids.shape if padding is None else (out.shape[0], 1)
        if tokens * top_k > MAX_ROUTES:
            raise ValueError(
                f"topk_ids may have {MAX_ROUTES} entries at most, got {tokens * top_k}"
            )
        chosen = self.launcher(tokens if padding is None else padding.like_tokens, top_k, out.dtype)
        if not isinstance(x, torch.Tensor):
            x = chosen.accept(x)
        elif self._takes_bfloat16 and x.dtype != torch.bfloat16:
            x = x.new_empty(x.shape, dtype=torch.bfloat16).copy_(x)
        elif not has_aligned_rows(x):
            x = dense_copy(x)
        if weights is not None:
            weights = (weights if weights.dtype == torch.float32 else weights.float()).contiguous()
        result = out if is_dense(out) else dense_copy(out)
        if scratch is None:
            scratch = out.new_empty(self.workspace_bytes(tokens, top_k) // 2)
        ids = ids.contiguous()
        call = Call(
            x, ids, weights, result, scratch, offset, self.scales, expert_map, padding, max_sms
        )
        if chosen.takes(call):
            chosen.launch(call, self._device_index)
        else:
            whole = torch.empty_like(result)
            routed = Call(x, call.local_ids(), call.factors(), whole, scratch, 0, self.scales)
            chosen.launch(routed._replace(max_sms=max_sms), self._device_index)
            call.write(whole)
        if result is not out:
            out.copy_(result)

    def launcher(self, tokens: int, top_k: int, dtype: torch.dtype) -> Launcher:
        """What runs a call of this size."""
        key = autotune.bucket(tokens), tokens >= self._settings.fc2_n256_min_tokens, top_k, dtype
        return self._dispatcher.get(key) or self._plan(key, tokens, top_k, dtype)

    def _plan(
        self, key: tuple[object, ...], tokens: int, top_k: int, dtype: torch.dtype
    ) -> Launcher:
        problem = self._checked_problem(top_k, dtype)
        build = partial(self._build, problem)
        bench = LayerTrialInputs(problem, self.weights, tokens, build)
        runner = self._dispatcher.runner(problem, tokens, bench)
        return self._dispatcher.make(key, runner, lambda _, fc1, fc2: build(fc1, fc2))

    def _build(self, problem: Problem, fc1: GemmTactic, fc2: GemmTactic) -> Launcher:
        sm_count = self._dispatcher.device.sm_count
        return build_launcher(problem, self.weights, self._dispatcher.kernels, sm_count, fc1, fc2)
