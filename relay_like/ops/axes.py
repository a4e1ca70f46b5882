"""Axis and shape utilities shared by the operators."""

import operator
from collections.abc import Iterable, Sequence

from loopwright_runtime import UserError
from relay_like.ir.errors import make_mismatch_error
from tir import sizes
from tir.ir.layout import Shape


def to_int_tuple(values: Iterable[int]) -> tuple[int, ...]:
    """Convert `values` to Python ints, so that equal attributes print and hash identically."""
    return tuple(map(operator.index, values))


def normalize_axis(axis: int, rank: int) -> int:
    if not -rank <= axis < rank:
        raise UserError(f"axis {axis} is out of range for a tensor of rank {rank}")
    return int(axis) % rank


def normalize_axes(axes: int | Iterable[int] | None, rank: int) -> tuple[int, ...]:
    """Return `axes` sorted and non-negative. None selects all `rank` axes."""
    if axes is None:
        return tuple(range(rank))
    normalized = [
        normalize_axis(axis, rank) for axis in (axes if isinstance(axes, Iterable) else [axes])
    ]
    if len(set(normalized)) != len(normalized):
        raise UserError(f"axes {normalized} contain a duplicate axis")
    return tuple(sorted(normalized))


def broadcast_shape(*shapes: Shape) -> Shape:
    """Return the shape that `shapes` broadcast to. Only a static extent of 1 broadcasts."""
    rank = max(map(len, shapes))
    result = []
    for extents in zip(*((1,) * (rank - len(shape)) + shape for shape in shapes), strict=True):
        first, *others = [extent for extent in extents if extent != 1] or [1]
        for other in others:
            if not sizes.are_equal(first, other):
                message = f"shapes {' and '.join(map(str, shapes))} do not broadcast together"
                raise make_mismatch_error(message, first, other)
        result.append(first)
    return tuple(result)


def broadcast_index[Item](index: Sequence[Item], shape: Shape) -> tuple[Item | int, ...]:
    """Return the index into an operand of `shape` that broadcasts to the result's `index`."""
    trailing = index[len(index) - len(shape) :]
    return tuple(0 if extent == 1 else i for i, extent in zip(trailing, shape, strict=True))


def replace_item[Item](items: Sequence[Item], axis: int, *replacements: Item) -> tuple[Item, ...]:
    """Return `items` with the item at `axis` replaced by zero or more `replacements`."""
    return (*items[:axis], *replacements, *items[axis + 1 :])
