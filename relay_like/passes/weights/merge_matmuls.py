"""Merge matmuls that share an input and have constant weights, such as Q, K and V projections."""

from collections import defaultdict
from collections.abc import Hashable
from dataclasses import replace
from functools import cache
from typing import NamedTuple

import numpy as np

from relay_like import ops
from relay_like.ir.expr import Array, Call, Constant, Expr, Module, Op, find_consumers, list_nodes
from relay_like.ops.block_quantized import BlockMatmul
from relay_like.ops.elementwise import Pointwise
from relay_like.ops.nn import Matmul
from relay_like.passes.rewrite import RewriteContext, rewrite_graph
from relay_like.patterns import match_constant_operand, match_op
from schedules.workloads.block_format import PANEL_WIDTH


class _Layer(NamedTuple):
    matmul: Call
    result: Call  # The matmul, or the bias addition that follows it.
    weights: tuple[Constant, ...]
    bias: Array | None

    @property
    def stored_width(self) -> int:
        """The number of columns, including the padding of a packed matrix."""
        if isinstance(op := self.matmul.op, BlockMatmul):
            return op.block_format.panel_count * PANEL_WIDTH
        return self.weights[0].shape[1]


def merge_matmuls(mod: Module) -> Module:
    """Return `mod` with each group of sibling matmuls replaced by slices of one matmul."""
    column_offsets: dict[Expr, tuple[list[_Layer], _Layer, int]] = {}
    for layers in _find_sibling_layers(mod):
        start = 0
        for layer in layers:
            column_offsets[layer.result] = layers, layer, start
            start += layer.stored_width
    merged: dict[Expr, Expr] = {}

    @cache  # Unrolled loop iterations share their weights.
    def concat_weights(axis: int, *weights: Constant) -> Constant:
        return Constant(np.concatenate([weight.value for weight in weights], axis))

    def slice_merged_result(call: Call, context: RewriteContext) -> Expr | None:
        if context.original not in column_offsets:
            return None
        layers, layer, start = column_offsets[context.original]
        key = layers[0].result
        if key not in merged:
            biased = match_constant_operand(call, "add")
            axis = 0 if isinstance(layer.matmul.op, BlockMatmul) else 1
            operands = zip(*(sibling.weights for sibling in layers), strict=True)
            weights = [concat_weights(axis, *operand) for operand in operands]
            merged[key] = _build_merged_matmul(
                (biased[0] if biased else call).args[0], weights, layers
            )
        return ops.slice_axis(merged[key], -1, start, start + call.shape[-1])

    return rewrite_graph(mod, slice_merged_result)


def _find_sibling_layers(mod: Module) -> list[list[_Layer]]:
    """Return the groups of two or more mergeable layers in `mod` that share an input."""
    nodes = list_nodes(mod.main.roots)
    consumers, outputs = find_consumers(nodes), set(mod.main.roots)
    layers_by_input: defaultdict[Hashable, list[_Layer]] = defaultdict(list)
    for node in nodes:
        if not (isinstance(node, Call) and node.size and node.args and node.args[0].size):
            continue
        weights = tuple(x for x in node.args[1:] if isinstance(x, Constant))
        is_matrix = node.op == Matmul() and node.args[1].ndim == 2
        if len(weights) < len(node.args) - 1 or not (is_matrix or match_op(node, BlockMatmul)):
            continue
        result, bias = node, None
        if len(consumers[node]) == 1 and node not in outputs:
            biased = match_constant_operand(consumers[node][0], "add")
            if biased and biased[1].shape[-1:] == (biased[1].size,) == node.shape[-1:]:
                result, bias = consumers[node][0], biased[1].value.reshape(-1)
        # A layer with an activation is not merged, so that the activation fuses into its kernel.
        if result not in outputs and not any(match_op(x, Pointwise) for x in consumers[result]):
            key = node.args[0], _resize_matmul(node.op, 1), *(x.dtype for x in weights)
            layers_by_input[key].append(_Layer(node, result, weights, bias))
    return [layers for layers in layers_by_input.values() if len(layers) > 1]


def _resize_matmul(op: Op, column_count: int) -> Op:
    if not isinstance(op, BlockMatmul):
        return op
    return replace(op, block_format=replace(op.block_format, column_count=column_count))


def _build_merged_matmul(a: Expr, weights: list[Constant], layers: list[_Layer]) -> Expr:
    source_names = tuple(
        dict.fromkeys(s for x in layers for s in x.matmul.sources + x.result.sources)
    )
    op = _resize_matmul(layers[0].matmul.op, sum(x.stored_width for x in layers))
    matmul = Call(op, (a, *weights), source_names)
    if all(layer.bias is None for layer in layers):
        return matmul
    biases = [np.zeros(x.stored_width, matmul.dtype) for x in layers]
    for padded, layer in zip(biases, layers, strict=True):
        if layer.bias is not None:
            padded[: layer.bias.size] = layer.bias
    return replace(ops.add(matmul, Constant(np.concatenate(biases))), sources=source_names)
