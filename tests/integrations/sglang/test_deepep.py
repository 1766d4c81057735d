"""SGLang's DeepEP layer and dispatchers over our experts, with a stand-in only for the link."""

from types import SimpleNamespace

import pytest
import torch

from moe_gemm import FusedMoE
from tests.support.sglang.checkpoints import write_fp8, write_nvfp4
from tests.support.sglang.deep_ep import LoneBuffer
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
from sglang.srt.layers.deep_gemm_wrapper import entrypoint
from sglang.srt.layers.dp_attention import set_is_extend_in_batch

DEEPEP = f"{OURS} --tp-size 2 --ep-size 2 --moe-a2a-backend deepep"
in_both_modes = pytest.mark.parametrize("is_prefill", [True, False], ids=["normal", "low_latency"])


@pytest.fixture(autouse=True)
def link(monkeypatch):
    return LoneBuffer(rank=1, ranks=2, experts=4).install(monkeypatch)


def serve_rank_1(folder, is_prefill, flags=""):
    blocks = serve(folder, f"{DEEPEP} {flags}", rank=1)
    set_is_extend_in_batch(is_prefill)
    assert type(blocks.experts()).__name__ == "DeepEPMoE"
    return blocks


def plain_output(folder, inputs, precision="auto"):
    options = {"device": "cpu", "ep_rank": 1, "ep_size": 2, "precision": precision}
    return FusedMoE.from_checkpoint(folder, 0, **options)(*inputs)


def assert_same_but_for_the_sum(result, expected, is_prefill):
    """In low-latency mode each expert's row is rounded to bfloat16 before the sum."""
    bound = 0 if is_prefill else 2**-7 * float(expected.abs().max())
    torch.testing.assert_close(result, expected, rtol=0, atol=bound)


@in_both_modes
@pytest.mark.parametrize("name", ["qwen3_modelopt", "qwen3_llm_compressor"])
def test_16_bit_activations_travel_as_they_are(name, is_prefill, link):
    folder, inputs = EXPORTS / name, routed_tokens(64)
    result = call(serve_rank_1(folder, is_prefill).experts(), *inputs)
    assert link.sent_dtype == torch.bfloat16
    assert_same_but_for_the_sum(result, plain_output(folder, inputs), is_prefill)


@in_both_modes
@pytest.mark.parametrize(
    ("write", "precision", "unrounded", "bounds"),
    [(write_fp8, "w8a8", "w8a16", (0.05, 0.09)), (write_nvfp4, "w4a8", "w4a16", (0.065, 0.11))],
)
def test_fp8_travels_and_meets_the_bounds(
    write, precision, unrounded, bounds, is_prefill, link, tmp_path, monkeypatch
):
    monkeypatch.setenv("MOE_GEMM_PRECISION", precision)
    folder, inputs = write(tmp_path / "model"), routed_tokens(512, tokens=64)
    result = call(serve_rank_1(folder, is_prefill).experts(), *inputs)
    assert link.sent_dtype == torch.float8_e4m3fn
    expected = plain_output(folder, inputs, unrounded).double()
    errors = result.double() - expected
    assert errors.norm() <= bounds[0] * expected.norm()
    assert (errors.norm(dim=1) <= bounds[1] * expected.norm(dim=1)).all()


@in_both_modes
def test_the_operator_can_keep_16_bits(is_prefill, link, tmp_path):
    folder, inputs = write_fp8(tmp_path / "model"), routed_tokens(512)
    blocks = serve_rank_1(folder, is_prefill, "--deepep-dispatcher-output-dtype bf16")
    result = call(blocks.experts(), *inputs)
    assert link.sent_dtype == torch.bfloat16
    assert_same_but_for_the_sum(result, plain_output(folder, inputs), is_prefill)


def test_a_rank_that_is_sent_no_fp8_tokens(tmp_path):
    x, ids, weights = routed_tokens(512)
    layer = serve_rank_1(write_fp8(tmp_path / "model"), is_prefill=True).experts()
    assert not call(layer, x, ids % 2, weights).any()


@pytest.mark.parametrize("flags", ["", "--deepep-dispatcher-output-dtype nvfp4"])
def test_nvfp4_travels_under_the_layers_input_scale(flags, link, tmp_path, monkeypatch):
    monkeypatch.setenv("MOE_GEMM_PRECISION", "w4a4")
    monkeypatch.setenv("SGLANG_MOE_NVFP4_DISPATCH", str(int(not flags)))
    first, second = write_nvfp4(tmp_path / "first"), write_nvfp4(tmp_path / "second", 0.0033)
    blocks, inputs = serve_rank_1(first, False, flags), routed_tokens(512, tokens=100)
    for folder in first, second:
        result = call(blocks.load(tensors_in(folder)).experts(), *inputs)
        assert link.sent_dtype == torch.uint8
        assert_same_but_for_the_sum(result, plain_output(folder, inputs, "w4a4"), False)


def test_a_payload_that_the_layer_does_not_multiply_is_declined(tmp_path, caplog, monkeypatch):
    monkeypatch.setenv("MOE_GEMM_PRECISION", "w8a16")
    start(write_fp8(tmp_path / "model"), f"{DEEPEP} --deepep-dispatcher-output-dtype fp8")
    assert type(Blocks().experts().quant_method).__name__ == "Fp8MoEMethod"
    assert "--deepep-dispatcher-output-dtype fp8 in w8a16" in caplog.text


def test_two_batch_overlap_keeps_sms_for_deepep(monkeypatch):
    counts = [132]
    deep_gemm = SimpleNamespace(get_num_sms=lambda: counts[-1], set_num_sms=counts.append)
    monkeypatch.setattr(entrypoint, "deep_gemm", deep_gemm, raising=False)
    monkeypatch.setattr(entrypoint, "ENABLE_JIT_DEEPGEMM", True)
    flags = "--enable-two-batch-overlap"
    layer, limits = serve_rank_1(EXPORTS / "qwen3_modelopt", True, flags).experts(), []
    layer.quant_method.experts.register_forward_pre_hook(
        lambda _, __, options: limits.append(options["max_sms"]), with_kwargs=True
    )
    with entrypoint.configure_deep_gemm_num_sms(112):
        call(layer, *routed_tokens(64))
    call(layer, *routed_tokens(64))
    assert limits == [112, 132]
