import itertools
import json
import sys
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file

from autotune import Device
from moe_gemm import FusedMoE, NVFP4Tensor, SwiGLU, quantize_nvfp4
from moe_gemm.checkpoint import source
from moe_gemm.formats.packings.nvfp4_fragments import NVFP4_FRAGMENTS
from moe_gemm.formats.packings.nvfp4_images import NVFP4_IMAGES
from moe_gemm.formats.storage import PackedWeights
from tests.checkpoint.folders import (
    EXPORTS,
    KINDS,
    LEAVES,
    PREFIX,
    SILU,
    assert_holds,
    by_expert_pairs,
    compressed_tensors,
    fused,
    join,
    load,
    matrices_of,
    modelopt,
    per_expert,
    plain,
    save,
)
from tests.support import cases, reference
from tests.support.cases import assert_all, uniform_inputs, uniform_matrices

FORMS = pytest.mark.parametrize("form", [modelopt, compressed_tensors])
GPT_OSS = {"model_type": "gpt_oss", "hidden_act": "silu"}
LAYOUTS = {
    "per expert": (per_expert, SILU),
    "fused": (fused, SILU),
    "llama 4": (lambda m: fused(m, True), {"model_type": "llama4", "text_config": SILU}),
    "gpt-oss": (lambda m: fused(m, True, True), GPT_OSS),
}
INPUT_SCALE_PARTS = {modelopt: "input_scale", compressed_tensors: "input_global_scale"}


def assert_same_values(ours, theirs):
    """ModelOpt multiplies the three factors in another order, which shows in float32's last bit."""
    torch.testing.assert_close(ours.to(theirs.dtype), theirs, rtol=2**-22, atol=0)


@pytest.mark.parametrize("tool", ["modelopt", "llm_compressor"])
@pytest.mark.parametrize("number", [0, 1])
def test_real_exports_match_their_tool(device, tool, number):
    theirs = load_file(EXPORTS / f"qwen3_{tool}.dequantized.safetensors")
    layer = load(EXPORTS / f"qwen3_{tool}", number, device)
    for leaf, matrix in zip(LEAVES, matrices_of(layer), strict=True):
        names = [f"model.layers.{number}.mlp.experts.{expert}.{leaf}" for expert in range(4)]
        assert_same_values(matrix.dequantize(), torch.stack([theirs[name] for name in names]))


def test_a_real_fused_export_matches_its_tool():
    theirs = load_file(EXPORTS / "gpt_oss_modelopt.dequantized.safetensors")
    layer = load(EXPORTS / "gpt_oss_modelopt", 0)
    gate, up, down = (matrix.dequantize() for matrix in matrices_of(layer))
    assert_same_values(join(gate, up, True), theirs["model.layers.0.mlp.experts.gate_up_proj"])
    assert_same_values(down, theirs["model.layers.0.mlp.experts.down_proj"])


@FORMS
def test_reciprocal_scale_conventions(device, folder, form):
    save(folder, per_expert(uniform_matrices("cpu"), form))
    assert_all(load(folder, device=device)(*uniform_inputs(device)), 54)


@FORMS
def test_gate_and_up_scales_stay_apart(folder, form):
    save(folder, per_expert(uniform_matrices("cpu", up_scale=1 / 256), form))
    assert_all(load(folder)(*uniform_inputs("cpu")), 216)


@pytest.mark.parametrize(
    ("prefix", "leaves", "config"),
    [
        ("layers.3.ffn.experts", ("w1", "w3", "w2"), SILU),
        ("model.layers.3.block_sparse_moe.experts", ("w1", "w3", "w2"), SILU),
        ("model.layers.3.block_sparse_moe.experts", LEAVES, SILU),
        ("model.language_model.layers.3.experts", LEAVES, {"text_config": SILU}),
        ("backbone.layers.3.mixer.experts", LEAVES, {"mlp_hidden_act": "relu2", **SILU}),
    ],
)
def test_namings(case, folder, prefix, leaves, config):
    gate, up, down = case.matrices
    matrices = (None if "mlp_hidden_act" in config else gate, up, down)
    others = per_expert(uniform_matrices("cpu"), prefix=prefix.replace("3", "13"), leaves=leaves)
    shared = modelopt(prefix.replace("experts", "shared_experts.up_proj"), up[0])
    save(folder, per_expert(matrices, prefix=prefix, leaves=leaves) | others | shared, config)
    assert_holds(load(folder), matrices)


