"""Convert convolutions and matmuls with constant weights to 16-bit operands.

Only storage has reduced precision. Accumulators, epilogues, softmax, normalization and attention
use float32, and the model's inputs and outputs keep their dtypes.
"""

from dataclasses import replace
from functools import cache

import ml_dtypes
import numpy as np

from relay_like import ops
from relay_like.interpreter import fold
from relay_like.ir.expr import Call, Constant, Expr, Module
from relay_like.ops.elementwise import Cast
from relay_like.ops.nn import Conv, Matmul
from relay_like.passes.precision.quantized_values import (
    Arithmetic,
    get_selected_operands,
    hoist_conversion,
)
from relay_like.passes.precision.storage_dtypes import (
    find_precision_rejection,
    list_layers,
    rewrite_low_precision_layers,
)
from relay_like.passes.rejection import Rejection
from relay_like.passes.rewrite import RewriteContext, rewrite_graph
from relay_like.patterns import match_op


def reduce_float_precision(mod: Module, arithmetic: Arithmetic) -> Module:
    """Return `mod` with the operands of eligible layers stored as `arithmetic.float_dtype`."""
    if (dtype := arithmetic.float_dtype) == "float32":
        return mod

    @cache  # Unrolled loop iterations share their weights.
    def downcast_weight(x: Expr) -> Constant:
        return Constant(np.asarray(fold(x), dtype))

    def rebuild_layer(layer: Call, data: Expr) -> Expr:
        assert isinstance(layer.op, Conv | Matmul)
        operands = ops.cast(data, dtype), downcast_weight(layer.args[1])
        return Call(replace(layer.op, accumulator_dtype="float32"), operands, layer.sources)

    def is_upcast(x: Expr) -> bool:
        return x.dtype == "float32" and bool(match_op(x, Cast)) and x.args[0].dtype == dtype

    def downcast_tensor(x: Expr) -> Expr:
        return x.args[0] if is_upcast(x) else ops.cast(x, dtype)

    def sink_upcast(call: Call, context: RewriteContext) -> Expr | None:
        operands = get_selected_operands(call)
        if len(operands) == len(call.args) > 0 and all(map(is_upcast, operands)):
            return ops.cast(call.op(*map(downcast_tensor, operands)), "float32")
        return None

    def hoist_downcast(call: Call, context: RewriteContext) -> Expr | None:
        is_downcast = call.op == Cast(dtype) and call.args[0].dtype == "float32"
        return hoist_conversion(call.args[0], downcast_tensor, context) if is_downcast else None

    layers = {layer for layer in list_layers(mod) if not find_downcast_rejection(layer, dtype)}
    rewritten = rewrite_low_precision_layers(
        mod, layers, lambda _, x: ops.cast(downcast_tensor(x), "float32"), rebuild_layer
    )
    mod = mod.with_roots(rewritten[x] for x in mod.main.roots)
    return rewrite_graph(mod, sink_upcast, hoist_downcast)


def find_downcast_rejection(layer: Call, dtype: str) -> Rejection | None:
    """Return the reason that `layer` cannot use `dtype` operands, or None if it can."""
    if rejection := find_precision_rejection(layer):
        return rejection
    weight = np.asarray(fold(layer.args[1]))
    max_abs = float(np.maximum(weight.max(), -weight.min()))
    limits = ml_dtypes.finfo(dtype)  # type: ignore[no-untyped-call]
    fits = max_abs == 0 or float(limits.smallest_normal) <= max_abs <= float(limits.max)
    if fits:
        return None
    return Rejection(f"the maximum weight magnitude, {max_abs:g}, is outside the range of {dtype}")
