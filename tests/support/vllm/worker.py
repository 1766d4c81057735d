"""A vLLM worker for the CPU that runs from the CUDA wheel, with torch in place of its C++."""

import gc
import sys

import torch
from vllm import _custom_ops
from vllm.model_executor.kernels import linear
from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts
from vllm.model_executor.layers.quantization import get_quantization_config
from vllm.platforms import PlatformEnum
from vllm.v1.attention.backends.cpu_attn import CPUAttentionBackend, CPUAttentionBackendImpl
from vllm.v1.worker.cpu_worker import CPUWorker

from moe_gemm import NVFP4Tensor, quantize_fp8
from moe_gemm.formats.nvfp4 import quantize_with_scale


def store_keys(self, layer, key, value, kv_cache, slots):
    """The cache is `[blocks, heads, tokens in a block, key and value]`."""
    block = kv_cache.shape[2]
    kv_cache[slots // block, :, slots % block] = torch.cat([key, value], -1)[: len(slots)]


def attend(self, layer, query, key, value, kv_cache, batch, output, **_):
    if batch is None:
        return output.zero_()
    edges = batch.query_start_loc.tolist()
    for request, length in enumerate(batch.seq_lens.tolist()):
        new = slice(*edges[request : request + 2])
        blocks = kv_cache[batch.block_table[request].long()].transpose(0, 1).flatten(1, 2)
        past = blocks[:, :length].repeat_interleave(self.num_queries_per_kv, 0).float()
        keys, values = past.chunk(2, -1)
        scores = torch.einsum("qhd,hkd->hqk", query[new].float(), keys) * self.scale
        scores += torch.full_like(scores, -torch.inf).triu(length - scores.shape[1] + 1)
        if self.sinks is not None:
            sinks = self.sinks.float()[:, None, None].expand(*scores.shape[:2], 1)
            scores = torch.cat([scores, sinks], -1)
        output[new] = torch.einsum("hqk,hkd->qhd", scores.softmax(-1)[..., :length], values)
    return output


def quantize_tokens_to_fp8(x, scale, use_per_token_if_dynamic):
    assert scale is None
    assert use_per_token_if_dynamic
    rounded = quantize_fp8(x, "channel")
    return rounded.codes, rounded.scales


def quantize_tokens_to_nvfp4(x, reciprocal, is_sf_swizzled_layout):
    assert not is_sf_swizzled_layout
    rounded = quantize_with_scale(x.float(), 1 / reciprocal[0])
    return rounded.codes, rounded.block_scales


class DenseNVFP4(linear.NvFp4LinearKernel):
    @classmethod
    def is_supported(cls, *_):
        return True, None

    can_implement = is_supported

    def process_weights_after_loading(self, layer):
        pass

    def apply_weights(self, layer, x, bias=None):
        parts = layer.weight, layer.weight_scale, layer.weight_global_scale.squeeze()
        return torch.nn.functional.linear(x, NVFP4Tensor(*parts).dequantize().to(x.dtype), bias)


class NoKernel:
    """What vLLM's choice of a stock MoE kernel gives here, where there is none."""

    @staticmethod
    def is_monolithic():
        return False


def skip_stock_kernels():
    get_quantization_config("fp8")  # imports the methods of every format
    for name in ("w4a4_nvfp4", "w4a4_mxfp4", "w8a8_fp8", "wna16"):
        __import__(
            "vllm.model_executor.layers.quantization.compressed_tensors."
            f"compressed_tensors_moe.compressed_tensors_moe_{name}"
        )
    for name, module in list(sys.modules.items()):
        if name.startswith("vllm.model_executor.layers."):
            for oracle in [n for n in vars(module) if n.startswith("select_")]:
                if oracle.endswith("_moe_backend"):
                    setattr(module, oracle, lambda *_, **__: (None, NoKernel))


# vLLM collects garbage several times at each start, which would take most of the tests' time.
gc.disable()
gc.collect = lambda *_: 0
torch.ops._C.init_cpu_memory_env = torch.ops._C.get_scheduler_metadata = lambda *_, **__: None
CPUAttentionBackend.get_supported_head_sizes = staticmethod(list)
CPUAttentionBackendImpl.do_kv_cache_update, CPUAttentionBackendImpl.forward = store_keys, attend
linear._POSSIBLE_NVFP4_KERNELS[PlatformEnum.CPU] = [DenseNVFP4]
_custom_ops.scaled_fp8_quant = quantize_tokens_to_fp8
_custom_ops.scaled_fp4_quant = quantize_tokens_to_nvfp4
skip_stock_kernels()


class Worker(CPUWorker):
    """Its own methods are for `collective_rpc`."""

    def _moe_modules(self):
        return [
            module for module in self.get_model().modules() if isinstance(module, RoutedExperts)
        ]

    def expert_addresses(self):
        modules = self._moe_modules()
        return [rows.data_ptr() for module in modules for rows in module.get_expert_weights()]

    def swap_experts(self, first, second):
        """Through the tensors that the load balancer moves."""
        for module in self._moe_modules():
            for rows in module.get_expert_weights():
                rows = rows.data.view(torch.uint8)
                rows[[first, second]] = rows[[second, first]]

    def run_first_layer(self, x, ids):
        x, ids = torch.tensor(x, dtype=torch.bfloat16), torch.tensor(ids)
        return self._moe_modules()[0].forward_modular(x, torch.ones(ids.shape), ids).tolist()
