"""The epilogue warps' role: they empty one accumulator while the MMA warp fills the other."""

from dataclasses import dataclass

import cutlass
from cutlass import Constexpr, Float32, Int32, const_expr, cute

from moe_gemm.backends.cutedsl.kernels import cluster, ptx
from moe_gemm.backends.cutedsl.kernels.ring import PipelineState, initial_state
from moe_gemm.backends.cutedsl.kernels.scheduler import Work, next_work, receive_work
from moe_gemm.backends.cutedsl.kernels.specs import WARP, Fc1Args, Fc2Args, GemmArgs
from moe_gemm.backends.cutedsl.kernels.split_k import is_last_split_at, reduce_splits
from moe_gemm.backends.sm100.kernels import epilogues, tcgen05
from moe_gemm.backends.sm100.kernels.mainloop import accumulator
from moe_gemm.backends.sm100.kernels.schedule import run_tiles, tile_of
from moe_gemm.backends.sm100.kernels.shared import Shared
from moe_gemm.backends.sm100.kernels.spec import BATCH, EPILOGUE_WARPS, TURNED_ROW_BYTES, Sm100Spec
from moe_gemm.formats.geometry import STRIP

Rows = epilogues.HiddenRow | epilogues.OutputRows


def turn(acc: list[Float32], staging: Int32) -> list[Float32]:
    """Transposes from a weight row per lane to a token per lane, as unswapped tiles have it."""
    lane = cute.arch.lane_idx()
    cute.arch.sync_warp()
    for token, value in enumerate(acc):
        ptx.store(staging + token * TURNED_ROW_BYTES + lane * 4, value)
    cute.arch.sync_warp()
    row = staging + lane * TURNED_ROW_BYTES
    return [value for at in range(0, STRIP, 4) for value in ptx.load(row + at * 4, 4, Float32)]


