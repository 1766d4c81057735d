"""Takes over one of vLLM's quantisation methods, after it has loaded the weights."""

from typing import Any

import torch

from moe_gemm.integrations.serving.layer_config import LayerConfig, hand_over, make_scales_valid
from moe_gemm.integrations.serving.startup_report import Calls, StartupReport
from moe_gemm.integrations.vllm import internals
from moe_gemm.integrations.vllm.experts import BatchedRows, RoutedRows
from moe_gemm.integrations.vllm.layer_config import admit


class TakenMethod:
    """Goes before a stock method among its bases. That one still makes and loads the parameters."""

    supports_eplb = True
    skip_forward_padding = has_unpadded_output = accepts_quantized_input = False
    moe: Any
    moe_kernel: Any
    layer_config: LayerConfig
    startup_report: StartupReport
    has_dummy_weights: bool

    def maybe_roundup_sizes(
        self,
        hidden_size: int,
        intermediate_size_per_partition: int,
        act_dtype: torch.dtype,
        moe_parallel_config: Any,
    ) -> tuple[int, int]:
        """Drops the padding that the stock kernel would need."""
        return self.layer_config.hidden_size, self.layer_config.intermediate_size

    def get_fused_moe_quant_config(self, layer: Any) -> Any:
        """Our layer quantises its own inputs."""
        return internals.unquantized_inputs()

    def process_weights_after_loading(self, layer: Any) -> None:
        """Is called again after each reload."""
        with internals.default_dtype(torch.float32):
            if self.moe_kernel is None:
                self._start(layer)
            else:
                self._reload(layer)
        hand_over(self.moe_kernel.fused_experts.layer, layer)

    def apply(
        self,
        layer: Any,
        x: torch.Tensor,
        topk_weights: torch.Tensor,
        topk_ids: torch.Tensor,
        shared_experts: Any,
        shared_experts_input: torch.Tensor | None,
    ) -> Any:
        """Dispatches the tokens, runs the experts and combines their outputs."""
        return self.moe_kernel.apply(
            hidden_states=x,
            w1=self._no_weights,
            w2=self._no_weights,
            topk_weights=topk_weights,
            topk_ids=topk_ids,
            activation=layer.activation,
            global_num_experts=layer.global_num_experts,
            expert_map=layer.expert_map,
            apply_router_weight_on_input=layer.apply_router_weight_on_input,
            shared_experts=shared_experts,
            shared_experts_input=shared_experts_input,
        )

    def _start(self, module: Any) -> None:
        if self.has_dummy_weights:
            make_scales_valid(module)
        layer, dispatcher = self.layer_config.build(module), internals.dispatcher(module)
        if dispatcher.activation_format == internals.BATCHED:
            experts = BatchedRows(layer, self.moe, dispatcher)
        else:
            experts = RoutedRows(layer, self.moe, _routed_calls(module))
        self.startup_report.warm_up(layer, self.layer_config.format.name, experts.calls)
        # vLLM reads only the number of experts from the weights that it passes on.
        self._no_weights = torch.empty(layer.local_experts, 0, 0)
        self.moe_quant_config = experts.quant_config
        self.moe_kernel = internals.Kernel(dispatcher, experts)

    def _reload(self, module: Any) -> None:
        if self.layer_config.intermediate_size != self.moe.intermediate_size_per_partition_unpadded:
            raise RuntimeError(
                f"moe-gemm cannot reload {module.layer_name}: its tensor-parallel shards are "
                "padded, and vLLM does not clear the padding. Use expert parallelism instead"
            )
        self.layer_config.reload(self.moe_kernel.fused_experts.layer, module)


def _routed_calls(module: Any) -> Calls:
    """Every rank's tokens can arrive, after sequence parallelism has padded them."""
    moe = module.moe_config
    tokens = (moe.max_num_tokens + -moe.max_num_tokens % moe.sp_size) * moe.dp_size * moe.pcp_size
    top_k = moe.experts_per_token + module.expert_map_manager.num_fused_shared_experts
    return Calls(tokens, top_k, moe.in_dtype)


def take(module: Any, stock: Any, startup_report: StartupReport) -> Any:
    """Our method in place of the module's stock one. Raises `UnsupportedError` if it must stay."""
    layer_config = admit(module, stock)
    # The class's name stays, because vLLM's weight loaders branch on it.
    method: Any = object.__new__(type(type(stock).__name__, (TakenMethod, type(stock)), {}))
    vars(method).update(vars(stock))
    method.has_dummy_weights = internals.current_config().load_config.load_format == "dummy"
    method.layer_config, method.startup_report = layer_config, startup_report
    # Models look here for stock kernels that they can fuse with.
    method.experts_cls = RoutedRows
    method.supports_pre_processed_weights = False
    # Then every rank reads all experts' input scales, and they agree.
    method.use_global_sf = layer_config.scheme.can_be_calibrated
    if layer_config.scheme.scale_rows > 1:
        internals.load_whole_blocks(method)
    startup_report.expect()
    return method
