"""The dense product as the tuner sees it."""

import math
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property, partial
from itertools import chain

import torch
from typing_extensions import override

from autotune import Device, Trial, Tuner, check_close
from autotune.keys import Field
from moe_gemm.backends import registry
from moe_gemm.backends.base import LinearTactic
from moe_gemm.backends.torch.linear import TorchLinear, in_float32
from moe_gemm.jit.cache import KernelCache
from moe_gemm.jit.spec import KernelSpec
from moe_gemm.ops.linear import LinearProblem, Multiply, Operands, pack_operands
from moe_gemm.tuning.accuracy import check_output
from moe_gemm.tuning.moe import IDENTITY_DEFAULTS, NO_FAULTS, UNCHECKED, Faults, KernelRunner
from moe_gemm.tuning.trial_inputs import SEED

BUILD = "linear-r1"
SEARCH_WITHIN = 2.5
FLOAT32_ERROR = 1e-4
"""Of a float32 output, which must not have passed through 16 bits. FP8 sums keep fewer."""


class LinearRunner(KernelRunner[LinearTactic]):
    """Its trials make their own weights, on the current device."""

    op, build = "linear", BUILD
    identity_defaults = IDENTITY_DEFAULTS

    def __init__(
        self,
        problem: LinearProblem,
        device: Device,
        tokens: int,
        tuner: Tuner,
        cache: KernelCache,
        only_backend: str = "auto",
        faults: Faults = NO_FAULTS,
    ) -> None:
        super().__init__(device, tokens)
        self.problem, self.only_backend = problem, only_backend
        self._tuner, self._cache, self._faults = tuner, cache, faults

    @override
    def identity(self) -> Mapping[str, Field]:
        # A key names the precision only if x is quantised, so older rows keep their meaning.
        precision = self.problem.precision if self.problem.inputs.is_quantized else ""
        return {**vars(self.problem), "precision": precision, "only_backend": self.only_backend}

    def candidates(self) -> Sequence[LinearTactic]:
        """On plain weights cuBLAS is the default, so that no untuned shape is slower than torch."""
        families = registry.FAMILIES.values()
        ranked = (sorted(f.linear_tactics(self.device), key=self.estimate) for f in families)
        tactics = list(chain.from_iterable(ranked))
        return tactics if self.problem.format else sorted(tactics, key=lambda t: t != TorchLinear())

    @override
    def rejection(self, tactic: LinearTactic) -> str | None:
        if self.only_backend not in ("auto", tactic.backend):
            return f"it was built with backend={self.only_backend!r}"
        fault = self._faults.get((self.op, f"{tactic.backend} {tactic}"))
        unchecked = self._faults.get((UNCHECKED, tactic.backend))
        return tactic.rejection(self.problem, self.device) or fault or unchecked

    def estimate(self, tactic: LinearTactic) -> float:
        """The cost model's time, which it knows only for a tactic that can run."""
        if tactic.rejection(self.problem, self.device):
            return math.inf
        return tactic.estimate(self.problem, self.tokens, self.device.sm_count or 1)

    def search(self) -> Sequence[LinearTactic]:
        """The best few of each backend."""
        limit = SEARCH_WITHIN * self.estimate(self.default())
        near = [tactic for tactic in self.eligible if self.estimate(tactic) <= limit]
        return [
            tactic
            for family in registry.FAMILIES.values()
            for tactic in [t for t in near if t.backend == family.backend][: family.linear_search]
        ]

    @override
    def kernels(self, *, tuning: bool) -> Iterator[KernelSpec]:
        choice = self._tuner.lookup(self)
        for tactic in (choice.tactic, *(self.search() if tuning and choice.needs_tuning else ())):
            yield from tactic.kernels(self.problem)

    def bind(self, tactic: LinearTactic) -> Multiply:
        """Compiles what is missing."""
        return tactic.bind(self.problem, self._cache.load(tactic.kernels(self.problem)))

    @cached_property
    def _case(self) -> tuple[torch.Tensor, Operands, torch.Tensor]:
        problem = self.problem
        generator = torch.Generator("cuda" if self.device.sm_count else "cpu").manual_seed(SEED)
        normal = partial(
            torch.randn, generator=generator, dtype=torch.float32, device=generator.device
        )
        x = normal(self.tokens, problem.k).to(getattr(torch, problem.dtype))
        bias = normal(problem.n) if problem.biased else None
        if problem.format:
            matrix = problem.format.random((1, problem.n, problem.k), generator)[0]
            operands = pack_operands(problem.weights, matrix, bias)
        else:
            dtype = getattr(torch, problem.weights)
            weight = (normal(problem.n, problem.k) / math.sqrt(problem.k)).to(dtype)
            operands = Operands(weight, None, None if bias is None else bias.to(dtype))
        with torch.autocast(x.device.type, enabled=False):
            return x, operands, in_float32(problem, x, operands)

    @override
    def trial(self, tactic: LinearTactic) -> Trial:
        problem, (x, operands, expected) = self.problem, self._case
        run = partial(self.bind(tactic), x, operands)

        def check() -> float:
            # The allocator hands the same block out again, now poisoned.
            run().fill_(torch.nan)
            is_exact = problem.out_dtype == "float32" and not problem.inputs.is_quantized
            is_exact &= problem.format is None or problem.format.decodes_exactly
            if not is_exact or torch.backends.cuda.matmul.allow_tf32:
                return check_output(run(), expected)
            return check_close(run(), expected, overall=FLOAT32_ERROR, per_row=1)

        flops = 2.0 * self.tokens * problem.n * problem.k
        return Trial(run=run, check=check, flops=flops, bytes_moved=problem.weight_bytes)
