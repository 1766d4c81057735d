"""Remakes `exports/`: tiny random models, quantised and saved by the real tools, on the CPU.

    pip install nvidia-modelopt==0.49.0 llmcompressor==0.15.0 transformers==5.21.0 accelerate
    python -m tests.checkpoint.make_exports

Beside each folder goes the tool's own dequantisation of it, by module name: float32 from ModelOpt,
and bfloat16 from compressed-tensors, which offers no other.
"""

import shutil
import tempfile
from pathlib import Path

import modelopt.torch.quantization as mtq
import torch
from compressed_tensors.compressors import NVFP4PackedCompressor
from compressed_tensors.quantization import preset_name_to_scheme
from llmcompressor import oneshot
from llmcompressor.modifiers.quantization import QuantizationModifier
from modelopt.torch.export import export_hf_checkpoint
from modelopt.torch.quantization.qtensor import NVFP4QTensor
from safetensors.torch import load_file, save_file
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM

from tests.checkpoint.models import VOCABULARY, random_model

EXPORTS = Path(__file__).parent / "exports"


def calibration():
    tokens = torch.randint(VOCABULARY, (8, 32), generator=torch.Generator().manual_seed(0))
    return DataLoader(
        [{"input_ids": row, "attention_mask": torch.ones_like(row)} for row in tokens]
    )


def export_with_modelopt(model, folder):
    mtq.quantize(model, mtq.NVFP4_DEFAULT_CFG, lambda m: [m(**batch) for batch in calibration()])
    export_hf_checkpoint(model, export_dir=folder)
    tensors = load_file(folder / "model.safetensors")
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


def export_with_llm_compressor(model, folder):
    recipe = QuantizationModifier(
        targets="Linear", scheme="NVFP4", ignore=["lm_head", "re:.*mlp.gate$"]
    )
    oneshot(model=model, recipe=recipe, dataset=calibration(), pipeline="basic")
    model.save_pretrained(folder, save_compressed=True, max_shard_size="40KB")
    tensors = {}
    for shard in folder.glob("*.safetensors"):
        tensors |= load_file(shard)
    scheme = preset_name_to_scheme("NVFP4", ["Linear"])
    for name in tensors:
        if name.endswith(".weight_packed"):
            stem = name.removesuffix("weight_packed")
            own = {key.removeprefix(stem): t for key, t in tensors.items() if key.startswith(stem)}
            yield stem[:-1], NVFP4PackedCompressor.decompress(own, scheme)["weight"]


def main():
    for name, family, export in [
        ("qwen3_modelopt", "qwen3_moe", export_with_modelopt),
        ("qwen3_llm_compressor", "qwen3_moe", export_with_llm_compressor),
        ("gpt_oss_modelopt", "gpt_oss", export_with_modelopt),
    ]:
        shutil.rmtree(EXPORTS / name, ignore_errors=True)
        with tempfile.TemporaryDirectory() as source:
            random_model(family).save_pretrained(source)
            model = AutoModelForCausalLM.from_pretrained(source, dtype=torch.bfloat16)
            values = {key: t.contiguous() for key, t in export(model, EXPORTS / name)}
        save_file(values, EXPORTS / f"{name}.dequantized.safetensors")


if __name__ == "__main__":
    main()
