"""The quantisation method, as SGLang calls what loads and runs a layer's experts."""

from importlib.metadata import version
from typing import Any

import torch

from moe_gemm import FusedMoE
from moe_gemm.integrations.serving.startup_report import Calls, StartupReport, UnsupportedError
from moe_gemm.integrations.sglang import internals
from moe_gemm.integrations.sglang.layer_config import read_layer_config
from moe_gemm.integrations.sglang.parameters import LoadedParameters


class MoeGemmMethod(internals.RestoredForEveryUpdate, internals.FusedMoEMethodBase):  # type: ignore[misc]
    """Has SGLang's own method make a layer's parameters, and runs the layer or hands it back.

    It names no runner, which SGLang takes for a kernel that wants a plain top-k with local ids.
    """

    experts: FusedMoE

    def __init__(self, startup_report: StartupReport, models: set[str], models_own: Any) -> None:
        self._startup_report, self._models, self._models_own = startup_report, models, models_own

    def create_weights(self, layer: Any, **sizes: Any) -> None:
        """Leaves `layer.quant_method` as whichever method will run the layer."""
        stock = self._stock_method(layer)
        stock.create_weights(layer=layer, **sizes)
        if self._accepts(layer, stock):
            self._parameters = LoadedParameters(layer, self._layer_config)
            self._startup_report.expect()
        else:
            layer.quant_method = stock

    def _accepts(self, layer: Any, stock: Any) -> bool:
        try:
            if ("draft" if layer.is_draft else "target") in self._models:
                self._layer_config, self._calls = read_layer_config(layer, stock), _calls(layer)
                return True
        except UnsupportedError as reason:
            self._startup_report.decline(layer.layer_name or f"layer {layer.layer_id}", reason)
        except internals.MOVED as cause:
            self._startup_report.hooks_moved(
                version("sglang"), internals.TESTED_VERSION, repr(cause)
            )
        return False

    def _stock_method(self, layer: Any) -> Any:
        method, config = self._models_own, layer.quant_config
        if method is None and config is not None:
            method = config.get_quant_method(layer, layer.layer_name)
        if method is None:
            flags = layer.use_flashinfer_trtllm_moe, layer.use_deep_gemm
            method = internals.UnquantizedFusedMoEMethod(*flags)
        return method

    def create_moe_runner(self, layer: Any, moe_runner_config: Any) -> None:
        """Keeps the options that each call reads."""
        self._config = moe_runner_config

    def process_weights_after_loading(self, layer: Any) -> None:
        """Builds our layer and warms it up, or takes an update."""
        if hasattr(self, "experts"):
            self._parameters.reload(self.experts)
            return
        self.experts = self._parameters.build()
        if isinstance(layer, internals.DeepEPMoE):
            internals.route_to_method(layer)
        self._startup_report.warm_up(self.experts, self._layer_config.format.name, *self._calls)

    def restore_weights_before_loading(self, layer: Any) -> None:
        """Readies the parameters for an update."""
        if hasattr(self, "experts"):
            self._parameters.restore(self.experts)

    def apply(self, layer: Any, dispatch_output: Any) -> Any:
        """From what a dispatcher has sent to what it combines."""
        sent = dispatch_output
        if sent.hidden_states_scale is not None:
            raise UnsupportedError("moe-gemm was sent quantised activations by SGLang")
        if sent.format.is_standard():
            return internals.StandardCombineInput(
                self._routed(sent.hidden_states, sent.topk_output)
            )
        # Under DeepEP the model applies its scaling factor to the combined rows.
        if sent.format.is_deepep_normal():
            summed = self.experts(sent.hidden_states, sent.topk_ids, sent.topk_weights)
            return internals.DeepEPNormalCombineInput(summed, sent.topk_ids, sent.topk_weights)
        rows = self.experts(
            sent.hidden_states,
            expert_counts=sent.masked_m,
            expected_rows=sent.expected_m * len(sent.masked_m),
            zero_unused=False,
        )
        return internals.DeepEPLLCombineInput(rows, sent.topk_ids, sent.topk_weights)

    def _routed(self, x: torch.Tensor, top_k: Any) -> torch.Tensor:
        weights, factor = top_k.topk_weights, self._config.routed_scaling_factor
        if self._config.apply_router_weight_on_input:
            if weights.shape[1] != 1:
                raise UnsupportedError("moe-gemm weights the experts' inputs only for top-1")
            x, weights = (x * weights).to(x.dtype), torch.ones_like(weights)
        if factor not in (None, 1):
            weights = weights * factor
        summed: torch.Tensor = self.experts(x, top_k.topk_ids, weights)
        return summed


def _calls(layer: Any) -> list[Calls]:
    """The largest that the scheduler can make of a layer."""
    parallel, dtype = internals.get_parallel(), layer.params_dtype
    # With prefill not chunked, one request can exceed every budget.
    prefill = internals.max_prefill_buffer_tokens() or internals.process_model_config().context_len
    tokens = max(prefill, internals.cutedsl_moe_max_num_tokens()) * parallel.attn_dp_size
    routed = Calls(tokens, layer.top_k, dtype)
    if not internals.get_moe_a2a_backend().is_deepep():
        return [routed]
    capacity = internals.envs.SGLANG_DEEPEP_NUM_MAX_DISPATCH_TOKENS_PER_RANK.get()
    rows = layer.num_local_experts * parallel.tp_size * capacity
    mode = internals.get_deepep_mode()
    calls = {routed: mode.enable_normal(), Calls(rows, 1, dtype, True): mode.enable_low_latency()}
    return [call for call, is_made in calls.items() if is_made]
