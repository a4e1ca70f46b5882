"""Block quantization of the weights of matmuls and embeddings."""

import logging
from collections.abc import Mapping

from loopwright_runtime import UserError
from loopwright_runtime.errors import check_integer
from relay_like import ops
from relay_like.builder import Samples
from relay_like.ir.expr import MAX_ELEMENTS, Array, Call, Expr, Module
from relay_like.ir.verify import verify
from relay_like.ops.block_quantized import BlockMatrix
from relay_like.ops.movement import Take
from relay_like.params import bind_params, extract_params
from relay_like.passes.bodies import bind_body_constants, replace_calls, run_on_functions
from relay_like.passes.weights.packed_weights import keep_blocks_packed
from relay_like.quantizer.blocks.layers import Matrix, choose_formats
from relay_like.quantizer.blocks.moments import estimate_moments, measure_moments
from relay_like.quantizer.blocks.rounding import PEAK_CODES, quantize_matrix
from relay_like.quantizer.calibration import validate_samples
from relay_like.quantizer.weights import assign_weight_names
from schedules.workloads.block_format import BlockFormat
from tir.ir.dtypes import is_integral


def quantize_weights(
    mod: Module,
    params: Mapping[str, Array] | None,
    bits: int = 4,
    block_size: int = 32,
    samples: Samples | None = None,
) -> tuple[Module, dict[str, Array]]:
    """Quantize the weights of the matmuls and embeddings of `mod`. Return a module and its weights.

    Each `block_size` consecutive weights of a sum get one scale, and codes of 4 or 8 `bits`. At run
    time, the data is rounded to int8 in the same blocks. `samples` are representative inputs, on
    which the rounding error of each layer's result is minimized.
    """
    if not is_integral(bits) or bits not in PEAK_CODES:
        raise UserError(f"bits={bits!r}: expected 4 or 8")
    block_size = check_integer("block_size", block_size, 1, MAX_ELEMENTS)
    bound = bind_params(mod, params)
    verify(bound)
    graph = run_on_functions(bind_body_constants(bound), keep_blocks_packed)
    formats = choose_formats(graph.main, int(bits), block_size)
    if not formats:
        logging.getLogger("loopwright").warning(
            "warning: no weight was quantized: the model has no matmul or embedding with a "
            "finite float matrix that blocks would make smaller"
        )
    result = quantize_matrices(graph, formats, samples)
    return extract_params(result, assign_weight_names(result))


def quantize_matrices(
    graph: Module, formats: Mapping[Matrix, BlockFormat], samples: Samples | None
) -> Module:
    """Return the bound `graph` with each matrix of `formats` quantized, for data like `samples`."""
    if not formats:
        return graph
    if samples is not None:
        moments = measure_moments(graph, formats, validate_samples(graph, samples))
    else:
        moments = estimate_moments(graph, formats)
    packed: dict[Call, BlockMatrix] = {}
    for matrix, block_format in formats.items():
        # A lookup's error does not depend on the data of a matmul that shares its table.
        data_moments = None if matrix.lookups else moments.get(matrix)
        quantized = quantize_matrix(matrix.columns, block_format, data_moments)
        packed |= dict.fromkeys(matrix.matmuls + matrix.lookups, quantized)
    return replace_calls(graph, packed, lambda old, call: _rebuild_layer(call, packed[old]))


def _rebuild_layer(call: Call, matrix: BlockMatrix) -> Expr:
    """Return the lookup or matmul `call` with its constant operand replaced by `matrix`."""
    a, b = call.args
    if isinstance(call.op, Take):
        result = matrix.take_columns(b)
    elif b.is_constant:
        result = matrix.multiply_data(ops.cast(a, "float32"), quantizes_data=True)
    else:
        perm = (*range(b.ndim - 2), -1, -2)
        data = ops.transpose(ops.cast(b, "float32"), perm)
        result = ops.transpose(matrix.multiply_data(data, quantizes_data=True), perm)
    return ops.broadcast_to(ops.cast(result, call.dtype), call.shape)
