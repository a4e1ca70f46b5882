"""Replace each match of the accelerator's operations with an offloaded layer on blocked images."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from loopwright_runtime import UserError
from loopwright_runtime.vta.encoding import IMMEDIATE_RANGE
from loopwright_runtime.vta.geometry import Geometry
from relay_like import ops
from relay_like.interpreter import fold
from relay_like.ir.expr import (
    Array,
    Call,
    Constant,
    Expr,
    Module,
    list_nodes,
    list_postorder,
    replace_args,
)
from relay_like.ops.nn import Conv
from relay_like.ops.offloaded import BlockChannels, OffloadedLayer, UnblockChannels
from relay_like.passes.offload.mapping import LayerMapping, get_image_shape
from relay_like.passes.offload.matching import (
    LayerTerm,
    Operation,
    ScaledTerm,
    map_integer_layer,
    match_operations,
)
from relay_like.passes.precision.storage_dtypes import get_layer_name, list_layers
from relay_like.passes.rejection import Rejection
from relay_like.patterns import make_reshape, match_op
from schedules.workloads.offloaded import ConvStep, Step, VectorStep

_MAX_LISTED_REASONS = 3


def partition_graph(mod: Module, geometry: Geometry) -> Module:
    """Return `mod` with every layer that `geometry` can run offloaded, or raise a UserError."""
    partitioner = _Partitioner(geometry)
    for node in list_nodes(mod.main.roots):
        partitioner.rewrite_node(node)
    if not partitioner.layer_count:
        rejections = {x: find_offload_rejection(x, geometry) for x in list_layers(mod)}
        error = describe_empty_partition(rejections, geometry)
        if any("not quantized" in rejection.reason for rejection in rejections.values()):
            error += (
                ". Quantize the float model for this target first, with `loopwright quantize` or "
                "relay_like.quantize(..., target=...)"
            )
        raise UserError(error)
    return mod.with_roots(partitioner.rewritten[root] for root in mod.main.roots)


def find_offload_rejection(layer: Call, geometry: Geometry) -> Rejection:
    """Return the reason that `partition_graph` left `layer` on the CPU."""
    mapping = map_integer_layer(layer, geometry)
    if isinstance(mapping, Rejection):
        return mapping
    return Rejection("its result is not reduced to int8 by additions, shifts, max and min alone")


def describe_empty_partition(rejections: Mapping[Call, Rejection], geometry: Geometry) -> str:
    """Return the error for a model whose layers all have one of `rejections`."""
    names: dict[str, list[str]] = {}
    for layer, rejection in rejections.items():
        names.setdefault(rejection.reason, []).append(get_layer_name(layer))
    causes = [
        f"{first!r}{f' and {len(others)} more' if others else ''}: {reason}"
        for reason, (first, *others) in list(names.items())[:_MAX_LISTED_REASONS]
    ]
    cause = "; ".join(causes) or (
        "the model has no convolution or matmul, other than in a branch or loop or with "
        "block-quantized weights"
    )
    return f"no layer can run on the accelerator {geometry} ({cause})"


class _Partitioner:
    def __init__(self, geometry: Geometry) -> None:
        self.geometry, self.block = geometry, geometry.block_size
        self.rewritten: dict[Expr, Expr] = {}
        self.layer_count = 0

    def rewrite_node(self, node: Expr) -> None:
        if operations := match_operations(node, self.geometry):
            self.rewritten[node] = self._build_layer(node, operations)
            self.layer_count += 1
        elif isinstance(node, Call):
            self.rewritten[node] = replace_args(node, (self.rewritten[x] for x in node.args))
        else:
            self.rewritten[node] = node

    def _build_layer(self, root: Expr, operations: Sequence[Operation]) -> Expr:
        steps: list[Step] = []
        operands: list[Expr] = []
        for operation in operations:
            step, step_operands = self._lower_operation(operation)
            steps.append(step)
            operands += step_operands
        fused = list_postorder([root], lambda x: x.args if x is root or x.dtype == "int32" else ())
        calls = [x for x in fused if isinstance(x, Call) and (x is root or x.dtype == "int32")]
        sources = tuple(dict.fromkeys(name for call in calls for name in call.sources))
        batch, height, width, channels = get_image_shape(root.static_shape)
        shape = batch, math.ceil(channels / self.block), height, width, self.block
        layer = Call(OffloadedLayer(tuple(steps), shape), tuple(operands), sources)
        return make_reshape(UnblockChannels(channels)(layer), root.shape)

    def _lower_operation(self, operation: Operation) -> tuple[Step, list[Expr]]:
        if isinstance(operation, LayerTerm):
            return self._lower_layer(*operation)
        if isinstance(operation, ScaledTerm):
            lanes = self._block_values(operation.multipliers)
            diagonals = lanes[:, None, None, None, :, None] * np.eye(self.block, dtype=np.int8)
            data = self._block_image(self._get_image(operation.data))
            return ConvStep(is_blockwise=True), [data, Constant(diagonals)]
        function, values = operation
        if (values == values[0]).all() and int(values[0]) in IMMEDIATE_RANGE:
            return VectorStep(function, int(values[0])), []
        return VectorStep(function), [Constant(self._block_values(values))]

    def _lower_layer(self, layer: Call, mapping: LayerMapping) -> tuple[Step, list[Expr]]:
        image, step = self._get_image(layer.args[0]), mapping.step
        weight = np.asarray(fold(layer.args[1]))
        weight = weight.reshape(*mapping.window, *weight.shape[-2:])
        if isinstance(layer.op, Conv) and (groups := layer.op.groups) > 1:
            grouped = weight.reshape(*weight.shape[:-1], groups, -1)
            dense = np.einsum("rscgk,gh->rsgchk", grouped, np.eye(groups, dtype=np.int8))
            weight = dense.reshape(*mapping.window, -1, weight.shape[-1])
        if mapping.kind == "patches":
            image = _gather_patches(image, mapping, get_image_shape(layer.static_shape)[1:3])
            step, weight = ConvStep(), weight.reshape(1, 1, -1, weight.shape[-1])
        padding = [(0, 0), (0, 0), *((0, -extent % self.block) for extent in weight.shape[2:])]
        weight = np.pad(weight, padding)
        rows, columns, channels, _ = weight.shape
        blocks = weight.reshape(rows, columns, channels // self.block, self.block, -1, self.block)
        blocks = blocks.transpose(4, 2, 0, 1, 5, 3)
        if mapping.kind == "blockwise":
            diagonal = np.arange(len(blocks))
            step, blocks = replace(step, is_blockwise=True), blocks[diagonal, diagonal][:, None]
        return step, [self._block_image(image), Constant(np.ascontiguousarray(blocks))]

    def _get_image(self, node: Expr) -> Expr:
        """Return the rewritten `node` as [N, H, W, C]."""
        return make_reshape(self.rewritten[node], get_image_shape(node.static_shape))

    def _block_image(self, image: Expr) -> Expr:
        """Return `image` in blocks. Lanes past its channels have zero weights, so are ignored."""
        return (
            image.args[0] if match_op(image, UnblockChannels) else BlockChannels(self.block)(image)
        )

    def _block_values(self, values: Array) -> Array:
        return np.pad(values, (0, -len(values) % self.block)).reshape(-1, self.block)


def _gather_patches(image: Expr, mapping: LayerMapping, extents: Sequence[int]) -> Expr:
    """Return the window of `image` for each of the `extents` outputs, as one pixel's channels."""
    step, batch = mapping.step, image.shape[0]
    positions = [
        np.add.outer(np.arange(extent) * stride, np.arange(tap_count) * dilation)
        for extent, stride, tap_count, dilation in zip(
            extents, step.strides, mapping.window, step.dilations, strict=True
        )
    ]
    pads = [
        (before, max(int(indices.max()) + 1 - before - size, 0))
        for before, indices, size in zip(step.pads, positions, image.static_shape[1:3], strict=True)
    ]
    padded = ops.pad(image, [(0, 0), *pads, (0, 0)])
    patches = ops.take(ops.take(padded, Constant(positions[1]), 2), Constant(positions[0]), 1)
    return ops.reshape(ops.transpose(patches, (0, 1, 3, 2, 4, 5)), (batch, *extents, -1))
