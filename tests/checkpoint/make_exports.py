"""Remakes `exports/`: tiny random models, quantised and saved by the real tools, on the CPU.

    pip install nvidia-modelopt==0.49.0 llmcompressor==0.15.0 transformers==5.21.0 accelerate
    pip install amd-quark==0.13 auto-round==0.16.1 gptqmodel==7.7.0
    pip install autoawq==0.2.9 transformers==4.56.2  # for qwen3_awq, in an environment of its own
    python -m tests.checkpoint.make_exports [NAME ...]

Only the tools of the named exports need be installed. Beside each folder goes the tool's own
dequantisation of it, by module name, in the dtype that the tool gives. ModelOpt's NVFP4 may differ
from ours in the last bit, so those values are kept. The others must match to the bit, and a digest
of each matrix is enough.
"""

import json
import re
import shutil
import sys
import tempfile
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import torch
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer
from tokenizers.models import WordLevel
from torch.utils.data import DataLoader
from transformers import (
    AutoModelForCausalLM,
    FineGrainedFP8Config,
    Mxfp4Config,
    PreTrainedTokenizerFast,
)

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
    import modelopt.torch.quantization as mtq
    from modelopt.torch.export import export_hf_checkpoint

    mtq.quantize(model, getattr(mtq, recipe), lambda m: [m(**batch) for batch in calibration()])
    export_hf_checkpoint(model, export_dir=folder)
    return load_file(folder / "model.safetensors")


def modelopt_nvfp4(model, folder):
    from modelopt.torch.quantization.qtensor import NVFP4QTensor

    tensors = run_modelopt(model, folder, "NVFP4_DEFAULT_CFG")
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
    from modelopt.torch.quantization.qtensor import FP8QTensor

    tensors = run_modelopt(model, folder, "FP8_DEFAULT_CFG")
    for name, scale in tensors.items():
        if name.endswith(".weight_scale"):
            codes = tensors[name.removesuffix("_scale")]
            packed = FP8QTensor(codes.shape, torch.float32, codes)
            yield name.removesuffix(".weight_scale"), packed.dequantize(scale=scale)


def llm_compressor(preset, model, folder, shard_size="1GB", **changes):
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.quantization import preset_name_to_scheme
    from llmcompressor import oneshot
    from llmcompressor.modifiers.quantization import QuantizationModifier

    scheme = preset_name_to_scheme(preset, ["Linear"])
    scheme.weights = scheme.weights.model_copy(update=changes)
    recipe = QuantizationModifier(
        config_groups={"group_0": scheme}, ignore=["lm_head", "re:.*mlp.gate$"]
    )
    oneshot(model=model, recipe=recipe, dataset=calibration(), pipeline="basic")
    model.save_pretrained(folder, save_compressed=True, max_shard_size=shard_size)
    stored_as = json.loads((folder / "config.json").read_text())["quantization_config"]["format"]
    compressor = BaseCompressor.get_value_from_registry(stored_as)
    tensors = read_all(folder)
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
    from transformers.integrations.finegrained_fp8 import Fp8Quantize

    quantize = Fp8Quantize(SimpleNamespace(quantization_config=config))
    return quantize.convert({name: tensor}) if PROJECTION.search(name) else {name: tensor}


def dequantized_by_transformers(tensors, part):
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize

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
    from modelopt.torch.quantization.qtensor import MXFP4QTensor

    packed, scales = MXFP4QTensor.quantize(matrix.contiguous(), 32)
    return packed._quantized_data, scales.view(*matrix.shape[:-1], -1)


def gpt_oss_mxfp4(model, folder):
    """ModelOpt's codes in the release's layout, as transformers reads them back."""
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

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


def packed_modules(folder, part):
    tensors = read_all(folder)
    for stem in (name.removesuffix(part) for name in tensors if name.endswith(f".{part}")):
        yield stem[:-1], {k.removeprefix(stem): t for k, t in tensors.items() if k.startswith(stem)}


def autoawq(model, folder):
    from awq import AutoAWQForCausalLM
    from awq.utils.packing_utils import dequantize_gemm

    wrapper = AutoAWQForCausalLM.from_pretrained(model.name_or_path, device_map="cpu")
    samples = [batch["input_ids"][0].tolist() for batch in calibration()]
    wrapper.modules_to_not_convert = ["mlp.gate"]
    wrapper.quantize(
        None, {"q_group_size": 32}, calib_data=samples, max_calib_seq_len=32, apply_clip=False
    )
    wrapper.save_quantized(str(folder))
    for module, own in packed_modules(folder, "qweight"):
        yield module, dequantize_gemm(own["qweight"], own["qzeros"], own["scales"], 4, 32).T


