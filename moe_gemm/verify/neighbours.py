"""GPU work for a second stream, which exposes races that a kernel running alone never loses."""

from collections.abc import Callable, Sequence

import torch

FLOOD_ELEMENTS, FLOOD_KERNELS = 1 << 22, 12
HOLDER_ROWS, HOLDER_DEPTH = (128, 512, 1024), 16384
CALLS_PER_REPLAY = 3
"""With several, a call also overlaps the end of the call before it and the start of the next."""


def capture(work: Callable[[], object]) -> torch.cuda.CUDAGraph:
    """Runs the work once, so that its code is loaded, and then captures it in a graph."""
    work()
    torch.cuda.synchronize()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        work()
    return graph


class Neighbour:
    """Replays some work on a stream of its own, which has priority over ordinary streams."""

    def __init__(self, work: Callable[[], object]) -> None:
        self._work = work  # It keeps alive the tensors that the graph reads.
        self._graph, self._stream = capture(work), torch.cuda.Stream(priority=-1)

    def start(self) -> None:
        """Queues the work once, and does not wait for it."""
        with torch.cuda.stream(self._stream):
            self._graph.replay()


def memory_flood() -> Neighbour:
    """Returns elementwise kernels, whose small blocks share SMs with ours and delay their loads."""
    values = torch.randn(FLOOD_ELEMENTS, dtype=torch.float32, device="cuda")
    return Neighbour(lambda: [values * 2 for _ in range(FLOOD_KERNELS)])


def sm_holder() -> Neighbour:
    """Returns long GEMMs, which fill SMs' shared memory so that some of our CTAs start late."""
    rows = torch.randn(max(HOLDER_ROWS), HOLDER_DEPTH, dtype=torch.bfloat16, device="cuda")
    return Neighbour(lambda: [rows[:count] @ rows[:count].T for count in HOLDER_ROWS])


NEIGHBOURS: dict[str, Callable[[], Neighbour]] = {
    "a stream that floods memory": memory_flood,
    "a stream that holds SMs": sm_holder,
}


def worst_row_error(results: torch.Tensor, expected: torch.Tensor) -> torch.Tensor:
    """Returns the largest relative L2 error of any row, without waiting for the GPU.

    A NaN counts as an infinite error, and a row that should be zero must be exactly that.
    """
    errors = (results - expected).norm(dim=-1)
    sizes = expected.norm(dim=-1).clamp_min(torch.finfo(torch.float32).tiny)
    return torch.nan_to_num(errors / sizes, torch.inf, torch.inf).max()


class Replayed:
    """A graph of a few calls, whose results are compared with that of one call on an idle GPU.

    Args:
        call: Launches on the current stream, and returns its result as a tensor of rows. It may
            return the same tensor each time.
    """

    def __init__(self, call: Callable[[], torch.Tensor]) -> None:
        torch.cuda.synchronize()
        self._alone = call().to(torch.float32, copy=True)
        self._results = results = self._alone.new_empty(CALLS_PER_REPLAY, *self._alone.shape)
        self._call, self._stream = call, torch.cuda.Stream()
        self._graph = capture(lambda: [result.copy_(call()) for result in results])

    def errors_beside(self, neighbours: Sequence[Neighbour], replays: int) -> torch.Tensor:
        """Returns, on the CPU, the worst row's error in each replay beside all the neighbours."""
        errors = []
        torch.cuda.synchronize()
        with torch.cuda.stream(self._stream):
            for _ in range(replays):
                for neighbour in neighbours:
                    neighbour.start()
                self._graph.replay()
                errors.append(worst_row_error(self._results, self._alone))
        torch.cuda.synchronize()
        return torch.stack(errors).cpu()
