"""Scores each token's experts, picks the best groups and the top k, and weighs them.

A warp takes one token. Scores are ranked as integer keys, which gives NaN and the experts that
are out of the running a place in the order, and lets one `redux` find the warp's best. Scores
saturate, so of equal ones the larger logit wins.
"""

import math
from collections.abc import Callable
from functools import partial, reduce

import cutlass
from cuda.bindings.driver import CUstream
from cutlass import Boolean, Constexpr, Float32, Int32, Int64, Uint32, cute

from moe_gemm.backends.cutedsl.kernels import ptx
from moe_gemm.backends.cutedsl.kernels.route_spec import RouteArgs, RouteSpec
from moe_gemm.backends.cutedsl.kernels.specs import WARP

LOG2_E = math.log2(math.e)
LEAST_SUM = 1e-20
NAN_KEY = (1 << 31) - 1
EXCLUDED = -NAN_KEY
"""Below the key of minus infinity."""
NOBODY = NAN_KEY
"""In place of an expert, above all of them."""
ATANH_TERMS = 7
"""Of its series. Up to a third, the next is below float32's rounding."""
Score = Callable[[Float32], Float32]


def pick(condition: Boolean, first: Int32 | Float32, second: Int32 | Float32) -> Int32 | Float32:
    """`first if condition else second`, with no branch."""
    return ptx.asm("selp.b32 $0, $1, $2, $3;", [first, second, condition], [type(first)])[0]


def key_of(score: Float32) -> Int32:
    """An integer in the order of the scores. Both zeros are equal, and NaN is the largest."""
    bits = score.bitcast(Int32)
    magnitude = bits & NAN_KEY
    return pick(magnitude > 0x7F800000, Int32(NAN_KEY), pick(bits < 0, -magnitude, magnitude))


def value_of(key: Int32) -> Float32:
    """The inverse of `key_of`."""
    return pick(key < 0, Int32(-(1 << 31)) - key, key).bitcast(Float32)


def exp(value: Float32) -> Float32:
    """The exponential, accurate to about 22 bits."""
    return ptx.asm("ex2.approx.ftz.f32 $0, $1;", [value * LOG2_E], [Float32])[0]


def sigmoid(value: Float32) -> Float32:
    """The sigmoid, accurate to about 22 bits."""
    return cute.arch.rcp_approx(exp(-value) + 1.0)


def larger(first: Float32, second: Float32) -> Float32:
    """Returns the larger value, or NaN if either is NaN."""
    return cute.arch.fmax(first, second, nan=True)


def warp_sum(value: Float32) -> Float32:
    """The same bits in every lane."""
    for step in range(5):
        value += cute.arch.shuffle_sync_bfly(value, 1 << step)
    return value


def warp_largest(keys: list[Int32]) -> Int32:
    """Returns the largest of all lanes' keys."""
    return cute.arch.warp_redux_sync(reduce(cutlass.max, keys), "max")


def sqrt_softplus(value: Float32) -> Float32:
    """Accurate to about 21 bits. `lg2` would lose a small e in 1 + e, so this uses atanh."""
    power = exp(-larger(value, -value))
    ratio, series = power * cute.arch.rcp_approx(power + 2.0), Float32(0.0)
    for term in reversed(range(ATANH_TERMS)):
        series = series * (ratio * ratio) + 2 / (2 * term + 1)
    softplus = larger(value, Float32(0.0)) + ratio * series
    return ptx.asm("sqrt.approx.ftz.f32 $0, $1;", [softplus], [Float32])[0]


def share_of(largest: Float32, factor: Float32, logit: Float32) -> Float32:
    """One term of a softmax."""
    return exp(logit - largest) * factor


def softmax_over(logits: list[Float32]) -> Score:
    """Takes this lane's logits, and sums over the warp's."""
    largest = value_of(warp_largest([key_of(logit) for logit in logits]))
    total = warp_sum(sum(exp(logit - largest) for logit in logits))
    return partial(share_of, largest, cute.arch.rcp_approx(total))


SCORINGS: dict[str, Callable[[list[Float32]], Score]] = {
    "softmax": softmax_over,
    "sigmoid": lambda _: sigmoid,
    "sqrtsoftplus": lambda _: sqrt_softplus,
}
"""From this lane's logits to the function that scores any of the token's."""


def load_entry(vector: Int64, expert: Int32, otherwise: float = 0.0) -> Float32:
    """An expert's value, if there is such a vector and such an expert."""
    wanted = (expert != NOBODY) & (vector != 0)
    return ptx.load_if(wanted, vector + Int64(expert) * 4, [Float32(otherwise)])[0]


def load_logit(args: RouteArgs, row: Int64, expert: Int32) -> Float32:
    """Loads a logit and adds its bias. An expert that does not exist gets minus infinity."""
    return load_entry(row, expert, -math.inf) + load_entry(args.bias, expert)


