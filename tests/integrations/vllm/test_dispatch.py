"""Several ranks, through vLLM's own dispatchers, with a stand-in only for the link."""

import os
from unittest.mock import patch

import pytest
import torch

from autotune import Device
from moe_gemm import FusedMoE
from tests.support.vllm.models import (
    EXPORTS,
    NEW_TOKENS,
    Variant,
    expected_tokens,
    layer_output,
    random_model,
    relative_error,
    routed_tokens,
)
from tests.support.vllm.ranks import configured, first_experts, load_model, on_ranks, run_experts
from tests.support.vllm.server import generate, start

ALL_GATHER, ONE_SIDED = "allgather_reducescatter", "flashinfer_nvlink_one_sided"
TOKENS_BY_RANK = [20, 7]


def pretend_gb200():
    """vLLM and our admission see the GPU, and the experts then run on torch in its precision."""
    from vllm.config import parallel

    from moe_gemm.backends.registry import auto_precision
    from moe_gemm.integrations.serving import kernels
    from moe_gemm.integrations.vllm import method
    from moe_gemm.modules import arguments

    on_gb200 = patch.object(Device, "of", lambda _: Device("sm_100", "NVIDIA GB200", 152))
    method.admit, kernels.known_faults = on_gb200(method.admit), lambda *_: {}
    arguments.auto_precision = lambda weights, _, **kw: auto_precision(weights, "sm_100", **kw)
    if not hasattr(parallel, "_is_gb200_gb300_or_vr200"):
        # It became the default in vLLM 0.35.
        return {"all2all_backend": ONE_SIDED}
    parallel._is_gb200_gb300_or_vr200 = lambda: True
    return {}


def generate_on_gb200(folder, prompts):
    from vllm.v1.executor.uniproc_executor import ExecutorWithExternalLauncher as Launcher

    from tests.support.vllm import links

    links.install()
    rank = int(os.environ["RANK"])
    Launcher._distributed_args = lambda _: (f"file://{os.environ['STORE']}/ranks", rank, 0)
    options = {"data_parallel_size": 4, "enable_expert_parallel": True} | pretend_gb200()
    start(folder, distributed_executor_backend="external_launcher", **options)
    return generate([prompts[rank]], NEW_TOKENS)[0], links.sent_types


def test_a_gb200_at_dep4_with_default_flags(server):
    folder = EXPORTS / "qwen3_modelopt"
    expected = expected_tokens(folder, precision="w4a4")
    # One start imports the engine and inspects the model, which each rank would otherwise repeat.
    server.call(start, folder)
    results = server.call(on_ranks, 4, generate_on_gb200, folder, expected.prompts)
    log = server.take_log()
    assert log.count("moe-gemm runs 2 of 2 MoE layers (2 nvfp4 as w4a4") == 4
    assert f"`{ONE_SIDED}` all2all manager" in log
    assert results == [(tokens, {torch.uint8}) for tokens in expected.tokens]


def dispatch(folder, backend, x, ids):
    from vllm.forward_context import get_forward_context, set_forward_context

    from tests.support.vllm import links

    links.install()
    x, ids = (tensor.split(TOKENS_BY_RANK)[int(os.environ["RANK"])] for tensor in (x, ids))
    options = {"data_parallel_size": 2, "enable_expert_parallel": True, "all2all_backend": backend}
    with configured(folder, **options) as config:
        model, counts = load_model(config), torch.tensor(TOKENS_BY_RANK)
        with (
            set_forward_context(None, config, len(x), counts),
            get_forward_context().dp_metadata.sp_local_sizes(1),
        ):
            return run_experts(model, x, ids), links.sent_types


def dispatched(server, folder, backend, x, ids):
    outputs, types = zip(*server.call(on_ranks, 2, dispatch, folder, backend, x, ids), strict=True)
    return torch.cat(outputs), set.union(*types)


@pytest.fixture(scope="module")
def wide_model(tmp_path_factory):
    """DeepEP takes no narrower one."""
    return random_model(tmp_path_factory.mktemp("wide") / "model", hidden_size=2048)