def test_a_prediction_head_is_loaded_only_by_its_prefix(case, folder):
    head = "mtp.layers.3.mlp.experts"
    save(folder, per_expert(case.matrices) | per_expert(uniform_matrices("cpu"), prefix=head))
    assert_holds(load(folder), case.matrices)
    assert_holds(load(folder, head), uniform_matrices("cpu"))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_ranks_hold_exact_slices_that_add_up(case, folder, layout):
    write, config = LAYOUTS[layout]
    save(folder, write(case.matrices), config)
    assert_holds(load(folder), case.matrices)
    inputs, total = case.inputs(9), 0
    for (ep_rank, experts), (tp_rank, channels) in itertools.product(
        enumerate([slice(0, 3), slice(3, 5)]),
        enumerate([slice(0, 32), slice(32, 64), slice(64, 80)]),
    ):
        ranks = {"ep_rank": ep_rank, "ep_size": 2, "tp_rank": tp_rank, "tp_size": 3}
        layer = load(folder, activation=SwiGLU(), **ranks)
        assert_holds(layer, case.matrices, experts, channels)
        total += layer(*inputs).double()
    reference.assert_matches(total, case.expected(inputs))


@pytest.mark.hopper
@pytest.mark.parametrize("layout", LAYOUTS)
def test_slices_reach_the_gpu(case, folder, layout):
    write, config = LAYOUTS[layout]
    save(folder, write(case.matrices), config)
    layer = load(folder, device=None, ep_rank=1, ep_size=2, tp_rank=1, tp_size=3)
    assert layer.backend == "cutedsl"
    assert_holds(layer, case.matrices, slice(3, 5), slice(32, 64))


@pytest.mark.parametrize("shape", [(), (1,), (5,), (5, 1, 1)])
def test_a_fused_global_scale_may_be_shared(case, folder, shape):
    scale = (1 + torch.arange(5.0))[: torch.Size(shape).numel()]
    name = f"{PREFIX}.gate_up_proj_weight_scale_2"
    save(folder, fused(case.matrices) | {name: scale.view(shape)})
    gate, up = (NVFP4Tensor(m.codes, m.block_scales, scale.expand(5)) for m in case.matrices[:2])
    assert_holds(load(folder), (gate, up, case.matrices[2]))


@pytest.mark.parametrize("is_fused", [False, True])
def test_biases_are_split_and_downs_is_added_once(case, folder, is_fused):
    gate, up, down = biases = [(case.rand(5, size) - 0.5).bfloat16() for size in (80, 80, 64)]
    if is_fused:
        tensors = fused(case.matrices, True, True) | {
            f"{PREFIX}.gate_up_proj_bias": join(gate, up, True),
            f"{PREFIX}.down_proj_bias": down,
        }
    else:
        tensors = per_expert(case.matrices) | {
            f"{PREFIX}.{expert}.{leaf}.bias": bias[expert]
            for leaf, bias in zip(LEAVES, biases, strict=True)
            for expert in range(5)
        }
    save(folder, tensors, GPT_OSS)
    inputs = case.inputs(9)
    total = sum(
        load(folder, ep_rank=ep, ep_size=2, tp_rank=tp, tp_size=2)(*inputs).double()
        for ep, tp in itertools.product(range(2), repeat=2)
    )
    whole = FusedMoE(*case.matrices, activation=SwiGLU(7, 1.702, 1), biases=biases)
    reference.assert_matches(total, whole(*inputs).double())


def test_a_rank_needs_only_its_own_shards(case, folder):
    save(folder, per_expert(case.matrices), shard_of=by_expert_pairs)
    (folder / "model-0.safetensors").unlink()
    assert_holds(load(folder, ep_rank=1, ep_size=2), case.matrices, slice(3, 5))


def test_the_names_are_sorted_once_until_a_file_changes(case, folder, monkeypatch):
    save(folder, per_expert(case.matrices), shard_of=by_expert_pairs)
    monkeypatch.setattr(source, "find_layers", spy := mock.Mock(wraps=source.find_layers))
    for rank in range(3):
        load(folder, ep_rank=rank, ep_size=3)
    assert spy.call_count == 1
    save(folder, per_expert(case.matrices, compressed_tensors), shard_of=by_expert_pairs)
    assert_holds(load(folder), case.matrices)


