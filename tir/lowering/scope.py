"""The buffers, regions and known conditions in scope while a loop nest is built."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from tir.ir import dtypes, index, scalar, sizes
from tir.ir.expr import Expr
from tir.ir.kinds import Op
from tir.ir.sizes import Size
from tir.ir.stage import Stage, Tensor, get_pad_value, get_tensor, make_bounds_check
from tir.loop_ir.stmt import Buffer, BufferKind, get_buffer
from tir.lowering.bounds import Box, Boxes, SlidingWindow
from tir.scheduling.stage_schedule import Layout
from tir.target import CACHE_LINE


@dataclass(frozen=True)
class Storage:
    """A tensor's storage: a caller's strided view, or `box` in an internal buffer with `layout`."""

    buffer: Buffer
    strides: tuple[Size, ...] = ()
    layout: Layout | None = None
    box: Box = ()
    ring_axis: int | None = None  # the axis that wraps around
    shape: tuple[Size, ...] = ()  # the extents for which `layout` is computed

    @staticmethod
    def from_tensor(tensor: Tensor, name: str, kind: BufferKind) -> Storage:
        return Storage(Buffer(name, tensor.dtype, tensor.span, kind), tensor.strides)

    @staticmethod
    def from_layout(
        name: str,
        dtype: str,
        kind: BufferKind,
        layout: Layout,
        box: Box,
        ring_axis: int | None = None,
    ) -> Storage:
        shape: list[Size] = [interval.width for interval in box]
        for axis, interval in enumerate(box):
            extent = index.to_size(interval.extent) if interval.extent.lo >= 0 else None
            if isinstance(extent, sizes.SymbolicSize) and axis != ring_axis:
                # Strides follow the run-time size, so that a small input stays compact.
                is_innermost = axis == layout.dimensions[-1].axis
                alignment = CACHE_LINE // dtypes.get_itemsize(dtype) if is_innermost else 1
                shape[axis] = sizes.ceildiv(extent, alignment) * alignment
        size = sizes.get_max(layout.compute_strides(shape)[1])
        return Storage(Buffer(name, dtype, size, kind), (), layout, box, ring_axis, tuple(shape))

    def compute_offset(self, indices: Sequence[Expr]) -> Expr:
        if self.layout is None:
            return index.compute_offset(indices, self.strides)
        relative = [
            position % interval.width if axis == self.ring_axis else position - interval.lo
            for axis, (position, interval) in enumerate(zip(indices, self.box, strict=True))
        ]
        return self.layout.compute_offset(self.shape, relative)


@dataclass(frozen=True)
class Scope:
    storage: Mapping[Tensor, Storage]
    boxes: Boxes
    windows: Mapping[Stage, SlidingWindow] = field(default_factory=dict)
    # For each stage whose box includes a tile's padding, the last valid index of the padded axes.
    padding_limits: Mapping[Tensor, Mapping[Expr, Expr]] = field(default_factory=dict)
    # The conditions that enclosing branches have decided.
    known_conditions: Mapping[Expr, Expr] = field(default_factory=dict)

    def bind_storage(self, tensor: Tensor, storage: Storage) -> Scope:
        return replace(self, storage={**self.storage, tensor: storage})

    def assume_condition(self, condition: Expr, outcome: Expr) -> Scope:
        return replace(self, known_conditions={**self.known_conditions, condition: outcome})

    def lower_expression(self, expr: Expr, values: Mapping[Expr, Expr]) -> Expr:
        """Return `expr` with reads replaced by loads and axes replaced by `values`.

        A read that is not provably in bounds becomes a conditional load, so no access overruns.
        """
        if self.known_conditions:
            expr = scalar.rewrite_expression(expr, lambda e: self.known_conditions.get(e, e))
        return scalar.substitute_variables(
            scalar.rewrite_expression(expr, self._lower_read), values
        )

    def _lower_read(self, expr: Expr) -> Expr:
        if expr.op is Op.WHERE and expr.args[1].op is Op.LOAD:
            selector, load, otherwise = expr.args
            offset, condition, pad_value = load.args
            if otherwise is pad_value and condition is not scalar.TRUE:
                # One condition then covers both the select and the load.
                return get_buffer(load).make_load(offset, condition & selector, otherwise)
        if expr.op is not Op.READ:
            return expr
        tensor = get_tensor(expr)
        storage = self.storage[tensor]
        return storage.buffer.make_load(
            storage.compute_offset(expr.args),
            make_bounds_check(expr.args, tensor.shape),
            get_pad_value(expr),
        )
