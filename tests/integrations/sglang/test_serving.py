"""SGLang's own loader, layer and dispatchers over our experts, against `from_checkpoint`."""

import json
import re
from contextlib import contextmanager
from functools import partial

import pytest
import torch
from torch.profiler import profile

from moe_gemm import FusedMoE
from moe_gemm.integrations.sglang import internals
from tests.support.sglang.checkpoints import (
    assert_balancer_moves_experts,
    assert_serves,
    unquantised_experts,
    with_experts_reversed,
    write,
    write_fp8,
)
from tests.support.sglang.server import (
    BLACKWELL,
    EXPORTS,
    OURS,
    Blocks,
    call,
    pretend_gpu,
    routed_tokens,
    serve,
    start,
    tensors_in,
)

# isort: split
from sglang.srt.model_executor.model_runner_components.weight_exporter import WeightExporter
from sglang.srt.model_loader.weight_utils import initialize_dummy_weights
from sglang.srt.models import gpt_oss, qwen3_moe

NVFP4 = [EXPORTS / "qwen3_modelopt", EXPORTS / "qwen3_llm_compressor"]
FP8 = sorted(folder for folder in EXPORTS.glob("qwen3_fp8_*") if folder.is_dir())
MXFP4 = EXPORTS / "qwen3_mxfp4_llm_compressor"
EVERY_FORMAT = [*NVFP4, *FP8, MXFP4]
TWO_RANKS = f"{OURS} --tp-size 2 --ep-size 2"


@pytest.fixture(autouse=True)
def packed_names(monkeypatch):
    """Granite's code asks for compressed-tensors' names for MXFP4, and Qwen's omits to."""
    choose = qwen3_moe.get_moe_impl_class

    def choose_as_granite(config):
        is_mxfp4 = getattr(config, "quant_format", "").startswith("mxfp4")
        return partial(choose(config), serves_fused_mxfp4=False) if is_mxfp4 else choose(config)

    monkeypatch.setattr(qwen3_moe, "get_moe_impl_class", choose_as_granite)


def for_each(folders):
    return pytest.mark.parametrize("folder", folders, ids=lambda folder: folder.name)


@for_each(EVERY_FORMAT)
def test_one_rank(folder, caplog):
    blocks = serve(folder)
    layers = blocks.config.num_hidden_layers
    for layer in range(layers):
        assert_serves(blocks, folder, layer)
    (line,) = (r.getMessage() for r in caplog.records if r.name.startswith("moe_gemm"))
    assert re.fullmatch(
        rf"moe-gemm runs {layers} of {layers} MoE layers \({layers} \w+ as w\da\d+ on the torch "
        r"backend\); 0 of \d+ batch sizes are tuned\.",
        line,
    )


@for_each(EVERY_FORMAT)
def test_two_expert_parallel_ranks(folder):
    for rank in range(2):
        assert_serves(serve(folder, TWO_RANKS, rank), folder, ep_rank=rank, ep_size=2)


@pytest.mark.parametrize("precision", ["w4a16", "w4a8"])
def test_gpt_oss_with_biases_and_alternating_rows(precision, monkeypatch, caplog):
    monkeypatch.setenv("MOE_GEMM_PRECISION", precision)
    folder = EXPORTS / "gpt_oss_mxfp4"
    model, block = gpt_oss.GptOssForCausalLM, gpt_oss.GptOssSparseMoeBlock
    blocks, inputs = serve(folder, model_class=model, block_class=block), routed_tokens(64)
    assert f"(1 mxfp4 as {precision} on" in caplog.text
    # The 96 channels are padded with zeros, which can change the order of a sum.
    expected = FusedMoE.from_checkpoint(folder, 0, device="cpu", precision=precision)(*inputs)
    torch.testing.assert_close(call(blocks.experts(), *inputs), expected)


def test_mxfp4_experts_in_an_fp8_checkpoint_as_deepseek_v4_has_them(tmp_path):
    def renamed(name, value):
        if name.endswith("_packed"):
            return name.removesuffix("_packed"), value.view(torch.int8)
        return f"{name}_inv", value.view(torch.float8_e8m0fnu)

    tensors = dict(renamed(*item) for item in tensors_in(MXFP4).items() if ".experts." in item[0])
    quantization = {
        "quant_method": "fp8",
        "activation_scheme": "dynamic",
        "weight_block_size": [128, 128],
        "routed_experts_quant_method": "mxfp4",
    }
    blocks = serve(write(tmp_path / "model", tensors, MXFP4, quantization_config=quantization))
    assert_serves(blocks, MXFP4)
    assert_serves(blocks.load({}), MXFP4)


def test_experts_that_sglang_skipped_are_an_error(monkeypatch):
    monkeypatch.setattr(qwen3_moe, "get_moe_impl_class", gpt_oss.get_moe_impl_class)
    with pytest.raises(RuntimeError, match=r"SGLang loaded no weights into model\.layers\.0"):
        serve(MXFP4)


