"""Takes over one of vLLM's quantisation methods, after it has loaded the weights."""

from functools import partial
from typing import Any

import torch

from moe_gemm.integrations.serving.layer_config import LayerConfig
from moe_gemm.integrations.serving.parameters import keep_scales_exact, make_scales_valid
from moe_gemm.integrations.serving.startup_report import StartupReport
from moe_gemm.integrations.vllm import internals
from moe_gemm.integrations.vllm.dispatch import choose_payload
from moe_gemm.integrations.vllm.experts import BatchedRows, RoutedRows
from moe_gemm.integrations.vllm.layer_config import admit
from moe_gemm.integrations.vllm.parameters import HandedOver, load_all_input_scales

_LOADERS_BY_STATE = ("runai_streamer_sharded", "sharded_state", "tensorizer")
"""These write into a model's parameters directly, so those need their memory from the start."""


class TakenMethod:
    """Goes before a stock method among its bases. That one still makes and loads the parameters."""

    supports_eplb = True
    skip_forward_padding = has_unpadded_output = accepts_quantized_input = False
    moe: Any
    moe_kernel: Any
    layer_config: LayerConfig
    startup_report: StartupReport
    uses_meta_device: bool
    load_format: str

    def create_weights(
        self,
        layer: Any,
        num_experts: int,
        hidden_size: int,
        intermediate_size_per_partition: int,
        params_dtype: torch.dtype,
        **extra_weight_attrs: Any,
    ) -> None:
        """Weights that we round get memory only once they have all arrived, one layer at a time."""
        sizes = num_experts, hidden_size, intermediate_size_per_partition
        stock: Any = super()
        create = partial(stock.create_weights, layer, *sizes, params_dtype, **extra_weight_attrs)
        # The code of GPT-OSS also bypasses the weight loaders.
        is_plain = type(layer).__name__ != "GptOssRoutedExperts"
        can_wait = is_plain and self.load_format not in _LOADERS_BY_STATE
        if self.layer_config.rounded_to and can_wait and not self.uses_meta_device:
            with torch.device("meta"):
                create()
            internals.load_when_complete(layer)
            self.uses_meta_device = True
        else:
            create()
        keep_scales_exact(layer, self.layer_config.scheme)
        if self.layer_config.is_calibrated:
            load_all_input_scales(layer, self.layer_config)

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
        """Names no format, so that vLLM warms up no kernel of its own for the layer."""
        return internals.quant_config()

    def process_weights_after_loading(self, layer: Any) -> None:
        """Moves the weights into our layer. vLLM calls it after each reload, or twice for one."""
        if self.moe_kernel is not None and not self._handed_over.has_new_weights:
            return
        with internals.default_dtype(torch.float32):
            if self.moe_kernel is None:
                self._start(layer)
            else:
                self._reload(layer)
        experts = self.moe_kernel.fused_experts
        if scales := self.layer_config.input_scales(layer, experts.layer.precision):
            experts.payload.calibrate(scales[0])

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
        if self.load_format == "dummy":
            make_scales_valid(module)
        elif self.uses_meta_device:
            self._check_loaded(module)
        layer = self.layer_config.build(module)
        self._handed_over = HandedOver(module, self.layer_config, layer)
        # Before the warm-up, since tuning needs the memory.
        self._handed_over.release()
        payload = choose_payload(self.moe, layer.precision, layer.device)
        dispatcher = internals.dispatcher(module, payload.quant_config())
        payload.adapt(dispatcher)
        is_batched = dispatcher.activation_format == internals.BATCHED
        experts = (BatchedRows if is_batched else RoutedRows)(layer, module, payload, dispatcher)
        self.startup_report.warm_up(layer, self.layer_config.format.name, experts.calls)
        # vLLM reads only the number of experts from the weights that it passes on.
        self._no_weights = torch.empty(layer.local_experts, 0, 0)
        self.moe_quant_config = experts.quant_config
        self.moe_kernel = internals.Kernel(dispatcher, experts)

    def _check_loaded(self, module: Any) -> None:
        """A write that bypasses the loaders is lost while a parameter has no memory."""
        wanted = sum(module.get_parameter(name).numel() for name in self.layer_config.bulky_names)
        if (loaded := internals.elements_loaded(module)) < wanted:
            raise RuntimeError(
                f"moe-gemm cannot quantise {module.layer_name} as it loads: only {loaded} of its "
                f"{wanted} weights came through vLLM's weight loaders"
            )

    def _reload(self, module: Any) -> None:
        if self.layer_config.intermediate_size != self.moe.intermediate_size_per_partition_unpadded:
            raise RuntimeError(
                f"moe-gemm cannot reload {module.layer_name}: its tensor-parallel shards are "
                "padded, and vLLM does not clear the padding. Use expert parallelism instead"
            )
        self.layer_config.reload(self.moe_kernel.fused_experts.layer, module)
        self._handed_over.release()


def take(module: Any, stock: Any, startup_report: StartupReport) -> Any:
    """Our method in place of the module's stock one. Raises `UnsupportedError` if it must stay."""
    layer_config = admit(module, stock)
    # The class's name stays, because vLLM's weight loaders branch on it.
    method: Any = object.__new__(type(type(stock).__name__, (TakenMethod, type(stock)), {}))
    vars(method).update(vars(stock))
    method.load_format = internals.current_config().load_config.load_format
    method.layer_config, method.startup_report = layer_config, startup_report
    # Models look here for stock kernels that they can fuse with.
    method.experts_cls = RoutedRows
    method.supports_pre_processed_weights = method.use_global_sf = False
    if layer_config.scheme.scale_rows > 1 and not layer_config.fine_blocks:
        internals.load_whole_blocks(method)
    startup_report.expect()
    return method
