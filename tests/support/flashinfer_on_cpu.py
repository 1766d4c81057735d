"""Runs our drivers of FlashInfer's layers on a CPU, and prints each one's error as JSON.

FlashInfer itself is imported. Each function that needs a GPU is replaced by one that binds the
call to the real signature, undoes the weights' layout with FlashInfer's own helpers, and computes
in torch what the documentation says. So this shows nothing about the kernels.
"""

import importlib
import inspect
import json
import sys
from contextlib import nullcontext
from functools import partial
from types import SimpleNamespace
from unittest import mock

import torch

from bench_moe.failures import UnavailableError
from bench_moe.peers import PEERS
from bench_moe.peers.worker import Host
from bench_moe.weights import calibrate, draw_weights
from moe_gemm import SwiGLU
from moe_gemm.formats import e2m1, e4m3, nibbles
from moe_gemm.formats.nvfp4 import quantize_with_scale
from moe_gemm.formats.registry import FORMATS
from moe_gemm.ops.moe import Problem
from moe_gemm.ops.reference import run_experts
from moe_gemm.ops.synthetic import route

for name in ("requests", "pynvml"):
    sys.modules.setdefault(name, mock.MagicMock(NVMLError=OSError))
flashinfer = importlib.import_module("flashinfer")
moe, core, prepare = (
    importlib.import_module(f"flashinfer.fused_moe{part}") for part in ("", ".core", ".prepare")
)
dsl_utils = importlib.import_module("flashinfer.cute_dsl.utils")
CPU, SEED, TOKENS = torch.device("cpu"), 7, 8


def replaces(owner, name):
    """The stand-in gets the bound arguments, with the real defaults, as attributes."""
    signature = inspect.signature(getattr(owner, name))

    def install(stand_in):
        def call(*arguments, **keywords):
            bound = signature.bind(*arguments, **keywords)
            bound.apply_defaults()
            return stand_in(SimpleNamespace(**bound.arguments))

        setattr(owner, name, call)
        return call

    return install


def undo(layout, stored, shape=None):
    """Finds where `layout` moves each element, by laying out the digits of their indices."""
    index = torch.arange(stored.numel()).view(shape or stored.shape)
    digits = (layout((index >> shift & 255).byte()).long() << shift for shift in (0, 8, 16))
    moved = sum(digits)
    assert moved.shape == stored.shape
    raw = stored.view(torch.uint8) if stored.itemsize == 1 else stored
    return raw.flatten()[moved.flatten().argsort()].view(index.shape).view(stored.dtype)


def unswizzled(stored):
    assert stored.is_contiguous()
    tiled = partial(prepare._swizzle_cutile_fp4_scales, scale_block_size=16)
    return undo(lambda scales: tiled(scales).view(stored.shape), stored)


