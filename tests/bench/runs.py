"""A benchmark that takes a moment, and ways to make its parts fail."""

import json
import os
import time

import torch

from bench_moe.peers.torch_peer import GroupedMatmul
from moe_gemm.backends.torch.moe import Loop

SMALL = "--hidden_size 64 --intermediate_size 48 --num_experts 6 --top_k 2 --iters 2 -q"


def cells(path, kind="results"):
    return [(entry["num_tokens"], entry["arm"]) for entry in json.loads(path.read_text())[kind]]


def spoil_layer(monkeypatch, tokens, error=None, offset=0):
    """At one size and on one rank, the layer raises an error, or else is wrong."""
    launch = Loop.launch

    def spoilt(self, call, device_index):
        is_hit = (len(call.ids), call.expert_offset) == (tokens, offset)
        if is_hit and error:
            raise error
        launch(self, call._replace(weights=call.weights * (1 + is_hit)), device_index)

    monkeypatch.setattr(Loop, "launch", spoilt)


class Unbuildable:
    def __init__(self, *_):
        raise RuntimeError("ninja: build stopped")


class _FailsAtFive(GroupedMatmul):
    def variants(self, x, ids, weights):
        variants = super().variants(x, ids, weights)
        return {"spoilt": lambda: self.fail(x, ids)} if len(x) == 5 else variants


class Wrong(_FailsAtFive):
    def fail(self, x, ids):
        return x


class Crashing(_FailsAtFive):
    def fail(self, x, ids):
        os._exit(3)


class Hanging(_FailsAtFive):
    def fail(self, x, ids):
        time.sleep(600)


class Sticky(_FailsAtFive):
    """Indexes out of bounds. On a GPU that spoils the process, and on a CPU it is made to."""

    def fail(self, x, ids):
        if not x.is_cuda:
            torch.cuda.is_initialized, torch.cuda.synchronize = lambda: True, lambda: x[99]
        return x[ids[:, 0] + 99]
