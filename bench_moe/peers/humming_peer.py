"""Humming's NVFP4 GEMMs in both of its MoE modes, with vLLM's routing kernels as in vLLM."""

import importlib.util
import json
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import product
from pathlib import Path
from typing import Any, cast

import torch
from humming.forward import humming_forward, may_process_input
from humming.kernel.humming import HummingKernel
from humming.schema.modelopt import ModeloptNvfp4WeightSchema
from humming.transform import prepare_and_transform_humming_tensors
from humming.tune import get_heuristics_config

from bench_moe.peers import UnavailableError, Variants
from bench_moe.peers.slot_sum import sum_slots
from moe_gemm import NVFP4Tensor, SwiGLU
from moe_gemm.formats.storage import Weights
from moe_gemm.ops.moe import Problem

MODES = ("indexed", "grouped_contiguous")
N_MULTIPLE, K_MULTIPLE = 256, 128
_SWIGLU = {
    "activation_type": "binary_split",
    "activation_impl": "b * __fdividef(a, 1 + __expf(-a))",
}


def _routing_ops() -> Any:
    """Loads vLLM's MoE extension without importing vLLM, which takes many seconds."""
    package = importlib.util.find_spec("vllm")
    folders = (package and package.submodule_search_locations) or []
    libraries = [path for folder in folders for path in Path(folder).glob("_moe_C*.so")]
    if not libraries:
        raise UnavailableError("it needs vLLM's routing kernels, and vllm is not installed")
    torch.ops.load_library(str(libraries[0]))
    return torch.ops._moe_C


def _convert(parts: Sequence[NVFP4Tensor]) -> tuple[Any, dict[str, torch.Tensor]]:
    if any(not torch.equal(part.global_scale, parts[0].global_scale) for part in parts):
        raise UnavailableError("it takes one global scale for gate and up")
    codes = torch.cat([part.codes for part in parts], 1)
    tensors = {
        "weight": codes.view(torch.int32),
        "weight_scale": torch.cat([part.block_scales for part in parts], 1),
        "weight_scale_2": parts[0].global_scale.clone(),
    }
    config, converted = prepare_and_transform_humming_tensors(
        tensors,
        shape_n=codes.shape[1],
        shape_k=2 * codes.shape[2],
        weight_schema=ModeloptNvfp4WeightSchema().to_humming_schema(torch.bfloat16),
        num_experts=len(codes),
        pad_n_to_multiple=N_MULTIPLE,
        pad_k_to_multiple=K_MULTIPLE,
        torch_dtype=torch.bfloat16,
    )
    return config, converted


