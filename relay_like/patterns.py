"""Pattern-matching helpers for passes, and constructors that merge consecutive views."""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from relay_like import ops
from relay_like.interpreter import fold
from relay_like.ir.expr import Array, Call, Constant, Expr, Op
from relay_like.ops.axes import normalize_axis, replace_item
from relay_like.ops.elementwise import Elementwise, Pointwise, Where
from relay_like.ops.generators import SizeTensor
from relay_like.ops.views import Reshape, Slice, Transpose, View
from tir import Size, sizes
from tir.ir.layout import Layout, apply_permutation

MAX_VIEW_DEPTH = 16  # Limits the traversal of views, so that each query takes constant time.


def match_op[SomeOp: Op](node: Expr, kind: type[SomeOp]) -> SomeOp | None:
    """Return the operator of `node` if it is a call of type `kind`, else None."""
    return node.op if isinstance(node, Call) and isinstance(node.op, kind) else None


def is_function(node: Expr, *functions: str) -> bool:
    """Return whether `node` is an element-wise call of one of `functions`."""
    op = match_op(node, Elementwise)
    return op is not None and op.function in functions


def match_commutative(node: Expr, function: str) -> Iterator[tuple[Expr, Expr]]:
    """Yield the operands of `node` in both orders if it is a call of `function`."""
    if is_function(node, function):
        a, b = node.args
        yield from ((a, b), (b, a))


def match_constant_operand(node: Expr, function: str) -> tuple[Expr, Constant] | None:
    """Return (x, c) if `node` is `function(x, c)`, or a commutative `function(c, x)`."""
    for x, c in match_commutative(node, function):
        if isinstance(c, Constant) and x.shape == node.shape:
            return x, c
        if function not in ("add", "mul", "max", "min", "eq"):
            break
    return None


def get_sole_variable_operand(node: Expr) -> Expr | None:
    """Return the only non-constant operand of the element-wise call `node`, else None."""
    variables = {arg for arg in node.args if not isinstance(arg, Constant)}
    return variables.pop() if match_op(node, Pointwise) and len(variables) == 1 else None


def remove_broadcast(array: Array) -> Array:
    """Return `array` with extent 1 along each broadcast axis."""
    return array[(*(slice(None) if stride else slice(1) for stride in array.strides), ...)]


def get_scalar_value(node: Expr) -> float | None:
    """Return the value of the constant `node` if all its elements are bitwise equal, else None."""
    if not isinstance(node, Constant) or node.size == 0:
        return None
    values = remove_broadcast(node.value)
    first = values.flat[:1]
    if values.size > 1 and values.flat[-1:].tobytes() != first.tobytes():
        return None
    bits = np.dtype(f"u{values.itemsize}")
    value: float = first.item()
    return value if (values.view(bits) == first.view(bits)[0]).all() else None


def is_nan_guard(node: Expr) -> bool:
    """Return whether `node` is `where(x != x, 0, x)`."""
    if not match_op(node, Where):
        return False
    test, then, x = node.args
    return is_function(test, "ne") and test.args == (x, x) and get_scalar_value(then) == 0


def get_scalar_size(node: Expr) -> Size | None:
    """Return the value of `node` if it is a size tensor or an integer constant of one element."""
    if op := match_op(node, SizeTensor):
        return op.values[0] if node.size == 1 else None
    value = get_scalar_value(node) if node.size == 1 else None
    return value if isinstance(value, int) else None


def split_views(node: Expr) -> tuple[Expr, list[View]]:
    """Return the base tensor of `node`, and the views that lead from it to `node`."""
    views: list[View] = []
    while (op := match_op(node, View)) and len(views) < MAX_VIEW_DEPTH:
        views.append(op)
        node = node.args[0]
    return node, views[::-1]


def predict_layout(node: Expr) -> Layout:
    """Return the layout of `node`, assuming that its base tensor and any copies are dense."""
    base, views = split_views(node)
    layout = Layout.dense(base.shape)
    for op in views:
        layout = op.transform_layout(layout) or Layout.dense(
            op.shape if isinstance(op, Reshape) else ()
        )
    return layout


def strip_reshape(x: Expr) -> Expr:
    return x.args[0] if match_op(x, Reshape) else x


def make_reshape(x: Expr, shape: Sequence[Size]) -> Expr:
    return x if tuple(shape) == x.shape else ops.reshape(strip_reshape(x), shape)


def make_transpose(x: Expr, perm: Sequence[int]) -> Expr:
    if inner := match_op(x, Transpose):
        return ops.transpose(x.args[0], apply_permutation(inner.perm, perm))
    return ops.transpose(x, perm)


def expand_to_rank(x: Expr, rank: int) -> Expr:
    return make_reshape(x, (1,) * (rank - x.ndim) + x.shape)


def fold_if_constant(x: Expr) -> Expr:
    """Return `x` folded to a Constant if it depends only on constants, else `x`."""
    value = fold(x) if isinstance(x, Call) else None
    return x if value is None else Constant(value)


def apply_views(x: Expr, views: Iterable[View]) -> Expr:
    for view in views:
        x = view(x)
    return x


def convert_take_to_view(x: Expr, indices: Array, axis: int) -> Expr | None:
    """Return a gather from `x` as a slice, if `indices` are in range and evenly spaced."""
    extent = x.shape[axis]
    min_extent = sizes.get_min(extent)
    if not indices.size or int(indices.min()) < -min_extent or int(indices.max()) >= min_extent:
        return None
    flat = indices.ravel().astype(np.int64)
    if isinstance(extent, int):
        flat %= extent
    elif flat.min() < 0 <= flat.max():
        return None
    step = int(flat[1] - flat[0]) if flat.size > 1 else 1
    if step == 0 or (np.diff(flat) != step).any():
        return None
    start = int(flat[0]) + (extent if flat[0] < 0 else 0)
    return make_slice(x, normalize_axis(axis, x.ndim), start, step, flat.size)


def make_slice(x: Expr, axis: int, start: Size, step: int, count: Size) -> Expr:
    """Slice `count` elements of `x` along `axis` from `start` by `step`. All must be in range."""
    if (start, step, count) == (0, 1, x.shape[axis]):
        return x
    starts, steps = (
        replace_item((0,) * x.ndim, axis, start),
        replace_item((1,) * x.ndim, axis, step),
    )
    return Slice(starts, steps, replace_item(x.shape, axis, count))(x)
