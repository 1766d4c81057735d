"""Our Blackwell kernels: they must run clean and meet W4A4's bounds, until a fault is planted."""

from dataclasses import replace
from typing import NamedTuple

import pytest
import torch

import autotune
from moe_gemm import GeGLU, ReLU2, SwiGLU
from moe_gemm.backends.cutedsl import pipeline
from moe_gemm.backends.cutedsl.kernels.specs import FC2_TICKET, TILE_COUNT
from moe_gemm.backends.sm100.tactics import TILINGS, Sm100Tactic
from moe_gemm.formats.geometry import cdiv
from moe_gemm.jit.cache import KernelCache
from moe_gemm.verify import cases, worker
from tests.ptxsim import layer, planting
from tests.ptxsim.faults import Kind
from tests.ptxsim.layer_case import EXPERT_OFFSET, LayerCase
from tests.ptxsim.machine import Machine
from tests.ptxsim.planting import READS_EARLY, add_to_operand, finds, remove, skip_wait_before
from tests.ptxsim.ptx_cache import compile_ptx

pytest.importorskip("cutlass")
# No tile divides these sizes, and the last stage of each K is short.
SMALL = LayerCase(0, 24, 336, 272, experts=3, top_k=2, arch="sm_100", precision="w4a4")
FC1, FC2 = 1, 2


class Run(NamedTuple):
    case: LayerCase
    token_tile: int
    fc1_n: int = 128
    fc2_n: int = 128
    cluster_n: int = 1

    @property
    def tactics(self):
        fc2 = Sm100Tactic(self.fc2_n, self.token_tile, self.cluster_n)
        return Sm100Tactic(self.fc1_n, self.token_tile), fc2

    def varied(self, **change):
        return self._replace(case=replace(self.case, **change))


DECODE = Run(SMALL, 16)
ONE_CTA = Run(SMALL, 128, 256, 128, 2)
PAIR = Run(SMALL, 256, 128, 256, 2)
RUNS = {
    "t16": DECODE,
    "t64, ordered, GeGLU, biases": Run(SMALL, 64).varied(
        seed=1, tokens=70, hidden=208, deterministic=True, activation=GeGLU(), biased=True
    ),
    "t128, two tiles of one expert": ONE_CTA.varied(seed=2, tokens=130, intermediate=144),
    "t128, float16, ReLU2, biases": Run(SMALL, 128, 128, 256).varied(
        seed=3, dtype="float16", activation=ReLU2(), biased=True
    ),
    "t256, clusters of four": PAIR.varied(seed=4, tokens=150, hidden=528, intermediate=80),
    "t256, NVFP4 input, an idle second CTA, a clamp": Run(SMALL, 256, 256, 128).varied(
        seed=5, tokens=3, intermediate=144, quantized_x=True, activation=SwiGLU(1.0, 1.702, 1.0)
    ),
}


def kernels():
    return [spec for run in RUNS.values() for spec in layer.kernels(run.case, run.tactics)]


@pytest.fixture(scope="module")
def cache(kernel_folder):
    """Compiles in one batch, to start the compiler only once."""
    compile_ptx(kernels(), "sm_100", kernel_folder / "ptxsim")
    return kernel_folder / "ptxsim"


def execute(case, tactics, cache, kernel=FC1, edit=str):
    """On as few SMs as a cluster needs, so that each has several tiles and its rings go round."""
    specs = layer.kernels(case, tactics)
    ptx = compile_ptx(specs, case.arch, cache)
    ptx[specs[kernel]] = edit(ptx[specs[kernel]])
    machine = Machine(case.seed, max(2, layer.least_sm_count(case, tactics)))
    return layer.run_layer(case, tactics, ptx, machine), machine.forms


def rows_per_expert(case):
    local = case.inputs[1].flatten() - EXPERT_OFFSET
    return [int((local == expert).sum()) for expert in range(case.experts)]


