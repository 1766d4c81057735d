"""What each rank runs for `test_parallel.py`. torchrun starts it, with a folder for the results."""

import sys
import traceback
import warnings
from contextlib import redirect_stderr, redirect_stdout
from datetime import timedelta
from functools import partial
from io import StringIO
from itertools import accumulate, product
from pathlib import Path
from unittest import mock

import pytest
import torch
from torch import distributed

import autotune
from bench_moe import cli as bench
from moe_gemm import FusedMoE, NVFP4Tensor
from moe_gemm.backends.torch.moe import Loop
from moe_gemm.modules.parallel import ParallelMoE
from tests.support import reference
from tests.support.block_case import DEEPSEEK, RandomBlock
from tests.support.cases import Random, assert_all, uniform, uniform_inputs

RANKS = 4
MODES = ("DEP", "TEP", "DTP", "TTP")
TOKEN_COUNTS = {"even": (3, 3, 3, 3), "uneven": (5, 0, 17, 1), "one": (0, 0, 0, 1), "no": (0,) * 4}
EXPERT_EDGES, CHANNEL_EDGES = (0, 3, 5, 7, 8), (0, 48, 80, 112, 128)
SMALL = "--hidden_size 64 --intermediate_size 80 --num_experts 18 --top_k 4 --iters 1 -q"


