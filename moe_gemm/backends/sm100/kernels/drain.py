"""The epilogue warps' role: they empty one accumulator while the MMA warp fills the other."""

from dataclasses import dataclass

import cutlass
from cutlass import Constexpr, Float32, Int32, const_expr, cute

from moe_gemm.backends.cutedsl.kernels import cluster, ptx
from moe_gemm.backends.cutedsl.kernels.parts import join_parts, verdict_at
from moe_gemm.backends.cutedsl.kernels.ring import Cursor, first_cursor
from moe_gemm.backends.cutedsl.kernels.scheduler import Work, next_work, receive_work
from moe_gemm.backends.cutedsl.kernels.specs import WARP, Fc1Args, Fc2Args, GemmArgs
from moe_gemm.backends.sm100.kernels import epilogues, tcgen05
from moe_gemm.backends.sm100.kernels.mainloop import accumulator
from moe_gemm.backends.sm100.kernels.schedule import run_tiles, tile_of
from moe_gemm.backends.sm100.kernels.shared import Shared
from moe_gemm.backends.sm100.kernels.spec import BATCH, EPILOGUE_WARPS, TURNED_ROW_BYTES, Sm100Spec
from moe_gemm.formats.geometry import STRIP

Rows = epilogues.HiddenRow | epilogues.OutputRows


def turn(sums: list[Float32], staging: Int32) -> list[Float32]:
    """From a weight row per lane to a token per lane, as tiles that are not swapped have it."""
    lane = cute.arch.lane_idx()
    cute.arch.sync_warp()
    for token, value in enumerate(sums):
        ptx.store(staging + token * TURNED_ROW_BYTES + lane * 4, value)
    cute.arch.sync_warp()
    row = staging + lane * TURNED_ROW_BYTES
    return [value for at in range(0, STRIP, 4) for value in ptx.load(row + at * 4, 4, Float32)]


@dataclass(frozen=True)
class Drain:
    """One epilogue warp. `lanes` is the address of its quarter of tensor memory."""

    spec: Constexpr[Sm100Spec]
    args: GemmArgs
    own: Fc1Args | Fc2Args
    shared: Shared
    lanes: Int32
    warp: Int32
    rank: Int32

    @property
    def staging(self) -> Int32:
        """This warp's."""
        return self.shared.staging + self.warp * self.spec.warp_staging_bytes

    def find_rows(self, work: Work, place: Cursor, first_row: Int32) -> Rows:
        """What the epilogue needs to know of 32 rows."""
        if isinstance(self.own, Fc1Args):
            return epilogues.find_hidden_row(self.spec, self.args, self.own, work, first_row)
        self.shared.epilogue.wait(place)
        slot = self.shared.queue.slot(place)
        return epilogues.find_output_rows(self.spec, self.args, self.own, work, slot, first_row)

    def finish(self, work: Work, rows: Rows, sums: list[Float32], tile_column: Int32) -> None:
        """Runs the epilogue on some of the tile's columns."""
        spec, args, own = self.spec, self.args, self.own
        column = work.block * spec.n_tile + tile_column
        if isinstance(own, Fc1Args):
            assert isinstance(rows, epilogues.HiddenRow)
            epilogues.store_hidden(spec, args, own, work, rows, sums, column)
        else:
            assert isinstance(rows, epilogues.OutputRows)
            epilogues.add_to_output(spec, args, own, work, rows, sums, column, self.staging)

    def await_sums(self, lap: Cursor) -> Int32:
        """The address of the next accumulator, once it is full."""
        self.shared.sums.full.wait(lap)
        tcgen05.fence_after_sync()
        return self.lanes + accumulator(self.spec, lap) * self.spec.second_sum_column

    @cute.jit
    def release_sums(self, lap: Cursor) -> None:
        """Lets the MMA warp, which in a pair is the first CTA's, start another tile."""
        tcgen05.fence_before_sync()
        cute.arch.sync_warp()
        with cute.arch.elect_one():
            if const_expr(self.spec.tile_ctas == 2):
                cluster.arrive_in(self.rank & -2, self.shared.sums.empty.address(lap))
            else:
                self.shared.sums.empty.arrive(lap)

    @cute.jit
    def drain_tile(self, work: Work, rows: Rows, lap: Cursor) -> None:
        """Where accumulators overlap, the common batch goes first, and frees the other one."""
        batches, overlap = self.spec.n_tile // BATCH, self.spec.sums_overlap
        first = accumulator(self.spec, lap) - 1 if const_expr(overlap) else Int32(0)
        last_needed = 0 if const_expr(overlap) else batches - 1
        address = self.await_sums(lap)
        for index in cutlass.range(batches, unroll=1):
            column = ((first + index) & (batches - 1)) * BATCH
            sums = tcgen05.load_sums(address + column, BATCH)
            if index == last_needed:
                self.release_sums(lap)
            self.finish(work, rows, sums, column)

    @cute.jit
    def drain_swapped_tile(self, work: Work, rows: Rows, place: Cursor, lap: Cursor) -> None:
        """A warp's lanes are one strip of weight rows. `rows` are the first 32 tokens'."""
        address = self.await_sums(lap)
        self.drain_strip(work, rows, address)
        if const_expr(self.spec.token_tile > WARP):
            if work.rows > WARP:
                self.drain_strip(work, self.find_rows(work, place, Int32(WARP)), address + WARP)
        self.release_sums(lap)

    def drain_strip(self, work: Work, rows: Rows, address: Int32) -> None:
        """Of up to 32 tokens."""
        tokens = tcgen05.load_sums(address, WARP)[: self.spec.token_tile]
        self.finish(work, rows, turn(tokens, self.staging), self.warp * STRIP)

    @cute.jit
    def drain_part(self, work: Work, rows: Rows, place: Cursor, lap: Cursor) -> None:
        """Of a swapped tile whose K may be split. The part that ends last runs the epilogue."""
        spec, verdict = self.spec, verdict_at(self.shared.verdicts, place)
        own = tcgen05.load_sums(self.await_sums(lap), WARP)
        self.release_sums(lap)
        sums = cute.make_rmem_tensor((4, spec.token_tile // 4), Float32)
        for token in cutlass.range_constexpr(spec.token_tile):
            sums[token] = own[token]
        threads = EPILOGUE_WARPS * WARP
        if join_parts(spec.is_fc1, self.args, work, sums, verdict, threads, work.rows).rows > 0:
            whole = [sums[token] for token in range(spec.token_tile)]
            self.finish(work, rows, turn(whole, self.staging), self.warp * STRIP)

    @cute.jit
    def drain_tiles(self) -> None:
        """The whole role."""
        spec, queue, place, lap = self.spec, self.shared.queue, first_cursor(), first_cursor()
        work = receive_work(queue, place)
        while work.rows > 0:
            first_row = Int32(0) if const_expr(spec.swapped) else self.warp * WARP
            rows = self.find_rows(work, place, first_row)
            for index in cutlass.range(run_tiles(spec, self.shared, place), unroll=1):
                if const_expr(spec.splits_k):
                    self.drain_part(work, rows, place, lap)
                elif const_expr(spec.swapped):
                    self.drain_swapped_tile(tile_of(spec, work, index), rows, place, lap)
                else:
                    self.drain_tile(tile_of(spec, work, index), rows, lap)
                lap = self.shared.sums.after(lap)
            if const_expr(spec.is_fc1):
                self.shared.epilogue.arrive_for_warp(place)
            work, place = next_work(queue, place)
