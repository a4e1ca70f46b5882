"""Lower a group of calls, with the locations of its operands and result, to a workload."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

import schedules
import tir
from relay_like.backend.fusion.groups import Group, is_workload
from relay_like.backend.program.kernel import Kernel, Location
from relay_like.ir.expr import Array, Call, Constant, Expr, list_postorder
from relay_like.ops.axes import broadcast_index
from relay_like.ops.band_softmax import BandSoftmax
from relay_like.ops.block_quantized import BlockMatmul
from relay_like.ops.elementwise import Pointwise
from relay_like.ops.generators import SizeTensor
from relay_like.ops.movement import Pad
from relay_like.ops.nn import Matmul, Windowed
from relay_like.ops.offloaded import OffloadedLayer
from relay_like.ops.reductions import Softmax
from relay_like.ops.sorting import Argsort, evaluate_argsort
from relay_like.patterns import get_scalar_value, match_op, split_views
from schedules import Epilogue, View, Workload
from schedules.workloads.definitions import NO_BAND
from tir import sizes
from tir.instructions import MAX_INT7_MAGNITUDE
from tir.ir import dtypes
from tir.ir.layout import Layout, Shape

LocationLookup = Callable[[Expr], Location]
LoweredGroup = tuple[Workload, Sequence[Location]]


def make_group_kernel(
    group: Group, out: Location, locate: LocationLookup, density: float
) -> Kernel:
    """Return the kernel that computes `group` into `out`. `locate` maps operands to locations."""
    anchor = group.anchor
    if group.scores is not None:
        workload, inputs = _lower_attention(group, group.scores, out, locate)
    elif anchor is not None and isinstance(anchor.op, Windowed):
        workload, inputs = _lower_windowed(group, anchor, anchor.op, out, locate, density)
    elif anchor is not None and isinstance(anchor.op, BlockMatmul) and is_workload(anchor):
        workload, inputs = _lower_block_matmul(group, anchor, anchor.op, out, locate)
    elif anchor is not None and is_workload(anchor):
        workload, inputs = _lower_matmul(group, anchor, out, locate, density)
    elif isinstance(op := group.root.op, OffloadedLayer):
        inputs = list(map(locate, group.root.args))
        workload = schedules.Offloaded(op.steps, tuple(map(_make_view, inputs)), _make_view(out))
    elif all(isinstance(call.op, Pointwise) for call in group.calls):
        workload, inputs = _lower_pointwise(group, out, locate)
    else:
        workload, inputs = _lower_to_stages(group, out, locate)
    operators = tuple(call.op.name for call in group.calls)
    return Kernel(workload, tuple(inputs), (out,), (group.root,), group.sources, operators)


def make_copy_kernel(
    moves: Sequence[tuple[Expr, Location, Location]], sources: Sequence[str]
) -> Kernel:
    """Return one kernel that performs each (node, source, destination) copy of `moves`."""
    placeholders, stages = [], []
    for index, (_, source, destination) in enumerate(moves):
        out, read = _collapse_axes([destination, source])
        x = _make_view(read).make_placeholder(f"in{index}")
        copy = tir.define_stage(f"out{index}", x.shape, (), x.__getitem__)
        placeholders.append(x)
        stages.append(copy.strided(out.layout.strides))
    nodes, inputs, outputs = zip(*moves, strict=True)
    workload = schedules.Stages(tuple(placeholders), tuple(stages))
    return Kernel(workload, inputs, outputs, nodes, tuple(sources), ("copy",), is_copy=True)


def _make_view(location: Location, is_weight: bool = False) -> View:
    """Return the view of `location`. If `is_weight`, record the range of its values."""
    value, layout = location.buffer.value, location.layout
    finite = is_weight and value is not None and bool(np.isfinite(value).all())
    is_constant = location.is_static_constant
    is_int7 = finite and location.buffer.dtype == "int8" and _has_int7_range(np.asarray(value))
    return View(layout.shape, layout.strides, location.buffer.dtype, is_constant, finite, is_int7)


def _has_int7_range(weight: Array) -> bool:
    return max(-int(weight.min(initial=0)), int(weight.max(initial=0))) <= MAX_INT7_MAGNITUDE


def _broadcast_location(location: Location, shape: Shape) -> Location:
    return location.with_layout(location.layout.broadcast(shape))


def _build_element_expr(
    root: Expr, members: Sequence[Expr], read_leaf: Callable[[Expr], tir.Expr]
) -> tir.Expr:
    """Return the expression for an element of `root`, inlining `members` over `read_leaf`."""
    inline = {x: x.op for x in members if isinstance(x, Call) and isinstance(x.op, Pointwise)}
    values: dict[Expr, tir.Expr] = {}
    for node in list_postorder([root], lambda node: node.args if node in inline else ()):
        if node in inline:
            values[node] = inline[node].compute_scalar(*(values[arg] for arg in node.args))
        elif isinstance(node, Constant) and (scalar := get_scalar_value(node)) is not None:
            values[node] = tir.const(scalar, node.dtype)
        elif (op := match_op(split_views(node)[0], SizeTensor)) and len(op.values) == 1:
            values[node] = op.compute_element(())
        else:
            values[node] = read_leaf(node)
    return values[root]


def _build_epilogue_expr(group: Group, locate: LocationLookup) -> tuple[tir.Expr, list[Location]]:
    """Return the result of `group` over `Epilogue` symbols, and the locations of its operands."""
    operands: list[Location] = []

    def read_leaf(node: Expr) -> tir.Expr:
        if node is group.anchor:
            return Epilogue.make_result_symbol(node.dtype)
        operands.append(_broadcast_location(locate(node), group.root.shape))
        return Epilogue.make_operand_symbol(len(operands) - 1, node.dtype)

    return _build_element_expr(group.root, group.calls, read_leaf), operands


def _make_epilogue(value: tir.Expr, operands: Sequence[Location]) -> Epilogue:
    is_identity = value is Epilogue.make_result_symbol(value.dtype)
    return Epilogue(None if is_identity else value, tuple(map(_make_view, operands)))


def _lower_windowed(
    group: Group, anchor: Call, op: Windowed, out: Location, locate: LocationLookup, density: float
) -> LoweredGroup:
    value, operands = _build_epilogue_expr(group, locate)
    data, *weights = map(locate, anchor.args)
    views = [_make_view(data), *(_make_view(weight, is_weight=True) for weight in weights)]
    workload = op.make_workload(views, _make_view(out), _make_epilogue(value, operands), density)
    return workload, [data, *weights, *operands]


def _broadcast_to_batch(node: Expr, batch: Shape, locate: LocationLookup) -> Location:
    return _broadcast_location(locate(node), batch + node.shape[-2:])


def _lower_matmul(
    group: Group, anchor: Call, out: Location, locate: LocationLookup, density: float
) -> LoweredGroup:
    value, operands = _build_epilogue_expr(group, locate)
    batch = anchor.shape[:-2]
    a, b = (_broadcast_to_batch(arg, batch, locate) for arg in anchor.args)
    min_rank = max((axis + 1 for axis, x in enumerate(b.layout.strides[:-2]) if x), default=0)
    a, out, *operands = _merge_rows([a, out, *operands], min_rank)
    b = b.with_layout(b.layout.transpose([*range(len(a.layout.shape) - 2), -2, -1]))
    epilogue = _make_epilogue(value, operands)
    assert isinstance(anchor.op, Matmul)
    views = _make_view(a), _make_view(b, is_weight=True), _make_view(out)
    workload = schedules.Matmul(
        *views, epilogue, density, anchor.op.accumulator_dtype, anchor.op.pad_value
    )
    return workload, [a, b, *operands]


def _lower_block_matmul(
    group: Group, anchor: Call, op: BlockMatmul, out: Location, locate: LocationLookup
) -> LoweredGroup:
    value, operands = _build_epilogue_expr(group, locate)
    a, *weights = map(locate, anchor.args)
    a, out, *operands = _merge_rows([a, out, *operands], 0)
    views = _make_view(a), tuple(map(_make_view, weights)), _make_view(out)
    epilogue = _make_epilogue(value, operands)
    workload = schedules.BlockMatmul(*views, op.block_format, op.quantizes_data, epilogue)
    return workload, [a, *weights, *operands]


def _merge_rows(matrices: Sequence[Location], min_batch_rank: int) -> Sequence[Location]:
    """Merge the batch axes after `min_batch_rank` into the rows, as far as the strides allow."""
    shape = matrices[0].layout.shape
    for batch_rank in range(min_batch_rank, len(shape) - 2):
        leading_shape = (*shape[:batch_rank], sizes.compute_product(shape[batch_rank:-1]))
        layouts = [x.layout.reshape(leading_shape + x.layout.shape[-1:]) for x in matrices]
        if all(layouts):
            pairs = zip(matrices, layouts, strict=True)
            return [x.with_layout(layout) for x, layout in pairs if layout]
    return matrices


def _lower_attention(
    group: Group, scores: Group, out: Location, locate: LocationLookup
) -> LoweredGroup:
    assert scores.anchor is not None
    value, operands = _build_epilogue_expr(scores, locate)
    batch = group.root.shape[:-2]
    q, k, v = (
        _broadcast_to_batch(x, batch, locate) for x in (*scores.anchor.args, group.root.args[1])
    )
    k = k.with_layout(k.layout.transpose([*range(len(batch)), -1, -2]))
    epilogue = _make_epilogue(value, operands)
    (softmax,) = (x.op for x in group.calls if isinstance(x.op, Softmax | BandSoftmax))
    band = softmax.band if isinstance(softmax, BandSoftmax) else NO_BAND
    views = _make_view(q), _make_view(k), _make_view(v), _make_view(out)
    workload = schedules.Attention(
        *views, epilogue, group.nan_to_zero, softmax.zero_masked_rows, band
    )
    return workload, [q, k, v, *operands]


def _lower_pointwise(group: Group, out: Location, locate: LocationLookup) -> LoweredGroup:
    value, operands = _build_epilogue_expr(group, locate)
    out, *operands = _collapse_axes([out, *operands])
    inputs = tuple(_make_view(x).make_placeholder(f"in{index}") for index, x in enumerate(operands))

    def compute_element(indices: Sequence[tir.Expr]) -> tir.Expr:
        reads = {
            Epilogue.make_operand_symbol(index, x.dtype): x[indices]
            for index, x in enumerate(inputs)
        }
        return tir.substitute_variables(value, reads)

    stage = tir.define_stage("out", out.layout.shape, (), compute_element)
    return schedules.Stages(inputs, (stage.strided(out.layout.strides),)), operands


def _collapse_axes(locations: Sequence[Location]) -> list[Location]:
    """Return `locations` with axes merged where possible, in the storage order of the first."""
    first = locations[0].layout
    axes = [axis for axis, extent in enumerate(first.shape) if extent not in (0, 1)]
    axes.sort(key=lambda axis: -sizes.get_max(abs(first.strides[axis])))
    layouts = [location.layout.transpose(axes) for location in locations]
    for axis in reversed(range(len(axes) - 1)):
        shape = layouts[0].shape
        merged = (*shape[:axis], shape[axis] * shape[axis + 1], *shape[axis + 2 :])
        merged_layouts = [layout for original in layouts if (layout := original.reshape(merged))]
        layouts = merged_layouts if len(merged_layouts) == len(layouts) else layouts
    layouts = layouts if axes else [Layout((1,), (0,), layout.offset) for layout in layouts]
    return [x.with_layout(layout) for x, layout in zip(locations, layouts, strict=True)]


def _lower_to_stages(group: Group, out: Location, locate: LocationLookup) -> LoweredGroup:
    """Lower `group` to its operators' own stages, with the element-wise calls inlined."""
    inputs: dict[Expr, tir.Placeholder] = {}
    lowered: dict[Expr, tir.Stage] = {}

    def get_tensor(node: Expr) -> tir.Tensor:
        if node in group.calls:
            return define_stage(node, f"operand{group.calls.index(node)}")
        if node not in inputs:
            inputs[node] = _make_view(locate(node)).make_placeholder(f"in{len(inputs)}")
        return inputs[node]

    def define_stage(node: Expr, name: str) -> tir.Stage:
        def compute_element(indices: Sequence[tir.Expr]) -> tir.Expr:
            return _build_element_expr(node, group.calls, lambda leaf: read_element(leaf, indices))

        return tir.define_stage(name, node.shape, (), compute_element)

    def read_element(node: Expr, indices: Sequence[tir.Expr]) -> tir.Expr:
        if node not in lowered:
            return get_tensor(node)[broadcast_index(indices, node.shape)]
        return tir.substitute_variables(
            lowered[node].body, dict(zip(lowered[node].axes, indices, strict=True))
        )

    for call in group.calls:
        is_byte_result = call is group.root and dtypes.get_itemsize(call.dtype) == 1
        if isinstance(call.op, Pad) and is_byte_result and call.args[0].size:
            # Few targets can mask a vector of bytes.
            lowered[call] = call.op.lower_as_copy(call.type, get_tensor(call.args[0]))
        elif not isinstance(call.op, Pointwise):
            lowered[call] = call.op.lower(call.type, *map(get_tensor, call.args))
    result = lowered[group.root] if group.root in lowered else define_stage(group.root, "out")
    sort = match_op(group.root, Argsort)
    workload = schedules.Stages(
        tuple(inputs.values()),
        (result.strided(out.layout.strides),),
        partial(evaluate_argsort, sort.axis, sort.descending) if sort else None,
    )
    return workload, [locate(node) for node in inputs]
