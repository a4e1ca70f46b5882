"""Evaluate stages with numpy: the reference for every schedule, and the constant folder.

Each variable has a separate array dimension, so the cost of an expression depends only on the
extents of its free variables.
"""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from loopwright_runtime import UserError
from tir.analysis.scans import Scan, match_long_scan
from tir.analysis.specialization import substitute_sizes
from tir.ir import dtypes, index, scalar, sizes
from tir.ir.expr import Expr, iterate_nodes
from tir.ir.kinds import Op
from tir.ir.stage import (
    Stage,
    Tensor,
    Update,
    find_reads,
    find_reduction,
    get_pad_value,
    get_tensor,
    sort_topologically,
)

MAX_TEMPORARY_ELEMENTS = 1 << 23  # larger iteration domains are evaluated in blocks
MAX_SPECULATED_ITERATIONS = 1 << 16  # of an update, which are tested for dependences at once
Values = dict[Expr, Any]


def evaluate(outputs: Sequence[Tensor], inputs: Mapping[Any, np.ndarray]) -> list[np.ndarray]:
    """Return the values of `outputs`. `inputs` maps each placeholder they read to an array."""
    dynamic = [tensor for tensor in inputs if not sizes.is_static(tensor.shape)]
    if dynamic:
        bindings = sizes.bind_symbols((x.name, x.shape, np.shape(inputs[x])) for x in dynamic)
        outputs, placeholders = substitute_sizes((list(outputs), list(inputs)), bindings)
        inputs = dict(zip(placeholders, inputs.values(), strict=True))
    arrays: dict[Tensor, np.ndarray] = {}
    with np.errstate(all="ignore"):
        for tensor in sort_topologically(outputs):
            if isinstance(tensor, Stage):
                arrays[tensor] = _evaluate_stage(tensor, arrays)
                for update in tensor.updates:
                    if scan := match_long_scan(tensor, update):
                        _run_scan(tensor, update, scan, arrays)
                    else:
                        _run_update(tensor, update, arrays)
            elif tensor in inputs:
                arrays[tensor] = tensor.check_array(inputs[tensor])
            else:
                raise UserError(f"inputs has no array for the placeholder {tensor!r}")
    return [arrays[output] for output in outputs]


def evaluate_elementwise(expr: Expr, operands: Mapping[Expr, np.ndarray]) -> Any:
    """Evaluate the scalar `expr` elementwise. `operands` maps its leaves to broadcast arrays."""
    with np.errstate(all="ignore"):
        return _evaluate_expression(expr, dict(operands), {})


def _make_index_grid(variables: Sequence[Expr], ranges: Sequence[range]) -> Values:
    return dict(zip(variables, np.ix_(*(np.arange(r.start, r.stop) for r in ranges)), strict=True))