def from_mma_layout(view, codes):
    experts, rows, width = codes.shape
    storage = view.as_strided((experts, rows, width // 8), (rows * width // 8, width // 8, 1))
    theirs = dsl_utils.convert_sf_to_mma_layout(storage, rows, 2 * width, experts)
    assert (view.shape, view.stride()) == (theirs.shape, theirs.stride())
    return unswizzled(storage)


def scaled(values, scales):
    for axis in (-2, -1):
        scales = scales.repeat_interleave(values.shape[axis] // scales.shape[axis], axis)
    return values.float() * scales


def nvfp4(codes, scales):
    assert codes.is_contiguous()
    return scaled(e2m1.decode(codes.view(torch.uint8)), scales.view(e4m3.DTYPE).float())


def rounded(values, factor):
    """Returns code times block scale, of the values times a factor."""
    return quantize_with_scale(values.float() * factor, torch.ones(())).dequantize()


def experts(x, ids, weights, w1, w2, out, *, gate_by=1, up_by=1, into_fp4=None, out_by=1):
    assert (ids.dtype, weights.dtype) == (torch.int32, torch.float32)
    gate_by, up_by, out_by = (torch.ones(len(w1)) * by for by in (gate_by, up_by, out_by))
    total = torch.zeros(out.shape)
    for e in range(len(w1)):
        up, gate = (x.float() @ w1[e].float().T).chunk(2, -1)
        hidden = torch.nn.functional.silu(gate * gate_by[e]) * up * up_by[e]
        hidden = hidden if into_fp4 is None else rounded(hidden, into_fp4)
        total += hidden @ w2[e].float().T * out_by[e] * (weights * (ids == e)).sum(1, True)
    return out.copy_(total)


@replaces(flashinfer, "fp4_quantize")
def _(a):
    assert not a.is_sf_swizzled_layout
    result = quantize_with_scale(a.input, 1 / a.global_scale[0])
    return result.codes, result.block_scales.view(torch.uint8)


@replaces(flashinfer, "autotune")
def _(a):
    assert a.tune_mode
    return nullcontext()


@replaces(moe, "trtllm_fp4_block_scale_routed_moe")
def _(a):
    def matrix(codes, scales, permutation):
        assert scales.dtype == a.hidden_states_scale.dtype == e4m3.DTYPE
        rows = permutation({}, codes[0], 128).argsort()
        scale_rows = permutation({}, scales[0].view(torch.uint8), 128, 16).argsort()
        return nvfp4(codes[:, rows], unswizzled(scales.view(torch.uint8))[:, scale_rows])

    w1 = matrix(
        a.gemm1_weights, a.gemm1_weights_scale, core._maybe_get_cached_w3_w1_permute_indices
    )
    w2 = matrix(a.gemm2_weights, a.gemm2_weights_scale, core.get_w2_permute_indices_with_cache)
    assert (a.local_num_experts, a.local_expert_offset, a.intermediate_size) == (len(w1), 0, 128)
    x = nvfp4(a.hidden_states, a.hidden_states_scale)
    factors = {"gate_by": a.output1_scale_gate_scalar, "up_by": a.output1_scale_scalar}
    experts(x, *a.topk_ids, w1, w2, a.output, **factors, into_fp4=1, out_by=a.output2_scale_scalar)


def cutedsl_matrices(a):
    pairs = (a.w1_weight, a.w1_weight_sf), (a.w2_weight, a.w2_weight_sf)
    return [nvfp4(codes, from_mma_layout(scales, codes)) for codes, scales in pairs]


@replaces(moe, "cute_dsl_fused_moe")
def _(a):
    w1, w2 = cutedsl_matrices(a)
    assert (a.quant_mode, a.num_local_experts) == ("w4a4", len(w1))
    w1 = undo(partial(prepare._interleave_linear_and_gate, dim=1), w1)
    inputs = nvfp4(a.x, a.x_sf.squeeze(2)), a.token_selected_experts, a.token_final_scales
    factors = {"gate_by": a.w1_alpha, "up_by": a.w1_alpha, "out_by": a.w2_alpha}
    experts(*inputs, w1, w2, a.moe_output, **factors, into_fp4=a.fc2_input_scale)


@replaces(moe.B12xMoEWrapper, "__init__")
def _(a):
    assert a.quant_mode == "nvfp4" and a.num_local_experts in (None, a.num_experts)
    a.self.num_experts = a.num_experts


@replaces(moe.B12xMoEWrapper, "run")
def _(a):
    """Unlike the others, its quantiser divides by the global scale."""
    assert a.token_selected_experts.max() < a.self.num_experts == len(a.w1_weight)
    x, alpha = rounded(a.x, 1 / a.input_global_scale), a.w1_alpha * a.input_global_scale
    inputs = x, a.token_selected_experts, a.token_final_scales, *cutedsl_matrices(a)
    factors = {"gate_by": alpha, "up_by": alpha, "out_by": a.w2_alpha}
    return experts(*inputs, torch.empty_like(a.x), **factors, into_fp4=1 / a.fc2_input_scale)


@replaces(prepare, "interleave_moe_weights_for_sm90_mixed_gemm")
def unmoved_codes(a):
    assert a.weight.dtype == torch.uint8 and a.quant_type in ("fp4", "fp4_fp8")
    return a.weight


moe.interleave_moe_weights_for_sm90_mixed_gemm = unmoved_codes


def unfolded_mxfp4(codes, scales, bias):
    shape = *codes.shape[:2], codes.shape[2] // 16
    exponents = undo(moe.interleave_moe_scales_for_sm90_mixed_gemm, scales.view(torch.uint8), shape)
    return scaled(e2m1.decode(codes), torch.exp2(exponents.float() - bias))


@replaces(moe, "cutlass_fused_moe")
def _(a):
    x, w1, w2, s, factors = a.input, a.fc1_expert_weights, a.fc2_expert_weights, a.quant_scales, {}
    assert a.ep_rank == 0 and a.token_selected_experts.max() < a.ep_size * len(w1)
    if a.use_deepseek_fp8_block_scale:
        w1, w2 = scaled(w1, s[0]), scaled(w2, s[1])
    elif a.use_wfp4afp8_humming:
        w1, w2 = unfolded_mxfp4(w1, s[0], 6), unfolded_mxfp4(w2, s[3], 6)
        factors = {"gate_by": s[1], "up_by": s[1], "out_by": s[4]}
    elif a.use_w4_group_scaling:
        w1, w2 = unfolded_mxfp4(w1, s[0], 127), unfolded_mxfp4(w2, s[1], 127)
    elif s:
        assert (w1.dtype, s[1].dtype, s[0].ndim) == (torch.int64, torch.int32, 0)
        w1, w2 = (nvfp4(w, unswizzled(t.view(torch.uint8))) for w, t in ((w1, s[1]), (w2, s[4])))
        x = rounded(x, s[0])
        factors = {"gate_by": s[2], "up_by": s[2], "into_fp4": s[3], "out_by": s[5]}
    experts(x, a.token_selected_experts, a.token_final_scales, w1, w2, a.output, **factors)


@replaces(moe, "cute_dsl_fused_moe_bf16")
def _(a):
    fc1 = "flashinfer.fused_moe.cute_dsl.sm90_contiguous_gather_grouped_gemm_act_fusion"
    gate, up = undo(importlib.import_module(fc1).interleave_up_gate_sm90, a.w1_weight).chunk(2, 1)
    assert a.num_local_experts == len(gate) and a.w1_weight.is_contiguous()
    routing = a.token_selected_experts, a.token_final_scales
    experts(a.x, *routing, torch.cat([up, gate], 1), a.w2_weight, a.moe_output)


@replaces(moe.MoELayer, "__init__")
def _(a):
    (backend,) = a.config.backend
    a.self.runner, a.self.config = moe.layer._BACKEND_RUNNERS[type(backend)], a.config
    assert backend.supported(90) and a.self.runner.supports_quant(a.config.quant)
    assert 20 < len(getattr(backend, "tactics", range(21))) < 60


def frost_matrix(view, op, kind):
    codes, scales = view[f"{op}_expert_weights"], view[f"{op}_block_scales"]
    if kind == "MXINT4":
        return scaled((nibbles.split(codes).float() + 8) % 16 - 8, scales.float())
    scales = scales.view(e4m3.DTYPE if kind == "NVFP4" else torch.float8_e8m0fnu).float()
    return scaled(e2m1.decode(codes), scales)


@replaces(moe.MoELayer, "__call__")
def _(a):
    pack, runner, factors = a.act_pack, a.self.runner, {}
    assert pack.routing_input_mode in runner.supported_routing_modes
    x, view = pack.hidden_states_q, a.weight_pack.get_view(runner.backend_key)
    if "w1" in view:
        colonels = importlib.import_module("flashinfer.fused_moe.backends.colonels.prepare")
        w1, w2 = undo(partial(colonels.interleave_gate_up, rep=8), view["w1"]), view["w2"]
        if "w1_scale" in view:
            x = scaled(x, pack.hidden_states_scale.T)
            w1 = scaled(w1, undo(partial(colonels.interleave_gate_up, rep=1), view["w1_scale"]))
            w2 = scaled(w2, view["w2_scale"])
    else:
        w1, w2 = (frost_matrix(view, op, a.self.config.quant.weight.name) for op in ("fc1", "fc2"))
        up_by, gate_by = view["fc1_dequant_scale"].T
        factors = {"gate_by": gate_by, "up_by": up_by, "out_by": view["fc2_dequant_scale"]}
    out = torch.empty(x.shape, dtype=torch.bfloat16)
    return experts(x, pack.topk_ids, pack.topk_weights, w1, w2, out, **factors)


def quantize_in_groups(x, group):
    """Stands in for our Triton kernel."""
    if not group:
        return x, None
    scales = x.unflatten(1, (-1, group)).abs().amax(2).float() / 448
    return e4m3.encode(scaled(x, 1 / scales)), scales


def error_of(name, weights, precision):
    """Passes the benchmark's own check, and returns the error against the like of it in torch."""
    local = 4 if PEERS[name].splits_experts else 8
    problem = Problem(256, 128, 8, local, 2, "bfloat16", SwiGLU(), precision, weights=weights)
    # FlashInfer's preparation refuses tensors on the host, though it is plain torch.
    with mock.patch.object(torch.Tensor, "is_cuda", True):
        host = Host(PEERS[name].path, problem, CPU, SEED, [TOKENS])
    ids, factors = route("random", TOKENS, 8, 2, SEED), torch.full((TOKENS, 2), 0.5)
    _, error, failures = host.choose(ids.numpy(), factors.numpy())
    assert not failures, failures
    if not problem.inputs.is_calibrated:
        return error
    x = torch.randn(TOKENS, 256, generator=torch.Generator().manual_seed(SEED)).bfloat16()
    original = draw_weights(problem, CPU, SEED)
    expected = run_experts(problem, original, x, ids, factors, calibrate(problem, original))
    return float((host._chosen[0]() - expected).norm() / expected.norm())


def main():
    importlib.import_module("bench_moe.peers.flashinfer_hopper").gemm_input = quantize_in_groups
    errors = {}
    for name in (name for name, driver in PEERS.items() if "flashinfer" in driver.path):
        for weights, reach in PEERS[name].formats.items():
            for precision in reach.precisions or FORMATS[weights].precisions:
                try:
                    errors[f"{name} {weights} {precision}"] = error_of(name, weights, precision)
                except UnavailableError as reason:
                    errors[f"{name} {weights} {precision}"] = str(reason)
    print(json.dumps(errors))


if __name__ == "__main__":
    main()
