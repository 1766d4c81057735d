"""Runs a layer's calls on whichever backend the tuner chooses for their size."""

import warnings
from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any

import torch

import autotune
from moe_gemm.backends import registry as backends
from moe_gemm.backends.base import GemmTactic, Launcher
from moe_gemm.backends.cutedsl import pipeline
from moe_gemm.backends.launch import Call, Launch, dense_copy, has_aligned_rows, is_dense
from moe_gemm.backends.registry import build_launcher
from moe_gemm.backends.torch.moe import LOOP
from moe_gemm.formats.nvfp4 import InputScales, NVFP4Tensor
from moe_gemm.formats.storage import PackedWeights, Weights
from moe_gemm.jit.cache import KernelCache
from moe_gemm.ops.moe import Problem
from moe_gemm.settings import Settings
from moe_gemm.tuning.dispatcher import Plans, on_device
from moe_gemm.tuning.moe import NO_FAULTS
from moe_gemm.tuning.planner import Planner
from moe_gemm.tuning.workbench import LayerWorkbench, scratch_bytes
from moe_gemm.verify.first_contact import known_faults

MAX_ROUTES = 1 << 30
ProblemMaker = Callable[[int, torch.dtype], Problem]


def _workspace_bytes(problem: ProblemMaker, weights: Weights, tokens: int, top_k: int) -> int:
    """The same for both dtypes."""
    return scratch_bytes(problem(top_k, torch.bfloat16), weights, tokens)


class Executor:
    """A warm call is a lookup and the launches. `name` is that of the default's backend."""

    def __init__(
        self,
        weights: Weights,
        problem: ProblemMaker,
        settings: Settings,
        input_scales: tuple[float, float] | None = None,
        backend: str = "auto",
    ) -> None:
        self.weights, self._problem, self._settings = weights, problem, settings
        self._device_index = weights.device.index
        self.scales = input_scales and InputScales.on(weights.device, input_scales)
        card, sample = autotune.Device.of(weights.device), problem(1, torch.bfloat16)
        preferred = backends.offered(card, sample, backend)[0]
        self.name, self.is_capturable = preferred.backend, preferred != LOOP
        is_ours = self.name != "torch"
        faults = known_faults(sample, weights.device, settings) if is_ours else NO_FAULTS
        self._planner = Planner(settings, card, faults, backend)
        self._check_pins(sample)
        self._takes_bfloat16 = sample.precision == "bf16"
        self._kernels = KernelCache(settings.cache_dir, card.arch)
        self._plans: Plans[Launcher] = Plans(self._planner, self._kernels, "max_tokens, top_k")
        self.workspace_bytes = lru_cache(maxsize=256)(partial(_workspace_bytes, problem, weights))

    def _check_pins(self, problem: Problem) -> None:
        pins, planner = self._settings.pins, self._planner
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

    def __getstate__(self) -> tuple[object, ...]:
        # Plans hold addresses and loaded code, which a copy must not inherit.
        scales = self.scales and self.scales[:2]
        return self.weights, self._problem, self._settings, scales, self._planner.backend

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        Executor.__init__(self, *state)

    def explain(self, tokens: int, top_k: int, dtype: torch.dtype) -> dict[str, dict[str, Any]]:
        """See `Planner.explain`."""
        return self._planner.explain(self._problem(top_k, dtype), tokens)

    def warmup(self, max_tokens: int, top_k: int, dtype: torch.dtype) -> None:
        """See `FusedMoE.warmup`."""
        self.prepare(self._planner.token_counts(max_tokens), top_k, dtype)

    def prepare(self, token_counts: list[int], top_k: int, dtype: torch.dtype) -> None:
        """Compiles for all the counts at once, tunes if tuning is on, and launches each kernel."""
        problem, device = self._problem(top_k, dtype), self.weights.device
        with on_device(device):
            self._plans.load(self._planner.runner(problem, tokens) for tokens in token_counts)
            for tokens in token_counts:
                self._pipeline(tokens, top_k, dtype)
            out = torch.empty(1, problem.hidden, dtype=dtype, device=device)
            x = torch.zeros_like(out, dtype=torch.bfloat16 if self._takes_bfloat16 else dtype)
            ids = torch.full((1, top_k), -1, dtype=torch.int32, device=device)
            scratch = x.new_empty(self.workspace_bytes(1, top_k), dtype=torch.uint8)
            idle = Call(x, ids, ids.float(), out, scratch, 0, self.scales)
            # Tuning has outdated the earlier plans, and the driver loads code at its first launch.
            for tokens in token_counts:
                self._pipeline(tokens, top_k, dtype).launch(idle, device.index)

    def launches(self, call: Call) -> list[Launch]:
        """What a call launches, for timing its parts."""
        tokens, top_k = call.ids.shape
        return self._pipeline(tokens, top_k, call.out.dtype).launches(call)

    def run(
        self,
        x: torch.Tensor | NVFP4Tensor,
        ids: torch.Tensor,
        weights: torch.Tensor,
        out: torch.Tensor,
        scratch: torch.Tensor | None,
        expert_offset: int,
    ) -> None:
        """Fills `out`. Tensors that the kernels cannot take as they are get copied."""
        if self._device_index is not None and torch.cuda.current_device() != self._device_index:
            with torch.cuda.device(self._device_index):
                self.run(x, ids, weights, out, scratch, expert_offset)
            return
        tokens, top_k = ids.shape
        if tokens * top_k > MAX_ROUTES:
            raise ValueError(f"topk_ids may have {MAX_ROUTES} entries at most, got {ids.numel()}")
        chosen = self._pipeline(tokens, top_k, out.dtype)
        if isinstance(x, NVFP4Tensor):
            x = self._from_nvfp4(x)
        elif self._takes_bfloat16 and x.dtype != torch.bfloat16:
            x = x.new_empty(x.shape, dtype=torch.bfloat16).copy_(x)
        elif not has_aligned_rows(x):
            x = dense_copy(x)
        if weights.dtype != torch.float32:
            weights = weights.float()
        is_direct = is_dense(out)
        result = out if is_direct else out.new_empty(out.shape)
        if scratch is None:
            scratch = out.new_empty(self.workspace_bytes(tokens, top_k) // 2)
        ids, weights = ids.contiguous(), weights.contiguous()
        call = Call(x, ids, weights, result, scratch, expert_offset, self.scales)
        chosen.launch(call, self._device_index)
        if not is_direct:
            out.copy_(result)

    def _from_nvfp4(self, x: NVFP4Tensor) -> torch.Tensor | NVFP4Tensor:
        if not isinstance(self.weights, PackedWeights):
            return x
        return pipeline.in_whole_chunks(x) if self.scales else x.dequantize().bfloat16()

    def _pipeline(self, tokens: int, top_k: int, dtype: torch.dtype) -> Launcher:
        key = autotune.bucket(tokens), tokens >= self._settings.fc2_n256_min_tokens, top_k, dtype
        return self._plans.get(key) or self._plan(key, self._problem(top_k, dtype), tokens)

    def _plan(self, key: tuple[object, ...], problem: Problem, tokens: int) -> Launcher:
        build = partial(self._build, problem)
        bench = LayerWorkbench(problem, self.weights, tokens, build)
        runner = self._planner.runner(problem, tokens, bench)
        return self._plans.make(key, runner, lambda _, fc1, fc2: build(fc1, fc2))

    def _build(self, problem: Problem, fc1: GemmTactic, fc2: GemmTactic) -> Launcher:
        sm_count = self._planner.device.sm_count
        return build_launcher(problem, self.weights, self._kernels, sm_count, fc1, fc2)
