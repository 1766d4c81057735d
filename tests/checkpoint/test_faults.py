"""Each fault stops the loader with the tensor's name, and `moe-gemm check` lists it."""

import json
import pickle
import re

import pytest
import torch

from autotune import Device
from moe_gemm import ReLU2
from moe_gemm.formats.packings.nvfp4_fragments import NVFP4_FRAGMENTS
from moe_gemm.formats.packings.nvfp4_images import NVFP4_IMAGES
from moe_gemm.formats.storage import PackedWeights
from tests.checkpoint.folders import (
    EXPORTS,
    KINDS,
    PREFIX,
    SILU,
    by_expert_pairs,
    compressed_tensors,
    fused,
    load,
    matrices_of,
    modelopt,
    per_expert,
    plain,
    save,
)

STEM = f"{PREFIX}.2.up_proj"
FP8 = torch.float8_e4m3fn


def scales_with(byte):
    scales = torch.full((80, 4), 0x38, dtype=torch.uint8)
    scales[17, 3] = byte
    return scales.view(FP8)


def changed(tensors, stem, changes):
    merged = tensors | {f"{stem}{part}": tensor for part, tensor in changes.items()}
    return {name: tensor for name, tensor in merged.items() if tensor is not None}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({".weight": None}, ".weight is missing"),
        ({".weight_scale": None}, ".weight_scale is missing"),
        ({".weight_scale_2": None}, ".weight_scale_2 is missing"),
        ({".weight_scale": scales_with(0x7F)}, ".weight_scale .* nan for output 17, block 3"),
        ({".weight_scale": scales_with(0xB8)}, ".weight_scale .* got -1.0"),
        ({".weight_scale_2": torch.tensor(float("nan"))}, ".weight_scale_2 .* got nan"),
        ({".weight_scale_2": torch.tensor(0.0)}, ".weight_scale_2 must be positive"),
        ({".weight_scale_2": torch.ones(2)}, ".weight_scale_2 must have one value"),
        ({".weight_scale_2": torch.tensor(1)}, ".weight_scale_2 must hold floats"),
        ({".weight_scale": torch.ones(80, 2, dtype=torch.uint8)}, ".weight_scale .* MXFP4"),
        ({".weight_scale": torch.ones(80, 2).to(FP8)}, ".weight_scale .* one scale per 16"),
        ({".weight": torch.ones(80, 64).to(FP8)}, ".weight_scale must hold floats or e8m0"),
        ({".weight": torch.ones(80, 8, dtype=torch.int32)}, ".weight .* INT4"),
        ({".weight": torch.ones(80, 64)}, ".weight is F32"),
        ({".weight": torch.ones(9, dtype=torch.uint8)}, ".weight must have shape"),
        ({".weight": None, ".qweight": torch.ones(8, 8).int()}, ".scales is missing"),
        ({".pre_quant_scale": torch.ones(64)}, ".pre_quant_scale belongs to AWQ"),
        ({".svdquant_lora_a": torch.ones(2, 64)}, ".svdquant_lora_a is not part of ModelOpt NVFP4"),
        (
            {".weight": torch.ones(64, 32).byte(), ".weight_scale": torch.ones(64, 4).to(FP8)},
            r".weight holds \[64, 64\] .* \[80, 64\]",
        ),
    ],
)
def test_a_faulty_tensor_is_named(case, folder, assert_refused, changes, message):
    save(folder, changed(per_expert(case.matrices), STEM, changes))
    assert_refused(folder, STEM + message)


def test_a_reciprocal_of_zero_is_named(case, folder, assert_refused):
    tensors = per_expert(case.matrices, compressed_tensors)
    save(folder, changed(tensors, STEM, {".weight_global_scale": torch.zeros(1)}))
    assert_refused(folder, f"{STEM}.weight_global_scale must be positive and finite, got 0.0")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"": None}, " is missing"),
        ({"_weight_scale": None}, "_weight_scale is missing"),
        ({"_weight_scale_2": torch.tensor([1, 1, 1, torch.inf, 1])}, r"_weight_scale_2\[3\] must"),
        ({"_bias": torch.ones(5, 63)}, r"_bias must be floats of shape \[5, 64\]"),
        ({"_bias": torch.ones(5, 64).index_fill(0, torch.tensor(1), torch.nan)}, r"_bias\[1\] has"),
    ],
)
def test_a_faulty_stack_is_named(case, folder, assert_refused, changes, message):
    save(folder, changed(fused(case.matrices), f"{PREFIX}.down_proj", changes))
    assert_refused(folder, f"{PREFIX}.down_proj{message}")


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"n_routed_experts": 6}, "config.json: n_routed_experts is 6, but .* has 5 experts"),
        ({"num_experts": 4}, "config.json: num_experts is 4, but .* has 5 experts"),
        ({"num_experts": 10**9}, "config.json: num_experts is 1000000000, but"),
        ({"num_experts": "5"}, "num_experts must be a positive integer"),
        ({"hidden_act": "mish"}, "hidden_act must be .* got 'mish'"),
        ({"hidden_act": "relu2"}, "0.gate_proj is there, but has no use"),
        ({"swiglu_limit": "7"}, "config.json: SwiGLU's limit must be a number"),
    ],
)
def test_a_config_that_does_not_fit(case, folder, assert_refused, config, message):
    assert_refused(save(folder, per_expert(case.matrices), SILU | config), message)


