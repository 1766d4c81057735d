"""What every module refuses at once, and what its pickle leaves behind."""

import copy
import pickle
from functools import partial

import pytest
import torch

import autotune
from moe_gemm import FusedMoE, Linear, TilePolicy
from tests.support.cases import uniform
from tests.support.sample_modules import BUILDERS

MODULES = ["fused_moe_nvfp4", "linear_nvfp4", "linear_bf16", "router", "block"]


def with_tokens(module, method, tokens):
    return getattr(module, method)(tokens, *[2] * isinstance(module, FusedMoE))


@pytest.mark.parametrize("tokens", [2**30 + 1, 10**5000], ids=["just over", "huge"])
@pytest.mark.parametrize("name", MODULES)
def test_more_tokens_than_a_call_may_have_are_refused(name, tokens):
    module = BUILDERS[name]()
    for method in filter(partial(hasattr, module), ("warmup", "explain", "workspace_bytes")):
        with autotune.tuning(), pytest.raises(ValueError, match="tokens must be at most"):
            with_tokens(module, method, tokens)


def test_the_limit_is_on_routes_and_is_itself_allowed():
    layer = uniform("cpu")
    assert layer.explain(2**29, 2)["layer"]["choice"]["backend"] == "torch"
    for refused in (
        partial(layer.warmup, 2**29 + 1, 2),
        partial(BUILDERS["router"]().explain, 10**9),
    ):
        with pytest.raises(ValueError, match=f"at most {2**29} with a top-k of 2"):
            refused()
    with pytest.raises(ValueError, match="top_k must be at most"):
        layer.workspace_bytes(0, 2**40)


def test_tuning_for_calls_that_could_never_fit_is_refused():
    weight = torch.zeros(1, 16, 1 << 15, dtype=torch.bfloat16)
    layer, linear = FusedMoE(weight, weight, weight.mT), Linear(weight[0])
    for warmup in (partial(layer.warmup, 10**9, 1), partial(linear.warmup, 10**9)):
        with autotune.tuning(), pytest.raises(ValueError, match="too large to tune for"):
            warmup()


@pytest.mark.parametrize("name", MODULES)
def test_a_pickle_takes_its_readers_variables(name, monkeypatch, tmp_path):
    monkeypatch.setenv("MOE_GEMM_CACHE_DIR", str(tmp_path / "writers"))
    monkeypatch.setenv("MOE_GEMM_RECORD_DIR", str(tmp_path / "writers records"))
    monkeypatch.setenv("MOE_GEMM_STRICT", "1")
    pickled = pickle.dumps(BUILDERS[name]())
    assert b"writers" not in pickled
    monkeypatch.setenv("MOE_GEMM_CACHE_DIR", str(tmp_path / "readers"))
    monkeypatch.delenv("MOE_GEMM_RECORD_DIR")
    monkeypatch.delenv("MOE_GEMM_STRICT")
    module = pickle.loads(pickled)
    with_tokens(module, "warmup", 1)  # Strict mode would raise.
    with autotune.tuning():
        with_tokens(module, "warmup", 1)
    assert (tmp_path / "readers" / "tuned.csv").exists() and not list(tmp_path.glob("writers*"))


def test_a_policy_travels_in_a_pickle_and_a_variable_only_in_a_copy(launched, monkeypatch):
    def key(layer, **options):
        return layer.explain(8, 1, **options)["layer"]["key"]

    monkeypatch.setenv("MOE_GEMM_FC2_N_TILE", "128")
    layer = uniform("cpu", policy=TilePolicy(fc1_n_tile=256))
    pickled = pickle.dumps(layer)
    monkeypatch.delenv("MOE_GEMM_FC2_N_TILE")
    monkeypatch.setenv("MOE_GEMM_FC2_N256_MIN_TOKENS", "4")
    loaded, fresh = pickle.loads(pickled), uniform("cpu", policy=TilePolicy(fc1_n_tile=256))
    assert key(copy.deepcopy(layer)) == key(layer) != key(loaded) == key(fresh)
    assert key(loaded, expert_major=True) == key(fresh, expert_major=True) != key(fresh)
