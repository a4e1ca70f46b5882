"""Serialize a workload to its key in a tuning log, which is the same in every process and release.

Every name in the serialized text is a literal here, so Python names are free to change. A field
that is not listed is not part of the key. A new one must be omitted at its default.
"""

import hashlib
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

import tir
from schedules.workloads.definitions import (
    Attention,
    BlockMatmul,
    Conv,
    FusedLayers,
    Matmul,
    Offloaded,
    Pool,
    Stages,
    Workload,
)
from schedules.workloads.offloaded import ConvStep, Step
from schedules.workloads.views import Epilogue, View
from tir import Expr, Size, sizes
from tir.analysis.serialization import serialize_expression, serialize_stages

_FLOAT_PATTERN = re.compile(r"-?\d+(\.\d+(e[+-]\d+)?|e[+-]\d+)")
_TYPE_NAMES = {
    View: "View",
    Epilogue: "Epilogue",
    Conv: "Conv",
    Pool: "Pool",
    FusedLayers: "Chain",
    Matmul: "Matmul",
    BlockMatmul: "BlockMatmul",
    Attention: "Attention",
    Stages: "Stages",
    Offloaded: "Offloaded",
}
# A field is omitted where it has this text.
_DEFAULT_TEXTS = {
    "dtype": "'float32'",
    "constant": "False",
    "finite": "False",
    "value": "None",
    "operands": "[]",
    "groups": "1",
    "epilogue": "Epilogue()",
    "sums": "None",
    "fill": "0",
    "scores": "Epilogue()",
    "nan_to_zero": "False",
    "masked_to_zero": "False",
    "band": "[None, None]",
}


def get_workload_kind(workload: Workload) -> str:
    """Return the kind of `workload` as serialized in keys, symbols and library descriptions."""
    return _TYPE_NAMES[type(workload)].lower()


def compute_workload_key(workload: Workload) -> str:
    """Return a readable summary of `workload`, followed by a digest of its definition.

    Values derived from samples are excluded: densities, and a quantized kernel's scales. A dynamic
    workload is keyed by its typical specialization and its extents' ranges, without symbol names.
    """
    shapes = [
        " ".join("x".join(map(_format_extent, view.shape)) or "1" for view in views[:max_count])
        for views, max_count in ((workload.inputs, 2), (workload.outputs, 1))
    ]
    typical, views = tir.specialize_to_typical(workload), (*workload.inputs, *workload.outputs)
    text = _serialize_value(typical)
    if typical is not workload:
        text += repr([list(map(_format_extent, view.shape)) for view in views])
    if any(view.dtype in ("int8", "uint8") for view in views):
        text = _FLOAT_PATTERN.sub("#", text)
    digest = hashlib.sha256(text.encode()).hexdigest()[:16]
    return f"{get_workload_kind(workload)} {shapes[0]} -> {shapes[1]} #{digest}"


def _format_extent(extent: Size) -> str:
    if isinstance(extent, int):
        return str(extent)
    return f"[{sizes.get_min(extent)}..{sizes.get_max(extent)}]"


def _serialize_value(value: Any) -> str:
    if type(value) in _TYPE_NAMES:
        texts = ((name, _serialize_value(field)) for name, field in _list_fields(value))
        parts = (f"{name}={text}" for name, text in texts if text != _DEFAULT_TEXTS.get(name))
        return f"{_TYPE_NAMES[type(value)]}({', '.join(parts)})"
    if isinstance(value, Expr):
        return serialize_expression(value)
    if isinstance(value, tuple):
        return f"[{', '.join(map(_serialize_value, value))}]"
    return repr(value.item() if isinstance(value, np.generic) else value)


def _list_fields(value: View | Epilogue | Workload) -> list[tuple[str, object]]:
    """Return the serialized name and the value of each field of `value`, in serialized order."""
    match value:
        case View():
            return [
                ("shape", value.shape),
                ("strides", value.strides),
                ("dtype", value.dtype),
                ("constant", value.constant),
                ("finite", value.finite),
            ]
        case Epilogue():
            return [("value", value.value), ("operands", value.operands)]
        case Conv():
            return [
                ("data", value.data),
                ("weight", value.weight),
                ("out", value.out),
                ("strides", value.strides),
                ("dilations", value.dilations),
                ("pads", value.pads),
                ("groups", value.groups),
                ("epilogue", value.epilogue),
                ("sums", value.accumulator_dtype),
                ("fill", value.pad_value),
            ]
        case Pool():
            return [
                ("data", value.data),
                ("out", value.out),
                ("kind", value.kind),
                ("window", value.window),
                ("strides", value.strides),
                ("dilations", value.dilations),
                ("pads", value.pads),
                ("epilogue", value.epilogue),
            ]
        case FusedLayers():
            return [("links", value.layers)]
        case Matmul():
            return [
                ("a", value.a),
                ("b", value.b),
                ("out", value.out),
                ("epilogue", value.epilogue),
                ("sums", value.accumulator_dtype),
                ("fill", value.pad_value),
            ]
        case BlockMatmul():
            block_format = value.block_format
            return [
                ("a", value.a),
                ("weights", value.weights),
                ("out", value.out),
                ("bits", block_format.bits),
                ("block_size", block_format.block_size),
                ("is_rotated", block_format.is_rotated),
                ("is_bounded", block_format.is_bounded),
                ("quantizes_data", value.quantizes_data),
                ("epilogue", value.epilogue),
            ]
        case Attention():
            return [
                ("q", value.q),
                ("k", value.k),
                ("v", value.v),
                ("out", value.out),
                ("scores", value.scores),
                ("nan_to_zero", value.nan_to_zero),
                ("masked_to_zero", value.masked_to_zero),
                ("band", value.band),
            ]
        case Offloaded():
            steps = tuple(map(_serialize_step, value.steps))
            return [("steps", steps), ("inputs", value.inputs), ("out", value.out)]
        case Stages():
            return [("text", serialize_stages(value.placeholders, value.results))]


def _serialize_step(step: Step) -> tuple[object, ...]:
    """Return the fields of `step`, without an immediate, which depends on the samples."""
    if isinstance(step, ConvStep):
        return step.strides, step.dilations, step.pads, step.is_blockwise
    return step.function, step.immediate is None


def get_densities(workload: Workload) -> tuple[float, ...]:
    """Return the density of each layer of `workload`, which its key omits."""
    layers = workload.layers if isinstance(workload, FusedLayers) else (workload,)
    return tuple(float(layer.density) for layer in layers if isinstance(layer, Conv | Matmul))


def replace_densities(workload: Workload, values: Sequence[float]) -> Workload:
    """Return `workload` with the densities `values`, ordered as by `get_densities`."""

    def replace_density(layer: Any, densities: Iterator[float]) -> Any:
        if isinstance(layer, FusedLayers):
            return replace(
                layer,
                layers=tuple(
                    replace_density(inner_layer, densities) for inner_layer in layer.layers
                ),
            )
        if isinstance(layer, Conv | Matmul):
            return replace(layer, density=next(densities, layer.density))
        return layer

    result: Workload = replace_density(workload, iter(values))
    return result
