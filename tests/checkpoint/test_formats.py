"""FP8 and MXFP4, as each producer stores them."""

import itertools
import json
import re

import pytest
import torch

from moe_gemm import FP8Tensor, quantize_fp8
from moe_gemm.formats.base import values_of
from moe_gemm.formats.registry import FORMATS, MAIN_FORMATS
from moe_gemm.ops.sharding import split_channels
from tests.checkpoint.folders import (
    EXPORTS,
    FORMAT_OF_EXPORT,
    KINDS,
    LEAVES,
    PREFIX,
    SILU,
    digest,
    join,
    load,
    per_expert,
    plain,
    save,
)
from tests.support import reference

EXPERTS, HIDDEN, INTERMEDIATE = 2, 160, 416
"""Neither size is a multiple of 128, and I is 13 blocks of 32."""


def floats(intermediate=INTERMEDIATE):
    """Sizes vary along both axes, so that a scale in the wrong place shows."""
    torch.manual_seed(0)
    shapes = (intermediate, HIDDEN), (intermediate, HIDDEN), (HIDDEN, intermediate)
    return [
        (
            torch.randn(EXPERTS, rows, width)
            * torch.linspace(0.02, 0.1, rows)[:, None]
            * torch.linspace(2, 0.2, width)
        ).bfloat16()
        for rows, width in shapes
    ]


def values_in(layer, weights):
    state, parts = layer.state_dict(), FORMATS[weights].part_names
    matrices = [FORMATS[weights].from_parts(state[f"{k}.{p}"].cpu() for p in parts) for k in KINDS]
    assert all(map(FORMATS[weights].holds, matrices))
    return [values_of(matrix) for matrix in matrices]


def assert_slice(layer, weights, matrices, channels=slice(None)):
    gate, up, down = map(values_of, matrices)
    expected = [gate[:, channels], up[:, channels], down[..., channels]]
    torch.testing.assert_close(values_in(layer, weights), expected, rtol=0, atol=0)


@pytest.mark.parametrize(("name", "weights"), FORMAT_OF_EXPORT.items())
def test_real_exports_match_their_tool_to_the_bit(device, check, name, weights):
    theirs = json.loads((EXPORTS / f"{name}.dequantized.json").read_text())
    gate, up, down = values_in(load(EXPORTS / name, 0, device), weights)
    ours = {"gate_up_proj": join(gate, up, True), "down_proj": down}
    for leaves, stack in zip(
        ("gate_proj w1", "up_proj w3", "down_proj w2"), (gate, up, down), strict=True
    ):
        ours |= {f"{e}.{leaf}": matrix for leaf in leaves.split() for e, matrix in enumerate(stack)}
    experts = {key.partition(".experts.")[2]: v for key, v in theirs.items() if ".experts." in key}
    assert len(experts) in (2, 3 * len(gate))
    for key, (dtype, expected) in experts.items():
        assert digest(ours[key].to(getattr(torch, dtype.removeprefix("torch.")))) == expected, key
    assert not check(EXPORTS / name)[0]


def fp8(scale, shaped=lambda scales: scales):
    return lambda stem, m: {f"{stem}.weight": m.codes, f"{stem}.{scale}": shaped(m.scales)}


def mxfp4(codes, scale, codes_dtype=torch.uint8, scale_dtype=torch.uint8):
    return lambda stem, m: {
        f"{stem}.{codes}": m.codes.view(codes_dtype),
        f"{stem}.{scale}": m.block_scales.view(scale_dtype),
    }


