import json
import signal

import pytest
import torch

from bench_moe import cli as bench
from bench_moe.sweep import Sweep
from moe_gemm import record_expert_counts
from moe_gemm.backends.torch import moe as torch_backend
from moe_gemm.modules.router import Router
from tests.bench.runs import SMALL


def test_without_a_gpu_the_benchmark_runs_a_small_model_and_says_so(capsys, tmp_path):
    flags = (
        "--model deepseek_r1 --parallel_mode DEP --world_size 4 --phase decode prefill --iters 1"
    )
    assert bench.main([*flags.split(), "-o", str(tmp_path / "out.json")]) == 0
    text = capsys.readouterr().out
    assert all(s in text for s in ("No GPU", "scaled down", "Communication is left out"))
    document = json.loads((tmp_path / "out.json").read_text())
    assert document["environment"]["device"]["arch"] == "cpu"
    assert [row["num_tokens"] for row in document["results"]] == [4, 16, 64, 256, 1024]
    for row in document["results"]:
        assert row["backend"] == "torch"
        assert 0 < row["error"] < 0.006
        assert row["layer_us"] == max(rank["layer_us"] for rank in row["ranks"])
        assert sum(rank["local_rows"] for rank in row["ranks"]) == 8 * row["num_tokens"]


@pytest.mark.filterwarnings("ignore:.*unused")
@pytest.mark.parametrize(
    "flags",
    [
        "--parallel_mode DTP --world_size 2 --routing skewed --dtype fp16",
        "--parallel_mode TEP --world_size 6 --routing balanced --activation relu2",
        "--precision w4a4 --compare autotune,default,n128,n256",
    ],
)
def test_benchmark_options(capsys, flags):
    assert bench.main(f"{SMALL} --num_tokens 1 20 {flags}".split()) == 0
    assert capsys.readouterr().out.count("geometric mean") == (4 if "compare" in flags else 1)


def test_the_benchmark_replays_recorded_counts(capsys, tmp_path, monkeypatch):
    monkeypatch.setenv("MOE_GEMM_RECORD_DIR", str(tmp_path / "recorded"))
    record_expert_counts(torch.tensor([[5, 6]] * 8), num_experts=8)
    monkeypatch.delenv("MOE_GEMM_RECORD_DIR")
    sizes = "--hidden_size 32 --intermediate_size 16 --num_experts 8 --top_k 2 --world_size 2"
    flags = f"{sizes} --expert_counts {tmp_path}/recorded --iters 1 -q -o {tmp_path}/out.json"
    assert bench.main(f"{flags} --num_tokens 7".split()) == 0
    assert "recorded routing" in capsys.readouterr().out
    (row,) = json.loads((tmp_path / "out.json").read_text())["results"]
    assert (row["rank"], row["local_rows"], row["active_experts"]) == (1, 14, 2)
    assert bench.main(f"{flags} --num_tokens 7 64".split()) == 2
    assert "about 64 tokens. It has E 8, k 2 at 8 tokens" in capsys.readouterr().err


@pytest.mark.parametrize(
    "flags",
    [
        "--model deepseek_r1 --world_size 2",
        "--model nemotron3_nano --parallel_mode TTP --world_size 2 --dtype fp16",
        "--model qwen3_30b --precision w4a4",
        "--model gpt_oss_120b",
    ],
)
def test_the_benchmark_times_the_block(capsys, tmp_path, flags):
    flags = f"{flags} --block --num_tokens 1 20 --iters 1 -q -o {tmp_path}/out.json"
    assert bench.main(flags.split()) == 0
    assert "block us" in capsys.readouterr().out
    for row in json.loads((tmp_path / "out.json").read_text())["results"]:
        assert row["block_us"] > 0 and 0 < row["block_error"] < 0.006
        assert (row["router_backend"], row["dispatch_us"]) == ("torch", None)


def test_the_benchmark_notices_a_wrong_router(capsys, monkeypatch):
    forward = Router.forward

    def mispaired(self, x):
        ids, weights = forward(self, x)
        return ids, weights.flip(1)

    monkeypatch.setattr(Router, "forward", mispaired)
    assert bench.main(f"{SMALL} --num_tokens 20 --block".split()) == 1
    assert "wrong result" in capsys.readouterr().err


def test_a_peer_that_cannot_run_is_named_and_the_plot_is_drawn(tmp_path):
    with pytest.warns(UserWarning, match="peer humming is left out: it needs a GPU"):
        flags = f"{SMALL} --num_tokens 20 1 --peers humming --plot {tmp_path}/out.svg"
        assert bench.main(flags.split()) == 0
    assert "moe-gemm, autotune" in (tmp_path / "out.svg").read_text()


@pytest.mark.parametrize(
    ("flags", "precision"),
    [
        ("--weights mxfp4", "w4a16"),
        ("--weights mxfp4 --precision w4a8", "w4a8"),
        ("--precision w4a8", "w4a8"),
        ("--weights fp8 --parallel_mode DTP --world_size 3", "w8a8"),
        ("--weights fp8_channel --precision w8a16", "w8a16"),
        ("--weights fp8_tensor --block", "w8a8"),
        ("--weights bf16", "bf16"),
        ("--weights int4_g128_zp_f16 --parallel_mode TTP --world_size 2", "w4a16"),
        ("--weights fp12 --block", "w12a16"),
    ],
)
def test_the_benchmark_takes_every_format(tmp_path, flags, precision):
    flags = f"--model qwen3_30b {flags} --num_tokens 3 --iters 1 -q -o {tmp_path}/out.json"
    assert bench.main(flags.split()) == 0
    document = json.loads((tmp_path / "out.json").read_text())
    assert document["workload"]["precision"] == precision
    assert 0 < document["results"][0]["error"] < 0.006


def test_the_benchmark_prints_no_time_for_a_wrong_result(capsys, monkeypatch):
    run = torch_backend.Loop.launch

    def run_wrongly(self, call, device_index):
        run(self, call._replace(weights=call.weights * 1.01), device_index)

    monkeypatch.setattr(torch_backend.Loop, "launch", run_wrongly)
    assert bench.main(f"{SMALL} --num_tokens 20".split()) == 1
    captured = capsys.readouterr()
    assert "wrong result" in captured.err
    assert "layer us" not in captured.out


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--num_experts 1000000000", "does not fit"),
        ("-o absent/out.json", "--output_file"),
        ("--block --routing skewed", "cannot take --routing skewed"),
        ("--block --model deepseek_r1", "share the 6 experts out evenly"),
        ("--plot out.doc", "--plot must end in"),
        ("--report folder --plot out.png", "no --plot"),
    ],
)
def test_the_benchmark_refuses_early(capsys, flags, message):
    assert bench.main(f"{SMALL} {flags}".split()) == 2
    assert message in capsys.readouterr().err


def test_progress_goes_to_standard_error_unless_it_is_turned_off(capsys):
    assert bench.main(f"{SMALL} --num_tokens 1 2".split()) == 0
    assert capsys.readouterr().err == ""
    assert bench.main(f"{SMALL.removesuffix('-q')} --num_tokens 1 2".split()) == 0
    lines = capsys.readouterr().err.splitlines()
    assert (lines[0], lines[-1]) == ("building the weights of rank 0", "timing rank 0 [2/2]")


def test_ctrl_c_ends_the_benchmark_with_one_line(capsys, monkeypatch):
    # A background job ignores the signal itself.
    monkeypatch.setattr(Sweep, "run", lambda _: signal.default_int_handler(signal.SIGINT, None))
    assert bench.main(SMALL.split()) == 130
    assert capsys.readouterr().err == "bench_moe: interrupted.\n"
