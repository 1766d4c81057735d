"""By default, a layer rounds its activations no further than its checkpoint says."""

import json
import re

import pytest
import torch

from autotune import Device
from moe_gemm import quantize_fp8
from tests.checkpoint.folders import EXPORTS, SILU, load, per_expert, read_all, save

FP8, FP4 = ({"type": "float", "num_bits": bits} for bits in (8, 4))


def groups(*rows):
    keys = ("targets", "weights", "input_activations")
    listed = {str(n): dict(zip(keys, row, strict=True)) for n, row in enumerate(rows)}
    return {"quant_method": "compressed-tensors", "config_groups": listed}


def quark(weight, inputs, **layers):
    whole = {"weight": {"dtype": weight}, "input_tensors": inputs and {"dtype": inputs}}
    return {"quant_method": "quark", "global_quant_config": whole, "layer_quant_config": layers}


@pytest.mark.parametrize(
    ("stated", "precision"),
    [
        ({}, "w8a8"),
        (groups((["Linear"], FP8, FP8)), "w8a8"),
        (groups((["Linear"], FP8, None)), "w8a16"),
        (groups((["re:renamed.*"], FP8, None)), "w8a16"),
        (groups((["Linear"], FP8, FP8), (["re:.*experts.*"], FP8, None)), "w8a16"),
        (groups((["Linear"], FP8, FP8), (["re:.*down_proj$"], FP8, None)), "w8a16"),
        (groups((["re:.*attn.*"], FP8, None), (["Linear"], FP8, FP8)), "w8a8"),
        (quark("fp8_e4m3", "fp8_e4m3"), "w8a8"),
        (quark("fp8_e4m3", None), "w8a16"),
        (quark("fp8_e4m3", "fp8_e4m3", **{"*experts*": {"weight": {"dtype": "fp8"}}}), "w8a16"),
        ({"quant_method": "fp8", "activation_scheme": "static"}, "w8a8"),
        ({"quant_method": "fp8", "activation_scheme": None}, "w8a16"),
        ({"quant_method": "modelopt", "quant_algo": "FP8_PB_WO"}, "w8a16"),
    ],
)
def test_fp8(case, folder, check, stated, precision):
    matrices = [quantize_fp8(matrix.dequantize(), "channel") for matrix in case.matrices]
    tensors = per_expert(
        matrices, lambda stem, m: {f"{stem}.weight": m.codes, f"{stem}.weight_scale": m.scales}
    )
    save(folder, tensors, SILU | {"quantization_config": stated})
    assert load(folder).precision == precision
    assert f"runs as {precision}" in check(folder)[1]
    assert load(folder, precision="w8a8").precision == "w8a8"


@pytest.mark.parametrize(
    ("stated", "precision"),
    [
        ({"quant_algo": "NVFP4"}, "w4a4"),
        ({"quant_algo": "W4A16_NVFP4"}, "w4a16"),
        ({"quant_algo": "W4A8_NVFP4_FP8"}, "w4a16"),
        (
            groups((["Linear"], FP4, None)) | {"quant_method": "modelopt", "quant_algo": "NVFP4"},
            "w4a16",
        ),
        (groups((["Linear"], FP4, None)), "w4a16"),
        (groups((["Linear"], FP4, FP4)), "w4a4"),
        ({"quant_method": "fp8", "moe_quant_algo": "NVFP4"}, "w4a4"),
        (quark("fp4", "fp8_e4m3"), "w4a16"),
    ],
)
@pytest.mark.parametrize("file", ["config.json", "hf_quant_config.json"])
def test_nvfp4_with_input_scales_on_blackwell(case, folder, monkeypatch, file, stated, precision):
    monkeypatch.setattr(Device, "of", lambda _: Device("sm_100", "NVIDIA B200", 148))
    key = "quantization_config" if file == "config.json" else "quantization"
    (save(folder, per_expert(case.matrices)) / file).write_text(json.dumps(SILU | {key: stated}))
    assert load(folder, backend="torch").precision == precision
    assert load(folder, backend="torch", input_scales=(1, 1)).precision == "w4a4"


def test_the_scales_of_fp8_inputs_do_not_serve_w4a4(case, folder):
    config = SILU | {"quantization_config": {"quant_algo": "W4A8_NVFP4_FP8"}}
    with pytest.raises(ValueError, match="calibrated for FP8 inputs"):
        load(save(folder, per_expert(case.matrices), config), precision="w4a4")


@pytest.mark.parametrize("has_long_names", [False, True])
def test_quarks_input_scales_serve_w4a4(folder, has_long_names):
    source = EXPORTS / "qwen3_nvfp4_quark"
    tensors = read_all(source)
    expected = [
        max(t for name, t in tensors.items() if re.search(rf"({leaves})_proj.input_scale_2", name))
        for leaves in ("gate|up", "down")
    ]
    if has_long_names:
        for short, long in (("_scale_2", "_quantizer.1.scale"), ("_scale", "_quantizer.0.scale")):
            tensors = {name.replace(short, long): tensor for name, tensor in tensors.items()}
    save(folder, tensors, json.loads((source / "config.json").read_text()))
    scales = load(folder, 0, precision="w4a4").state_dict()["input_scales"]
    assert torch.equal(scales, torch.stack(expected))
