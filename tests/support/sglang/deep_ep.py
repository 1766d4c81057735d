"""A stand-in for DeepEP's buffer, under SGLang's own dispatchers. Only this rank sends tokens."""

from unittest.mock import MagicMock

import torch
from sglang.kernels.ops.quantization import fp8_kernel
from sglang.srt.layers import deep_gemm_wrapper
from sglang.srt.layers.moe.token_dispatcher import deepep

from moe_gemm.formats import nvfp4


def in_fp8_groups(x, rounds_scales):
    groups = x.float().unflatten(-1, (-1, 128))
    scales = groups.abs().amax(-1).clamp(min=1e-4) / 448
    scales = scales.log2().ceil().exp2() if rounds_scales else scales
    return (groups / scales[..., None]).flatten(-2).to(torch.float8_e4m3fn), scales


def quantize_into(x, codes, scales, *_, scale_ue8m0, **__):
    """Stands in for SGLang's CUDA kernel."""
    for target, values in zip((codes, scales), in_fp8_groups(x, scale_ue8m0), strict=True):
        target.copy_(values)


def in_nvfp4_tiles(rows, reciprocal):
    """As FlashInfer's masked GEMM reads it: row `128 a + 32 b + c` is at `[c, b, a]`."""
    sent = nvfp4.quantize_with_scale(rows.nan_to_num().flatten(0, 1), 1 / reciprocal)
    scales = sent.block_scales.view(torch.uint8).unflatten(0, rows.shape[:2])
    experts, count, blocks = scales.shape
    tiles = scales.new_zeros(experts, -(-count // 128), -(-blocks // 4), 32, 4, 4)
    row, block = torch.arange(count)[:, None], torch.arange(blocks)
    tiles[:, row // 128, block // 4, row % 32, row % 128 // 32, block % 4] = scales
    codes = sent.codes.unflatten(0, rows.shape[:2]).permute(1, 2, 0)
    return codes, tiles.view(torch.float8_e4m3fn).permute(3, 4, 1, 5, 2, 0)


class LoneBuffer:
    def __init__(self, rank, ranks, experts):
        self.group_size, self.sent_dtype = ranks, None
        self._local = range(rank * experts // ranks, (rank + 1) * experts // ranks)

    def install(self, monkeypatch):
        monkeypatch.setattr(deepep, "use_deepep", True)
        monkeypatch.setattr(deepep, "Buffer", MagicMock(), raising=False)
        monkeypatch.setattr(deepep, "DeepEPConfig", MagicMock())
        monkeypatch.setattr(deep_gemm_wrapper, "ENABLE_JIT_DEEPGEMM", True)
        monkeypatch.setattr(fp8_kernel, "_run_per_token_group_quant_8bit_kernel", quantize_into)
        for mode in deepep._DeepEPDispatcherImplNormal, deepep._DeepEPDispatcherImplLowLatency:
            monkeypatch.setattr(mode, "_get_buffer", lambda _: self)
        return self

    def get_dispatch_layout(self, *_, **__):
        return None, None, None, None, None

    def dispatch(self, x, topk_idx, topk_weights, **_):
        """The tokens that have a local expert. Ids become local, and other routes -1."""
        is_local = (topk_idx >= self._local.start) & (topk_idx < self._local.stop)
        sent = is_local.any(1)
        ids = torch.where(is_local, topk_idx - self._local.start, -1)
        counts = [int((topk_idx == expert).sum()) for expert in self._local]
        arrived = tuple(part[sent] for part in x) if isinstance(x, tuple) else x[sent]
        self.sent_dtype = (x[0] if isinstance(x, tuple) else x).dtype
        return arrived, ids[sent], (topk_weights * is_local)[sent], counts, sent, MagicMock()

    def combine(self, rows, sent, **_):
        combined = rows.new_zeros(len(sent), rows.shape[1])
        combined[sent] = rows
        return combined, None, MagicMock()

    def low_latency_dispatch(self, x, ids, tokens_per_rank, experts, use_fp8, **options):
        """Each expert's tokens, followed by garbage."""
        shape = len(self._local), self.group_size * tokens_per_rank, x.shape[1]
        rows = x.new_full(shape, torch.nan)
        routes = [torch.where(ids == expert) for expert in self._local]
        for slot, (tokens, _) in enumerate(routes):
            rows[slot, : len(tokens)] = x[tokens]
        counts = torch.tensor([len(tokens) for tokens, _ in routes], dtype=torch.int32)
        if use_fp8:
            assert not options["use_ue8m0"]
            codes, scales = in_fp8_groups(rows, options["round_scale"])
            rows = codes, scales.mT.contiguous().mT
        elif options.get("use_nvfp4"):
            rows = in_nvfp4_tiles(rows, options["x_global_scale"])
        self.sent_dtype = (rows[0] if isinstance(rows, tuple) else rows).dtype
        return rows, counts, routes, MagicMock(), MagicMock()

    def low_latency_combine(self, x, topk_idx, topk_weights, handle, **_):
        combined = torch.zeros(len(topk_idx), x.shape[2])
        for rows, (tokens, choices) in zip(x, handle, strict=True):
            combined[tokens] += rows[: len(tokens)] * topk_weights[tokens, choices, None]
        return combined.to(x.dtype), MagicMock(), MagicMock()
