"""INT4 in each tool's layout. `test_formats.py` compares real exports with their tools."""

import json

import pytest
import torch

from moe_gemm import INT4Tensor
from moe_gemm.checkpoint import int4
from moe_gemm.formats import nibbles
from moe_gemm.formats.base import parts_of
from moe_gemm.formats.int4 import int4_format
from tests.checkpoint.folders import (
    EXPORTS,
    FORMAT_OF_EXPORT,
    PREFIX,
    SILU,
    join,
    load,
    per_expert,
    read_all,
    save,
)
from tests.checkpoint.test_formats import assert_slice, values_in
from tests.support import reference

INT4_EXPORTS = {name: each for name, each in FORMAT_OF_EXPORT.items() if "int4" in each}
AWQ_ORDER = (0, 2, 4, 6, 1, 3, 5, 7)
STEM = f"{PREFIX}.1.up_proj"


def words(values, order=range(8)):
    eights = values.long().unflatten(-1, (-1, 8))[..., list(order)]
    return (eights << 4 * torch.arange(8)).sum(-1).int()


def compressed_tensors(codes, scales, zeros):
    packed = {"weight_packed": words(codes), "weight_zero_point": words(zeros.mT).mT}
    return packed | {"weight_scale": scales, "weight_shape": torch.tensor(codes.shape)}


def gptq(codes, scales, zeros, offset=1):
    order = torch.arange(codes.shape[-1]) * scales.shape[-1] // codes.shape[-1]
    packed = {"qweight": words(codes).mT, "qzeros": words(zeros.mT.long() - offset)}
    return packed | {"scales": scales.mT, "g_idx": order.int()}


def awq(codes, scales, zeros):
    packed = {"qweight": words(codes.mT, AWQ_ORDER), "qzeros": words(zeros.mT, AWQ_ORDER)}
    return packed | {"scales": scales.mT}


def compressed_config(group, **changes):
    weights = {"num_bits": 4, "type": "int", "symmetric": False, "group_size": group}
    weights["strategy"] = "group" if group > 0 else "channel"
    return {"config_groups": {"all": {"weights": weights | changes}}}


def gptq_config(group, **changes):
    return {"quant_method": "gptq", "bits": 4, "group_size": group, "sym": False} | changes


def awq_config(group, **changes):
    return {"quant_method": "awq", "bits": 4, "group_size": group, "version": "gemm"} | changes


TOOLS = {
    "compressed-tensors": (compressed_tensors, compressed_config),
    "gptq": (gptq, gptq_config),
    "gptq_v2": (
        lambda *parts: gptq(*parts, offset=0),
        lambda group: gptq_config(group, checkpoint_format="gptq_v2"),
    ),
    "awq": (awq, awq_config),
}


