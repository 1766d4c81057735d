import re

import pytest

from moe_gemm.cli import main as cli
from tests.checkpoint.folders import load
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


@pytest.fixture
def check(capsys):
    def run(*arguments):
        status, out = cli.main(["check", *map(str, arguments)]), capsys.readouterr().out
        faults = re.findall(r"^fault: (.*)", out, re.MULTILINE)
        assert status == bool(faults)
        return faults, out

    return run


@pytest.fixture
def assert_refused(check):
    def run(folder, pattern, only=True):
        with pytest.raises(ValueError, match=pattern) as error:
            load(folder)
        faults, _ = check(folder)
        assert faults == [str(error.value)] if only else str(error.value) in faults

    return run
