"""Calibration of the block-scaled `mma.sync`, on a kernel that is in service on sm_120."""

import numpy as np
import pytest

from tests.checker import test_flashinfer
from tests.ptxsim import b12x_case
from tests.ptxsim.faults import Kind, Leniency
from tests.ptxsim.ops import mma
from tests.ptxsim.planting import finds, replace

pytest.importorskip("cutlass")
pytestmark = test_flashinfer.pytestmark
NEEDED = [Leniency.LDMATRIX_ENDS_READS, Leniency.REPEATED_STORES, Leniency.UNSEEN_PHASES]


@pytest.fixture(scope="module")
def kernel(kernel_folder):
    return b12x_case.compile_kernel(kernel_folder / "ptxsim")


def test_it_runs_clean_and_gives_the_right_result_on_our_very_opcode(kernel):
    from moe_gemm.backends.sm120.kernels.w4a4.mma import OPCODE  # noqa: PLC0415

    error, forms = b12x_case.run_kernel(kernel, NEEDED)
    assert 0 < error <= 0.006 and OPCODE in forms


def test_it_needs_a_leniency_of_its_own(kernel):
    with finds(Kind.RACE):
        b12x_case.run_kernel(kernel, set(Leniency) - {Leniency.LDMATRIX_ENDS_READS})


MISREADINGS = {
    "the scales of A's two rows swapped": lambda lanes: np.roll(lanes, 8),
    "the scales of the next quad": lambda lanes: (lanes + 4) % 32,
}


@pytest.mark.parametrize("name", MISREADINGS)
def test_another_reading_of_the_manual_gives_a_wrong_result(name, kernel, monkeypatch):
    scaled, misread = mma._scaled, MISREADINGS[name]
    monkeypatch.setattr(mma, "_scaled", lambda *given: scaled(*given[:-1], misread(given[-1])))
    with finds(Kind.WRONG_RESULT):
        b12x_case.run_kernel(kernel, NEEDED)


def test_the_order_of_the_registers_of_a_matters(kernel):
    swap = replace(r"(ue4m3 \{[^}]*\},\{%\w+), (%\w+), (%\w+)", r"\1, \3, \2")
    with finds(Kind.WRONG_RESULT):
        b12x_case.run_kernel(kernel._replace(ptx=swap(kernel.ptx)), NEEDED)