def _partition_domain(
    shape: Sequence[int], footprints: Sequence[set[int]], reduction_extents: Sequence[int]
) -> Iterator[tuple[range, ...]]:
    """Return blocks that cover `shape`, such that temporaries fit in MAX_TEMPORARY_ELEMENTS.

    Each set in `footprints` has the dimensions of one temporary. The dimensions after `shape`, with
    `reduction_extents`, are not partitioned.
    """
    block_shape = [*shape, *reduction_extents]
    for dimensions in footprints:
        for dimension in sorted(d for d in dimensions if d < len(shape)):
            other_elements = math.prod(block_shape[d] for d in dimensions if d != dimension)
            block_shape[dimension] = max(
                1, min(block_shape[dimension], MAX_TEMPORARY_ELEMENTS // other_elements)
            )
    return itertools.product(
        *(
            [range(start, min(start + step, size)) for start in range(0, size, step)]
            for size, step in zip(shape, block_shape, strict=False)
        )
    )


def _evaluate_stage(stage: Stage, arrays: Mapping[Tensor, np.ndarray]) -> np.ndarray:
    result = np.empty(sizes.to_static_shape(stage.shape, f"a size of {stage.name}"), stage.dtype)
    if not result.size:
        return result
    reduction = find_reduction(stage.body)
    reduction_axes = reduction.args[1:] if reduction is not None else ()
    variables, extents = (*stage.axes, *reduction_axes), [axis.hi + 1 for axis in reduction_axes]
    temporaries = [stage.body, *(_get_factors(reduction) if reduction is not None else ())]
    footprints = [
        {d for d, v in enumerate(variables) if v in temporary.free_variables}
        for temporary in temporaries
    ]
    for block in _partition_domain(result.shape, footprints, extents):
        values = _make_index_grid(variables, [*block, *map(range, extents)])
        if reduction is not None:
            values[reduction] = _evaluate_reduction(reduction, variables, values, arrays)
        block_values = _evaluate_expression(stage.body, values, arrays)
        slices: tuple[Any, ...] = (*(slice(r.start, r.stop) for r in block), ...)
        target = result[slices]
        target.reshape(target.shape + (1,) * len(reduction_axes))[...] = block_values
    return result


def _get_factors(reduction: Expr) -> tuple[Expr, ...]:
    """Return the two factors of `reduction` if it is a sum of products, otherwise `(term,)`.

    A sum of products is evaluated with einsum, which does not materialize all the terms.
    """
    term = reduction.args[0]
    is_dot = (
        reduction.combiner is Op.ADD
        and term.op is Op.MUL
        and term.free_variables.issuperset(reduction.args[1:])
    )
    return term.args if is_dot else (term,)


def _evaluate_reduction(
    reduction: Expr, variables: Sequence[Expr], values: Values, arrays: Mapping[Tensor, np.ndarray]
) -> Any:
    rank, reduction_axes = len(variables), reduction.args[1:]
    output_rank = rank - len(reduction_axes)
    accumulator_dtype = np.float64 if reduction.dtype in dtypes.FLOATS else reduction.dtype
    factors = [
        np.array(_evaluate_expression(f, values, arrays), ndmin=rank, copy=None)
        for f in _get_factors(reduction)
    ]
    if len(factors) == 1:
        shape = (*factors[0].shape[:output_rank], *(axis.hi + 1 for axis in reduction_axes))
        terms, reduced_dimensions = (
            np.broadcast_to(factors[0], shape),
            tuple(range(output_rank, rank)),
        )
        combine: Any = scalar.OPS[reduction.combiner].numpy
        return combine.reduce(
            terms, reduced_dimensions, dtype=accumulator_dtype, keepdims=True
        ).astype(reduction.dtype)
    operands: list[Any] = []
    for factor in factors:
        operands += [
            factor.squeeze().astype(accumulator_dtype),
            [d for d in range(rank) if factor.shape[d] > 1],
        ]
    shape = (
        *np.broadcast_shapes(*(f.shape[:output_rank] for f in factors)),
        *(1 for _ in reduction_axes),
    )
    total = np.einsum(*operands, [d for d in range(output_rank) if shape[d] > 1], optimize=True)
    return np.asarray(total).astype(reduction.dtype).reshape(shape)


def _run_scan(
    stage: Stage, update: Update, scan: Scan, arrays: Mapping[Tensor, np.ndarray]
) -> None:
    """Apply `update` to `arrays[stage]` as the cumulative operation `scan`, in float64."""
    shape = [axis.hi + 1 for axis in update.axes]
    (dimension,) = (axis_index for axis_index, axis in enumerate(update.axes) if axis is scan.axis)
    values = _make_index_grid(update.axes, [range(extent) for extent in shape])
    previous, terms, *indices = (
        np.broadcast_to(_evaluate_expression(expr, values, arrays), shape)
        for expr in (scan.previous, scan.term, *update.indices)
    )
    operands = np.concatenate([previous.take([0], dimension), terms], dimension, dtype=np.float64)
    combine: Any = scalar.OPS[scan.combine].numpy
    arrays[stage][tuple(indices)] = np.delete(combine.accumulate(operands, dimension), 0, dimension)


def _run_update(stage: Stage, update: Update, arrays: Mapping[Tensor, np.ndarray]) -> None:
    """Apply `update` to `arrays[stage]`.

    Axes whose iterations access disjoint slices of `stage` are vectorized, and so are inner axes
    whose iterations turn out to be independent. The other axes run sequentially.
    """
    accesses = [expr.args for expr in find_reads(update.expressions) if get_tensor(expr) is stage]
    independent_axes = [
        axis
        for axis in update.axes
        if any(
            coordinate is axis and all(a[d] is axis for a in accesses)
            for d, coordinate in enumerate(update.indices)
        )
    ]
    serial_axes = [axis for axis in update.axes if axis not in set(independent_axes)]

    def guard_index_check(expr: Expr) -> Expr:
        """Replace a CHECKED `expr`'s index with 0 where `update.where` is false."""
        if expr.op is not Op.CHECKED:
            return expr
        return scalar.rebuild_node(expr, (scalar.where(update.where, expr.args[0], 0),))

    stored = [
        scalar.rewrite_expression(expr, guard_index_check)
        for expr in (*update.indices, update.value)
    ]
    array = arrays[stage]

    def run_at_once(fixed: Values, axes: Sequence[Expr]) -> bool:
        """Run all iterations of `axes`, and return True, unless one reads another's store."""
        variables = [*axes, *independent_axes]
        shape = [axis.hi + 1 for axis in variables]
        if axes and math.prod(shape) > MAX_SPECULATED_ITERATIONS:
            return False
        values = fixed | _make_index_grid(variables, list(map(range, shape)))

        def evaluate_all(expressions: Sequence[Expr]) -> list[np.ndarray]:
            results = (_evaluate_expression(expr, values, arrays) for expr in expressions)
            return [np.broadcast_to(result, shape) for result in results]

        (is_active,) = evaluate_all([update.where])
        if not is_active.any():
            return True
        *indices, value = evaluate_all(stored)
        if axes and accesses:
            read_indices = list(map(evaluate_all, accesses))
            if not indices or _has_dependence(array.shape, is_active, indices, read_indices):
                return False
        if indices:
            array[tuple(coordinate[is_active] for coordinate in indices)] = value[is_active]
        else:
            array[...] = value[is_active][-1]
        return True

    def run_loops(fixed: Values, axes: Sequence[Expr]) -> None:
        if (axes and has_checked_index) or not run_at_once(fixed, axes):
            for position in np.arange(axes[0].hi + 1):
                run_loops(fixed | {axes[0]: position}, axes[1:])

    # An iteration that runs early may compute an invalid index from the stage's previous contents.
    has_checked_index = any(
        expr.op is Op.CHECKED and any(get_tensor(read) is stage for read in find_reads([expr]))
        for expr in iterate_nodes([update.where, *stored])
    )
    run_loops({}, serial_axes)


def _has_dependence(
    shape: Sequence[int],
    is_active: np.ndarray,
    store_indices: Sequence[np.ndarray],
    read_indices: Sequence[Sequence[np.ndarray]],
) -> bool:
    """Return whether an iteration reads an element that an earlier active iteration stores."""
    iterations = np.flatnonzero(is_active)
    addresses = np.ravel_multi_index(store_indices, shape, mode="clip").ravel()[iterations]
    stored_addresses, first_stores = np.unique(addresses, return_index=True)
    for indices in read_indices:
        read_addresses = np.ravel_multi_index(indices, shape, mode="clip").ravel()
        slots = np.searchsorted(stored_addresses, read_addresses).clip(max=len(first_stores) - 1)
        is_later = iterations[first_stores[slots]] < np.arange(read_addresses.size)
        if (is_later & (stored_addresses[slots] == read_addresses)).any():
            return True
    return False


def _evaluate_expression(root: Expr, values: Values, arrays: Mapping[Tensor, np.ndarray]) -> Any:
    for expr in iterate_nodes([root], lambda expr: expr not in values):
        values[expr] = _evaluate_node(expr, [values[arg] for arg in expr.args], arrays)
    return values[root]


def _evaluate_node(expr: Expr, args: list[Any], arrays: Mapping[Tensor, np.ndarray]) -> Any:
    match expr.op:
        case Op.CONST:
            return np.array(expr.value, dtypes.to_numpy(expr.dtype))
        case Op.LINEAR:
            scales, offset = expr.coefficients, expr.constant_term
            by_size = sorted(zip(args, scales, strict=True), key=lambda term: term[0].size)
            return sum((arg * scale for arg, scale in by_size), np.int64(offset))
        case Op.FLOORDIV:
            return args[0] // expr.divisor
        case Op.MOD:
            return args[0] % expr.divisor
        case Op.READ:
            return _evaluate_read(expr, args, arrays[get_tensor(expr)])
        case Op.WHERE:
            return np.where(*args)
        case Op.CHOOSE:
            return np.select(
                [args[0] <= n for n in range(len(args) - 2)] + [True], args[1:], args[-1]
            )
        case Op.CAST:
            return scalar.cast_array(args[0], expr.dtype)
        case Op.BITCAST:
            return np.asarray(args[0]).view(expr.dtype)
        case Op.BIT:
            return args[0].astype(expr.dtype) << args[1].astype(expr.dtype)
        case Op.CHECKED | Op.CLAMPED:
            widened = args[0].astype(np.int64)
            clamped = np.clip(widened, 0, sizes.get_max(expr.extent) - 1)
            if expr.op is Op.CHECKED and (clamped != widened).any():
                raise UserError(
                    f"an index is out of range for an axis of size {expr.extent}, "
                    "or an integer divisor is 0"
                )
            return clamped
    return scalar.OPS[expr.op].numpy(*args)


def _evaluate_read(expr: Expr, indices: list[Any], array: np.ndarray) -> Any:
    clamped_indices = [
        np.clip(coordinate, 0, size - 1)
        for coordinate, size in zip(indices, array.shape, strict=True)
    ]
    result = (
        _make_strided_view(expr, clamped_indices, array) if get_pad_value(expr) is None else None
    )
    if result is None:
        result = array[tuple(clamped_indices)]
    if (pad_value := get_pad_value(expr)) is not None:
        for coordinate, clamped in zip(indices, clamped_indices, strict=True):
            if (coordinate != clamped).any():
                result = np.where(
                    coordinate == clamped, result, np.array(pad_value.value, array.dtype)
                )
    return result


def _make_strided_view(expr: Expr, indices: list[Any], array: np.ndarray) -> Any:
    """Return the read `expr` as a view of `array`, or None unless it is affine and in bounds.

    A view avoids the copy in a transpose or broadcast.
    """
    is_affine = all(
        not atom.args for coordinate in expr.args for atom in index.get_terms(coordinate)[0]
    )
    is_in_bounds = all(
        coordinate.lo >= 0 and coordinate.hi < n
        for coordinate, n in zip(expr.args, array.shape, strict=True)
    )
    shape = np.broadcast_shapes(*(coordinate.shape for coordinate in indices))
    if not (is_affine and is_in_bounds and shape):
        return None
    grids = [np.broadcast_to(coordinate, shape) for coordinate in indices]
    origin = [int(grid.flat[0]) for grid in grids]
    strides = []
    for dimension, size in enumerate(shape):
        step = tuple(int(d == dimension and size > 1) for d in range(len(shape)))
        axis_layouts = zip(grids, origin, array.strides, strict=True)
        strides.append(
            sum((int(grid[step]) - start) * stride for grid, start, stride in axis_layouts)
        )
    base = array[tuple(slice(start, None) for start in origin)]
    return np.lib.stride_tricks.as_strided(base, shape, strides, writeable=False)
