"""Find the convolutions for which Winograd's rounding error could be amplified.

A direct convolution preserves properties that Winograd's transforms do not: the sign of a sum of
non-negative terms, exact integer results, and equal results for equal windows. They matter when
the filters are fixed rather than learned, and when a singular or discontinuous operator follows.
"""

import math
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from relay_like.ir.expr import Array, Call, Constant, Expr, Module, find_consumers, list_nodes
from relay_like.ops.elementwise import Cast, Elementwise, Pointwise, Where
from relay_like.ops.nn import Conv, Matmul, Pool
from relay_like.ops.reductions import LayerNorm, Reduce
from relay_like.ops.sorting import Argsort
from relay_like.ops.views import View
from relay_like.patterns import is_function, match_op, remove_broadcast
from tir.ir import dtypes, sizes

MAX_FIXED_MAGNITUDES = 32  # Learned weights have more distinct magnitudes, even after rounding.
SAMPLE_SIZE = 4096
MIN_WINOGRAD_CHANNELS = 128  # From this width, Winograd is faster on any target.
MIN_READ_FRACTION = 0.7  # Of (channel, filter) pairs, ignoring pruned channels and filters.
DISCONTINUOUS_FUNCTIONS = ("floor", "ceil", "round", "rem", "mod", "tan")
BOUNDED_DOMAIN_FUNCTIONS = ("asin", "acos", "acosh", "atanh")
COMPARISONS = ("eq", "ne", "lt", "le")
SINGULAR_OPERANDS = {"sqrt": 0, "log": 0, "pow": 0, "div": 1}  # Index; singular at 0.


def find_winograd_rejections(mod: Module) -> dict[Expr, str]:
    """Return the reason for each 1-D or 2-D convolution in `mod` that must not use Winograd."""
    order = list_nodes(mod.main.roots)
    convolutions = [node for node in order if _is_winograd_candidate(node)]
    if not convolutions:
        return {}
    sensitive_consumers = _find_sensitive_consumers(order, _is_sum)
    # Behind a 1x1 convolution, only ties matter.
    amplified = _find_sensitive_consumers(order, lambda x: _is_sum(x) or isinstance(x.op, Conv))
    rejections: dict[Expr, str] = {}
    for node in convolutions:
        weight = node.args[1]
        if isinstance(weight, Constant) and (reason := _describe_fixed_filters(weight.value)):
            rejections[node] = f"the filters are fixed: {reason}"
        elif node in amplified or (
            node in sensitive_consumers and not _follows_winograd(node, rejections)
        ):
            rejections[node] = (
                f"the result reaches {sensitive_consumers[node]}, which is singular or "
                "discontinuous"
            )
    return rejections


def _is_winograd_candidate(node: Expr) -> bool:
    op = match_op(node, Conv)
    if op is None or node.ndim not in (3, 4) or op.groups != 1 or node.dtype not in dtypes.FLOATS:
        return False
    return node.args[1].size not in (0, sizes.compute_product(node.args[1].shape[-2:]))


def _follows_winograd(node: Expr, rejections: Mapping[Expr, str]) -> bool:
    """Return whether the data of `node` comes from a wide Winograd layer, which broke its ties."""
    source = node.args[0]
    while isinstance(source, Call) and isinstance(source.op, Pointwise | View | Pool):
        source = next((arg for arg in source.args if not arg.is_constant), source.args[0])
    op = match_op(source, Conv)
    if op is None or not _is_winograd_candidate(source) or source in rejections:
        return False
    channel_counts = map(sizes.get_min, source.args[1].shape[-2:])
    return {*op.strides, *op.dilations} == {1} and min(channel_counts) >= MIN_WINOGRAD_CHANNELS


def _describe_fixed_filters(weight: Array) -> str | None:
    """Describe why `weight` [row, column, channel, filter] is not learned, or return None."""
    weight = np.array(weight, ndmin=4, copy=None)
    sample = weight[:, :, : math.ceil(SAMPLE_SIZE / weight[:, :, 0].size)]
    if np.count_nonzero(sample) < sample.size * MIN_READ_FRACTION:  # It may not be representative.
        sample = weight
    values = sample[sample != 0].astype(np.float32)
    if not values.size or values.min() > 0 or values.max() < 0:
        return "the weights have one sign"
    if (values == np.rint(values)).all():
        return "the weights are integers"
    if np.unique(np.abs(values)).size <= MAX_FIXED_MAGNITUDES:
        return f"the weights have at most {MAX_FIXED_MAGNITUDES} distinct magnitudes"
    if not (sample != 0).any(axis=(2, 3)).all():
        return "a tap is zero in every filter"
    if np.allclose(np.abs(sample), np.abs(sample[::-1, ::-1]), rtol=1e-4, atol=0):
        return "the windows are symmetric"
    # The run-time guard checks a vector of filters together, so they must read the same channels.
    is_read = (sample != 0).any(axis=(0, 1))
    if is_read[is_read.any(axis=1)][:, is_read.any(axis=0)].mean() < MIN_READ_FRACTION:
        return "the filters read different channels"
    return None


