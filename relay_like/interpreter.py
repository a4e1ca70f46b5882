"""The reference interpreter, which evaluates each operator's unscheduled stages in numpy."""

import functools
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

import tir
from loopwright_runtime import RANDOM_STATE, UserError
from relay_like.ir.expr import (
    Array,
    Call,
    Constant,
    Expr,
    Function,
    Module,
    Op,
    SizeDefinition,
    TensorType,
    TupleType,
    Var,
    list_nodes,
    list_postorder,
)
from relay_like.ops.control.bodies import ControlOp, Projection
from relay_like.ops.control.run_time_sizes import Require, check_condition_values, validate_size
from relay_like.ops.elementwise import Cast, Elementwise, Where
from relay_like.ops.generators import is_representable
from relay_like.ops.movement import Concat, GatherElements, GatherNd, Pad, Scatter, Take
from relay_like.ops.sorting import Argsort, evaluate_argsort
from relay_like.ops.views import Reshape, View
from relay_like.params import bind_params, make_initial_value, make_input_values
from relay_like.shapes import find_module_symbols, validate_value
from relay_like.size_folding import evaluate_size_arithmetic
from tir import sizes
from tir.analysis.interpreter import MAX_TEMPORARY_ELEMENTS, evaluate_elementwise
from tir.ir.dtypes import INTEGERS
from tir.ir.layout import Layout
from tir.ir.sizes import Bindings


@dataclass(frozen=True)
class Intercepted(Op):
    """Has the type rule of `op`, and is interpreted by calling `function` on the operand arrays."""

    name = "intercepted"

    op: Op
    function: Callable[..., Array] = field(repr=False)

    def infer_type(self, *args: TensorType) -> TensorType:
        return self.op.infer_type(*args)


class Evaluator:
    """Runs a module without passes or compilation, and keeps its state as a loaded model does."""

    def __init__(self, mod: Module, params: Mapping[str, Array] | None = None) -> None:
        self._mod = bind_params(mod, params)
        self._state: dict[str, Array] = {}  # An absent variable has its initial value.

    def run(self, feeds: Mapping[str, Array]) -> list[Array]:
        main = self._mod.main
        inputs = make_input_values(self._mod, feeds, self._state)
        bindings = _bind_input_symbols(inputs)
        results = _run_function(main, inputs, bindings)
        outputs = [np.array(results[output], order="C") for output in main.outputs]
        self._state = {
            x.var.name: _validate_next_state(x.var, results[x.next_value]) for x in main.states
        }
        return outputs

    def get_state(self) -> dict[str, Array]:
        bindings = {x: x.min for x in find_module_symbols(self._mod)}
        return {
            x.var.name: np.array(self._state.get(x.var.name, make_initial_value(x, bindings)))
            for x in self._mod.main.states
            if x.var.name != RANDOM_STATE
        }

    def set_state(self, arrays: Mapping[str, Array]) -> None:
        variables = {x.var.name: x.var for x in self._mod.main.states}
        if unknown := [name for name in arrays if name not in variables]:
            raise UserError(f"{unknown[:5]} are not states; the states are {list(variables)[:20]}")
        self._state |= {
            name: validate_value(variables[name], np.array(array), "state")
            for name, array in arrays.items()
        }

    def reset_state(self) -> None:
        self._state = {name: x for name, x in self._state.items() if name == RANDOM_STATE}

    def set_seed(self, seed: int) -> None:
        self._state[RANDOM_STATE] = np.array([seed, 0], np.uint64)


def _validate_next_state(var: Var, value: Array) -> Array:
    for declared, actual in zip(var.shape, value.shape, strict=True):
        if not sizes.get_min(declared) <= actual <= sizes.get_max(declared):
            raise UserError(
                f"the state {var.name!r} would have an extent of {actual}, outside "
                f"{sizes.format_ranges([declared])}: reset the state, or use a wider range"
            )
    return np.array(value)


def evaluate(
    mod: Module, params: Mapping[str, Array] | None, feeds: Mapping[str, Array]
) -> list[Array]:
    """Return the outputs of `mod` for `params` and `feeds`, without passes or compilation."""
    return Evaluator(mod, params).run(feeds)


