"""The verifier's worker with failures planted in it, on a GPU or with no kernels at all."""

import json
import os
import signal
import sys
import time
from functools import partial
from pathlib import Path

import torch

from autotune import MismatchError, Trial
from moe_gemm.verify import rounds, worker

PLAN = "PLANTED_WORKER"


def plant(monkeypatch, failures, log, on_gpu=False):
    """`failures` maps `start`, or an op and a tactic's name, to what goes wrong there."""
    monkeypatch.setattr(rounds, "WORKER", f"{__name__}:serve")
    monkeypatch.setenv(PLAN, json.dumps([failures, str(log), on_gpu]))


def fail(how):
    if how == "wrong":
        raise MismatchError("relative error 0.5, above 0.006")
    if how == "raise":
        raise RuntimeError("CUDA error: an illegal instruction was encountered\nand some advice")
    if how == "memory":
        raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2 GiB")
    if how == "crash":
        print("last words", file=sys.stderr, flush=True)
        os._exit(3)
    if how == "killed":
        os.kill(os.getpid(), signal.SIGKILL)
    if how == "hang":
        time.sleep(600)


def failure_of(failures, case):
    """A name may end in the only dtype, or the only intermediate size, at which it fails."""
    ends = ("", *(getattr(case.problem, field, "") for field in ("dtype", "intermediate")))
    keys = [f"{op} {name}{end}" for op, name in case.names for end in ends]
    return next((failures[key] for key in keys if key in failures), None)


class NoKernels:
    def __init__(self, failures, log):
        self.failures, self.log = failures, log

    def trials(self, case):
        def check():
            how = failure_of(self.failures, case)
            if how == "hang":
                self.log.with_suffix(".hanging").touch()
            fail(how)
            return 0.002

        return [Trial(run=check, check=check)]

    def forget(self):
        pass


class SpoiltKernels(worker.Bench):
    """FC2 is left out, follows a null pointer, or waits for more than FC1 will ever do."""

    def __init__(self, failures, device_index, cache):
        super().__init__(torch.device("cuda", device_index), cache)
        self.failures, self.how = failures, None

    def trials(self, case):
        self.how = failure_of(self.failures, case)
        return super().trials(case)

    def _build(self, *arguments):
        pipeline = super()._build(*arguments)
        if self.how:
            kernels = pipeline._kernels
            kernels["fc2"] = partial(spoil, self.how, pipeline.fc2, kernels["fc2"])
        return pipeline


def spoil(how, spec, kernel, gemm, own, *rest):
    gemm, own = (kind(*values) for kind, values in zip(spec.arguments, (gemm, own), strict=True))
    if how == "crash":
        gemm = gemm._replace(global_scales=0)
    if how == "hang":
        own = own._replace(fc1_blocks=1 << 30)
    if how != "wrong":
        kernel(tuple(gemm), tuple(own), *rest)


def make_bench(device_index, cache):
    failures, log, on_gpu = json.loads(os.environ[PLAN])
    log = Path(log)
    with log.open("a") as file:
        print(os.getpid(), file=file)
    print("Libraries print things.", flush=True)
    fail(failures.get("start"))
    if len(log.read_text().split()) > 1:
        fail(failures.get("restart"))
    return SpoiltKernels(failures, device_index, cache) if on_gpu else NoKernels(failures, log)


def serve(pipe):
    worker.serve(pipe, make_bench)