PRODUCERS = {
    "DeepSeek-V3": ("fp8", fp8("weight_scale_inv")),
    "compressed-tensors block": ("fp8", fp8("weight_scale")),
    "ModelOpt block": ("fp8", fp8("weight_scale", lambda s: s[:, None, :, None])),
    "compressed-tensors channel": ("fp8_channel", fp8("weight_scale")),
    "ModelOpt channel": ("fp8_channel", fp8("weight_scale", torch.flatten)),
    "tensor": ("fp8_tensor", fp8("weight_scale", torch.squeeze)),
    "Mistral": ("fp8_tensor", fp8("qscale_weight", torch.squeeze)),
    "Quark's modules": ("mxfp4", mxfp4("weight", "weight_quantizer.scale")),
    "compressed-tensors MXFP4": ("mxfp4", mxfp4("weight_packed", "weight_scale")),
    "DeepSeek-V4": ("mxfp4", mxfp4("weight", "scale", torch.int8, torch.float8_e8m0fnu)),
}
EDGES = {
    "nvfp4": (0, 144, 288, 416),
    "mxfp4": (0, 160, 288, 416),
    "int4": (0, 160, 288, 416),
    "fp12": (0, 144, 288, 416),
    "fp8": (0, 256, 384, 416),
    "fp8_channel": (0, 144, 288, 416),
    "fp8_tensor": (0, 144, 288, 416),
    "bf16": (0, 144, 288, 416),
}
"""Of three tensor-parallel ranks' channels."""


@pytest.mark.parametrize(("weights", "form"), PRODUCERS.values(), ids=PRODUCERS)
def test_shards_fall_on_the_edges_of_scale_blocks_and_add_up(folder, check, weights, form):
    matrices = [FORMATS[weights].quantize(stack) for stack in floats()]
    save(folder, per_expert(matrices, form))
    options, edges = {"precision": FORMATS[weights].auto_precisions[-1]}, EDGES[weights]
    inputs = torch.randn(6, HIDDEN).bfloat16(), torch.arange(6)[:, None] % 2, torch.ones(6, 1)
    total, (_, report) = 0, check(folder, "--tp_size", 3)
    for rank in range(3):
        layer = load(folder, tp_rank=rank, tp_size=3, **options)
        assert_slice(layer, weights, matrices, slice(*edges[rank : rank + 2]))
        assert f": {sum(t.nbytes for t in layer.state_dict().values())} bytes;" in report
        total += layer(*inputs).double()
    reference.assert_matches(total, load(folder, **options)(*inputs).double())


@pytest.mark.parametrize("weights", MAIN_FORMATS)
def test_quantize_names_a_format_and_no_split_changes_a_value(folder, weights):
    save(folder, plain(stacks := floats(), "fused"))
    layer = load(folder, quantize=weights, tp_rank=1, tp_size=3)
    matrices = [FORMATS[weights].quantize(stack) for stack in stacks]
    assert_slice(layer, weights, matrices, slice(*EDGES[weights][1:3]))


def test_a_quantised_checkpoint_is_rounded_to_another_format_on_request(folder):
    matrices = [quantize_fp8(stack) for stack in floats()]
    save(folder, per_expert(matrices, fp8("weight_scale_inv")))
    expected = [FORMATS["mxfp4"].quantize(matrix.dequantize()) for matrix in matrices]
    assert_slice(load(folder, quantize="mxfp4"), "mxfp4", expected)
    with pytest.raises(ValueError, match=r"load as FP8 .* must be w8a8 or w8a16, got 'w4a16'"):
        load(folder, precision="w4a16")


@pytest.mark.parametrize("weights", ["fp8", "fp8_channel", "fp8_tensor"])
def test_fused_fp8_stacks(folder, weights):
    gate, up, down = matrices = [FORMATS[weights].quantize(stack) for stack in floats(256)]
    tensors = {
        f"{PREFIX}.gate_up_proj": join(gate.codes, up.codes),
        f"{PREFIX}.gate_up_proj_scale_inv": join(gate.scales, up.scales).squeeze(2),
        f"{PREFIX}.down_proj": down.codes,
        f"{PREFIX}.down_proj_scale_inv": down.scales,
    }
    layer = load(save(folder, tensors), tp_rank=1, tp_size=2)
    assert_slice(layer, weights, matrices, slice(128, 256))


def test_gpt_oss_blocks_are_sharded(folder):
    gate, up, down = matrices = [FORMATS["mxfp4"].quantize(stack) for stack in floats()]
    tensors = {
        f"{PREFIX}.gate_up_proj_blocks": join(gate.codes, up.codes, True).unflatten(2, (-1, 16)),
        f"{PREFIX}.gate_up_proj_scales": join(gate.block_scales, up.block_scales, True),
        f"{PREFIX}.down_proj_blocks": down.codes.unflatten(2, (-1, 16)),
        f"{PREFIX}.down_proj_scales": down.block_scales,
    }
    layer = load(save(folder, tensors, {"model_type": "gpt_oss"}), tp_rank=1, tp_size=3)
    assert_slice(layer, "mxfp4", matrices, slice(160, 288))


