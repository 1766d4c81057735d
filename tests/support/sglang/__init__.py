"""Lets SGLang be imported beside a CPU build of torch. Importers are skipped without SGLang."""

import os
import sys
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from unittest.mock import MagicMock

import pytest

if find_spec("sglang") is None:
    pytest.skip("needs SGLang; .ci/sglang installs it", allow_module_level=True)

os.environ["HF_HUB_OFFLINE"] = os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"

if find_spec("torchvision") is None:
    from transformers.utils import is_torchvision_available

    # transformers remembers this answer. SGLang imports torchvision, for images alone.
    assert not is_torchvision_available()
    for part in ("", ".io", ".transforms", ".transforms.functional", ".transforms.v2"):
        name = f"torchvision{part}"
        sys.modules[name] = MagicMock(__spec__=ModuleSpec(name, None))
