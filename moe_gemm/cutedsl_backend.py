"""The layer on our CuTeDSL kernels."""

import logging
from collections.abc import Callable, Iterable
from functools import lru_cache, partial
from typing import Any, NamedTuple

import torch

import autotune
from autotune.state import counts as tuner_counts
from moe_gemm import pipeline
from moe_gemm.kernel_cache import KernelCache
from moe_gemm.kernels.specs import KernelSpec
from moe_gemm.nvfp4 import InputScales, NVFP4Tensor
from moe_gemm.pipeline import VECTOR_BYTES, Call, Launch, Pipeline
from moe_gemm.planning import Planner
from moe_gemm.problem import Problem
from moe_gemm.runners import LayerRunner
from moe_gemm.settings import Settings
from moe_gemm.tactics import GemmTactic, gemm_specs
from moe_gemm.verify.first_contact import known_faults
from moe_gemm.weights import PackedWeights
from moe_gemm.workbench import GpuWorkbench
from moe_gemm.workspace import plan_workspace

MAX_ROUTES = 1 << 30
log = logging.getLogger(__name__)


def _has_aligned_rows(tensor: torch.Tensor) -> bool:
    pitch, step = tensor.stride()
    return step == 1 and pitch < 1 << 30 and (tensor.data_ptr() | 2 * pitch) % VECTOR_BYTES == 0


def _workspace_bytes(
    problem: Callable[[int, torch.dtype], Problem], native_fp4: bool, tokens: int, top_k: int
) -> int:
    """The same for both dtypes."""
    return plan_workspace(problem(top_k, torch.bfloat16), tokens, native_fp4).size if tokens else 0


class _Plan(NamedTuple):
    pipeline: Pipeline
    needs_tuning: bool
    keys_tuned: int
    """The process's count when the plan was made. Any layer's tuning may bring a better row."""


