"""What stays on vLLM's own kernels, and what the operator is told."""

import pytest

from moe_gemm.integrations.serving.startup_report import UnsupportedError
from moe_gemm.integrations.vllm import register
from tests.support.cases import run_python
from tests.support.vllm.models import EXPORTS, Variant
from tests.support.vllm.ranks import method_owners
from tests.support.vllm.server import attach_to_changed_vllm

MODELOPT = EXPORTS / "qwen3_modelopt"


def assert_declined(server, reason, *args, **options):
    assert server.call(method_owners, *args, **options) == {"vllm"}
    (line,) = (line for line in server.take_log().splitlines() if "moe-gemm" in line)
    assert "cannot run model.layers.0.mlp.experts and the layers like it" in line
    assert reason in line


@pytest.mark.parametrize("switch", ["", "0"])
def test_switched_off_it_imports_nothing(switch):
    program = (
        "import sys; from moe_gemm.integrations.vllm import register; register(); "
        "print(*(name for name in sys.modules if name.startswith(('moe_gemm', 'torch', 'vllm'))))"
    )
    imported = run_python("-c", program, MOE_GEMM_VLLM=switch).split()
    assert sorted(imported) == ["moe_gemm", "moe_gemm.integrations", "moe_gemm.integrations.vllm"]


def test_a_mistyped_switch_is_an_error(monkeypatch):
    monkeypatch.setenv("MOE_GEMM_VLLM", "yes")
    with pytest.raises(ValueError, match=r"MOE_GEMM_VLLM must be .* got 'yes'"):
        register()


def test_an_ordinary_layer_is_taken(server):
    assert server.call(method_owners, MODELOPT) == {"moe_gemm"}


@pytest.mark.parametrize(
    ("reason", "options"),
    [
        ("LoRA", {"enable_lora": True}),
        ("--monokernel", {"kernel_config": {"monokernel": True}}),
        ("--monokernel", {"additional_config": {"decode_backend": "latency_specialized"}}),
        ("routed scaling", {"layer_options": {"routed_scaling_factor": 2}, "is_monolithic": True}),
        ("offloading", {"cpu_offload_gb": 1}),
        ("the activation relu2 ", {"layer_options": {"activation": "relu2"}}),
        ("silu with swiglu_alpha=1.5", {"layer_options": {"swiglu_alpha": 1.5}}),
        ("16", {"layer_options": {"intermediate_size": 24}}),
    ],
)
def test_what_we_cannot_do_stays_with_one_line(server, reason, options):
    assert_declined(server, reason, MODELOPT, **options)


@pytest.mark.parametrize("architecture", ["ErgoForCausalLM", "ZayaForCausalLM"])
def test_a_model_that_needs_a_stock_kernel_stays(server, architecture):
    assert_declined(server, f"{architecture} is tied", MODELOPT, architecture=architecture)


def test_an_unknown_format_stays(server, tmp_path):
    variant = Variant("qwen3_modelopt")
    variant.config["quantization_config"] = {"quant_method": "modelopt", "quant_algo": "MXFP8"}
    assert_declined(server, "ModelOptMxFp8FusedMoE", variant.save(tmp_path / "model"))


def test_strict_mode_makes_it_an_error(server, monkeypatch):
    monkeypatch.setenv("MOE_GEMM_STRICT", "1")
    with pytest.raises(UnsupportedError, match=r"LoRA is not supported.*MOE_GEMM_STRICT=1"):
        server.call(method_owners, MODELOPT, enable_lora=True)


def test_a_mistyped_precision_is_an_error(server, monkeypatch):
    monkeypatch.setenv("MOE_GEMM_PRECISION", "w4a9")
    with pytest.raises(ValueError, match=r"MOE_GEMM_PRECISION must be .*w4a8"):
        server.call(method_owners, MODELOPT)


def test_moved_hooks_get_a_plain_message(server, monkeypatch):
    assert not server.call(attach_to_changed_vllm)
    assert "hooks have moved (FusedMoEExpertsModular.apply now takes" in server.take_log()
    monkeypatch.setenv("MOE_GEMM_STRICT", "1")
    with pytest.raises(UnsupportedError, match="hooks have moved"):
        server.call(attach_to_changed_vllm)
