"""The fused mixture-of-experts layer."""

import os
from typing import Any, Self

import torch
from torch.compiler import is_compiling
from typing_extensions import override

from moe_gemm import checkpoint
from moe_gemm._checks import ACTIVATION_DTYPES, check_choice, check_int, check_tensor
from moe_gemm.backends import registry
from moe_gemm.formats.base import Matrix
from moe_gemm.formats.registry import common_format
from moe_gemm.modules import arguments, fused_moe_op, state, support
from moe_gemm.modules import expert_major as padded_input
from moe_gemm.modules.executor import Executor
from moe_gemm.modules.limits import check_room_to_tune, check_tokens
from moe_gemm.modules.resident import ResidentExperts
from moe_gemm.ops.activations import Activation, SwiGLU, check_activation
from moe_gemm.settings import Settings, TilePolicy, read_settings

_MAX_EXPERTS = (1 << 31) - 1
GivenBiases = tuple[torch.Tensor | None, torch.Tensor | None, torch.Tensor | None]
GivenScales = tuple[float | torch.Tensor, float | torch.Tensor]


class FusedMoE(ResidentExperts):
    """One rank's experts: from tokens and their routing to the weighted sum. Inference only.

    Args:
        gate: `[L, I, H]`, or None if the experts are not gated.
        up: `[L, I, H]`.
        down: `[L, H, I]`. All three are bfloat16 tensors, or quantised ones of one format. The
            layer keeps a copy, on their device.
        num_experts: Over all ranks. L by default.
        expert_offset: The global id of the first local expert.
        activation: Such as `SwiGLU(...)`, `GeGLU()` or, with no gate, `ReLU2()`.
        precision: `w4a16`, `w4a8` or `w4a4` for 4-bit weights, `w8a8` or `w8a16` for FP8, `bf16`
            for plain ones; or `auto`, the format's usual one on the device.
        input_scales: The calibrated global scales of FC1's and FC2's inputs, for w4a4.
        deterministic: Sum each token's experts in a fixed order.
        batch_invariant: Give a token the same bits in any batch. It implies `deterministic`.
        policy: Limits the N tiles.
        backend: `cutedsl`, `triton` or `torch`; or `auto`, under which they compete.
        biases: Those of gate, up and down: `[L, I]`, `[L, I]` and `[L, H]`. Any may be None.
    """

    def __init__(
        self,
        gate: Matrix | None,
        up: Matrix,
        down: Matrix,
        *,
        num_experts: int | None = None,
        expert_offset: int = 0,
        activation: Activation = SwiGLU(),
        precision: str = "auto",
        input_scales: GivenScales | None = None,
        deterministic: bool = False,
        batch_invariant: bool = False,
        policy: TilePolicy | None = None,
        backend: str = "auto",
        biases: GivenBiases | None = None,
    ) -> None:
        self._activation = check_activation(activation)
        weights = common_format({"gate": gate, "up": up, "down": down})
        matrices = arguments.check_matrices(gate, up, down, activation, weights)
        named_biases = arguments.check_biases(biases, matrices)
        local = up.shape[0]
        self._expert_offset = check_int("expert_offset", expert_offset, 0)
        self._num_experts = (
            local if num_experts is None else check_int("num_experts", num_experts, 1)
        )
        if not self._expert_offset + local <= self._num_experts <= _MAX_EXPERTS:
            raise ValueError(
                f"num_experts must be at least expert_offset + local experts = {expert_offset} + "
                f"{local}, and fit int32, got {self._num_experts}"
            )
        check_choice("backend", backend, registry.CHOICES)
        sums = {"deterministic": deterministic, "batch_invariant": batch_invariant}
        for name, value in sums.items():
            if not isinstance(value, bool):
                raise TypeError(f"{name} must be True or False, got {value!r}")
        scales = arguments.check_input_scales(input_scales, weights)
        problem = {"num_experts": self._num_experts, "activation": activation, **sums}
        contents = state.Contents(matrices, named_biases, scales)
        super().__init__(contents, problem, precision, backend, read_settings(policy))

    @staticmethod
    def unsupported(
        *,
        hidden_size: int,
        intermediate_size: int,
        local_experts: int,
        weights: str = "nvfp4",
        activation: Activation = SwiGLU(),
        precision: str = "auto",
        device: torch.device | str | int | None = None,
    ) -> str | None:
        """Why such a layer cannot be built or has no kernels on a GPU, or None if it is served.

        `weights` is a format's name, as `--weights` spells it. `device` is the current GPU by
        default, or the CPU if there is none.
        """
        return support.why_not(
            check_int("hidden_size", hidden_size, 1),
            check_int("intermediate_size", intermediate_size, 1),
            check_int("local_experts", local_experts, 1),
            weights,
            activation,
            precision,
            checkpoint.resolve_device(device),
        )

    @classmethod
    def from_checkpoint(
        cls,
        path: str | os.PathLike[str],
        layer: int | str,
        *,
        ep_rank: int = 0,
        ep_size: int = 1,
        tp_rank: int = 0,
        tp_size: int = 1,
        device: torch.device | str | int | None = None,
        quantize: bool | str = False,
        **options: Any,
    ) -> Self:
        """Reads this rank's slice of one layer's routed experts from safetensors.

        Args:
            path: A folder of safetensors files, or one file.
            layer: The decoder layer's number, or the prefix of its experts' tensors.
            ep_rank: Which share of the experts.
            ep_size: How many shares of the experts there are.
            tp_rank: Which share of each expert's intermediate channels.
            tp_size: How many shares of the channels there are.
            device: The current GPU by default, or the CPU if there is none.
            quantize: The name of a format to round the experts to. True is `nvfp4`.
            **options: The constructor's. `activation` and `input_scales` replace the checkpoint's.
        """
        rank = checkpoint.Rank(ep_rank, ep_size, tp_rank, tp_size)
        target, experts = checkpoint.resolve_device(device), checkpoint.find_experts(path, layer)
        return checkpoint.build_layer(cls, experts, rank, target, quantize, options)

    def _sharing_weights(self, expert_offset: int, settings: Settings) -> Self:
        """Another rank or policy on the same storage, which lets a benchmark compare them."""
        twin = self._twin(settings)
        twin._expert_offset = expert_offset
        return twin

    @property
    def backend(self) -> str:
        """That of untuned sizes. `explain` tells where tuning has chosen another."""
        return self._executor.name

    @property
    def precision(self) -> str:
        """The one that the layer runs in, and so never `auto`."""
        return self._precision

    @property
    def hidden_size(self) -> int:
        """H, the width of x and of the output."""
        return self._executor.weights.hidden

    @property
    def intermediate_size(self) -> int:
        """I, each expert's channels on this rank."""
        return self._executor.weights.intermediate

    @property
    def num_experts(self) -> int:
        """E, the experts of all ranks."""
        return self._num_experts

    @property
    def local_experts(self) -> int:
        """L, the experts that this layer holds."""
        return self._executor.weights.experts

    @property
    def expert_offset(self) -> int:
        """The global id of the first local expert."""
        return self._expert_offset

    @property
    def activation(self) -> Activation:
        """What is applied between FC1 and FC2."""
        return self._activation

    def forward(
        self,
        x: Matrix,
        topk_ids: torch.Tensor | None = None,
        topk_weights: torch.Tensor | None = None,
        out: torch.Tensor | None = None,
        workspace: torch.Tensor | None = None,
        *,
        expert_map: torch.Tensor | None = None,
        expert_counts: torch.Tensor | None = None,
        expected_rows: int | None = None,
        zero_unused: bool = True,
        max_sms: int | None = None,
    ) -> torch.Tensor:
        """Returns the sum over each token's local experts, in x's shape and dtype.

        Args:
            x: `[T, H]`, bfloat16 or float16; or a quantised tensor, which gives bfloat16.
            topk_ids: `[T, k]` global expert ids. One that is not local adds nothing.
            topk_weights: `[T, k]`.
            out: Is overwritten and returned. It may not overlap an input.
            workspace: At least `workspace_bytes(T, k)` bytes to use as scratch.
            expert_map: int32 `[E]`: each id's local slot, or -1. It replaces `expert_offset`.
            expert_counts: `[L]`, in place of `topk_ids`, for expert-major input. x is then
                `[L, C, H]` or `[L * C, H]`, and each expert takes so many of its C rows. The
                weights are `[L * C, 1]`, or None for ones.
            expected_rows: A guess at the sum of the counts, which chooses the tactic.
            zero_unused: Whether the output's rows beyond the counts are zeroed, or left alone.
            max_sms: The most SMs that the GEMMs may hold, so that others are free to communicate.
        """
        if max_sms is not None:
            max_sms = check_int("max_sms", max_sms, 1)
        if is_compiling():
            routing = topk_ids, topk_weights, expert_counts, expert_map
            return fused_moe_op.trace_call(
                self._handle, x, routing, expected_rows, zero_unused, max_sms, out
            )
        if expert_counts is None:
            if expected_rows is not None or not zero_unused:
                raise ValueError("expected_rows and zero_unused need expert_counts, which is None")
            return self._run_routed(x, topk_ids, topk_weights, out, workspace, expert_map, max_sms)
        if topk_ids is not None or expert_map is not None:
            name = "expert_map" if topk_ids is None else "topk_ids"
            raise ValueError(
                f"{name} must be None with expert_counts: a row's place names its expert"
            )
        return self._run_expert_major(
            x, expert_counts, topk_weights, out, workspace, expected_rows, zero_unused, max_sms
        )

    def _run_routed(
        self,
        x: Matrix,
        ids: Any,
        factors: Any,
        out: torch.Tensor | None,
        workspace: torch.Tensor | None,
        expert_map: torch.Tensor | None,
        max_sms: int | None,
    ) -> torch.Tensor:
        executor = self._executor
        device = executor.weights.device
        dtype = arguments.check_inputs(x, ids, factors, executor.weights.hidden, device)
        if expert_map is not None:
            check_tensor("expert_map", expert_map, (torch.int32,), (self._num_experts,), device)
            expert_map = expert_map.contiguous()
        tokens, top_k = ids.shape
        if out is not None or workspace is not None:
            routing = {"topk_ids": ids, "topk_weights": factors, "expert_map": expert_map}
            needed = executor.workspace_bytes(tokens, top_k)
            arguments.check_written(x, routing, out, dtype, workspace, needed)
        if out is None:
            out = arguments.new_output(x)
        if tokens and not out.is_meta:
            executor.run(
                x, ids, factors, out, workspace, self._expert_offset, expert_map, None, max_sms
            )
        return out

    def _run_expert_major(
        self,
        x: Matrix,
        counts: torch.Tensor,
        factors: torch.Tensor | None,
        out: torch.Tensor | None,
        workspace: torch.Tensor | None,
        expected_rows: int | None,
        zero_unused: bool,
        max_sms: int | None,
    ) -> torch.Tensor:
        executor = self._expert_major_executor
        local = executor.weights.experts
        dtype, capacity = padded_input.check_inputs(x, counts, factors, executor.weights)
        padding = padded_input.check_padding(
            capacity, local, self._num_experts, expected_rows, zero_unused
        )
        if out is not None or workspace is not None:
            routing = {"expert_counts": counts, "topk_weights": factors}
            needed = executor.workspace_bytes(local * capacity, 1)
            arguments.check_written(x, routing, out, dtype, workspace, needed)
        if out is None:
            out = arguments.new_output(x)
        if capacity and not out.is_meta:
            rows, factors = out.flatten(0, -2), None if factors is None else factors.flatten(0, -2)
            executor.run(
                padded_input.as_rows(x), counts, factors, rows, workspace, 0, None, padding, max_sms
            )
            if rows.data_ptr() != out.data_ptr():
                out.copy_(rows.view_as(out))
        return out

    def expert_tensors(self) -> list[torch.Tensor]:
        """All that belongs to an expert, as contiguous `[L, ...]` tensors: the storage itself.

        Copying row j of each into row i of a like layer's moves that expert there.
        """
        return self._executor.weights.expert_tensors()

    def load_weights(
        self,
        gate: Matrix | None,
        up: Matrix,
        down: Matrix,
        biases: GivenBiases | None = None,
        input_scales: GivenScales | None = None,
    ) -> None:
        """Overwrites all the weights in place, or raises and changes nothing.

        The arguments are the constructor's, in this layer's format and shape, on any device.
        Without `input_scales`, the layer keeps its own.
        """
        matrices = arguments.check_matrices(gate, up, down, self._activation, self._format)
        scales = arguments.check_input_scales(input_scales, self._format)
        contents = state.Contents(matrices, arguments.check_biases(biases, matrices), scales)
        state.check_fit(self._executor.weights, contents)
        if self.device.type == "meta":
            raise ValueError("a layer on the meta device has no storage: call to_empty first")
        self._overwrite(contents)

    def workspace_bytes(self, tokens: int, top_k: int) -> int:
        """The scratch that a call of up to `tokens` needs, whatever its routing and tactics."""
        top_k = check_int("top_k", top_k, 1)
        return self._executor.workspace_bytes(check_tokens("tokens", tokens, 0, top_k), top_k)

    def warmup(
        self,
        max_tokens: int,
        top_k: int,
        dtype: torch.dtype = torch.bfloat16,
        *,
        expert_major: bool = False,
    ) -> None:
        """Compiles and loads all that calls of up to `max_tokens` need.

        Inside `autotune.tuning()` it also tunes every bucket. With `expert_major` it is for calls
        with `expert_counts`: `max_tokens` counts x's rows, and `top_k` is 1.
        """
        check_choice("dtype", dtype, ACTIVATION_DTYPES)
        top_k = check_int("top_k", top_k, 1)
        executor = self._executor_for(top_k, expert_major)
        max_tokens = check_tokens("max_tokens", max_tokens, 0, top_k)
        if max_tokens and self.device.type != "meta":
            check_room_to_tune(max_tokens, 2 * self.hidden_size * dtype.itemsize, self.device)
            executor.warmup(max_tokens, top_k, dtype)

    def explain(
        self,
        tokens: int,
        top_k: int,
        dtype: torch.dtype = torch.bfloat16,
        *,
        expert_major: bool = False,
    ) -> dict[str, dict[str, Any]]:
        """What a call would run and why, as `moe-gemm explain --json` prints it."""
        check_choice("dtype", dtype, ACTIVATION_DTYPES)
        top_k = check_int("top_k", top_k, 1)
        tokens = check_tokens("tokens", tokens, 1, top_k)
        return self._executor_for(top_k, expert_major).explain(tokens, top_k, dtype)

    def _executor_for(self, top_k: int, expert_major: bool) -> Executor:
        if expert_major and top_k != 1:
            raise ValueError(f"top_k must be 1 with expert_major, got {top_k}")
        return self._expert_major_executor if expert_major else self._executor

    @override
    def extra_repr(self) -> str:
        weights, first = self._executor.weights, self._expert_offset
        return (
            f"hidden={weights.hidden}, intermediate={weights.intermediate}, "
            f"experts={first}..{first + weights.experts - 1} of {self._num_experts}, "
            f"activation={self._activation}, precision={self.precision}, backend={self.backend}"
        )
