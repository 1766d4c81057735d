"""Our calls fit the installed FlashInfer's signatures, and our weights its layouts."""

import json
from importlib import metadata

import pytest
from packaging.version import Version

from tests.support.cases import run_python

FIRST_WITH_EVERY_LAYER = Version("0.7.8")
NEWER_LAYERS = ("fi_colonels", "fi_frost")
BOUNDS = {"fi_colonels fp8 w8a8": 0.05}
"""Only this stand-in rounds x otherwise than its reference does."""


def test_every_driver_computes_our_layer(tmp_path):
    try:
        version = Version(metadata.version("flashinfer-python"))
    except metadata.PackageNotFoundError:
        pytest.skip("needs flashinfer-python")
    folders = {"FLASHINFER_WORKSPACE_BASE": str(tmp_path), "CUDA_VISIBLE_DEVICES": ""}
    printed = run_python("-m", "tests.support.flashinfer_on_cpu", **folders)
    errors = json.loads(printed.splitlines()[-1])
    assert len(errors) == 14
    for case, error in errors.items():
        if version < FIRST_WITH_EVERY_LAYER and case.startswith(NEWER_LAYERS):
            assert error == "this FlashInfer is too old to have it"
        else:
            assert 0 < error < BOUNDS.get(case, 0.004), case
