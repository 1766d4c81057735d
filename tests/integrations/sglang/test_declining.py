"""With the flag absent, or where we cannot serve, SGLang is left as it is without us."""

import dataclasses
import subprocess
import sys

import pytest
import torch

from moe_gemm.integrations.serving.layer_config import LayerConfig
from moe_gemm.integrations.serving.startup_report import UnsupportedError
from moe_gemm.integrations.sglang import entry, internals
from tests.support.sglang.server import BLACKWELL, EXPORTS, OURS, Blocks, pretend_gpu, start

# isort: split
from sglang.srt import runtime_context
from sglang.srt.layers.moe.fused_moe_triton import layer as layer_module
from sglang.srt.layers.moe.token_dispatcher import standard
from sglang.srt.layers.moe.utils import get_moe_runner_backend

MODEL = EXPORTS / "qwen3_modelopt"


def our_lines(caplog):
    return [record.getMessage() for record in caplog.records if record.name.startswith("moe_gemm")]


def what_sglang_made(layer):
    shapes = {name: value.shape for name, value in layer.named_parameters()}
    kernel = type(layer.quant_method), type(layer.scheme), get_moe_runner_backend()
    return kernel, layer.runner_backend, shapes, vars(layer).keys()


def plain_layer(**options):
    return layer_module.FusedMoE(4, 64, 32, 0, 2, **{"params_dtype": torch.bfloat16} | options)


def test_without_the_flag_nothing_is_taken_or_said(caplog):
    start(MODEL)
    start(MODEL, "")
    assert type(Blocks().experts().quant_method).__name__ == "ModelOptNvFp4FusedMoEMethod"
    assert not runtime_context.get_context().overrides_log()
    assert not our_lines(caplog)


def test_the_entry_point_imports_next_to_nothing():
    code = f"import sys, {entry.__name__}; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"torch", "sglang", "autotune"} & set(modules)


@pytest.mark.parametrize(
    "flag",
    [
        "--enable-lora --max-lora-rank 8 --lora-target-modules q_proj",
        "--cpu-offload-gb 1",
        "--load-format sharded_state",
    ],
)
def test_an_argument_that_we_cannot_serve(flag, caplog, monkeypatch):
    start(MODEL, flag)
    without_us = what_sglang_made(Blocks().experts())
    start(MODEL, f"{OURS} {flag}")
    assert what_sglang_made(Blocks().experts()) == without_us
    (line,) = our_lines(caplog)
    assert f"does not work with {flag.split()[0]}" in line
    monkeypatch.setenv("MOE_GEMM_STRICT", "1")
    with pytest.raises(UnsupportedError, match=flag.split()[0]):
        start(MODEL, f"{OURS} {flag}")


def test_a_declined_layer_keeps_the_kernel_that_sglang_chose_for_the_model(monkeypatch, caplog):
    pretend_gpu(monkeypatch, BLACKWELL)
    start(MODEL, "")
    without_us = what_sglang_made(plain_layer(no_combine=True))
    assert without_us[1].is_flashinfer_trtllm()
    start(MODEL)
    taken, declined = plain_layer(), plain_layer(no_combine=True)
    assert what_sglang_made(declined) == without_us
    assert "sets no_combine=True" in caplog.text
    assert type(taken.quant_method).__name__ == "MoeGemmMethod"
    # TRT-LLM pads the channels to 128, and we do not.
    assert [layer.w2_weight.shape[2] for layer in (taken, declined)] == [32, 128]


def test_a_declined_format_keeps_its_kernel(monkeypatch, caplog):
    pretend_gpu(monkeypatch, BLACKWELL)
    monkeypatch.setattr(LayerConfig, "unsupported", lambda _: "it has no kernel")
    start(MODEL, "")
    without_us = what_sglang_made(Blocks().experts())
    start(MODEL)
    assert what_sglang_made(Blocks().experts()) == without_us
    assert without_us[1].is_flashinfer_trtllm()
    assert "it has no kernel" in caplog.text