def test_run_time_rotations_are_refused(case, folder, assert_refused):
    transforms = {"config_groups": {"R4": {"apply": [{"location": "input", "targets": ["down"]}]}}}
    config = SILU | {"quantization_config": {"transform_config": transforms}}
    assert_refused(save(folder, per_expert(case.matrices), config), "rotates activations")


def test_lost_gates_do_not_pass_for_an_ungated_model(case, folder, assert_refused):
    save(folder, per_expert((None, *case.matrices[1:])))
    assert_refused(folder, f"{PREFIX}.0.gate_proj is missing")


def test_an_unknown_tensor_or_a_lone_bias_is_not_dropped(case, folder, assert_refused):
    tensors = per_expert(case.matrices)
    save(folder, tensors | {f"{PREFIX}.norm.weight": torch.ones(64)})
    assert_refused(folder, f"{PREFIX}.norm.weight is no part of an expert")
    save(folder, tensors | {f"{STEM}.bias": torch.ones(80)})
    assert_refused(folder, f"{PREFIX}.0.up_proj.bias is missing", only=False)


def test_the_order_of_gate_and_up_is_not_guessed(case, folder, assert_refused):
    save(folder, fused(case.matrices, input_major=True), {"hidden_act": "silu"})
    assert_refused(folder, "gate_up_proj: .* no model_type")


def test_nan_in_floats(case, folder, check):
    stacks = {"gate_up_proj": torch.ones(2, 32, 16), "down_proj": torch.ones(2, 16, 16)}
    stacks["down_proj"][1, 2, 3] = torch.nan
    save(folder, {f"{PREFIX}.{leaf}": stack for leaf, stack in stacks.items()})
    with pytest.raises(ValueError, match=r"down_proj\[1\] has NaN") as error:
        load(folder, quantize=True)
    faults, out = check(folder)
    assert faults == [str(error.value)]
    assert re.search("note: .* is F32, not quantised; pass a format's name", out)


@pytest.mark.parametrize("shard_of", [None, by_expert_pairs])
def test_a_truncated_file_is_named(case, folder, assert_refused, shard_of):
    file = sorted(save(folder, per_expert(case.matrices), SILU, shard_of).glob("*.safetensors"))[-1]
    whole = file.read_bytes()
    for start in (whole[:-3000], whole[:100], b"", b"version https://git-lfs"):
        file.write_bytes(start)
        assert_refused(folder, f"{file.name}.* is truncated, or is not a safetensors file")


def test_faults_of_shards(case, folder, assert_refused):
    save(folder, per_expert(case.matrices), shard_of=by_expert_pairs)
    index = folder / "model.safetensors.index.json"
    homes = json.loads(index.read_text())["weight_map"]
    for home, message in [
        ("model-0.safetensors", f"{STEM}.weight is missing from model-0.safetensors"),
        ("model-9.safetensors", f"model-9.safetensors, which holds {STEM}.weight, is missing"),
        ("../model-1.safetensors", "outside its folder"),
        (None, "must have a weight_map"),
    ]:
        index.write_text(json.dumps({"weight_map": homes | {f"{STEM}.weight": home}}))
        assert_refused(folder, message)
    index.write_text("{")
    assert_refused(folder, "index.json is not valid JSON")
    index.unlink()
    save(folder, modelopt(STEM, case.matrices[1][0]))
    assert_refused(folder, f"{STEM}.* is in both model-1.safetensors and model.safetensors")


def test_a_pickle_is_never_opened(folder, assert_refused):
    class Marker:
        def __reduce__(self):
            return (folder / "unpickled").touch, ()

    folder.mkdir()
    (folder / "pytorch_model.bin").write_bytes(pickle.dumps(Marker()))
    assert_refused(folder, "pytorch_model.bin is a pickle")
    assert_refused(folder / "pytorch_model.bin", "pytorch_model.bin is a pickle")
    assert not (folder / "unpickled").exists()


