"""Rules that simplify gathers and scatters at data-dependent indices."""

from relay_like import ops
from relay_like.ir.expr import Call, Expr, list_postorder
from relay_like.ops.data_dependent.masks import Unravel, match_true_positions
from relay_like.ops.elementwise import Pointwise
from relay_like.ops.movement import GatherNd, ScatterElements, ScatterNd, Take
from relay_like.ops.views import BroadcastTo, Transpose
from relay_like.passes.rewrite import RewriteContext
from relay_like.patterns import match_op, split_views, strip_reshape
from tir import sizes


def flatten_coordinates(call: Call, context: RewriteContext) -> Expr | None:
    """Index by row-major positions, instead of by the coordinates that were computed from them."""
    is_indexing = call.op == GatherNd(0) or isinstance(call.op, ScatterNd)
    if not (is_indexing and match_op(call.args[1], Transpose) and call.args[1].ndim == 2):
        return None
    x, coordinates = call.args[0], call.args[1].args[0]
    op = match_op(coordinates, Unravel)
    if op is None or x.shape[: len(op.shape)] != op.shape:
        return None
    (positions,) = coordinates.args
    rows = ops.reshape(x, (sizes.compute_product(op.shape), *x.shape[len(op.shape) :]))
    indices = ops.reshape(positions, (positions.size, 1))
    return ops.reshape(call.op(rows, indices, *call.args[2:]), call.shape)


def _match_mask(indices: Expr) -> Expr | None:
    """Return the mask if `indices` is the vector or column of its true positions, or else None."""
    positions = strip_reshape(indices)
    is_column = indices.shape in (positions.shape, (*positions.shape, 1))
    return match_true_positions(positions) if is_column else None


def select_masked_update(call: Call, context: RewriteContext) -> Expr | None:
    """Rewrite `x[mask] = f(y[mask], ...)`, for an element-wise `f`, to `where(mask, f(y), x)`."""
    if call.op != ScatterNd("none") or call.args[1].ndim != 2:
        return None
    x, indices, updates = call.args
    mask = _match_mask(indices)
    if mask is None or mask.size != x.shape[0]:
        return None

    def get_operands(node: Expr) -> tuple[Expr, ...]:
        return node.args if match_op(node, Pointwise) or match_op(node, BroadcastTo) else ()

    unmasked: dict[Expr, Expr] = {}
    for node in list_postorder([updates], get_operands):
        if node.ndim < updates.ndim or node.shape[0] == 1:
            unmasked[node] = node
        elif isinstance(node, Call) and get_operands(node):
            operands = [unmasked[arg] for arg in node.args]
            unmasked[node] = node.op(*operands) if match_op(node, Pointwise) else operands[0]
        elif (
            isinstance(node, Call)
            and node.op in (Take(0), GatherNd(0))
            and node.args[1].ndim == (1 if match_op(node, Take) else 2)
            and _match_mask(node.args[1]) is mask
            and node.args[0].shape[0] == x.shape[0]
        ):
            unmasked[node] = node.args[0]
        else:
            return None
    return ops.where(ops.reshape(mask, (x.shape[0], *(1,) * (x.ndim - 1))), unmasked[updates], x)


def scatter_whole_rows(call: Call, context: RewriteContext) -> Expr | None:
    """Scatter rows instead of elements, if a run-time index is broadcast along each row."""
    if not isinstance(call.op, ScatterElements) or call.op.axis or call.ndim < 2:
        return None
    x, indices, updates = call.args
    if not match_op(indices, BroadcastTo) or indices.shape[1:] != x.shape[1:]:
        return None
    column = indices.args[0]
    if split_views(column)[0].is_constant or column.shape != (
        indices.shape[0],
        *(1,) * (x.ndim - 1),
    ):
        return None
    return ops.scatter_nd(x, ops.reshape(column, (column.size, 1)), updates, call.op.combine)


def merge_scatters(call: Call, context: RewriteContext) -> Expr | None:
    """Merge consecutive scatters of a run-time number of rows, so that one copy is made."""
    inner = call.args[0] if isinstance(call.op, ScatterNd) else None
    if not (isinstance(inner, Call) and inner.op == call.op and context.has_single_use(inner)):
        return None
    (x, first_indices, first_updates), (_, indices, updates) = inner.args, call.args
    is_compatible = indices.ndim == 2 and (indices.dtype, indices.shape[1:]) == (
        first_indices.dtype,
        first_indices.shape[1:],
    )
    if not is_compatible or sizes.is_static(indices.shape):
        return None
    return call.op(
        x, ops.concat([first_indices, indices], 0), ops.concat([first_updates, updates], 0)
    )


INDEXING_RULES = (flatten_coordinates, select_masked_update, scatter_whole_rows, merge_scatters)
