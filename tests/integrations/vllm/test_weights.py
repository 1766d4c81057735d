"""Weights that are saved, sent by a trainer or quantised as they load, through vLLM's loaders."""

import shutil
from tempfile import TemporaryDirectory
from unittest.mock import patch

import pytest
import torch
from safetensors.torch import load_file

from tests.support.vllm.models import (
    EXPORTS,
    Variant,
    layer_output,
    random_model,
    relative_error,
    routed_tokens,
)
from tests.support.vllm.ranks import (
    configured,
    first_experts,
    load_experts,
    load_model,
    run_experts,
)

X, IDS = routed_tokens(16, 128)


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    root = tmp_path_factory.mktemp("bf16")
    return [random_model(root / name, num_hidden_layers=2) for name in ("first", "second")]


def serve(folder, x=X, **options):
    with configured(folder, **options) as config:
        return run_experts(load_model(config), x, IDS)


def save_sharded_and_load(folder, x):
    from vllm.model_executor.model_loader import ShardedStateLoader

    with TemporaryDirectory() as saved:
        with configured(folder) as config:
            ShardedStateLoader.save_model(model := load_model(config), saved)
            before = run_experts(model, x, IDS)
        shutil.copy(folder / "config.json", saved)
        return before, serve(saved, x, load_format="sharded_state")


@pytest.mark.parametrize("quantize", ["", "mxfp4"])
def test_sharded_state_of_a_bf16_model(server, folders, monkeypatch, quantize):
    monkeypatch.setenv("MOE_GEMM_QUANTIZE", quantize)
    assert torch.equal(*server.call(save_sharded_and_load, folders[0], X))


def states_before_and_after_packing(folder):
    """The first is what the loader of a sharded state writes into, and the second what is saved."""
    from moe_gemm.integrations.serving.layer_config import LayerConfig

    def as_bytes(module):
        items = module.state_dict().items()
        return {k: (v.dtype, v.shape, v.reshape(-1).view(torch.uint8).tolist()) for k, v in items}

    def build(layer_config, module, build=LayerConfig.build):
        states.append(as_bytes(module))
        return build(layer_config, module)

    states = []
    with configured(folder) as config, patch.object(LayerConfig, "build", build):
        module = first_experts(load_model(config))
        return states[0], as_bytes(module)


@pytest.mark.parametrize(
    "name",
    ["qwen3_modelopt", "gpt_oss_mxfp4", "qwen3_fp8_transformers", "qwen3_mxfp4_llm_compressor"],
)
def test_the_state_of_a_quantised_model_is_as_it_was_loaded(server, tmp_path, name):
    folder = EXPORTS / name
    if name not in ("qwen3_modelopt", "gpt_oss_mxfp4"):
        folder = Variant(name).dequantize_attention().save(tmp_path / "model")
    loaded, saved = server.call(states_before_and_after_packing, folder)
    assert len(loaded) >= 4
    assert saved == loaded


def send_weights(first, second, x=X):
    """One tensor in each call, as trainers send them."""
    with configured(first) as config:
        model = load_model(config)
        addresses = [rows.data_ptr() for rows in first_experts(model).get_expert_weights()]
        for name, tensor in load_file(second / "model.safetensors").items():
            if ".experts." in name:
                model.load_weights([(name, tensor)])
        assert addresses == [rows.data_ptr() for rows in first_experts(model).get_expert_weights()]
        return run_experts(model, x, IDS)


@pytest.mark.parametrize("weights", ["bf16", "fp8", "nvfp4"])
def test_load_weights_writes_into_the_layer(server, folders, monkeypatch, weights):
    monkeypatch.setenv("MOE_GEMM_QUANTIZE", weights)
    expected = layer_output(folders[1], X, IDS, quantize=weights)
    assert torch.equal(server.call(send_weights, *folders), expected)


def test_load_weights_of_a_quantised_model_names_the_way_that_works(server):
    folder = EXPORTS / "qwen3_modelopt"
    with pytest.raises(RuntimeError, match=r"moe-gemm has packed .*layers\.0.* reload_weights"):
        server.call(send_weights, folder, folder)


def serve_and_reload(first, second):
    """Also gives the most layers whose unquantised experts were in memory at once."""
    from vllm.model_executor.model_loader import reload

    from moe_gemm.integrations.serving.layer_config import LayerConfig
    from moe_gemm.integrations.serving.parameters import expert_parameters

    build, resident = LayerConfig.build, []

    def counting_build(*args):
        layers = config.compilation_config.static_forward_context.values()
        modules = (layer.routed_experts for layer in layers if hasattr(layer, "routed_experts"))
        weights = (expert_parameters(module)["w13_weight"] for module in modules)
        resident.append(sum(weight.ndim == 3 and not weight.is_meta for weight in weights))
        return build(*args)

    with configured(first) as config, patch.object(LayerConfig, "build", counting_build):
        model = load_model(config)
        before = run_experts(model, X, IDS)
        reload.initialize_layerwise_reload(model)
        model.load_weights(load_file(second / "model.safetensors").items())
        reload.finalize_layerwise_reload(model, config.model_config)
        return resident, before, run_experts(model, X, IDS)


