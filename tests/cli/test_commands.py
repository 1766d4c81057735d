import argparse
import json

import pytest
import torch

from moe_gemm.cli import main as cli
from moe_gemm.cli.flags import add_workload_flags, read_workload
from moe_gemm.modules.router import Router
from moe_gemm.ops import synthetic
from moe_gemm.ops.presets import MODELS
from moe_gemm.ops.reference import count_local


@pytest.fixture(autouse=True)
def no_gpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)


def workload(flags):
    parser = argparse.ArgumentParser()
    add_workload_flags(parser)
    return read_workload(parser.parse_args(flags.split()))


def test_explain_as_json(capsys, monkeypatch):
    monkeypatch.setenv("TRTLLM_CUTEDSL_FC2_N_TILE_SIZE", "128")
    flags = "explain --model deepseek_r1 --parallel-mode DEP --world_size 4 --num-tokens 3000"
    assert cli.main([*flags.split(), "--device", "H200", "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert list(report) == ["layer", "fc1", "fc2"]
    fc2 = report["fc2"]
    assert all(text in fc2["key"] for text in ("H200", "local_experts=64", "tokens=4096"))
    assert (fc2["choice"]["n_tile"], fc2["source"]) == (128, "default")
    assert {tactic["token_tile"] for tactic in fc2["candidates"]} >= {8, 256}
    assert all(tactic["reason"] for tactic in fc2["rejected"])


@pytest.mark.parametrize("name", MODELS)
def test_explain_every_preset(capsys, name):
    assert (
        cli.main(["explain", "--model", name, "--arch", "sm_90", "--num_tokens", "1", "999"]) == 0
    )
    source = "shipped" if name == "qwen3_30b" else "default"
    assert capsys.readouterr().out.count(f"source: {source}") == 6


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--device Voodoo", "--device must name"),
        ("--arch sm_42", "--arch must be"),
        ("--hidden_size 64", "also needs --intermediate_size"),
        ("--model qwen3_30b --hidden_size 100", "multiple of 16"),
        ("--model mixtral_8x7b --world_size 16", "only 8 experts"),
        ("--model mixtral_8x7b --top_k 9", "--top_k"),
    ],
)
def test_bad_flags_get_a_message(capsys, flags, message):
    assert cli.main(["explain", *flags.split()]) == 2
    assert message in capsys.readouterr().err


def test_ranks_share_out_experts_or_channels():
    shares = workload("--model qwen1.5_moe --parallel_mode TEP --world_size 8").shares()
    assert [share.problem.local_experts for share in shares] == [8] * 4 + [7] * 4
    assert [share.expert_offset for share in shares] == [0, 8, 16, 24, 32, 39, 46, 53]
    shares = workload("--model gpt_oss_120b --parallel_mode ttp --world_size 8").shares()
    assert [(s.rank, s.problem.intermediate) for s in shares] == [(0, 368), (4, 352)]


@pytest.mark.parametrize("routing", synthetic.ROUTINGS)
def test_routings(routing):
    ids = synthetic.route(routing, 2048, 64, 4, seed=1)
    assert torch.equal(ids, synthetic.route(routing, 2048, 64, 4, seed=1))
    assert (ids.sort().values.diff() > 0).all()
    hottest = ids.flatten().bincount().max() / 128
    low, high = {"balanced": (1, 1), "random": (1.05, 1.5), "skewed": (3, 16)}[routing]
    assert low <= hottest <= high


def test_tuning_routing_gives_even_one_token_a_local_expert():
    for seed in range(20):
        ids = synthetic.busiest_rank_ids(1, 250, 8, 2, seed)
        assert count_local(ids, 8)[0] >= 1


def test_the_gpt_oss_preset_has_the_keys_of_a_layer_with_biases(capsys):
    assert cli.main(["explain", "--model", "gpt_oss_120b", "--num_tokens", "4", "--json"]) == 0
    assert all(
        "biased=true" in part["key"] for part in json.loads(capsys.readouterr().out).values()
    )


@pytest.mark.parametrize("name", MODELS)
def test_every_presets_router_fits_its_model(name):
    model = MODELS[name]
    weight = torch.randn(model.num_experts, 16)
    ids, _ = Router(weight, model.top_k, **vars(model.router))(torch.ones(1, 16))
    assert len(ids.unique()) == model.top_k


@pytest.mark.parametrize(
    ("flags", "arch", "device"),
    [
        (["--device", "A100"], "sm_80", "A100-SXM4-80GB"),
        (["--device", "a100 40gb"], "sm_80", "A100-SXM4-40GB"),
        (["--device", "H20"], "sm_90", "H20,"),
        (["--device", "h100-pcie"], "sm_90", "H100 PCIe"),
        (["--arch", "sm_121"], "sm_121", "GB10"),
        *((["--arch", text], "sm_100", "B200") for text in ("sm_100a", "SM100", "100", "10.0")),
    ],
)
def test_a_card_is_named_as_people_name_it(capsys, monkeypatch, flags, arch, device):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    assert cli.main(["explain", "--num_tokens", "4", "--json", *flags]) == 0
    key = json.loads(capsys.readouterr().out)["layer"]["key"]
    assert f"arch={arch}," in key and device in key
