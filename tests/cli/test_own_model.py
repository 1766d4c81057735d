"""`--model` with a config gives the layers that loading or serving that model would."""

import argparse
import json
import re
from unittest import mock

import pytest
import torch

from autotune import Device
from bench_moe import cli as bench
from moe_gemm import FusedMoE, StepSwiGLU, SwiGLU
from moe_gemm.cli import deployment
from moe_gemm.cli.flags import add_workload_flags, read_workloads
from moe_gemm.cli.main import main
from moe_gemm.formats.registry import FORMATS
from moe_gemm.integrations.serving.fine_blocks import FineBlocks
from moe_gemm.ops.presets import MODELS
from moe_gemm.ops.sharding import engine_shards
from moe_gemm.settings import read_settings
from moe_gemm.tuning.planner import Planner
from tests.checkpoint.folders import EXPORTS

DEEPSEEK = {
    "model_type": "deepseek_v3",
    "num_hidden_layers": 61,
    "first_k_dense_replace": 3,
    "hidden_size": 7168,
    "intermediate_size": 18432,
    "moe_intermediate_size": 2048,
    "n_routed_experts": 256,
    "n_shared_experts": 1,
    "num_experts_per_tok": 8,
    "n_group": 8,
    "topk_group": 4,
    "routed_scaling_factor": 2.5,
    "hidden_act": "silu",
}
FP8 = {"quant_method": "fp8", "weight_block_size": [128, 128]}
INT4 = {"type": "int", "num_bits": 4, "strategy": "group", "group_size": 32, "symmetric": True}
KIMI = {
    "config_groups": {"group_0": {"targets": ["Linear"], "weights": INT4}},
    "ignore": ["lm_head", "re:.*shared_experts.*", r"re:.*mlp\.(gate|up|down)_proj.*"],
}


def workloads(model, flags="", arch="sm_90"):
    add_workload_flags(parser := argparse.ArgumentParser())
    return read_workloads(parser.parse_args(["--model", str(model), *flags.split()]), arch)


@pytest.fixture
def config(tmp_path):
    def write(stated=None, **changes):
        values = DEEPSEEK | {"quantization_config": stated} | changes
        (tmp_path / "config.json").write_text(json.dumps(values))
        return tmp_path / "config.json"

    return write


@pytest.mark.parametrize("name", sorted(path.name for path in EXPORTS.iterdir() if path.is_dir()))
def test_a_real_exports_config_gives_the_keys_of_its_loaded_layer(name, capsys):
    folder = EXPORTS / name
    assert main(["explain", "--model", str(folder), "--num_tokens", "8", "--json"]) == 0
    (workload,) = workloads(folder / "config.json", arch="cpu")
    layer = FusedMoE.from_checkpoint(folder, 0, device="cpu")
    report = layer.explain(8, 2, getattr(torch, workload.dtype))
    planner = Planner(read_settings(), Device.of(torch.device("cpu")))
    assert planner.explain(deployment.problems(workload)[0], 8) == report
    assert "layer" in json.loads(capsys.readouterr().out)


def test_a_config_gives_what_its_preset_has(config):
    (workload,) = workloads(config(FP8))
    assert workload.model == MODELS["deepseek_v3"]
    assert (workload.weights, workload.precision, workload.dtype) == ("fp8", "w8a8", "bfloat16")


@pytest.mark.parametrize(
    ("stated", "flags", "expected"),
    [
        (None, "", "bf16 bf16"),
        (None, "--weights fp12", "fp12 w12a16"),
        (None, "--weights nvfp4", "nvfp4 w4a16"),
        (KIMI, "", "int4 w4a16"),
        ({"quant_method": "awq", "bits": 4, "group_size": 128}, "", "int4_g128_zp_f16 w4a16"),
        ({"quant_algo": "NVFP4"}, "", "nvfp4 w4a4"),
        ({"quant_algo": "NVFP4"}, "--precision w4a8", "nvfp4 w4a8"),
        ({"quant_algo": "W4A16_NVFP4"}, "", "nvfp4 w4a16"),
        ({"quant_algo": "NVFP4", "exclude_modules": ["*.mlp.experts*"]}, "", "bf16 bf16"),
        (FP8 | {"activation_scheme": None}, "", "fp8 w8a16"),
        (FP8 | {"moe_quant_algo": "NVFP4"}, "", "nvfp4 w4a4"),
        ({"quant_method": "bitsandbytes"}, "--weights mxfp4", "mxfp4 w4a16"),
    ],
)
def test_the_format_and_the_precision_on_blackwell(config, stated, flags, expected):
    (workload,) = workloads(config(stated), flags, "sm_100")
    assert f"{workload.weights} {workload.precision}" == expected


def test_each_kind_of_layer_is_a_workload_and_dense_layers_are_none(config):
    algorithms = {n: "FP8" if n == 60 else "NVFP4" for n in range(3, 61)}
    layers = {f"model.layers.{n}.mlp.experts": {"quant_algo": a} for n, a in algorithms.items()}
    stated = {"quant_algo": "MIXED_PRECISION", "quantized_layers": layers}
    found = workloads(config(stated, swiglu_limits=[0] * 58 + [7, 7, 0]))
    assert [(each.weights, each.model.activation) for each in found] == [
        ("nvfp4", SwiGLU()),
        ("nvfp4", StepSwiGLU(7)),
        ("fp8_tensor", SwiGLU()),
    ]


