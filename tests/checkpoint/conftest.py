import pytest

from tests.support.cases import Random


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.hopper)])
def device(request):
    return request.param


@pytest.fixture
def case():
    """No split into 2 or 3 is even."""
    return Random("cpu", experts=5, hidden=64, intermediate=80)


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "model"
