"""Writes checkpoints from the formats' definitions, and loads them."""

import hashlib
import json
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from moe_gemm import FusedMoE, NVFP4Tensor

EXPORTS = Path(__file__).parent / "exports"
FORMAT_OF_EXPORT = {
    "qwen3_fp8_transformers": "fp8",
    "qwen3_fp8_llm_compressor": "fp8",
    "qwen3_fp8_channel_llm_compressor": "fp8_channel",
    "qwen3_fp8_tensor_llm_compressor": "fp8_tensor",
    "qwen3_fp8_tensor_modelopt": "fp8_tensor",
    "qwen3_mxfp4_llm_compressor": "mxfp4",
    "deepseek_v4_mxfp4": "mxfp4",
    "gpt_oss_mxfp4": "mxfp4",
    "qwen3_mxfp4_quark": "mxfp4",
    "qwen3_nvfp4_quark": "nvfp4",
    "qwen3_int4_quark": "int4",
    "qwen3_uint4_channel_quark": "int4_channel_zp",
    "qwen3_int4_llm_compressor": "int4",
    "qwen3_uint4_llm_compressor": "int4_zp",
    "qwen3_gptq": "int4_zp_f16",
    "qwen3_gptq_v2": "int4_zp_f16",
    "qwen3_auto_round": "int4_f16",
    "qwen3_awq": "int4_zp_f16",
}
PREFIX = "model.layers.3.mlp.experts"
LEAVES = ("gate_proj", "up_proj", "down_proj")
KINDS = ("gate", "up", "down")
SILU = {"model_type": "qwen3_moe", "hidden_act": "silu"}


def load(path, layer=3, device="cpu", **options):
    return FusedMoE.from_checkpoint(path, layer=layer, device=device, **options)


def modelopt(stem, matrix, input_scale=1.0):
    return {
        f"{stem}.weight": matrix.codes,
        f"{stem}.weight_scale": matrix.block_scales,
        f"{stem}.weight_scale_2": matrix.global_scale,
        f"{stem}.input_scale": torch.tensor(input_scale),
    }


def compressed_tensors(stem, matrix, input_scale=1.0):
    return {
        f"{stem}.weight_packed": matrix.codes,
        f"{stem}.weight_scale": matrix.block_scales,
        f"{stem}.weight_global_scale": 1 / matrix.global_scale[None],
        f"{stem}.input_global_scale": torch.tensor([1 / input_scale]),
    }


def per_expert(matrices, form=modelopt, prefix=PREFIX, leaves=LEAVES):
    """`matrices` is gate (or None), up and down."""
    tensors = {}
    for leaf, stack in zip(leaves, matrices, strict=True):
        for expert in range(len(stack.codes) if stack else 0):
            tensors |= form(f"{prefix}.{expert}.{leaf}", stack[expert])
    return tensors


def join(gate, up, interleaved=False):
    return torch.stack([gate, up], 2 if interleaved else 1).flatten(1, 2)


def fused(matrices, input_major=False, interleaved=False):
    gate, up, down = matrices
    stacks = {
        "gate_up_proj": (
            join(gate.codes, up.codes, interleaved),
            join(gate.block_scales, up.block_scales, interleaved),
            torch.stack([gate.global_scale, up.global_scale], 1),
        ),
        "down_proj": (down.codes, down.block_scales, down.global_scale),
    }
    tensors = {}
    for leaf, (codes, scales, global_scale) in stacks.items():
        tensors |= {
            f"{PREFIX}.{leaf}": codes.mT if input_major else codes,
            f"{PREFIX}.{leaf}_weight_scale": scales.mT if input_major else scales,
            f"{PREFIX}.{leaf}_weight_scale_2": global_scale,
            f"{PREFIX}.{leaf}_input_scale": torch.tensor(1.0),
        }
    return tensors


def plain(stacks, layout="per expert"):
    """Unquantised gate, up and down."""
    gate, up, down = stacks
    if layout == "per expert":
        pairs = zip(LEAVES, stacks, strict=True)
        return {f"{PREFIX}.{e}.{leaf}.weight": w for leaf, ws in pairs for e, w in enumerate(ws)}
    both = {"gate_up_proj": join(gate, up, layout == "gpt-oss"), "down_proj": down}
    return {f"{PREFIX}.{leaf}": t if layout == "fused" else t.mT for leaf, t in both.items()}


def save(folder, tensors, config=SILU, shard_of=None):
    """`shard_of` gives a name's shard number."""
    folder.mkdir(exist_ok=True)
    homes = {
        name: f"model-{shard_of(name)}.safetensors" if shard_of else "model.safetensors"
        for name in tensors
    }
    for file in set(homes.values()):
        own = {name: t for name, t in tensors.items() if homes[name] == file}
        dense = {name: t.clone(memory_format=torch.contiguous_format) for name, t in own.items()}
        save_file(dense, folder / file)
    if shard_of:
        (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": homes}))
    if config is not None:
        (folder / "config.json").write_text(json.dumps(config))
    return folder


def by_expert_pairs(name):
    return int(name.removeprefix(PREFIX).split(".")[1]) // 2


def read_all(folder):
    files = folder.glob("*.safetensors")
    return {name: t.clone() for file in files for name, t in load_file(file).items()}


def digest(values):
    """Equal for equal values, whatever their dtype or the sign of their zeros."""
    return hashlib.sha256((values.float() + 0.0).contiguous().numpy()).hexdigest()[:16]


def matrices_of(layer):
    state = layer.state_dict()
    parts = ("codes", "block_scales", "global_scale")
    return [
        NVFP4Tensor(*(state[f"{kind}.{part}"] for part in parts)).to("cpu")
        if f"{kind}.codes" in state
        else None
        for kind in KINDS
    ]


def assert_holds(layer, matrices, experts=slice(None), channels=slice(None)):
    """Exactly, value by value."""
    for kind, actual, whole in zip(KINDS, matrices_of(layer), matrices, strict=True):
        assert (actual is None) == (whole is None)
        if whole is not None:
            values = whole.dequantize()[experts]
            expected = values[..., channels] if kind == "down" else values[:, channels]
            assert torch.equal(actual.dequantize(), expected), kind
