"""The form in which DeepEP sends tokens: the one that the layer multiplies, where it can."""

from functools import partial
from typing import Any

import torch

from moe_gemm import FP8Tensor, NVFP4Tensor
from moe_gemm.formats import e4m3, fp8, nvfp4
from moe_gemm.formats.base import Matrix
from moe_gemm.formats.precisions import FP8Inputs, NVFP4Inputs
from moe_gemm.integrations.serving.deep_ep import PowerOfTwoScales
from moe_gemm.integrations.serving.layer_config import LayerConfig
from moe_gemm.integrations.serving.startup_report import UnsupportedError
from moe_gemm.integrations.sglang import internals


class Payload:
    """What a dispatcher sends for each token. This base leaves the tokens in 16 bits."""

    name = "bf16"
    """As `--deepep-dispatcher-output-dtype` spells it."""

    def configure(self, dispatcher: Any) -> None:
        """Tells SGLang's DeepEP dispatcher what to send. The operator's flag overrides this."""
        dispatcher.set_quant_config({"dispatcher_output_dtype": Payload.name})

    def calibrate(self, dispatcher: Any, global_scale: float) -> None:
        """Takes FC1's input scale once the weights are loaded, and after each update."""

    def received(self, codes: torch.Tensor, scales: torch.Tensor) -> Matrix:
        """The layer's input, from quantised tokens."""
        raise UnsupportedError("moe-gemm was sent quantised activations by SGLang")


class FP8Payload(Payload):
    """FP8 with a power of two for each 128 values, which the layer need not round again."""

    name = "fp8"

    def configure(self, dispatcher: Any) -> None:
        """SGLang rounds the scales only on Blackwell, where it also packs them."""
        dispatcher.set_quant_config({"dispatcher_output_dtype": self.name})
        normal, low_latency = internals.deepep_modes(dispatcher)
        for mode in normal:
            if mode.use_fp8:
                mode._quantize_dispatch_input = _quantize_under_powers_of_two
        for mode in low_latency:
            if mode.use_fp8:
                mode._get_buffer = partial(_rounding_buffer, mode._get_buffer)

    def received(self, codes: torch.Tensor, scales: torch.Tensor) -> Matrix:
        """Wraps the codes and scales, with no copy."""
        return FP8Tensor(codes, scales)


def _quantize_under_powers_of_two(x: torch.Tensor) -> Any:
    return internals.sglang_per_token_group_quant_fp8(x, fp8.BLOCK, scale_ue8m0=True)


def _rounding_buffer(get_buffer: Any) -> PowerOfTwoScales:
    return PowerOfTwoScales(get_buffer())


class NVFP4Payload(Payload):
    """NVFP4 under the layer's own input scale. Only DeepEP's low-latency mode has it."""

    name = "nvfp4"

    def __init__(self, device: torch.device) -> None:
        with torch.inference_mode(False):
            self._scale, self._reciprocal = torch.ones(2, 1, dtype=torch.float32, device=device)

    def calibrate(self, dispatcher: Any, global_scale: float) -> None:
        """Writes in place, so that captured graphs see a new scale."""
        self._reciprocal.copy_(1 / self._scale.fill_(global_scale))
        dispatcher.set_quant_config({"input_global_scale": self._reciprocal[0]})

    def received(self, codes: torch.Tensor, scales: torch.Tensor) -> Matrix:
        """The experts are the last axis, and the scales come in tiles of 128 rows by 4 blocks."""
        rows, width, _ = codes.shape
        tiles = scales.view(torch.uint8).permute(5, 2, 1, 0, 4, 3)
        blocks = tiles.flatten(4).flatten(1, 3)[:, :rows, : 2 * width // nvfp4.BLOCK]
        return NVFP4Tensor(
            codes.view(torch.uint8).permute(2, 0, 1).flatten(0, 1),
            blocks.flatten(0, 1).view(e4m3.DTYPE),
            self._scale[0],
        )


def choose_payload(layer_config: LayerConfig) -> Payload:
    """Raises `UnsupportedError` if the operator asks for one that the layer does not multiply."""
    if not internals.get_moe_a2a_backend().is_deepep():
        return Payload()
    problem, payload = layer_config.problem(), Payload()
    asked = internals.get_exec().moe.deepep_dispatcher_output_dtype
    # NVFP4 needs a special build of DeepEP, so SGLang leaves it to the operator.
    offers_nvfp4 = asked == NVFP4Payload.name or internals.envs.SGLANG_MOE_NVFP4_DISPATCH.get()
    if isinstance(problem.inputs, FP8Inputs) and problem.hidden % fp8.BLOCK == 0:
        payload = FP8Payload()
    elif isinstance(problem.inputs, NVFP4Inputs) and offers_nvfp4:
        payload = NVFP4Payload(layer_config.device)
    if asked not in ("auto", Payload.name, payload.name):
        raise UnsupportedError(
            f"it does not work with --deepep-dispatcher-output-dtype {asked} in {problem.precision}"
        )
    return payload
