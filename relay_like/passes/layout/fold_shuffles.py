"""Fold channel permutations into weights.

A convolution or dense layer can read its input channels in any order. If they pass through
shuffles, splits, concats or a flatten, the layer reads them in the order that they were produced,
and its weights are permuted to match. At most a few contiguous runs remain to be copied.
"""

from bisect import bisect_right
from collections.abc import Mapping

import numpy as np

from relay_like import ops
from relay_like.ir.expr import (
    Array,
    Call,
    Constant,
    Expr,
    Module,
    const,
    find_consumers,
    list_nodes,
    list_postorder,
    replace_args,
)
from relay_like.ops.movement import Concat, Take
from relay_like.ops.nn import Conv, Matmul
from relay_like.ops.views import View
from relay_like.passes.rewrite import RewriteContext, rewrite_graph
from relay_like.patterns import get_sole_variable_operand, make_reshape, match_op
from tir import Size, sizes
from tir.ir.layout import Layout, Shape

MAX_RUN_COUNT = 32  # With more runs, the copies would cost as much as the shuffle.
MAX_WIDTH = 1 << 20


def fold_shuffles(mod: Module) -> Module:
    """Return `mod` with the channel permutations before its layers folded into their weights."""
    tracers: dict[Size, _ColumnTracer] = {}
    consumers = find_consumers(list_nodes(mod.main.roots))

    def permute_weights(call: Call, context: RewriteContext) -> Expr | None:
        if not (isinstance(call.op, Conv | Matmul) and isinstance(call.args[1], Constant)):
            return None
        x, weight = call.args[0], call.args[1].value
        groups = call.op.groups if isinstance(call.op, Conv) else 1
        forwards_permutation = groups == x.shape[-1] == call.shape[-1] and _is_permutation_absorbed(
            context.original, consumers
        )
        if x.size == 0 or not (groups == 1 or forwards_permutation):
            return None
        row_count = sizes.compute_product(x.shape[:-1])
        if not (
            unshuffled := tracers.setdefault(
                row_count, _ColumnTracer(row_count)
            ).unshuffle_channels(x)
        ):
            return None
        data, order = unshuffled
        if groups == 1:
            return replace_args(call, (data, Constant(weight[..., order, :])))
        # A depthwise layer forwards the permutation, for the next layer to absorb.
        result = replace_args(call, (data, Constant(weight[..., order])))
        return ops.take(result, const(np.argsort(order)), -1)

    return rewrite_graph(mod, permute_weights, _sink_permutation)


def _is_permutation_absorbed(node: Expr, consumers: Mapping[Expr, list[Call]]) -> bool:
    """Return whether `node` reaches only ungrouped convolutions, via biases and activations."""
    reached = list_postorder(
        consumers[node], lambda x: consumers[x] if get_sole_variable_operand(x) else ()
    )
    convs = [match_op(x, Conv) for x in reached if not get_sole_variable_operand(x)]
    return bool(convs) and all(conv and conv.groups == 1 for conv in convs)


def _sink_permutation(call: Call, context: RewriteContext) -> Expr | None:
    """Move a permutation of channels past a bias or an activation."""
    x = get_sole_variable_operand(call)
    if x is None or match_op(x, Take) != Take(call.ndim - 1) or x.shape != call.shape:
        return None
    source, indices = x.args
    if not (isinstance(indices, Constant) and indices.ndim == 1 and source.shape == x.shape):
        return None
    inverse = np.argsort(indices.value)
    if (indices.value[inverse] != np.arange(indices.size)).any():
        return None

    def unpermute_operand(arg: Expr) -> Expr:
        if arg is x:
            return source
        return ops.take(arg, const(inverse), -1) if arg.shape[-1:] == indices.shape else arg

    return ops.take(call.op(*map(unpermute_operand, call.args)), indices, -1)