def random_matrices(group, hidden=128, intermediate=256):
    """Every zero point occurs, 0 and 15 included, and scales have both signs."""
    torch.manual_seed(0)
    matrices = []
    for rows, width in (intermediate, hidden), (intermediate, hidden), (hidden, intermediate):
        groups = 2, rows, width // group if group > 0 else 1
        codes, zeros = torch.randint(256, (2, rows, width // 2)), torch.randint(16, groups)
        matrices.append(INT4Tensor(codes.byte(), torch.randn(groups).half() / 64, zeros.byte()))
    return matrices


def stored(write, matrix):
    return write(nibbles.split(matrix.codes), matrix.scales, matrix.zero_points)


def saved(folder, tool, matrices, stated, changes=None):
    def form(stem, matrix):
        return {f"{stem}.{part}": t for part, t in stored(TOOLS[tool][0], matrix).items()}

    tensors = per_expert(matrices, form) | {f"{STEM}.{p}": t for p, t in (changes or {}).items()}
    kept = {name: tensor for name, tensor in tensors.items() if tensor is not None}
    return save(folder, kept, SILU | {"quantization_config": stated})


@pytest.mark.parametrize(("name", "weights"), INT4_EXPORTS.items())
def test_the_ranks_of_a_real_export_hold_slices_that_add_up(name, weights):
    whole, total = load(EXPORTS / name, 0), 0
    inputs = torch.randn(6, 64).bfloat16(), torch.arange(6)[:, None] % 2, torch.ones(6, 1)
    for rank in range(2):
        layer = load(EXPORTS / name, 0, tp_rank=rank, tp_size=2)
        assert_slice(layer, weights, values_in(whole, weights), slice(32 * rank, 32 * rank + 32))
        total += layer(*inputs).double()
    reference.assert_matches(total, whole(*inputs).double())


@pytest.mark.parametrize("tool", TOOLS)
@pytest.mark.parametrize(
    ("group", "edges", "held_group"),
    [
        (128, (0, 128, 256), 128),
        (128, (0, 128, 192, 256), 64),
        (128, (0, 64, 96, 128, 160, 192, 224, 256), 32),
        (-1, (0, 96, 176, 256), None),
    ],
)
def test_ranks_hold_exact_slices_of_any_group(folder, check, tool, group, edges, held_group):
    matrices, ranks = random_matrices(group), len(edges) - 1
    saved(folder, tool, matrices, TOOLS[tool][1](group))
    weights = int4_format(held_group, True, torch.float16).name
    faults, report = check(folder, "--tp_size", ranks)
    assert not faults
    for rank in range(ranks):
        layer = load(folder, tp_rank=rank, tp_size=ranks)
        assert_slice(layer, weights, matrices, slice(*edges[rank : rank + 2]))
        assert f": {sum(t.nbytes for t in layer.state_dict().values())} bytes;" in report


def test_the_conversions_take_a_stack_of_experts():
    matrix = random_matrices(64)[0]
    ct, v1, gemm = (stored(write, matrix) for write in (compressed_tensors, gptq, awq))
    del ct["weight_shape"], v1["g_idx"]
    for found in (
        int4.from_compressed_tensors(**ct),
        int4.from_gptq(**v1, is_v2=False),
        int4.from_awq(**gemm),
    ):
        assert torch.equal(found.dequantize(), matrix.dequantize())


def test_stacks_whose_gate_and_up_alternate(folder):
    gate, up, down = matrices = random_matrices(32)
    both = INT4Tensor(*(join(*pair, True) for pair in zip(*map(parts_of, (gate, up)), strict=True)))
    tensors = {
        f"{PREFIX}.{leaf}.{part}": tensor
        for leaf, matrix in {"gate_up_proj": both, "down_proj": down}.items()
        for part, tensor in stored(awq, matrix).items()
    }
    save(folder, tensors, {"model_type": "gpt_oss", "quantization_config": awq_config(32)})
    assert_slice(load(folder, tp_rank=1, tp_size=3), "int4_zp_f16", matrices, slice(96, 192))


def test_gptqs_settings_may_be_in_a_file_of_their_own(folder):
    config = json.loads((EXPORTS / "qwen3_gptq_v2" / "config.json").read_text())
    stated = config.pop("quantization_config")
    save(folder, read_all(EXPORTS / "qwen3_gptq_v2"), config)
    with pytest.raises(ValueError, match="GPTQ with no config that states its format"):
        load(folder, 0)
    (folder / "quantize_config.json").write_text(json.dumps(stated))
    expected = load(EXPORTS / "qwen3_gptq_v2", 0).state_dict()
    torch.testing.assert_close(load(folder, 0).state_dict(), expected, rtol=0, atol=0)


SHUFFLED = torch.arange(128).int() % 4


@pytest.mark.parametrize(
    ("tool", "stated", "changes", "message"),
    [
        ("gptq", {"desc_act": True}, {"g_idx": SHUFFLED}, "g_idx is not in order: act-order"),
        ("gptq", {}, {"g_idx": SHUFFLED}, "g_idx is not in order: act-order"),
        ("gptq", {"desc_act": True}, {"g_idx": None}, "g_idx is missing"),
        ("compressed-tensors", {}, {"weight_g_idx": SHUFFLED}, "g_idx is not in order"),
        ("gptq", {"bits": 8}, {}, "GPTQ with 8-bit weights"),
        ("awq", {"bits": 3}, {}, "AWQ with 3-bit weights"),
        ("compressed-tensors", {"num_bits": 8}, {}, "with 8-bit weights"),
        ("compressed-tensors", {}, {"weight_shape": torch.tensor([256, 64])}, "weight_shape of"),
        ("compressed-tensors", {}, {"weight_zero_point": None}, "weight_zero_point is missing"),
        ("gptq", {"checkpoint_format": "marlin"}, {}, "the format marlin"),
        ("awq", {"version": "GEMV"}, {}, "the layout awq gemv"),
        ("gptq", {"sym": True}, {}, "qzeros is not that of symmetric weights"),
        ("awq", {"group_size": 40}, {}, "groups of 40 weights"),
        (
            "awq",
            {},
            {"scales": torch.ones(8, 256).half(), "qzeros": torch.ones(8, 32).int()},
            "groups of 16 weights",
        ),
        ("awq", {}, {"qzeros": None}, "qzeros is missing"),
        ("awq", {}, {"qweight": None}, "qweight is missing"),
        ("awq", {}, {"qzeros": torch.ones(4, 64).int()}, r"qzeros must be I32 \[4, 32\]"),
        ("awq", {}, {"scales": torch.full((4, 256), torch.inf).half()}, "scales has NaN"),
    ],
)
def test_what_cannot_be_applied_exactly_is_refused_by_name(
    folder, assert_refused, tool, stated, changes, message
):
    saved(folder, tool, random_matrices(32), TOOLS[tool][1](32, **stated), changes)
    assert_refused(folder, message, only=False)


def test_act_order_that_left_the_groups_in_order_loads(folder):
    matrices = random_matrices(32)
    saved(folder, "gptq", matrices, gptq_config(32, desc_act=True))
    assert_slice(load(folder), "int4_zp_f16", matrices)