class Humming:
    """Its tiles come from its own heuristics, for the rows that this rank expects."""

    def __init__(self, problem: Problem, weights: Weights, token_counts: Sequence[int]) -> None:
        if problem.activation != SwiGLU():
            raise UnavailableError("it is driven with plain SwiGLU only")
        self._problem, self._ops, self._device = problem, _routing_ops(), weights.device
        matrices = cast(dict[str, NVFP4Tensor], weights.row_major())
        self._gemms = [_convert([matrices["gate"], matrices["up"]]), _convert([matrices["down"]])]
        self._locks = self._integers(1 << 15).zero_()
        experts = torch.arange(problem.num_experts, dtype=torch.int32, device=self._device)
        is_split = problem.local_experts < problem.num_experts
        self._local_map = experts.where(experts < problem.local_experts, -1) if is_split else None
        self._compile(token_counts)

    def _integers(self, *shape: int, dtype: torch.dtype = torch.int32) -> torch.Tensor:
        return torch.empty(shape, dtype=dtype, device=self._device)

    def _options(self, gemm: int, mode: str, tokens: int) -> dict[str, Any]:
        problem = self._problem
        rows = -(-tokens * problem.top_k * problem.local_experts // problem.num_experts)
        tiles = get_heuristics_config(self._gemms[gemm][0], shape_m=rows, gemm_type=mode)
        return {
            "compute_config": json.dumps({"gemm_type": mode}),
            "tuning_config": json.dumps(tiles),
            "valid_shape_m": rows,
        }

    def _compile(self, token_counts: Sequence[int]) -> None:
        """Left to their first calls, the kernels would be compiled one after another."""
        jobs = set()
        for gemm, mode, tokens in product((0, 1), MODES, token_counts):
            options = self._options(gemm, mode, tokens)
            layer = self._gemms[gemm][0].to_str()
            jobs.add((layer, options["compute_config"], options["tuning_config"]))

        def prepare(job: tuple[str, str, str]) -> None:
            with torch.cuda.device(self._device):
                torch.cuda.current_stream().synchronize()  # binds the context to this thread
                HummingKernel.prepare_kernels(*job, device=self._device.index)

        with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
            list(pool.map(prepare, jobs))

    def _multiply(self, gemm: int, inputs: torch.Tensor, routes: int, **options: Any) -> Any:
        config, tensors = self._gemms[gemm]
        out = inputs.new_empty(routes, self._problem.matrix(f"fc{gemm + 1}")[0])
        humming_forward(config, inputs, outputs=out, locks=self._locks, **tensors, **options)
        return out

    def _activate(self, rows: torch.Tensor, **options: Any) -> torch.Tensor:
        hidden = rows.new_empty(len(rows), self._problem.intermediate)
        may_process_input(self._gemms[1][0], rows, outputs=hidden, **_SWIGLU, **options)
        return hidden

    def _align(self, ids: torch.Tensor, tile: int, local_routes: torch.Tensor | None) -> Any:
        routes, experts = ids.numel(), self._problem.num_experts
        padded = routes + min(routes, experts) * (tile - 1)
        tables = {
            "sorted_ids": self._integers(padded),
            "expert_ids": self._integers(-(-padded // tile)),
            "num_tokens_padded": self._integers(1),
        }
        self._ops.moe_align_block_size(
            ids, experts, tile, *tables.values(), self._local_map, local_routes
        )
        return tables

    def _indexed(
        self, x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor, *, skip_remote: bool
    ) -> Callable[[], torch.Tensor]:
        first, second = (self._options(gemm, MODES[0], len(x)) for gemm in (0, 1))
        tiles = [json.loads(o["tuning_config"])["block_shape"][0] for o in (first, second)]
        routes = ids.numel()

        def run() -> torch.Tensor:
            local_routes = self._integers(routes, 1) if skip_remote else None
            tables = self._align(ids, tiles[0], local_routes)
            rows = self._multiply(0, x, routes, top_k=ids.shape[1], **tables, **first)
            layout = "scatter" if skip_remote else "normal"
            hidden = self._activate(rows, layout=layout, scatter_idx=local_routes)
            if tiles[1] != tiles[0]:
                tables = self._align(ids, tiles[1], None)
            rows = self._multiply(1, hidden, routes, **tables, **second)
            return sum_slots(rows, ids, weights, self._problem.local_experts)

        return run

    def _grouped(
        self, x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor
    ) -> Callable[[], torch.Tensor]:
        first, second = (self._options(gemm, MODES[1], len(x)) for gemm in (0, 1))
        routes, experts, local = ids.numel(), self._problem.num_experts, self._problem.local_experts
        numbers = torch.arange(routes, dtype=torch.int32, device=self._device).view_as(ids)
        sort_bytes = self._ops.moe_permute_sort_workspace_size(routes, experts)
        scratch = [self._integers(sort_bytes, dtype=torch.int8), *(ids.clone() for _ in range(3))]

        def run() -> torch.Tensor:
            starts, places = self._integers(local + 1, dtype=torch.int64), torch.empty_like(ids)
            self._ops.moe_prepare_scatter(
                ids, numbers, self._local_map, experts, local, starts, places, *scratch
            )
            rows, live = x.new_empty(routes, x.shape[1]), {"num_valid_tokens": starts[-1:]}
            may_process_input(
                self._gemms[0][0], x, outputs=rows, layout="scatter", scatter_idx=places, **live
            )
            rows = self._multiply(0, rows, routes, expert_layout=starts, **first)
            hidden = self._activate(rows, **live)
            rows = self._multiply(1, hidden, routes, expert_layout=starts, **second)
            out = torch.empty_like(x)
            self._ops.moe_unpermute(
                rows.view(*ids.shape, -1), weights, places.view(-1), starts, ids.shape[1], out
            )
            return out

        return run

    def variants(self, x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor) -> Variants:
        """Both modes, and the indexed one with an activation that skips other ranks' routes."""
        variants = {
            "indexed": self._indexed(x, ids, weights, skip_remote=False),
            "grouped": self._grouped(x, ids, weights),
        }
        if self._local_map is not None:
            variants["indexed_local"] = self._indexed(x, ids, weights, skip_remote=True)
        return variants