def test_a_dense_model_or_no_folder(folder, assert_refused):
    with pytest.raises(FileNotFoundError, match="not a local folder"):
        load(folder)
    assert_refused(save(folder, {"lm_head.weight": torch.ones(2, 2)}), "has no tensors named like")


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"layer": 0}, ValueError, f"layer 0 has no experts.*{PREFIX}"),
        ({"layer": "3"}, ValueError, "layer must be an int or a prefix"),
        ({"layer": 3.0}, TypeError, "layer must be an int"),
        ({"ep_rank": 2, "ep_size": 2}, ValueError, "ep_rank must be below ep_size"),
        ({"tp_rank": -1}, ValueError, "tp_rank must be at least 0"),
        ({"ep_size": 6}, ValueError, "ep_size must be at most the 5 experts"),
        ({"tp_size": 6}, ValueError, "tp_size must be at most 5"),
        ({"quantize": "no"}, TypeError, "quantize must be False or one of"),
        ({"expert_offset": 1}, TypeError, "expert_offset cannot be given"),
        ({"activation": ReLU2()}, ValueError, "gate_proj is there"),
        ({"precision": "w8a8"}, ValueError, "precision must be"),
    ],
)
def test_wrong_arguments(case, folder, options, error, message):
    with pytest.raises(error, match=message):
        load(save(folder, per_expert(case.matrices)), **options)


@pytest.mark.parametrize("name", ["qwen3_modelopt", "qwen3_llm_compressor", "gpt_oss_modelopt"])
def test_check_passes_real_exports(check, name):
    faults, out = check(EXPORTS / name)
    assert not faults
    assert "E 4, H 64, I 48; SwiGLU" in out


def test_check_lists_every_fault_at_once(case, folder, check):
    other = PREFIX.replace("3", "4")
    attention = "model.layers.3.self_attn.q_proj"
    tensors = per_expert(case.matrices) | per_expert(case.matrices, prefix=other)
    planted = {
        f"{STEM}.weight_scale": scales_with(0xFF),
        f"{STEM}.weight_scale_2": torch.tensor(torch.nan),
        f"{STEM}.input_scale": torch.tensor(0.0),
        f"{other}.0.gate_proj.weight": None,
        f"{other}.4.down_proj.input_scale": None,
        f"{attention}.weight_scale": scales_with(0x7F),
    }
    tensors |= modelopt(attention, case.matrices[0][0])
    tensors["model.layers.5.mlp.gate.weight"] = torch.ones(5, 64)
    save(folder, changed(tensors, "", planted))
    expected = {*planted, "model.layers.5.mlp.experts.*"}
    assert {fault.split()[0] for fault in check(folder, "--precision", "w4a4")[0]} == expected
    weights_only = {fault.split()[0] for fault in check(folder, "--precision", "w4a16")[0]}
    assert weights_only == {name for name in expected if "input_scale" not in name}


def test_check_wants_input_scales_only_where_loading_does(case, folder, check, monkeypatch):
    tensors = fused(case.matrices)
    config = SILU | {"quantization_config": {"quant_method": "modelopt", "quant_algo": "NVFP4"}}
    save(folder, {name: t for name, t in tensors.items() if "input_scale" not in name}, config)
    faults, out = check(folder)
    assert not faults
    assert "runs as w4a16, w4a8\n" in out
    assert len(check(folder, "--precision", "w4a4")[0]) == 2
    save(folder, tensors | {f"{PREFIX}.down_proj_input_scale": torch.tensor(0.0)})
    faults, out = check(folder)
    assert not faults
    assert "note: W4A4, the default on Blackwell, would not load" in out
    monkeypatch.setattr(Device, "of", lambda _: Device("sm_100", "NVIDIA B200", 148))
    assert "down_proj_input_scale[0] must be positive" in check(folder)[0][0]


def test_check_reports_what_each_rank_loads(check):
    folder = EXPORTS / "qwen3_modelopt"
    _, out = check(folder, "--ep-size", 3, "--tp_size", 2)
    for label, ep_rank, tp_rank in [("0, tp_rank 0", 0, 0), ("1 to 2, tp_rank 1", 2, 1)]:
        ranks = {"ep_rank": ep_rank, "ep_size": 3, "tp_rank": tp_rank, "tp_size": 2}
        layer = load(folder, 0, **ranks)
        matrices = dict(zip(KINDS, matrices_of(layer), strict=True))
        sizes = [sum(tensor.nbytes for tensor in layer.state_dict().values())]
        for packing in (NVFP4_FRAGMENTS, NVFP4_IMAGES):
            packed = PackedWeights(matrices, torch.device("cpu"), packing)
            sizes.append(sum(g.data.nbytes + g.scales.nbytes for g in (packed.fc1, packed.fc2)))
        (line,) = (line for line in out.splitlines() if f"ep_rank {label}:" in line)
        assert re.findall(r"(\d+) bytes", line) == [str(2 * size) for size in sizes]  # two layers


@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
def test_a_bfloat16_checkpoint_is_sized_and_checked(case, folder, check, assert_refused, value):
    stacks = [matrix.dequantize().bfloat16() for matrix in case.matrices]
    _, out = check(save(folder, plain(stacks)))
    as_stored, quantized = (
        sum(tensor.nbytes for tensor in load(folder, quantize=q).state_dict().values())
        for q in (False, True)
    )
    assert f": {as_stored} bytes; with quantize='nvfp4', {quantized} bytes" in out
    stacks[1][2, 7, 9] = value
    assert_refused(save(folder, plain(stacks)), f"{STEM}.weight has NaN or infinite")
