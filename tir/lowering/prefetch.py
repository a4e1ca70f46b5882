"""Distribute the prefetches of a later block over the iterations of the current block."""

from dataclasses import replace

from tir.ir import dtypes, index, scalar, sizes
from tir.ir.stage import get_tensor
from tir.loop_ir.stmt import Block, For, LoopKind, PrefetchHint
from tir.lowering.intervals import compute_interval
from tir.lowering.iteration import IterationState
from tir.lowering.scope import Scope, Storage
from tir.lowering.transforms.vectorize import get_lane_stride
from tir.scheduling.errors import ScheduleError
from tir.scheduling.loops import Prefetch
from tir.scheduling.stage_schedule import Plan
from tir.target import CACHE_LINE

MAX_UNROLLED_PREFETCHES = 8
MAX_PREFETCHED_ELEMENTS = 4096  # by explicit indices, in one iteration


def build_prefetches(plan: Plan, prefetch: Prefetch, state: IterationState, scope: Scope) -> Block:
    """Return the hints that one iteration of `prefetch.at` issues for `prefetch`."""
    nest, innermost_state, loop = state.nest, state.open_all_loops(), prefetch.loop
    reads = plan.reads[loop.definition]
    read = next((expr for expr in reads if get_tensor(expr) is prefetch.tensor), None)
    if read is None and prefetch.indices is None:  # inlining eliminated the read
        return ()
    if (storage := scope.storage.get(prefetch.tensor)) is None:
        reason = (
            f"cannot prefetch {prefetch.tensor.name!r}: the tensor's buffer is not allocated at "
            "this loop"
        )
        raise ScheduleError(reason, nest, [prefetch.at])
    if read is None or prefetch.indices is not None:
        return _build_element_prefetches(prefetch, state, storage)
    inner = nest.order[nest.position[loop] + 1 :]
    offset = scalar.substitute_variables(
        storage.compute_offset(read.args), innermost_state.get_axis_values()
    )
    block = compute_interval(offset, innermost_state.get_variable_ranges(inner))
    steps = [state.opened[x][0] for x in inner if x in state.opened]
    counts = [state.get_max_trip_count(x) for x in inner if x in state.opened]
    elements_per_step = (block.width - 1) // sizes.compute_product(counts) + 1
    start = block.lo + block.width * prefetch.distance
    start += index.compute_offset(steps, index.compute_dense_strides(counts)) * elements_per_step
    line_length = CACHE_LINE // dtypes.get_itemsize(storage.buffer.dtype)
    line_count = sizes.ceildiv(elements_per_step, line_length)
    if prefetch.at in nest.reduction_loops:  # a run-time count would put a loop in every step
        line_count = sizes.get_typical(line_count)
    line_index = index.make_variable(f"{state.prefix}.(line)", line_count)
    hint = PrefetchHint(storage.buffer, start + line_index * line_length, prefetch.level)
    is_short = isinstance(line_count, int) and line_count <= MAX_UNROLLED_PREFETCHES
    kind: LoopKind = "unroll" if is_short else "serial"
    return (For(line_index, index.to_index(line_count), kind, (hint,)),)


def _build_element_prefetches(prefetch: Prefetch, state: IterationState, storage: Storage) -> Block:
    """Return one hint for each cache line that `prefetch.indices` reach in the inner loops."""
    innermost_state = replace(state, clamps_padding=False).open_all_loops()
    offset = scalar.substitute_variables(
        storage.compute_offset(prefetch.indices or ()), innermost_state.get_axis_values()
    )
    distances = {0}
    for loop in (x for x in state.nest.order if x not in state.opened):
        variable = innermost_state.opened[loop][0]
        stride = get_lane_stride(offset, variable)
        if stride is None or (stride and len(distances) * variable.hi > MAX_PREFETCHED_ELEMENTS):
            reason = (
                f"the indices of the prefetch must have a constant stride in {loop}, and reach at "
                f"most {MAX_PREFETCHED_ELEMENTS} elements"
            )
            raise ScheduleError(reason, state.nest, [loop])
        if stride:
            distances = {x + stride * n for x in distances for n in range(variable.hi + 1)}
            offset -= variable * stride
    line_length = CACHE_LINE // dtypes.get_itemsize(storage.buffer.dtype)
    lines = sorted({distance // line_length for distance in distances})
    return tuple(
        PrefetchHint(storage.buffer, offset + line * line_length, prefetch.level) for line in lines
    )