def test_shards_need_no_index(case, folder):
    save(folder, per_expert(case.matrices), shard_of=by_expert_pairs)
    (folder / "model.safetensors.index.json").unlink()
    assert_holds(load(folder), case.matrices)


def test_one_file_beside_a_stale_index_or_by_its_name(case, folder):
    save(folder, per_expert(case.matrices))
    index = {"weight_map": {"lm_head.weight": "model-00001-of-00009.safetensors"}}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    assert_holds(load(folder), case.matrices)
    assert_holds(load(str(folder / "model.safetensors")), case.matrices)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_saved_on_windows(case, folder, encoding):
    save(folder, per_expert(case.matrices))
    (folder / "config.json").write_text('{\r\n"hidden_act": "gelu_new"\r\n}', encoding)
    assert "GeGLU" in repr(load(folder))


@FORMS
def test_input_scales_are_the_largest_of_all_ranks(folder, form):
    """At 1/896 x clips to 3, which gives 13.5; the rank's own scales would clip it further."""
    matrices = uniform_matrices("cpu")
    tensors = {}
    for (leaf, stack), expert in itertools.product(zip(LEAVES, matrices, strict=True), range(8)):
        largest = {("up_proj", 7): 1 / 896, ("down_proj", 6): 1.0}
        scale = largest.get((leaf, expert), 2.0**-14)
        tensors |= form(f"{PREFIX}.{expert}.{leaf}", stack[expert], scale)
    layer = load(save(folder, tensors), ep_size=4, precision="w4a4")
    assert_all(layer(*uniform_inputs("cpu")), 13.5)


@FORMS
@pytest.mark.parametrize("value", [None, 0.0, float("nan")])
def test_a_dead_calibration_scale_stops_only_w4a4(folder, form, value):
    name = f"{PREFIX}.7.down_proj.{INPUT_SCALE_PARTS[form]}"
    tensors = per_expert(uniform_matrices("cpu"), form)
    del tensors[name]
    save(folder, tensors if value is None else tensors | {name: torch.tensor(value)})
    with pytest.raises(ValueError, match=name):
        load(folder, ep_size=2, precision="w4a4")
    for options in ({}, {"precision": "w4a4", "input_scales": (1, 1)}):
        assert_all(load(folder, **options)(*uniform_inputs("cpu")), 54)


def test_auto_takes_input_scales_where_there_are_fp4_units(folder, monkeypatch):
    monkeypatch.setattr(Device, "of", lambda _: Device("sm_100", "NVIDIA B200", 148))
    tensors = per_expert(uniform_matrices("cpu"))
    assert load(save(folder, tensors), backend="torch").precision == "w4a4"
    weights_only = {name: t for name, t in tensors.items() if "input_scale" not in name}
    assert load(save(folder, weights_only), backend="torch").precision == "w4a16"


@pytest.mark.parametrize("layout", LAYOUTS)
def test_floats_are_quantised_alike_under_any_split(device, case, folder, layout):
    floats = [matrix.dequantize().bfloat16() for matrix in case.matrices]
    save(folder, plain(floats, layout), LAYOUTS[layout][1])
    layer = load(folder, 3, device, quantize=True, ep_rank=1, ep_size=2, tp_rank=1, tp_size=2)
    expected = [quantize_nvfp4(stack.to(device)).to("cpu") for stack in floats]
    assert_holds(layer, expected, slice(3, 5), slice(48, 80))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_bfloat16_experts_load_as_they_are(device, case, folder, layout):
    gate, up, down = floats = [matrix.dequantize().bfloat16() for matrix in case.matrices]
    save(folder, plain(floats, layout), LAYOUTS[layout][1])
    layer = load(folder, 3, device, ep_rank=1, ep_size=2, tp_rank=1, tp_size=2)
    assert layer.precision == "bf16"
    state, slices = layer.state_dict(), (gate[3:, 48:], up[3:, 48:], down[3:, :, 48:])
    for kind, expected in zip(KINDS, slices, strict=True):
        assert torch.equal(state[f"{kind}.weight"].cpu(), expected)


@pytest.mark.parametrize("packing", [NVFP4_FRAGMENTS, NVFP4_IMAGES], ids=["hopper", "blackwell"])
def test_one_packed_matrix_is_overwritten_alone(case, packing):
    matrices = dict(zip(KINDS, case.matrices, strict=True))
    weights = PackedWeights(matrices, torch.device("cpu"), packing)
    weights.overwrite("up", 1, matrices["gate"][4])
    expected = {kind: matrix.dequantize() for kind, matrix in matrices.items()}
    expected["up"][1] = expected["gate"][4]
    for kind, matrix in weights.row_major().items():
        assert torch.equal(matrix.dequantize(), expected[kind])


