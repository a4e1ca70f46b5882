"""Find the weight matrices of a module, and choose the format of each."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from relay_like.interpreter import fold
from relay_like.ir.expr import Array, Call, Expr, Function, list_functions, list_nodes
from relay_like.ops.elementwise import Pointwise
from relay_like.ops.movement import Take
from relay_like.ops.nn import Matmul
from relay_like.ops.reductions import Softmax
from relay_like.ops.views import View
from relay_like.patterns import remove_broadcast
from relay_like.quantizer.fixed_matrices import is_signal_matrix
from schedules.workloads.block_format import MAX_CHUNK_SIZE, BlockFormat
from tir.ir.dtypes import HALF_FLOATS

MIN_TABLE_FRACTION = 1 / 16  # Of the largest matrix. A smaller table saves little.
MAX_HEAD_FRACTION = 1 / 8  # Of all weights, for an 8-bit head in a model without a table.
SAMPLE_LENGTH = 64


@dataclass(eq=False)
class Matrix:
    """The `columns`, [N, K], that `matmuls` multiply their data by, and that `lookups` select."""

    columns: Array
    matmuls: list[Call] = field(default_factory=list)
    lookups: list[Call] = field(default_factory=list)


def choose_formats(main: Function, bits: int, block_size: int) -> dict[Matrix, BlockFormat]:
    """Return the format of each matrix in `main` that is worth quantizing to `bits`.

    The errors of a layer that computes an output are not averaged by later layers, so it keeps 8
    bits if it scores the rows of a table, or is a small part of the model. 8-bit matrices are
    rotated, because the rounding of the data dominates their error. The others among them spend
    part of that gain on being bounded, which is faster.
    """
    matrices, heads = _find_matrices(main), find_heads(main)
    sizes = [x.columns.size for x in matrices]
    min_table_size = MIN_TABLE_FRACTION * max(sizes, default=0)
    matrices = [x for x in matrices if x.matmuls or x.columns.size >= min_table_size]
    matrices = [x for x in matrices if x.lookups or not is_signal_matrix(x.columns)]
    has_table = any(x.lookups for x in matrices)
    formats = {}
    for matrix in matrices:
        is_head = not heads.isdisjoint(matrix.matmuls) and (
            has_table or matrix.columns.size <= MAX_HEAD_FRACTION * sum(sizes)
        )
        is_sensitive = is_head or bool(matrix.matmuls and matrix.lookups)
        matrix_bits = 8 if is_sensitive else bits
        column_count, depth = matrix.columns.shape
        is_rotated = matrix_bits == 8 and bool(matrix.matmuls)
        size = min(block_size, depth)
        is_bounded = is_rotated and not is_sensitive and size == MAX_CHUNK_SIZE
        block_format = BlockFormat(matrix_bits, size, depth, column_count, is_rotated, is_bounded)
        is_smaller = np.prod(block_format.words_shape) < matrix.columns.size
        if is_smaller and np.isfinite([matrix.columns.min(), matrix.columns.max()]).all():
            formats[matrix] = block_format
    return formats


def _find_matrices(main: Function) -> list[Matrix]:
    """Return the distinct matrices in `main` and its bodies."""
    candidates: defaultdict[tuple[object, ...], list[Matrix]] = defaultdict(list)
    for call, columns in (x for body in list_functions(main) for x in _iterate_layers(body)):
        similar = candidates[columns.shape, columns[-1, :SAMPLE_LENGTH].tobytes()]
        matrix = next((x for x in similar if np.array_equal(x.columns, columns)), None)
        if matrix is None:
            similar.append(matrix := Matrix(columns))
        (matrix.lookups if isinstance(call.op, Take) else matrix.matmuls).append(call)
    return [matrix for similar in candidates.values() for matrix in similar]


def _iterate_layers(function: Function) -> Iterator[tuple[Call, Array]]:
    """Yield each float matmul and lookup that has a constant matrix, with its [N, K] columns.

    A table that is indexed by position rather than by an input, such as rotary angles, is excluded.
    """
    input_values: set[Expr] = set(function.params)
    for node in list_nodes(function.roots):
        if not input_values.isdisjoint(node.args):
            input_values.add(node)
        if not isinstance(node, Call) or node.is_constant or not node.size:
            continue
        is_lookup = node.op == Take(0) and node.args[0].ndim == 2 and node.args[1] in input_values
        if node.dtype not in (*HALF_FLOATS, "float32") or not (is_lookup or node.op == Matmul()):
            continue
        for index, operand in enumerate(node.args[: 1 if is_lookup else 2]):
            value = fold(operand) if operand.size else None
            if value is not None and (columns := _squeeze_batch(value)) is not None:
                yield node, columns.T if index else columns


def _squeeze_batch(value: Array) -> Array | None:
    """Return the matrix that every batch index of `value` has, or None if they differ."""
    is_shared = set(remove_broadcast(value).shape[:-2]) <= {1}
    return value[(0,) * (value.ndim - 2)] if is_shared else None


def find_heads(main: Function) -> set[Expr]:
    """Return the calls whose results reach an output without being combined with other data."""
    heads = set()
    for node in main.outputs:
        while isinstance(node, Call) and isinstance(node.op, View | Pointwise | Softmax):
            variables = [arg for arg in dict.fromkeys(node.args) if not arg.is_constant]
            if len(variables) != 1:
                break
            (node,) = variables
        heads.add(node)
    return heads
