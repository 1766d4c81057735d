"""Pins, keys and the search, with made-up times in place of a GPU."""

import csv
from dataclasses import replace
from functools import partial

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import autotune
from moe_gemm import GeGLU, ReLU2, SwiGLU, TilePolicy
from moe_gemm.backends.cutedsl.kernels.persistent.spec import BARRIER_AREA_BYTES, QUEUE_DEPTH
from moe_gemm.backends.registry import FAMILIES, layer_kernels
from moe_gemm.ops.moe import Problem
from moe_gemm.ops.presets import MODELS
from moe_gemm.settings import read_settings
from moe_gemm.tuning.planner import Planner
from tests.support.cases import assert_all, uniform, uniform_inputs
from tests.support.toy import CARD, fake_timer

PROBLEM = Problem(7168, 2048, 256, 64, 8, "bfloat16", SwiGLU())
FC2_PINS = ["MOE_GEMM_FC2_N_TILE", "TRTLLM_CUTEDSL_FC2_N_TILE_SIZE"]


def planner(**policy):
    return Planner(read_settings(TilePolicy(**policy)), CARD)


def explain(tokens=4096, problem=PROBLEM, **policy):
    return planner(**policy).explain(problem, tokens)


def n_tiles(part):
    return {tactic["n_tile"] for tactic in part["candidates"]}


def unpinned(tokens):
    """The direct kernels have no N tile."""
    return {128, 256, None} if tokens <= 8 else {128, 256}


@pytest.mark.parametrize("name", FC2_PINS)
@pytest.mark.parametrize("text", [None, "", "0", " 0 ", "  "])
def test_no_pin_means_both_tiles(monkeypatch, name, text):
    if text is not None:
        monkeypatch.setenv(name, text)
    for tokens in (1, 64, 16384):
        report = explain(tokens)
        assert n_tiles(report["fc1"]) == n_tiles(report["fc2"]) == unpinned(tokens)
    assert report["fc2"]["choice"]["n_tile"] == 256


@pytest.mark.parametrize("n_tile", [128, 256])
@pytest.mark.parametrize("name", [*FC2_PINS, "MOE_GEMM_FC1_N_TILE"])
def test_a_pin_binds_its_gemm_and_no_other(monkeypatch, name, n_tile):
    monkeypatch.setenv(name, f" {n_tile}\n")
    pinned, other = ("fc1", "fc2") if "FC1" in name else ("fc2", "fc1")
    for tokens in (1, 64, 16384):
        report = explain(tokens)
        assert n_tiles(report[pinned]) == {report[pinned]["choice"]["n_tile"]} == {n_tile}
        assert any(name in tactic["reason"] for tactic in report[pinned]["rejected"])
        assert n_tiles(report[other]) == unpinned(tokens)
        assert f"{pinned}_pin" not in report[other]["key"]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        *((name, text) for name in FC2_PINS for text in ("64", "128,256", "128.0", "auto", "-0")),
        ("MOE_GEMM_FC1_N_TILE", "512"),
        ("MOE_GEMM_FC2_N256_MIN_TOKENS", "-1"),
        ("MOE_GEMM_FC2_N256_MIN_TOKENS", "2k"),
        ("MOE_GEMM_STRICT", "yes"),
        ("MOE_GEMM_TABLES", "absent.csv"),
    ],
)
def test_a_bad_variable_is_named_when_a_layer_is_built(monkeypatch, name, text):
    monkeypatch.setenv(name, text)
    with pytest.raises(ValueError, match=f"{name} must be .*{text}"):
        uniform("cpu")


@pytest.mark.parametrize(("first", "second"), [("128", "256"), ("0", "128")])
def test_two_spellings_must_agree(monkeypatch, first, second):
    monkeypatch.setenv(FC2_PINS[0], first)
    monkeypatch.setenv(FC2_PINS[1], second)
    with pytest.raises(ValueError, match=f"{FC2_PINS[0]}.*{FC2_PINS[1]}.*0, 128 or 256"):
        read_settings()
    monkeypatch.setenv(FC2_PINS[0], second)
    assert read_settings().fc2_pin.n_tile == int(second)