def test_the_runs_cover_every_layout_and_the_edges():
    assert {run.token_tile for run in RUNS.values()} == {layout.token_tile for layout in TILINGS}
    for token_tile in (16, 64, 128, 256):
        runs = [run for run in RUNS.values() if run.token_tile == token_tile]
        counts = [count for run in runs for count in rows_per_expert(run.case)]
        assert min(counts) == 0 and max(counts) > min(token_tile, 128)
    assert all(sum(rows_per_expert(r.case)) < r.case.inputs[1].numel() for r in RUNS.values())


@pytest.mark.every_compiler
@pytest.mark.parametrize("name", RUNS)
def test_the_layer_runs_clean_and_meets_its_bounds(name, cache):
    run = RUNS[name]
    assert 0 < execute(run.case, run.tactics, cache)[0] <= 0.006


def test_several_sorting_ctas_and_fc2_in_slabs(cache, monkeypatch):
    run = ONE_CTA.varied(hidden=1104, intermediate=48, experts=2)
    monkeypatch.setattr(pipeline, "ROUTES_PER_SORT_CTA", 30)
    monkeypatch.setattr(pipeline, "SLAB_BYTES", 2 * run.case.tokens * 512)
    assert pipeline._slab_blocks(run.case.problem, 256, run.case.tokens) == 2
    assert 0 < execute(run.case, run.tactics, cache)[0] <= 0.006


