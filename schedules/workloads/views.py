"""The layouts of a workload's arguments, and the elementwise epilogue of its anchor."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import tir
from tir import Expr, Size, Tensor, sizes
from tir.ir.layout import Layout, normalize_strides


@dataclass(frozen=True)
class View:
    """An argument's layout. `strides` count elements, and are 0 along a broadcast axis.

    A `constant` view is known at build time, so it can be packed. A `finite` view has no NaN or
    inf. An `is_int7` view has int8 values from -64 to 64, as quantizers' reduced ranges give.
    """

    shape: tuple[Size, ...]
    strides: tuple[Size, ...]
    dtype: str = "float32"
    constant: bool = False
    finite: bool = False
    is_int7: bool = False

    def __post_init__(self) -> None:
        shape, strides = (tuple(map(sizes.to_size, x)) for x in (self.shape, self.strides))
        object.__setattr__(self, "shape", shape)
        object.__setattr__(self, "strides", normalize_strides(shape, strides))

    @staticmethod
    def from_shape(shape: Sequence[Size], dtype: str = "float32", constant: bool = False) -> View:
        """Return a row-major view of `shape`. A `constant` view is assumed to be finite."""
        return View(
            tuple(shape), tir.compute_dense_strides(shape), dtype, constant, finite=constant
        )

    @property
    def layout(self) -> Layout:
        return Layout(self.shape, self.strides)

    @property
    def size(self) -> Size:
        return sizes.compute_product(self.shape)

    @cached_property
    def typical_shape(self) -> tuple[int, ...]:
        """`shape` at the typical sizes, for cost models and heuristics."""
        return tuple(map(sizes.get_typical, self.shape))

    @cached_property
    def typical_size(self) -> int:
        return sizes.compute_product(self.typical_shape)

    @property
    def max_shape(self) -> tuple[int, ...]:
        """The upper bound of each extent, for legality checks and buffer sizes."""
        return tuple(map(sizes.get_max, self.shape))

    @property
    def channel_count(self) -> int:
        """The extent of the last axis, which is static for an image or a convolution's weight."""
        return sizes.to_static(self.shape[-1], "a channel count")

    @property
    def stored_size(self) -> Size:
        """The number of distinct elements, not counting the repeats of a broadcast."""
        return self.layout.stored_size

    def make_placeholder(self, name: str) -> tir.Placeholder:
        return tir.placeholder(
            name, self.shape, self.dtype, self.strides, self.constant, self.finite
        )

    def merge_axes(self, start: int, stop: int) -> View | None:
        """Merge the axes in `range(start, stop)`, or return None if they have no common stride."""
        axes = Layout(self.shape[start:stop], self.strides[start:stop])
        if (merged := axes.reshape((sizes.compute_product(axes.shape),))) is None:
            return None
        shape = (*self.shape[:start], *merged.shape, *self.shape[stop:])
        strides = (*self.strides[:start], *merged.strides, *self.strides[stop:])
        return replace(self, shape=shape, strides=strides)


@dataclass(frozen=True, eq=False)
class Epilogue:
    """An elementwise function of an anchor's result and of `operands`.

    `value` is an expression over `make_result_symbol` and `make_operand_symbol`, or None for the
    identity. Each operand has the result's shape, with stride 0 where it broadcasts.
    """

    value: Expr | None = None
    operands: tuple[View, ...] = ()

    def __eq__(self, other: object) -> bool:
        """Compare structurally. Expressions are interned, so `is` suffices for `value`."""
        if not isinstance(other, Epilogue):
            return NotImplemented
        return self.value is other.value and self.operands == other.operands

    def __hash__(self) -> int:
        return hash((self.value, self.operands))

    @staticmethod
    def make_result_symbol(dtype: str = "float32") -> Expr:
        return tir.make_symbol("result", dtype)

    @staticmethod
    def make_operand_symbol(index: int, dtype: str = "float32") -> Expr:
        return tir.make_symbol(f"operand{index}", dtype)

    def make_placeholders(self, prefix: str = "") -> tuple[tir.Placeholder, ...]:
        return tuple(
            view.make_placeholder(f"{prefix}operand{n}") for n, view in enumerate(self.operands)
        )

    def __call__(self, result: Expr, operands: Sequence[Tensor], at: Sequence[Expr]) -> Expr:
        """Apply the epilogue to `result` at the indices `at`, which may be out of bounds."""
        if self.value is None:
            return result
        values = {self.make_result_symbol(result.dtype): result}
        for index, tensor in enumerate(operands):
            indices = [x if stride else 0 for x, stride in zip(at, tensor.strides, strict=True)]
            values[self.make_operand_symbol(index, tensor.dtype)] = tensor.padded(0)[indices]
        return tir.substitute_variables(self.value, values)