def test_floats_are_never_rounded_unasked(folder):
    floats = [matrix.dequantize() for matrix in uniform_matrices("cpu")]
    with pytest.raises(ValueError, match=r"gate_proj.weight is F32.*quantize='fp8'.*'bf16'"):
        load(save(folder, plain(floats)))
    assert_all(load(folder, precision="bf16")(*uniform_inputs("cpu")), 54)
    tensors = plain([stack.bfloat16() for stack in floats])
    with pytest.raises(ValueError, match=r"gate_proj.weight is BF16.*quantize='fp8'"):
        load(save(folder, tensors), precision="w4a16")
    tensors |= modelopt(f"{PREFIX}.0.up_proj", uniform_matrices("cpu")[1][0])
    with pytest.raises(
        ValueError, match=r"0.up_proj.weight is ModelOpt NVFP4, but most .* bfloat16"
    ):
        load(save(folder, tensors))


def test_a_loaded_layer_moves_round_trips_and_outlives_its_file(device, case, folder):
    save(folder, fused(case.matrices))
    with torch.inference_mode():
        layer = load(folder)
    (folder / "model.safetensors").write_bytes(b"")
    other = FusedMoE(*cases.Random("cpu", 5, 64, 80).matrices)
    other.load_state_dict({name: torch.zeros_like(t) for name, t in other.state_dict().items()})
    other.load_state_dict(layer.to(device).state_dict())
    assert_holds(other, case.matrices)


def test_weights_are_reloaded_in_place(device, tmp_path):
    gate, up, down = uniform_matrices("cpu")
    doubled = NVFP4Tensor(down.codes, down.block_scales, 2 * down.global_scale)
    layer = load(save(tmp_path / "old", per_expert((gate, up, down))), device=device)
    inputs = uniform_inputs(device)
    out = layer(*inputs)
    assert_all(out, 54)
    if device == "cuda":
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            layer(*inputs, out=out)
    new = load(save(tmp_path / "new", per_expert((gate, up, doubled), compressed_tensors)))
    layer.load_state_dict(new.state_dict())
    if device == "cuda":
        graph.replay()
    else:
        layer(*inputs, out=out)
    assert_all(out, 108)


MEASURE_PEAKS = """
import json, sys
from pathlib import Path
from tests.checkpoint.folders import EXPORTS, load

def kilobytes(field):
    return int(Path("/proc/self/status").read_text().split(field + ":")[1].split()[0])

load(EXPORTS / "qwen3_modelopt", 0, tp_size=2)  # torch's code is paged in at its first use
layers = []
for folder, ranks in json.loads(sys.argv[1]):
    Path("/proc/self/clear_refs").write_text("5")
    before = kilobytes("VmRSS")
    layers.append(load(folder, **ranks))
    peak = 1024 * (kilobytes("VmHWM") - before)
    print(peak / sum(tensor.nbytes for tensor in layers[-1].state_dict().values()))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_slice_needs_at_most_twice_its_size_in_host_memory(tmp_path):
    """Resident memory, with mapped pages of the file. A layer is about 100 MiB."""
    shapes = [(64, 512, 2048), (64, 512, 2048), (64, 2048, 512)]
    matrices = [cases.constant(shape, 1.0, "cpu") for shape in shapes]
    floats = [torch.ones(16, *shape[1:], dtype=torch.bfloat16) for shape in shapes]
    jobs = []
    for layout in ("per expert", "gpt-oss"):
        write, config = LAYOUTS[layout]
        for kind, tensors in (("nvfp4", write(matrices)), ("bf16", plain(floats, layout))):
            folder = str(save(tmp_path / f"{layout} {kind}", tensors, config))
            jobs += [(folder, {f"{axis}_rank": 1, f"{axis}_size": 4}) for axis in ("ep", "tp")]
    # Or one job would reuse what the one before has freed, and seem to need nothing.
    out = cases.run_python("-c", MEASURE_PEAKS, json.dumps(jobs), MALLOC_MMAP_THRESHOLD_="131072")
    ratios = [float(ratio) for ratio in out.split()]
    print(ratios)
    assert len(ratios) == 8
    assert all(0.9 < ratio <= 2 for ratio in ratios), ratios
