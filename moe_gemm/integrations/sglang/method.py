"""The quantisation method, as SGLang calls what loads and runs a layer's experts."""

from types import CodeType
from typing import Any

import torch

from moe_gemm import FusedMoE
from moe_gemm.integrations.serving.startup_report import Calls, StartupReport, UnsupportedError
from moe_gemm.integrations.sglang import internals
from moe_gemm.integrations.sglang.dispatch import choose_payload
from moe_gemm.integrations.sglang.layer_config import check_options, read_layer_config
from moe_gemm.integrations.sglang.rounded_parameters import RoundedParameters
from moe_gemm.integrations.sglang.routed_scaling import folds_into_top_k
from moe_gemm.integrations.sglang.stock import create_parameters
from moe_gemm.integrations.sglang.stored_parameters import StoredParameters


class MoeGemmMethod(internals.RestoredForEveryUpdate, internals.FusedMoEMethodBase):  # type: ignore[misc]
    """Runs a layer whose parameters SGLang's own method has made.

    It names no runner, which SGLang takes for a kernel that wants a plain top-k with local ids.
    """

    experts: FusedMoE
    fuse_routed_scaling_factor_in_topk = False
    """SGLang passes this on to the model's router."""

    def __init__(
        self, startup_report: StartupReport, models: set[str], model_code: CodeType, models_own: Any
    ) -> None:
        """`model_code` is constructing the layer, and `models_own` is a method that it passed."""
        self._startup_report, self._models = startup_report, models
        self._model_code, self._models_own = model_code, models_own
        self._sglangs_backend = internals.get_moe_runner_backend()

    def is_offered(self, layer: Any) -> bool:
        """Whether the operator chose our backend for the model that a layer belongs to."""
        return ("draft" if layer.is_draft else "target") in self._models

    def create_weights(self, layer: Any, **sizes: Any) -> None:
        """Raises `UnsupportedError` for a layer that SGLang must run."""
        if not self.is_offered(layer):
            raise UnsupportedError("its model has another backend")
        check_options(layer, self._sglangs_backend)
        self.fuse_routed_scaling_factor_in_topk = folds_into_top_k(layer, self._model_code)
        maker = create_parameters(layer, self._models_own, sizes)
        self._layer_config = read_layer_config(layer, maker)
        self._payload, self._calls = choose_payload(self._layer_config), _calls(layer)
        kind = RoundedParameters if self._layer_config.rounded_to else StoredParameters
        self._parameters = kind(layer, self._layer_config)

    def create_moe_runner(self, layer: Any, moe_runner_config: Any) -> None:
        """Keeps the options that each call reads."""
        self._config = moe_runner_config

    def make_dispatcher(self, layer: Any) -> None:
        """Call this under SGLang's own backend, which tells the model what a dispatcher gathers."""
        layer.dispatcher = internals.create_moe_dispatcher(self._config, self)
        if internals.get_moe_a2a_backend().is_deepep():
            self._payload.configure(layer.dispatcher)

    def process_weights_after_loading(self, layer: Any) -> None:
        """Builds our layer and warms it up, or takes an update."""
        if hasattr(self, "experts"):
            self._parameters.reload()
        else:
            self._build(layer)
        if scales := self._layer_config.input_scales(layer, self.experts.precision):
            self._payload.calibrate(layer.dispatcher, scales[0])

    def _build(self, layer: Any) -> None:
        # A freed block that a later allocation splits stays pinned in PyTorch's cache, and SGLang
        # sizes its KV cache from the memory that the driver has free.
        torch.cuda.empty_cache()
        self.experts = self._parameters.build()
        torch.cuda.empty_cache()
        if isinstance(layer, internals.DeepEPMoE):
            internals.route_to_method(layer)
        self._startup_report.warm_up(self.experts, self._layer_config.format.name, *self._calls)

    def restore_weights_before_loading(self, layer: Any) -> None:
        """Readies the parameters for an update."""
        if hasattr(self, "experts"):
            self._parameters.restore()

    def apply(self, layer: Any, dispatch_output: Any) -> Any:
        """Runs the experts on what a dispatcher has sent, and returns what it combines."""
        sent = dispatch_output
        x, scales = sent.hidden_states, sent.hidden_states_scale
        if scales is not None:
            x = self._payload.received(x, scales)
        if sent.format.is_standard():
            return internals.StandardCombineInput(self._routed(x, sent.topk_output))
        if sent.format.is_deepep_normal():
            summed = self.experts(
                x, sent.topk_ids, sent.topk_weights, max_sms=internals.sms_for_gemms()
            )
            return internals.DeepEPNormalCombineInput(summed, sent.topk_ids, sent.topk_weights)
        experts = len(sent.masked_m)
        rows = self.experts(
            x,
            expert_counts=sent.masked_m,
            expected_rows=sent.expected_m * experts,
            zero_unused=False,
        )
        rows = rows.view(experts, -1, rows.shape[-1])
        return internals.DeepEPLLCombineInput(rows, sent.topk_ids, sent.topk_weights)

    def _routed(self, x: torch.Tensor, top_k: Any) -> torch.Tensor:
        weights, factor = top_k.topk_weights, self._config.routed_scaling_factor
        if self._config.apply_router_weight_on_input:
            if weights.shape[1] != 1:
                raise UnsupportedError("moe-gemm weights the experts' inputs only for top-1")
            x, weights = (x * weights).to(x.dtype), torch.ones_like(weights)
        if factor not in (None, 1) and not self.fuse_routed_scaling_factor_in_topk:
            weights = weights * factor
        # The all-reduce that follows is faster from there, under `--enable-symm-mem`.
        group, is_symmetric = internals.get_parallel().tp_group, internals.is_allocation_symmetric()
        with internals.use_symmetric_memory(group, disabled=not is_symmetric):
            out = x.new_empty(x.shape)
        self.experts(x, top_k.topk_ids, weights, out)
        return out


def _calls(layer: Any) -> list[Calls]:
    """The largest calls that the scheduler can make of a layer."""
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
