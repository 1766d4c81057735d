import pytest

from tests.support.forked import fork_workers


@pytest.fixture
def forked_workers(monkeypatch):
    return fork_workers(monkeypatch)