@for_each([folder for folder in FP8 if "llm_compressor" in folder.name])
def test_weight_only_fp8_keeps_16_bit_activations(folder, tmp_path, caplog):
    quantization = json.loads((folder / "config.json").read_text())["quantization_config"]
    for group in quantization["config_groups"].values():
        group["input_activations"] = None
    tensors = {name: value for name, value in tensors_in(folder).items() if "input_s" not in name}
    blocks = serve(write(tmp_path / "model", tensors, folder, quantization_config=quantization))
    assert_serves(blocks, folder, precision="w8a16")
    assert " as w8a16 on " in caplog.text


def test_freed_weights_go_back_to_the_driver_before_the_next_layer_is_packed(monkeypatch):
    start(NVFP4[0])
    blocks, states = Blocks(), []

    def note_state():
        layers = blocks.experts(0), blocks.experts(1)
        states.append(["loaded" if layer.w13_weight.ndim == 3 else "freed" for layer in layers])

    monkeypatch.setattr(torch.cuda, "empty_cache", note_state)
    blocks.load(tensors_in(NVFP4[0]))
    assert ["freed", "loaded"] in states
    assert states[-1] == ["freed", "freed"]


def test_a_bad_scale_is_an_error_that_names_its_layer():
    tensors = tensors_in(NVFP4[0])
    tensors["model.layers.1.mlp.experts.2.up_proj.weight_scale_2"].fill_(torch.nan)
    start(NVFP4[0])
    with pytest.raises(ValueError, match=r"cannot load model\.layers\.1\.mlp\.experts: up"):
        Blocks().load(tensors)


@for_each(EVERY_FORMAT)
def test_dummy_weights(folder):
    start(folder, f"{OURS} --load-format dummy")
    blocks = Blocks()
    initialize_dummy_weights(blocks)
    blocks.load({})
    assert call(blocks.experts(), *routed_tokens(blocks.config.hidden_size)).isfinite().all()


@for_each(NVFP4)
def test_every_rank_rounds_by_all_experts_input_scales(folder, monkeypatch):
    monkeypatch.setenv("MOE_GEMM_PRECISION", "w4a4")
    for rank in range(2):
        blocks = serve(folder, TWO_RANKS, rank)
        assert_serves(blocks, folder, ep_rank=rank, ep_size=2, precision="w4a4")


@for_each(NVFP4)
def test_blackwell_where_sglang_would_load_up_before_gate(folder, monkeypatch):
    pretend_gpu(monkeypatch, BLACKWELL)
    blocks, inputs = serve(folder), routed_tokens(64)
    # ModelOpt's 48 channels are padded with zeros, which can change the order of a sum.
    expected = FusedMoE.from_checkpoint(folder, 0, device="cpu")(*inputs)
    torch.testing.assert_close(call(blocks.experts(), *inputs), expected)


def test_unquantised_experts_on_two_tensor_parallel_ranks(tmp_path):
    changes = {"quantization_config": None, "moe_intermediate_size": 64}
    folder = write(tmp_path / "model", unquantised_experts(64), **changes)
    for rank in range(2):
        assert_serves(serve(folder, f"{OURS} --tp-size 2", rank), folder, tp_rank=rank, tp_size=2)


@for_each(NVFP4)
def test_tensor_parallel_ranks(folder, tmp_path):
    """The exports' 48 channels divide by 3 alone, and their attention heads do not."""
    heads = {"num_attention_heads": 3, "num_key_value_heads": 3}
    folder = write(tmp_path / "model", tensors_in(folder), folder, **heads)
    for rank in (0, 2):
        assert_serves(serve(folder, f"{OURS} --tp-size 3", rank), folder, tp_rank=rank, tp_size=3)


def test_mixed_precision_layer_by_layer(tmp_path, caplog):
    tensors = {k: v for k, v in tensors_in(NVFP4[0]).items() if "layers.1.mlp.experts" not in k}
    tensors |= {k: v for k, v in unquantised_experts().items() if "layers.1." in k}
    quantization = {
        "quant_method": "modelopt",
        "quant_algo": "MIXED_PRECISION",
        "quantized_layers": {"model.layers.0.mlp.experts": {"quant_algo": "W4A16_NVFP4"}},
    }
    folder = write(tmp_path / "model", tensors, quantization_config=quantization)
    blocks = serve(folder)
    for layer in range(2):
        assert_serves(blocks, folder, layer)
    assert "(1 nvfp4 as w4a16 on the torch backend, 1 bf16 as bf16 on the" in caplog.text
    assert not blocks.experts().quant_method._layer_config.is_calibrated


