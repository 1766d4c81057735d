"""The fragments in the docs of 0.1.0, as they stood. `test_docs.py` runs its complete examples."""

import pytest
import torch

import autotune
import moe_gemm
from moe_gemm import FusedMoE, NVFP4Tensor, TilePolicy, quantize_nvfp4
from tests.support.cases import ROOT, assert_all, uniform_inputs, uniform_matrices


def test_weights():
    tensor = torch.randn(8, 16, 32)
    w = quantize_nvfp4(tensor)
    w = NVFP4Tensor(w.codes, w.block_scales, w.global_scale)
    assert (w.dequantize() - tensor).norm() < 0.12 * tensor.norm()
    assert (w[4:8].shape, w.to("cpu").device.type) == ((4, 16, 32), "cpu")


def test_building_tuning_and_calling(device):
    gate, up, down = uniform_matrices(device)
    layer = FusedMoE(gate, up, down, num_experts=256, expert_offset=64)
    with autotune.tuning():
        layer.warmup(max_tokens=2, top_k=2, dtype=torch.bfloat16)
        layer.warmup(2, top_k=2)
    x, topk_ids, topk_weights = uniform_inputs(device, ids=(64, 65))
    y = layer(x, topk_ids, topk_weights, out=None, workspace=None, expert_counts=None)
    assert_all(y, 54)


def test_input_from_a_dispatcher(device):
    layer, (experts, capacity) = FusedMoE(*uniform_matrices(device)), (8, 2)
    x = torch.full((experts, capacity, 256), 6.0, dtype=torch.bfloat16, device=device)
    counts = torch.tensor([2, 1, 0, 0, 0, 0, 0, 0], device=device)
    layer.warmup(experts * capacity, top_k=1, expert_major=True)
    y = layer(x.flatten(0, 1), expert_counts=counts)
    assert y[:, 0].tolist() == [36, 36, 72] + [0] * 13


@pytest.mark.filterwarnings("ignore:.*unused")
def test_a_pin_and_recording(device, tmp_path, monkeypatch):
    gate, up, down = uniform_matrices(device)
    layer = FusedMoE(gate, up, down, policy=TilePolicy(fc2_n_tile=128))
    assert_all(layer(*uniform_inputs(device)), 54)
    monkeypatch.setenv("MOE_GEMM_RECORD_DIR", str(tmp_path / "recorded"))
    moe_gemm.record_expert_counts(uniform_inputs("cpu")[1], num_experts=256)
    assert len(list(tmp_path.glob("recorded/expert_counts-*.csv"))) == 1


def test_generating_from_the_export_at_its_old_path(monkeypatch):
    pytest.importorskip("transformers")
    monkeypatch.chdir(ROOT)
    model = moe_gemm.load_pretrained("tests/checkpoints/exports/qwen3_modelopt")
    prompt = torch.tensor([[1, 2, 3, 4]], device=model.device)
    assert len(model.generate(prompt, max_new_tokens=8)[0].tolist()) == 12
    assert any(isinstance(module, FusedMoE) for module in model.modules())
