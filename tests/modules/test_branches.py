"""The shared experts on their own branches of a CUDA graph."""

import copy
import pickle
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache
from threading import Barrier, Lock
from types import SimpleNamespace

import pytest
import torch

from autotune.timing import capture
from moe_gemm import ReLU2, SwiGLU
from moe_gemm.modules import branches
from tests.support import reference
from tests.support.block_case import DEEPSEEK, RandomBlock

KINDS = [
    ("dense", False, SwiGLU()),
    ("dense", True, SwiGLU()),
    ("dense", False, ReLU2()),
    ("nvfp4", True, SwiGLU()),
]


@pytest.fixture
def log(monkeypatch):
    """Forks on the CPU, with streams that only note what they wait for."""
    events = []

    class Stream(str):
        def wait_stream(self, other):
            events.append(f"{self} waits for {other}")

    stack = [Stream("s")]

    @contextmanager
    def on(stream):
        stack.append(stream)
        try:
            yield
        finally:
            stack.pop()

    monkeypatch.setattr(branches, "_should_fork", lambda _: True)
    monkeypatch.setattr(branches, "_branch_of", cache(lambda trunk: Stream(f"{trunk}'")))
    monkeypatch.setattr(torch.cuda, "current_stream", lambda _=None: stack[-1])
    monkeypatch.setattr(torch.cuda, "stream", on)
    return events


def watch(block, note):
    """Notes the name and the stream of each part that runs."""
    for name, part in block.named_modules():
        if name and not list(part.children()):
            part.register_forward_hook(lambda *_, n=name: note(n, torch.cuda.current_stream()))


def test_each_branch_waits_for_its_input_and_is_joined_before_use(log):
    case = RandomBlock("cpu", DEEPSEEK, "dense", gated=True)
    block = case.block()
    watch(block, lambda name, stream: log.append(f"{name} on {stream}"))
    block(case.tokens(3))
    assert log == [
        "s' waits for s",
        "shared_gate on s'",
        "s'' waits for s'",
        "shared_experts.up on s''",
        "shared_experts.gate on s'",
        "s' waits for s''",
        "shared_experts.down on s'",
        "router on s",
        "experts on s",
        "s waits for s'",
    ]


@pytest.mark.parametrize(("shared", "gated", "activation"), KINDS)
def test_forking_changes_no_bit_and_nothing_that_is_saved(request, shared, gated, activation):
    case = RandomBlock("cpu", DEEPSEEK, shared, gated, activation)
    block, x = case.block(), case.tokens(5)
    in_turn, attributes = block(x), set(vars(block))
    log = request.getfixturevalue("log")
    assert torch.equal(block(x), in_turn) and log
    assert set(vars(block)) == attributes
    for twin in (copy.deepcopy(block), pickle.loads(pickle.dumps(block))):
        assert torch.equal(twin(x), in_turn)


@pytest.mark.parametrize("calls", [(int, lambda: 1 / 0), (lambda: 1 / 0, int)])
def test_an_error_on_either_branch_leaves_them_joined(log, calls):
    with pytest.raises(ZeroDivisionError):
        branches.side_by_side(*calls, torch.zeros(1))
    assert (log, torch.cuda.current_stream()) == (["s' waits for s", "s waits for s'"], "s")


@pytest.mark.parametrize(
    ("tokens", "is_cuda", "capturing", "compiling", "forks"),
    [
        (1, True, True, False, True),
        (256, True, True, False, True),
        (257, True, True, False, False),
        (0, True, True, False, False),
        (4, False, True, False, False),
        (4, True, False, False, False),
        (4, True, True, True, False),
    ],
)
def test_only_small_captured_calls_fork(monkeypatch, tokens, is_cuda, capturing, compiling, forks):
    monkeypatch.setattr(branches, "_HAS_BINDINGS", True)
    monkeypatch.setattr(branches, "is_compiling", lambda: compiling)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: capturing)
    assert branches._should_fork(SimpleNamespace(shape=(tokens, 8), is_cuda=is_cuda)) is forks


@pytest.mark.hopper
@pytest.mark.parametrize(("shared", "gated", "activation"), KINDS)
def test_a_graph_of_forked_blocks_follows_its_input(shared, gated, activation):
    case, streams = RandomBlock("cuda", DEEPSEEK, shared, gated, activation), set()
    block, x = case.block(), case.tokens(14)
    watch(block, lambda _, stream: streams.add(stream.cuda_stream))
    block(x)
    assert len(streams) == 1
    streams.clear()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        # Each input is made in the graph and freed at once, so the next call reuses its memory.
        outs = [block(x.roll(shift, 0)) for shift in range(8)]
    assert len(streams) == (3 if shared == "dense" and activation.gated else 2)
    for _ in range(3):
        expected = case.expected(x.copy_(case.tokens(14)))
        graph.replay()
        for shift, out in enumerate(outs):
            reference.assert_matches(out, expected.roll(shift, 0))


@pytest.mark.hopper
def test_graphs_of_two_threads_share_no_stream_and_replay_together():
    case, streams, turn = RandomBlock("cuda", DEEPSEEK, "dense"), set(), Lock()
    block, inputs, meeting = case.block(), [case.tokens(14) for _ in range(2)], Barrier(2)

    def record(x):
        meeting.wait(timeout=20)
        # torch allows one capture at a time.
        with turn:
            outs = [block(x)]
            return capture(lambda: outs.extend(block(x) for _ in range(8))), outs

    watch(block, lambda _, stream: streams.add(stream.cuda_stream))
    with ThreadPoolExecutor(2) as pool:
        recorded = list(pool.map(record, inputs))
    assert len(streams - {torch.cuda.default_stream().cuda_stream}) == 6
    torch.cuda.synchronize()
    for graph, _ in recorded:
        with torch.cuda.stream(torch.cuda.Stream()):
            graph.replay()
    torch.cuda.synchronize()
    for x, (_, outs) in zip(inputs, recorded, strict=True):
        for out in outs:
            reference.assert_matches(out, case.expected(x))


@pytest.mark.hopper
def test_a_capture_survives_an_error_on_a_branch():
    x = torch.zeros(4, device="cuda")

    def calls():
        with pytest.raises(ZeroDivisionError):
            branches.side_by_side(lambda: 1 / 0, lambda: x.add_(1), x)
        x.mul_(3)

    capture(calls).replay()
    assert x.tolist() == [3] * 4