def test_with_a_short_k_one_ticket_covers_several_tiles(cache):
    case, machine = replace(SMALL, tokens=4, hidden=848, intermediate=48), Machine(0, 2)
    ptx = compile_ptx(layer.kernels(case, DECODE.tactics), case.arch, cache)
    assert 0 < layer.run_layer(case, DECODE.tactics, ptx, machine) <= 0.006
    counters = next(region for region in machine.memory._regions if region.name == "counters")
    token_tiles, tickets = counters.data.view("i4")[[TILE_COUNT // 4, FC2_TICKET // 4]]
    # Each SM draws one more, to learn that the work has run out.
    assert 0 < tickets - machine.sm_count <= token_tiles * cdiv(case.hidden, 128) / 3


def test_with_no_local_route_the_output_is_zero(cache):
    case = replace(SMALL, tokens=2)
    case.inputs[1].fill_(-1)
    assert execute(case, PAIR.tactics, cache)[0] == 0


@pytest.mark.slow
@pytest.mark.parametrize("arch", ["sm_100", "sm_103"])
@pytest.mark.parametrize("index", range(len(layer.all_tactics(SMALL))))
def test_every_tactic_with_several_tiles_per_cta(arch, index, cache):
    case = replace(SMALL, seed=index, tokens=300, hidden=592, arch=arch)
    assert max(rows_per_expert(case)) > 256
    assert 0 < execute(case, layer.all_tactics(case)[index], cache)[0] <= 0.006


MMA, BULK_LOAD = "tcgen05.mma", "cp.async.bulk.shared"
EXPECT, REMOTE_ARRIVAL = "mbarrier.arrive.expect_tx", "mbarrier.arrive.relaxed.cluster"
PAIR_FENCE = "fence.proxy.async::generic"
PLANTED = {
    "more bytes expected": (DECODE, FC1, add_to_operand(EXPECT, 2, 16), Kind.DEADLOCK),
    "fewer bytes copied": (ONE_CTA, FC1, add_to_operand(BULK_LOAD, 2, -16), Kind.DEADLOCK),
    "64-byte swizzle": (DECODE, FC2, add_to_operand(MMA, 1, 1 << 62, 64), Kind.WRONG_RESULT),
    "the weights' scales for the tokens": (
        DECODE,
        FC2,
        add_to_operand(MMA, 5, 16),
        Kind.WRONG_RESULT,
    ),
    "scales of unwritten rows": (DECODE, FC1, add_to_operand(MMA, 5, 2), Kind.UNINITIALISED),
    "scales beyond the allocation": (DECODE, FC1, add_to_operand(MMA, 5, 64), Kind.OUT_OF_BOUNDS),
    "no wait for a full stage": (DECODE, FC1, skip_wait_before("tcgen05.cp"), READS_EARLY),
    "no wait for an empty stage": (ONE_CTA, FC1, skip_wait_before("cp.async.cg"), Kind.RACE),
    "no wait for the accumulator": (ONE_CTA, FC1, skip_wait_before("tcgen05.ld"), READS_EARLY),
    "no wait for the overlapping columns": (
        ONE_CTA,
        FC1,
        skip_wait_before("tcgen05.cp", back=2),
        Kind.RACE,
    ),
    "no wait for the loads": (ONE_CTA, FC1, remove("tcgen05.wait::ld"), Kind.RACE),
    "no wait for the quantiser": (DECODE, FC1, remove("griddepcontrol.wait"), READS_EARLY),
    "no word from the second CTA": (PAIR, FC1, remove(REMOTE_ARRIVAL), Kind.DEADLOCK),
    "an arrival at the scope of its own CTA": (
        PAIR,
        FC1,
        planting.replace(r"arrive\.relaxed\.cluster", "arrive"),
        Kind.RACE,
    ),
    "the second CTA releases nothing": (PAIR, FC1, remove(f"{PAIR_FENCE}.release"), Kind.RACE),
    "the first acquires for no proxy": (
        PAIR,
        FC1,
        remove(f"{PAIR_FENCE}.acquire"),
        Kind.PROXY_FENCE,
    ),
    "no fence after the gather": (DECODE, FC1, remove("fence.proxy.async"), Kind.PROXY_FENCE),
    "no tensor fence after a wait": (DECODE, FC1, remove("tcgen05.fence::after"), Kind.RACE),
    "no tensor fence before an arrival": (DECODE, FC1, remove("tcgen05.fence::before"), Kind.RACE),
    "nothing acquired from other CTAs": (
        PAIR,
        FC2,
        remove("fence.acquire.sync_restrict"),
        READS_EARLY,
    ),
    "no barrier": (DECODE, FC1, remove("bar.sync"), READS_EARLY),
    "no cluster barrier": (PAIR, FC1, remove("barrier.cluster"), READS_EARLY),
    "no warp barriers": (DECODE, FC1, remove("bar.warp.sync"), READS_EARLY),
    "no release": (PAIR, FC1, planting.replace(r"red\.release", "red.relaxed"), Kind.RACE),
    "no fence after FC1": (DECODE, FC2, remove("fence.proxy.async"), Kind.PROXY_FENCE),
    "no deallocation": (DECODE, FC1, remove("tcgen05.dealloc"), Kind.ILLEGAL),
}


@pytest.mark.parametrize("name", PLANTED)
def test_a_planted_fault_is_found(name, cache):
    run, kernel, edit, kind = PLANTED[name]
    # As small as still takes each ring round.
    case = run.case if run is ONE_CTA else replace(run.case, tokens=4, intermediate=48)
    with finds(kind):
        execute(case, run.tactics, cache, kernel, edit)


def test_the_check_at_first_use_passes_these_kernels_and_no_spoilt_one(cache, monkeypatch):
    def launch(built, call, _):
        ptx = compile_ptx(built._kernels.values(), "sm_100", cache)
        ptx[built.fc2] = edit(ptx[built.fc2])
        layer.simulate(built, call, ptx, Machine(0, 2))

    monkeypatch.setattr(pipeline.CutePipeline, "launch", launch)
    monkeypatch.setattr(KernelCache, "load", lambda _, specs: specs)
    monkeypatch.setattr(autotune.Device, "of", lambda _: autotune.Device("sm_100", "checker", 2))
    monkeypatch.setattr(worker, "TOKEN_COUNTS", (2,))
    case = cases.Case(replace(SMALL, hidden=80, intermediate=48).problem, *DECODE.tactics)
    (trial,) = worker.Bench(torch.device("cpu"), KernelCache(cache, "sm_100")).trials(case)
    edit = str
    assert 0 < trial.check() <= 0.006
    edit = add_to_operand(MMA, 3, 1 << 13)  # negates the product
    with pytest.raises(autotune.MismatchError):
        trial.check()