def test_the_policy_wins_over_the_variable(monkeypatch):
    monkeypatch.setenv(FC2_PINS[0], "128")
    assert n_tiles(explain(fc2_n_tile=256)["fc2"]) == {256}
    assert n_tiles(explain(fc2_n_tile=0)["fc2"]) == {128, 256}


def test_on_the_cpu_a_pin_is_reported_as_unused():
    with pytest.warns(UserWarning, match="fc2_n_tile=256 is valid, but unused"):
        layer = uniform("cpu", policy=TilePolicy(fc2_n_tile=256))
    assert "unused" in layer.explain(1, 2)["fc2"]["notes"][0]
    assert_all(layer(*uniform_inputs("cpu")), 54)


def test_the_threshold_counts_real_tokens_and_yields_to_a_pin(monkeypatch):
    monkeypatch.setenv("MOE_GEMM_FC2_N256_MIN_TOKENS", "2048")
    below, at = explain(2047), explain(2048)
    assert (n_tiles(below["fc2"]), n_tiles(at["fc2"])) == ({128}, {128, 256})
    assert below["fc2"]["key"] != at["fc2"]["key"]
    assert below["layer"]["key"] != at["layer"]["key"]
    assert n_tiles(explain(1, fc2_n_tile=256)["fc2"]) == {256}


@pytest.mark.parametrize(
    "change",
    [
        {"dtype": "float16"},
        {"activation": GeGLU()},
        {"activation": SwiGLU(limit=10)},
        {"deterministic": True},
        {"local_experts": 32},
        {"num_experts": 512},
        {"top_k": 6},
        {"hidden": 7152},
        {"intermediate": 2032},
        {"precision": "w4a4"},
        {"batch_invariant": True},
    ],
    ids=str,
)
def test_another_problem_has_other_keys(change):
    changed, original = explain(problem=replace(PROBLEM, **change)), explain()
    assert all(changed[op]["key"] != original[op]["key"] for op in original)


PINS = st.sampled_from([0, 128, 256])
POLICIES = st.fixed_dictionaries(
    {"fc1_n_tile": PINS, "fc2_n_tile": PINS, "fc2_n256_min_tokens": st.integers(0, 40)}
)
PROBLEMS = st.builds(
    Problem,
    hidden=st.sampled_from([256, 320]),
    intermediate=st.sampled_from([128, 48]),
    num_experts=st.just(16),
    local_experts=st.just(8),
    top_k=st.sampled_from([2, 14]),
    dtype=st.just("bfloat16"),
    activation=st.sampled_from([SwiGLU(), ReLU2()]),
)
ELIGIBLE_BY_KEY = {}
many_examples = settings(
    max_examples=200, deadline=None, suppress_health_check=[HealthCheck.function_scoped_fixture]
)


@many_examples
@given(PROBLEMS, POLICIES)
def test_equal_keys_imply_equal_eligible_sets(problem, policy):
    """Across all examples, and across the token counts on both sides of the threshold."""
    threshold, planned = policy["fc2_n256_min_tokens"], planner(**policy)
    for tokens in {max(threshold - 1, 1), max(threshold, 1), threshold + 1, 17, 32}:
        layer = planned.runner(problem, tokens)
        for runner in (layer, *(gemm for pair in layer.gemms.values() for gemm in pair)):
            eligible = list(runner.eligible)
            assert ELIGIBLE_BY_KEY.setdefault(runner.key, eligible) == eligible


@many_examples
@given(POLICIES, st.integers(1, 70))
def test_warmup_visits_every_key_up_to_its_size(policy, max_tokens):
    planned = planner(**policy)

    def keys(token_counts):
        return {planned.runner(PROBLEM, tokens).key for tokens in token_counts}

    assert keys(planned.token_counts(max_tokens)) == keys(range(1, max_tokens + 1))