def test_fp8_block_scales_may_be_exponents(folder):
    rounded = map(quantize_fp8, floats())
    matrices = [FP8Tensor(m.codes, m.scales.log2().ceil().exp2()) for m in rounded]
    save(folder, per_expert(matrices, fp8("scale", lambda s: s.to(torch.float8_e8m0fnu))))
    assert_slice(load(folder), "fp8", matrices)


def test_mxfp8_experts_are_expanded_exactly_and_aloud(folder, check):
    tensors, expected = {}, []
    for leaf, stack in zip(("gate_proj", "up_proj", "down_proj"), floats(), strict=True):
        codes = (stack * 64).to(torch.float8_e4m3fn)
        exponents = torch.randint(115, 125, stack[..., ::32].shape, dtype=torch.uint8)
        expected.append(codes.float() * (exponents - 127.0).exp2().repeat_interleave(32, 2))
        tensors |= {f"{PREFIX}.{leaf}.weight": codes, f"{PREFIX}.{leaf}.weight_scale": exponents}
    with pytest.warns(UserWarning, match="FP8 in blocks of 1 x 32 .* expanded to bfloat16"):
        assert_slice(load(save(folder, tensors)), "bf16", expected)
    assert re.search("note: no layer holds FP8 in blocks of 1 x 32", check(folder)[1])


NAN_CODES = torch.full((INTERMEDIATE, HIDDEN), torch.nan).to(torch.float8_e4m3fn)


@pytest.mark.parametrize(
    ("producer", "part", "tensor", "message"),
    [
        ("DeepSeek-V3", "weight_scale_inv", None, "is missing"),
        ("DeepSeek-V3", "weight_scale_inv", torch.ones(3, 2), "must hold a scale per tensor, row"),
        ("DeepSeek-V3", "weight_scale_inv", torch.full((4, 2), torch.inf), "has NaN or infinite"),
        ("DeepSeek-V3", "weight_scale_inv", -torch.ones(4, 2), "has negative values"),
        ("DeepSeek-V3", "weight", NAN_CODES, "has NaN"),
        ("DeepSeek-V3", "weight_zero_point", torch.ones(4, 2), "is not part of FP8"),
        ("DeepSeek-V4", "scale", None, "is missing"),
        ("DeepSeek-V4", "scale", torch.ones(INTERMEDIATE, 10).byte(), "has shape .* per 32"),
        ("DeepSeek-V4", "scale", torch.full((INTERMEDIATE, 5), 255).byte(), "must be neither NaN"),
    ],
)
def test_a_faulty_tensor_is_named(folder, assert_refused, producer, part, tensor, message):
    weights, form = PRODUCERS[producer]
    tensors = per_expert([FORMATS[weights].quantize(stack) for stack in floats()], form)
    changed = tensors | {(name := f"{PREFIX}.1.up_proj.{part}"): tensor}
    config = SILU | {"quantization_config": {"weight_block_size": [128, 128]}}
    save(folder, {key: t for key, t in changed.items() if t is not None}, config)
    assert_refused(folder, f"{name} {message}")


@pytest.mark.parametrize("rounds", [False, True])
def test_ranks_that_outnumber_the_blocks_share_their_scales(folder, check, rounds):
    matrices = [quantize_fp8(stack) for stack in floats()]
    save(folder, plain(floats()) if rounds else per_expert(matrices, fp8("weight_scale_inv")))
    edges = (0, 48, 96, 128, 192, 256, 320, 384, 416)
    for rank in range(8):
        layer = load(folder, tp_rank=rank, tp_size=8, quantize=rounds and "fp8")
        assert_slice(layer, "fp8", matrices, slice(*edges[rank : rank + 2]))
    assert not check(folder, "--tp_size", 8)[0]
    with pytest.raises(ValueError, match="tp_size must be at most 26, the runs of 16 in 416"):
        load(folder, tp_size=27, quantize="fp8")


