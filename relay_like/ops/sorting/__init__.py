"""Stable sorting and top-k selection. Each value and its index are packed into one distinct key."""

from dataclasses import dataclass, field

import numpy as np

import tir
from relay_like.ir.expr import Array, Expr, Op, TensorType
from relay_like.ops.axes import normalize_axis, replace_item
from relay_like.ops.sorting.selection import KeyRows, select_smallest_keys
from relay_like.ops.views import Index
from tir import Size, sizes
from tir.ir import dtypes
from tir.ir.layout import Shape

MAX_SORTED_LENGTH = 2**29  # An index and 34 bits of a value must fit in a nonnegative int64.
_WORD_BITS = 32


@dataclass(frozen=True)
class Argsort(Op):
    """The first `count` indices of a stable argsort along `axis`. NaN is the largest value."""

    name = "argsort"

    axis: int
    descending: bool
    count: Size | None = field(default=None, metadata={"quiet": True})  # None selects all.

    def infer_type(self, *args: TensorType) -> TensorType:
        (x,) = args
        extent = x.shape[self.axis]
        count = extent if self.count is None else self.count
        self.check_condition(
            sizes.is_at_most(0, count) and sizes.is_at_most(count, extent),
            f"count={count} must be between 0 and the size of axis {self.axis} of shape {x.shape}",
        )
        self.check_condition(
            sizes.get_max(extent) <= MAX_SORTED_LENGTH,
            f"axis {self.axis} of shape {x.shape} can exceed the limit of 2**29 elements",
        )
        return TensorType(replace_item(x.shape, self.axis, count), "int64")

    def lower(self, result: TensorType, *args: tir.Tensor) -> tir.Stage:
        (x,) = args
        sorter = _RowSorter(x, self.axis, self.descending)
        count = result.shape[self.axis]
        is_wide = dtypes.get_itemsize(x.dtype) > 4
        order = sorter.sort_wide_values(count) if is_wide else sorter.sort_values(count)
        return tir.compute(
            self.name, result.shape, lambda *i: order.read(replace_item(i, self.axis), i[self.axis])
        )


def evaluate_argsort(axis: int, descending: bool, shape: Shape, x: Array) -> Array:
    """Return the result of `Argsort`, of `shape`. Interpreting its sequential stages is slow."""
    ranks = np.unique(x, return_inverse=True)[1]  # NaNs tie, and are last.
    order = np.argsort(-ranks if descending else ranks, axis, kind="stable")
    return order.take(range(sizes.to_static(shape[axis], "the count")), axis)


def _encode_value(value: tir.Expr) -> tir.Expr:
    """Return an unsigned integer with the order of `value`, in which all NaNs and zeros tie."""
    if value.dtype in ("bool", "float16", dtypes.BFLOAT16):
        value = tir.cast(value, "uint8" if value.dtype == "bool" else "float32")
    bit_count = 8 * dtypes.get_itemsize(value.dtype)
    unsigned, sign_bit = f"uint{bit_count}", 1 << (bit_count - 1)
    if value.dtype in dtypes.FLOATS:
        bits = tir.bitcast(value + 0.0, f"int{bit_count}")  # -0.0 + 0.0 is 0.0.
        sign_mask = tir.bitcast(tir.apply("shr", bits, bit_count - 1), unsigned)
        encoded = tir.bitcast(bits, unsigned) ^ (sign_mask | sign_bit)
        return tir.where(tir.equal(value, value), encoded, 2 * sign_bit - 1)
    return value if value.dtype == unsigned else tir.bitcast(value, unsigned) ^ sign_bit


@dataclass(frozen=True)
class _RowSorter:
    x: tir.Tensor
    axis: int
    descending: bool

    def read_code(self, row: Index, index: tir.Expr) -> tir.Expr:
        """Return the unsigned integer by which element `index` of `row` is sorted, ascending."""
        code = _encode_value(self.x.padded()[(*row[: self.axis], index, *row[self.axis :])])
        return ~code if self.descending else code

    def _select_indices(self, codes: KeyRows, count: Size) -> KeyRows:
        """Return the indices of the `count` smallest `codes` in each row, in stable order."""
        index_bits = (max(sizes.get_max(codes.length), 1) - 1).bit_length()

        def read_key(row: Index, index: tir.Expr) -> tir.Expr:
            code = tir.apply("shl", tir.cast(codes.read(row, index), "int64"), index_bits)
            return code | tir.cast(index, "int64")

        keys = codes.derive(codes.length, read_key, codes.bit_count + index_bits)
        selected = select_smallest_keys(keys, count, index_bits)
        return codes.derive(count, lambda row, i: selected.read(row, i) & (1 << index_bits) - 1)

    def _make_rows(self, bit_count: int) -> KeyRows:
        row_shape = replace_item(self.x.shape, self.axis)
        axis = len(row_shape) if self.x.strides[self.axis] == 1 else self.axis
        return KeyRows(row_shape, axis, self.x.shape[self.axis], self.read_code, bit_count)

    def sort_values(self, count: Size) -> KeyRows:
        """Return the first `count` sorted indices of values of at most 32 bits."""
        dtype = _encode_value(tir.make_symbol("value", self.x.dtype)).dtype
        return self._select_indices(self._make_rows(8 * dtypes.get_itemsize(dtype)), count)

    def sort_wide_values(self, count: Size) -> KeyRows:
        """Return the first `count` sorted indices of 64-bit values: by low word, then high word."""
        rows = self._make_rows(_WORD_BITS)

        def read_high(row: Index, index: tir.Expr) -> tir.Expr:
            return tir.apply("shr", self.read_code(row, index), _WORD_BITS)

        def read_low(row: Index, index: tir.Expr) -> tir.Expr:
            return self.read_code(row, index) & (1 << _WORD_BITS) - 1

        def read_order(order: KeyRows, row: Index, rank: tir.Expr) -> tir.Expr:
            return tir.clamped_index(order.read(row, rank), rows.length)

        lows = rows.derive(rows.length, read_low)
        if count != rows.length:
            # The last selected high word decides which elements are selected, but for its own ties.
            by_high = self._select_indices(rows.derive(rows.length, read_high), count)

            def read_classified_low(row: Index, index: tir.Expr) -> tir.Expr:
                high = read_high(row, index)
                limit = read_high(row, read_order(by_high, row, tir.to_index(count - 1)))
                category = tir.cast(high >= limit, "uint64") + tir.cast(high > limit, "uint64")
                return tir.apply("shl", category, _WORD_BITS) | read_low(row, index)

            lows = rows.derive(rows.length, read_classified_low, _WORD_BITS + 2)
        by_low = self._select_indices(lows, count)
        highs = rows.derive(count, lambda row, i: read_high(row, read_order(by_low, row, i)))
        ranks = self._select_indices(highs, count)
        return rows.derive(
            count, lambda row, i: by_low.read(row, tir.clamped_index(ranks.read(row, i), count))
        )


def argsort(x: Expr, axis: int = -1, descending: bool = False, count: Size | None = None) -> Expr:
    """Return the int64 indices that sort `x` along `axis`. Equal values keep their order.

    With `count`, return only that many, which takes less time than a full sort.
    """
    axis = normalize_axis(axis, x.ndim)
    count = None if count is None or count == x.shape[axis] else sizes.to_size(count)
    return Argsort(axis, bool(descending), count)(x)
