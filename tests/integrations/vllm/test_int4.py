"""INT4 checkpoints that the real tools exported, through vLLM's own loaders."""

import pytest
import torch

from tests.support.vllm.models import Variant, layer_output, relative_error, routed_tokens
from tests.support.vllm.ranks import configured, load_experts, on_ranks, run_experts

X, IDS = routed_tokens(16, 128)
IDS %= 2


def widened(name, folder):
    """For a hidden size of 64, vLLM takes another loader than the one for Marlin's shapes."""
    variant = Variant(name)
    variant.config |= {"hidden_size": 128, "moe_intermediate_size": 128, "num_attention_heads": 2}
    # Of GPTQ, vLLM loads only the symmetric kind, whose zero points of 8 are stored as 7.
    if is_gptq := "sym" in variant.config["quantization_config"]:
        variant.config["quantization_config"]["sym"] = True
    for key, tensor in variant.tensors.items():
        if is_gptq and key.endswith("qzeros"):
            tensor.fill_(0x77777777)
        if ".experts." in key and tensor.ndim == 2:
            rows = torch.cat([tensor, tensor.flip(0)])
            variant.tensors[key] = torch.cat([rows, rows.flip(1)], 1)
        elif key.endswith("weight_shape"):
            tensor *= 2
    variant.tensors = {k: v for k, v in variant.tensors.items() if not k.endswith("g_idx")}
    return variant.save(folder)


def run_and_save(folder, **options):
    with configured(folder, **options) as config:
        module = load_experts(config, folder).routed_experts
        loaded = {name: value.clone() for name, value in module.state_dict().items()}
        module.quant_method.process_weights_after_loading(module)
        torch.testing.assert_close(dict(module.state_dict()), loaded, rtol=0, atol=0)
        return run_experts(module, X, IDS)


@pytest.mark.parametrize(
    ("name", "weights"),
    [
        ("qwen3_int4_llm_compressor", "int4"),
        ("qwen3_uint4_llm_compressor", "int4_zp"),
        ("qwen3_gptq", "int4_f16"),
        ("qwen3_awq", "int4_zp_f16"),
    ],
)
def test_each_tool_alone_and_on_two_ranks(server, tmp_path, name, weights):
    folder = widened(name, tmp_path / "model")
    expected = layer_output(folder, X, IDS)
    assert torch.equal(server.call(run_and_save, folder), expected)
    assert f"(1 {weights} as w4a16" in server.take_log()
    shares = server.call(on_ranks, 2, run_and_save, folder, tensor_parallel_size=2)
    assert relative_error(sum(shares), expected) < 0.006
