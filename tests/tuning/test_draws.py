"""Where the time depends on the draw of the routing, a tactic is judged by its mean."""

from dataclasses import replace
from statistics import fmean
from types import SimpleNamespace

import pytest
import torch

from autotune import Tuner, tuning
from moe_gemm.backends.torch.moe import LOOP
from moe_gemm.formats.storage import RowMajorWeights
from moe_gemm.ops.activations import SwiGLU
from moe_gemm.ops.moe import Problem
from moe_gemm.ops.reference import count_local
from moe_gemm.ops.synthetic import busiest_rank_ids, random_experts, typical_draws
from moe_gemm.tuning.expert_counts import ExpertCounts
from moe_gemm.tuning.trial_inputs import LayerTrialInputs
from tests.support.scripted import read_csv, write_csv
from tests.support.toy import ToyRunner, fake_timer

PROBLEM = Problem(32, 16, 128, 32, 8, "bfloat16", SwiGLU())


class Drawn(ToyRunner):
    def __init__(self, **times):
        super().__init__("".join(times))
        self.times = times

    def trial(self, tactic):
        draws = [lambda us=us: us for us in self.times[tactic.name]]
        return replace(super().trial(tactic), run=draws[0], draws=draws)


def tuned_row(path, runner, timer):
    with tuning():
        Tuner(path, timer=timer).choose(runner)
    return read_csv(path)[0]


def test_the_best_mean_wins_though_another_tactic_wins_most_draws(tmp_path):
    runner = Drawn(a=[60, 60, 60, 60], b=[50, 50, 50, 110], c=[52, 55, 55, 58])
    row = tuned_row(tmp_path / "table.csv", runner, fake_timer(float))
    assert (row["tactic"], row["us"], row["default_us"]) == ("c", "55", "60")


def test_eight_draws_take_at_most_twice_the_samples_of_one(tmp_path):
    def samples(draws):
        taken = []

        def timer(trials, rounds):
            taken.append(len(trials) * rounds)
            return fake_timer(float)(trials, rounds)

        tuned_row(tmp_path / f"{draws}.csv", Drawn(a=[60] * draws, b=[58] * draws), timer)
        return sum(taken)

    assert samples(8) <= 2 * samples(1)


@pytest.mark.parametrize("tokens", [1, 4, 16])
def test_the_draws_span_the_loads_and_have_their_mean(tokens):
    def active(draws):
        return [count_local(ids, 32)[1] for ids in draws]

    many = active(busiest_rank_ids(tokens, 128, 32, 8, seed) for seed in range(400))
    few = active(typical_draws(PROBLEM, tokens, seed=9000))
    assert len(few) == 8 and len(set(few)) > 1
    assert fmean(few) == pytest.approx(fmean(many), rel=0.06)


def launched_ids(tokens, recorded=()):
    matrices, _ = random_experts(PROBLEM, torch.Generator().manual_seed(0))
    weights, seen = RowMajorWeights(matrices, torch.device("cpu")), []
    launcher = SimpleNamespace(launch=lambda call, _: seen.append(call.ids))
    inputs = LayerTrialInputs(PROBLEM, weights, tokens, lambda *_: launcher, recorded)
    trial = inputs.trial(LOOP, LOOP)
    for draw in trial.draws:
        draw()
    return trial, seen


@pytest.mark.parametrize(("tokens", "draws"), [(4, 8), (256, 4), (2048, 1)])
def test_a_layers_trial_launches_each_draw_and_says_so(tokens, draws):
    trial, seen = launched_ids(tokens)
    assert len({ids.numpy().tobytes() for ids in seen}) == draws
    assert trial.routing.endswith(f"mean of {draws}") == (draws > 1)
    assert trial.bytes_moved == fmean(PROBLEM.work(*count_local(ids, 32))[1] for ids in seen)


def test_several_recorded_batches_are_replayed_but_no_dummy(tmp_path):
    def line(active):
        counts = {f"expert_{index}": int(index < active) for index in range(128)}
        return {"format": 1, "num_experts": 128, "top_k": 8, "tokens": 4, **counts}

    write_csv(tmp_path / "counts.csv", [line(n) for n in (1, 1, 9, 10, 11, 12, 13, 30)])
    trial, seen = launched_ids(4, ExpertCounts([tmp_path]).usual(128, 8, 4))
    assert [count_local(ids, 32)[1] for ids in seen] == [9, 10, 11, 12]
    assert trial.routing == "recorded mean of 4"
