"""If, Loop and Scan. Each is folded or unrolled where that is possible and useful."""

import contextlib
import enum
import functools
import itertools
from collections.abc import Sequence

from loopwright_runtime import UserError
from relay_like import ops
from relay_like.frontend.constraints import LOGGER
from relay_like.frontend.decompose import control_flow, movement
from relay_like.frontend.decompose.data_dependent.branch_sizes import define_branch_sizes
from relay_like.frontend.decompose.data_dependent.scope import (
    get_max_dynamic_size,
    open_branch_scope,
    open_iteration_scope,
)
from relay_like.frontend.decompose.size_folding import fold_shape_arithmetic
from relay_like.frontend.decompose.values import MAX_UNROLLED_STEPS
from relay_like.frontend.errors import UnsupportedOperatorError
from relay_like.frontend.onnx.converter import Converter, Subgraph, Value, require_tensor
from relay_like.frontend.onnx.converters import sequences
from relay_like.ir import ShapeMismatchError
from relay_like.ir.expr import Expr, allocate_serial_number, const
from relay_like.ops.axes import replace_item
from relay_like.ops.control.loops import MAX_ITERATIONS
from relay_like.patterns import fold_if_constant
from tir import Size, sizes

Tensors = Sequence[Expr]
Flags = Sequence[int] | None
MAX_FOLDED_STATE_SIZE = 1 << 20
MAX_SHORT_LOOP_STEPS = 16  # A longer loop is unrolled only if it needs that.


def _to_scalar(value: Value, description: str, dtype: str) -> Expr:
    x = require_tensor(value)
    if x.size != 1:
        raise UserError(f"{description} must be a scalar, but has {x.size} elements")
    return ops.cast(ops.reshape(x, ()), dtype)


def _fold_scalar(x: Expr) -> Size | None:
    """Return the integer or bool `x` as a size, or None if it depends on data."""
    folded = fold_shape_arithmetic(x)
    return None if folded is None else sizes.to_size(folded.item())


class _InvalidBranchError(Exception):
    """The branch for the condition `side` cannot be imported, because of `error`."""

    def __init__(self, side: bool, error: UserError) -> None:
        self.side, self.error = side, error


def convert_if(condition: Expr, *, then_branch: Subgraph, else_branch: Subgraph) -> list[Value]:
    """A condition that constants and shapes decide selects its branch while importing."""
    predicate = _to_scalar(condition, "condition", "bool")
    branches, folded = {True: then_branch, False: else_branch}, _fold_scalar(predicate)
    if isinstance(folded, int):
        return branches[bool(folded)]([])
    results: dict[bool, list[Value]] = {}

    def convert_branch(side: bool) -> Tensors:
        try:
            results[side] = branches[side]([])
        except UnsupportedOperatorError:
            raise
        except UserError as error:
            if folded is None:
                is_solvable = isinstance(error, ShapeMismatchError)
                raise error if is_solvable else _InvalidBranchError(side, error) from None
            with open_branch_scope(define_branch_sizes(folded, side)):
                results[side] = branches[side]([])
        if len({tuple(map(_describe_value, values)) for values in results.values()}) > 1:
            raise UserError(
                "the condition is known only at run time, so both branches must return the same "
                "tensors, empty optionals and sequence lengths"
            )
        return _flatten_values(results[side])

    try:
        functions = (functools.partial(convert_branch, side) for side in branches)
        return _unflatten_values(control_flow.branch(predicate, *functions), results[True])
    except _InvalidBranchError as invalid:
        side, reason = invalid.side, str(invalid.error)
    return _require_condition(branches[not side]([]), predicate, not side, reason)


def _require_condition(
    values: list[Value], predicate: Expr, expected: bool, reason: str
) -> list[Value]:
    """Return `values` after a check that `predicate` is `expected`, which `reason` requires.

    A model may have a branch for each of several input shapes, and an input that selects one.
    """
    name = "else_branch" if expected else "then_branch"
    message = f"the {name} of an If is invalid for the shapes of its inputs ({reason})"
    LOGGER.warning("notice: %s, so a run that selects it fails", message)
    value = ops.define_size(ops.cast(predicate, "int64"), 0, 1, "the condition of an If")
    condition = [value if expected else 1 - value]
    checked = [ops.require(x, condition, message) for x in _flatten_values(values)]
    return _unflatten_values(checked, values)


def _describe_value(value: Value) -> object:
    return len(value) if isinstance(value, tuple) else value is None or "tensor"


def _flatten_values(values: Sequence[Value]) -> list[Expr]:
    groups = (x if isinstance(x, tuple) else [require_tensor(x)] for x in values if x is not None)
    return list(itertools.chain.from_iterable(groups))