def own_experts(spec: RouteSpec) -> list[Int32]:
    """This lane's, in rising order. All are of one group."""
    lane = Uint32(cute.arch.lane_idx())
    group, first = Int32(lane // spec.group_lanes), Int32(lane % spec.group_lanes)
    places = [first + index * spec.group_lanes for index in range(spec.lane_experts)]
    return [
        pick(
            (group < spec.groups) & (place < spec.group_size),
            group * spec.group_size + place,
            Int32(NOBODY),
        )
        for place in places
    ]


def group_score(spec: RouteSpec, scores: list[Float32]) -> Float32:
    """The sum of the two best scores in this lane's group."""
    best = second = Float32(-math.inf)
    for score in scores:
        best, second = larger(best, score), larger(second, cute.arch.fmin(best, score))
    for step in range(spec.group_lanes.bit_length() - 1):
        rival, its_second = (cute.arch.shuffle_sync_bfly(v, 1 << step) for v in (best, second))
        second = larger(larger(second, its_second), cute.arch.fmin(best, rival))
        best = larger(best, rival)
    return best + second


def group_keys(
    spec: RouteSpec, args: RouteArgs, scores: list[Float32], logits: list[Float32]
) -> tuple[Int32, Int32]:
    """Returns the sort keys of the score of this lane's group, and of its largest logit."""
    largest = reduce(cutlass.max, [key_of(logit) for logit in logits])
    for step in range(spec.group_lanes.bit_length() - 1):
        largest = cutlass.max(largest, cute.arch.shuffle_sync_bfly(largest, 1 << step))
    key = key_of(group_score(spec, scores))
    if spec.scoring == "softmax":
        key = pick(args.selection_bias != 0, key, largest)
    return key, largest


def groups_ahead(spec: RouteSpec, key: Int32, tiebreak: Int32) -> Int32:
    """How many groups beat this lane's. If both keys are equal, the lower group does."""
    lane, ahead = cute.arch.lane_idx(), Int32(0)
    for group in range(spec.groups):
        first_lane = group * spec.group_lanes
        rival, its_tiebreak = (cute.arch.shuffle_sync(k, first_lane) for k in (key, tiebreak))
        is_lower = lane >= first_lane + spec.group_lanes
        wins_tie = (its_tiebreak > tiebreak) | ((its_tiebreak == tiebreak) & is_lower)
        ahead += pick((rival > key) | ((rival == key) & wins_tie), Int32(1), Int32(0))
    return ahead


def ranking_keys(
    spec: RouteSpec, args: RouteArgs, experts: list[Int32], logits: list[Float32], score: Score
) -> cute.Tensor:
    """What this lane's experts are chosen by. With no selection bias, that is their logits."""
    scores = [
        pick(
            expert != NOBODY,
            score(logit) + load_entry(args.selection_bias, expert),
            Float32(-math.inf),
        )
        for expert, logit in zip(experts, logits, strict=True)
    ]
    is_kept = Boolean(True)
    if spec.groups > 1:
        is_kept = groups_ahead(spec, *group_keys(spec, args, scores, logits)) < args.top_groups
    keys = cute.make_rmem_tensor(len(experts), Int32)
    for index, expert in enumerate(experts):
        key = key_of(pick(args.selection_bias != 0, scores[index], logits[index]))
        keys[index] = pick(is_kept & (expert != NOBODY), key, Int32(EXCLUDED))
    return keys


def take_best(keys: cute.Tensor, tiebreaks: list[Int32], experts: list[Int32]) -> Int32:
    """Excludes and returns the warp's best expert. If both keys are equal, that is the lowest."""
    own = [keys[index] for index in range(len(experts))]
    best = warp_largest(own)
    finalists = [
        pick(key == best, tiebreak, Int32(EXCLUDED))
        for key, tiebreak in zip(own, tiebreaks, strict=True)
    ]
    best, lowest = warp_largest(finalists), Int32(NOBODY)
    for key, expert in zip(finalists[::-1], experts[::-1], strict=True):
        lowest = pick(key == best, expert, lowest)
    winner = cute.arch.warp_redux_sync(lowest, "min")
    for index, expert in enumerate(experts):
        keys[index] = pick(expert == winner, Int32(EXCLUDED), own[index])
    return winner


def weight_of(args: RouteArgs, score: Float32) -> Float32:
    """Turns the score of this lane's slot into its weight. A lane with no slot gets zero."""
    total = pick(args.renormalize != 0, warp_sum(score) + LEAST_SUM, Float32(1.0))
    return score * cute.arch.rcp_approx(total) * args.scale


@cute.jit
def route_token(spec: Constexpr[RouteSpec], args: RouteArgs, token: Int32) -> None:
    """Lane s ends up with the token's slot s."""
    lane, row = cute.arch.lane_idx(), args.logits + Int64(token) * (4 * spec.experts)
    experts = own_experts(spec)
    logits = [load_logit(args, row, expert) for expert in experts]
    score, tiebreaks = SCORINGS[spec.scoring](logits), [key_of(logit) for logit in logits]
    keys = ranking_keys(spec, args, experts, logits, score)
    chosen = Int32(NOBODY)
    for slot in cutlass.range(args.top_k, unroll=1):
        chosen = pick(lane == slot, take_best(keys, tiebreaks, experts), chosen)
    weight = weight_of(args, score(load_logit(args, row, chosen)))
    offset = (Int64(token) * args.top_k + lane) * 4
    ptx.store_if(lane < args.top_k, args.ids + offset, chosen)
    ptx.store_if(lane < args.top_k, args.weights + offset, weight)


@cute.kernel
def route(spec: Constexpr[RouteSpec], args: RouteArgs) -> None:
    """Each warp routes one token."""
    cute.arch.griddepcontrol_launch_dependents()
    warp = cute.arch.make_warp_uniform(cute.arch.thread_idx()[0] // WARP)
    token = cute.arch.block_idx()[0] * spec.tokens_per_cta + warp
    cute.arch.griddepcontrol_wait()
    if token < args.tokens:
        route_token(spec, args, token)


@cute.jit
def launch(spec: Constexpr[RouteSpec], values: tuple, grid: Int32, stream: CUstream) -> None:
    """Launches the kernel."""
    route(spec, RouteArgs(*values)).launch(
        grid=(grid, 1, 1), block=(spec.threads, 1, 1), stream=stream, use_pdl=True
    )
