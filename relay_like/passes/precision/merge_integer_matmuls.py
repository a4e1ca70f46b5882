"""Merge integer matmuls that share an input and whose epilogues differ only in constants.

The Q, K and V projections become one kernel, with concatenated weights, scales and biases.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from itertools import accumulate

import numpy as np

from relay_like import ops
from relay_like.ir.expr import Call, Constant, Expr, Module, find_consumers, list_nodes
from relay_like.ops.elementwise import Pointwise
from relay_like.ops.nn import Matmul
from relay_like.passes.precision.quantized_values import MAX_DEPTH
from relay_like.passes.rewrite import RewriteContext, rewrite_graph
from relay_like.patterns import get_scalar_value, match_op
from tir import sizes


def merge_integer_matmuls(mod: Module) -> Module:
    """Return `mod` with each group of sibling integer matmuls replaced by slices of one matmul."""
    nodes = list_nodes(mod.main.roots)
    consumers, outputs = find_consumers(nodes), set(mod.main.roots)
    siblings: defaultdict[Expr, list[Expr]] = defaultdict(list)
    for node in nodes:
        op = match_op(node, Matmul)
        is_layer = (
            op
            and op.accumulator_dtype
            and isinstance(node.args[1], Constant)
            and node.args[1].ndim == 2
        )
        if is_layer and (result := _find_epilogue_end(node, consumers, outputs)) not in outputs:
            siblings[node.args[0]].append(result)
    groups = {
        result: results
        for results in siblings.values()
        if len(set(results)) == len(results) > 1
        and _concat_columns(results[0], results, _get_column_counts(results))
        for result in results
    }
    merged: dict[Expr, Expr | None] = {}

    def slice_merged_result(call: Call, context: RewriteContext) -> Expr | None:
        if not (results := groups.get(context.original)):
            return None
        if results[0] not in merged:
            merged[results[0]] = _concat_columns(call, results, _get_column_counts(results))
        merged_result = merged[results[0]]
        assert merged_result is not None
        stop = list(accumulate(_get_column_counts(results)))[results.index(context.original)]
        return ops.slice_axis(merged_result, -1, stop - call.shape[-1], stop)

    return rewrite_graph(mod, slice_merged_result) if groups else mod


def _get_column_counts(results: Sequence[Expr]) -> list[int]:
    return [sizes.to_static(result.shape[-1], "the column count of a layer") for result in results]


def _find_epilogue_end(
    node: Expr, consumers: Mapping[Expr, list[Call]], outputs: set[Expr]
) -> Expr:
    """Return the last node in the chain of single-consumer element-wise calls after `node`."""
    while node not in outputs and len(consumers[node]) == 1:
        (consumer,) = consumers[node]
        if not isinstance(consumer.op, Pointwise) or consumer.shape != node.shape:
            break
        node = consumer
    return node


def _concat_columns(
    current: Expr, parts: Sequence[Expr], column_counts: Sequence[int], depth: int = 2 * MAX_DEPTH
) -> Expr | None:
    """Return one expression for `parts` concatenated along their last axis, or None.

    `current` is one of `parts`, with its operands already rewritten by this pass.
    """
    first = parts[0]
    if len({part.dtype for part in parts}) > 1 or not depth:
        return None
    if all(part is first for part in parts) and first.shape[-1:] in ((), (1,)):
        return current
    if len({part.shape[:-1] for part in parts}) > 1:
        return None
    values = [part.value for part in parts if isinstance(part, Constant)]
    if len(values) == len(parts):
        if first.size == 1 and {get_scalar_value(part) for part in parts} == {
            get_scalar_value(first)
        }:
            return first
        shapes = [(*values[0].shape[:-1], width) for width in column_counts]
        return Constant(
            np.concatenate(list(map(np.broadcast_to, values, shapes, strict=True)), axis=-1)
        )
    calls = [part for part in parts if isinstance(part, Call)]
    if len(calls) < len(parts) or len({call.op for call in calls}) > 1:
        return None
    op, operand_groups = calls[0].op, list(zip(*(call.args for call in calls), strict=True))
    if match_op(current, type(op)) != op:
        return None
    shares_data = isinstance(op, Matmul) and len(set(operand_groups[0])) == 1
    if not (shares_data or isinstance(op, Pointwise)):
        return None
    args = list(current.args[:shares_data])
    for arg, operand_group in list(zip(current.args, operand_groups, strict=True))[shares_data:]:
        if (concatenated := _concat_columns(arg, operand_group, column_counts, depth - 1)) is None:
            return None
        args.append(concatenated)
    return Call(op, tuple(args), tuple(dict.fromkeys(s for call in calls for s in call.sources)))
