"""Select the arithmetic of a build, and report the precision of each layer."""

import logging
from collections import Counter
from dataclasses import replace
from typing import Any

from loopwright_runtime import UserError
from relay_like.ir.expr import Call, Module
from relay_like.ops.quantized import BYTE_DTYPES
from relay_like.passes.precision.integer_anchors import find_integer_rejection
from relay_like.passes.precision.propagate_quantization import propagate_quantization
from relay_like.passes.precision.quantized_values import Arithmetic, is_quantized
from relay_like.passes.precision.reduce_float_precision import find_downcast_rejection
from relay_like.passes.precision.storage_dtypes import get_layer_name, list_layers
from relay_like.passes.rejection import Rejection
from tir import Target, instructions
from tir.linker.library import Library

PRECISIONS = {"fp32": "float32", "fp16": "float16", "bf16": "bfloat16"}
_TARGET_REQUIREMENTS = {
    "fp16": 'an Arm core with fp16 arithmetic, as in "llvm -mcpu=neoverse-n1"',
    "bf16": 'AVX-512 BF16 or Arm BF16, as in "llvm -mcpu=znver4" or "llvm -mcpu=neoverse-v1"',
}


def select_arithmetic(target: Target, precision: str) -> Arithmetic:
    """Return the dtypes for `precision` on `target`. Raise `UserError` if it is unsupported."""
    if not isinstance(precision, str) or precision not in PRECISIONS:
        raise UserError(
            f"unknown precision {precision!r}: expected one of {', '.join(PRECISIONS)}. For int8, "
            "quantize the model first, with `loopwright quantize` or relay_like.quantize"
        )
    supported = [
        name
        for name, dtype in PRECISIONS.items()
        if name not in _TARGET_REQUIREMENTS or instructions.has_fast_multiply(target, dtype)
    ]
    if precision not in supported:
        raise UserError(
            f"precision {precision} needs {_TARGET_REQUIREMENTS[precision]}, "
            f"but the target is {str(target)!r}: use {' or '.join(supported)}, or another target"
        )
    dtype = "int8" if target.accelerator else instructions.get_activation_dtype(target)
    return Arithmetic(dtype, PRECISIONS[precision])


def attach_precision_report(
    library: Library, source: Module, graph: Module, precision: str
) -> Library:
    """Add `info["arithmetic"]` to `library`, if `source` is quantized or `precision` is 16-bit.

    `graph` is `source` after the passes. Log a warning if no layer runs in the requested dtype, or
    if the target has no integer dot product for the int8 layers.
    """
    is_source_quantized = is_quantized(source)
    if not is_source_quantized and precision == "fp32":
        return library
    rejections = {
        get_layer_name(layer): find_integer_rejection(layer)
        or Rejection("a required pass is disabled")
        for layer in (list_layers(propagate_quantization(source)) if is_source_quantized else ())
    }
    layers = [
        _describe_layer_precision(layer, rejections, PRECISIONS[precision])
        for layer in list_layers(graph)
    ]
    dtype_counts = Counter(layer["type"] for layer in layers)
    warnings = []
    if dtype_counts["int8"] and not _has_integer_dot_product(library.target):
        warnings.append(
            f"the target {str(library.target)!r} has no integer dot-product instruction: int8 "
            "layers use exact widening code, which may be slower than fp32"
        )
    requested_dtype = "int8" if is_source_quantized else PRECISIONS[precision]
    if layers and not dtype_counts[requested_dtype]:
        warnings.append(
            f"no layer runs in {requested_dtype}. "
            f"The first layer, {layers[0]['name']!r}, was rejected: {layers[0]['reason']}"
        )
    for warning in warnings:
        logging.getLogger("loopwright").warning("warning: %s", warning)
    report = {"precision": precision, "layers": layers, "warnings": warnings}
    return replace(library, info={**library.info, "arithmetic": report})


def _has_integer_dot_product(target: Target) -> bool:
    operand_dtypes = (instructions.get_activation_dtype(target), "int8"), ("int16", "int16")
    found = (instructions.dot_product(target, a, b, "int32") for a, b in operand_dtypes)
    return any(instruction and instruction.required_feature for instruction in found)


def _describe_layer_precision(
    layer: Call, rejections: dict[str, Rejection], float_dtype: str
) -> dict[str, Any]:
    """Return the report entry of `layer`: its dtype, and the reason if it was not converted."""
    dtype, rejection = layer.args[0].dtype, None
    if dtype in BYTE_DTYPES:
        dtype = "int8"
    elif dtype == float_dtype != "float32":
        pass
    elif float_dtype != "float32":
        rejection = find_downcast_rejection(layer, float_dtype) or Rejection(
            "the narrow_floats pass is disabled"
        )
    else:
        recorded = (
            rejections[name] for name in (*layer.sources, layer.op.name) if name in rejections
        )
        rejection = next(recorded, Rejection("the input is not quantized"))
    return {
        "name": get_layer_name(layer),
        "operator": layer.op.name,
        "type": dtype,
        "reason": rejection.reason if rejection else None,
    }
