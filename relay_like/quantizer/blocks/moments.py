"""Measure the second moments of the data that each weight matrix multiplies."""

from collections.abc import Mapping
from functools import partial

import numpy as np

import tir
from loopwright_runtime import UserError
from relay_like.builder import Samples
from relay_like.interpreter import Intercepted, evaluate
from relay_like.ir.expr import Array, Call, Expr, Module, Var, list_nodes
from relay_like.passes.bodies import replace_calls
from relay_like.quantizer.blocks.layers import Matrix
from relay_like.shapes import find_module_symbols
from schedules.workloads.block_format import BlockFormat
from tir import sizes

MAX_ROWS, MAX_SAMPLES = 2048, 32  # Later samples would change the moments little.
PRIOR_ROWS = 256  # At this row count, half of each measured correlation is trusted.
RANDOM_TOKEN_COUNT, MAX_RANDOM_TOKEN_COUNT = 64, 512
ELEMENTS_PER_PRODUCT = 1 << 20  # Of a matrix, converted to float64 at a time.


def measure_moments(
    mod: Module, formats: Mapping[Matrix, BlockFormat], samples: Samples
) -> dict[Matrix, Array]:
    """Return [chunks, chunk size, chunk size] moments for the matrices that `samples` reach.

    Each row is normalized first, so that a few rows with very large values do not dominate.
    """
    totals: dict[Matrix, Array] = {}
    row_counts = dict.fromkeys(formats, 0)

    def record_product(matrix: Matrix, call: Call, a: Array, b: Array) -> Array:
        is_swapped, block_format = call.args[0].is_constant, formats[matrix]
        data = (b.mT if is_swapped else a).astype(np.float64)
        rows = data.reshape(-1, block_format.depth)
        norms = np.sqrt(np.square(rows).mean(1))
        is_usable = np.isfinite(norms) & (norms > 0)
        if is_usable.any():
            blocks = block_format.split_blocks(rows[is_usable] / norms[is_usable, None])
            chunks = blocks.reshape(len(blocks), block_format.chunk_count, -1).transpose(1, 2, 0)
            totals[matrix] = totals.get(matrix, 0) + chunks @ chunks.mT
            row_counts[matrix] += len(blocks)
        parts = np.array_split(matrix.columns, 1 + matrix.columns.size // ELEMENTS_PER_PRODUCT)
        product = np.hstack([(rows @ x.astype(np.float64).T).astype(call.dtype) for x in parts])
        product = product.reshape(*data.shape[:-1], -1)
        result = product.mT if is_swapped else product
        batch = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
        return np.broadcast_to(result, (*batch, *result.shape[-2:]))

    matrices = {call: matrix for matrix in formats for call in matrix.matmuls}

    def intercept_matmul(original: Call, call: Call) -> Expr:
        function = partial(record_product, matrices[original], original)
        return Intercepted(call.op, function)(*call.args)

    observed = replace_calls(mod, matrices, intercept_matmul)
    with np.errstate(all="ignore"):
        for sample_count, feeds in enumerate(samples, 1):
            evaluate(observed, None, feeds)
            if sample_count == MAX_SAMPLES or max(row_counts.values(), default=0) >= MAX_ROWS:
                break
    return {
        x: _shrink_correlations(total, row_counts[x] / (row_counts[x] + PRIOR_ROWS))
        for x, total in totals.items()
    }


def _shrink_correlations(moments: Array, factor: float) -> Array:
    return moments * np.where(np.eye(moments.shape[-1], dtype=bool), 1, factor)


def estimate_moments(mod: Module, formats: Mapping[Matrix, BlockFormat]) -> dict[Matrix, Array]:
    """Return the moments for random tokens, if `mod` has inputs that index a table.

    Which channels are large depends much more on the weights than on the text. How channels
    correlate does not, so only the diagonals are kept.
    """
    token_counts = {}
    for matrix in formats:
        for lookup in matrix.lookups:
            sources = [x for x in list_nodes(lookup.args[1:]) if isinstance(x, Var)]
            if len(sources) == 1 and sources[0] in mod.main.params:
                token_counts[sources[0]] = len(matrix.columns)
    state_symbols = set(sizes.find_symbols(n for x in mod.main.states for n in x.var.shape))
    lengths = set(sizes.find_symbols(n for x in token_counts for n in x.shape[-1:]))
    bindings = {
        symbol: min(max(RANDOM_TOKEN_COUNT if symbol in lengths else 1, symbol.min), symbol.max)
        for symbol in find_module_symbols(mod)
    }
    input_symbols = {n for x in mod.main.params for n in x.shape}
    bindings |= {x: x.min for x in state_symbols if x.size not in input_symbols}
    generator, feeds = np.random.default_rng(0), {}
    for x in mod.main.params:
        shape = sizes.to_static_shape(tir.substitute_sizes(x.shape, bindings), "an input's shape")
        if x in token_counts:
            feeds[x.name] = generator.integers(token_counts[x], size=shape).astype(x.dtype)
        elif x.dtype.startswith("float"):
            feeds[x.name] = generator.standard_normal(shape).astype(x.dtype)
        else:  # A mask, or positions.
            feeds[x.name] = np.ones(shape, x.dtype)
    if not 0 < max((feeds[x.name].size for x in token_counts), default=0) <= MAX_RANDOM_TOKEN_COUNT:
        return {}
    try:
        moments = measure_moments(mod, formats, [feeds])
    except UserError:  # The model's inputs have constraints that these do not meet.
        return {}
    return {matrix: _shrink_correlations(x, 0) for matrix, x in moments.items()}
