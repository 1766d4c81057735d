"""The first-use check of `Router` and `Linear`, on a made-up Blackwell."""

from functools import cache, partial

import pytest
import torch

from autotune import MismatchError
from moe_gemm import Linear, Router, quantize_fp8, quantize_nvfp4
from moe_gemm.backends.torch.linear import TorchLinear
from moe_gemm.backends.triton.linear import triton_linears
from moe_gemm.jit.cache import KernelCache
from moe_gemm.modules import router as router_module
from moe_gemm.ops.linear import LinearProblem
from moe_gemm.ops.presets import MODELS
from moe_gemm.ops.route import RouteProblem, Routing, route_in_torch
from moe_gemm.verify import first_use, subjects
from moe_gemm.verify.dense_cases import LinearCase, RouteCase, small_product
from tests.verify.test_first_use import B200, blackwell, plant  # noqa: F401

CPU = torch.device("cpu")
PRODUCT = LinearProblem(200, 4352, "nvfp4", "bfloat16", "bfloat16")


@pytest.fixture
def started(request, monkeypatch):
    """Plants the failures that the test is parametrised with."""
    monkeypatch.setattr(router_module, "_route_on", cache(router_module._route_on.__wrapped__))
    monkeypatch.setattr(KernelCache, "load", lambda _, specs: list(specs))
    return request.getfixturevalue("plant")(getattr(request, "param", {}))


def linear(**options):
    pytest.importorskip("triton")
    return Linear(quantize_nvfp4(torch.ones(PRODUCT.n, 256)), **options)


def test_a_router_is_checked_once_for_each_rule(started):
    Linear(torch.zeros(8, 16), out_dtype=torch.float32)
    before = len(started())  # A router's product is checked as any other.
    for _ in range(2):
        first_use._known.clear()
        assert Router(torch.zeros(8, 16), 2).backend == "cutedsl"
    Router(torch.zeros(8, 16), 2, scoring="sigmoid", backend="torch")
    assert len(started()) == before + 1
    Router(torch.zeros(8, 16), 2, scoring="sigmoid")
    assert len(started()) == before + 2


@pytest.mark.parametrize("started", [{"route cutedsl": "crash"}], indirect=True)
def test_a_router_whose_kernel_fails_says_so_and_routes_in_torch(started):
    with pytest.warns(UserWarning) as caught:
        assert Router(torch.zeros(8, 16), 2).backend == "torch"
    assert "not used: route cutedsl" in str(caught[0].message)
    assert "Router falls back to the torch backend" in str(caught[1].message)
    with pytest.warns(UserWarning), pytest.raises(ValueError, match="failed its check on sm_100"):
        Router(torch.zeros(8, 16), 2, backend="cutedsl")


def test_a_linear_is_checked_unless_it_may_only_run_on_torch(started):
    linear(backend="torch")
    assert started() == []
    assert linear().explain(4)["choice"]["backend"] == "triton"
    linear()
    assert len(started()) == 1
    # cuBLAS is its default, but a table from elsewhere may choose our kernels.
    Linear(torch.ones(8, 256).bfloat16())
    assert len(started()) == 2


def test_a_linear_is_checked_in_the_precision_that_it_runs_in(started, cache_dir):
    pytest.importorskip("triton")
    assert "w8a8" in repr(Linear(quantize_fp8(torch.ones(128, 256))))
    assert len(list(cache_dir.glob("verified/*-linear-fp8-w8a8-*"))) == 1


@pytest.mark.parametrize("started", [{"start": "memory"}], indirect=True)
def test_with_no_check_they_run_on_torch_or_raise(started, monkeypatch):
    router = partial(Router, torch.zeros(8, 16), 2)
    with pytest.warns(UserWarning) as caught:
        modules = linear(), router()
    assert "unverified" in str(caught[0].message) and modules[1].backend == "torch"
    for module in modules:
        assert {tactic["backend"] for tactic in module.explain(4)["candidates"]} == {"torch"}
    for build in (partial(linear, backend="triton"), partial(router, backend="cutedsl")):
        with pytest.raises(RuntimeError, match="will not run unverified"):
            build()
    monkeypatch.setenv("MOE_GEMM_STRICT", "1")
    monkeypatch.setattr(KernelCache, "missing", lambda *_: [])
    for build in (linear, router):
        with pytest.raises(RuntimeError, match="will not run unverified"):
            build()


