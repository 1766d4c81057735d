"""Graphs, streams, memory, warm-up and tuning on the GPU."""

import csv
import gc
import importlib.util
import json

import pytest
import torch

import autotune
from bench_moe import cli as bench
from moe_gemm import FusedMoE, TilePolicy
from moe_gemm.jit import cache as kernel_cache
from tests.support import reference
from tests.support.cases import Random, assert_all, constant, run_python, uniform, uniform_inputs

pytestmark = pytest.mark.hopper


def capture(layer, inputs):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = layer(*inputs)
    return graph, out


@pytest.mark.parametrize("n_tile", [128, 256])
def test_a_call_is_three_of_our_kernels_with_the_pinned_tile(n_tile):
    layer, inputs = (
        uniform("cuda", policy=TilePolicy(fc2_n_tile=n_tile)),
        uniform_inputs("cuda", 99),
    )
    layer(*inputs)
    activities = [torch.profiler.ProfilerActivity.CUDA]
    with torch.profiler.profile(activities=activities, acc_events=True) as profile:
        layer(*inputs)
        torch.cuda.synchronize()
    names = [e.name for e in profile.events() if e.device_type == torch.autograd.DeviceType.CUDA]
    assert len(names) == 3
    for part in ("sort", "fc1_swiglu", f"fc2_atomic_bfloat16_n{n_tile}"):
        assert any(part in name for name in names), names


def test_a_fallback_is_announced_and_cannot_take_a_pin():
    too_many = Random("cuda", 1025, 16, 16)
    with pytest.warns(UserWarning, match="falls back to the triton backend.*1024 local experts"):
        assert too_many.layer().backend == "triton"
    with pytest.warns(UserWarning, match="falls back to the torch backend.*1024 local experts"):
        assert too_many.layer(precision="w4a4", input_scales=(1.0, 1.0)).backend == "torch"
    with pytest.raises(ValueError, match="fc2_n_tile=128 cannot be honoured"):
        uniform("cuda", backend="torch", policy=TilePolicy(fc2_n_tile=128))


def test_a_small_workspace_is_refused():
    layer = uniform("cuda")
    workspace = torch.empty(layer.workspace_bytes(9, 2) - 1, dtype=torch.uint8, device="cuda")
    with pytest.raises(ValueError, match="workspace must have"):
        layer(*uniform_inputs("cuda", 9), workspace=workspace)


