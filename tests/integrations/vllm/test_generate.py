"""The real vLLM on the CPU, through `LLM.generate`, against `load_pretrained`."""

import pytest
import torch

from moe_gemm import FusedMoE
from tests.support.cases import run_python
from tests.support.vllm.models import EXPORTS, NEW_TOKENS, Variant, expected_tokens
from tests.support.vllm.server import generate, on_workers, run_batched, start

MODELOPT = EXPORTS / "qwen3_modelopt"


def assert_serves(server, folder, summary, precision="auto", **options):
    expected = expected_tokens(folder, precision=precision)
    server.call(start, folder, **options)
    assert server.take_log().count(summary) == options.get("tensor_parallel_size", 1)
    assert server.call(generate, expected.prompts, NEW_TOKENS) == expected.tokens


@pytest.mark.parametrize("name", ["qwen3_modelopt", "qwen3_llm_compressor"])
def test_nvfp4_exports(server, name):
    summary = (
        "moe-gemm runs 2 of 2 MoE layers (2 nvfp4 as w4a16 on the torch backend); "
        "0 of 6 batch sizes are tuned."
    )
    assert_serves(server, EXPORTS / name, summary)


@pytest.mark.parametrize(
    ("name", "taken"),
    [
        ("qwen3_fp8_transformers", "fp8 as w8a8"),
        ("qwen3_fp8_llm_compressor", "fp8 as w8a8"),
        ("qwen3_fp8_channel_llm_compressor", "fp8_channel as w8a8"),
        ("qwen3_fp8_tensor_llm_compressor", "fp8_tensor as w8a8"),
        ("qwen3_fp8_tensor_modelopt", "fp8_tensor as w8a8"),
        ("qwen3_mxfp4_llm_compressor", "mxfp4 as w4a16"),
    ],
)
def test_other_formats(server, tmp_path, name, taken):
    folder = Variant(name).dequantize_attention().save(tmp_path / "model")
    assert_serves(server, folder, f"(1 {taken} on")


@pytest.mark.parametrize("precision", ["w4a16", "w4a8"])
def test_gpt_oss_with_biases_and_alternating_rows(server, monkeypatch, precision):
    monkeypatch.setenv("MOE_GEMM_PRECISION", precision)
    assert_serves(server, EXPORTS / "gpt_oss_mxfp4", f"(1 mxfp4 as {precision} on", precision)


@pytest.mark.parametrize("name", ["qwen3_modelopt", "qwen3_llm_compressor"])
def test_w4a4_reads_the_calibrated_scales(server, monkeypatch, name):
    monkeypatch.setenv("MOE_GEMM_PRECISION", "w4a4")
    server.call(start, EXPORTS / name)
    assert "(2 nvfp4 as w4a4 on" in server.take_log()
    x, ids = torch.randn(8, 64).bfloat16(), torch.arange(16).view(8, 2) % 4
    layer = FusedMoE.from_checkpoint(EXPORTS / name, 0, device="cpu", precision="w4a4")
    (served,) = server.call(on_workers, "run_first_layer", x=x.tolist(), ids=ids.tolist())
    assert served == layer(x, ids, torch.ones(8, 2)).tolist()


def test_mixed_precision_layer_by_layer(server, tmp_path, monkeypatch):
    variant = Variant("qwen3_modelopt").dequantize_nvfp4("model.layers.1.mlp")
    expected = expected_tokens(variant.save(tmp_path / "reference"))
    stems = (name.rpartition(".")[0] for name in variant.tensors if "weight_scale_2" in name)
    variant.config["quantization_config"] = {
        "quant_method": "modelopt",
        "quant_algo": "MIXED_PRECISION",
        "quantized_layers": {stem: {"quant_algo": "NVFP4", "group_size": 16} for stem in stems},
    }
    monkeypatch.setenv("MOE_GEMM_PRECISION", "w4a16")
    server.call(start, variant.save(tmp_path / "model"))
    assert "(1 nvfp4 as w4a16 on the torch backend, 1 bf16 as bf16 on" in server.take_log()
    assert server.call(generate, expected.prompts, NEW_TOKENS) == expected.tokens


def test_the_batched_format(server):
    expected = expected_tokens(MODELOPT)
    assert server.call(run_batched, MODELOPT, expected.prompts, NEW_TOKENS) == expected.tokens
    # Four experts of 32 rows each.
    assert "0 of 8 batch sizes" in server.take_log()


@pytest.fixture
def swapped(tmp_path):
    return Variant("qwen3_modelopt").swap_experts(0, 3).save(tmp_path / "swapped")


def assert_changes_in_place(server, expected, method, **arguments):
    assert server.call(generate, expected.prompts, NEW_TOKENS) != expected.tokens
    addresses = server.call(on_workers, "expert_addresses")
    server.call(on_workers, method, **arguments)
    assert server.call(generate, expected.prompts, NEW_TOKENS) == expected.tokens
    assert server.call(on_workers, "expert_addresses") == addresses


def test_reload(server, swapped):
    server.call(start, MODELOPT)
    for folder in (swapped, MODELOPT):
        expected = expected_tokens(folder)
        assert_changes_in_place(server, expected, "reload_weights", weights_path=str(folder))


def test_experts_move_through_the_tensors_that_the_balancer_lists(server, swapped):
    server.call(start, MODELOPT)
    assert_changes_in_place(server, expected_tokens(swapped), "swap_experts", first=0, second=3)


def test_dummy_weights(server):
    server.call(start, EXPORTS / "qwen3_llm_compressor", load_format="dummy")
    assert "runs 2 of 2 MoE layers" in server.take_log()


def test_record_tune_and_serve_strictly(server, tmp_path, monkeypatch):
    expected = expected_tokens(MODELOPT)
    recorded, table = tmp_path / "recorded", tmp_path / "table.csv"
    monkeypatch.setenv("MOE_GEMM_RECORD_DIR", str(recorded))
    monkeypatch.setenv("MOE_GEMM_FC2_N_TILE", "128")
    server.call(start, MODELOPT)
    assert "MOE_GEMM_FC2_N_TILE=128 is valid, but unused" in server.take_log()
    run_python("-m", "moe_gemm", "tune", recorded, "-o", table)
    monkeypatch.setenv("MOE_GEMM_TABLES", str(table))
    monkeypatch.setenv("MOE_GEMM_STRICT", "1")
    server.call(start, MODELOPT)
    assert "6 of 6 batch sizes are tuned" in server.take_log()
    assert server.call(generate, expected.prompts, NEW_TOKENS) == expected.tokens
