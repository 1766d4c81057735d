"""Sums each token's weighted rows in slot order, in float32."""

import cutlass
from cuda.bindings.driver import CUstream
from cutlass import Constexpr, Float32, Int32, Int64, Uint32, cute

from moe_gemm.backends.cutedsl.kernels import ptx
from moe_gemm.backends.cutedsl.kernels.specs import UNTOUCHED, CombineArgs, CombineSpec

COLUMNS = CombineSpec.columns_per_thread
LOADS_IN_FLIGHT = 8


def add_slots(
    args: CombineArgs, token: Int32, column: Int32, first_slot: Int32, acc: cute.Tensor
) -> None:
    """Adds the next few slots of a token. One that is not local adds zero."""
    route_rows = args.route_rows + Int64(token * args.top_k + first_slot) * 4
    rows = [
        ptx.load_if(first_slot + i < args.top_k, route_rows + 4 * i, [Int32(-1)])[0]
        for i in range(LOADS_IN_FLIGHT)
    ]
    zeros = [Uint32(0)] * (COLUMNS // 2)
    pieces = [
        ptx.load_if(row >= 0, args.rows + (Int64(row) * args.width + column) * 2, zeros)
        for row in rows
    ]
    for piece in pieces:
        values = (value for word in piece for value in ptx.unpack_pair(word, "bfloat16"))
        for index, value in enumerate(values):
            acc[index] += value


@cute.kernel
def combine(spec: Constexpr[CombineSpec], args: CombineArgs, ctas_per_token: Int32) -> None:
    """Each thread sums a few columns of one token."""
    ptx.keep_parameters(args)
    cta = cute.arch.block_idx()[0]
    token = Int32(Uint32(cta) // Uint32(ctas_per_token))
    column = ((cta - token * ctas_per_token) * spec.threads + cute.arch.thread_idx()[0]) * COLUMNS
    cute.arch.griddepcontrol_wait()
    if column < args.width:
        first_row = ptx.load(args.route_rows + Int64(token * args.top_k) * 4)[0]
        acc = cute.make_rmem_tensor(COLUMNS, Float32)
        acc.fill(0.0)
        for slot in cutlass.range(0, args.top_k, LOADS_IN_FLIGHT, unroll=1):
            add_slots(args, token, column, slot, acc)
        words = [ptx.pack_pair(acc[i], acc[i + 1], spec.dtype) for i in range(0, COLUMNS, 2)]
        target = args.out + (Int64(token) * args.width + column) * 2
        ptx.store_if(first_row != UNTOUCHED, target, *words)


@cute.jit
def launch(spec: Constexpr[CombineSpec], values: tuple, grid: Int32, stream: CUstream) -> None:
    """The grid is a whole number of CTAs per token."""
    args = CombineArgs(*values)
    combine(spec, args, grid // args.tokens).launch(
        grid=(grid, 1, 1), block=(spec.threads, 1, 1), stream=stream, use_pdl=True
    )