def _find_sensitive_consumers(
    order: Sequence[Expr], is_sum: Callable[[Call], bool]
) -> dict[Expr, str]:
    """Map each node to the name of a sensitive operator that it reaches with no sum in between."""
    consumers, lower_bounds = find_consumers(order), _compute_lower_bounds(order)
    reached: dict[Expr, str] = {}
    # A piecewise function's threshold keeps each formula away from its singular points.
    piecewise: set[Expr] = set()
    for node in reversed(order):
        if not isinstance(node, Call) or is_sum(node):
            continue
        if node in reached:
            reached.update(dict.fromkeys(node.args, reached[node]))
        is_inside = consumers[node] and piecewise.issuperset(consumers[node])
        if _is_piecewise_function(node) or (is_inside and isinstance(node.op, Pointwise)):
            piecewise.add(node)
        else:
            reached.update(dict.fromkeys(_get_sensitive_operands(node, lower_bounds), node.op.name))
    return reached


def _is_sum(call: Call) -> bool:
    """Return whether `call` sums many elements, with a rounding error similar to Winograd's.

    Softmax and a 1x1 convolution do not count: as a network's head, they preserve ties.
    """
    if isinstance(call.op, Conv):
        return math.prod(call.args[1].shape[:-2]) != 1
    if isinstance(call.op, Reduce | Pool):
        return call.op.combine == "add"
    return isinstance(call.op, Matmul | LayerNorm)


def _get_sensitive_operands(call: Call, lower_bounds: Mapping[Expr, float]) -> Sequence[Expr]:
    """Return the operands of `call` in which a rounding error can be amplified without bound."""
    if isinstance(call.op, Cast):
        return () if call.dtype in (*dtypes.FLOATS, dtypes.BFLOAT16) else call.args
    if isinstance(call.op, Argsort) or is_function(
        call, *DISCONTINUOUS_FUNCTIONS, *BOUNDED_DOMAIN_FUNCTIONS
    ):
        return call.args
    if is_function(call, *COMPARISONS):
        is_nan_test = call.args[0] is call.args[1]
        return () if is_nan_test else call.args
    if isinstance(call.op, Elementwise) and call.op.function in SINGULAR_OPERANDS:
        index = SINGULAR_OPERANDS[call.op.function]
        is_smooth = call.op.function == "pow" and lower_bounds[call.args[1]] >= 2
        if not is_smooth and lower_bounds[call.args[index]] <= 0:
            return (call.args[index],)
    return ()


def _is_piecewise_function(call: Call) -> bool:
    """Return whether `call` selects a formula by a constant threshold, as leaky ReLU does."""
    if not isinstance(call.op, Where) or not is_function(call.args[0], *COMPARISONS):
        return False
    has_threshold = any(operand.is_constant for operand in call.args[0].args)
    return has_threshold and not any(branch.is_constant for branch in call.args[1:])


def _compute_lower_bounds(order: Sequence[Expr]) -> dict[Expr, float]:
    """Return a lower bound for each node of `order`, which lists operands first."""
    bounds: dict[Expr, float] = {}
    for node in order:
        operands = [bounds[arg] for arg in node.args]
        if (
            isinstance(node, Constant)
            and 0 < (values := remove_broadcast(node.value)).size <= SAMPLE_SIZE
        ):
            bounds[node] = float(values.min())
        elif is_function(node, "add"):
            bounds[node] = sum(operands)
        elif is_function(node, "max"):
            bounds[node] = max(operands)
        elif is_function(node, "min") or match_op(node, Cast):
            bounds[node] = min(operands)
        elif is_function(node, "mul") and min(operands) >= 0:
            bounds[node] = math.prod(operands)
        elif match_op(node, View):
            bounds[node] = operands[0]
        elif is_function(node, "sqrt") and operands[0] > 0:
            bounds[node] = math.sqrt(operands[0])
        elif is_function(node, "exp", "abs", "sigmoid", "sqrt") or (
            is_function(node, "mul") and node.args[0] is node.args[1]
        ):
            bounds[node] = 0
        else:
            bounds[node] = -math.inf
    return bounds
