"""Picks a winner so that noise cannot: a later candidate must beat an earlier one clearly."""

import math
from collections.abc import Sequence
from statistics import fmean, median

from autotune.runner import Trial
from autotune.timing import Timer

SCREENING_ROUNDS = 5
FINALIST_WITHIN = 1.15
MIN_FINAL_ROUNDS, MAX_FINAL_ROUNDS = 11, 31
FINAL_BUDGET_US = 200_000
LEAST_SCREENING_ROUNDS, LEAST_FINAL_ROUNDS = 3, 5
LEAST_GAIN = 0.005
STANDARD_ERRORS = 3.5


def is_clearly_slower(times: Sequence[float], rival_times: Sequence[float]) -> bool:
    """Compares round by round, which cancels drift. The extreme rounds are trimmed off."""
    losses = sorted(math.log(own / rival) for own, rival in zip(times, rival_times, strict=True))
    trim = len(losses) // 5
    kept = losses[trim : len(losses) - trim]
    # The standard error of a trimmed mean comes from the winsorised sample (Tukey, McLaughlin).
    winsorised = [min(max(loss, kept[0]), kept[-1]) for loss in losses]
    centre = fmean(winsorised)
    squares = sum((loss - centre) ** 2 for loss in winsorised)
    standard_error = math.sqrt(squares / (len(kept) * (len(kept) - 1)))
    return fmean(kept) > LEAST_GAIN + STANDARD_ERRORS * standard_error


def fewer_for_draws(rounds: int, trial: Trial, least: int = LEAST_FINAL_ROUNDS) -> int:
    """A round over several draws is already a mean of several samples, so fewer rounds will do."""
    return max(rounds // (len(trial.draws) or 1), least)


def pick_winner(trials: Sequence[Trial], timer: Timer) -> tuple[int, float, float]:
    """Takes trials in order of preference, and returns the winner, its time and the first's."""
    screening = fewer_for_draws(SCREENING_ROUNDS, trials[0], LEAST_SCREENING_ROUNDS)
    screened = [median(times) for times in timer(trials, screening)]
    if len(trials) == 1:
        return 0, screened[0], screened[0]
    limit = FINALIST_WITHIN * min(screened)
    finalists = [index for index, us in enumerate(screened) if index == 0 or us <= limit]
    affordable = int(FINAL_BUDGET_US / sum(screened[index] for index in finalists))
    rounds = min(max(affordable, MIN_FINAL_ROUNDS), MAX_FINAL_ROUNDS)
    samples = timer([trials[index] for index in finalists], fewer_for_draws(rounds, trials[0]))
    fastest = min(samples, key=median)
    # A candidate so noisy that nothing is clear of it must still not be slower than the first.
    place = next(
        index
        for index, times in enumerate(samples)
        if median(times) <= median(samples[0]) and not is_clearly_slower(times, fastest)
    )
    return finalists[place], median(samples[place]), median(samples[0])