def test_a_layer_of_ours_gathers_tokens_where_the_model_expects_it(monkeypatch):
    """With FlashInfer's CUTLASS kernel, SGLang leaves that to the layer's dispatcher."""
    monkeypatch.setattr(
        standard,
        "should_use_flashinfer_cutlass_moe_fp4_allgather",
        lambda: get_moe_runner_backend().is_flashinfer_trtllm(),
    )
    pretend_gpu(monkeypatch, BLACKWELL)
    start(MODEL)
    layer = plain_layer()
    assert type(layer.quant_method).__name__ == "MoeGemmMethod"
    assert layer.dispatcher.fp4_allgather


@pytest.mark.parametrize("flag", [OURS, "--speculative-moe-runner-backend moe_gemm"])
def test_ray_is_refused_since_its_actors_load_no_plugins(flag):
    with pytest.raises(ValueError, match="does not work with --use-ray"):
        start(MODEL, f"{flag} --use-ray")


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"activation": "relu2"}, "lacks the gated activation relu2"),
        ({"activation": "relu2", "is_gated": False, "gemm1_clamp_limit": 7.0}, "limit=7.0"),
        ({"no_combine": True}, "sets no_combine=True"),
        ({"params_dtype": torch.float16}, "must be bfloat16"),
    ],
)
def test_a_layer_that_we_cannot_run(options, reason, caplog, monkeypatch):
    start(MODEL, "")
    without_us = what_sglang_made(plain_layer(**options))
    start(MODEL)
    for _ in range(2):
        assert what_sglang_made(plain_layer(**options)) == without_us
    (line,) = our_lines(caplog)
    assert reason in line
    monkeypatch.setenv("MOE_GEMM_STRICT", "1")
    start(MODEL)
    with pytest.raises(UnsupportedError, match=reason):
        plain_layer(**options)


def test_a_draft_model_follows_its_own_flag(monkeypatch):
    monkeypatch.setattr(layer_module, "is_draft_moe_model", lambda: True)
    for flags, method in [
        (OURS, "MoeGemmMethod"),
        (f"{OURS} --speculative-moe-runner-backend triton", "UnquantizedFusedMoEMethod"),
        ("--speculative-moe-runner-backend moe_gemm", "MoeGemmMethod"),
    ]:
        start(MODEL, flags)
        assert type(plain_layer().quant_method).__name__ == method


def test_an_option_of_a_later_version_is_not_ignored(caplog, monkeypatch):
    fields, bases = [("output_gain", float, 1.0)], (layer_module.MoeRunnerConfig,)
    later = dataclasses.make_dataclass("Later", fields, bases=bases)
    monkeypatch.setattr(layer_module, "MoeRunnerConfig", lambda **o: later(**o, output_gain=2.0))
    start(MODEL)
    assert type(plain_layer().quant_method).__name__ == "UnquantizedFusedMoEMethod"
    assert "sets output_gain=2.0" in caplog.text


def test_a_moved_name_leaves_sglangs_kernels(caplog, monkeypatch):
    monkeypatch.delattr(runtime_context, "cutedsl_moe_max_num_tokens")
    start(MODEL)
    assert type(plain_layer().quant_method).__name__ == "UnquantizedFusedMoEMethod"
    (line,) = our_lines(caplog)
    assert "hooks have moved" in line
    assert "cutedsl_moe_max_num_tokens" in line
    monkeypatch.setenv("MOE_GEMM_STRICT", "1")
    with pytest.raises(UnsupportedError, match="hooks have moved"):
        start(MODEL)


def test_a_moved_hook_adds_no_backend(caplog, monkeypatch):
    added = []
    monkeypatch.setattr(internals, "add_moe_runner_backend_choices", added.extend)
    monkeypatch.delattr(runtime_context, "publish")
    monkeypatch.setattr(sys, "argv", ["sglang", "serve", *OURS.split()])
    entry.register()
    assert not added
    assert [record.levelname for record in caplog.records] == ["ERROR"]
    assert "whose hooks have moved" in caplog.text
