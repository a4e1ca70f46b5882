"""Sequences and optionals. A sequence of constant length is a tuple of its tensors."""

from collections.abc import Callable, Sequence

from loopwright_runtime import UserError
from relay_like import ops
from relay_like.frontend.decompose import movement
from relay_like.frontend.decompose.size_folding import fold_shape_arithmetic
from relay_like.frontend.decompose.values import (
    full,
    get_sizes,
    get_static_scalar,
    make_unroll_range,
)
from relay_like.frontend.onnx.converter import (
    SEQUENCE_TYPES,
    AppendedSequence,
    Converter,
    RaggedSequence,
    StackedSequence,
    Subgraph,
    Value,
    require_tensor,
)
from relay_like.ir.expr import Expr, const
from relay_like.ops.axes import normalize_axis, replace_item
from relay_like.patterns import split_views
from tir import Size, sizes

Tensors = tuple[Expr, ...]


class RaggedAppendError(Exception):
    """A loop appends tensors of varying shapes to its carried value `index`.

    `initial` is that sequence before the loop.
    """

    def __init__(self, index: int, initial: RaggedSequence) -> None:
        self.index, self.initial = index, initial


class CarriedValues:
    """The `initial` values of a run-time loop, which carries their `tensors`.

    The body may only append to a sequence. The loop stacks what it appends, or carries the
    concatenation of a ragged sequence.
    """

    def __init__(self, initial: Sequence[Value]) -> None:
        self._initial = initial
        self._sequences = {
            index: AppendedSequence(object(), ())
            for index, value in enumerate(initial)
            if isinstance(value, tuple | StackedSequence | RaggedSequence)
        }
        self._appended_counts: dict[int, int] = {}  # by the index of a stacked sequence
        self._indices = [
            index
            for index, value in enumerate(initial)
            if not isinstance(value, tuple | StackedSequence)
        ]
        self.has_stacked_sequences = len(self._indices) < len(initial)
        self.tensors = [
            x.concatenated if isinstance(x, RaggedSequence) else require_tensor(x)
            for x in map(initial.__getitem__, self._indices)
        ]

    def make_arguments(self, tensors: Sequence[Expr]) -> list[Value]:
        """Return the body's arguments, given its carried `tensors`."""
        arguments = dict(zip(self._indices, tensors, strict=True)) | self._sequences
        return [arguments[index] for index in range(len(self._initial))]

    def split_results(
        self, tensors: Sequence[Expr], results: Sequence[Value], is_varying: Callable[[Size], bool]
    ) -> tuple[list[Expr], list[Expr]]:
        """Return the values of `tensors` after the body's `results`, and the outputs to stack.

        `is_varying` tests whether an extent may differ between iterations.
        """
        next_tensors, outputs = dict(zip(self._indices, tensors, strict=True)), []
        for index, (first, result) in enumerate(zip(self._initial, results, strict=True)):
            argument = self._sequences.get(index)
            if argument is None:
                next_tensors[index] = require_tensor(result)
            elif not isinstance(result, AppendedSequence) or result.origin is not argument.origin:
                raise _make_dynamic_length_error()
            elif isinstance(first, RaggedSequence):
                next_tensors[index] = ops.concat([next_tensors[index], *result.tensors], first.axis)
            elif result.tensors:
                _check_uniform_shapes(index, first, result.tensors, is_varying)
                self._appended_counts[index] = len(result.tensors)
                outputs.append(movement.stack(result.tensors))
        return list(next_tensors.values()), outputs

    def make_results(self, finals: Sequence[Expr], stacked: Sequence[Expr]) -> list[Value]:
        """Return the loop's outputs, given its final carried tensors and its stacked outputs."""
        results, remaining = list(self._initial), iter(stacked)
        for index, x in zip(self._indices, finals, strict=True):
            first = results[index]
            results[index] = (
                RaggedSequence(x, first.axis) if isinstance(first, RaggedSequence) else x
            )
        for index, count in self._appended_counts.items():
            groups, first = next(remaining), results[index]
            items = ops.reshape(groups, (groups.shape[0] * count, *groups.shape[2:]))
            parts = [items] if first == () else [_stack_sequence(first), items]
            results[index] = StackedSequence(ops.concat(parts, 0))
        return [*results, *remaining]


def _check_uniform_shapes(
    index: int, initial: Value, appended: Tensors, is_varying: Callable[[Size], bool]
) -> None:
    """Raise `RaggedAppendError` if the tensors of the carried sequence differ along one axis."""
    tensors = (*appended, *(initial if isinstance(initial, tuple) else ()))
    extents = zip(*(x.shape for x in tensors), strict=True)
    match [axis for axis, x in enumerate(extents) if len(set(x)) > 1 or is_varying(x[0])]:
        case [axis]:
            empty = full(replace_item(tensors[0].shape, axis, 0), 0, tensors[0].dtype)
            concatenated = ops.concat(_require_tuple(initial) or [empty], axis)
            raise RaggedAppendError(index, RaggedSequence(concatenated, axis))
        case [_, _, *_]:
            raise _make_dynamic_length_error()


def _make_dynamic_length_error() -> UserError:
    return UserError(
        "the length of the sequence is known only at run time, so a loop may only append to it. "
        "Tensors of one shape may then be indexed, counted or concatenated, and those that differ "
        "along one axis may be concatenated along it"
    )


