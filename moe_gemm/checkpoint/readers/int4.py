"""INT4, as compressed-tensors, GPTQ, AWQ and Quark write it."""

from abc import abstractmethod
from dataclasses import replace
from functools import cached_property
from typing import ClassVar, NoReturn

import torch
from typing_extensions import override

from moe_gemm.checkpoint import int4
from moe_gemm.checkpoint.files import CheckpointError
from moe_gemm.checkpoint.int4 import WORD_CODES
from moe_gemm.checkpoint.projection import Projection
from moe_gemm.checkpoint.readers.base import Layout, Reader, coarser
from moe_gemm.formats.base import Matrix, WeightFormat, parts_of
from moe_gemm.formats.geometry import cdiv
from moe_gemm.formats.int4 import (
    GROUP_SIZES,
    K_MULTIPLE,
    SCALE_LIMIT,
    USUAL_ZERO_POINT,
    INT4Format,
    INT4Tensor,
    int4_format,
)

_SCALE_DTYPES = {"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32}
_ORDER_PARTS = ("g_idx", "weight_g_idx")


class INT4Reader(Reader):
    """Eight codes fill an int32. A subclass says along which axes a tool lays them out."""

    tool: ClassVar[str]
    scale_part: ClassVar[str]
    zero_part: ClassVar[str]

    @abstractmethod
    def _sizes(self) -> tuple[int, int, int]:
        """N, K and the groups in a row, as the codes and the scales give them for 4 bits."""

    @abstractmethod
    def _spans(self, rows: range, columns: range, groups: range) -> list[tuple[range, ...]]:
        """Where a piece lies in the codes, in the scales and in the zero points."""

    @abstractmethod
    def _convert(
        self, codes: torch.Tensor, scales: torch.Tensor, zeros: torch.Tensor | None
    ) -> INT4Tensor: ...

    def _refuse(self, what: str) -> NoReturn:
        raise CheckpointError(f"{self.name} is {self.tool} with {what}, which is not supported")

    @property
    def _parts(self) -> tuple[str, ...]:
        return self.projection.codes, self.scale_part, self.zero_part

    @property
    def _is_symmetric(self) -> bool:
        """Most tools store zero points even if all are 8, and a layer is faster without them."""
        scheme = self.projection.scheme
        is_stated = scheme.bits is not None and not scheme.has_zero_points
        return is_stated or self.zero_part not in self._parts

    @cached_property
    def _group(self) -> int | None:
        """The weights under one scale, or None if the tool meant a whole row."""
        _, columns, groups = self._sizes()
        size, is_by_row = columns // groups, self.projection.scheme.granularity == "channel"
        if groups == 1 and (is_by_row or size not in GROUP_SIZES):
            return None
        stated = self.projection.scheme.block
        if stated and groups > 1 and cdiv(columns, stated[1]) == groups:
            size = stated[1]
        if size not in GROUP_SIZES:
            self._refuse(f"groups of {size} weights, and not 32, 64, 128 or a row")
        if size * groups != columns:
            self._refuse(f"groups of {size} that do not divide its {columns} inputs")
        return size

    @override
    def _check_headers(self) -> Layout:
        projection = self.projection
        if projection.scheme.bits not in (None, 4):
            self._refuse(f"{projection.scheme.bits}-bit weights")
        rows, columns, groups = self._sizes()
        spans = self._spans(range(rows), range(columns), range(groups))
        for part, own in zip(self._parts, spans, strict=False):
            (dtype, shape), expected = projection.header(part), (*self._stack, *map(len, own))
            dtypes = _SCALE_DTYPES if part == self.scale_part else ("I32",)
            if dtype not in dtypes or shape != expected:
                raise CheckpointError(
                    f"{projection.name(part)} must be {' or '.join(dtypes)} {list(expected)} for "
                    f"4-bit {self.tool}, got {dtype} {list(shape)}"
                )
        if columns % K_MULTIPLE:
            self._refuse(f"{columns} inputs, and not a multiple of {K_MULTIPLE}")
        self._refuse_other_parts((*self._parts, *_ORDER_PARTS))
        self._check_order(columns, self._group or columns)
        return Layout(rows, columns)

    def _check_order(self, columns: int, group: int) -> None:
        part = self.projection.first(*_ORDER_PARTS)
        if part is None and not (self.projection.scheme.is_act_order and group < columns):
            return
        order = self.projection.files.read(name := self.projection.name(part or "g_idx"))
        if order.shape[-1:] != (columns,) or not int4.is_in_order(order, group):
            raise CheckpointError(
                f"{name} is not in order: act-order (desc_act) scatters each group along the "
                "inputs, which is not supported"
            )

    @property
    @override
    def title(self) -> str:
        return f"{self.tool} {self.format.title}"

    @cached_property
    @override
    def format(self) -> INT4Format:
        _ = self.layout
        dtype = _SCALE_DTYPES[self.projection.header(self.scale_part).dtype]
        return int4_format(self._group, not self._is_symmetric, dtype)

    @override
    def read(self, rows: range, columns: range) -> INT4Tensor:
        # Some tools pack along the rows, so whole words of them are read and then cut.
        stored = self._stored_rows(rows)
        words = coarser(stored, WORD_CODES)
        around = range(self.layout.rows)[WORD_CODES * words.start : WORD_CODES * words.stop]
        spans = self._spans(around, columns, coarser(columns, self._group or self.layout.columns))
        codes, scales, *zeros = (
            self.projection.read(part, self.expert, *own)
            for part, own in zip(self._parts, spans, strict=False)
        )
        if self._finite(self.scale_part, scales).abs().amax() >= SCALE_LIMIT:
            raise CheckpointError(f"{self._label(self.scale_part)} has values of 2^32 or more")
        matrix = self._convert(codes, scales, zeros[0] if zeros else None)
        if self._is_symmetric and matrix.zero_points is not None:
            if (matrix.zero_points != USUAL_ZERO_POINT).any():
                raise CheckpointError(
                    f"{self._label(self.zero_part)} is not that of symmetric weights, which the "
                    "config states"
                )
            matrix = replace(matrix, zero_points=None)
        wanted = slice(stored.start - around.start, stored.stop - around.start, stored.step)
        return INT4Tensor(*(part[wanted] for part in parts_of(matrix)))

    @override
    def read_exactly(self, weights: WeightFormat, rows: range, columns: range) -> Matrix | None:
        group, size = self._group, weights.size_multiple
        if group is None or weights not in self.format.finer():
            return super().read_exactly(weights, rows, columns)
        groups = coarser(columns, group)
        matrix = int4.regrouped(
            self.read(rows, range(group * groups.start, group * groups.stop)), size
        )
        inner = range(columns.start % group, columns.start % group + len(columns))
        spans = [coarser(inner, step) for step in (2, size, size)]
        pairs = zip(parts_of(matrix), spans, strict=False)
        return INT4Tensor(*(part[:, span.start : span.stop] for part, span in pairs))


class CompressedTensorsReader(INT4Reader):
    """The `pack-quantized` format, in which Kimi is released."""

    tool, scale_part, zero_part = "compressed-tensors", "weight_scale", "weight_zero_point"

    @staticmethod
    @override
    def claims(projection: Projection) -> bool:
        codes = projection.codes
        return codes == "weight_packed" and projection.header(codes).dtype == "I32"

    @property
    @override
    def _parts(self) -> tuple[str, ...]:
        """A symmetric export has no zero points, or unpacked ones that are all zero."""
        projection, zeros = self.projection, self.zero_part
        is_packed = zeros in projection.parts and projection.header(zeros).dtype == "I32"
        return super()._parts[: 3 if is_packed or projection.scheme.has_zero_points else 2]

    @override
    def _sizes(self) -> tuple[int, int, int]:
        rows, words = self._matrix_shape(self.projection.codes)
        return rows, WORD_CODES * words, self._matrix_shape(self.scale_part)[1]

    @override
    def _check_headers(self) -> Layout:
        """The packed tensor's shape would not tell 8-bit codes from twice as many 4-bit ones."""
        (_, columns, _), projection = self._sizes(), self.projection
        if projection.first("weight_shape"):
            stated = projection.files.read(projection.name("weight_shape")).flatten().tolist()
            if stated[-1:] != [columns] and projection.scheme.bits in (None, 4):
                self._refuse(f"a weight_shape of {stated}, and not {columns} inputs of 4 bits")
        return super()._check_headers()

    @override
    def _spans(self, rows: range, columns: range, groups: range) -> list[tuple[range, ...]]:
        row_words, column_words = coarser(rows, WORD_CODES), coarser(columns, WORD_CODES)
        return [(rows, column_words), (rows, groups), (row_words, groups)]

    @override
    def _convert(
        self, codes: torch.Tensor, scales: torch.Tensor, zeros: torch.Tensor | None
    ) -> INT4Tensor:
        return int4.from_compressed_tensors(codes, scales, zeros)


class GPTQReader(INT4Reader):
    """Only the config tells whether the zero points are stored less one."""

    tool, scale_part, zero_part = "GPTQ", "scales", "qzeros"

    @staticmethod
    @override
    def claims(projection: Projection) -> bool:
        if projection.codes != "qweight" or projection.scheme.packing.startswith("awq"):
            return False
        widths = {projection.header(part).shape[-1:] for part in ("qweight", "scales")}
        return bool(projection.scheme.packing) or len(widths) == 1

    @override
    def _sizes(self) -> tuple[int, int, int]:
        if (packing := self.projection.scheme.packing) not in ("gptq", "gptq_v2"):
            self._refuse(f"the format {packing}" if packing else "no config that states its format")
        words, rows = self._matrix_shape(self.projection.codes)
        return rows, WORD_CODES * words, self._matrix_shape(self.scale_part)[0]

    @override
    def _spans(self, rows: range, columns: range, groups: range) -> list[tuple[range, ...]]:
        row_words, column_words = coarser(rows, WORD_CODES), coarser(columns, WORD_CODES)
        return [(column_words, rows), (groups, rows), (groups, row_words)]

    @override
    def _convert(
        self, codes: torch.Tensor, scales: torch.Tensor, zeros: torch.Tensor | None
    ) -> INT4Tensor:
        return int4.from_gptq(codes, scales, zeros, is_v2=self.projection.scheme.packing != "gptq")


class AWQReader(INT4Reader):
    """AWQ's `gemm` layout. Its activation scales are folded into other weights by the exporter."""

    tool, scale_part, zero_part = "AWQ", "scales", "qzeros"
    packings: ClassVar[tuple[str, ...]] = ("awq", "")

    @staticmethod
    @override
    def claims(projection: Projection) -> bool:
        return projection.codes == "qweight"

    @property
    def _packing(self) -> str:
        if (packing := self.projection.scheme.packing) not in self.packings:
            self._refuse(f"the layout {packing}")
        return packing

    @override
    def _sizes(self) -> tuple[int, int, int]:
        _ = self._packing
        groups, rows = self._matrix_shape(self.scale_part)
        return rows, self._matrix_shape(self.projection.codes)[0], groups

    @override
    def _spans(self, rows: range, columns: range, groups: range) -> list[tuple[range, ...]]:
        row_words = coarser(rows, WORD_CODES)
        return [(columns, row_words), (groups, rows), (groups, row_words)]

    @override
    def _convert(
        self, codes: torch.Tensor, scales: torch.Tensor, zeros: torch.Tensor | None
    ) -> INT4Tensor:
        return int4.from_awq(codes, scales, zeros)


class QuarkReader(AWQReader):
    """Groups are laid out as AWQ's, but the codes may be signed. Whole rows are packed along K."""

    tool, scale_part, zero_part = "Quark", "weight_scale", "weight_zero_point"
    packings = tuple(
        f"quark {dtype} {order}" for dtype in ("int4", "uint4") for order in ("order", "reorder")
    )

    @staticmethod
    @override
    def claims(projection: Projection) -> bool:
        is_packed = projection.header(projection.codes).dtype == "I32"
        return is_packed and projection.scheme.packing.startswith("quark")

    @property
    def _is_by_row(self) -> bool:
        return self.projection.scheme.granularity == "channel"

    @override
    def _sizes(self) -> tuple[int, int, int]:
        if not self._is_by_row:
            return super()._sizes()
        rows, words = self._matrix_shape(self.projection.codes)
        return rows, WORD_CODES * words, 1

    @override
    def _spans(self, rows: range, columns: range, groups: range) -> list[tuple[range, ...]]:
        if not self._is_by_row:
            return super()._spans(rows, columns, groups)
        return [(rows, coarser(columns, WORD_CODES)), (rows,), (coarser(rows, WORD_CODES),)]

    @override
    def _convert(
        self, codes: torch.Tensor, scales: torch.Tensor, zeros: torch.Tensor | None
    ) -> INT4Tensor:
        assert zeros is not None
        _, dtype, order = self._packing.split()
        convert = int4.from_quark_channels if self._is_by_row else int4.from_awq
        matrix = convert(codes, scales, zeros, is_reordered=order == "reorder")
        return int4.from_signed(matrix) if dtype == "int4" else matrix