@for_each(EVERY_FORMAT)
def test_an_update_lands_in_the_same_storage(folder, tmp_path):
    blocks = serve(folder)
    parameters = dict(blocks.named_parameters())
    addresses = [tensor.data_ptr() for tensor in blocks.model.layers[0].mlp.get_moe_weights()]
    ours = blocks.experts().quant_method.experts.expert_tensors()
    assert {tensor.data_ptr() for tensor in ours} <= set(addresses)
    updated = write(tmp_path / "model", with_experts_reversed(tensors_in(folder)), folder)
    assert_serves(blocks.load(tensors_in(updated)), updated)
    after = blocks.experts().quant_method.experts.expert_tensors()
    assert [tensor.data_ptr() for tensor in after] == [tensor.data_ptr() for tensor in ours]
    assert all(value is parameters[name] for name, value in blocks.named_parameters())


@for_each(EVERY_FORMAT)
def test_a_partial_update_keeps_the_other_weights(folder, tmp_path):
    blocks, tensors = serve(folder), tensors_in(folder)
    some = {k: v for k, v in with_experts_reversed(tensors).items() if ".1.down_proj" in k}
    assert_serves(blocks.load(some), write(tmp_path / "model", tensors | some, folder))


def test_an_update_brings_new_input_scales(tmp_path, monkeypatch):
    monkeypatch.setenv("MOE_GEMM_PRECISION", "w4a4")
    blocks, tensors = serve(NVFP4[0]), tensors_in(NVFP4[0])
    scales = {name: value * 3 for name, value in tensors.items() if name.endswith("input_scale")}
    updated = write(tmp_path / "model", tensors | scales)
    assert_serves(blocks.load(scales), updated, precision="w4a4")


@for_each(EVERY_FORMAT)
def test_loading_without_notice_fails_and_changes_nothing(folder):
    blocks = serve(folder)
    weights = with_experts_reversed(tensors_in(folder))
    with pytest.raises(RuntimeError, match=r"moe-gemm has packed .* begin_weight_update"):
        blocks.load_weights((k, v) for k, v in weights.items() if ".experts." in k)
    assert_serves(blocks, folder)


def test_saving_a_state_that_could_not_be_loaded_is_refused(tmp_path):
    blocks = serve(NVFP4[0])
    exporter = WeightExporter(
        tp_rank=0, tp_size=1, gpu_id=0, get_model_path=str, get_model=lambda: blocks
    )
    with pytest.raises(RuntimeError, match="without --moe-runner-backend moe_gemm"):
        exporter.save_sharded_model(str(tmp_path))
    assert not list(tmp_path.glob("*.safetensors"))
    assert_serves(blocks, NVFP4[0])


@pytest.mark.parametrize("rank", [0, 1])
def test_two_ranks_share_a_block_of_fp8_scales(rank, tmp_path, monkeypatch):
    monkeypatch.setenv("MOE_GEMM_PRECISION", "w8a16")
    folder, inputs = write_fp8(tmp_path / "model", intermediate=384, hidden=256), routed_tokens(256)
    blocks, tensors = serve(folder, f"{OURS} --tp-size 2", rank), tensors_in(folder)
    assert blocks.experts().quant_method.experts.intermediate_size == 192
    for name in [name for name in tensors if name.endswith("down_proj.weight")]:
        tensors[name].view(torch.uint8).chunk(2, dim=1)[1 - rank].zero_()
    share = write(tmp_path / "share", tensors, folder)
    expected = FusedMoE.from_checkpoint(share, 0, device="cpu", precision="w8a16")(*inputs)
    torch.testing.assert_close(call(blocks.experts(), *inputs), expected)
    torch.testing.assert_close(call(blocks.load({}).experts(), *inputs), expected)


def test_deterministic_inference_makes_the_layer_batch_invariant():
    flags = f"{OURS} --enable-deterministic-inference --attention-backend triton"
    layer, inputs = serve(NVFP4[0], flags).experts(), routed_tokens(64, tokens=40)
    assert layer.quant_method.experts._executor._problem(2, torch.bfloat16).batch_invariant
    together = call(layer, *inputs)
    for token in (0, 39):
        assert torch.equal(call(layer, *(t[token, None] for t in inputs)), together[token, None])


def test_the_output_is_allocated_in_symmetric_memory(monkeypatch):
    layer, made = serve(NVFP4[0]).experts(), []

    @contextmanager
    def pool(group, disabled):
        with profile(record_shapes=True, profile_memory=True) as run:
            yield
        made.extend(event.self_cpu_memory_usage for event in run.events() if not disabled)

    monkeypatch.setattr(internals, "use_symmetric_memory", pool)
    out = call(layer, *routed_tokens(64))
    assert sum(made) == out.nbytes


@for_each(EVERY_FORMAT)
def test_the_balancer_moves_experts(folder):
    assert_balancer_moves_experts(serve(folder))
