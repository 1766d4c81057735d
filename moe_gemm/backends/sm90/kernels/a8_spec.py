"""What wgmma adds to the persistent GEMM on 8-bit activations."""

from dataclasses import dataclass
from typing import ClassVar, NamedTuple

from typing_extensions import override

from moe_gemm.backends.cutedsl.kernels.arch import SM90, Arch
from moe_gemm.backends.cutedsl.kernels.decoders.specs import HALF_K
from moe_gemm.backends.cutedsl.kernels.persistent.a8.spec import A8Spec
from moe_gemm.formats.geometry import CHUNK_ROW_BYTES, FP8_CHUNK_K


class Batch(NamedTuple):
    """Wgmmas that are started together. Its chunk counts from the start of a pass."""

    chunk: int
    unit: int
    half: int
    starts_interval: bool
    ends_interval: bool


@dataclass(frozen=True)
class Sm90A8Spec(A8Spec):
    """One FC1 or FC2 kernel on the FP8 tensor cores.

    Attributes:
        sum_k: The promotion interval: the K that the tensor cores sum before float32 takes over.
    """

    sum_k: int = FP8_CHUNK_K

    arch: ClassVar[Arch] = SM90
    mainloop_module: ClassVar[str] = f"{__package__}.a8_mainloop"

    @property
    @override
    def name(self) -> str:
        return f"{super().name}_s{self.sum_k}"

    @property
    @override
    def pass_chunks(self) -> int:
        return max(self.sum_k // FP8_CHUNK_K, 1)

    @property
    def held_stages(self) -> int:
        """A warp with several units goes over an interval's stages once for each."""
        return self.pass_chunks if self.warp_units > 1 else 1

    @property
    def batch_halves(self) -> int:
        """Weights that need no decoding are started a whole interval at a time."""
        return 1 if self.decoder.folding else self.sum_k // HALF_K

    @property
    def read_ahead(self) -> int:
        """How many batches before its turn a batch is read from shared memory."""
        return 2 if self.decoder.folding else 1

    @property
    def pass_batches(self) -> list[Batch]:
        """The batches of one iteration of the main loop, in order."""
        length, step = self.sum_k // HALF_K, self.batch_halves
        return [
            Batch((first + at) // 2, unit, (first + at) % 2, at == 0, at + step == length)
            for first in range(0, 2 * self.pass_chunks, length)
            for unit in range(self.warp_units)
            for at in range(0, length, step)
        ]

    def batch(self, index: int) -> Batch:
        """The batch with an index that may lie in a later iteration."""
        passes, index = divmod(index, len(self.pass_batches))
        batch = self.pass_batches[index]
        return batch._replace(chunk=batch.chunk + passes * self.pass_chunks)

    def chunks_of(self, batches: int) -> int:
        """How many chunks the first so many batches of a pass reach into."""
        return 1 + max(self.batch(index).chunk for index in range(batches))

    @property
    @override
    def accumulators(self) -> int:
        """A math thread holds the totals, and one unit's wgmma accumulators."""
        return (self.warp_units + 1) * self.token_tile // 2

    @property
    @override
    def gather_pieces(self) -> int:
        """Beside so many accumulators, the gather has no room for an address in every row group."""
        return 1 if self.token_tile <= 128 else 2

    @property
    @override
    def gather_prefetch_bytes(self) -> int:
        """Under wide tiles L2 is too busy to gain by fetching ahead."""
        return super().gather_prefetch_bytes if self.token_tile < 128 else CHUNK_ROW_BYTES

    @property
    @override
    def register_split(self) -> tuple[int, int] | None:
        if self.accumulators <= 96:
            return None
        if self.accumulators <= 144:
            return 208, 88
        # The gather holds two registers for every row group.
        return (224, 56) if self.is_fc1 else (232, 40)
