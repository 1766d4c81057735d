"""W4A8 refuses weights of which it would lose some that matter, and takes all others."""

import pytest
import torch
from safetensors.torch import save_file

from moe_gemm import FusedMoE
from moe_gemm.formats import folding
from moe_gemm.formats.registry import FORMATS

OUTLIERS = {"mxfp4": 2.0**20, "nvfp4": 2.0**15}
"""NVFP4's own scales cannot span much more."""
pytestmark = pytest.mark.parametrize("name", OUTLIERS)


def gaussian(seed=0):
    return torch.randn(3, 3, 64, 64, generator=torch.Generator().manual_seed(seed)) / 16


def quantized(name, values):
    return [FORMATS[name].quantize(matrix) for matrix in values]


def with_outlier(name, matrix=2):
    values = gaussian()
    values[matrix, 1, 5, 0] = OUTLIERS[name] / 4
    return values


@pytest.mark.parametrize(("matrix", "kind"), [(0, "gate"), (1, "up"), (2, "down")])
def test_one_row_that_would_lose_ordinary_weights_is_refused(name, matrix, kind):
    weights = quantized(name, with_outlier(name, matrix))
    with pytest.raises(ValueError, match=f"lose weights of {kind}: row 5 of expert 1.*w4a16"):
        FusedMoE(*weights, precision="w4a8")
    assert FusedMoE(*weights).precision == "w4a16"


def test_every_way_of_loading_refuses_it_and_changes_nothing(name, tmp_path):
    layer = FusedMoE(*quantized(name, gaussian(1)), precision="w4a8")
    before = [tensor.clone() for tensor in layer.expert_tensors()]
    values = with_outlier(name)
    state = FusedMoE(*quantized(name, values)).state_dict()
    with pytest.raises(ValueError, match="lose weights"):
        layer.load_weights(*quantized(name, values))
    with pytest.raises(RuntimeError, match="lose weights"):
        layer.load_state_dict(state)
    assert all(map(torch.equal, layer.expert_tensors(), before))
    with pytest.raises(RuntimeError, match="lose weights"):
        layer.to("meta").load_state_dict(state, assign=True)
    tensors = {
        f"model.layers.0.mlp.experts.{index}.{kind}_proj.weight": matrix.bfloat16()
        for kind, stack in zip(("gate", "up", "down"), values, strict=True)
        for index, matrix in enumerate(stack)
    }
    save_file(tensors, tmp_path / "model.safetensors")
    options = {"quantize": name, "precision": "w4a8", "activation": layer.activation}
    with pytest.raises(ValueError, match="lose weights"):
        FusedMoE.from_checkpoint(tmp_path, 0, device="cpu", **options)


@pytest.mark.parametrize("size", [1, 2.0**5])
@pytest.mark.parametrize("dormant", [0, 1e-30, 1e-9, 2.0**-20, 2.0**-16])
def test_dormant_blocks_load_and_cost_no_accuracy(name, size, dormant):
    values = gaussian() * size
    values[..., 32:] *= dormant
    values[:, 0] *= dormant
    weights = quantized(name, values)
    call = (
        gaussian(2)[0, 0].bfloat16() * 16,
        torch.ones(64, 1, dtype=torch.int32),
        torch.ones(64, 1),
    )
    exact, folded = (FusedMoE(*weights, precision=p)(*call).float() for p in ("w4a16", "w4a8"))
    assert (folded - exact).norm() < 0.1 * exact.norm()


def test_the_shortcuts_change_no_verdict(name, monkeypatch):
    def is_refused(matrix):
        try:
            FORMATS[name].check_precision("up", matrix, "w4a8")
        except ValueError:
            return True
        return False

    generator, matrices = torch.Generator().manual_seed(0), []
    for _ in range(100):
        top, depth = torch.randint(20, (2,), generator=generator).tolist()
        values = torch.randn(1, 4, 256, generator=generator) * 2.0 ** (top - 6)
        values[..., 32:] *= 2.0**-depth
        matrices.append(FORMATS[name].quantize(values))
    verdicts = list(map(is_refused, matrices))
    monkeypatch.setattr(folding, "WORST_ERROR", 1e6)
    monkeypatch.setattr(folding, "_may_lose", lambda *_: True)
    assert list(map(is_refused, matrices)) == verdicts and 5 < sum(verdicts) < 50


def test_the_codes_of_large_weights_with_dormant_blocks_are_not_read(name, monkeypatch):
    values = gaussian() * 2.0**12
    values[..., 32:] *= 1e-12
    weights = quantized(name, values)
    monkeypatch.setattr(type(weights[0]), "dequantize", None)
    assert FusedMoE(*weights, precision="w4a8").precision == "w4a8"