@pytest.mark.parametrize("weights", ["nvfp4", "mxfp4", "fp8", "int4", "fp12"])
def test_quantised_one_layer_at_a_time_and_reloaded(server, folders, monkeypatch, weights):
    monkeypatch.setenv("MOE_GEMM_QUANTIZE", weights)
    resident, *outputs = server.call(serve_and_reload, *folders)
    assert f"runs 2 of 2 MoE layers (2 {weights} as" in server.take_log()
    assert resident == [1, 1]
    for output, folder in zip(outputs, folders, strict=True):
        assert torch.equal(output, layer_output(folder, X, IDS, quantize=weights))


def test_quantised_dummy_weights(server, folders, monkeypatch):
    monkeypatch.setenv("MOE_GEMM_QUANTIZE", "fp8")
    assert server.call(serve, folders[0], load_format="dummy").isfinite().all()
    assert "(2 fp8 as" in server.take_log()


def test_experts_that_never_arrive_are_an_error(server, folders, tmp_path, monkeypatch):
    variant = Variant(folders[0])
    del variant.tensors["model.layers.1.mlp.experts.2.up_proj.weight"]
    monkeypatch.setenv("MOE_GEMM_QUANTIZE", "fp8")
    with pytest.raises(RuntimeError, match=r"cannot quantise model\.layers\.1\..* only"):
        server.call(serve, variant.save(tmp_path / "model"))


@pytest.mark.parametrize(
    ("scheme", "weights"),
    [
        ("fp8_per_tensor", "fp8_tensor"),
        ("fp8_per_block", "fp8"),
        ("fp8_per_channel", "fp8_channel"),
    ],
)
def test_vllms_own_online_fp8(server, folders, scheme, weights):
    options = {"quantization": "online", "quantization_config": {"moe": scheme}}
    output = server.call(serve, folders[0], **options)
    assert f"(2 {weights} as w8a8" in server.take_log()
    assert torch.equal(output, layer_output(folders[0], X, IDS, quantize=weights))


@pytest.mark.parametrize("scales", ["", "channel_", "tensor_"])
def test_weight_only_fp8_keeps_its_activations(server, tmp_path, scales):
    variant = Variant(f"qwen3_fp8_{scales}llm_compressor").dequantize_attention()
    for group in variant.config["quantization_config"]["config_groups"].values():
        group["input_activations"] = None
    variant.tensors = {k: v for k, v in variant.tensors.items() if "input_scale" not in k}
    folder = variant.save(tmp_path / "model")
    x, _ = routed_tokens(16, variant.config["hidden_size"])
    output = server.call(serve, folder, x)
    assert " as w8a16 on" in server.take_log()
    assert torch.equal(output, layer_output(folder, x, IDS, precision="w8a16"))
    with pytest.raises(RuntimeError, match="vLLM has no kernel for the weight-only FP8"):
        server.call(serve, folder, x, enable_lora=True)


def run_with_scaling_factor(folder, is_in_router):
    """Through vLLM's router and runner, which is where every model has the factor applied."""
    from vllm.forward_context import set_forward_context
    from vllm.model_executor.layers import fused_moe

    if modes := getattr(fused_moe.config, "RoutedScaleMode", None):
        mode = {"routed_scale_mode": modes.ROUTER if is_in_router else modes.OUTPUT}
    else:
        mode = {"apply_routed_scale_to_output": not is_in_router}
    groups = {"use_grouped_topk": True, "num_expert_group": 2, "topk_group": 2}
    with configured(folder) as config:
        layer = load_experts(config, folder, routed_scaling_factor=2.5, **groups | mode)
        module = layer.routed_experts
        module.quant_method.process_weights_after_loading(module)
        with set_forward_context(None, config):
            return layer(X, torch.full((len(X), 4), -9.0).scatter(1, IDS, 0))


@pytest.mark.parametrize("is_in_router", [True, False])
def test_the_routed_scaling_factor_counts_once(server, folders, is_in_router):
    output = server.call(run_with_scaling_factor, folders[0], is_in_router)
    assert "(1 bf16 as" in server.take_log()
    expected = layer_output(folders[0], X, IDS, precision="bf16").float() * 2.5 / 2
    assert relative_error(output, expected) < 0.006
