"""Stand-ins for the links under vLLM's own dispatchers. They send over gloo, and pad with NaN."""

import sys
from types import SimpleNamespace
from unittest.mock import MagicMock

import torch
from vllm.distributed.device_communicators import all2all
from vllm.distributed.device_communicators.cpu_communicator import CpuCommunicator
from vllm.model_executor.layers.fused_moe import all2all_utils
from vllm.utils import flashinfer

sent_types = set()
"""The dtypes in which tokens have crossed a link."""
_NO_EVENT = SimpleNamespace(event=None)


def gather(*tensors):
    """Every rank's tensors. Pickle cannot read a float8 tensor back, so they go as bytes."""
    own = [t if t is None else (t.contiguous().view(torch.uint8).clone(), t.dtype) for t in tensors]
    found = [None] * torch.distributed.get_world_size()
    torch.distributed.all_gather_object(found, own)
    return [[part and part[0].view(part[1]) for part in parts] for parts in found]


def garbage(like, *rows):
    size = *rows, like.shape[-1] * like.itemsize
    return torch.full(size, 0xFF, dtype=torch.uint8).view(like.dtype)


def sum_of_own_rows(outputs):
    """Each rank gives one tensor for each sender, and gets the sum of those meant for it."""
    rank = torch.distributed.get_rank()
    return sum(parts[rank].float() for parts in gather(*outputs))


def all_gatherv(self, tensors, dim=0, sizes=None):
    sent_types.add(tensors[0].dtype)
    return [torch.cat(parts) for parts in zip(*gather(*tensors), strict=True)]


def reduce_scatterv(self, rows, dim=0, sizes=None):
    return sum_of_own_rows(rows.split(sizes)).to(rows.dtype)