def gptqmodel(model, folder, **options):
    from gptqmodel import BACKEND, GPTQModel, QuantizeConfig

    config = QuantizeConfig(bits=4, group_size=32, device="cpu", offload_to_disk=False, **options)
    wrapper = GPTQModel.load(model.name_or_path, config)
    samples = [{key: row[0] for key, row in batch.items()} for batch in calibration()]
    wrapper.quantize(samples, backend=BACKEND.TORCH)
    wrapper.save(str(folder))
    loaded = GPTQModel.load(str(folder), backend=BACKEND.TORCH, device="cpu", dtype=torch.float16)
    for name, module in loaded.model.named_modules():
        if hasattr(module, "qweight"):
            yield name, module.dequantize_weight().T


def auto_round(model, folder):
    from auto_round import AutoRound
    from auto_round_extension.torch.qlinear_torch_zp import QuantLinear

    rounder = AutoRound(
        model.name_or_path,
        scheme="W4A16",
        group_size=32,
        iters=0,
        disable_opt_rtn=True,
        device_map="cpu",
    )
    with tempfile.TemporaryDirectory() as scratch:
        rounder.quantize_and_save(scratch, format="auto_round")
        shutil.copytree(next(Path(scratch).rglob("config.json")).parent, folder)
    for module, own in packed_modules(folder, "qweight"):
        words, outputs = own["qweight"].shape
        linear = QuantLinear(4, 32, 8 * words, outputs, False)
        linear.load_state_dict(own, strict=False)
        yield module, linear(torch.eye(8 * words, dtype=torch.float16)).T


def quark(scheme, model, folder):
    from quark.torch import LLMTemplate, ModelQuantizer, export_safetensors
    from quark.torch.utils.llm import preprocess_for_quantization

    preprocess_for_quantization(model)
    quantizer = ModelQuantizer(LLMTemplate.get(model.config.model_type).get_config(scheme))
    model = quantizer.freeze(quantizer.quantize_model(model, calibration()))
    export_safetensors(model, folder)
    for name, module in model.named_modules():
        if getattr(module, "weight_quantizer", None) is not None:
            # Or it would round the product of NVFP4's two scales to bfloat16 first.
            for stage in module.weight_quantizer.modules():
                stage.float_dtype = torch.float32
            yield name, module._get_qweight(module.weight).bfloat16()


def save_tokenizer(folder):
    """Some tools insist on one, though they are given tokens."""
    words = WordLevel({str(token): token for token in range(VOCABULARY)}, "0")
    PreTrainedTokenizerFast(
        tokenizer_object=Tokenizer(words), pad_token="0", eos_token="0"
    ).save_pretrained(folder)


def one_layer(hidden, intermediate):
    sizes = dict.fromkeys(("intermediate_size", "moe_intermediate_size"), intermediate)
    return sizes | {"num_hidden_layers": 1, "hidden_size": hidden, "head_dim": hidden // 2}


SMALLEST = one_layer(64, 64) | {
    "num_experts": 2,
    "num_key_value_heads": 1,
    "num_attention_heads": 1,
    "tie_word_embeddings": True,
}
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
    **{
        f"qwen3_{name}": ("qwen3_moe", SMALLEST, export)
        for name, export in {
            "int4_llm_compressor": partial(llm_compressor, "W4A16", group_size=32),
            "uint4_llm_compressor": partial(llm_compressor, "W4A16_ASYM", group_size=32),
            "gptq": partial(gptqmodel, sym=False, format="gptq"),
            "gptq_v2": partial(gptqmodel, sym=False, format="gptq_v2"),
            "auto_round": auto_round,
            "awq": autoawq,
            "int4_quark": partial(quark, "int4_wo_32"),
            "uint4_channel_quark": partial(quark, "uint4_wo_per_channel"),
            "nvfp4_quark": partial(quark, "nvfp4"),
            "mxfp4_quark": partial(quark, "mxfp4_weight_only"),
        }.items()
    },
}


def main(names):
    for name in names:
        family, changes, export = RECIPES[name]
        shutil.rmtree(EXPORTS / name, ignore_errors=True)
        with tempfile.TemporaryDirectory() as source:
            random_model(family, **changes).save_pretrained(source)
            save_tokenizer(source)
            model = AutoModelForCausalLM.from_pretrained(source, dtype=torch.bfloat16)
            values = {key: t.contiguous() for key, t in export(model, EXPORTS / name)}
        for pattern in ("tokenizer*", "*.csv"):
            for unused in (EXPORTS / name).glob(pattern):
                unused.unlink()
        if name in NVFP4_RECIPES:
            save_file(values, EXPORTS / f"{name}.dequantized.safetensors")
        else:
            digests = {key: [str(t.dtype), digest(t)] for key, t in values.items()}
            (EXPORTS / f"{name}.dequantized.json").write_text(json.dumps(digests, indent=1) + "\n")


if __name__ == "__main__":
    main(sys.argv[1:] or RECIPES)