def test_every_count_of_ranks_covers_the_channels_once():
    for size, weights in itertools.product((128, 416, 1856), MAIN_FORMATS.values()):
        for ranks in range(1, size // weights.size_multiple + 1):
            runs = split_channels(size, ranks, weights, "ranks")
            assert len(runs) == ranks
            assert all(runs)
            assert [channel for run in runs for channel in run] == list(range(size))


def test_fbgemm_leaves_the_scales_of_down_unswapped(folder):
    gate, up, down = matrices = [quantize_fp8(stack, "channel") for stack in floats()]
    tensors = {
        f"{PREFIX}.gate_up_proj": join(gate.codes, up.codes).mT,
        f"{PREFIX}.gate_up_proj_scale": join(gate.scales, up.scales).mT,
        f"{PREFIX}.down_proj": down.codes.mT,
        f"{PREFIX}.down_proj_scale": down.scales,
    }
    assert_slice(load(save(folder, tensors, {"model_type": "llama4"})), "fp8_channel", matrices)


@pytest.mark.parametrize("block", [(128, 64), (64, 128), (256, 256), (16, 48)])
@pytest.mark.parametrize("key", ["weight_block_size", "block_structure", "block_size"])
def test_the_configs_block_size_is_read(folder, block, key):
    stated = {
        "weight_block_size": {key: block},
        "block_structure": {"config_groups": {"all": {"weights": {key: block}}}},
        "block_size": {"quant_method": "quark", "global_quant_config": {"weight": {key: block}}},
    }[key]
    tensors, expected = {}, []
    for leaf, stack in zip(LEAVES, floats(), strict=True):
        codes, (_, rows, columns) = (stack * 64).to(torch.float8_e4m3fn), stack.shape
        scales = torch.randint(-9, 0, stack[:, :: block[0], :: block[1]].shape).exp2()
        expected.append(codes.float() * scales.kron(torch.ones(block))[:, :rows, :columns])
        tensors |= {f"{PREFIX}.{leaf}.weight": codes, f"{PREFIX}.{leaf}.weight_scale": scales}
    save(folder, tensors, SILU | {"quantization_config": stated})
    with pytest.warns(UserWarning, match="expanded to bfloat16"):
        assert_slice(load(folder), "bf16", expected)


def test_simulated_quantisation_loads_only_where_its_scales_are_applied(folder, assert_refused):
    stated = {"quant_method": "quark", "export": {"weight_format": "fake_quantized"}}
    stated["global_quant_config"] = {"weight": {"dtype": "fp8_e4m3"}}
    tensors = plain(floats()) | {f"{PREFIX}.0.up_proj.weight_scale": torch.tensor(0.5)}
    assert_refused(save(folder, tensors), "is BF16, not codes")
    assert_slice(
        load(save(folder, tensors, SILU | {"quantization_config": stated})), "bf16", floats()
    )
    save(folder, tensors | {f"{PREFIX}.0.up_proj.weight_scale_2": torch.tensor(0.5)}, None)
    assert_refused(folder, "weight_scale_2 is not part of BF16")


def test_a_missing_scale_is_reported_with_the_tensors_that_are_there(folder, assert_refused):
    save(folder, per_expert([quantize_fp8(stack) for stack in floats()], fp8("w_multiplier")))
    assert_refused(folder, r"weight_scale is missing; beside it are .*\.w_multiplier", only=False)


@pytest.mark.parametrize("mode", [torch.device("meta"), torch.autocast("cpu")])
@pytest.mark.parametrize("weights", MAIN_FORMATS)
def test_the_callers_modes_change_nothing(folder, weights, mode):
    save(folder, plain(floats()))
    expected = load(folder, quantize=weights, tp_size=2).state_dict()
    with mode:
        layer = load(folder, quantize=weights, tp_size=2)
    torch.testing.assert_close(layer.state_dict(), expected, rtol=0, atol=0)


def test_a_layer_is_sized_on_the_meta_device_and_filled_later():
    folder = EXPORTS / "gpt_oss_mxfp4"
    layer, expected = load(folder, 0, "meta"), load(folder, 0).state_dict()
    assert layer.device.type == "meta"
    layer.load_state_dict(expected, assign=True)
    torch.testing.assert_close(layer.state_dict(), expected, rtol=0, atol=0)