class _ColumnTracer:
    """Treats tensors as `row_count` rows, and traces each column to a column of a producer.

    Columns are indexed consecutively across producers, with a gap so that no run spans two.
    """

    def __init__(self, row_count: Size) -> None:
        self.row_count = row_count
        self.columns: dict[Expr, Array] = {}
        self.producers: list[Expr] = []
        self.first_columns = [0]
        self.extended: set[Expr] = set()
        self.gathered: dict[tuple[Shape, bytes], Expr] = {}

    def unshuffle_channels(self, x: Expr) -> tuple[Expr, Array] | None:
        """Return `x` with channels reordered for fewer copies, and the permutation; or None."""
        for node in list_postorder([x], self._get_untraced_operands):
            if node not in self.columns:
                self.columns[node] = self._trace_columns(node)
        columns = self.columns[x]
        order = np.argsort(columns)
        run_starts = _find_run_starts(columns[order])
        if len(run_starts) >= min(MAX_RUN_COUNT, len(_find_run_starts(columns))):
            return None
        runs = np.split(columns[order], run_starts)
        # The last producer writes its entire result in place into the concat, so its run must be
        # first or last.
        if self._locate_run(runs[-1])[1] > 0:
            order = np.roll(order, len(runs[-1]))
        key = x.shape, columns[order].tobytes()
        if key not in self.gathered:
            self.gathered[key] = self._gather_runs(x, runs)
        return self.gathered[key], order

    def _gather_runs(self, x: Expr, runs: list[Array]) -> Expr:
        """Concatenate the column ranges in `runs` into a tensor with the shape of `x`."""

        def slice_columns(producer: Expr, start: int | None, stop: int | None) -> Expr:
            return ops.slice_axis(
                make_reshape(producer, (*x.shape[:-1], self._count_columns(producer))),
                -1,
                start,
                stop,
            )

        older_slices = [slice_columns(*self._locate_run(run)) for run in runs[:-1]]
        newest, start, stop = self._locate_run(runs[-1])
        is_at_boundary = start == 0 or stop == self._count_columns(newest)
        is_extended_in_place = bool(older_slices) and is_at_boundary and newest not in self.extended
        self.extended.add(newest)
        newest_slice = (
            slice_columns(newest, None, None)
            if is_extended_in_place
            else slice_columns(newest, start, stop)
        )
        concatenated = ops.concat(
            [newest_slice, *older_slices] if start > 0 else [*older_slices, newest_slice], -1
        )
        offset = start if is_extended_in_place else 0
        return ops.slice_axis(concatenated, -1, offset, offset + x.shape[-1])

    def _locate_run(self, run: Array) -> tuple[Expr, int, int]:
        """Return the producer of `run`, and the start and stop of its columns in that producer."""
        producer_index = bisect_right(self.first_columns, run[0]) - 1
        start = int(run[0]) - self.first_columns[producer_index]
        return self.producers[producer_index], start, start + len(run)

    def _get_untraced_operands(self, node: Expr) -> tuple[Expr, ...]:
        return () if node in self.columns else self._get_rearranged_operands(node)

    def _get_rearranged_operands(self, node: Expr) -> tuple[Expr, ...]:
        """Return the operands of `node`, if it only rearranges their columns."""
        if not isinstance(node, Call):
            return ()
        operands = node.args if isinstance(node.op, Concat) else node.args[:1]
        if any(self._count_row_axes(operand.shape) is None for operand in operands):
            return ()
        if isinstance(node.op, View):
            return () if self._compute_view_columns(node, node.op) is None else operands
        if isinstance(node.op, Concat) or (
            isinstance(node.op, Take) and _has_static_indices(node, node.op)
        ):
            return () if self._count_row_axes(node.shape[: node.op.axis]) is None else operands
        return ()

    def _trace_columns(self, node: Expr) -> Array:
        """Return the index of the producer column that each column of `node` holds."""
        operands = self._get_rearranged_operands(node)
        if not (operands and isinstance(node, Call)):
            first, width = self.first_columns[-1], self._count_columns(node)
            self.producers.append(node)
            self.first_columns.append(first + width + 1)
            return np.arange(first, first + width)
        if isinstance(node.op, View):
            return self.columns[operands[0]][self._compute_view_columns(node, node.op)]
        assert isinstance(node.op, Concat | Take)
        axis = node.op.axis
        grids = [
            self.columns[x].reshape(-1, *sizes.to_static_shape(x.shape[axis:], "a row's shape"))
            for x in operands
        ]
        if isinstance(node.op, Take) and isinstance(node.args[1], Constant):
            return grids[0][:, node.args[1].value].ravel()
        return np.concatenate(grids, axis=1).ravel()

    def _count_columns(self, node: Expr) -> int:
        return sizes.to_static(node.size // self.row_count, "the width of a row")

    def _count_row_axes(self, shape: Shape) -> int | None:
        """Return the number of leading axes of `shape` whose extents multiply to `row_count`.

        Return None if no such axes exist, or if the width of a row is not a constant up to
        `MAX_WIDTH`.
        """
        for rank in range(len(shape) + 1):
            if sizes.compute_product(shape[:rank]) == self.row_count:
                width = sizes.compute_product(shape[rank:])
                return rank if isinstance(width, int) and 0 < width <= MAX_WIDTH else None
        return None

    def _compute_view_columns(self, node: Expr, op: View) -> Array | None:
        """Return the operand's column index for each column of `node`, if `op` preserves rows."""
        layout, row_rank = (
            op.transform_layout(Layout.dense(node.args[0].shape)),
            self._count_row_axes(node.shape),
        )
        if layout is None or row_rank is None:
            return None
        width = self._count_columns(node.args[0])
        row_layout = Layout(layout.shape[:row_rank], layout.strides[:row_rank]).reshape(
            (self.row_count,)
        )
        if row_layout != Layout((self.row_count,), (width,)):
            return None
        column_layout = layout.shape[row_rank:], layout.strides[row_rank:], (layout.offset,)
        if not all(map(sizes.is_static, column_layout)):
            return None
        shape, strides, (offset,) = (
            sizes.to_static_shape(x, "a row's layout") for x in column_layout
        )
        offsets = (np.arange(n) * stride for n, stride in zip(shape, strides, strict=True))
        indices = np.ravel(sum(np.ix_(*offsets), offset))
        return indices if indices.min() >= 0 and indices.max() < width else None


def _has_static_indices(node: Expr, op: Take) -> bool:
    x, indices = node.args
    extent = sizes.get_min(x.shape[op.axis])
    return isinstance(indices, Constant) and bool(
        ((indices.value >= 0) & (indices.value < extent)).all()
    )


def _find_run_starts(columns: Array) -> Array:
    """Return the start index of each run of consecutive `columns`, except the first run."""
    return np.flatnonzero(np.diff(columns) != 1) + 1
