"""Restate attention with grouped queries or a band mask in the form that its kernel fuses."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from relay_like import ops
from relay_like.ir.expr import (
    Call,
    Expr,
    Module,
    SizeDefinition,
    list_functions,
    list_nodes,
    list_postorder,
)
from relay_like.ops.band_softmax import BandSoftmax
from relay_like.ops.elementwise import Pointwise
from relay_like.ops.nn import Matmul
from relay_like.ops.reductions import Softmax
from relay_like.ops.views import BroadcastTo, Reshape
from relay_like.passes.attention.bands import extract_band
from relay_like.passes.attention.steps import StepMatcher
from relay_like.passes.rewrite import RewriteContext, rewrite_graph
from relay_like.patterns import (
    apply_views,
    expand_to_rank,
    is_nan_guard,
    make_reshape,
    make_transpose,
    match_op,
    split_views,
)
from tir import sizes
from tir.ir.layout import Layout, Shape

MAX_SCORE_CALLS = 48


class _Pattern(NamedTuple):
    """`product`, the element-wise calls and reshapes in `chain`, and the value matmul."""

    product: Call
    chain: list[Call]  # operands first, ending with the weights
    softmax: Call


def normalize_attention(mod: Module) -> Module:
    """Return `mod` with repeated keys and values broadcast, and masks turned into bands.

    Queries become [..., key heads, group, length, features]. Other attention is unchanged.
    """
    # The count of nested functions distinguishes a body's symbols from an enclosing function's.
    matcher = StepMatcher(f"mask_offset_{len(list_functions(mod.main))}_")

    def rewrite_attention(call: Call, context: RewriteContext) -> Expr | None:
        pattern = _match_attention(call, context)
        return pattern and _rewrite_pattern(call, pattern, matcher)

    mod = rewrite_graph(mod, rewrite_attention)
    return _add_size_definitions(mod, list(matcher.size_definitions.values()))


def _is_batch_reshape(node: Expr) -> bool:
    return match_op(node, Reshape) is not None and node.shape[-2:] == node.args[0].shape[-2:]


def _match_attention(call: Call, context: RewriteContext) -> _Pattern | None:
    if call.op != Matmul() or call.dtype != "float32" or not (call.size and call.args[0].size):
        return None
    weights = call.args[0]
    if weights.shape[:-2] != call.shape[:-2] or call.args[1].is_constant:
        return None
    while _is_batch_reshape(weights):
        weights = weights.args[0]
    softmax = weights.args[2] if is_nan_guard(weights) else weights
    if not (isinstance(softmax, Call) and (op := match_op(softmax, Softmax))):
        return None
    budget = iter(range(MAX_SCORE_CALLS))

    def list_score_operands(node: Expr) -> Sequence[Expr]:
        is_link = node is softmax or match_op(node, Pointwise) or _is_batch_reshape(node)
        if not is_link or next(budget, None) is None:
            return ()
        return [
            x
            for x in node.args
            if (x.shape[-2:] == softmax.shape[-2:] and x.dtype == "float32")
            or x.args == (softmax, softmax)
        ]

    nodes = list_postorder([call.args[0]], list_score_operands)
    products = [x for x in nodes if match_op(x, Matmul) and x.size == softmax.size]
    if op.axis != softmax.ndim - 1 or len(products) != 1 or not isinstance(products[0], Call):
        return None
    dependents: dict[Expr, None] = {products[0]: None}
    for node in nodes:
        if not dependents.keys().isdisjoint(node.args):
            dependents[node] = None
    chain = [x for x in dependents if isinstance(x, Call)]
    # No other call may read the scores, or they would be computed twice.
    uses = [arg for node in (*chain, call) for arg in node.args]
    if any(context.use_counts[x] > uses.count(x) or x.size != softmax.size for x in chain):
        return None
    if not all(x is softmax or match_op(x, Pointwise) or _is_batch_reshape(x) for x in chain[1:]):
        return None
    return _Pattern(chain[0], chain[1:], softmax)


def _rewrite_pattern(call: Call, pattern: _Pattern, matcher: StepMatcher) -> Expr | None:
    product, chain, softmax = pattern
    (q, k), v, batch = product.args, call.args[1], softmax.shape[:-2]
    keys, values = _match_repeated_heads(k, True), _match_repeated_heads(v, False)
    new_batch, group_size = batch, keys[1] if keys and values and keys[1] == values[1] else 1
    head_count = sizes.divide_exactly(batch[-1], group_size) if batch else None
    matrix_count = sizes.compute_product(batch)
    is_grouped = group_size > 1 and all(
        sizes.compute_product(x.shape[:-2]) == matrix_count for x in (k, v)
    )
    if keys and values and is_grouped and head_count:
        new_batch = (*batch[:-1], head_count, group_size)
        k, v = (make_reshape(x, (*new_batch[:-1], 1, *x.shape[-2:])) for x in (keys[0], values[0]))
        k = make_transpose(k, (*range(k.ndim - 2), -1, -2))
    else:
        k, v = _regroup(k, product.shape[:-2], batch), _regroup(v, call.shape[:-2], batch)
    banded = extract_band(softmax.args[0], matcher)
    if not banded and new_batch == batch:
        return None
    assert isinstance(softmax.op, Softmax)
    unmasked = banded[0] if banded else softmax.args[0]
    new_product = Call(Matmul(), (_regroup(q, product.shape[:-2], new_batch), k), product.sources)
    if (scores := _rebuild_scores(unmasked, product, new_product)) is None:
        return None
    op = (
        BandSoftmax(banded[1], softmax.op.zero_masked_rows)
        if banded
        else replace(softmax.op, axis=scores.ndim - 1)
    )
    weights: Expr = Call(op, (scores,), softmax.sources)
    if any(is_nan_guard(x) and x.args[2] is softmax for x in chain):
        weights = ops.where(ops.not_equal(weights, weights), 0.0, weights)
    return make_reshape(Call(Matmul(), (weights, v), call.sources), call.shape)


def _rebuild_scores(scores: Expr, product: Call, new_product: Call) -> Expr | None:
    """Return `scores`, an element-wise function of `product`, in the shape of `new_product`."""
    rebuilt: dict[Expr, Expr] = {product: new_product}

    def list_operands(node: Expr) -> Sequence[Expr]:
        is_link = match_op(node, Pointwise) or _is_batch_reshape(node)
        return node.args if is_link and node.shape[-2:] == product.shape[-2:] else ()

    for node in list_postorder([scores], list_operands):
        if isinstance(node, Call) and not rebuilt.keys().isdisjoint(list_operands(node)):
            operands = tuple(
                rebuilt.get(x) or _regroup(x, node.shape[:-2], new_product.shape[:-2])
                for x in node.args
            )
            is_reshape = isinstance(node.op, Reshape)
            rebuilt[node] = operands[0] if is_reshape else Call(node.op, operands, node.sources)
    return rebuilt.get(scores)


def _regroup(x: Expr, batch: Shape, new_batch: Shape) -> Expr:
    """Return `x`, whose batch axes broadcast to `batch`, with those reshaped to `new_batch`."""
    if batch == new_batch or set(x.shape[:-2]) <= {1}:
        return x if batch == new_batch or x.ndim <= 2 else make_reshape(x, x.shape[-2:])
    x = expand_to_rank(x, len(batch) + 2)
    layout = Layout.dense(x.shape[:-2]).broadcast(batch).reshape(new_batch)
    if layout is None:
        return make_reshape(ops.broadcast_to(x, batch + x.shape[-2:]), new_batch + x.shape[-2:])
    extents = (n if stride else 1 for n, stride in zip(new_batch, layout.strides, strict=True))
    return make_reshape(x, (*extents, *x.shape[-2:]))


def _match_repeated_heads(x: Expr, is_transposed: bool) -> tuple[Expr, int] | None:
    """Return (matrices, count) if the batch of `x` has each of `matrices` `count` times in a row.

    If `is_transposed`, the matrices of `x` are the transposes of `matrices`.
    """
    base, views = split_views(x)
    positions = [index for index, view in enumerate(views) if isinstance(view, BroadcastTo)]
    if len(positions) != 1:
        return None
    source = apply_views(base, views[: positions[0]])
    repeated = views[positions[0]](source)
    layout: Layout | None = Layout.dense(repeated.shape)
    for view in views[positions[0] + 1 :]:
        layout = layout and view.transform_layout(layout)
    if layout and is_transposed:
        layout = layout.transpose([*range(x.ndim - 2), -1, -2])
    source_shape = (1,) * (repeated.ndim - source.ndim) + source.shape
    axes = [axis for axis, size in enumerate(source_shape) if size != repeated.shape[axis]]
    if not layout or layout != Layout.dense(layout.shape) or len(axes) != 1:
        return None
    count, matrix_shape = repeated.shape[axes[0]], layout.shape[-2:]
    is_matrix = sizes.compute_product(source_shape[axes[0] :]) == sizes.compute_product(
        matrix_shape
    )
    if not (isinstance(count, int) and is_matrix and x.size == repeated.size):
        return None
    return make_reshape(source, (*source_shape[: axes[0]], *matrix_shape)), count


def _add_size_definitions(mod: Module, candidates: Sequence[SizeDefinition]) -> Module:
    """Return `mod` with each of `candidates` that it uses inserted before its first use."""
    if not candidates:
        return mod
    pending, definitions = {x.symbol: x for x in candidates}, []
    for following in (*mod.main.size_definitions, None):
        for node in list_nodes([following.value] if following else mod.main.roots):
            symbols = node.symbols if isinstance(node, Call) else ()
            definitions += [pending.pop(x) for x in symbols if x in pending]
        definitions += [following] if following else []
    return Module(replace(mod.main, size_definitions=tuple(definitions)))
