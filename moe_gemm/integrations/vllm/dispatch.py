"""The form in which tokens travel between ranks: the one that the layer multiplies, if possible."""

import inspect
from typing import Any

import torch

from moe_gemm import FP8Tensor, NVFP4Tensor
from moe_gemm.formats import e4m3
from moe_gemm.formats.base import Matrix
from moe_gemm.formats.precisions import PRECISIONS, FP8Inputs, NVFP4Inputs
from moe_gemm.integrations.serving.deep_ep import PowerOfTwoScales
from moe_gemm.integrations.serving.schemes import FP8_BLOCK_SIZE
from moe_gemm.integrations.vllm import internals

ALL_GATHER, ONE_SIDED = "allgather_reducescatter", "flashinfer_nvlink_one_sided"
HIGH_THROUGHPUT, LOW_LATENCY = "deepep_high_throughput", "deepep_low_latency"
BACKENDS = (ALL_GATHER, ONE_SIDED, HIGH_THROUGHPUT, LOW_LATENCY)
_BLOCK = [FP8_BLOCK_SIZE] * 2


class Payload:
    """What a dispatcher sends for each token. This base leaves the tokens in 16 bits."""

    def quant_config(self) -> Any:
        """Tells vLLM's dispatcher how to quantise the tokens."""
        return internals.quant_config()

    def received(self, codes: torch.Tensor, scales: Any) -> Matrix:
        """The layer's input, from what has arrived."""
        return codes

    def adapt(self, dispatcher: Any) -> None:
        """Asks a new dispatcher for whatever `quant_config` cannot say."""

    def calibrate(self, global_scale: float) -> None:
        """Takes FC1's input scale, in place so that captured graphs see a new one."""


class FP8Payload(Payload):
    """FP8 with a scale for each token, which the layer multiplies as it is."""

    def quant_config(self) -> Any:
        """Asks for dynamic scales."""
        return internals.quant_config(e4m3.DTYPE, per_act_token_quant=True)

    def received(self, codes: torch.Tensor, scales: Any) -> Matrix:
        """Wraps the codes and scales, with no copy."""
        return FP8Tensor(codes, scales)


class GroupedFP8Payload(FP8Payload):
    """FP8 with a scale for each 128 channels, as DeepEP's low-latency mode makes it."""

    def quant_config(self) -> Any:
        """Asks for DeepSeek's format."""
        return internals.quant_config(e4m3.DTYPE, block_shape=_BLOCK)

    def adapt(self, dispatcher: Any) -> None:
        """The layer can bring powers of two to one scale for each token with no second rounding."""
        dispatcher.buffer = PowerOfTwoScales(dispatcher.buffer)


class RepeatedFP8Payload(FP8Payload):
    """For links that only carry a scale for each 128 channels: a token's one scale, repeated.

    That saves the second rounding, which would take the layer past its bound on the error.
    """

    def quant_config(self) -> Any:
        """Asks for DeepSeek's format, with the mark that `adapt` makes the dispatcher heed."""
        marks = dict.fromkeys(("a1_scale", "a1_gscale"), internals.REPEAT_TOKEN_SCALE)
        return internals.quant_config(e4m3.DTYPE, block_shape=_BLOCK, **marks)

    def adapt(self, dispatcher: Any) -> None:
        """These dispatchers quantise through a function of their module's."""
        internals.heed_repeat_token_scale(inspect.getmodule(type(dispatcher)))

    def received(self, codes: torch.Tensor, scales: Any) -> Matrix:
        """Takes the first of each token's equal scales."""
        return FP8Tensor(codes, scales[:, :1])


class NVFP4Payload(Payload):
    """NVFP4 under a global scale that is not sent, so every rank must have the same one."""

    def __init__(self, device: torch.device) -> None:
        with torch.inference_mode(False):
            self._scale = torch.ones((), dtype=torch.float32, device=device)
            self._reciprocal = self._scale.new_ones(1)

    def quant_config(self) -> Any:
        """Asks for row-major block scales."""
        return internals.quant_config("nvfp4", a1_gscale=self._reciprocal, is_scale_swizzled=False)

    def received(self, codes: torch.Tensor, scales: Any) -> Matrix:
        """Wraps the codes and scales, with no copy."""
        return NVFP4Tensor(codes, scales.view(e4m3.DTYPE), self._scale)

    def calibrate(self, global_scale: float) -> None:
        """The quantiser in vLLM multiplies by the reciprocal."""
        self._reciprocal.copy_(1 / self._scale.fill_(global_scale))


def choose_payload(moe: Any, precision: str, device: torch.device) -> Payload:
    """The smallest payload that the layer's dispatcher offers, and that its precision allows."""
    parallel, inputs = moe.moe_parallel_config, PRECISIONS[precision].inputs
    backend = parallel.all2all_backend if parallel.use_all2all_kernels else ALL_GATHER
    # Tokens that stay are quantised faster by the layer, and quantised ones give bfloat16.
    if not (parallel.use_all2all_kernels or parallel.dp_size > 1) or moe.in_dtype != torch.bfloat16:
        return Payload()
    if isinstance(inputs, NVFP4Inputs) and backend in (ALL_GATHER, ONE_SIDED):
        return NVFP4Payload(device)
    if not isinstance(inputs, FP8Inputs):
        return Payload()
    if backend == ALL_GATHER:
        return FP8Payload()
    if moe.hidden_dim % FP8_BLOCK_SIZE:
        return Payload()
    return GroupedFP8Payload() if backend == LOW_LATENCY else RepeatedFP8Payload()
