"""Variants of the tiny exports for vLLM, and the tokens that `load_pretrained` gives for them."""

import json
import shutil
import zlib
from typing import NamedTuple

import torch
import transformers
from safetensors.torch import load_file, save_file

from moe_gemm import FusedMoE, NVFP4Tensor, load_pretrained
from tests.support.cases import ROOT

EXPORTS = ROOT / "tests/checkpoint/exports"
NEW_TOKENS = 4


class Expected(NamedTuple):
    prompts: list
    tokens: list


def expected_tokens(folder, **options):
    """Greedy, for prompts with no near tie, which rounding could decide either way."""
    model = load_pretrained(folder, device="cpu", **options)
    prompts = torch.randint(48, (128, 5), generator=torch.Generator().manual_seed(0))
    result = model.generate(
        prompts,
        attention_mask=torch.ones_like(prompts),
        max_new_tokens=NEW_TOKENS,
        do_sample=False,
        output_logits=True,
        return_dict_in_generate=True,
    )
    best, second = torch.stack(result.logits).topk(2).values.unbind(-1)
    clear = (best - second).amin(0).topk(4)
    assert clear.values.min() > 0.15
    tokens = result.sequences[clear.indices, -NEW_TOKENS:]
    return Expected(prompts[clear.indices].tolist(), tokens.tolist())


def random_model(folder, kind="Qwen3Moe", **sizes):
    """Saves a bfloat16 model whose experts keep the size of their input."""
    config = {
        "vocab_size": 64,
        "hidden_size": 128,
        "intermediate_size": 32,
        "moe_intermediate_size": 128,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "num_key_value_heads": 2,
        "head_dim": 32,
        "num_experts": 4,
        "num_experts_per_tok": 2,
    } | sizes
    config["initializer_range"] = config["hidden_size"] ** -0.5
    torch.manual_seed(zlib.crc32(folder.name.encode()))
    config = getattr(transformers, f"{kind}Config")(**config)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.save_pretrained(folder)
    return folder


def routed_tokens(count, hidden):
    """x, and two of four experts for each token."""
    generator = torch.Generator().manual_seed(0)
    x = torch.randn(count, hidden, generator=generator).bfloat16()
    return x, torch.rand(count, 4, generator=generator).topk(2).indices


def layer_output(folder, x, ids, **options):
    layer = FusedMoE.from_checkpoint(folder, 0, device="cpu", **options)
    return layer(x, ids, torch.ones(ids.shape))


def relative_error(actual, expected):
    return float((actual.double() - expected.double()).norm() / expected.double().norm())


class Variant:
    """An export's tensors and configuration, to be changed and saved."""

    def __init__(self, name):
        self._source = EXPORTS / name
        self.config = json.loads((self._source / "config.json").read_text())
        self.tensors = {}
        for file in self._source.glob("*.safetensors"):
            self.tensors |= load_file(file)

    def save(self, folder):
        folder.mkdir()
        shutil.copy(self._source / "generation_config.json", folder)
        (folder / "config.json").write_text(json.dumps(self.config))
        save_file(self.tensors, folder / "model.safetensors")
        return folder

    def swap_experts(self, first, second):
        """The router stays as it is, so the model changes."""
        for name in [name for name in self.tensors if f".experts.{first}." in name]:
            other = name.replace(f".experts.{first}.", f".experts.{second}.")
            self.tensors[name], self.tensors[other] = self.tensors[other], self.tensors[name]
        return self

    def dequantize_nvfp4(self, prefix):
        """ModelOpt's matrices below a prefix become bfloat16."""
        for name in [name for name in self.tensors if name.startswith(prefix)]:
            if name.endswith("weight_scale_2"):
                stem = name.removesuffix("weight_scale_2")
                parts = ("weight", "weight_scale", "weight_scale_2")
                matrix = NVFP4Tensor(*(self.tensors.pop(stem + part) for part in parts))
                self.tensors[f"{stem}weight"] = matrix.dequantize().bfloat16()
                del self.tensors[f"{stem}input_scale"]
        return self

    def dequantize_attention(self):
        """For the formats whose dense kernels vLLM cannot run here."""
        state = load_pretrained(self._source, device="cpu").state_dict()
        floats = {name: tensor for name, tensor in state.items() if ".self_attn." in name}
        self.tensors = {k: v for k, v in self.tensors.items() if ".self_attn." not in k} | floats
        quantization = self.config["quantization_config"]
        skipped = quantization.get("ignore") or quantization["modules_to_not_convert"]
        skipped += [name.removesuffix(".weight") for name in floats if "_proj.weight" in name]
        return self
