"""The checks of the kernels round the layer: the dense product's, and the routing kernel."""

from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch

from autotune import Device, MismatchError, Trial, Tuner, check_close
from moe_gemm.backends.base import LinearTactic, Route, RouteTactic
from moe_gemm.jit.cache import KernelCache
from moe_gemm.jit.spec import KernelSpec
from moe_gemm.ops.linear import LinearProblem
from moe_gemm.ops.route import RouteProblem, route_in_torch
from moe_gemm.settings import read_settings
from moe_gemm.tuning.linear import LinearRunner
from moe_gemm.tuning.trial_inputs import SEED

TOKEN_COUNTS = (301, 3)
"""The first gives several CTAs, of which the last is not full, and the second part of one."""
LEAST_N, LEAST_K = 384, 4352
"""The sizes of the product that is checked. K is long enough for every split, and unevenly so."""
N_PERIOD, K_PERIOD = 128, 256
"""Products whose sizes are alike modulo these have the same kernels."""
NUDGE = 3e-4
"""This change of a logit is far more than rounding, and far less than most experts' gaps."""
WEIGHT_ERROR = 1e-4


def small_product(problem: LinearProblem, dtype: str) -> LinearProblem:
    """Returns a product with x in `dtype`, whose sizes give it the problem's kernels."""
    return LinearProblem.of(
        n=LEAST_N + problem.n % N_PERIOD,
        k=LEAST_K + problem.k % K_PERIOD,
        weights=problem.weights if problem.format else dtype,
        dtype=dtype,
        in_float32=problem.out_dtype == "float32",
        biased=True,
        precision=problem.precision,
    )


class LinearCase(NamedTuple):
    """A dense product, and one tactic."""

    problem: LinearProblem
    tactic: LinearTactic

    @property
    def names(self) -> list[tuple[str, str]]:
        """The tactic's name follows its backend's, since two backends may use one name."""
        return [("linear", f"{self.tactic.backend} {self.tactic}")]

    def kernels(self) -> list[KernelSpec]:
        """Returns the kernels that the case launches."""
        return self.tactic.kernels(self.problem)

    def trials(self, device: torch.device, cache: KernelCache) -> list[Trial]:
        """Returns the trials that the tuner would make, with a bias and without."""
        card, tuner = Device.of(device), Tuner(read_settings().cache_table)
        problems = self.problem, replace(self.problem, biased=False)
        return [
            LinearRunner(problem, card, tokens, tuner, cache).trial(self.tactic)
            for problem, tokens in zip(problems, TOKEN_COUNTS, strict=True)
        ]


class RouteCase(NamedTuple):
    """A router's rule and sizes, and one way to route."""

    problem: RouteProblem
    tactic: RouteTactic

    @property
    def names(self) -> list[tuple[str, str]]:
        """The tactic goes by its backend's name."""
        return [("route", self.tactic.backend)]

    def kernels(self) -> list[KernelSpec]:
        """Returns the kernels that the case launches."""
        return self.tactic.kernels(self.problem)

    def trials(self, device: torch.device, cache: KernelCache) -> list[Trial]:
        """Returns a trial with both biases, and one with neither."""
        normal = partial(torch.randn, generator=torch.Generator().manual_seed(SEED), device="cpu")
        rule, experts, top_k = self.problem
        route = partial(self.tactic.bind(cache.load(self.kernels())), rule, top_k)
        trials = []
        for biases in ((normal(experts), 0.1 * normal(experts)), (None, None)):
            logits, nudges = normal(2, TOKEN_COUNTS[0], experts).double()
            reference = partial(
                route_in_torch, rule, top_k, bias=biases[0], selection_bias=biases[1]
            )
            # A token whose choice is a near tie has two right answers, so it is left out.
            above, below = (reference(logits + step * nudges)[0] for step in (NUDGE, -NUDGE))
            logits = logits[(above == below).all(1)]
            inputs = (t if t is None else t.to(device, torch.float32) for t in (logits, *biases))
            run = partial(route, *inputs)
            trials.append(Trial(run=run, check=partial(_check_routes, run, *reference(logits))))
        return trials


def _check_routes(run: Route, ids: torch.Tensor, weights: torch.Tensor) -> float:
    own_ids, own_weights = (tensor.cpu() for tensor in run())
    if wrong := int((own_ids != ids).any(1).sum()):
        raise MismatchError(f"{wrong} of {len(ids)} tokens went to other experts")
    return check_close(own_weights, weights, overall=WEIGHT_ERROR, per_row=WEIGHT_ERROR)
