"""Our layer as the experts of vLLM's modular kernel, in its two formats of activations."""

from abc import abstractmethod
from typing import Any

import torch

from autotune import bucket
from moe_gemm import FusedMoE
from moe_gemm.integrations.serving.startup_report import Calls
from moe_gemm.integrations.vllm import internals
from moe_gemm.integrations.vllm.dispatch import Payload

Shape = tuple[int, ...]
_AMPLE_ROWS = 1024
"""With this many rows for the average expert, reading its weights again costs next to nothing."""


class _Experts(internals.ModularExperts):  # type: ignore[misc]
    # Only vLLM's own choice of a kernel asks these, and we are not on its list.
    _supports_current_device = _supports_no_act_and_mul = _supports_quant_scheme = None
    _supports_activation = _supports_parallel_config = None

    calls: Calls
    _most_rows: int

    def __init__(self, layer: FusedMoE, moe: Any, payload: Payload, **batching: int) -> None:
        super().__init__(moe, payload.quant_config(), **batching)
        self.layer, self.payload = layer, payload
        self._overlapped_sms = internals.sms_beside_communication()

    @abstractmethod
    def _output_shape(self, rows: int) -> Shape: ...

    @abstractmethod
    def _run(
        self,
        sent: tuple[torch.Tensor, Any],
        topk_ids: torch.Tensor,
        topk_weights: torch.Tensor,
        expert_map: torch.Tensor | None,
        received: Any,
        out: torch.Tensor,
        **options: Any,
    ) -> None: ...

    def output_hidden_dim(self, hidden_dim: int) -> int:
        """The input's rows are half as long when they come as NVFP4."""
        return self.layer.hidden_size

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
        """The shapes of the output's buffer, our scratch and the output, in 16-bit elements."""
        # Always the most: vLLM locks its pool after start-up, and may not have seen that by then.
        buffer = max(M, self._most_rows) * self.layer.hidden_size
        scratch_bytes = self.layer.workspace_bytes(self.calls.max_tokens, self.calls.top_k)
        return (buffer,), (scratch_bytes // 2 + 1,), self._output_shape(M)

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
        sms = self._overlapped_sms if internals.is_overlapping_batches() else None
        self._run((hidden_states, a1q_scale), *routing, output, workspace=workspace2, max_sms=sms)


class RoutedRows(_Experts):
    """Takes `[T, H]` tokens with global expert ids, and gives their weighted sums.

    All ranks' tokens can arrive at once, and scratch for the worst routing of so many would take
    gigabytes from the KV cache. So a call that is ample for every expert is run in parts.
    """

    def __init__(self, layer: FusedMoE, module: Any, payload: Payload, dispatcher: Any) -> None:
        moe = module.moe_config
        super().__init__(layer, moe, payload)
        # An all-to-all has room for every rank, though tensor-parallel ones send the same tokens.
        peers = dispatcher.num_dispatchers() if dispatcher.output_is_reduced() else 1
        senders = max(peers, moe.dp_size * moe.pcp_size * moe.sp_size)
        self._most_rows = -(-moe.max_num_tokens // moe.sp_size) * senders
        top_k = moe.experts_per_token + module.expert_map_manager.num_fused_shared_experts
        ample = bucket(max(_AMPLE_ROWS * layer.num_experts // top_k, moe.max_num_tokens))
        self.calls = Calls(min(self._most_rows, ample), top_k, moe.in_dtype)

    @staticmethod
    def activation_format() -> Any:
        """Tokens come as rows, with their ids and weights."""
        return internals.STANDARD

    def finalize_weight_and_reduce_impl(self) -> Any:
        """FC2 has weighted and summed the rows."""
        return internals.AlreadyReduced()

    def _output_shape(self, rows: int) -> Shape:
        return rows, self.layer.hidden_size

    def _run(
        self,
        sent: tuple[torch.Tensor, Any],
        topk_ids: torch.Tensor,
        topk_weights: torch.Tensor,
        expert_map: torch.Tensor | None,
        received: Any,
        out: torch.Tensor,
        **options: Any,
    ) -> None:
        if out.shape[0] <= (step := self.calls.max_tokens):
            x = self.payload.received(*sent)
            self.layer(x, topk_ids, topk_weights, out, expert_map=expert_map, **options)
            return
        codes, scales = sent
        for rows in (slice(first, first + step) for first in range(0, out.shape[0], step)):
            part = codes[rows], None if scales is None else scales[rows]
            routing = topk_ids[rows], topk_weights[rows], expert_map, received
            self._run(part, *routing, out[rows], **options)


class BatchedRows(_Experts):
    """Takes `[L, C, H]`, a padded batch for each local expert, and gives the rows unweighted."""

    def __init__(self, layer: FusedMoE, module: Any, payload: Payload, dispatcher: Any) -> None:
        tokens, ranks = dispatcher.max_num_tokens_per_rank(), dispatcher.num_dispatchers()
        moe = module.moe_config
        super().__init__(layer, moe, payload, max_num_tokens=tokens, num_dispatchers=ranks)
        self._most_rows = layer.local_experts * tokens * ranks
        self.calls = Calls(self._most_rows, 1, moe.in_dtype, expert_major=True)

    @staticmethod
    def activation_format() -> Any:
        """Tokens come sorted by expert, as in DeepEP's low-latency mode."""
        return internals.BATCHED

    def finalize_weight_and_reduce_impl(self) -> Any:
        """The dispatcher weights the rows as it brings them back."""
        return internals.ReducedByDispatcher()

    def _output_shape(self, rows: int) -> Shape:
        return self.layer.local_experts, rows, self.layer.hidden_size

    def _run(
        self,
        sent: tuple[torch.Tensor, Any],
        topk_ids: torch.Tensor,
        topk_weights: torch.Tensor,
        expert_map: torch.Tensor | None,
        received: Any,
        out: torch.Tensor,
        **options: Any,
    ) -> None:
        self.layer(
            self.payload.received(*sent),
            out=out,
            expert_counts=received.expert_num_tokens[: len(out)],
            # These are this rank's own ids, and a rank receives about as many rows as it sends.
            expected_rows=topk_ids.numel(),
            zero_unused=False,
            **options,
        )