class CuteDslBackend:
    """Remembers each bucket's kernels, so that a warm call is a lookup and the launches."""

    name = "cutedsl"

    def __init__(
        self,
        weights: PackedWeights,
        problem: Callable[[int, torch.dtype], Problem],
        settings: Settings,
        input_scales: tuple[float, float] | None = None,
    ) -> None:
        self.weights, self._problem, self._settings = weights, problem, settings
        self._device_index = weights.device.index
        self.scales = input_scales and InputScales.on(weights.device, input_scales)
        faults = known_faults(problem(1, torch.bfloat16), weights.device, settings)
        self._planner = Planner(settings, autotune.Device.of(weights.device), faults)
        if faults:
            # Raises, with every reason, if the faults and the pins leave nothing to run.
            self._planner.runner(problem(1, torch.bfloat16), 1).default()
        self._kernels = KernelCache(settings.cache_dir, self._planner.device.arch)
        self._plans: dict[tuple[int, bool, int, torch.dtype], _Plan] = {}
        sizes = partial(_workspace_bytes, problem, weights.packing.native_fp4)
        self.workspace_bytes = lru_cache(maxsize=256)(sizes)

    def __getstate__(self) -> tuple[object, ...]:
        # Plans hold addresses and loaded code, which a copy must not inherit.
        return self.weights, self._problem, self._settings, self.scales and self.scales[:2]

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        CuteDslBackend.__init__(self, *state)

    def explain(self, tokens: int, top_k: int, dtype: torch.dtype) -> dict[str, dict[str, Any]]:
        """See `Planner.explain`."""
        return self._planner.explain(self._problem(top_k, dtype), tokens)

    def warmup(self, max_tokens: int, top_k: int, dtype: torch.dtype) -> None:
        """See `FusedMoE.warmup`."""
        self.prepare(self._planner.token_counts(max_tokens), top_k, dtype)

    def prepare(self, token_counts: list[int], top_k: int, dtype: torch.dtype) -> None:
        """Compiles for all the counts at once, tunes if tuning is on, and launches each kernel."""
        problem, device = self._problem(top_k, dtype), self.weights.device
        with torch.cuda.device(device):
            self._load([self._planner.runner(problem, tokens) for tokens in token_counts])
            for tokens in token_counts:
                self._pipeline(tokens, top_k, dtype)
            x = torch.zeros(1, problem.hidden, dtype=dtype, device=device)
            ids = torch.full((1, top_k), -1, dtype=torch.int32, device=device)
            scratch = x.new_empty(self.workspace_bytes(1, top_k), dtype=torch.uint8)
            idle = Call(x, ids, ids.float(), torch.empty_like(x), scratch, 0, self.scales)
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
        if torch.cuda.current_device() != self._device_index:
            with torch.cuda.device(self._device_index):
                self.run(x, ids, weights, out, scratch, expert_offset)
            return
        tokens, top_k = ids.shape
        if tokens * top_k > MAX_ROUTES:
            raise ValueError(f"topk_ids may have {MAX_ROUTES} entries at most, got {ids.numel()}")
        chosen = self._pipeline(tokens, top_k, out.dtype)
        if isinstance(x, NVFP4Tensor):
            x = pipeline.in_whole_chunks(x) if self.scales else x.dequantize().to(out.dtype)
        elif not _has_aligned_rows(x):
            x = x.new_empty(x.shape).copy_(x)
        if weights.dtype != torch.float32:
            weights = weights.float()
        is_direct = out.is_contiguous() and out.data_ptr() % VECTOR_BYTES == 0
        result = out if is_direct else out.new_empty(out.shape)
        if scratch is None:
            scratch = out.new_empty(self.workspace_bytes(tokens, top_k) // 2)
        ids, weights = ids.contiguous(), weights.contiguous()
        call = Call(x, ids, weights, result, scratch, expert_offset, self.scales)
        chosen.launch(call, self._device_index)
        if not is_direct:
            out.copy_(result)

    def _pipeline(self, tokens: int, top_k: int, dtype: torch.dtype) -> Pipeline:
        key = autotune.bucket(tokens), tokens >= self._settings.fc2_n256_min_tokens, top_k, dtype
        plan = self._plans.get(key)
        if (
            plan is None
            or plan.keys_tuned != tuner_counts["tuned"]
            or (plan.needs_tuning and autotune.is_tuning())
        ):
            plan = self._plans[key] = self._plan(self._problem(top_k, dtype), tokens)
        return plan.pipeline

    def _plan(self, problem: Problem, tokens: int) -> _Plan:
        build = partial(self._build, problem)
        layer = self._planner.runner(
            problem, tokens, GpuWorkbench(problem, self.weights, tokens, build)
        )
        self._load([layer])
        if autotune.is_tuning() and self._planner.tuner.lookup(layer).needs_tuning:
            log.info("tuning for %d tokens", layer.tokens)
        choices = self._planner.choose(layer)
        _, fc1, fc2 = choices
        needs_tuning = any(choice.needs_tuning for choice in choices)
        return _Plan(build(fc1.tactic, fc2.tactic), needs_tuning, tuner_counts["tuned"])

    def _load(self, layers: list[LayerRunner]) -> None:
        """Loads what these calls need, after refusing what capture or strict mode forbids."""
        tuning = autotune.is_tuning()
        capturing = torch.cuda.is_current_stream_capturing()
        for layer in layers:
            choices = self._planner.lookup(layer)
            if tuning and capturing and any(choice.needs_tuning for choice in choices):
                raise RuntimeError(
                    "cannot tune during CUDA graph capture: call layer.warmup(max_tokens, top_k, "
                    f"dtype) under autotune.tuning() first ({layer.key})"
                )
            if self._settings.strict and not tuning and any(c.source == "default" for c in choices):
                raise RuntimeError(f"MOE_GEMM_STRICT=1, and no tuned row has the key {layer.key}")
        specs = [spec for layer in layers for spec in self._planner.kernels(layer, tuning=tuning)]
        if capturing:
            self._refuse_to_compile(
                specs,
                "during CUDA graph capture: call layer.warmup(max_tokens, top_k, dtype) first",
            )
        if self._settings.strict and not tuning:
            self._refuse_to_compile(specs, "under MOE_GEMM_STRICT=1: run `moe-gemm compile` first")
        self._kernels.load(specs)

    def _refuse_to_compile(self, specs: Iterable[KernelSpec], when: str) -> None:
        if missing := self._kernels.missing(specs):
            raise RuntimeError(f"cannot compile {missing[0].name} {when}")

    def _build(self, problem: Problem, fc1: GemmTactic, fc2: GemmTactic) -> Pipeline:
        gemms = gemm_specs(problem, fc1, fc2)
        kernels = self._kernels.load(pipeline.kernel_specs(problem, *gemms))
        return Pipeline(problem, self.weights, gemms, kernels, self._planner.device.sm_count)
