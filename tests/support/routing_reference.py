"""Routing, a token at a time in Python floats. It shares no code with the product."""

import math

import torch


def ranked(among, *values):
    """By each of the values in turn, NaN first and then falling; the lower index wins a tie."""

    def place(index):
        return [(0, 0) if math.isnan(each[index]) else (1, -each[index]) for each in values], index

    return sorted(among, key=place)


def scores_of(scoring, logits):
    if scoring == "sigmoid":
        return [(1 + math.tanh(logit / 2)) / 2 for logit in logits]
    if scoring == "sqrtsoftplus":
        return [math.sqrt(x if x > 700 else math.log1p(math.exp(x))) for x in logits]
    largest = logits[ranked(range(len(logits)), logits)[0]]
    powers = [math.exp(logit - largest) for logit in logits]
    return [power / sum(powers) for power in powers]


def route_token(rule, top_k, logits, selection_bias):
    candidates = range(len(logits))
    keys = scores = scores_of(rule.scoring, logits)
    if selection_bias is not None:
        keys = [score + bias for score, bias in zip(scores, selection_bias, strict=True)]
    if rule.groups > 1:
        size = len(logits) // rule.groups
        groups = [candidates[first : first + size] for first in candidates[::size]]
        counted = 1 if rule.scoring == "softmax" and selection_bias is None else 2
        sums = [sum(keys[expert] for expert in ranked(group, keys)[:counted]) for group in groups]
        largest = [logits[ranked(group, logits)[0]] for group in groups]
        kept = ranked(range(rule.groups), sums, largest)[: rule.top_groups]
        candidates = [expert for group in kept for expert in groups[group]]
    ids = ranked(candidates, keys, logits)[:top_k]
    total = sum(scores[expert] for expert in ids) + 1e-20 if rule.renormalize else 1
    return ids, [scores[expert] / total * rule.scale for expert in ids]


def route(rule, top_k, logits, bias=None, selection_bias=None):
    rows = (logits.double() + (0 if bias is None else bias.double())).tolist()
    offsets = None if selection_bias is None else selection_bias.tolist()
    ids, weights = zip(*(route_token(rule, top_k, row, offsets) for row in rows), strict=True)
    return (
        torch.tensor(ids, dtype=torch.int32, device=logits.device),
        torch.tensor(weights, dtype=torch.float64, device=logits.device),
    )


def assert_routes_match(actual, expected):
    assert (actual[0].dtype, actual[1].dtype) == (torch.int32, torch.float32)
    assert actual[0].tolist() == expected[0].tolist()
    torch.testing.assert_close(
        actual[1].double(), expected[1], rtol=1e-5, atol=1e-12, equal_nan=True
    )


def hard_logits(experts, seed=0):
    """Five random rows; then ties, both zeros, NaN of either sign, and infinities."""
    logits = 2 * torch.randn(17, experts, generator=torch.Generator().manual_seed(seed))
    # Sigmoids of x and -x add up to one, which would tie groups to within rounding.
    logits[5:7] = logits[5:7].abs().round()
    logits[7] = -3.0
    logits[8] = 0.0
    logits[8, ::2] = -0.0
    logits[9] = torch.nan
    logits[10, experts - 1] = torch.nan
    logits[11, 1::3] = -torch.nan
    logits[12] = -torch.inf
    logits[13, :-1] = -torch.inf
    logits[14, experts // 2] = torch.inf
    logits[15] = -logits[15].abs() - 1
    logits[16, -1] = 200.0
    return logits


def saturated_logits(experts):
    """In each row, float32 scores of the last expert and of others are equal. Its logit is not."""
    logits = torch.zeros(3, experts)
    logits[0, 1], logits[0, -1] = 18.0, 25.0
    logits[1], logits[1, -1] = 30.0, 31.0
    logits[2], logits[2, -1] = -300.0, -250.0
    return logits


def biases(experts, seed=0):
    """For the logits and for the selection. The second makes some scores negative."""
    bias, selection = torch.randn(2, experts, generator=torch.Generator().manual_seed(seed + 100))
    return bias, 0.2 * selection - 0.5
