"""Humming's GEMMs in both of its MoE modes, with vLLM's routing kernels as in vLLM."""

import importlib.util
import json
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import product
from pathlib import Path
from typing import Any

import torch
from humming.forward import humming_forward, may_process_input
from humming.kernel.humming import HummingKernel
from humming.schema import HummingInputSchema, HummingWeightSchema
from humming.schema.modelopt import ModeloptNvfp4WeightSchema
from humming.transform import prepare_and_transform_humming_tensors
from humming.tune import get_heuristics_config

from bench_moe.failures import UnavailableError
from bench_moe.peers import Variants, local_map, stacked_parts, typed_scales
from bench_moe.peers.glue import sum_slots
from moe_gemm import NVFP4Tensor
from moe_gemm.formats.storage import Weights
from moe_gemm.ops.moe import Problem

MODES = ("indexed", "grouped_contiguous")
N_MULTIPLE, K_MULTIPLE = 256, 128
_FORMATS: dict[str, tuple[dict[str, Any], int]] = {
    "mxfp4": (
        {"b_dtype": "float4e2m1", "bs_dtype": "float8e8m0", "weight_scale_group_size": 32},
        0,
    ),
    "int4": ({"b_dtype": "uint4", "weight_scale_group_size": 32}, 0),
    "int4_g128": ({"b_dtype": "uint4", "weight_scale_group_size": 128}, 0),
    "fp8": (
        {"b_dtype": "float8e4m3", "weight_scale_group_size": 128, "weight_scale_group_size_n": 128},
        128,
    ),
}
"""Its schema of the weights, and the channels under one scale of an FP8 input. 0 is all."""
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


def _schemas(problem: Problem) -> dict[str, Any]:
    """It multiplies NVFP4 by 16-bit inputs only, so it runs that beside W4A8 and W4A4."""
    if problem.weights == "nvfp4":
        return {"weight_schema": ModeloptNvfp4WeightSchema().to_humming_schema(torch.bfloat16)}
    weights, input_group = _FORMATS[problem.weights]
    inputs = HummingInputSchema(a_dtype="float8e4m3", input_scale_group_size=input_group)
    return {
        "weight_schema": HummingWeightSchema(**weights),
        "input_schema": inputs if problem.inputs.is_quantized else None,
    }


def _convert(problem: Problem, weights: Weights) -> list[tuple[Any, dict[str, torch.Tensor]]]:
    matrices, gemms = weights.row_major(), []
    names = ("fc1", "up"), ("fc2", "down")
    for (op, name), (codes, scales) in zip(names, stacked_parts(weights), strict=True):
        tensors = {"weight": codes.view(torch.int32), "weight_scale": typed_scales(scales)}
        if isinstance(matrix := matrices[name], NVFP4Tensor):
            tensors["weight_scale_2"] = matrix.global_scale
        n, k = problem.matrix(op)
        gemms.append(
            prepare_and_transform_humming_tensors(
                {name: tensor.clone() for name, tensor in tensors.items()},
                shape_n=n,
                shape_k=k,
                num_experts=len(codes),
                pad_n_to_multiple=N_MULTIPLE,
                pad_k_to_multiple=K_MULTIPLE,
                torch_dtype=torch.bfloat16,
                **_schemas(problem),
            )
        )
    return gemms


class Humming:
    """Its tiles come from its own heuristics, for the rows that this rank expects."""

    def __init__(self, problem: Problem, weights: Weights, token_counts: Sequence[int]) -> None:
        self._problem, self._ops, self._device = problem, _routing_ops(), weights.device
        self._gemms = _convert(problem, weights)
        self._is_fp8 = _schemas(problem).get("input_schema") is not None
        self._locks = self._integers(1 << 15).zero_()
        self._local_map = local_map(problem, self._device)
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

    def _input(self, gemm: int, source: torch.Tensor, rows: int, **options: Any) -> dict[str, Any]:
        """Activates, scatters and quantises as far as needed, with its own kernel."""
        out = None
        if self._is_fp8 or options:
            dtype = torch.float8_e4m3fn if self._is_fp8 else source.dtype
            out = source.new_empty(rows, self._problem.matrix(f"fc{gemm + 1}")[1], dtype=dtype)
        values, by_group, by_token = may_process_input(
            self._gemms[gemm][0], source, outputs=out, **options
        )
        return {"inputs": values, "input_scale": by_token if by_group is None else by_group}

    def _multiply(self, gemm: int, routes: int, **options: Any) -> torch.Tensor:
        config, tensors = self._gemms[gemm]
        width = self._problem.matrix(f"fc{gemm + 1}")[0]
        out = torch.empty(routes, width, dtype=torch.bfloat16, device=self._device)
        humming_forward(config, outputs=out, locks=self._locks, **tensors, **options)
        return out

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
            inputs = self._input(0, x, len(x))
            rows = self._multiply(0, routes, top_k=ids.shape[1], **inputs, **tables, **first)
            layout = "scatter" if skip_remote else "normal"
            hidden = self._input(
                1, rows, routes, layout=layout, scatter_idx=local_routes, **_SWIGLU
            )
            if tiles[1] != tiles[0]:
                tables = self._align(ids, tiles[1], None)
            rows = self._multiply(1, routes, **hidden, **tables, **second)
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
            live = {"num_valid_tokens": starts[-1:]}
            inputs = self._input(0, x, routes, layout="scatter", scatter_idx=places, **live)
            rows = self._multiply(0, routes, expert_layout=starts, **inputs, **first)
            hidden = self._input(1, rows, routes, **live, **_SWIGLU)
            rows = self._multiply(1, routes, expert_layout=starts, **hidden, **second)
            out = torch.empty_like(x)
            self._ops.moe_unpermute(
                rows.view(*ids.shape, -1), weights, places.view(-1), starts, ids.shape[1], out
            )
            return out

        return run

    def variants(self, x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor) -> Variants:
        """Returns both modes, and the indexed one whose activation skips other ranks' routes."""
        variants = {
            "indexed": self._indexed(x, ids, weights, skip_remote=False),
            "grouped": self._grouped(x, ids, weights),
        }
        if self._local_map is not None:
            variants["indexed_local"] = self._indexed(x, ids, weights, skip_remote=True)
        return variants