def fold(expr: Expr) -> Array | None:
    """Return the (possibly strided) value of `expr` if it depends only on constants, else None."""
    if not expr.is_constant:
        return None
    if isinstance(expr, Constant):
        return expr.value
    return next(value for node, value in trace_values([expr], {}) if node is expr)


def fold_sizes(expr: Expr) -> Array | None:
    """Return the value of `expr` as an object array of sizes, in which a boolean is 0 or 1.

    Return None unless `expr` is integer or boolean arithmetic, movement or selection on constants
    and size tensors.
    """

    def is_foldable(node: Expr) -> bool:
        is_integer = node.dtype in (*INTEGERS, "bool")
        return is_integer and sizes.is_static(node.shape) and not isinstance(node, Var)

    order = list_postorder([expr], lambda x: x.args if is_foldable(x) and not x.is_constant else ())
    if not all(map(is_foldable, order)):
        return None
    values: dict[Expr, Array] = {}
    for node in order:
        if (constant := fold(node)) is not None:
            values[node] = constant.astype("uint8" if node.dtype == "bool" else node.dtype).astype(
                object
            )
        elif isinstance(node, Call):
            operands = [values[arg] for arg in node.args]
            value = evaluate_size_arithmetic(node, operands)
            value = _move_sizes(node, operands) if value is None else value
            if value is None or not all(is_representable(x, node.dtype) for x in value.flat):
                return None
            values[node] = value
    return values[expr]


def _move_sizes(call: Call, operands: Sequence[Array]) -> Array | None:
    """Evaluate a data movement `call` on object arrays, by moving their elements' indices."""
    op = call.op
    has_indices = isinstance(op, Take | GatherElements | GatherNd) or (
        isinstance(op, Scatter) and op.combine == "none"
    )
    if (
        not (has_indices or isinstance(op, View | Concat | Pad))
        or tir.find_size_symbols(op)
        or (has_indices and not sizes.is_static(operands[1].flat))
    ):
        return None
    elements: list[object] = [0]
    if isinstance(op, Pad):
        elements, op = [int(op.value)], Pad(op.pads, 0)
    arrays = []
    for position, operand in enumerate(operands):
        if has_indices and position == 1:
            arrays.append(operand.astype(np.int64))
        else:
            arrays.append(np.arange(operand.size).reshape(operand.shape) + len(elements))
            elements += operand.flat
    moved = _evaluate_op(op, TensorType(call.shape, "int64"), list(map(np.asarray, arrays)))
    return np.array(elements, object)[moved.ravel()].reshape(moved.shape)


def trace_values(
    roots: Sequence[Expr],
    inputs: Mapping[Expr, Array],
    size_definitions: Sequence[SizeDefinition] = (),
    outer_bindings: Bindings | None = None,
) -> Iterator[tuple[Expr, Array]]:
    """Yield each tensor reachable from `roots` with its value, released after its last use.

    Symbols take their values from `size_definitions`, and from `outer_bindings` or else the shapes
    of the arrays in `inputs`.
    """
    bindings = dict(_bind_input_symbols(inputs) if outer_bindings is None else outer_bindings)
    definitions = defaultdict(list)
    for definition in size_definitions:
        definitions[definition.value].append(definition)
    order = list_nodes([*definitions, *roots])
    use_counts = Counter(arg for node in order for arg in node.args)
    values: dict[Expr, Any] = {}  # An array, or a list of arrays for a tuple.
    for node in order:
        if not isinstance(node, Call):
            values[node] = node.value if isinstance(node, Constant) else inputs[node]
        else:
            operands = [values[arg] for arg in node.args]
            if isinstance(node.op, ControlOp):
                values[node] = node.op.interpret(operands, bindings, _run_body)
            elif isinstance(node.op, Projection):
                values[node] = operands[0][node.op.index]
            else:
                values[node] = evaluate_call(node, operands, bindings)
        for x in definitions.get(node, ()):
            bindings[x.symbol] = validate_size(x.symbol, int(values[node]), x.description, x.fix)
        if not isinstance(node.type, TupleType):
            yield node, values[node]
        for arg in node.args:
            use_counts[arg] -= 1
            if not use_counts[arg]:
                del values[arg]


