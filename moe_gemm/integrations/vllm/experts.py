"""Our layer as the experts of vLLM's modular kernel, in its two formats of activations."""

from abc import abstractmethod
from typing import Any

import torch

from moe_gemm import FusedMoE
from moe_gemm.integrations.serving.startup_report import Calls
from moe_gemm.integrations.vllm import internals

Shape = tuple[int, ...]


class _Experts(internals.ModularExperts):  # type: ignore[misc]
    # Only vLLM's own choice of a kernel asks these, and we are not on its list.
    _supports_current_device = _supports_no_act_and_mul = _supports_quant_scheme = None
    _supports_activation = _supports_parallel_config = None

    def __init__(self, layer: FusedMoE, moe: Any, calls: Calls, **batching: int) -> None:
        super().__init__(moe, internals.unquantized_inputs(), **batching)
        self.layer, self.calls = layer, calls

    @abstractmethod
    def _output_shape(self, rows: int) -> Shape: ...

    @abstractmethod
    def _run(
        self,
        x: torch.Tensor,
        topk_ids: torch.Tensor,
        topk_weights: torch.Tensor,
        expert_map: torch.Tensor | None,
        received: Any,
        **buffers: Any,
    ) -> None: ...

    def workspace_shapes(
        self,
        M: int,  # noqa: N803
        N: int,  # noqa: N803
        K: int,  # noqa: N803
        topk: int,
        global_num_experts: int,
        local_num_experts: int,
        expert_tokens_meta: Any,
        activation: Any,
    ) -> tuple[Shape, Shape, Shape]:
        """Of the output's buffer, our scratch and the output, in 16-bit elements."""
        # Always the most: vLLM locks its pool after start-up, and may not have seen that by then.
        rows = max(M, self.calls.max_tokens)
        scratch_bytes = self.layer.workspace_bytes(rows, self.calls.top_k)
        return (rows * K,), (scratch_bytes // 2 + 1,), self._output_shape(M)

    def apply(
        self,
        output: torch.Tensor,
        hidden_states: torch.Tensor,
        w1: torch.Tensor,
        w2: torch.Tensor,
        topk_weights: torch.Tensor,
        topk_ids: torch.Tensor,
        activation: Any,
        global_num_experts: int,
        expert_map: torch.Tensor | None,
        a1q_scale: torch.Tensor | None,
        a2_scale: torch.Tensor | None,
        workspace13: torch.Tensor,
        workspace2: torch.Tensor,
        expert_tokens_meta: Any,
        apply_router_weight_on_input: bool,
    ) -> None:
        """Fills `output`, which may share memory with `workspace13`."""
        if apply_router_weight_on_input:
            # The dispatcher has already scaled the input.
            topk_weights = torch.ones_like(topk_weights)
        routing = topk_ids, topk_weights, expert_map, expert_tokens_meta
        self._run(hidden_states, *routing, out=output, workspace=workspace2)


class RoutedRows(_Experts):
    """Takes `[T, H]` tokens with global expert ids, and gives their weighted sums."""

    @staticmethod
    def activation_format() -> Any:
        """The standard one."""
        return internals.STANDARD

    def finalize_weight_and_reduce_impl(self) -> Any:
        """FC2 has weighted and summed the rows."""
        return internals.AlreadyReduced()

    def _output_shape(self, rows: int) -> Shape:
        return rows, self.layer.hidden_size

    def _run(
        self,
        x: torch.Tensor,
        topk_ids: torch.Tensor,
        topk_weights: torch.Tensor,
        expert_map: torch.Tensor | None,
        received: Any,
        **buffers: Any,
    ) -> None:
        self.layer(x, topk_ids, topk_weights, expert_map=expert_map, **buffers)


class BatchedRows(_Experts):
    """Takes `[L, C, H]`, a padded batch for each local expert, and gives the rows unweighted."""

    def __init__(self, layer: FusedMoE, moe: Any, dispatcher: Any) -> None:
        tokens, ranks = dispatcher.max_num_tokens_per_rank(), dispatcher.num_dispatchers()
        calls = Calls(layer.local_experts * tokens * ranks, 1, moe.in_dtype, expert_major=True)
        super().__init__(layer, moe, calls, max_num_tokens=tokens, num_dispatchers=ranks)

    @staticmethod
    def activation_format() -> Any:
        """That of DeepEP's low-latency mode."""
        return internals.BATCHED

    def finalize_weight_and_reduce_impl(self) -> Any:
        """The dispatcher weights the rows as it brings them back."""
        return internals.ReducedByDispatcher()

    def _output_shape(self, rows: int) -> Shape:
        return self.layer.local_experts, rows, self.layer.hidden_size

    def _run(
        self,
        x: torch.Tensor,
        topk_ids: torch.Tensor,
        topk_weights: torch.Tensor,
        expert_map: torch.Tensor | None,
        received: Any,
        **buffers: Any,
    ) -> None:
        counts = received.expert_num_tokens[: len(x)]
        # The ids are of this rank's own tokens, and a rank receives about as many rows as it sends.
        self.layer(
            x, expert_counts=counts, expected_rows=topk_ids.numel(), zero_unused=False, **buffers
        )
