"""Runs on Hopper those parts of the Blackwell GEMM for which it has the instructions."""

import subprocess
import sys

import pytest

from moe_gemm.verify.neighbours import NEIGHBOURS
from tests.backends.sm100.probes import HAND_OVERS, SHORT_IMAGES, SHORT_STEPS
from tests.support.cases import ROOT

pytestmark = pytest.mark.hopper
SECONDS = 90


def passed_cases(name):
    """The probes get a process of their own, since a lost arrival would hang the GPU for good."""
    command = [sys.executable, "-m", "tests.backends.sm100.probes", name]
    try:
        done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=SECONDS)
    except subprocess.TimeoutExpired as error:
        pytest.fail(f"{name} hung after these cases: {error.stdout}")
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout.splitlines()


def test_wgmma_reads_a_short_image_by_the_gemms_descriptors():
    assert len(passed_cases("short_images")) == len(SHORT_IMAGES) * len(SHORT_STEPS)


def test_a_cluster_hands_over_every_ticket_and_stage_beside_neighbours():
    assert len(passed_cases("hand_overs")) == len(HAND_OVERS) * (1 + len(NEIGHBOURS))
