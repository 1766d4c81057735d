"""Blackwell's planning and packing, which need no GPU and no compiler."""

import json
import math
from dataclasses import replace
from itertools import product

import pytest
import torch

import autotune
from moe_gemm import GeGLU, SwiGLU, TilePolicy
from moe_gemm.backends.cutedsl.kernels.specs import SPLIT_SLOTS
from moe_gemm.backends.registry import FAMILIES, layer_kernels
from moe_gemm.backends.sm100.tactics import TILINGS, Sm100Tactic
from moe_gemm.cli import main as cli
from moe_gemm.formats.geometry import COUNTER_BYTES
from moe_gemm.formats.packings.nvfp4_images import NVFP4_IMAGES
from moe_gemm.formats.storage import PackedWeights
from moe_gemm.jit.cache import KernelCache
from moe_gemm.ops.moe import GEMMS, Problem
from moe_gemm.ops.presets import MODELS
from moe_gemm.settings import read_settings
from moe_gemm.tuning.planner import Planner
from moe_gemm.verify.cases import kernels_of, rounds_for
from tests.support.cases import constant, uniform, uniform_inputs, uniform_matrices

B200 = autotune.Device("sm_100", "NVIDIA B200", 148)
PROBLEM = Problem(7168, 2048, 256, 64, 8, "bfloat16", SwiGLU(), "w4a4")
CPU = torch.device("cpu")
SPECS = [
    tactic.kernel(PROBLEM, op)
    for layout, op in product(TILINGS, GEMMS)
    for tactic in layout.tactics(PROBLEM, op)
]


def explain(tokens, problem=PROBLEM, **policy):
    return Planner(read_settings(TilePolicy(**policy)), B200).explain(problem, tokens)


def ours(tactics):
    return [tactic for tactic in tactics if tactic["backend"] == "cutedsl"]


def test_explain_lists_every_tactic_as_w4a4(capsys):
    flags = "--arch sm_100 --model deepseek_r1 --parallel_mode DEP --world_size 4 --num_tokens 4096"
    assert cli.main(["explain", *flags.split(), "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    fields = ("token_tile", "n_tile", "cluster_n")
    fc1, fc2 = ({tuple(map(t.get, fields)) for t in ours(report[op]["candidates"])} for op in GEMMS)
    decode = {(16, 128, 1), (64, 128, 1)}
    assert fc1 == decode | set(product((128, 256), (128, 256), [1]))
    assert fc2 == decode | set(product((128, 256), (128, 256), (1, 2)))
    assert "w4a4" in report["fc2"]["key"] and "sm_100" in report["fc2"]["key"]


def test_the_default_token_tile_grows_with_the_batch_and_both_gemms_share_it():
    reports = [explain(1 << power) for power in range(17)]
    tiles = [report["layer"]["choice"]["token_tile"] for report in reports]
    assert tiles == sorted(tiles) and set(tiles) == {16, 64, 128, 256}
    for tile, report in zip(tiles, reports, strict=True):
        assert [report[op]["choice"]["token_tile"] for op in GEMMS] == [tile, tile]


@pytest.mark.parametrize(("op", "n_tile"), list(product(GEMMS, (128, 256))))
def test_a_pin_holds_even_where_it_rules_out_the_decode_layouts(op, n_tile):
    for tokens in (1, 16384):
        report = explain(tokens, **{f"{op}_n_tile": n_tile})
        assert {t["n_tile"] for t in (*report[op]["candidates"], report[op]["choice"])} == {n_tile}
        rejected = {layout["name"] for layout in ours(report["layer"]["rejected"])}
        assert rejected == ({"t16", "t64"} if n_tile == 256 else set())


@pytest.mark.parametrize(("k", "splits"), [(1520, False), (1536, True)])
@pytest.mark.parametrize("op", GEMMS)
def test_only_t16_splits_k_and_only_a_long_one_takes_scratch(op, k, splits):
    short = replace(PROBLEM, hidden=1504, intermediate=1504)
    problem = replace(short, **{"hidden" if op == "fc1" else "intermediate": k})
    report = explain(1, problem)
    offered = {
        (g, t["name"]) for g in GEMMS for t in ours(report[g]["candidates"]) if t["splits_k"]
    }
    assert offered == ({(op, "n128_t16_x1_split")} if splits else set())
    room = FAMILIES["sm100"].dataflow(problem).scratch(1).tiles
    assert room == COUNTER_BYTES + splits * 2 * SPLIT_SLOTS * 128 * 16 * 4


def test_the_default_splits_k_only_where_most_sms_would_be_idle():
    sharded = replace(PROBLEM, intermediate=256, local_experts=256)
    defaults = [explain(tokens, sharded)["fc1"]["choice"]["splits_k"] for tokens in (1, 4, 64)]
    assert defaults == [True, False, False]
    assert not explain(1, replace(sharded, intermediate=2048))["fc1"]["choice"]["splits_k"]


def test_n256_waits_for_its_token_threshold():
    below, at = (explain(tokens, fc2_n256_min_tokens=2048)["fc2"] for tokens in (2047, 2048))
    assert [{t["n_tile"] for t in ours(p["candidates"])} for p in (below, at)] == [
        {128},
        {128, 256},
    ]
    assert below["key"] != at["key"]


@pytest.mark.parametrize(("hidden", "n_tiles"), [(128, {128, 256}), (256, {256}), (272, set())])
def test_a_cluster_needs_rows_for_its_second_tile(hidden, n_tiles):
    rejected = ours(explain(4096, replace(PROBLEM, hidden=hidden))["fc2"]["rejected"])
    assert {(t["n_tile"], t["cluster_n"]) for t in rejected} == {(n, 2) for n in n_tiles}


def test_tactics_of_two_layouts_cannot_be_combined():
    weights = PackedWeights(
        dict(zip(("gate", "up", "down"), uniform_matrices("cpu"), strict=True)),
        CPU,
        NVFP4_IMAGES,
    )
    tactics = Sm100Tactic(128, 128), Sm100Tactic(128, 256)
    with pytest.raises(ValueError, match="disagree on the layout"):
        FAMILIES["sm100"].launcher(PROBLEM, weights, tactics, layer_kernels(PROBLEM, *tactics), 148)


@pytest.mark.parametrize("spec", SPECS, ids=lambda spec: spec.name)
def test_a_kernel_fits_its_memories(spec):
    assert spec.stages >= 4 and spec.shared_bytes <= 227 * 1024
    assert spec.stage_bytes % 1024 == spec.weight_codes_offset % 1024 == 0
    assert spec.second_acc_column + spec.mma_shape[1] <= spec.token_scale_column
    assert spec.weight_scale_column + spec.n_tile // 8 <= spec.tmem_columns <= 512
    # With more than half of the shared memory, no two CTAs compete for an SM's tensor memory.
    assert spec.shared_bytes > 114 * 1024


@pytest.mark.parametrize(
    "change", [{}, {"dtype": "float16"}, {"top_k": 22}, {"biased": True, "activation": GeGLU()}]
)
def test_first_use_checks_every_kernel_that_a_layer_may_launch(change):
    problem, planner = replace(PROBLEM, **change), Planner(read_settings(), B200)
    runners = [planner.runner(problem, tokens) for tokens in planner.token_counts(16384)]
    used = {spec for runner in runners for spec in runner.kernels(tuning=True)}
    assert used and used <= set(kernels_of(rounds_for(problem, "sm_100")))


@pytest.mark.parametrize("deterministic", [False, True])
def test_a_call_is_three_launches_or_four_in_whole_clusters(monkeypatch, have_run, deterministic):
    def load(_, specs):
        return [lambda *values, spec=spec: calls.append((spec, values[-2])) for spec in specs]

    calls, odd = [], replace(B200, sm_count=147)
    have_run("sm100", "sm_100")
    monkeypatch.setattr(KernelCache, "load", load)
    monkeypatch.setattr(autotune.Device, "of", lambda _: odd)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: None)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)
    monkeypatch.setattr("moe_gemm.backends.launch.current_stream", lambda _: 0)
    layer = uniform("cpu", input_scales=(1.0, 1.0), deterministic=deterministic)
    assert (layer.precision, layer.backend) == ("w4a4", "cutedsl")
    layer(*uniform_inputs("cpu", 16384))
    names = [spec.name.split("_")[0] for spec, _ in calls]
    assert names == ["sort", "fc1", "fc2", "combine"][: 3 + deterministic]
    for spec, grid in calls[1:3]:
        assert grid % spec.cluster_ctas == 0 and 0 <= 147 - grid < spec.cluster_ctas


