"""Make matmuls and embedding lookups read one packed copy of their weights."""

import numpy as np

from relay_like import ops
from relay_like.ir.expr import Call, Constant, Expr, Module, list_nodes
from relay_like.ops.block_quantized import BlockLookup, BlockMatrix
from relay_like.ops.elementwise import Cast
from relay_like.ops.movement import Take
from relay_like.ops.nn import Matmul
from relay_like.ops.views import Transpose
from relay_like.passes.rewrite import RewriteContext, rewrite_graph
from relay_like.patterns import match_op
from schedules.workloads.block_format import PANEL_WIDTH, WORD_BITS, BlockFormat
from tir.ir.dtypes import HALF_FLOATS

MIN_TIED_ELEMENTS = 1 << 14  # A second copy of a smaller table costs too little to matter.
TIED_BLOCK_SIZE = 32


def keep_blocks_packed(mod: Module) -> Module:
    """Return `mod` with its matmuls and lookups of dequantized blocks reading the packed codes."""

    def read_packed_codes(call: Call, context: RewriteContext) -> Expr | None:
        if call.op == Matmul() and call.dtype == "float32":
            matrix = _match_dequantized(call.args[1], is_transposed=True)
            return matrix and matrix.multiply_data(call.args[0], quantizes_data=False)
        if call.op == Take(0) and (matrix := _match_dequantized(call.args[0], is_transposed=False)):
            return ops.cast(matrix.take_columns(call.args[1]), call.dtype)
        return None

    return rewrite_graph(mod, read_packed_codes)


def _match_dequantized(node: Expr, is_transposed: bool) -> BlockMatrix | None:
    """Return the matrix whose `dequantize_columns`, or its transpose, is `node`, else None."""
    while isinstance(node, Call) and node.ndim == 2 and node.dtype in (*HALF_FLOATS, "float32"):
        if op := match_op(node, BlockLookup):
            indices, *weights = node.args
            is_whole = isinstance(indices, Constant) and np.array_equal(
                indices.value, np.arange(op.block_format.column_count)
            )
            is_match = is_whole and not is_transposed
            return BlockMatrix(op.block_format, tuple(weights)) if is_match else None
        if not isinstance(node.op, Transpose | Cast):
            break
        is_transposed ^= node.op == Transpose((1, 0))
        node = node.args[0]
    return None


def share_tied_tables(mod: Module) -> Module:
    """Return `mod` with one copy of each float32 table whose transpose is a matmul's weight."""
    calls = [x for x in list_nodes(mod.main.roots) if isinstance(x, Call)]
    tables = {x.args[0]: None for x in calls if x.op == Take(0)}
    weights = {x.args[1]: None for x in calls if x.op == Matmul()}
    packed_tables: dict[Expr, BlockMatrix] = {}
    packed_weights: dict[Expr, BlockMatrix] = {}
    for table in (x for x in tables if isinstance(x, Constant) and _is_large_matrix(x)):
        for weight in (x for x in weights if isinstance(x, Constant) and _is_transpose(x, table)):
            if table not in packed_tables:
                packed_tables[table] = _pack_table(table)
            packed_weights[weight] = packed_tables[table]

    def read_packed_table(call: Call, context: RewriteContext) -> Expr | None:
        if call.op == Matmul() and call.args[1] in packed_weights:
            return packed_weights[call.args[1]].multiply_data(call.args[0], quantizes_data=False)
        if call.op == Take(0) and call.args[0] in packed_tables:
            return packed_tables[call.args[0]].take_columns(call.args[1])
        return None

    return rewrite_graph(mod, read_packed_table) if packed_tables else mod


def _is_large_matrix(x: Constant) -> bool:
    return x.ndim == 2 and x.dtype == "float32" and x.size >= MIN_TIED_ELEMENTS


def _is_transpose(weight: Constant, table: Constant) -> bool:
    if (weight.dtype, weight.shape) != (table.dtype, table.shape[::-1]):
        return False
    rows = weight.value.T
    return np.array_equal(rows[0], table.value[0]) and np.array_equal(rows, table.value)


def _pack_table(table: Constant) -> BlockMatrix:
    row_count, depth = table.shape
    block_format = BlockFormat(WORD_BITS, min(TIED_BLOCK_SIZE, depth), depth, row_count)
    words = block_format.pack_codes(block_format.split_blocks(table.value))
    scales = np.broadcast_to(np.ones(PANEL_WIDTH, np.float32), block_format.scales_shape)
    return BlockMatrix(block_format, (Constant(words), Constant(scales)))