@pytest.mark.parametrize(
    ("stated", "changes", "flags", "shapes"),
    [
        (FP8, {}, "EP 8", {(2048, 256, 32, 8)}),
        (FP8, {}, "TP 8", {(256, 256, 256, 8), (256, 257, 257, 9)}),
        (FP8, {"moe_intermediate_size": 1536, "n_shared_experts": 0}, "TP 8", {(192, 256, 256, 8)}),
        (
            FP8,
            {"moe_intermediate_size": 768, "n_shared_experts": 0},
            "TP 8",
            {(128, 256, 256, 8), (96, 256, 256, 8)},
        ),
        (
            {"quant_method": "mxfp4"},
            {"moe_intermediate_size": 2880, "n_shared_experts": 0},
            "TP 4",
            {(736, 256, 256, 8), (768, 256, 256, 8)},
        ),
    ],
)
def test_the_shapes_are_those_of_the_engines(config, stated, changes, flags, shapes):
    flags = "--parallel_mode {} --world_size {}".format(*flags.split())
    (workload,) = workloads(config(stated, **changes), flags)
    problems = deployment.problems(workload)
    assert {(p.intermediate, p.num_experts, p.local_experts, p.top_k) for p in problems} == shapes


def test_a_preset_is_tuned_for_the_loader_and_for_the_engines(monkeypatch):
    monkeypatch.setattr("autotune.offline.commands.run_tune", run := mock.Mock(return_value=0))
    flags = "--model qwen3_235b --weights fp8 --parallel_mode TP --world_size 8 --num_tokens 1"
    assert main(["tune", *flags.split()]) == 0
    sizes = re.findall(r"intermediate\W+(\d+)", str(run.call_args.args[2]))
    assert sizes == ["256", "128", "192"]


def test_an_fp8_shard_is_padded_where_the_plug_in_pads_it():
    for shard in (size for size in range(32, 1024, 32) if size % 128):
        (channels, _), *_ = engine_shards(4 * shard, 4, FORMATS["fp8"])
        assert (channels == shard) == (FineBlocks.of_shard(32, shard, 0) is not None)


@pytest.mark.parametrize(("word", "mode"), [("tp", "TTP"), ("EP", "TEP")])
def test_the_engines_words_for_the_modes(word, mode):
    flags = "--world_size 4 --parallel_mode "
    assert workloads("qwen3_30b", flags + word) == workloads("qwen3_30b", flags + mode)


def test_the_benchmark_takes_a_config(config, tmp_path):
    flags = ["--parallel_mode", "TP", "--world_size", "2", "--num_tokens", "2", "--iters", "1"]
    out = tmp_path / "out.json"
    assert bench.main(["--model", str(config(KIMI)), *flags, "-o", str(out)]) == 0
    assert '"weights": "int4"' in out.read_text()


def test_of_a_name_on_the_hub_only_configs_are_downloaded(config, monkeypatch):
    hub = pytest.importorskip("huggingface_hub")
    download = mock.Mock(return_value=str(config(FP8).parent))
    monkeypatch.setattr(hub, "snapshot_download", download)
    assert workloads("someone/model")[0].weights == "fp8"
    assert all(name.endswith("config.json") for name in download.call_args.kwargs["allow_patterns"])


@pytest.mark.parametrize(
    ("stated", "changes", "message"),
    [
        (None, {"n_routed_experts": None}, "dense model's. Pass --num_experts"),
        (None, {"hidden_size": "7168"}, "hidden_size must be a whole number"),
        (None, {"hidden_size": 10**30}, "hidden_size must be a whole number"),
        (None, {"model_type": "new", "hidden_act": None}, "Pass --activation"),
        (None, {"first_k_dense_replace": 61}, "none of its layers routed experts"),
        ({"quant_method": "gptq", "bits": 8, "group_size": 128}, {}, "gptq, 8-bit int.* --weights"),
        ({"quant_method": "gptq", "bits": 4, "desc_act": True, "group_size": 32}, {}, "act-order"),
        ({"quant_method": "bitsandbytes"}, {}, r"\(bitsandbytes\). Pass --weights"),
        (KIMI | {"ignore": ["re:("]}, {}, r"re:\( is no pattern"),
    ],
)
def test_a_config_that_does_not_tell_is_refused(config, stated, changes, message):
    with pytest.raises(ValueError, match=f"config.json.*{message}"):
        workloads(config(stated, **changes))


@pytest.mark.parametrize(
    ("model", "message"),
    [
        ("deepseek_r2", "one of the presets deepseek_r1"),
        ("nowhere/config.json", "does not exist"),
        (EXPORTS, "config.json does not exist"),
        (EXPORTS / "qwen3_awq" / "model.safetensors", "neither a folder nor a .json file"),
    ],
)
def test_what_is_no_model_is_refused(capsys, model, message):
    assert main(["explain", "--model", str(model)])
    assert message in capsys.readouterr().err
