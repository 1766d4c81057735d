"""Calibration on Blackwell kernels that are in service, and faults planted in them."""

import pytest

from tests.ptxsim import flashinfer_cases
from tests.ptxsim.faults import Kind, Leniency
from tests.ptxsim.flashinfer_cases import Variant, compile_variants, run_variant
from tests.ptxsim.planting import (
    READS_EARLY,
    add_to_operand,
    finds,
    remove,
    replace,
    skip_wait_before,
)

pytest.importorskip("cutlass")
pytestmark = pytest.mark.skipif(not flashinfer_cases.is_installed(), reason=flashinfer_cases.NEEDS)
GATHER_1, GATHER_2 = Variant("gather", 1, 128), Variant("gather", 2, 256)
FINALIZE_1, FINALIZE_2 = Variant("finalize", 1, 256), Variant("finalize", 2, 128)
NARROW, MULTICAST = Variant("dense", 1, 16), Variant("dense", 1, 64, groups=2)
TWO_PAIRS, ONE_STEP = Variant("dense", 2, 128, groups=2), Variant("dense", 1, 128, steps=1)
SPLIT_K = Variant("low_latency", 1, 8, groups=2, steps=1)
VARIANTS = [GATHER_1, GATHER_2, FINALIZE_1, FINALIZE_2, NARROW, MULTICAST]
VARIANTS += [TWO_PAIRS, ONE_STEP, SPLIT_K]
SM100_LENIENCIES = [each for each in Leniency if each is not Leniency.LDMATRIX_ENDS_READS]


def run(variant, kernel_folder, edit=str, allowed=tuple(Leniency)):
    kernel = compile_variants(VARIANTS, kernel_folder / "ptxsim")[variant]
    return run_variant(variant, kernel._replace(ptx=edit(kernel.ptx)), 0, allowed)


@pytest.mark.parametrize("variant", VARIANTS, ids=str)
def test_the_kernel_runs_clean_and_gives_the_right_result(variant, kernel_folder):
    error, forms = run(variant, kernel_folder)
    assert error <= (0.001 if variant.op == "gather" else 0.006)
    swizzle = 32 * variant.steps
    assert forms > {
        f"tcgen05.mma: {128 * variant.ctas} x {variant.n_tile}",
        f"tcgen05.mma: swizzle {swizzle}, stride {8 * swizzle}, leading offset 16",
        f"cluster of {variant.cluster_ctas}",
    }


@pytest.mark.slow
@pytest.mark.parametrize("leniency", SM100_LENIENCIES, ids=lambda leniency: leniency.name)
def test_each_leniency_is_needed(leniency, kernel_folder):
    with finds({*READS_EARLY, Kind.PROXY_FENCE}):
        for variant in VARIANTS:
            run(variant, kernel_folder, allowed=set(Leniency) - {leniency})


MMA = "tcgen05.mma"
ONLY_FIRST_PAIR = replace(r"(tcgen05\.commit\S*multicast\S*\s+\[[^]]*\]), %\w+", r"\1, 3")
WRONG_OPERAND = {Kind.WRONG_RESULT, *READS_EARLY}
PLANTED = {
    "more bytes expected": (
        FINALIZE_2,
        add_to_operand("mbarrier.arrive.expect_tx", 2, 16),
        Kind.DEADLOCK,
    ),
    "64-byte swizzle": (FINALIZE_1, add_to_operand(MMA, 1, 1 << 62, 64), Kind.WRONG_RESULT),
    "the scales of B for A": (FINALIZE_1, add_to_operand(MMA, 4, 16), Kind.WRONG_RESULT),
    "scales in a column that nothing wrote": (
        FINALIZE_2,
        add_to_operand(MMA, 5, 64),
        Kind.UNINITIALISED,
    ),
    "scales in an odd column": (NARROW, add_to_operand(MMA, 5, 1), Kind.MISALIGNED),
    "an unknown descriptor bit": (GATHER_1, add_to_operand(MMA, 3, 1 << 2), Kind.UNSUPPORTED),
    "an illegal shape": (GATHER_2, add_to_operand(MMA, 3, -1 << 17), Kind.ILLEGAL),
    "another warp's lanes": (
        GATHER_1,
        add_to_operand("tcgen05.ld", 1, 32 << 16),
        Kind.OUT_OF_BOUNDS,
    ),
    "no wait for the accumulator": (FINALIZE_1, skip_wait_before("tcgen05.ld"), READS_EARLY),
    "no wait for the loads": (FINALIZE_1, remove("tcgen05.wait::ld"), Kind.RACE),
    "no wait for the stores": (GATHER_1, remove("cp.async.bulk.wait_group"), Kind.RACE),
    "no epilogue barrier": (GATHER_2, remove("bar.sync 2"), Kind.RACE),
    "no cluster barrier": (FINALIZE_2, remove("barrier.cluster"), Kind.RACE),
    "no fence after the inits": (GATHER_2, remove("fence.mbarrier_init"), Kind.RACE),
    "no fence before the store": (GATHER_1, remove("fence.proxy.async"), Kind.PROXY_FENCE),
    "no fence before the reduction": (FINALIZE_2, remove("fence.proxy.async"), Kind.PROXY_FENCE),
    "a commit to one pair of two": (TWO_PAIRS, ONLY_FIRST_PAIR, {Kind.DEADLOCK, Kind.RACE}),
    "a stride of two steps": (ONE_STEP, add_to_operand(MMA, 2, 16 << 32, 64), WRONG_OPERAND),
    "no wait for st.async": (SPLIT_K, skip_wait_before("ld.local"), READS_EARLY),
    "no deallocation": (FINALIZE_1, remove("tcgen05.dealloc"), Kind.ILLEGAL),
}


@pytest.mark.parametrize("name", PLANTED)
def test_a_planted_fault_is_found(name, kernel_folder):
    variant, edit, kind = PLANTED[name]
    with finds(kind):
        run(variant, kernel_folder, edit)
