"""Estimate the nonzero fraction of convolution and matmul inputs. Estimates affect only speed."""

import math
from collections.abc import Iterable, Mapping
from itertools import islice

import numpy as np

from loopwright_runtime import UserError
from relay_like.interpreter import trace_module
from relay_like.ir.expr import Array, Call, Expr, Module, list_nodes
from relay_like.ops.elementwise import Cast
from relay_like.ops.injective import Injective
from relay_like.ops.movement import Concat
from relay_like.ops.nn import Conv, Matmul, Pool
from relay_like.ops.quantized import Quantize
from relay_like.ops.views import View
from relay_like.patterns import get_scalar_value, is_function, match_constant_operand, match_op
from tir import sizes

MAX_POOL_DENSITY = 0.8
DENSITY_LEVELS = 20  # Rounding lets similar kernels share one compilation and tuning task.
MAX_SAMPLES = 4  # The density varies little between inputs, and the interpreter is slow.


def estimate_densities(mod: Module) -> dict[Expr, float]:
    """Return the density of each node of `mod`, estimated from the graph's structure."""
    densities: dict[Expr, float] = {}
    for node in list_nodes(mod.main.roots):
        densities[node] = (
            _estimate_call_density(node, densities) if isinstance(node, Call) and node.size else 1.0
        )
    return {node: _round_density(density) for node, density in densities.items()}


def measure_densities(mod: Module, samples: Iterable[Mapping[str, Array]]) -> dict[Expr, float]:
    """Return the density of each anchor's data in `mod`, on the first MAX_SAMPLES `samples`."""
    if isinstance(samples, Mapping | str) or not isinstance(samples, Iterable):
        raise UserError(
            "`samples` must be a list of input dicts, [{name: array}, ...], not "
            f"{type(samples).__name__}"
        )
    feeds = list(islice(samples, MAX_SAMPLES))
    if not feeds:
        raise UserError("`samples` is empty; pass at least one dict of inputs, or None")
    anchors = [x for x in list_nodes(mod.main.roots) if match_op(x, Conv) or match_op(x, Matmul)]
    densities: dict[Expr, list[float]] = {x.args[0]: [] for x in anchors if x.args[0].size}
    pad_values = {
        x.args[0]: op.pad_value for x in anchors if (op := match_op(x, Conv) or match_op(x, Matmul))
    }
    for feed in feeds:
        for node, value in trace_module(mod, feed, list(densities)):
            if node in densities and value.size:
                densities[node].append(np.count_nonzero(value != pad_values[node]) / value.size)
    return {
        node: _round_density(sum(density / len(measured) for density in measured))
        for node, measured in densities.items()
        if measured
    }


def _round_density(density: float) -> float:
    return max(round(density * DENSITY_LEVELS), 1) / DENSITY_LEVELS


def _estimate_relu_density(value: Expr) -> float:
    """Return the expected density of a ReLU of `value`.

    In trained networks wider layers are sparser: from 0.5 at 64 channels to 0.3 at 512. A residual
    sum is denser, since one of its terms is never negative.
    """
    channels = max(sizes.get_typical(value.shape[-1]), 1) if value.shape else 1
    residual = is_function(value, "add") and not any(arg.is_constant for arg in value.args)
    return min(0.5, max(0.3, 0.5 - 0.06 * math.log2(channels / 64)) + 0.1 * residual)


def _estimate_call_density(call: Call, densities: Mapping[Expr, float]) -> float:
    first = densities[call.args[0]] if call.args else 1.0
    if (match := match_constant_operand(call, "max")) and get_scalar_value(match[1]) == 0:
        return min(_estimate_relu_density(match[0]), densities[match[0]])
    if (match := match_constant_operand(call, "min")) and (get_scalar_value(match[1]) or 0) > 0:
        return densities[match[0]]
    if isinstance(call.op, Quantize) and get_scalar_value(call.args[2]) == call.op.low:
        return min(_estimate_relu_density(call), first)
    if is_function(call, "mul"):
        gated = [densities[arg] for arg in call.args if arg.shape == call.shape]
        return min(gated) if len(gated) == 1 else 1.0
    if isinstance(call.op, Concat):
        nonzero_count = sum(densities[arg] * sizes.get_typical(arg.size) for arg in call.args)
        return nonzero_count / max(sizes.get_typical(call.size), 1)
    if isinstance(call.op, Pool) and call.op.combine == "max" and first < 1:
        return MAX_POOL_DENSITY
    return first if isinstance(call.op, View | Injective | Cast) else 1.0
