"""Small checkpoints for SGLang to load, and the comparison with `from_checkpoint`."""

import json
import re

import torch
from safetensors.torch import save_file
from sglang.srt.eplb.expert_location_updater import (
    create_temp_buffers,
    update_expert_weights_single_layer,
)

from moe_gemm import FusedMoE, quantize_fp8, quantize_nvfp4
from tests.support.sglang.server import EXPORTS, call, routed_tokens


def assert_serves(blocks, folder, layer=0, **options):
    inputs = routed_tokens(blocks.config.hidden_size, blocks.experts(layer).num_experts)
    expected = FusedMoE.from_checkpoint(folder, layer, device="cpu", **options)(*inputs)
    assert expected.any()
    assert torch.equal(call(blocks.experts(layer), *inputs), expected)


def assert_balancer_moves_experts(blocks):
    x, ids, weights = routed_tokens(blocks.config.hidden_size)
    before = call(blocks.experts(), x, ids, weights)
    listed, placement = blocks.routed_experts_weights_of_layer.value[0], [2, 0, 3, 1]
    update_expert_weights_single_layer(
        listed, create_temp_buffers(listed), [0, 1, 2, 3], placement, 4, 1, rank=0, world_size=1
    )
    slots = torch.tensor(placement).argsort().int()
    assert not torch.allclose(call(blocks.experts(), x, ids, weights), before)
    torch.testing.assert_close(call(blocks.experts(), x, slots[ids], weights), before)
    # An update starts from the moved experts, the scales that stayed with SGLang included.
    torch.testing.assert_close(call(blocks.load({}).experts(), x, slots[ids], weights), before)


def write(folder, tensors, source=EXPORTS / "qwen3_modelopt", **changes):
    """A checkpoint with the config of `source`."""
    folder.mkdir()
    config = json.loads((source / "config.json").read_text()) | changes
    (folder / "config.json").write_text(json.dumps({k: v for k, v in config.items() if v}))
    save_file(
        {name: value.clone() for name, value in tensors.items()}, folder / "model.safetensors"
    )
    return folder


def with_experts_reversed(tensors):
    def renamed(name):
        return re.sub(r"(?<=experts\.)\d", lambda number: str(3 - int(number[0])), name)

    return {renamed(name): value for name, value in tensors.items()}


def unquantised_experts(intermediate=48, hidden=64, layers=2):
    generator, inward = torch.Generator().manual_seed(1), (intermediate, hidden)
    shapes = {"gate": inward, "up": inward, "down": inward[::-1]}
    return {
        f"model.layers.{layer}.mlp.experts.{expert}.{matrix}_proj.weight": (
            torch.randn(shape, generator=generator).bfloat16() / hidden**0.5
        )
        for layer in range(layers)
        for expert in range(4)
        for matrix, shape in shapes.items()
    }


def write_random(folder, quantization, store, intermediate=128, hidden=512):
    """One layer. `store` turns a matrix into its tensors, by the ends of their names."""
    tensors = {
        name.removesuffix("weight") + suffix: part.contiguous()
        for name, matrix in unquantised_experts(intermediate, hidden, layers=1).items()
        for suffix, part in store(matrix).items()
    }
    sizes = {"hidden_size": hidden, "moe_intermediate_size": intermediate, "num_hidden_layers": 1}
    return write(folder, tensors, quantization_config=quantization, **sizes)


def write_fp8(folder, **sizes):
    def store(matrix):
        rounded = quantize_fp8(matrix)
        return {"weight": rounded.codes, "weight_scale_inv": rounded.scales}

    block = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
    return write_random(folder, block, store, **sizes)


def write_nvfp4(folder, input_scale=0.002):
    def store(matrix):
        names = "weight", "weight_scale", "weight_scale_2", "input_scale"
        parts = *vars(quantize_nvfp4(matrix)).values(), torch.tensor(input_scale)
        return dict(zip(names, parts, strict=True))

    config = json.loads((EXPORTS / "qwen3_modelopt" / "config.json").read_text())
    return write_random(folder, config["quantization_config"], store)