def test_an_image_is_as_the_docs_describe_it():
    codes, scales = (
        torch.zeros(256, 176, dtype=torch.uint8),
        torch.zeros(256, 22, dtype=torch.uint8),
    )
    codes[128 + 45, 37], scales[70, 9], scales[3, 17], codes[45, 128 + 37] = 1, 2, 3, 4
    packed = NVFP4_IMAGES.pack_panels(codes, scales)
    whole, steps = 2048 + 128 * 128, 2
    assert packed.shape == (2, whole + steps * (512 + 128 * 32))
    assert {int(packed[tuple(at)]): at for at in packed.nonzero().tolist()} == {
        1: [1, 2048 + 45 * 128 + (37 ^ 5 * 16)],
        2: [0, 2 * 512 + 6 * 16 + 2 * 4 + 1],
        3: [0, whole + 3 * 16 + 1],
        4: [0, whole + steps * 512 + (5 * steps + 1) * 256 + 5 * 32 + (5 ^ 16)],
    }


@pytest.mark.parametrize(
    ("model", "ranks", "most"), [("qwen3_30b", 8, 0.34), ("deepseek_r1", 16, 0)]
)
def test_tensor_parallelism_costs_little_padding(model, ranks, most):
    hidden, width = MODELS[model].hidden_size, MODELS[model].intermediate_size // ranks
    shapes = NVFP4_IMAGES.shapes(2, width, hidden), NVFP4_IMAGES.shapes(1, hidden, width)
    stored = sum(math.prod(data) for data, _ in shapes)
    assert 1 <= stored / (3 * hidden * width * 9 / 16) <= 1 + most


def test_gate_and_up_alternate_in_runs_of_16_rows():
    gate, up = (constant((1, 48, 256), 1.0, "cpu", codes=byte) for byte in (1, 2))
    matrices = {"gate": gate, "up": up, "down": constant((1, 256, 48), 1.0, "cpu")}
    codes, _ = NVFP4_IMAGES.unpack_panels(PackedWeights(matrices, CPU, NVFP4_IMAGES).fc1.data[0])
    assert codes[:, 0].tolist() == ([1] * 16 + [2] * 16) * 3 + [0] * 32
