import os

import pytest
import torch

import autotune
from moe_gemm.backends.registry import FAMILIES
from moe_gemm.jit.cache import KernelCache
from moe_gemm.verify.has_run import HAVE_RUN
from tests.support.cases import uniform
from tests.support.toy import CARD

HAS_HOPPER = torch.cuda.is_available() and torch.cuda.get_device_capability() == (9, 0)


def pytest_configure():
    """Workers share out the cores. With more threads than cores, torch's mostly spin."""
    if workers := int(os.environ.get("PYTEST_XDIST_WORKER_COUNT", "0")):
        threads = max(1, torch.get_num_threads() // workers)
        torch.set_num_threads(threads)
        os.environ["OMP_NUM_THREADS"] = str(threads)


def pytest_collection_modifyitems(items):
    for item in items:
        # A warning that no test expects is a failure. A test's own marks come later and win.
        item.add_marker(pytest.mark.filterwarnings("error::UserWarning"), append=False)
        if item.get_closest_marker("hopper") and not HAS_HOPPER:
            item.add_marker(pytest.mark.skip(reason="needs a Hopper GPU"))


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.hopper)])
def device(request):
    assert uniform(request.param).backend == {"cpu": "torch", "cuda": "cutedsl"}[request.param]
    return request.param


@pytest.fixture(scope="session")
def kernel_folder(request):
    """Kernels are keyed by their source, so they can be kept from one test run to the next."""
    return request.config.cache.mkdir("kernels")


@pytest.fixture(autouse=True)
def cache_dir(tmp_path, monkeypatch, kernel_folder):
    """Every test starts with none of our variables set and nothing tuned."""
    for name in list(os.environ):
        if name.startswith(("MOE_GEMM_", "TRTLLM_")):
            monkeypatch.delenv(name)
    folder = tmp_path / "cache"
    folder.mkdir()
    (folder / "kernels").symlink_to(kernel_folder)
    monkeypatch.setenv("MOE_GEMM_CACHE_DIR", str(folder))
    return folder


@pytest.fixture(autouse=True)
def have_run(monkeypatch):
    """Under any compiler, the tests themselves are Hopper's check. Returns a way to add others."""

    def add(family, arch):
        if toolchain := FAMILIES[family].toolchain:
            monkeypatch.setitem(HAVE_RUN, (family, arch), set(toolchain.versions().items()))

    for family in FAMILIES:
        add(family, "sm_90")
    return add


@pytest.fixture
def launched(monkeypatch):
    """Makes the CPU pass for a Hopper whose kernels only record their calls."""
    calls = []

    def load(_, specs):
        return [lambda *values, spec=spec: calls.append((spec, values)) for spec in specs]

    monkeypatch.setattr(KernelCache, "load", load)
    monkeypatch.setattr(autotune.Device, "of", lambda _: CARD)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: None)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)
    monkeypatch.setattr("moe_gemm.backends.launch.current_stream", lambda _: 77)
    return calls
