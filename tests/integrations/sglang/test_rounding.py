"""Unquantised experts, as they are or rounded on load, against `from_checkpoint`."""

import pytest
import torch

from tests.support.sglang.checkpoints import (
    assert_balancer_moves_experts,
    assert_serves,
    unquantised_experts,
    with_experts_reversed,
    write,
    write_random,
)
from tests.support.sglang.server import (
    EXPORTS,
    OURS,
    Blocks,
    call,
    routed_tokens,
    serve,
    start,
    tensors_in,
)

# isort: split
from sglang.srt.model_loader.weight_utils import initialize_dummy_weights
from sglang.srt.models import gpt_oss

FORMATS = ["fp12", "int4", "nvfp4", "mxfp4", "fp8", "fp8_channel"]


@pytest.fixture
def folder(tmp_path):
    return write_random(tmp_path / "model", None, lambda matrix: {"weight": matrix}, 256, 128)


@pytest.fixture
def fp12(monkeypatch):
    monkeypatch.setenv("MOE_GEMM_QUANTIZE", "fp12")


@pytest.mark.parametrize("weights", FORMATS)
def test_each_format(weights, folder, monkeypatch, caplog):
    monkeypatch.setenv("MOE_GEMM_QUANTIZE", weights)
    blocks = serve(folder)
    assert_serves(blocks, folder, quantize=weights)
    assert f"(1 {weights} as " in caplog.text
    assert_balancer_moves_experts(blocks)


@pytest.mark.usefixtures("fp12")
@pytest.mark.parametrize("kind", ["tp", "ep"])
def test_a_second_rank(kind, folder):
    blocks = serve(folder, f"{OURS} --tp-size 2 {'--ep-size 2' * (kind == 'ep')}", rank=1)
    assert_serves(blocks, folder, quantize="fp12", **{f"{kind}_rank": 1, f"{kind}_size": 2})


@pytest.mark.usefixtures("fp12")
def test_no_layer_is_held_unquantised_whatever_the_order_of_the_tensors(tmp_path):
    tensors = unquantised_experts(128, 128)
    sizes = {"hidden_size": 128, "moe_intermediate_size": 128}
    folder = write(tmp_path / "model", tensors, quantization_config=None, **sizes)
    start(folder)
    blocks = Blocks()
    for name in sorted(tensors, key=lambda name: name[::-1]):
        blocks.load_weights([(name, tensors[name])])
        held = sum(value.nbytes for key, value in blocks.named_parameters() if ".experts." in key)
        assert held < tensors[name].nbytes
    blocks.load({})
    for layer in range(2):
        assert_serves(blocks, folder, layer, quantize="fp12")


@pytest.mark.parametrize("weights", ["bf16", "fp12", "nvfp4"])
@pytest.mark.parametrize("is_announced", [True, False], ids=["update", "load_weights"])
def test_new_weights_land_in_the_same_storage(weights, is_announced, folder, tmp_path, monkeypatch):
    monkeypatch.setenv("MOE_GEMM_QUANTIZE", weights)
    blocks, tensors = serve(folder), tensors_in(folder)
    storage = blocks.experts().quant_method.experts.expert_tensors
    addresses = [tensor.data_ptr() for tensor in storage()]
    some = {k: v for k, v in with_experts_reversed(tensors).items() if ".1.up_proj" not in k}
    if is_announced:
        blocks.load(some)
    else:
        blocks.load_weights(some.items())
    assert_serves(blocks, write(tmp_path / "new", tensors | some, folder), quantize=weights)
    assert [tensor.data_ptr() for tensor in storage()] == addresses


def test_sglangs_own_online_fp8(folder, caplog):
    blocks = serve(folder, f"{OURS} --quantization fp8")
    assert_serves(blocks, folder, quantize="fp8_tensor")
    assert "(1 fp8_tensor as w8a8 on" in caplog.text


@pytest.mark.usefixtures("fp12")
def test_a_quantised_checkpoint_is_not_rounded_again():
    folder = EXPORTS / "qwen3_modelopt"
    assert_serves(serve(folder), folder)


@pytest.mark.usefixtures("fp12")
def test_dummy_weights(folder):
    start(folder, f"{OURS} --load-format dummy")
    blocks = Blocks()
    initialize_dummy_weights(blocks)
    out = call(blocks.load({}).experts(), *routed_tokens(128))
    assert out.isfinite().all()
    assert out.any()


@pytest.mark.usefixtures("fp12")
def test_a_weight_that_is_not_finite_is_an_error_that_names_its_layer(folder):
    tensors = tensors_in(folder)
    tensors["model.layers.0.mlp.experts.2.up_proj.weight"][3, 4] = torch.inf
    start(folder)
    with pytest.raises(ValueError, match=r"cannot load model\.layers\.0\.mlp\.experts: .*finite"):
        Blocks().load(tensors)


@pytest.mark.usefixtures("fp12")
def test_gpt_oss_whose_experts_come_in_one_tensor_with_biases(tmp_path):
    def written(name, seed):
        generator = torch.Generator().manual_seed(seed)
        shapes = {
            "gate_up_proj": (4, 128, 256),
            "gate_up_proj_bias": (4, 256),
            "down_proj": (4, 128, 128),
            "down_proj_bias": (4, 128),
        }
        tensors = {
            f"model.layers.0.mlp.experts.{key}": torch.randn(shape, generator=generator).bfloat16()
            / 8
            for key, shape in shapes.items()
        }
        sizes = {"hidden_size": 128, "intermediate_size": 128, "quantization_config": None}
        return write(tmp_path / name, tensors, EXPORTS / "gpt_oss_mxfp4", **sizes)

    first, second = written("first", 1), written("second", 2)
    classes = {
        "model_class": gpt_oss.GptOssForCausalLM,
        "block_class": gpt_oss.GptOssSparseMoeBlock,
    }
    blocks = serve(first, **classes)
    assert_serves(blocks, first, quantize="fp12")
    assert_serves(blocks.load(tensors_in(second)), second, quantize="fp12")