@dataclass(frozen=True)
class Drain:
    """One epilogue warp. `lanes` is the address of its quarter of tensor memory."""

    spec: Constexpr[Sm100Spec]
    args: GemmArgs
    op_args: Fc1Args | Fc2Args
    shared: Shared
    lanes: Int32
    warp: Int32
    rank: Int32

    @property
    def staging(self) -> Int32:
        """The address of this warp's staging area."""
        return self.shared.staging + self.warp * self.spec.warp_staging_bytes

    def find_rows(self, work: Work, queue_state: PipelineState, first_row: Int32) -> Rows:
        """What the epilogue needs to know of 32 rows."""
        if isinstance(self.op_args, Fc1Args):
            return epilogues.find_hidden_row(self.spec, self.args, self.op_args, work, first_row)
        self.shared.epilogue.wait(queue_state)
        slot = self.shared.queue.slot(queue_state)
        return epilogues.find_output_rows(self.spec, self.args, self.op_args, work, slot, first_row)

    def finish(self, work: Work, rows: Rows, acc: list[Float32], tile_column: Int32) -> None:
        """Runs the epilogue on some of the tile's columns."""
        spec, args, op_args = self.spec, self.args, self.op_args
        column = work.block * spec.n_tile + tile_column
        if isinstance(op_args, Fc1Args):
            assert isinstance(rows, epilogues.HiddenRow)
            epilogues.store_hidden(spec, args, op_args, work, rows, acc, column)
        else:
            assert isinstance(rows, epilogues.OutputRows)
            epilogues.add_to_output(spec, args, op_args, work, rows, acc, column, self.staging)

    def await_acc(self, acc_state: PipelineState) -> Int32:
        """The address of the next accumulator, once it is full."""
        self.shared.acc.full.wait(acc_state)
        tcgen05.fence_after_sync()
        return self.lanes + accumulator(self.spec, acc_state) * self.spec.second_acc_column

    @cute.jit
    def release_acc(self, acc_state: PipelineState) -> None:
        """Lets the MMA warp, which in a pair is the first CTA's, start another tile."""
        tcgen05.fence_before_sync()
        cute.arch.sync_warp()
        with cute.arch.elect_one():
            if const_expr(self.spec.tile_ctas == 2):
                cluster.arrive_in(self.rank & -2, self.shared.acc.empty.address(acc_state))
            else:
                self.shared.acc.empty.arrive(acc_state)

    @cute.jit
    def drain_tile(self, work: Work, rows: Rows, acc_state: PipelineState) -> None:
        """Where accumulators overlap, the common batch goes first, and frees the other one."""
        batches, overlap = self.spec.n_tile // BATCH, self.spec.accs_overlap
        first = accumulator(self.spec, acc_state) - 1 if const_expr(overlap) else Int32(0)
        last_needed = 0 if const_expr(overlap) else batches - 1
        address = self.await_acc(acc_state)
        for index in cutlass.range(batches, unroll=1):
            column = ((first + index) & (batches - 1)) * BATCH
            acc = tcgen05.load_acc(address + column, BATCH)
            if index == last_needed:
                self.release_acc(acc_state)
            self.finish(work, rows, acc, column)

    @cute.jit
    def drain_swapped_tile(
        self, work: Work, rows: Rows, queue_state: PipelineState, acc_state: PipelineState
    ) -> None:
        """A warp's lanes are one strip of weight rows. `rows` are the first 32 tokens'."""
        address = self.await_acc(acc_state)
        self.drain_strip(work, rows, address)
        if const_expr(self.spec.token_tile > WARP):
            if work.rows > WARP:
                self.drain_strip(
                    work, self.find_rows(work, queue_state, Int32(WARP)), address + WARP
                )
        self.release_acc(acc_state)

    def drain_strip(self, work: Work, rows: Rows, address: Int32) -> None:
        """Runs the epilogue on one strip of up to 32 tokens."""
        tokens = tcgen05.load_acc(address, WARP)[: self.spec.token_tile]
        self.finish(work, rows, turn(tokens, self.staging), self.warp * STRIP)

    @cute.jit
    def drain_split(
        self, work: Work, rows: Rows, queue_state: PipelineState, acc_state: PipelineState
    ) -> None:
        """Drains one split of a swapped tile. The split that ends last runs the epilogue."""
        spec, flag = self.spec, is_last_split_at(self.shared.is_last_split, queue_state)
        partial = tcgen05.load_acc(self.await_acc(acc_state), WARP)
        self.release_acc(acc_state)
        acc = cute.make_rmem_tensor((4, spec.token_tile // 4), Float32)
        for token in cutlass.range_constexpr(spec.token_tile):
            acc[token] = partial[token]
        threads = EPILOGUE_WARPS * WARP
        if reduce_splits(spec.is_fc1, self.args, work, acc, flag, threads, work.rows).rows > 0:
            whole = [acc[token] for token in range(spec.token_tile)]
            self.finish(work, rows, turn(whole, self.staging), self.warp * STRIP)

    @cute.jit
    def drain_tiles(self) -> None:
        """Drains every tile that the CTA is given."""
        spec, queue, queue_state, acc_state = (
            self.spec,
            self.shared.queue,
            initial_state(),
            initial_state(),
        )
        work = receive_work(queue, queue_state)
        while work.rows > 0:
            first_row = Int32(0) if const_expr(spec.swapped) else self.warp * WARP
            rows = self.find_rows(work, queue_state, first_row)
            for index in cutlass.range(run_tiles(spec, self.shared, queue_state), unroll=1):
                if const_expr(spec.splits_k):
                    self.drain_split(work, rows, queue_state, acc_state)
                elif const_expr(spec.swapped):
                    self.drain_swapped_tile(
                        tile_of(spec, work, index), rows, queue_state, acc_state
                    )
                else:
                    self.drain_tile(tile_of(spec, work, index), rows, acc_state)
                acc_state = self.shared.acc.after(acc_state)
            if const_expr(spec.is_fc1):
                self.shared.epilogue.arrive_for_warp(queue_state)
            work, queue_state = next_work(queue, queue_state)
