"""Ops whose keys say how each candidate behaves, to test the commands and their workers."""

import csv
import itertools
import os
import signal
import time
from dataclasses import dataclass

import torch

import autotune
from tests.support.toy import fake_timer

CPU = autotune.Device.of(torch.device("cpu"))


@dataclass(frozen=True)
class Step:
    """Such as `b50`, which takes 50 us, or `crash`. A capital makes it the other backend's."""

    name: str

    @property
    def backend(self):
        return "other" if self.name[0].isupper() else "own"

    def __str__(self):
        return self.name


def _misbehave(name, call):
    if name == "crash" or (name == "late" and call > 3):
        os._exit(3)
    if name == "killed":
        os.kill(os.getpid(), signal.SIGKILL)
    if name == "hang":
        time.sleep(600)
    if name == "raise":
        raise RuntimeError("illegal address")
    if name == "hungry":
        raise torch.OutOfMemoryError
    if name == "greedy":
        torch.empty(1 << 60, dtype=torch.uint8, device="cpu")
    if name == "vast":
        bytearray(1 << 60)


class Scripted(autotune.Runner):
    op, build = "scripted", "r1"

    def __init__(self, script="a100 b50", *, n=2688, tokens=8, device=CPU):
        super().__init__(device, tokens)
        self.script, self.n = script, n

    def identity(self):
        return {"script": self.script, "n": self.n}

    def candidates(self):
        return [*map(Step, self.script.split()), Step("unfit")]

    def rejection(self, tactic):
        return "it needs a bias" if tactic.name == "unfit" else None

    def trial(self, tactic):
        calls = itertools.count()

        def run():
            _misbehave(tactic.name, next(calls))
            return float(tactic.name[1:]) if tactic.name[1:].isdigit() else 1.0

        def check():
            run()
            if tactic.name == "wrong":
                raise autotune.MismatchError("half the columns are missing")
            return 0.0

        return autotune.Trial(run=run, check=check, routing="even")


class Whole(Scripted):
    """Each tactic has a part, whose `n` is the tactic's number."""

    op = "whole"

    def __init__(self, script, tuner, **options):
        super().__init__("a1 b2", **options)
        self.part_script, self.tuner = script, tuner

    def identity(self):
        return {"script": self.part_script, "n": self.n}

    def parts(self, tactic):
        return [Scripted(self.part_script, n=int(tactic.name[1:]), tokens=self.tokens)]

    def trial(self, tactic):
        (part,) = self.parts(tactic)
        inner = part.trial(self.tuner.choose(part).tactic)
        return autotune.Trial(run=lambda: inner.run() / part.n, check=inner.check)


class Scripts(autotune.Catalog):
    timer = staticmethod(fake_timer(float))

    def rebuild(self, key, tuner):
        options = {"n": key.integer("n"), "tokens": key.integer("tokens"), "device": key.device}
        if key.text("op", ("scripted", "whole")) == "whole":
            return Whole(key.text("script"), tuner, **options)
        return Scripted(key.text("script"), **options)


def command(*arguments):
    return autotune.main(Scripts(), [str(argument) for argument in arguments])


def write_csv(path, records):
    with path.open("w", newline="") as file:
        writer = csv.DictWriter(file, list({name: 0 for record in records for name in record}))
        writer.writeheader()
        writer.writerows(records)
    return path


def read_csv(path):
    return list(csv.DictReader(path.read_text().splitlines()))


def shape(runner=None, **cells):
    return {"format": 1, **(runner or Scripted()).key.fields, **cells}


def row(runner=None, **cells):
    results = {"backend": "own", "tactic": "b50", "us": 50, "default_us": 100, "build": "r1"}
    return shape(runner, **{**results, **cells})
