"""What is fixed when each Triton kernel is compiled. Importing it does not import Triton."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import ClassVar, NamedTuple

from moe_gemm.backends.triton.kernels import arguments
from moe_gemm.backends.triton.kernels.decoders import FP8, TritonDecoder
from moe_gemm.backends.triton.kernels.toolchain import TritonToolchain
from moe_gemm.jit.spec import Toolchain

VECTOR_BYTES = 16
VECTOR = 8
"""16-bit elements in the widest access."""
MAX_SHARING_SUMS = 128 * 128
"""With more accumulators in a tile, the registers of a CTA leave no room for a second one."""
MAX_SUMS = 256 * 128
"""The most accumulators that fit a CTA's registers."""
QUANTIZE_BLOCK = 2048
SORT_BLOCK, CLEAR_BLOCK, COMBINE_BLOCK, REDUCE_BLOCK = 2048, 16384, 1024, 256
"""The elements that a CTA handles at once."""
_TABLES = dict.fromkeys(
    ("ids", "expert_map", "totals", "slot_count", "row_count", "tiles", "row_routes"), "int32"
)


class DeviceModule(NamedTuple):
    """A constant that stands for a module of this folder, which only the compiler imports."""

    stem: str

    @property
    def path(self) -> str:
        """The module's full name."""
        return f"{__package__}.{self.stem}"


@dataclass(frozen=True)
class TritonSpec:
    """A `KernelSpec` that Triton compiles. The loaded kernel is a `launch.TritonKernel`.

    Attributes:
        name: Tells the kernel from all others of its architecture.
        module: The module that holds it.
        function: It takes the fields of the one named tuple in `arguments`, then `constants`.
        arguments: That named tuple.
        pointees: The dtype behind each pointer.
        multiples: What arguments are promised to be multiples of. Wide accesses depend on it.
        constants: The function's compile-time arguments.
        warps: Per CTA.
        stages: Those of the loops' software pipelines.
        max_registers: Per thread, or None for as many as the compiler likes.
        compile_effort: Relative to other kernels.
    """

    name: str
    module: str
    function: str
    arguments: tuple[type, ...]
    pointees: Mapping[str, str] = field(hash=False)
    multiples: Mapping[str, int] = field(hash=False)
    constants: Mapping[str, object] = field(hash=False)
    warps: int = 4
    stages: int = 1
    max_registers: int | None = None
    compile_effort: float = 0.5

    toolchain: ClassVar[Toolchain] = TritonToolchain()


@dataclass(frozen=True)
class TritonLoop:
    """A GEMM's main loop: weight rows, token rows and K per stage, and how many stages."""

    decoder: TritonDecoder
    mma: str
    n_tile: int
    token_tile: int
    stage_k: int
    stages: int

    def __str__(self) -> str:
        return f"n{self.n_tile}_t{self.token_tile}_k{self.stage_k}_s{self.stages}"

    def rejection(self) -> str | None:
        """Why it does not fit an SM, or None."""
        if self.sums > MAX_SUMS:
            return f"needs {self.sums} sums in registers, and {MAX_SUMS} fit"
        return None

    @property
    def sums(self) -> int:
        """How many accumulators a tile holds in registers."""
        return self.n_tile * self.token_tile * (2 if self.decoder.promotes else 1)

    @property
    def x_bytes(self) -> int:
        """The size of one activation."""
        return 1 if self.decoder.takes_fp8 else 2

    @property
    def warps(self) -> int:
        """A CTA has enough warps for each thread to hold at most 128 accumulators."""
        return 8 if self.n_tile == 256 or self.sums > 128 * 64 else 4

    @property
    def max_registers(self) -> int | None:
        """Leaves room for a second CTA where the loop can do with that."""
        is_small = self.sums <= MAX_SHARING_SUMS and not self.decoder.promotes
        return 128 if self.mma == "wgmma" and self.warps == 8 and is_small else None


def _entry(stem: str, function: str, kinds: type, *variant: object) -> TritonSpec:
    name = "_".join(map(str, (function, *variant)))
    return TritonSpec(name, DeviceModule(stem).path, function, (kinds,), {}, {}, {})


def sort_spec() -> TritonSpec:
    """The routing sort."""
    return replace(
        _entry("sort", "triton_sort", arguments.TritonSortArgs),
        pointees={**_TABLES, "clear": "int32"},
        multiples={"clear": VECTOR_BYTES, "clear_words": 4, "clear_row_words": 4},
        constants={"block": SORT_BLOCK, "clear_block": CLEAR_BLOCK},
        warps=8,
    )


def _quantizer(entry: TritonSpec, dtype: str, multiples: Mapping[str, int]) -> TritonSpec:
    pointees = {**_TABLES, "x": dtype, "codes": FP8, "scales": "float32"}
    constants = {"block": QUANTIZE_BLOCK}
    return replace(entry, pointees=pointees, multiples=multiples, constants=constants)