def _require_tuple(sequence: Value) -> Tensors:
    if not isinstance(sequence, tuple):
        raise _make_dynamic_length_error()
    return sequence


def _stack_sequence(sequence: Value) -> Expr:
    if isinstance(sequence, StackedSequence):
        return sequence.stacked
    return movement.stack(_require_tuple(sequence))


def _resolve_sequence_index(sequence: Tensors, position: Expr | None, last: int) -> int:
    index = last if position is None else get_static_scalar(position, "position")
    if not -len(sequence) <= index <= last:
        raise UserError(
            f"position={index} is out of range for a sequence of {len(sequence)} tensors"
        )
    return index + len(sequence) if index < 0 else index


def convert_sequence_at(sequence: Value, position: Expr) -> Expr:
    """At a run-time position, all tensors of the sequence must have one shape."""
    folded = fold_shape_arithmetic(position)
    if isinstance(sequence, tuple) and folded is not None and sizes.is_static(folded.flat):
        return sequence[_resolve_sequence_index(sequence, position, len(sequence) - 1)]
    return movement.take(_stack_sequence(sequence), ops.reshape(position, ()), 0)


def convert_sequence_insert(sequence: Value, x: Expr, position: Expr | None = None) -> Value:
    if position is None and isinstance(sequence, AppendedSequence):
        return AppendedSequence(sequence.origin, (*sequence.tensors, x))
    if position is None and isinstance(sequence, StackedSequence):
        return StackedSequence(ops.concat([sequence.stacked, movement.unsqueeze(x, [0])], 0))
    tensors = _require_tuple(sequence)
    index = _resolve_sequence_index(tensors, position, len(tensors))
    return (*tensors[:index], x, *tensors[index:])


def convert_sequence_erase(sequence: Value, position: Expr | None = None) -> Tensors:
    tensors = _require_tuple(sequence)
    index = _resolve_sequence_index(tensors, position, len(tensors) - 1)
    return tensors[:index] + tensors[index + 1 :]


def convert_sequence_length(sequence: Value) -> Expr:
    if isinstance(sequence, tuple):
        return const(len(sequence), "int64")
    return ops.size_tensor(_stack_sequence(sequence).shape[0])


def convert_sequence_map(first: Value, *others: Value, body: Subgraph, outputs: int) -> list[Value]:
    iterations = [
        body([x, *(y if isinstance(y, Expr) else _require_tuple(y)[k] for y in others)])
        for k, x in enumerate(_require_tuple(first))
    ]
    return [tuple(require_tensor(iteration[k]) for iteration in iterations) for k in range(outputs)]


def convert_split_to_sequence(
    x: Expr, split: Expr | None = None, *, axis: int, keepdims: int
) -> Value:
    if split is not None and not sizes.is_static(split.shape) and split_views(split)[0].size == 1:
        split = ops.reshape(split_views(split)[0], ())  # One length, broadcast to all parts.
    if split is not None and split.ndim:
        return tuple(movement.split(x, get_sizes(split, "split"), axis))
    size = 1 if split is None else get_static_scalar(split, "split")
    is_squeezed = not keepdims and split is None
    if size == 1 and not isinstance(x.shape[axis], int):
        stacked, axis = movement.move_axis(x, axis, 0), normalize_axis(axis, x.ndim)
        return StackedSequence(stacked if is_squeezed else movement.unsqueeze(stacked, [axis + 1]))
    starts = (k * size for k in make_unroll_range(-(-x.shape[axis] // size), "the part count"))
    parts = (ops.slice_axis(x, axis, start, start + size) for start in starts)
    return tuple(movement.squeeze(part, [axis]) if is_squeezed else part for part in parts)


def convert_concat_from_sequence(sequence: Value, *, axis: int, new_axis: int) -> Expr:
    if isinstance(sequence, tuple):
        return (movement.stack if new_axis else ops.concat)(sequence, axis)
    if (
        isinstance(sequence, RaggedSequence)
        and not new_axis
        and normalize_axis(axis, sequence.concatenated.ndim) == sequence.axis
    ):
        return sequence.concatenated
    stacked = _stack_sequence(sequence)
    axis = normalize_axis(axis, stacked.ndim - 1 + new_axis)
    y = movement.move_axis(stacked, 0, axis)
    if new_axis:
        return y
    return ops.reshape(
        y, (*y.shape[:axis], y.shape[axis] * y.shape[axis + 1], *y.shape[axis + 2 :])
    )


def convert_optional_get_element(value: Value) -> Value:
    return value if isinstance(value, SEQUENCE_TYPES) else require_tensor(value)


CONVERTERS: dict[str, Converter] = {
    "ConcatFromSequence": convert_concat_from_sequence,
    "Optional": lambda value=None, type=None: value,
    "OptionalGetElement": convert_optional_get_element,
    "OptionalHasElement": lambda value=None: const(value is not None),
    "SequenceAt": convert_sequence_at,
    "SequenceConstruct": lambda *tensors: tensors,
    "SequenceEmpty": lambda dtype=None: (),
    "SequenceErase": convert_sequence_erase,
    "SequenceInsert": convert_sequence_insert,
    "SequenceLength": convert_sequence_length,
    "SequenceMap": convert_sequence_map,
    "SplitToSequence": convert_split_to_sequence,
}
