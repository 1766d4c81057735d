"""Four gloo processes on loopback, started once; and NCCL with one rank."""

import json
import os
import socket

import pytest
import torch
from filelock import FileLock
from torch import distributed

from autotune.timing import capture
from bench_moe import cli as bench
from moe_gemm.modules.parallel import ParallelMoE
from tests.support import reference
from tests.support.block_case import DEEPSEEK, RandomBlock
from tests.support.cases import assert_all, run_python, uniform, uniform_inputs
from tests.support.parallel_ranks import CHECKS, MODES, RANKS

PHASES = ("dispatch_us", "compute_us", "combine_us", "total_us")


def torchrun(ranks, *arguments, **environment):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    flags = f"--nproc-per-node {ranks} --master-addr 127.0.0.1 --master-port {port} -m"
    loopback = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    return run_python(
        "-m", "torch.distributed.run", *flags.split(), *arguments, **loopback, **environment
    )


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    """pytest-xdist's workers share one run."""
    base = tmp_path_factory.getbasetemp()
    folder = (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "ranks"
    environment = {"CUDA_VISIBLE_DEVICES": "", "MOE_GEMM_CACHE_DIR": str(folder)}
    with FileLock(f"{folder}.lock"):
        if not folder.exists():
            folder.mkdir()
            torchrun(RANKS, "tests.support.parallel_ranks", folder, **environment)
    return folder


@pytest.mark.parametrize("name", CHECKS)
def test_on_gloo(results, name):
    assert [(results / f"{name}.{rank}").read_text() for rank in range(RANKS)] == ["passed"] * RANKS


@pytest.mark.parametrize("mode", MODES)
def test_the_benchmark_under_torchrun(results, mode):
    printed = (results / f"{mode}.txt").read_text()
    words = " ".join(printed.split())
    assert words.count("dispatch us compute us combine us") == printed.count("over gloo") == 1
    assert "Communication is left out" not in printed
    document = json.loads((results / f"{mode}.json").read_text())
    assert (document["format"], document["workload"]["world_size"]) == (1, RANKS)
    assert [row["num_tokens"] for row in document["results"]] == [3, 22]
    for row in document["results"]:
        assert [rank["rank"] for rank in row["ranks"]] == list(range(RANKS))
        assert all(rank[phase] > 0 for rank in row["ranks"] for phase in PHASES)
        assert 0 < max(rank["total_error"] for rank in row["ranks"]) < 0.006
        assert (row["block_us"] is not None) == (mode == "DEP")


def test_a_process_group_is_asked_for():
    with pytest.raises(RuntimeError, match="init_process_group"):
        ParallelMoE(uniform("cpu"), "DEP")
    with pytest.raises(ValueError, match="mode must be 'DEP', 'TEP', 'DTP' or 'TTP'"):
        ParallelMoE(uniform("cpu"), "EP")


def pretend_torchrun(monkeypatch, ranks):
    place = {"RANK": 0, "LOCAL_RANK": 0, "WORLD_SIZE": ranks, "LOCAL_WORLD_SIZE": ranks}
    for name, value in {**place, "TORCHELASTIC_RUN_ID": "test"}.items():
        monkeypatch.setenv(name, str(value))


@pytest.mark.parametrize(
    ("flags", "message"), [("--world_size 2", "torchrun's 4 processes"), ("", "GPU of its own")]
)
def test_the_benchmark_refuses_a_launch_that_cannot_work(monkeypatch, capsys, flags, message):
    pretend_torchrun(monkeypatch, 4)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    assert bench.main(flags.split()) == 2
    assert message in capsys.readouterr().err


@pytest.fixture(scope="module")
def nccl(tmp_path_factory):
    store = f"file://{tmp_path_factory.mktemp('nccl')}/store"
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("NCCL_SOCKET_IFNAME", "lo")
        card = torch.device("cuda", torch.cuda.current_device())
        distributed.init_process_group("nccl", store, world_size=1, rank=0, device_id=card)
        yield
        distributed.destroy_process_group()


@pytest.mark.hopper
@pytest.mark.filterwarnings("ignore:Synchronization debug mode is a prototype")
@pytest.mark.parametrize("mode", MODES)
def test_on_nccl_with_one_rank(nccl, mode):
    case = RandomBlock("cuda", DEEPSEEK, "dense")
    block, x = case.block(ParallelMoE(case.routed.layer(), mode)), case.tokens(14)
    assert (distributed.get_backend(), block.experts.layer.backend) == ("nccl", "cutedsl")
    reference.assert_matches(block(x), case.expected(x))
    assert block(x[:0]).shape == (0, 256)
    torch.cuda.set_sync_debug_mode("error")
    try:
        out = block(x, token_counts=[14])
    finally:
        torch.cuda.set_sync_debug_mode("default")
    reference.assert_matches(out, case.expected(x))


@pytest.mark.hopper
@pytest.mark.parametrize("mode", ["DEP", "TEP"])
def test_nccl_in_a_graph(nccl, mode):
    whole, inputs, outs = ParallelMoE(uniform("cuda"), mode), uniform_inputs("cuda", 14), []
    assert_all(whole(*inputs), 54)
    graph = capture(lambda: outs.append(whole(*inputs, token_counts=[14])))
    try:
        inputs[1][:, 1] = 7
        graph.replay()
        assert_all(outs[0], 162)
    finally:
        # NCCL does not shut down while a graph holds one of its collectives.
        graph.reset()


@pytest.mark.hopper
@pytest.mark.parametrize("mode", ["DEP", "TEP"])
def test_shared_experts_beside_nccl_in_a_graph(nccl, mode):
    case, outs = RandomBlock("cuda", DEEPSEEK, "dense"), []
    block, x = case.block(ParallelMoE(case.routed.layer(), mode)), case.tokens(14)
    block(x)
    graph = capture(lambda: outs.append(block(x, token_counts=[14])))
    try:
        x.copy_(case.tokens(14))
        graph.replay()
        reference.assert_matches(outs[0], case.expected(x))
    finally:
        graph.reset()


@pytest.mark.hopper
@pytest.mark.parametrize(
    ("launched", "precision"), [(False, "w4a16"), (True, "w4a16"), (True, "w4a4")]
)
def test_the_benchmark_times_the_block_and_nccl(nccl, monkeypatch, tmp_path, launched, precision):
    if launched:
        pretend_torchrun(monkeypatch, 1)
    sizes = "--hidden_size 256 --intermediate_size 128 --num_experts 8 --top_k 2 --num_tokens 14"
    flags = f"--model kimi_k2 {sizes} --block --compare default --iters 3 -o {tmp_path}/out.json"
    assert bench.main([*flags.split(), "--precision", precision]) == 0
    document = json.loads((tmp_path / "out.json").read_text())
    (row,) = document["results"]
    assert (row["backend"], row["router_backend"]) == ("cutedsl", "cutedsl")
    assert row["block_us"] > 0 and 0 < row["block_error"] < 0.006
    assert document["environment"]["collectives"] == ("nccl" if launched else None)
    assert all(row[phase] > 0 if launched else row[phase] is None for phase in PHASES)
