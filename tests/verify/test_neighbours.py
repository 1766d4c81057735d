"""The work that runs beside our kernels, and how a replay beside it is judged."""

import math

import pytest
import torch

from moe_gemm.verify.neighbours import NEIGHBOURS, Neighbour, Replayed, worst_row_error


@pytest.mark.parametrize(
    ("row", "value", "error"),
    [(0, 3.0, 0.0), (0, 3.5, 0.1), (0, math.nan, math.inf), (0, math.inf, math.inf)],
)
def test_one_wrong_value_in_one_call_shows_as_its_rows_error(row, value, error):
    expected = torch.tensor([[3.0, 4.0], [0.0, 0.0], [100.0, 100.0]])
    results = expected.repeat(3, 1, 1)
    results[1, row, 0] = value
    assert float(worst_row_error(results, expected)) == pytest.approx(error)


def test_a_row_that_should_be_zero_may_hold_nothing():
    assert worst_row_error(torch.full((1, 1, 2), 1e-6), torch.zeros(1, 2)) > 1


@pytest.mark.hopper
@pytest.mark.parametrize("name", NEIGHBOURS)
def test_sound_work_gives_the_same_beside_each_neighbour(name):
    x = torch.randn(8, 256, device="cuda")
    assert Replayed(lambda: x * 3).errors_beside([NEIGHBOURS[name]()], 20).tolist() == [0] * 20


@pytest.mark.hopper
def test_work_that_a_neighbour_disturbs_is_caught():
    x = torch.ones(8, 256, device="cuda")
    meddler = Neighbour(lambda: x.add_(1))
    assert Replayed(lambda: x * 3).errors_beside([meddler], 50).max() > 0.02
