"""Match an int8 tensor as a sequence of operations that the accelerator's accumulator can apply."""

from typing import NamedTuple

import numpy as np

from loopwright_runtime.vta.encoding import MAX_PORTABLE_SHIFT
from loopwright_runtime.vta.geometry import Geometry
from relay_like.interpreter import fold
from relay_like.ir.expr import Array, Call, Expr
from relay_like.ops.elementwise import Cast, Elementwise
from relay_like.ops.nn import Conv, Matmul
from relay_like.passes.offload.mapping import LayerMapping, map_layer
from relay_like.passes.precision.storage_dtypes import is_layer
from relay_like.passes.rejection import Rejection
from relay_like.patterns import match_commutative, match_op
from tir import sizes
from tir.vta.intrinsics import ALU_OPCODES

MAX_OPERATIONS = 12  # so that their operands fit in the smallest accumulator


class LayerTerm(NamedTuple):
    """Add the convolution or matmul `layer`."""

    layer: Call
    mapping: LayerMapping


class ScaledTerm(NamedTuple):
    """Add the int8 tensor `data`, times an int8 for each channel."""

    data: Expr
    multipliers: Array


class VectorOperation(NamedTuple):
    """Apply `function` to the accumulator and an int32 for each channel."""

    function: str
    values: Array


Operation = LayerTerm | ScaledTerm | VectorOperation


def get_channel_values(operand: Expr, result: Expr) -> Array | None:
    """Return the value of `operand` for each channel of `result`, if it is such a constant."""
    if not operand.is_constant or operand.size not in (1, *operand.shape[-1:]):
        return None
    channel_count = sizes.to_static(result.shape[-1], "a channel count")
    return np.broadcast_to(np.asarray(fold(operand)).ravel(), channel_count)


def map_integer_layer(layer: Call, geometry: Geometry) -> LayerMapping | Rejection:
    """Return the mapping of `layer`, or the reason that its shape or its dtypes have none."""
    assert isinstance(layer.op, Conv | Matmul)
    is_channels_first = isinstance(layer.op, Conv) and not layer.op.channels_last
    if not is_channels_first and isinstance(mapping := map_layer(layer, geometry), Rejection):
        return mapping
    dtypes = *(x.dtype for x in layer.args), layer.dtype
    if is_channels_first or dtypes != ("int8", "int8", "int32") or layer.op.pad_value:
        return Rejection("the layer was not quantized for the accelerator")
    return mapping


def match_operations(root: Expr, geometry: Geometry) -> list[Operation] | None:
    """Return the operations whose result `root` truncates to int8, the first of which is a term."""
    if not match_op(root, Cast) or (root.dtype, root.args[0].dtype) != ("int8", "int32"):
        return None
    if root.is_constant or not root.ndim or not sizes.is_static(root.shape) or not root.size:
        return None
    node, operations = root.args[0], list[Operation]()
    while len(operations) < MAX_OPERATIONS:
        if term := _match_term(node, geometry):
            return [term, *reversed(operations)]
        if not (match := _match_last_operation(node, geometry)):
            break
        node, operation = match
        operations.append(operation)
    return None


def _match_last_operation(node: Expr, geometry: Geometry) -> tuple[Expr, Operation] | None:
    """Return the accumulator before `node`, and the operation that `node` applies to it."""
    if not (op := match_op(node, Elementwise)) or op.function not in ALU_OPCODES:
        return None
    orders = [node.args] if op.function == "shr" else [node.args, node.args[::-1]]
    for accumulator, operand in orders:
        if accumulator.shape != node.shape:
            continue
        if (values := get_channel_values(operand, node)) is not None:
            if op.function != "shr" or 0 <= values.min() <= values.max() <= MAX_PORTABLE_SHIFT:
                return accumulator, VectorOperation(op.function, values)
        elif (
            op.function == "add"
            and operand.shape == node.shape
            and (term := _match_term(operand, geometry))
        ):
            return accumulator, term
    return None


def _match_term(node: Expr, geometry: Geometry) -> LayerTerm | ScaledTerm | None:
    if isinstance(node, Call) and is_layer(node):
        mapping = map_integer_layer(node, geometry)
        return None if isinstance(mapping, Rejection) else LayerTerm(node, mapping)
    for widened, factor in match_commutative(node, "mul"):
        if match_op(widened, Cast) and widened.args[0].dtype == "int8":
            values = get_channel_values(factor, node) if widened.shape == node.shape else None
            if values is not None and (values.astype(np.int8) == values).all():
                return ScaledTerm(widened.args[0], values.astype(np.int8))
    return None