def quantize_tokens_spec(dtype: str, width: int) -> TritonSpec:
    """Rounds x to FP8. Its width only decides whether the rows are aligned."""
    load = 1 if width % VECTOR_BYTES else VECTOR
    kinds = arguments.TritonQuantizeTokensArgs
    entry = _entry("quantize", "triton_quantize_tokens", kinds, dtype, f"ld{load}")
    aligned = dict.fromkeys(("x", "codes", "width"), VECTOR_BYTES) | {"x_stride": VECTOR}
    return _quantizer(entry, dtype, aligned if load > 1 else {})


def quantize_groups_spec() -> TritonSpec:
    """Rounds FC1's output to FP8."""
    entry = _entry("quantize", "triton_quantize_groups", arguments.TritonQuantizeGroupsArgs)
    return _quantizer(entry, "bfloat16", dict.fromkeys(("x", "codes", "width"), VECTOR_BYTES))


def combine_spec(dtype: str) -> TritonSpec:
    """The sum over a token's routes."""
    return replace(
        _entry("sums", "triton_combine", arguments.TritonCombineArgs, dtype),
        pointees={**_TABLES, "rows": "bfloat16", "out": dtype},
        multiples={"rows": VECTOR_BYTES, "out": VECTOR_BYTES, "width": VECTOR},
        constants={"block": COMBINE_BLOCK},
    )


def reduce_spec(dtype: str) -> TritonSpec:
    """The sum over the splits of K. It promises no alignment, so that any N will do."""
    return replace(
        _entry("sums", "triton_reduce", arguments.TritonReduceArgs, dtype),
        pointees={"parts": "float32", "out": dtype},
        constants={"block": REDUCE_BLOCK},
    )


def _gemm(
    entry: TritonSpec,
    loop: TritonLoop,
    x_dtype: str,
    out_dtype: str,
    x_granularity: str = "token",
    **constants: object,
) -> TritonSpec:
    """Adds what the GEMMs share. `x_granularity` is that of the scales, if x is rounded to FP8."""
    decoder = loop.decoder
    x_dtype = FP8 if decoder.takes_fp8 else x_dtype
    pointers = dict.fromkeys(("weights", "x", "out"), VECTOR_BYTES)
    return replace(
        entry,
        name=f"{entry.name}_{decoder}_{x_dtype}_{out_dtype}_{loop}",
        pointees={
            **_TABLES,
            **dict.fromkeys(("scales", "x_scales", "biases", "route_weights"), "float32"),
            "weights": decoder.pointee or x_dtype,
            "x": x_dtype,
            "out": out_dtype,
        },
        multiples={**pointers, "n": 16, "k": 16, "x_stride": VECTOR_BYTES // loop.x_bytes},
        constants={
            "decoder": DeviceModule(f"decode_{decoder.name}"),
            "variant": str(decoder),
            "n_tile": loop.n_tile,
            "token_tile": loop.token_tile,
            "stage_k": loop.stage_k,
            "mma": loop.mma,
            "granularity": decoder.granularity if decoder.pointee else None,
            "x_granularity": x_granularity if decoder.takes_fp8 else None,
            **constants,
        },
        warps=loop.warps,
        stages=loop.stages,
        max_registers=loop.max_registers,
        compile_effort=2.0,
    )


def fc1_spec(loop: TritonLoop, x_dtype: str, formula: str, *, gated: bool) -> TritonSpec:
    """Gather, GEMM and activation. `formula` names a branch of `activations`."""
    entry = _entry("experts", "triton_fc1", arguments.TritonFc1Args, formula)
    return _gemm(entry, loop, x_dtype, "bfloat16", gated=gated, formula=formula)


def fc2_spec(loop: TritonLoop, dtype: str, *, ordered: bool) -> TritonSpec:
    """GEMM and finalize. Rows are added up in `dtype`, or stored in bfloat16 for an ordered sum."""
    variant = "ordered" if ordered else "atomic"
    entry = _entry("experts", "triton_fc2", arguments.TritonFc2Args, variant)
    out_dtype = "bfloat16" if ordered else dtype
    return _gemm(entry, loop, "bfloat16", out_dtype, "group", ordered=ordered)


def linear_spec(loop: TritonLoop, x_dtype: str, out_dtype: str, n: int, k: int) -> TritonSpec:
    """The dense product. Its sizes only decide whether the operands' rows are aligned."""
    along = VECTOR_BYTES if loop.decoder.bits == 8 else VECTOR
    load, store = 1 if k % along else along, 1 if n % VECTOR else VECTOR
    entry = _entry("linear", "triton_linear", arguments.TritonLinearArgs, f"ld{load}_st{store}")
    spec = _gemm(entry, loop, x_dtype, out_dtype)
    loads = {name: spec.multiples[name] for name in ("weights", "x", "x_stride")} | {"k": load}
    stores = {"out": VECTOR_BYTES, "n": VECTOR}
    return replace(
        spec,
        pointees={**spec.pointees, "biases": "float32" if loop.decoder.pointee else x_dtype},
        multiples=(loads if load > 1 else {}) | (stores if store > 1 else {}),
    )