@pytest.mark.parametrize(
    "started", [{"linear triton n64_t16_split1float16": "wrong"}], indirect=True
)
def test_a_linear_tactic_that_fails_in_one_dtype_is_not_used(started):
    with pytest.warns(UserWarning, match="not used: linear triton n64_t16_split1 "):
        report = linear().explain(4)
    faulty = [(t["backend"], t["name"]) for t in report["rejected"] if "its check" in t["reason"]]
    assert faulty == [("triton", "n64_t16_split1")]


@pytest.mark.parametrize(
    "problem",
    [
        PRODUCT,
        LinearProblem(7168, 4100, "float16", "float16", "float32", True),
        LinearProblem.of(200, 4384, "mxfp4", "float16", False),
        LinearProblem.of(256, 4352, "fp8", "float16", False, precision="w8a8"),
    ],
)
def test_the_check_runs_every_kernel_that_a_product_may_launch(problem):
    pytest.importorskip("triton")
    eligible = [tactic for tactic in triton_linears(B200) if not tactic.rejection(problem, B200)]
    used = {spec for tactic in eligible for spec in tactic.kernels(problem)}
    assert used and used <= set(subjects.first_use_kernels(problem, "sm_100"))
    assert subjects.first_use_kernels(problem, "sm_90") == []


def test_each_precision_of_a_product_has_a_check_of_its_own():
    product = partial(LinearProblem.of, 256, 512, "fp8", "bfloat16", False)
    first, second = (
        subjects.subjects_of(product(precision=p), "sm_100")[0] for p in ("w8a8", "w8a16")
    )
    assert first.name != second.name


def test_a_product_is_checked_in_the_dtype_that_its_format_takes():
    small = small_product(LinearProblem.of(256, 512, "mxfp4", "bfloat16", False), "float16")
    assert (small.dtype, small.out_dtype) == ("bfloat16", "float16")


class Spoilt:
    """A tactic in torch, whose results are changed."""

    def __init__(self, function, change):
        self.function, self.change = function, change

    def kernels(self, _):
        return []

    def bind(self, *_):
        return lambda *arguments: self.change(self.function(*arguments))


def worst_error(case, tmp_path):
    return max(trial.check() for trial in case.trials(CPU, KernelCache(tmp_path, "cpu")))


def swap_last_tokens_best(routes):
    routes[0][-1, :2] = routes[0][-1, :2].flip(0)
    return routes


@pytest.mark.parametrize(
    "problem",
    [RouteProblem(MODELS["deepseek_r1"].router, 256, 8), RouteProblem(Routing(), 1024, 32)],
)
def test_the_routing_trials_pass_right_routes_and_no_others(problem, tmp_path):
    def error(change):
        return worst_error(RouteCase(problem, Spoilt(route_in_torch, change)), tmp_path)

    assert 0 < error(tuple) < 1e-6
    with pytest.raises(MismatchError, match=r"1 of \d\d+ tokens went to other experts"):
        error(swap_last_tokens_best)
    with pytest.raises(MismatchError, match="relative error"):
        error(lambda routes: (routes[0], routes[1] * 1.001))


def test_the_products_trials_pass_a_right_result_and_no_other(tmp_path):
    problem = small_product(PRODUCT, "bfloat16")
    case = partial(LinearCase, problem)
    assert 0 < worst_error(case(TorchLinear()), tmp_path) < 0.006
    with pytest.raises(MismatchError):
        worst_error(case(Spoilt(TorchLinear().bind(problem, []), torch.neg)), tmp_path)
