"""A peer runs in a process of its own, and whatever befalls it costs only its column."""

import json
import time
from pathlib import Path

import pytest
import torch

from autotune import Device
from autotune.support.supervisor import Worker
from bench_moe import cli as bench
from bench_moe import roofline
from bench_moe.peers import PEERS, peers_for, why_left_out
from bench_moe.roofline import Roofline
from moe_gemm import SwiGLU
from moe_gemm.ops.moe import Problem
from tests.bench.runs import SMALL, cells


def problem(weights, precision):
    return Problem(256, 256, 8, 8, 2, "bfloat16", SwiGLU(), precision, weights=weights)


@pytest.mark.parametrize(
    ("arch", "weights", "precision", "names"),
    [
        ("sm_100", "nvfp4", "w4a4", "humming fi_trtllm fi_cutedsl fi_cutlass torch"),
        ("sm_121", "nvfp4", "w4a4", "humming fi_b12x fi_cutlass torch"),
        ("sm_90", "nvfp4", "w4a16", "humming fi_frost torch"),
        ("sm_90", "fp8", "w8a8", "humming deepgemm vllm fi_cutlass fi_colonels torch"),
        ("sm_90", "int4", "w4a16", "humming vllm fi_frost torch"),
        ("sm_90", "fp12", "w12a16", "vllm ogs fi_cutlass fi_sm90 fi_colonels torch"),
    ],
)
def test_all_peers_are_those_of_the_format_and_the_card(arch, weights, precision, names):
    assert peers_for(problem(weights, precision), Device(arch, "card", 100)) == names.split()


def test_a_peer_that_is_left_out_says_why(monkeypatch):
    monkeypatch.setattr("importlib.util.find_spec", lambda name: name == "vllm")
    hopper, w4a4 = Device("sm_90", "card", 100), problem("nvfp4", "w4a4")
    assert why_left_out("humming", w4a4, hopper) == "it needs pip install humming-kernels"
    assert why_left_out("fi_trtllm", w4a4, hopper).endswith("on sm_10x only")
    assert why_left_out("deepgemm", w4a4, hopper).endswith("--weights fp8 only")
    assert why_left_out("vllm", problem("fp8", "w8a16"), hopper).endswith("as w8a8 only")


@pytest.mark.parametrize("flags", ["--precision w4a4", "--weights fp12 --world_size 2 --block"])
def test_a_peer_is_checked_on_our_weights_and_routing(forked_workers, tmp_path, flags):
    path = tmp_path / "out.json"
    assert (
        bench.main(f"{SMALL} --iters 7 --num_tokens 9 --peers torch -o {path} {flags}".split()) == 0
    )
    ours, theirs = json.loads(path.read_text())["results"]
    assert (theirs["backend"], len(theirs["ranks"])) == ("torch", len(ours["ranks"]))
    assert all(0 < rank["error"] < 0.02 for rank in theirs["ranks"])
    assert [worker.returncode is not None for worker in forked_workers] == [True]


def run_beside_a_bad_peer(monkeypatch, path, kind, cause, flags=""):
    monkeypatch.setitem(PEERS, "bad", PEERS["torch"]._replace(path=f"tests.bench.runs:{kind}"))
    with pytest.warns(UserWarning, match=f"bad at .*{cause}"):
        flags = f"{SMALL} --num_tokens 3 5 7 --peers bad,torch -o {path} {flags}"
        assert bench.main(flags.split()) == 0
    good = [(tokens, arm) for tokens in (3, 5, 7) for arm in ("autotune", "torch")]
    assert [cell for cell in cells(path) if cell[1] != "bad"] == good
    return [tokens for tokens, arm in cells(path) if arm == "bad"]


@pytest.mark.parametrize(
    ("kind", "cause", "kept"),
    [
        ("Unbuildable", "ninja: build stopped", []),
        ("Wrong", "wrong result", [3, 7]),
        ("Crashing", r"crashed \(exit status 3\)", [3]),
        ("Sticky", "IndexError", [3]),
        ("Hanging", "--peer_timeout", [3]),
    ],
)
def test_a_bad_peer_costs_only_its_column(forked_workers, monkeypatch, tmp_path, kind, cause, kept):
    flags = "--peer_timeout 3" * (kind == "Hanging")
    assert run_beside_a_bad_peer(monkeypatch, tmp_path / "out.json", kind, cause, flags) == kept


@pytest.mark.hopper
def test_a_peers_sticky_cuda_error_costs_only_its_column(monkeypatch, tmp_path):
    flags = "--hidden_size 256 --intermediate_size 128"
    assert run_beside_a_bad_peer(monkeypatch, tmp_path / "out.json", "Sticky", "CUDA", flags) == [3]


def test_a_worker_that_is_closed_takes_its_compilers_with_it(tmp_path, monkeypatch):
    starter = "import subprocess\ndef serve(pipe):\n    "
    starter += "pipe.send(subprocess.Popen(['sleep', '60']).pid)\n    pipe.recv()\n"
    (tmp_path / "starter.py").write_text(starter)
    monkeypatch.syspath_prepend(tmp_path)
    with Worker("starter:serve") as worker:
        status = Path(f"/proc/{worker.receive(30)}/status")
    deadline = time.monotonic() + 10
    while status.exists() and "zombie" not in status.read_text():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def test_the_roofline_of_w4a4_is_the_fp4_rate():
    limits = Roofline(3, 8, bf16_tflops=1500, fp4_tflops=6000)
    assert limits.us(flops=6e12, weight_bytes=8e8) == 1000
    assert str(limits).endswith("6000 TFLOP/s in FP4")


def test_the_fp4_product_is_one_that_torch_accepts():
    a = torch.empty(256, 512, dtype=torch.bfloat16, device="meta")
    assert roofline.fp4_product(a, a)().shape == (256, 256)
