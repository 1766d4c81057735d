import logging

import pytest


@pytest.fixture(autouse=True)
def hopper(monkeypatch, caplog):
    from tests.support.sglang.server import HOPPER, pretend_gpu  # noqa: PLC0415

    pretend_gpu(monkeypatch, HOPPER)
    caplog.set_level(logging.INFO, "moe_gemm")