def trace_module(
    mod: Module, feeds: Mapping[str, Array], roots: Sequence[Expr] | None = None
) -> Iterator[tuple[Expr, Array]]:
    """Trace the nodes `roots` of the bound `mod`, by default all, from its initial state."""
    main, inputs = mod.main, make_input_values(mod, feeds)
    return trace_values(main.roots if roots is None else roots, inputs, main.size_definitions)


def _bind_input_symbols(inputs: Mapping[Expr, Array]) -> Bindings:
    return sizes.bind_symbols(
        (x.name, x.shape, array.shape) for x, array in inputs.items() if isinstance(x, Var)
    )


def _run_function(
    function: Function, inputs: Mapping[Expr, Array], bindings: Bindings
) -> dict[Expr, Array]:
    roots = set(function.roots)
    trace = trace_values(function.roots, inputs, function.size_definitions, bindings)
    return {node: value for node, value in trace if node in roots}


def _run_body(body: Function, arguments: Sequence[Array], bindings: Bindings) -> list[Array]:
    results = _run_function(body, dict(zip(body.params, arguments, strict=True)), bindings)
    return [results[output] for output in body.outputs]


def evaluate_call(call: Call, operands: Sequence[Array], bindings: Bindings | None = None) -> Array:
    """Return the value of `call` for the arrays `operands` and the symbols' values `bindings`."""
    op, result = call.op, call.type
    if isinstance(op, Require):
        check_condition_values(op.condition, op.message, op.values, bindings or {})
        return operands[0]
    if bindings:
        op, result = tir.substitute_sizes((op, result), bindings)
    return _evaluate_op(op, result, operands)


def _evaluate_op(op: Op, result: TensorType, operands: Sequence[Array]) -> Array:
    shape = sizes.to_static_shape(result.shape, f"each extent of the result of {op.name}")
    if 0 in shape:
        return np.empty(shape, result.dtype)
    if isinstance(op, Intercepted):
        return op.function(*operands)
    if isinstance(op, Argsort):
        return evaluate_argsort(op.axis, op.descending, shape, *operands)
    if isinstance(op, Reshape):
        return operands[0].reshape(shape)
    if isinstance(op, View):
        return _apply_view(op, operands[0])
    if isinstance(op, Elementwise | Cast | Where) and math.prod(shape) <= MAX_TEMPORARY_ELEMENTS:
        # For a small tensor, lowering would take several times as long as the arithmetic.
        expr, leaves = _lower_scalar(op, tuple(x.dtype for x in operands))
        values = evaluate_elementwise(expr, dict(zip(leaves, operands, strict=True)))
        return np.array(np.broadcast_to(values, shape), result.dtype, order="C")
    inputs = [tir.placeholder(f"x{k}", x.shape, x.dtype.name) for k, x in enumerate(operands)]
    stage = op.lower(result, *inputs)
    return np.asarray(tir.evaluate([stage], dict(zip(inputs, operands, strict=True)))[0])


@functools.cache
def _lower_scalar(
    op: Elementwise | Cast | Where, dtypes: tuple[np.dtype[Any], ...]
) -> tuple[tir.Expr, list[tir.Expr]]:
    """Return the expression for one element of `op`, and its leaf for each operand."""
    leaves = [tir.placeholder(f"x{k}", (), dtype.name)[()] for k, dtype in enumerate(dtypes)]
    return op.compute_scalar(*leaves), leaves


def _apply_view(op: View, array: Array) -> Array:
    """Apply the view `op` to `array` without a copy, so that transposing weights copies no data."""
    layout = op.transform_layout(Layout(array.shape, array.strides))
    assert layout is not None
    shape, (offset, *strides) = (
        sizes.to_static_shape(x, "a view of an array")
        for x in (layout.shape, (layout.offset, *layout.strides))
    )
    as_strided = np.lib.stride_tricks.as_strided
    first = as_strided(array, (2,), (offset,))[1:]
    return as_strided(first, shape, strides, writeable=False)
