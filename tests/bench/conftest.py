import pytest
import torch

from tests.support.forked import fork_workers


@pytest.fixture(autouse=True)
def no_gpu(request, monkeypatch):
    if not request.node.get_closest_marker("hopper"):
        monkeypatch.setattr(torch.cuda, "is_available", lambda: False)


@pytest.fixture
def forked_workers(monkeypatch):
    """A forked worker has no use of torch's threads, nor of a GPU that its parent has opened."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: False)
    yield fork_workers(monkeypatch)
    torch.set_num_threads(threads)