class Link(all2all.FlashInferNVLinkOneSidedManager):
    """vLLM's manager, and also FlashInfer's communication and DeepEP's buffer."""

    capture = None

    def __init__(self, cpu_group):
        all2all.All2AllManagerBase.__init__(self, cpu_group)

    def initialize(self, num_experts, **_):
        self._experts = num_experts

    def get_communication(self):
        return SimpleNamespace(
            dispatch=self._send_one_sided,
            combine=self._combine_one_sided,
            get_combine_input_buffer=lambda _: torch.empty(0),
        )

    def _local(self, ids):
        """Local slots, and -1 for the experts of other ranks."""
        count = self._experts // self.world_size
        return torch.where(ids // count == self.rank, ids % count, -1)

    def _send_one_sided(self, x, ids, weights, hidden_states_scale, **capacity):
        sent_types.add(x.dtype)
        (room,), own = capacity.values(), (x, ids, weights, hidden_states_scale)
        slots = [t if t is None else garbage(t, self.world_size, room) for t in own]
        self._kept = []
        for sender, parts in enumerate(gather(*own)):
            self._kept.append(kept := (self._local(parts[1]) >= 0).any(1))
            for slot, part in zip(slots, parts, strict=True):
                if slot is not None:
                    arrived = part.view(torch.uint8)[kept]
                    slot.view(torch.uint8)[sender, : len(arrived)] = arrived
        names = "hidden_states", "topk_ids", "topk_weights", "hidden_states_scale"
        rows = (slot if slot is None else slot.flatten(0, 1) for slot in slots)
        return SimpleNamespace(**dict(zip(names, rows, strict=True)))

    def _combine_one_sided(self, rows, output):
        output.copy_(self._sum_kept(rows.chunk(self.world_size)))

    def _sum_kept(self, rows_by_sender):
        outputs = []
        for kept, rows in zip(self._kept, rows_by_sender, strict=True):
            outputs.append(rows.new_zeros(len(kept), rows.shape[1]))
            outputs[-1][kept] = rows[: kept.sum()]
        return sum_of_own_rows(outputs)

    def get_dispatch_layout(self, num_experts, **_):
        self._experts = num_experts
        return [None] * 5

    def dispatch(self, x, topk_idx, topk_weights, **_):
        """DeepEP's high-throughput mode, which sends only tokens that have a local expert."""
        codes, scales = x if isinstance(x, tuple) else (x, topk_weights)
        assert scales is topk_weights or scales.shape[1] == codes.shape[1] // 128
        sent_types.add(codes.dtype)
        found = gather(codes.view(torch.uint8), scales, topk_idx, topk_weights)
        self._kept = [(self._local(parts[2]) >= 0).any(1) for parts in found]
        kept = torch.cat(self._kept)
        rows, factors, ids, weights = (torch.cat(parts)[kept] for parts in zip(*found, strict=True))
        arrived = (rows.view(codes.dtype), factors) if isinstance(x, tuple) else rows.view(x.dtype)
        return arrived, self._local(ids), weights, [0], "handle", _NO_EVENT

    def combine(self, x, **_):
        sizes = [int(kept.sum()) for kept in self._kept]
        return self._sum_kept(x.split(sizes)).to(x.dtype), None, _NO_EVENT

    def low_latency_dispatch(self, x, ids, room, experts, use_fp8, round_scale, use_ue8m0, **_):
        self._experts, found = experts, gather(x, ids)
        tokens, ids = (torch.cat(parts) for parts in zip(*found, strict=True))
        routes = [torch.where(self._local(ids) == s) for s in range(experts // self.world_size)]
        rows = x.new_zeros(len(routes), self.world_size * room, x.shape[1])
        for slot, (chosen, _) in enumerate(routes):
            rows[slot, : len(chosen)] = tokens[chosen]
        if use_fp8:
            assert not use_ue8m0
            groups = rows.float().unflatten(2, (-1, 128))
            scales = groups.abs().amax(3).clamp(min=1e-4) / 448
            scales = scales.log2().ceil().exp2() if round_scale else scales
            codes = (groups / scales[..., None]).flatten(2).to(torch.float8_e4m3fn)
            rows = codes, scales.mT.contiguous().mT
        sent_types.add(rows[0].dtype)
        counts = torch.tensor([len(chosen) for chosen, _ in routes], dtype=torch.int32)
        return rows, counts, (routes, [len(parts[0]) for parts in found]), None, lambda: None

    def low_latency_combine(self, x, ids, weights, handle, out, **_):
        routes, sizes = handle
        weights = torch.cat([parts[0] for parts in gather(weights)])
        sums = torch.zeros(sum(sizes), x.shape[2])
        for rows, (tokens, choices) in zip(x, routes, strict=True):
            sums[tokens] += rows[: len(tokens)] * weights[tokens, choices, None]
        out.copy_(sum_of_own_rows(sums.split(sizes)))
        return None, None, lambda: None


def install():
    """For a process that is one data-parallel rank, and then ends."""
    for name in ("deep_ep", "flashinfer", "flashinfer.fused_moe"):
        sys.modules[name] = MagicMock(__spec__=MagicMock())
    from vllm.model_executor.layers.fused_moe.prepare_finalize import deepep_ht, deepep_ll

    flashinfer.has_flashinfer_nvlink_one_sided = lambda: True
    for module in deepep_ht, deepep_ll:
        vars(all2all_utils).update({k: v for k, v in vars(module).items() if "deepep" in k.lower()})
    create = CpuCommunicator.__init__

    def create_with_link(self, *args, **kwargs):
        create(self, *args, **kwargs)
        if self.use_all2all and self.all2all_backend != "allgather_reducescatter":
            self.all2all_manager = Link(self.cpu_group)

    CpuCommunicator.__init__ = create_with_link
    CpuCommunicator.all_gatherv, CpuCommunicator.reduce_scatterv = all_gatherv, reduce_scatterv
    CpuCommunicator.reduce_scatterv_into_output = lambda self, rows, output, **options: (
        output.copy_(reduce_scatterv(self, rows, **options))
    )