@pytest.mark.parametrize(
    ("backend", "weights", "precision", "bound"),
    [
        (ALL_GATHER, "fp8", "w8a8", 0.05),
        (ONE_SIDED, "fp8", "w8a8", 0.05),
        ("deepep_high_throughput", "nvfp4", "w4a8", 0.065),
        ("deepep_low_latency", "fp8", "w8a8", 0.05),
    ],
)
def test_fp8_is_sent(server, wide_model, monkeypatch, backend, weights, precision, bound):
    monkeypatch.setenv("MOE_GEMM_QUANTIZE", weights)
    monkeypatch.setenv("MOE_GEMM_PRECISION", precision)
    x, ids = routed_tokens(sum(TOKENS_BY_RANK), 2048)
    output, types = dispatched(server, wide_model, backend, x, ids)
    assert types == {torch.float8_e4m3fn}
    exact = layer_output(wide_model, x, ids, quantize=weights, precision=f"{precision[:2]}a16")
    assert relative_error(output, exact) < bound
    # In its low-latency mode DeepEP chooses the scales. Otherwise they are the layer's own.
    if backend != "deepep_low_latency":
        alone = layer_output(wide_model, x, ids, quantize=weights, precision=precision)
        assert relative_error(output, alone) < 0.006


def test_nvfp4_is_sent_under_a_scale_that_all_ranks_share(server, tmp_path, monkeypatch):
    variant = Variant("qwen3_llm_compressor")
    for name in variant.tensors:
        if ".experts.3." in name and name.endswith("input_global_scale"):
            variant.tensors[name] /= 3
    folder, (x, ids) = variant.save(tmp_path / "model"), routed_tokens(sum(TOKENS_BY_RANK), 64)
    monkeypatch.setenv("MOE_GEMM_PRECISION", "w4a4")
    output, types = dispatched(server, folder, ALL_GATHER, x, ids)
    assert types == {torch.uint8}
    assert relative_error(output, layer_output(folder, x, ids, precision="w4a4")) < 0.006


def test_16_bit_activations_travel_as_they_are(server, wide_model):
    x, ids = routed_tokens(sum(TOKENS_BY_RANK), 2048)
    output, types = dispatched(server, wide_model, ONE_SIDED, x, ids)
    assert types == {torch.bfloat16}
    assert relative_error(output, layer_output(wide_model, x, ids, precision="bf16")) < 0.006


def dispatch_in_parts(*args):
    from moe_gemm.integrations.vllm import experts

    experts._AMPLE_ROWS = 1
    TOKENS_BY_RANK[:] = 32, 9
    with patch.object(FusedMoE, "forward", autospec=True, side_effect=FusedMoE.forward) as calls:
        output, _ = dispatch(*args)
    return output, [call.args[1].shape[0] for call in calls.call_args_list]


def test_more_tokens_than_the_scratch_holds_run_in_parts(server, wide_model, monkeypatch):
    monkeypatch.setenv("MOE_GEMM_QUANTIZE", "fp8")
    x, ids = routed_tokens(41, 2048)
    results = server.call(on_ranks, 2, dispatch_in_parts, wide_model, ALL_GATHER, x, ids)
    outputs, sizes = zip(*results, strict=True)
    assert sizes == ([32, 9], [32, 9])
    expected = layer_output(wide_model, x, ids, quantize="fp8")
    assert relative_error(torch.cat(outputs), expected) < 0.006


def run_shard(folder, x, ids):
    with configured(folder, tensor_parallel_size=2) as config:
        model = load_model(config)
        module = first_experts(model)
        layer = module.quant_method.moe_kernel.fused_experts.layer
        codes = module.state_dict()["w2_weight"].view(torch.uint8)
        return run_experts(model, x, ids), layer.intermediate_size, codes


@pytest.mark.parametrize("channels", [128, 384])
def test_two_ranks_share_the_scale_of_an_fp8_block(server, tmp_path, monkeypatch, channels):
    variant = Variant("qwen3_fp8_transformers").dequantize_attention()
    variant.config["moe_intermediate_size"] = channels
    for name, tensor in variant.tensors.items():
        if ".experts." in name:
            axis, is_scale = int("down_proj" in name), "scale" in name
            half = tensor.chunk(2, axis)[0]
            longer = torch.cat([tensor, half * 3 if is_scale else half], axis)
            variant.tensors[name] = longer if channels == 384 else half.contiguous()
    folder = variant.save(tmp_path / "model")
    monkeypatch.setenv("MOE_GEMM_PRECISION", "w8a16")
    x, ids = routed_tokens(8, variant.config["hidden_size"])
    outputs, sizes, codes = zip(*server.call(on_ranks, 2, run_shard, folder, x, ids), strict=True)
    assert sizes == (channels // 2,) * 2
    assert relative_error(sum(outputs), layer_output(folder, x, ids, precision="w8a16")) < 0.006
    saved = variant.tensors["model.layers.0.mlp.experts.0.down_proj.weight"]
    assert torch.equal(torch.cat(codes, 2)[0], saved.view(torch.uint8))
