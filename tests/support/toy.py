"""An op with made-up times, to test the tuner on a CPU."""

from dataclasses import dataclass
from pathlib import Path

import torch

import autotune

CARD = autotune.Device("sm_90", "Test Card", 132)
FORMAT_1 = Path(__file__).parents[1] / "samples" / "format1.csv"
"""As version 0.1.0 wrote it for `CARD`, with made-up times."""


@dataclass(frozen=True)
class Toy:
    name: str
    backend = "toy"

    def __str__(self):
        return self.name


class ToyRunner(autotune.Runner):
    op = "toy"

    def __init__(
        self, names="ab", *, tokens=8, device=CARD, build="r1", banned="", wrong="", **fields
    ):
        super().__init__(device, tokens)
        self.names, self.build, self.banned, self.wrong = names, build, banned, wrong
        self.fields = fields

    def identity(self):
        return {"width": 64, "fused": True, **self.fields}

    def candidates(self):
        return [Toy(name) for name in self.names]

    def rejection(self, tactic):
        return "banned" if tactic.name in self.banned else None

    def trial(self, tactic):
        def check():
            out = torch.full((4, 64), torch.nan)
            out[:, : 32 if tactic.name in self.wrong else 64] = 1
            return autotune.check_close(out, torch.ones(4, 64), overall=0.006, per_row=0.02)

        return autotune.Trial(run=lambda: tactic.name, check=check, flops=1e9, routing="even")


def fake_timer(sample):
    """`sample` maps a tactic's name to one time."""
    return lambda trials, rounds: [[sample(trial.run()) for _ in range(rounds)] for trial in trials]


B_WINS = fake_timer({"a": 100.0, "b": 50.0, "c": 70.0}.get)


def tune(path, runner=None, timer=B_WINS, tables=()):
    with autotune.tuning():
        return autotune.Tuner(path, tables, timer=timer).choose(runner or ToyRunner())
