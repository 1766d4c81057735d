"""Remakes `exports/`: tiny random models, quantised and saved by the real tools, on the CPU.

    pip install nvidia-modelopt==0.49.0 llmcompressor==0.15.0 transformers==5.21.0 accelerate
    python -m tests.checkpoint.make_exports [NAME ...]

Beside each folder goes the tool's own dequantisation of it, by module name. It is float32, but
bfloat16 from compressed-tensors, which offers no other. For NVFP4 the values are kept. For the
other formats they must match to the bit, so a digest of each matrix is enough.
"""

import json
import re
import shutil
import sys
import tempfile
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import modelopt.torch.quantization as mtq
import torch
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.quantization import preset_name_to_scheme
from llmcompressor import oneshot
from llmcompressor.modifiers.quantization import QuantizationModifier
from modelopt.torch.export import export_hf_checkpoint
from modelopt.torch.quantization.qtensor import FP8QTensor, MXFP4QTensor, NVFP4QTensor
from safetensors.torch import load_file, save_file
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM, FineGrainedFP8Config, Mxfp4Config
from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from tests.checkpoint.folders import digest, read_all, save
from tests.checkpoint.models import VOCABULARY, random_model

EXPORTS = Path(__file__).parent / "exports"
PROJECTION = re.compile(r"(_proj|\.w[123]|\.wq_[ab]|\.wkv|\.wo_b)\.weight$")


def calibration():
    tokens = torch.randint(VOCABULARY, (8, 32), generator=torch.Generator().manual_seed(0))
    return DataLoader(
        [{"input_ids": row, "attention_mask": torch.ones_like(row)} for row in tokens]
    )


def run_modelopt(model, folder, recipe):
    mtq.quantize(model, recipe, lambda m: [m(**batch) for batch in calibration()])
    export_hf_checkpoint(model, export_dir=folder)
    return load_file(folder / "model.safetensors")


def modelopt_nvfp4(model, folder):
    tensors = run_modelopt(model, folder, mtq.NVFP4_DEFAULT_CFG)
    for name in tensors:
        if not name.endswith("weight_scale_2"):
            continue
        stem = name.removesuffix("weight_scale_2")
        codes, scales = tensors.get(f"{stem}weight"), tensors[f"{stem}weight_scale"]
        if codes is None:  # fused and input-major
            codes, scales = tensors[stem[:-1]].mT.contiguous(), scales.mT.contiguous()
        packed = NVFP4QTensor((*codes.shape[:-1], 2 * codes.shape[-1]), torch.float32, codes)
        values = packed.dequantize(scale=scales, double_scale=tensors[name], block_sizes={-1: 16})
        yield stem[:-1], values


def modelopt_fp8(model, folder):
    tensors = run_modelopt(model, folder, mtq.FP8_DEFAULT_CFG)
    for name, scale in tensors.items():
        if name.endswith(".weight_scale"):
            codes = tensors[name.removesuffix("_scale")]
            packed = FP8QTensor(codes.shape, torch.float32, codes)
            yield name.removesuffix(".weight_scale"), packed.dequantize(scale=scale)


def llm_compressor(preset, model, folder, shard_size="1GB"):
    recipe = QuantizationModifier(
        targets="Linear", scheme=preset, ignore=["lm_head", "re:.*mlp.gate$"]
    )
    oneshot(model=model, recipe=recipe, dataset=calibration(), pipeline="basic")
    model.save_pretrained(folder, save_compressed=True, max_shard_size=shard_size)
    stored_as = json.loads((folder / "config.json").read_text())["quantization_config"]["format"]
    compressor = BaseCompressor.get_value_from_registry(stored_as)
    tensors, scheme = read_all(folder), preset_name_to_scheme(preset, ["Linear"])
    for name in tensors:
        if name.endswith(".weight_scale"):
            stem = name.removesuffix("weight_scale")
            own = {key.removeprefix(stem): t for key, t in tensors.items() if key.startswith(stem)}
            yield stem[:-1], compressor.decompress(own, scheme)["weight"]


def rewrite(model, folder, convert, changes):
    """transformers quantises only on a GPU, so its steps are applied to the saved tensors."""
    model.save_pretrained(folder)
    tensors = {}
    for name, tensor in read_all(folder).items():
        tensors |= convert(name, tensor)
    save(folder, tensors, json.loads((folder / "config.json").read_text()) | changes)
    return tensors


def fp8_by_transformers(config, name, tensor):
    quantize = Fp8Quantize(SimpleNamespace(quantization_config=config))
    return quantize.convert({name: tensor}) if PROJECTION.search(name) else {name: tensor}


def dequantized_by_transformers(tensors, part):
    for name, scales in tensors.items():
        stem = name.removesuffix(f".{part}")
        if stem != name:
            values = Fp8Dequantize(None)._dequantize_one
            yield stem, values(tensors[f"{stem}.weight"], scales, torch.float32)