@pytest.mark.parametrize("name", MODELS)
def test_every_eligible_tactic_fits_an_sm(name):
    model = MODELS[name]
    sizes = model.hidden_size, model.intermediate_size, model.num_experts, model.num_experts
    layer = planner().runner(Problem(*sizes, model.top_k, "bfloat16", model.activation), 64)
    ours = [pair for layout, pair in layer.gemms.items() if layout.backend == "cutedsl"]
    for gemm in (gemm for pair in ours for gemm in pair):
        for spec in (t.kernel(layer.context.problem, gemm.op) for t in gemm.eligible):
            assert spec.stages >= 4
            assert spec.ctas_per_sm * (spec.shared_bytes + 1024) <= 228 * 1024
            assert 8 * (2 * spec.stages + 3 * QUEUE_DEPTH) <= BARRIER_AREA_BYTES
            assert spec.widths == tuple(sorted(set(spec.widths)))
            assert spec.widths[-1] == spec.token_tile


@pytest.mark.parametrize("deterministic", [False, True])
def test_scratch_grows_with_tokens_and_no_faster(deterministic):
    problem = replace(PROBLEM, deterministic=deterministic)
    size = partial(FAMILIES["sm90"].scratch_bytes, "sm_90", problem)
    sizes = [size(tokens) for tokens in range(1, 400)]
    assert sizes == sorted(sizes)
    assert size(163840) <= 10 * size(16384)


class FakeWorkbench:
    """N128 is fast in FC1 and N256 in FC2."""

    def __init__(self):
        self.tried = []

    def trial(self, fc1, fc2):
        self.tried.append((fc1, fc2))
        us = fc1.n_tile + 1e5 / fc2.n_tile + 1e5 / fc1.token_tile
        return autotune.Trial(run=lambda: us, check=float)


def tune(tokens, **policy):
    planned, bench = planner(**policy), FakeWorkbench()
    planned.tuner = autotune.Tuner(planned.settings.cache_table, timer=fake_timer(float))
    layer = planned.runner(PROBLEM, tokens, bench)
    announced = set(layer.kernels(tuning=True))
    with autotune.tuning():
        planned.choose(layer)
    assert {s for a, b in bench.tried for s in layer_kernels(PROBLEM, a, b)} <= announced
    return layer, bench.tried


def test_the_search_is_a_sum_and_a_fresh_reader_hits(cache_dir):
    layer, tried = tune(512)
    layouts = layer.search()
    assert len(layouts) > 1
    assert len(tried) == sum(1 + sum(len(g.eligible) for g in layer.gemms[t]) for t in layouts)
    report = explain(400)
    assert [part["source"] for part in report.values()] == ["cache"] * 3
    assert report["layer"]["choice"]["token_tile"] == max(t.token_tile for t in layouts)
    assert (report["fc1"]["choice"]["n_tile"], report["fc2"]["choice"]["n_tile"]) == (128, 256)
    with (cache_dir / "tuned.csv").open() as file:
        assert all(0 < float(row["us"]) <= float(row["default_us"]) for row in csv.DictReader(file))
    assert tune(512)[1] == []


def test_a_pin_never_takes_the_unpinned_row():
    tune(256)
    report = explain(256, fc2_n_tile=128)
    assert (report["layer"]["source"], report["fc2"]["source"]) == ("default", "default")
    assert report["fc2"]["choice"]["n_tile"] == 128


def test_tables_come_before_the_cache(cache_dir, monkeypatch, tmp_path):
    tune(256)
    table = tmp_path / "shipped.csv"
    table.write_bytes((cache_dir / "tuned.csv").read_bytes())
    monkeypatch.setenv("MOE_GEMM_TABLES", f"{table}:")
    assert {(part["source"], part["path"]) for part in explain(256).values()} == {
        ("table", str(table))
    }


def test_a_problem_refuses_a_precision_that_its_format_lacks():
    with pytest.raises(ValueError, match=r"precision must be .* for MXFP4 weights, got 'w4a4'"):
        replace(PROBLEM, weights="mxfp4", precision="w4a4")