def _unflatten_values(tensors: Tensors, template: Sequence[Value]) -> list[Value]:
    """Return `tensors` in the structure of `template`. This inverts `_flatten_values`."""
    remaining = iter(tensors)
    return [
        tuple(itertools.islice(remaining, len(x)))
        if isinstance(x, tuple)
        else x and next(remaining)
        for x in template
    ]


def _fold_loop_state[State: Value](value: State) -> State | Expr:
    """Constant-fold `value`, so that later iterations do not recompute the earlier iterations."""
    is_small = isinstance(value, Expr) and sizes.get_max(value.size) <= MAX_FOLDED_STATE_SIZE
    return fold_if_constant(value) if isinstance(value, Expr) and is_small else value


def _is_constant(value: Value) -> bool:
    return isinstance(value, Expr) and value.is_constant


class _UnrollFailure(enum.Enum):
    TOO_LONG = enum.auto()
    TOO_LONG_WITH_CONSTANTS = enum.auto()  # A carried value is still constant.
    NOT_STATIC = enum.auto()  # A run decides the iteration count, or no iteration has a shape.


def _unroll_loop(
    body: Subgraph,
    count: Size | None,
    condition: Value,
    initial: Sequence[Value],
    scan_output_count: int,
    max_steps: int,
) -> list[Value] | _UnrollFailure:
    """Return the results of a loop that ends within `max_steps` iterations."""
    if not isinstance(count, int):
        return _UnrollFailure.NOT_STATIC
    if condition is None and count > MAX_UNROLLED_STEPS:
        return _UnrollFailure.TOO_LONG
    state, iterations = list(initial), []
    keep_going: Value = const(True) if condition is None else condition
    for step in range(count):
        folded = _fold_scalar(_to_scalar(keep_going, "condition", "bool"))
        if not isinstance(folded, int):
            return _UnrollFailure.NOT_STATIC
        if not folded:
            break
        if step == max_steps:
            has_constants = any(map(_is_constant, state))
            return (
                _UnrollFailure.TOO_LONG_WITH_CONSTANTS if has_constants else _UnrollFailure.TOO_LONG
            )
        with open_iteration_scope(step):
            next_condition, *results = body([const(step, "int64"), keep_going, *state])
        keep_going = keep_going if condition is None else next_condition
        state = [_fold_loop_state(value) for value in results[: len(state)]]
        iterations.append(list(map(require_tensor, results[len(state) :])))
    if scan_output_count > 0 and not iterations:
        return _UnrollFailure.NOT_STATIC
    return [*state, *map(movement.stack, zip(*iterations, strict=True))]


def _make_run_time_loop(
    body: Subgraph,
    count: Size | Expr,
    condition: Value,
    initial: Sequence[Value],
    scan_output_count: int,
) -> list[Value]:
    carried, first_number = sequences.CarriedValues(initial), allocate_serial_number()
    first = None if condition is None else _to_scalar(condition, "condition", "bool")
    max_stacked = None
    is_unbounded = isinstance(count, Expr) or sizes.get_max(count) > sizes.MAX_DIMENSION
    if is_unbounded and (scan_output_count > 0 or carried.has_stacked_sequences):
        max_stacked, first = get_max_dynamic_size(), first or const(True)
    if isinstance(count, Expr):
        clamped = ops.clip(count, 0, MAX_ITERATIONS)
        limit = ops.define_size(clamped, 0, MAX_ITERATIONS, "the trip count", 1)
    else:
        limit = count
    if first is not None and max_stacked is None and _fold_scalar(first) == 1:
        first = None

    def run_iteration(index: Size, tensors: Tensors) -> tuple[Tensors, Tensors, Expr | None]:
        is_running = const(True) if condition is None else ops.broadcast_to(const(True), shape)
        arguments = [ops.size_tensor(index), is_running, *carried.make_arguments(tensors)]
        next_condition, *results = body(arguments)

        def is_varying(extent: Size) -> bool:
            uses_index = set(sizes.find_symbols([index])) & set(sizes.find_symbols([extent]))
            return bool(uses_index) or control_flow.is_computed_since(extent, first_number)

        next_tensors, appended = carried.split_results(tensors, results[: len(initial)], is_varying)
        outputs = [*appended, *map(require_tensor, results[len(initial) :])]
        keep_going = None if condition is None else _to_scalar(next_condition, "condition", "bool")
        is_exhaustive = keep_going is None or _fold_scalar(keep_going) == 1
        return next_tensors, outputs, None if is_exhaustive else keep_going

    shape = () if condition is None else require_tensor(condition).shape
    try:
        finals, stacked = control_flow.loop(
            run_iteration, carried.tensors, limit, first, max_stacked
        )
    except sequences.RaggedAppendError as error:
        initial = replace_item(initial, error.index, error.initial)
        return _make_run_time_loop(body, count, condition, initial, scan_output_count)
    return carried.make_results(finals, stacked)


