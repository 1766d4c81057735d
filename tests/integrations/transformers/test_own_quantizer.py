"""What transformers' FP8 quantiser saves loads with the values that it held in memory."""

import pytest
import torch

from moe_gemm import FusedMoE, load_pretrained
from tests.checkpoint.folders import load
from tests.checkpoint.test_formats import values_in

transformers = pytest.importorskip("transformers")
from tests.checkpoint.models import random_model  # noqa: E402

QUANTIZER = "transformers.quantizers.quantizer_finegrained_fp8.FineGrainedFP8HfQuantizer"


def dequantized(experts, leaf):
    codes, scales = (getattr(experts, leaf + suffix).float() for suffix in ("", "_scale_inv"))
    return codes * scales.kron(
        torch.ones(codes[0].shape[0] // scales.shape[1], codes.shape[2] // scales.shape[2])
    )


@pytest.mark.parametrize(
    ("family", "intermediate", "options", "weights"),
    [
        ("qwen3_moe", 256, {}, "fp8"),
        ("qwen3_moe", 256, {"scale_fmt": "ue8m0"}, "fp8"),
        ("qwen3_moe", 256, {"weight_block_size": None}, "fp8_tensor"),
        ("qwen3_moe", 96, {"weight_block_size": (64, 32)}, "bf16"),
        ("mixtral", 256, {"activation_scheme": "static"}, "fp8"),
        ("granitemoe", 256, {}, "fp8"),
    ],
)
@pytest.mark.filterwarnings("ignore:no layer holds FP8 in blocks")
def test_fp8(tmp_path, folder, check, monkeypatch, family, intermediate, options, weights):
    sizes = dict.fromkeys(("intermediate_size", "moe_intermediate_size"), intermediate)
    model = random_model(family, hidden_size=128, head_dim=64, num_hidden_layers=1, **sizes)
    model.save_pretrained(tmp_path / "floats")
    # It asks for a GPU to run the model on, but quantises without one.
    monkeypatch.setattr(f"{QUANTIZER}.validate_environment", lambda *_, **__: None)
    theirs = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path / "floats",
        dtype=torch.bfloat16,
        quantization_config=transformers.FineGrainedFP8Config(**options),
    )
    (experts,) = (module for name, module in theirs.named_modules() if name.endswith(".experts"))
    expected = [
        *dequantized(experts, "gate_up_proj").chunk(2, 1),
        dequantized(experts, "down_proj"),
    ]
    if weights == "bf16":
        expected = [values.bfloat16().float() for values in expected]
    theirs.save_pretrained(folder)
    torch.testing.assert_close(values_in(load(folder, 0), weights), expected, rtol=0, atol=0)
    assert not check(folder)[0]
    assert any(isinstance(m, FusedMoE) for m in load_pretrained(folder, device="cpu").modules())