def transformers_fp8(model, folder):
    """As DeepSeek-V3 and Qwen3 are released."""
    config = FineGrainedFP8Config(modules_to_not_convert=["lm_head", "model.layers.0.mlp.gate"])
    changes = {"quantization_config": config.to_dict()}
    tensors = rewrite(model, folder, partial(fp8_by_transformers, config), changes)
    return dequantized_by_transformers(tensors, "weight_scale_inv")


def mxfp4_by_modelopt(matrix):
    packed, scales = MXFP4QTensor.quantize(matrix.contiguous(), 32)
    return packed._quantized_data, scales.view(*matrix.shape[:-1], -1)


def gpt_oss_mxfp4(model, folder):
    """ModelOpt's codes in the release's layout, as transformers reads them back."""

    def convert(name, tensor):
        if not name.endswith(("experts.gate_up_proj", "experts.down_proj")):
            return {name: tensor}
        codes, scales = mxfp4_by_modelopt(tensor.mT)
        return {f"{name}_blocks": codes.unflatten(-1, (-1, 16)), f"{name}_scales": scales}

    kept = [
        "model.layers.*.self_attn",
        "model.layers.*.mlp.router",
        "model.embed_tokens",
        "lm_head",
    ]
    changes = {"quantization_config": Mxfp4Config(kept).to_dict()}
    tensors = rewrite(model, folder, convert, changes)
    for name, blocks in tensors.items():
        if (stem := name.removesuffix("_blocks")) != name:
            yield stem, convert_moe_packed_tensors(blocks, tensors[f"{stem}_scales"]).mT


def deepseek_v4_mxfp4(model, folder):
    """Experts by ModelOpt and other linears by transformers, under the release's names."""
    config = FineGrainedFP8Config(weight_block_size=(32, 32), scale_fmt="ue8m0")

    def convert(name, tensor):
        if ".experts." not in name:
            parts = fp8_by_transformers(config, name, tensor)
            return {key.replace("weight_scale_inv", "scale"): t for key, t in parts.items()}
        codes, scales = mxfp4_by_modelopt(tensor)
        scale_name = name.replace(".weight", ".scale")
        return {name: codes.view(torch.int8), scale_name: scales.view(torch.float8_e8m0fnu)}

    changes = {"quantization_config": config.to_dict(), "expert_dtype": "fp4"}
    return dequantized_by_transformers(rewrite(model, folder, convert, changes), "scale")


def one_layer(hidden, intermediate):
    sizes = dict.fromkeys(("intermediate_size", "moe_intermediate_size"), intermediate)
    return sizes | {"num_hidden_layers": 1, "hidden_size": hidden, "head_dim": hidden // 2}


NVFP4_RECIPES = {
    "qwen3_modelopt": ("qwen3_moe", {}, modelopt_nvfp4),
    "qwen3_llm_compressor": ("qwen3_moe", {}, partial(llm_compressor, "NVFP4", shard_size="40KB")),
    "gpt_oss_modelopt": ("gpt_oss", {}, modelopt_nvfp4),
}
RECIPES = NVFP4_RECIPES | {
    "qwen3_fp8_transformers": ("qwen3_moe", one_layer(128, 256), transformers_fp8),
    "qwen3_fp8_tensor_modelopt": ("qwen3_moe", one_layer(64, 48), modelopt_fp8),
    "gpt_oss_mxfp4": ("gpt_oss", one_layer(64, 96), gpt_oss_mxfp4),
    "deepseek_v4_mxfp4": ("deepseek_v4", one_layer(64, 96), deepseek_v4_mxfp4),
    **{
        f"qwen3_{name}_llm_compressor": ("qwen3_moe", sizes, partial(llm_compressor, preset))
        for name, preset, sizes in [
            ("fp8", "FP8_BLOCK", one_layer(128, 128)),
            ("fp8_channel", "FP8_DYNAMIC", one_layer(64, 48)),
            ("fp8_tensor", "FP8", one_layer(64, 48)),
            ("mxfp4", "MXFP4A16", one_layer(128, 128)),
        ]
    },
}


def main(names):
    for name in names:
        family, changes, export = RECIPES[name]
        shutil.rmtree(EXPORTS / name, ignore_errors=True)
        with tempfile.TemporaryDirectory() as source:
            random_model(family, **changes).save_pretrained(source)
            model = AutoModelForCausalLM.from_pretrained(source, dtype=torch.bfloat16)
            values = {key: t.contiguous() for key, t in export(model, EXPORTS / name)}
        if name in NVFP4_RECIPES:
            save_file(values, EXPORTS / f"{name}.dequantized.safetensors")
        else:
            digests = {key: [str(t.dtype), digest(t)] for key, t in values.items()}
            (EXPORTS / f"{name}.dequantized.json").write_text(json.dumps(digests, indent=1) + "\n")


if __name__ == "__main__":
    main(sys.argv[1:] or RECIPES)
