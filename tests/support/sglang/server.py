"""One rank of an SGLang server, as far as its MoE blocks. No process or socket is opened."""

from inspect import getattr_static
from pathlib import Path
from types import FunctionType
from unittest.mock import MagicMock, patch

import torch
from safetensors.torch import load_file
from sglang.srt import runtime_context
from sglang.srt.configs.load_config import LoadConfig
from sglang.srt.layers.moe.token_dispatcher import standard
from sglang.srt.layers.moe.topk import StandardTopKOutput
from sglang.srt.layers.moe.utils import initialize_moe_config
from sglang.srt.layers.quantization import QUANTIZATION_METHODS, modelopt_quant, mxfp4
from sglang.srt.layers.quantization.compressed_tensors.compressed_tensors import (
    CompressedTensorsConfig,
)
from sglang.srt.model_loader import loader
from sglang.srt.model_loader.loader import DefaultModelLoader
from sglang.srt.model_loader.utils import set_default_torch_dtype
from sglang.srt.models.qwen3_moe import Qwen3MoeForCausalLM, Qwen3MoeSparseMoeBlock
from sglang.srt.plugins import load_plugins
from sglang.srt.server_args import prepare_server_args

EXPORTS = Path(__file__).parents[2] / "checkpoint" / "exports"
CPU = torch.device("cpu")
HOPPER, BLACKWELL = (9, 0), (10, 0)
OURS = "--moe-runner-backend moe_gemm"


def pretend_gpu(monkeypatch, capability):
    """SGLang's own methods refuse a CPU, and lay their parameters out by the GPU."""
    is_blackwell = capability == BLACKWELL
    facts = {
        "is_cuda": True,
        "is_sm90": not is_blackwell,
        "is_sm100": is_blackwell,
        "is_blackwell": is_blackwell,
        "device_capability": capability,
    }
    for fact, value in facts.items():
        monkeypatch.setitem(runtime_context.get_platform()._overrides, fact, value)
    monkeypatch.setitem(QUANTIZATION_METHODS, "mxfp4", mxfp4.Mxfp4Config)
    monkeypatch.setattr(modelopt_quant, "is_cuda", lambda: True)
    monkeypatch.setattr(modelopt_quant, "_worker_device_capability", lambda: capability)
    monkeypatch.setattr(modelopt_quant, "_worker_is_blackwell", lambda _: is_blackwell)
    monkeypatch.setattr(
        CompressedTensorsConfig,
        "_check_scheme_supported",
        lambda _, least, error=True: least <= capability[0] * 10,
    )
    monkeypatch.setattr(standard, "get_device", lambda: "cpu")


def start(folder, flags=OURS, rank=0):
    """What the launcher and then a scheduler do before a model is built."""
    runtime_context.reset_context()
    load_plugins()
    fixed = ["--model-path", str(folder), "--device", "cpu", "--host", "127.0.0.1"]
    small = ["--chunked-prefill-size", "64", "--max-prefill-tokens", "64"]
    # Without this, the parser would replace pytest's log handlers.
    with patch("logging.basicConfig"):
        arguments = prepare_server_args([*fixed, *small, *flags.split()])
    ranks = runtime_context.SpawnRanks(world_rank=rank, gpu_id=0)
    runtime_context.publish(arguments, role="scheduler", ranks=ranks)
    group = MagicMock(world_size=arguments.tp_size, rank_in_group=rank)
    runtime_context.get_parallel().override_permanently(tp_group=group)
    initialize_moe_config()


def tensors_in(folder):
    files = sorted(Path(folder).glob("*.safetensors"))
    return {name: tensor for file in files for name, tensor in load_file(file).items()}


class Blocks(torch.nn.Module):
    """The MoE blocks of the published model, under the names that its loader expects."""

    start_layer = 0

    def __init__(self, model_class=Qwen3MoeForCausalLM, block_class=Qwen3MoeSparseMoeBlock):
        super().__init__()
        model_config = runtime_context.process_model_config()
        self._model_class, self.config = model_class, model_config.hf_config
        self.end_layer = self.config.num_hidden_layers
        # Looking the class up would import every model that SGLang has.
        with patch.object(loader, "get_model_architecture", return_value=(model_class, None)):
            self.quant_config = loader._get_quantization_config(model_config, LoadConfig())
        self.model = torch.nn.Module()
        self.model.layers = torch.nn.ModuleList(torch.nn.Module() for _ in range(self.end_layer))
        with set_default_torch_dtype(model_config.dtype):
            for index, layer in enumerate(self.model.layers):
                prefix = f"model.layers.{index}.mlp"
                layer.mlp = block_class(index, self.config, self.quant_config, prefix)

    def __getattr__(self, name):
        """The model's own loading code runs on these blocks."""
        method = getattr_static(vars(self).get("_model_class"), name, None)
        is_method = isinstance(method, FunctionType | staticmethod)
        return method.__get__(self) if is_method else super().__getattr__(name)

    def load(self, tensors):
        """As at start-up, and as `update_weights_from_disk` does later."""
        DefaultModelLoader.restore_weights_before_loading(self, CPU)
        of_experts = [(name, value) for name, value in tensors.items() if ".experts." in name]
        DefaultModelLoader.load_weights_and_postprocess(self, of_experts, CPU)
        return self

    def experts(self, layer=0):
        return self.model.layers[layer].mlp.experts


def serve(folder, flags=OURS, rank=0, **classes):
    start(folder, flags, rank)
    return Blocks(**classes).load(tensors_in(folder))


def routed_tokens(hidden, experts=4, top_k=2, tokens=9):
    generator = torch.Generator().manual_seed(0)
    x = torch.randn(tokens, hidden, generator=generator).bfloat16()
    weights, ids = torch.randn(tokens, experts, generator=generator).softmax(-1).topk(top_k)
    return x, ids.int(), weights


def call(layer, x, ids, weights):
    """Through SGLang's layer and dispatcher, having checked that our method is the one in it."""
    assert type(layer.quant_method).__name__ == "MoeGemmMethod"
    return layer(x.clone(), StandardTopKOutput(weights, ids, None))
