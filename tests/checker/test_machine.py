"""Small hand-written kernels, with answers worked out from the PTX manual."""

import numpy as np
import pytest
import torch

from tests.ptxsim.faults import Kind
from tests.ptxsim.formats import from_float, to_float
from tests.ptxsim.launch import KernelLaunch, TensorMap
from tests.ptxsim.machine import Machine
from tests.ptxsim.planting import READS_EARLY, finds
from tests.support import reference

# The body finds its thread in %r0 and shared memory at %r1, and leaves a word of output in %r2.
KERNEL = """
.version 9.4
.target sm_100a
.address_size 64
.extern .shared .align 1024 .b8 shared[];
.visible .entry kernel(.param .u64 out, .param .u64 scratch)
{{
.reg .pred %p<4>; .reg .b16 %rs<4>; .reg .b32 %r<8>; .reg .b64 %rd<4>;
ld.param.b64 %rd0, [out]; ld.param.b64 %rd1, [scratch];
mov.u32 %r0, %tid.x; mov.b32 %r1, shared; mov.b32 %r2, 0;
{body}
mad.wide.u32 %rd0, %r0, 4, %rd0;
st.global.b32 [%rd0], %r2;
ret;
}}
"""
LANES = np.arange(32)


def run(body, threads=32, seed=0):
    machine = Machine(seed, sm_count=1)
    out, scratch = machine.memory.output("out", 4 * threads), machine.memory.scratch("scratch", 64)
    ptx = KERNEL.format(body=body)
    machine.run([KernelLaunch("kernel", ptx, [out, scratch], (1, 1, 1), threads, 1024)])
    return machine.memory.result(out).view(np.uint32)


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("div.s32 %r2, -7, 2;", -3),
        ("rem.s32 %r2, -7, 2;", -1),
        ("abs.s32 %r2, -7;", 7),
        ("mul.hi.s32 %r2, -2, 0x7FFFFFFF;", -1),
        ("shr.s32 %r2, -8, 40;", -1),
        ("shl.b32 %r2, 1, 32;", 0),
        ("shf.r.wrap.b32 %r2, 0x10, 0x3, 36;", 0x30000001),
        ("shf.l.clamp.b32 %r2, 0x10, 0x3, 36;", 0x10),
        ("prmt.b32 %r2, 0x83020100, 0x07060504, 0xB741;", 0xFF070401),
        ("bfe.u32 %r2, 0xABCD, 4, 8;", 0xBC),
        ("bfi.b32 %r2, 0x712, 0xABCD, 4, 8;", 0xA12D),
        ("popc.b32 %r2, 0xF1;", 5),
        ("lop3.b32 %r2, 0xF0, 0xCC, 0xAA, 0x96;", 0x96),
        ("cvt.s32.s8 %r2, 0x80;", -128),
        ("cvt.rn.f32.s32 %r2, -2;", 0xC0000000),
        ("fma.rn.f32 %r2, 0f40000000, 0f40400000, 0f3F800000;", 0x40E00000),
        ("div.rn.f32 %r2, 0f40C00000, 0f40000000;", 0x40400000),
        ("mul.ftz.f32 %r2, 0f00000001, 0f4B000000;", 0),
        ("max.f32 %r2, 0f7FC00000, 0f3F800000;", 0x3F800000),
        ("min.xorsign.abs.f32 %r2, 0fC0400000, 0f40000000;", 0xC0000000),
        ("setp.ltu.f32 %p0, 0f7FC00000, 0f00000000; selp.b32 %r2, 1, 2, %p0;", 1),
        ("setp.ne.f32 %p0, 0f7FC00000, 0f00000000; selp.b32 %r2, 1, 2, %p0;", 2),
        ("cvt.rn.f16x2.e2m1x2 %r2, 0xF1;", 0xC6003800),
        ("shfl.sync.bfly.b32 %r2, %r0, 5, 31, -1;", LANES ^ 5),
        ("shfl.sync.down.b32 %r2, %r0, 2, 31, -1;", np.where(LANES < 30, LANES + 2, LANES)),
        ("shfl.sync.idx.b32 %r2, %r0, 1, 0x181F, -1;", LANES // 8 * 8 + 1),
        ("redux.sync.max.u32 %r2, %r0, -1;", 31),
        ("setp.lt.u32 %p0, %r0, 3; vote.sync.ballot.b32 %r2, %p0, -1;", 7),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_instruction_gives_the_manuals_answer(body, expected):
    assert (run(body) == np.asarray(expected) % (1 << 32)).all()


@pytest.mark.parametrize(("kind", "grid"), [("e2m1", reference.E2M1), ("e4m3", reference.E4M3)])
def test_small_floats_round_to_even_and_saturate(kind, grid):
    points = torch.tensor(grid)
    values = torch.cat([points, (points[1:] + points[:-1]) / 2, points * 1.03, points + 1000])
    expected = reference.nearest_even(values.double(), grid).numpy()
    for sign in (1, -1):
        assert (to_float(from_float(sign * values.numpy(), kind), kind) == sign * expected).all()


GARBAGE = "ld.global.b32 %r3, [%rd1];"


@pytest.mark.parametrize(
    "body",
    [
        GARBAGE + "setp.eq.b32 %p0, %r0, 99; selp.b32 %r2, %r3, 0, %p0;",
        GARBAGE + "setp.eq.b32 %p0, %r3, 0; setp.eq.b32 %p1, %r0, 99; and.pred %p0, %p0, %p1;"
        "@%p0 ret;",
        GARBAGE + "cvt.rn.bf16x2.f32 %r4, %r3, 0f00000000; and.b32 %r2, %r4, 0xFFFF;",
        GARBAGE + "cvt.rn.bf16x2.f32 %r4, 0f00000000, %r3; shr.u32 %r2, %r4, 16;",
        "add.s32 %r3, %r1, %r0; st.shared.b8 [%r3], 0; bar.sync 0; ld.shared.b32 %r2, [%r1];",
    ],
)
def test_unused_garbage_and_neighbouring_bytes_are_no_fault(body):
    assert not run(body, threads=64).any()


def test_lanes_meet_again_after_a_block_that_lies_beyond_the_join():
    body = """
    setp.eq.b32 %p0, %r0, 0; @%p0 bra RARE;
    JOIN: bar.warp.sync -1; ld.shared.b32 %r2, [%r1]; bra DONE;
    RARE: st.shared.b32 [%r1], 7; bra JOIN;
    DONE:
    """
    assert (run(body) == 7).all()


def test_the_seed_decides_the_schedule():
    body = "setp.eq.b32 %p0, %r0, 0; @%p0 st.shared.b32 [%r1], 0; bar.sync 0;"
    body += "atom.shared.add.u32 %r2, [%r1], 1;"
    first, again, other = (run(body, 128, seed).tolist() for seed in (0, 0, 1))
    assert first == again != other
    assert sorted(first) == list(range(128))


FIRST_WRITES = "setp.eq.b32 %p0, %r0, 0; @%p0 st.shared.b32 [%r1], 1;"


@pytest.mark.parametrize(
    ("body", "kind"),
    [
        ("ld.global.b32 %r3, [%rd1+64];", Kind.OUT_OF_BOUNDS),
        ("ld.global.b32 %r3, [%rd1+-4];", Kind.OUT_OF_BOUNDS),
        ("ld.shared.b32 %r3, [%r1+1024];", Kind.OUT_OF_BOUNDS),
        ("ld.global.v2.b32 {%r3, %r4}, [%rd1+4];", Kind.MISALIGNED),
        (GARBAGE + "add.s32 %r2, %r3, 1;", Kind.UNINITIALISED),
        (GARBAGE + "setp.eq.b32 %p0, %r3, 0; @%p0 ret;", Kind.UNINITIALISED),
        (GARBAGE + "ld.shared.b32 %r4, [%r3];", Kind.UNINITIALISED),
        (GARBAGE + "and.b32 %r2, %r3, 1;", Kind.UNINITIALISED),
        ("mov.b32 %r2, %r7;", Kind.UNINITIALISED),
        ("ret;", Kind.UNINITIALISED),
        (FIRST_WRITES + "ld.shared.b32 %r3, [%r1];", Kind.RACE),
        (FIRST_WRITES + "bar.warp.sync -1; ld.shared.b32 %r3, [%r1];", Kind.RACE),
        ("ld.shared.b32 %r3, [%r1]; bar.warp.sync -1;" + FIRST_WRITES, Kind.RACE),
        ("setp.lt.u32 %p0, %r0, 2; @%p0 st.shared.b32 [%r1], %r0;", Kind.RACE),
        ("bar.sync 1, 96;", Kind.DEADLOCK),
        ("AGAIN: bra AGAIN;", Kind.DEADLOCK),
        ("brev.b32 %r2, %r0;", Kind.UNSUPPORTED),
        ("add.sat.s32 %r2, %r0, 1;", Kind.UNSUPPORTED),
        ("add.s32 %r2, %r0, 1, 2;", Kind.UNSUPPORTED),
        ("mov.u32 %r2, %clock;", Kind.UNSUPPORTED),
        (".local .b32 spill;", Kind.UNSUPPORTED),
    ],
)
def test_a_fault_is_found_under_any_schedule(body, kind):
    for seed in range(1 if kind == Kind.DEADLOCK else 4):
        with finds(kind):
            run(body, 64, seed)


COPY = """
setp.eq.b32 %p0, %r0, 0; @%p0 st.global.b32 [%rd1], 9; bar.sync 0;
mad.lo.s32 %r3, %r0, 4, %r1;
cp.async.ca.shared.global [%r3], [%rd1], 4; cp.async.commit_group;
cp.async.wait_group {pending}; ld.shared.b32 %r2, [%r3];
"""


def test_a_copy_may_be_read_only_once_its_group_is_waited_for():
    assert (run(COPY.format(pending=0)) == 9).all()
    with finds(Kind.RACE):
        run(COPY.format(pending=1))


def test_a_launch_follows_all_earlier_ones_unless_it_is_programmatic():
    def run_three(middle, *, programmatic):
        machine = Machine(seed=0, sm_count=1)
        scratch = machine.memory.scratch("scratch", 4)
        early = "griddepcontrol.launch_dependents;"
        bodies = [early + "st.global.b32 [%rd1], 9;", middle + early, "ld.global.b32 %r2, [%rd1];"]
        outs = [machine.memory.output("out", 128) for _ in bodies]
        options = {"grid": (1, 1, 1), "threads": 32, "programmatic": programmatic}
        machine.run(
            [
                KernelLaunch("kernel", KERNEL.format(body=body), [out, scratch], **options)
                for body, out in zip(bodies, outs, strict=True)
            ]
        )
        return machine.memory.result(outs[2]).view(np.uint32)

    assert (run_three("", programmatic=False) == 9).all()
    assert (run_three("griddepcontrol.wait;", programmatic=True) == 9).all()
    with finds(READS_EARLY):
        run_three("", programmatic=True)


def test_a_tensor_map_must_be_aligned():
    with finds(Kind.MISALIGNED):
        TensorMap(1024, 8, (64, 8), (72,), (64, 8))
