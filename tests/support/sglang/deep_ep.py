"""A stand-in for DeepEP's buffer, under SGLang's own dispatchers. Only this rank sends tokens."""

from unittest.mock import MagicMock

import torch
from sglang.srt.layers import deep_gemm_wrapper
from sglang.srt.layers.moe.token_dispatcher import deepep


class LoneBuffer:
    def __init__(self, rank, ranks, experts):
        self.group_size = ranks
        self._local = range(rank * experts // ranks, (rank + 1) * experts // ranks)

    def install(self, monkeypatch):
        monkeypatch.setattr(deepep, "use_deepep", True)
        monkeypatch.setattr(deepep, "Buffer", MagicMock(), raising=False)
        monkeypatch.setattr(deepep, "DeepEPConfig", MagicMock())
        monkeypatch.setattr(deep_gemm_wrapper, "ENABLE_JIT_DEEPGEMM", True)
        for mode in deepep._DeepEPDispatcherImplNormal, deepep._DeepEPDispatcherImplLowLatency:
            monkeypatch.setattr(mode, "_get_buffer", lambda _: self)

    def get_dispatch_layout(self, *_, **__):
        return None, None, None, None, None

    def dispatch(self, x, topk_idx, topk_weights, **_):
        """The tokens that have a local expert. Ids become local, and other routes -1."""
        is_local = (topk_idx >= self._local.start) & (topk_idx < self._local.stop)
        sent = is_local.any(1)
        ids = torch.where(is_local, topk_idx - self._local.start, -1)
        counts = [int((topk_idx == expert).sum()) for expert in self._local]
        return x[sent], ids[sent], (topk_weights * is_local)[sent], counts, sent, MagicMock()

    def combine(self, rows, sent, **_):
        combined = rows.new_zeros(len(sent), rows.shape[1])
        combined[sent] = rows
        return combined, None, MagicMock()

    def low_latency_dispatch(self, x, ids, tokens_per_rank, experts, use_fp8, **_):
        """Each expert's tokens, followed by garbage."""
        assert not use_fp8
        shape = len(self._local), self.group_size * tokens_per_rank, x.shape[1]
        rows = x.new_full(shape, torch.nan)
        routes = [torch.where(ids == expert) for expert in self._local]
        for slot, (tokens, _) in enumerate(routes):
            rows[slot, : len(tokens)] = x[tokens]
        counts = torch.tensor([len(tokens) for tokens, _ in routes], dtype=torch.int32)
        return rows, counts, routes, MagicMock(), MagicMock()

    def low_latency_combine(self, x, topk_idx, topk_weights, handle, **_):
        combined = torch.zeros(len(topk_idx), x.shape[2])
        for rows, (tokens, choices) in zip(x, handle, strict=True):
            combined[tokens] += rows[: len(tokens)] * topk_weights[tokens, choices, None]
        return combined.to(x.dtype), MagicMock(), MagicMock()