def sliced(matrix, rows=slice(None), first=0, end=None):
    end = end or matrix.shape[2]
    return NVFP4Tensor(
        matrix.codes[:, rows, first // 2 : end // 2],
        matrix.block_scales[:, rows, first // 16 : end // 16],
        matrix.global_scale,
    )


def own_share(case, mode):
    rank, (gate, up, down) = distributed.get_rank(), case.matrices
    if mode.endswith("EP"):
        first, end = EXPERT_EDGES[rank : rank + 2]
        return FusedMoE(*(w[first:end] for w in case.matrices), num_experts=8, expert_offset=first)
    first, end = CHANNEL_EDGES[rank : rank + 2]
    rows = slice(first, end)
    return FusedMoE(sliced(gate, rows), sliced(up, rows), sliced(down, first=first, end=end))


def own_tokens(mode, counts):
    if mode.startswith("T"):
        return slice(None), [sum(counts)] * RANKS
    rank, edges = distributed.get_rank(), [0, *accumulate(counts)]
    return slice(edges[rank], edges[rank + 1]), counts


def matches_one_process(mode, counts):
    case = Random("cpu")
    layer = own_share(case, mode)
    whole, (own, told), seen = ParallelMoE(layer, mode), own_tokens(mode, counts), []
    layer.register_forward_pre_hook(lambda _, inputs: seen.append(len(inputs[0])))
    for dtype, told_counts in ((torch.bfloat16, None), (torch.float16, told)):
        x, ids, weights = case.inputs(sum(counts), 3, dtype)
        ids = ids.long()
        ids[1::4, 0], ids[2::4, 1], weights[1::4, 0] = -1, 1 << 32, torch.nan
        out = whole(x[own], ids[own], weights[own], token_counts=told_counts)
        assert (out.shape, out.dtype) == (x[own].shape, dtype)
        reference.assert_matches(out, case.layer()(x, ids, weights)[own].double())
        reference.assert_matches(out, case.expected((x, ids, weights))[own])
    assert seen == [sum(counts)] * (2 if any(counts) else 0), "the layer must see no padding"


def the_block_matches(mode):
    case, counts = RandomBlock("cpu", DEEPSEEK, "dense"), TOKEN_COUNTS["uneven"]
    block = case.block(ParallelMoE(own_share(case.routed, mode), mode))
    x, (own, told) = case.tokens(sum(counts)), own_tokens(mode, counts)
    for options in ({}, {"token_counts": told}):
        reference.assert_matches(block(x[own], **options), case.expected(x)[own])


def a_group_may_be_some_of_the_ranks():
    groups = [distributed.new_group(ranks) for ranks in ([0, 2], [1, 3])]
    rank = distributed.get_rank()
    # Each rank holds the whole layer, so a pair gives twice its answer.
    whole = ParallelMoE(uniform("cpu"), "DTP", groups[rank % 2])
    assert_all(whole(*uniform_inputs("cpu", 1 + rank)), 108)
    with pytest.raises(ValueError, match="group must hold this process"):
        ParallelMoE(uniform("cpu"), "DTP", groups[1 - rank % 2])


def one_rank_tunes_while_the_others_do_not():
    case = RandomBlock("cpu", DEEPSEEK)
    whole = ParallelMoE(uniform("cpu"), "TTP")
    if distributed.get_rank() == 1:
        with autotune.tuning(), mock.patch.object(whole.layer._executor, "warmup") as warmup:
            case.block(whole).warmup(64)
        warmup.assert_called_once_with(64, 2, torch.bfloat16)
    assert_all(whole(*uniform_inputs("cpu")), 216)


def shares_that_do_not_add_up_are_refused():
    share = own_share(Random("cpu"), "DEP")
    for layer, mode, message in (
        (uniform("cpu"), "DEP", r"on exactly one rank, but the ranks hold 0\.\.7, 0\.\.7"),
        (share, "TTP", r"on every rank, but the ranks hold 0\.\.2, 3\.\.4"),
        (share, "TEP" if distributed.get_rank() else "DEP", "mode must be the same"),
    ):
        with pytest.raises(ValueError, match=message):
            ParallelMoE(layer, mode)


def one_ranks_mistake_is_an_error_on_all():
    whole, (x, ids, weights) = ParallelMoE(uniform("cpu"), "DTP"), uniform_inputs("cpu")
    is_wrong = distributed.get_rank() == 2
    for wrong, message in (
        ((x[:, :64], ids, weights), "x must have shape" if is_wrong else "rank 2 was called"),
        ((x, ids[:, :1], weights[:, :1]), r"width of topk_ids must be the same.*\[2, 2, 1, 2\]"),
        ((x.half(), ids, weights), "dtype must be the same"),
    ):
        with pytest.raises(ValueError, match=message):
            whole(*(wrong if is_wrong else (x, ids, weights)))
    for counts in ([1, 1, 1], [2] * 4, torch.ones(4)):
        with pytest.raises((TypeError, ValueError), match="token_counts must"):
            whole(x, ids, weights, token_counts=counts)
    assert_all(whole(x, ids, weights), 216)


def the_benchmark_notices_a_wrong_combine():
    combine, errors = ParallelMoE._combine, StringIO()
    with (
        mock.patch.object(ParallelMoE, "_combine", lambda *a, **k: 1.02 * combine(*a, **k)),
        redirect_stderr(errors),
    ):
        assert bench.main(f"{SMALL} --num_tokens 8".split()) == 1
    assert "wrong result" in errors.getvalue()


def one_ranks_wrong_cell_costs_no_other():
    launch, printed = Loop.launch, StringIO()

    def launch_wrongly(self, call, device_index):
        is_hit = (distributed.get_rank(), len(call.ids)) == (2, 8)
        launch(self, call._replace(weights=call.weights * (1 + is_hit)), device_index)

    with mock.patch.object(Loop, "launch", launch_wrongly), redirect_stdout(printed):
        assert bench.main(f"{SMALL} --num_tokens 8 12".split()) == 1
    first_words = [line.split()[0] for line in printed.getvalue().splitlines() if line]
    assert [word for word in first_words if word.isdigit()] == ["12"] * (
        distributed.get_rank() == 0
    )


CHECKS = {
    **{
        f"{mode} with {name} tokens": partial(matches_one_process, mode, counts)
        for mode, (name, counts) in product(MODES, TOKEN_COUNTS.items())
    },
    **{f"the block under {mode}": partial(the_block_matches, mode) for mode in MODES},
    **{
        check.__name__: check
        for check in (
            a_group_may_be_some_of_the_ranks,
            one_rank_tunes_while_the_others_do_not,
            shares_that_do_not_add_up_are_refused,
            one_ranks_mistake_is_an_error_on_all,
            the_benchmark_notices_a_wrong_combine,
            one_ranks_wrong_cell_costs_no_other,
        )
    },
}


def run_benchmark(folder, mode, flags):
    printed = StringIO()
    with redirect_stdout(printed):
        flags = f"{flags} --parallel_mode {mode} --num_tokens 3 22 -o {folder}/{mode}.json"
        assert bench.main(flags.split()) == 0
    with (folder / f"{mode}.txt").open("a") as file:
        file.write(printed.getvalue())


def main(folder):
    warnings.simplefilter("error", UserWarning)
    # First as a user runs it, making and ending its own group.
    run_benchmark(folder, "DEP", "--model deepseek_r1 --block --iters 1 -q")
    process = bench.processes.this_process()
    distributed.init_process_group(
        "gloo", f"file://{folder}/store", timedelta(seconds=120), RANKS, process.rank
    )
    for mode in MODES[1:]:
        run_benchmark(folder, mode, SMALL + (" --precision w4a4" if mode == "DTP" else ""))
    for name, check in CHECKS.items():
        verdict = folder / f"{name}.{process.rank}"
        try:
            check()
        except BaseException:
            verdict.write_text(traceback.format_exc())
            raise
        verdict.write_text("passed")
    distributed.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
