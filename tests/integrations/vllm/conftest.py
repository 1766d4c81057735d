from importlib.util import find_spec

import pytest
import torch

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
    # The server has one thread, and a CPU's products sum in another order with more.
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield shared_server
    torch.set_num_threads(threads)
    print(shared_server.take_log())
