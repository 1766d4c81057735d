"""A cached autotuner for any op: describe the op as a `Runner`, and ask a `Tuner` to choose."""

from autotune.keys import Device, bucket
from autotune.runner import MismatchError, Runner, Tactic, Trial, check_close
from autotune.state import is_tuning, stats, tuning
from autotune.tuner import Choice, Tuner

__all__ = [
    "Choice",
    "Device",
    "MismatchError",
    "Runner",
    "Tactic",
    "Trial",
    "Tuner",
    "bucket",
    "check_close",
    "is_tuning",
    "stats",
    "tuning",
]
