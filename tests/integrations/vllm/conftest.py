from importlib.util import find_spec

import pytest

from tests.support.vllm.server import Server


@pytest.fixture(scope="session")
def shared_server(tmp_path_factory):
    if find_spec("vllm") is None:
        pytest.skip("needs vLLM, which .ci/vllm installs")
    server = Server(tmp_path_factory.mktemp("vllm"))
    yield server
    server.close()


@pytest.fixture
def server(shared_server):
    yield shared_server
    print(shared_server.take_log())