def convert_loop(
    count: Expr | None = None,
    condition: Value = None,
    *initial: Value,
    body: Subgraph,
    outputs: int,
) -> list[Value]:
    """A loop of constant length is unrolled if it is short, or if only that makes it static."""
    if count is None and condition is None:
        raise UserError(
            "the loop has neither a trip count nor a condition, and would never terminate"
        )
    scalar = const(MAX_ITERATIONS, "int64") if count is None else _to_scalar(count, "M", "int64")
    limit = _fold_scalar(scalar)
    limit = None if limit is None else sizes.minimum(limit, MAX_ITERATIONS)
    operands = condition, initial, outputs - len(initial)
    unrolled = _unroll_loop(body, limit, *operands, MAX_SHORT_LOOP_STEPS)
    if isinstance(unrolled, list):
        return unrolled
    run_time = functools.partial(_make_run_time_loop, body, scalar if limit is None else limit)
    if unrolled is _UnrollFailure.NOT_STATIC:
        return run_time(*operands)
    first_number = allocate_serial_number()
    results = None
    with contextlib.suppress(UserError):
        results = run_time(*operands)
    is_static = results is not None and _have_static_types(results, first_number)
    if not is_static or unrolled is _UnrollFailure.TOO_LONG_WITH_CONSTANTS:
        unrolled = _unroll_loop(body, limit, *operands, MAX_UNROLLED_STEPS)
    if not isinstance(unrolled, list):
        return results or run_time(*operands)  # That raises the suppressed error.
    if results is None or not is_static:
        return unrolled
    return [x if _is_constant(x) else y for x, y in zip(unrolled, results, strict=True)]


def _have_static_types(values: Sequence[Value], first_number: int) -> bool:
    """Return whether `values` are tensors without a size computed since `first_number`."""
    return all(
        isinstance(x, Expr) and not control_flow.is_computed_since(x.size, first_number)
        for x in values
    )


def convert_scan(
    *inputs: Value,
    body: Subgraph,
    num_scan_inputs: int,
    version: int,
    outputs: int,
    directions: Flags = None,
    scan_input_axes: Flags = None,
    scan_input_directions: Flags = None,
    scan_output_axes: Flags = None,
    scan_output_directions: Flags = None,
) -> list[Value]:
    """In opset 8, `sequence_lens` is not supported."""

    def get_flag(flags: Flags, position: int) -> int:
        return flags[position] if flags else 0

    def run_iteration(state: Tensors, elements: Tensors) -> tuple[Tensors, Tensors]:
        results = list(map(require_tensor, body([*state, *elements])))
        return list(map(_fold_loop_state, results[: len(state)])), results[len(state) :]

    def scan_tensors(tensors: Tensors) -> list[Expr]:
        scanned = []
        for k, x in enumerate(tensors[-num_scan_inputs:]):
            x = movement.move_axis(x, get_flag(scan_input_axes, k), 0)
            is_reversed = get_flag(directions or scan_input_directions, k)
            scanned.append(movement.flip(x, [0]) if is_reversed else x)
        state, stacked = _scan_or_unroll(run_iteration, tensors[:-num_scan_inputs], scanned)
        results = list(state)
        for k, y in enumerate(stacked):
            y = movement.flip(y, [0]) if get_flag(scan_output_directions, k) else y
            results.append(movement.move_axis(y, 0, get_flag(scan_output_axes, k)))
        return results

    if version >= 9:
        return [*scan_tensors([require_tensor(value) for value in inputs])]
    if inputs[0] is not None:
        raise UserError("sequence_lens is not supported; export the model with opset 9 or later")
    batched = [require_tensor(value) for value in inputs[1:]]
    return [*control_flow.scan(lambda _, items: ([], scan_tensors(items)), [], batched)[1]]


def _scan_or_unroll(
    body: control_flow.ScanBody, initial: Tensors, scanned: Tensors
) -> tuple[Tensors, Tensors]:
    length = scanned[0].shape[0]
    if not isinstance(length, int) or length > MAX_UNROLLED_STEPS:
        return control_flow.scan(body, initial, scanned)
    if length > MAX_SHORT_LOOP_STEPS:
        with contextlib.suppress(UserError):  # The body may need an element as a constant.
            return control_flow.scan(body, initial, scanned)
    return control_flow.scan(body, initial, scanned, is_unrolled=True)


CONVERTERS: dict[str, Converter] = {
    "If": convert_if,
    "Loop": convert_loop,
    "Scan": convert_scan,
    **sequences.CONVERTERS,
}
