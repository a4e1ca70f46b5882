"""Compute only the last token's row of the layers that no cache depends on."""

from collections import defaultdict
from dataclasses import replace

from relay_like.ir.expr import Call, Expr, Module, list_nodes, replace_args
from relay_like.ops.axes import replace_item
from relay_like.ops.elementwise import Pointwise
from relay_like.ops.nn import Matmul
from relay_like.ops.reductions import LayerNorm, Reduce
from relay_like.ops.views import BroadcastTo, Reshape, Slice
from relay_like.patterns import make_slice
from tir import Size, sizes

type Row = tuple[int, Size]  # an axis, and an index along it


def hoist_row_slices(mod: Module) -> Module:
    """Return `mod` with each call whose consumers read the same one row computing only that row."""
    nodes = list_nodes(mod.main.roots)
    # The row that each consumer reads, or None if it reads more.
    reads: defaultdict[Expr, set[Row | None]] = defaultdict(
        set, {x: {None} for x in mod.main.roots}
    )
    computed_rows: dict[Expr, Row] = {}
    operand_rows: dict[Expr, list[Row | None]] = {}
    for call in (node for node in reversed(nodes) if isinstance(node, Call)):
        row = next(iter(reads[call])) if len(reads[call]) == 1 else None
        if row and (axes := _find_operand_axes(call, row[0])):
            computed_rows[call] = row
            operand_rows[call] = [None if axis is None else (axis, row[1]) for axis in axes]
        else:
            operand_rows[call] = [_match_row_slice(call)] * len(call.args)
        for arg, operand_row in zip(call.args, operand_rows[call], strict=True):
            reads[arg].add(operand_row)

    rewritten: dict[Expr, Expr] = {node: node for node in nodes}
    for call in (node for node in nodes if isinstance(node, Call)):
        args = [
            make_slice(rewritten[arg], row[0], row[1], 1, 1)
            if row and arg not in computed_rows
            else rewritten[arg]
            for arg, row in zip(call.args, operand_rows[call], strict=True)
        ]
        if call in computed_rows:
            rewritten[call] = _compute_row(call, computed_rows[call][0], args)
        else:
            rewritten[call] = args[0] if _match_row_slice(call) else replace_args(call, args)
    return mod.with_roots(rewritten[root] for root in mod.main.roots)


def _match_row_slice(call: Call) -> Row | None:
    if isinstance(call.op, Slice) and set(call.op.steps) == {1}:
        axes = [axis for axis, size in enumerate(call.shape) if size != call.args[0].shape[axis]]
        if len(axes) == 1 and call.shape[axes[0]] == 1:
            return axes[0], call.op.starts[axes[0]]
    return None


def _find_operand_axes(call: Call, axis: int) -> list[int | None] | None:
    """Return the axis of each operand that maps to `axis` of `call`, or None if rows are mixed."""
    op, extent, from_end = call.op, call.shape[axis], axis - call.ndim
    match op:
        case Pointwise() | BroadcastTo():
            return [
                arg.ndim + from_end
                if arg.shape[from_end:][:1] == (extent,) and arg.ndim >= -from_end
                else None
                for arg in call.args
            ]
        case Matmul() if call.args[1].ndim == 2 and from_end < -1:
            return [axis, None]
        case Reduce() | LayerNorm() if axis not in op.axes and len(call.args) == 1:
            return [axis]
        case Slice() if (op.starts[axis], op.steps[axis]) == (0, 1):
            return [axis]
        case Reshape():
            source, outer_size = call.args[0].shape, sizes.compute_product(call.shape[:axis])
            for source_axis, size in enumerate(source):
                if size == extent and sizes.compute_product(source[:source_axis]) == outer_size:
                    return [source_axis]
    return None


def _compute_row(call: Call, axis: int, args: list[Expr]) -> Expr:
    op = call.op
    if isinstance(op, Reshape | BroadcastTo | Slice):
        op = replace(op, shape=replace_item(op.shape, axis, 1))
    return Call(op, tuple(args), call.sources)