@pytest.mark.parametrize("deterministic", [False, True])
def test_offsets_beyond_32_bits_in_tokens(deterministic):
    case = Random("cuda", 8, 7168, 128)
    tokens = 40_000 if deterministic else 320_000
    x, ids, weights = case.inputs(1000, 8)
    inputs = [tensor.repeat(tokens // 1000, 1) for tensor in (x, ids, weights)]
    out = case.layer(deterministic=deterministic)(*inputs)
    reference.assert_matches(out[-1000:], case.expected((x, ids, weights)))


def test_offsets_beyond_32_bits_in_weights_and_between_the_gemms():
    case = Random("cuda", 256, 7168, 2560)
    layer = case.layer()
    case.check(layer, case.inputs(5, ids=torch.full((5, 1), 255, device="cuda")))
    x, ids, weights = case.inputs(100, ids=torch.arange(248, 256, device="cuda").repeat(100, 1))
    out = layer(*(tensor.repeat(1100, 1) for tensor in (x, ids, weights)))
    reference.assert_matches(out[-100:], case.expected((x, ids, weights)))


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_a_layer_on_another_gpu_than_the_current_one():
    for device in ("cuda:0", "cuda:1"):
        assert_all(uniform(device)(*uniform_inputs(device)), 54)


def test_a_graph_outlives_other_calls_and_sees_new_ids_and_weights():
    layer, inputs = uniform("cuda"), uniform_inputs("cuda", 8)
    layer.warmup(8, 2)
    graph, out = capture(layer, inputs)
    assert_all(layer(*uniform_inputs("cuda", 8192)), 54)
    torch.cuda.empty_cache()
    inputs[1][:, 1] = 7
    graph.replay()
    assert_all(out, 162)
    state = layer.state_dict()
    layer.load_state_dict({**state, "down.global_scale": 2 * state["down.global_scale"]})
    graph.replay()
    assert_all(out, 324)


@pytest.mark.filterwarnings("ignore:The CUDA Graph is empty")
def test_capture_takes_an_idle_rank_and_refuses_to_tune():
    layer = uniform("cuda")
    assert capture(layer, uniform_inputs("cuda", 0))[1].shape == (0, 256)
    with autotune.tuning(), pytest.raises(RuntimeError, match=r"tune during.*warmup"):
        capture(layer, uniform_inputs("cuda", 8))


@pytest.mark.filterwarnings("ignore:The CUDA Graph is empty")
def test_capture_refuses_to_compile(monkeypatch, tmp_path):
    monkeypatch.setenv("MOE_GEMM_CACHE_DIR", str(tmp_path / "cold"))
    monkeypatch.setattr(kernel_cache, "_loaded", {})
    with pytest.raises(RuntimeError, match=r"cannot compile.*warmup"):
        capture(uniform("cuda"), uniform_inputs("cuda", 8))


@pytest.mark.parametrize("as_graphs", [False, True])
def test_two_streams_share_nothing(as_graphs):
    lanes = []
    for ids, value in (((0, 1), 54), ((0, 7), 162)):
        layer, inputs = uniform("cuda"), uniform_inputs("cuda", 200, ids)
        layer.warmup(200, 2)
        wrong = torch.zeros((), dtype=torch.int64, device="cuda")

        def step(layer=layer, inputs=inputs, value=value, wrong=wrong):
            wrong += (layer(*inputs) != value).sum()

        lanes.append(
            (torch.cuda.Stream(), capture(step, ())[0].replay if as_graphs else step, wrong, step)
        )
    torch.cuda.synchronize()
    for _ in range(1000):
        for stream, run, *_ in lanes:
            with torch.cuda.stream(stream):
                run()
    torch.cuda.synchronize()
    assert [int(wrong) for _, _, wrong, _ in lanes] == [0, 0]


@pytest.mark.parametrize("tokens", [4, 2000])
def test_back_to_back_calls_can_reuse_one_workspace(tokens):
    case = Random("cuda", 16, 1024, 512)
    layer = case.layer()
    batches = [case.inputs(tokens, 4) for _ in range(3)]
    workspace = torch.empty(layer.workspace_bytes(tokens, 4), dtype=torch.uint8, device="cuda")
    layer.warmup(tokens, 4)
    graph, outs = capture(lambda: [layer(*b, workspace=workspace) for b in batches * 20], ())
    graph.replay()
    for out, expected in zip(outs, [case.expected(b) for b in batches] * 20, strict=True):
        reference.assert_matches(out, expected)


@pytest.mark.parametrize("tokens", [4, 2000])
def test_no_deadlock_while_another_stream_holds_sms(tokens):
    layer, inputs = uniform("cuda"), uniform_inputs("cuda", tokens)
    layer.warmup(tokens, 2)
    # One sleeping thread is enough to keep a CTA that needs all registers off its SM.
    streams = [torch.cuda.Stream(priority=-(index // 32)) for index in range(96)]
    torch.cuda.synchronize()
    for stream in streams:
        with torch.cuda.stream(stream):
            torch.cuda._sleep(100_000_000)
    outs = [layer(*inputs) for _ in range(20)]
    torch.cuda.synchronize()
    assert_all(torch.stack(outs), 54)


def requested_bytes(statistic):
    """Unlike `memory_allocated`, this does not depend on which cached blocks get reused."""
    return torch.cuda.memory_stats()[f"requested_bytes.all.{statistic}"]


def test_sixty_layers_take_one_copy_of_their_weights_and_one_scratch():
    matrices = [constant((8, *shape), 1e-3, "cuda") for shape in [(512, 256)] * 2 + [(256, 512)]]
    FusedMoE(*matrices).warmup(4096, 2)
    inputs = uniform_inputs("cuda", 4096)
    gc.collect()
    start = requested_bytes("current")
    layers = [FusedMoE(*matrices) for _ in range(60)]
    built = requested_bytes("current")
    assert built - start <= 60 * 1.01 * 3 * 8 * 512 * 256 * 0.5625
    torch.cuda.reset_peak_memory_stats()
    for layer in layers:
        layer(*inputs)
    allowed = layers[0].workspace_bytes(4096, 2) + inputs[0].nbytes
    assert requested_bytes("peak") - built <= allowed
    assert requested_bytes("current") == built


WARM_SERVER = """
import torch
from moe_gemm.jit import cache as kernel_cache
from tests.support.cases import assert_all, uniform, uniform_inputs

layer = uniform("cuda")
layer.warmup(300, 2)
after_warmup = dict(kernel_cache.counts)
batches = [uniform_inputs("cuda", tokens) for tokens in range(1, 301)]
torch.cuda.set_sync_debug_mode("error")
outs = [layer(*batch) for batch in batches]
torch.cuda.set_sync_debug_mode("default")
assert_all(torch.cat(outs), 54)
assert kernel_cache.counts == after_warmup
print(kernel_cache.counts["compiled"])
"""


def test_after_warmup_nothing_compiles_or_syncs_nor_in_a_second_process():
    uniform("cuda").warmup(300, 2)
    assert run_python("-c", WARM_SERVER) == "0\n"


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_tuning_disturbs_nothing_and_every_later_lookup_hits(cache_dir, monkeypatch, dtype):
    monkeypatch.setenv("MOE_GEMM_FC2_N256_MIN_TOKENS", "7")
    layer, inputs = uniform("cuda"), uniform_inputs("cuda", 300, dtype=dtype)
    watched = [*inputs, layer._executor.weights.fc1.data, layer._executor.weights.fc2.data]
    before, random_state = [tensor.clone() for tensor in watched], torch.cuda.get_rng_state()
    layer(*inputs)
    with autotune.tuning():
        assert_all(layer(*inputs), 54)
        layer.warmup(8, 2, dtype)
    assert all(map(torch.equal, watched, before))
    assert torch.equal(torch.cuda.get_rng_state(), random_state)
    with (cache_dir / "tuned.csv").open() as file:
        rows = list(csv.DictReader(file))
    assert {row["tokens"] for row in rows} == {"1", "2", "4", "8", "512"}
    assert all(row["backend"] != "torch" and float(row["error"]) < 0.006 for row in rows)

    monkeypatch.setenv("MOE_GEMM_STRICT", "1")
    strict = uniform("cuda")
    for tokens in (*range(1, 9), 300):
        assert_all(strict(*uniform_inputs("cuda", tokens, dtype=dtype)), 54)
    with pytest.raises(RuntimeError, match=r"MOE_GEMM_STRICT.*tokens=16"):
        strict(*uniform_inputs("cuda", 9, dtype=dtype))


def test_the_benchmark_runs_the_kernels_and_tunes_once(tmp_path):
    flags = (
        "--model qwen3_30b --world_size 4 --num_tokens 4 300 --compare autotune,default,n128,n256"
    )
    tuned = []
    for _ in range(2):
        assert bench.main([*flags.split(), "--iters", "3", "-o", str(tmp_path / "out.json")]) == 0
        tuned.append(autotune.stats()["tuned"])
    assert tuned[0] == tuned[1] > 0
    for row in json.loads((tmp_path / "out.json").read_text())["results"]:
        assert row["backend"] == "cutedsl"
        assert min(row["fc1_us"], row["fc2_us"], row["roofline_share"]) > 0
        assert set(row["sources"].values()) == {"default" if row["arm"] == "default" else "cache"}
        assert not row["arm"].startswith("n") or row["tactics"]["fc2"].startswith(row["arm"])


@pytest.mark.parametrize("peer", ["torch", "humming"])
def test_a_peer_is_checked_and_timed_beside_us(tmp_path, peer):
    pytest.importorskip(peer)
    if peer == "humming" and not importlib.util.find_spec("vllm"):
        pytest.skip("Humming is driven with vLLM's routing kernels")
    flags = f"--model qwen3_30b --world_size 2 --num_tokens 300 --peers {peer} --iters 3"
    assert bench.main([*flags.split(), "-o", str(tmp_path / "out.json")]) == 0
    ours, theirs = json.loads((tmp_path / "out.json").read_text())["results"]
    assert (ours["backend"], theirs["backend"]) == ("cutedsl", peer)
    assert [0 < rank["error"] < 0.02 for rank in theirs["ranks"]] == [True, True]
