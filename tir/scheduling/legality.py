"""The legality checks that run on the result of every scheduling primitive."""

from tir.ir import index
from tir.ir.expr import Expr, iterate_nodes
from tir.ir.kinds import Op
from tir.ir.stage import Stage, find_reads, find_reduction, get_tensor, is_read_of
from tir.scheduling.errors import ScheduleError
from tir.scheduling.loops import Loop, Nest
from tir.scheduling.stage_schedule import Plans, find_consumers, get_nest, iterate_enclosing_loops

CONCURRENT_MARKS = ("parallel", "vectorize")


def check_nest(plans: Plans, stage: Stage, definition: int) -> None:
    """Raise ScheduleError if the loop nest of `definition` of `stage` is illegal."""
    nest = plans[stage].nests[definition]
    for loop, mark in nest.marks.items():
        if mark == "vectorize" and loop != nest.order[-1]:
            raise ScheduleError(f"the vectorized loop {loop} must be innermost", nest, [loop])
        if mark == "vectorize" and loop == nest.paired:
            raise ScheduleError(
                f"{loop} is the pair loop of skip_zeros and cannot be vectorized", nest, [loop]
            )
        if mark == "parallel" and loop in nest.reduction_loops - nest.rfactor_loops:
            reason = f"threads of {loop} would race on one accumulator: rfactor the loop first"
            raise ScheduleError(reason, nest, [loop])
        if mark == "skip_zeros" and nest.split_from[loop].parent not in nest.nested_splits:
            reason = f"the skip_zeros loop {loop} must stay inside the outer loop of its split"
            raise ScheduleError(reason, nest, [loop])
    for loop, split in nest.splits.items():
        if split.tail in ("shift", "pad") and (definition or loop in nest.reduction_loops):
            reason = (
                f"tail={split.tail!r} adds iterations to the reduction or update loop {loop}: "
                "use 'guard' or 'peel'"
            )
            raise ScheduleError(reason, nest, list(nest.find_leaves(loop)))
        parallel_loops = [
            leaf for leaf in nest.find_leaves(loop) if nest.marks.get(leaf) == "parallel"
        ]
        if split.tail == "shift" and parallel_loops:
            reason = f"tail='shift' overlaps the last two tiles of {loop}, so threads would race"
            raise ScheduleError(reason, nest, parallel_loops)
    if nest.tensorization is not None:
        _check_tensorized_loops(nest)
    if nest.tile is not None:
        _check_tile(nest, nest.tile)
    for prefetch in nest.prefetches:
        if nest.position[prefetch.at] < nest.position[prefetch.loop]:
            reason = f"at={prefetch.at} must be loop={prefetch.loop} or nested inside it"
            raise ScheduleError(reason, nest, [prefetch.at, prefetch.loop])
        if nest.marks.get(prefetch.at) == "vectorize":
            raise ScheduleError(
                f"cannot prefetch inside the vectorized loop {prefetch.at}", nest, [prefetch.at]
            )
    if definition:
        _check_dependences(plans, stage, definition)


def _check_tensorized_loops(nest: Nest) -> None:
    loops = nest.tensorized_loops
    if nest.order[-len(loops) :] != loops:
        raise ScheduleError("the tensorized loops must stay innermost and in order", nest, loops)
    scheduled = {*nest.marks, *nest.rfactor_loops, nest.tile, nest.paired}
    scheduled.update(prefetch.at for prefetch in nest.prefetches)
    if offending_loops := [loop for loop in loops if loop in scheduled]:
        reason = f"{offending_loops[0]} is tensorized, so no other primitive can apply to it"
        raise ScheduleError(reason, nest, offending_loops)


def _check_tile(nest: Nest, tile: Loop) -> None:
    """Raise ScheduleError if `nest` cannot accumulate in a register tile at the loop `tile`."""
    outer_loops = nest.order[: nest.register_level]
    if nest.marks.get(tile) == "vectorize":
        raise ScheduleError(f"the cache_write loop {tile} cannot be vectorized", nest, [tile])
    panel_loops = [loop for loop in outer_loops if loop in nest.reduction_loops]
    if misplaced_loops := [
        loop
        for loop in panel_loops
        if loop in nest.rfactor_loops or nest.marks.get(loop) == "skip_zeros"
    ]:
        raise ScheduleError(
            f"the rfactor or skip_zeros loop {misplaced_loops[0]} must be inside the tile",
            nest,
            misplaced_loops,
        )
    for loop in nest.splits.keys() - nest.nested_splits:
        if loop in nest.reduction_loops and not nest.find_leaves(loop).isdisjoint(panel_loops):
            reason = (
                f"cannot identify the first and last panels of the tile at {tile}: "
                f"order {loop.outer} before {loop.inner}"
            )
            raise ScheduleError(reason, nest, list(nest.find_leaves(loop)))
    for loop, parts in nest.fusions.items():
        if not nest.find_leaves(loop).isdisjoint(panel_loops) and any(
            part not in nest.axes for part in parts[1:]
        ):
            reason = f"cannot identify the last panel of {loop}: fuse only unsplit axes"
            raise ScheduleError(reason, nest, list(nest.find_leaves(loop)))


def _check_dependences(plans: Plans, stage: Stage, definition: int) -> None:
    """Raise ScheduleError if the nest of the update `definition` violates a dependence."""
    nest = plans[stage].nests[definition]
    concurrent_levels = [
        level for level, loop in enumerate(nest.order) if nest.marks.get(loop) in CONCURRENT_MARKS
    ]
    from tir.scheduling.dependences import find_violated_dependence  # islpy is slow to import

    values = [_compute_loop_value(nest, loop) for loop in nest.order]
    update = plans[stage].updates[definition - 1]
    if violation := find_violated_dependence(stage, update, values, concurrent_levels):
        raise ScheduleError(
            violation, nest, [nest.order[level] for level in concurrent_levels] or nest.order
        )


def _compute_loop_value(nest: Nest, loop: Loop) -> Expr:
    """Return the loop variable of `loop` as an expression of the axes of `nest`."""
    if loop in nest.axes:
        return nest.axes[loop]
    if split := nest.split_from.get(loop):
        parent_value = _compute_loop_value(nest, split.parent)
        return (
            parent_value // split.factor
            if loop == split.parent.outer
            else parent_value % split.factor
        )
    parts = [_compute_loop_value(nest, part) for part in nest.fusions[loop]]
    return index.compute_offset(parts, index.compute_dense_strides([part.hi + 1 for part in parts]))


def check_placement(plans: Plans) -> None:
    """Raise ScheduleError if a compute or storage location in `plans` is illegal."""
    for stage, plan in plans.items():
        enclosing_loops = list(iterate_enclosing_loops(plans, plan.at))
        for nest in plan.nests:
            parallel_loops = [
                x for x in (*enclosing_loops, *nest.order) if _get_mark(plans, x) == "parallel"
            ]
            if len(parallel_loops) > 1:
                raise ScheduleError(
                    f"{parallel_loops[0]} and {parallel_loops[1]} are both parallel",
                    nest,
                    parallel_loops,
                )
        if plan.at is not None:
            _check_compute_at(plans, stage, plan.at)
        if plan.store is not None:
            if plan.store not in enclosing_loops:
                raise ScheduleError(f"{plan.name} must be computed at or inside {plan.store}")
            for loop in enclosing_loops[: enclosing_loops.index(plan.store)]:
                if _get_mark(plans, loop) == "parallel":
                    reason = f"threads of the parallel loop {loop} would share {plan.name}'s buffer"
                    raise ScheduleError(reason, get_nest(plans, loop), [loop])
        if plan.on_demand:
            find_demand_condition(plans, stage)
        if plan.scope is not None and plan.packed:
            raise ScheduleError(f"{plan.name} is precomputed: use cache_read for a scoped copy")
        if plan.reused is not None:
            _check_buffer_reuse(plans, stage, plan.reused)


def _check_buffer_reuse(plans: Plans, stage: Stage, producer: Stage) -> None:
    """Raise ScheduleError unless `stage` can overwrite `producer` element by element."""
    plan = plans[stage]
    if producer not in plans or find_consumers(plans, producer) != [stage]:
        raise ScheduleError(f"{plan.name} must be the only consumer of {producer.name}")
    reduction = find_reduction(plan.body)
    term_reads = find_reads(() if reduction is None else reduction.args[:1])
    if (
        (stage.shape, stage.dtype) != (producer.shape, producer.dtype)
        or plan.updates
        or any(get_tensor(read) is producer for read in term_reads)
        or any(get_tensor(x) is producer and x is not producer[stage.axes] for x in plan.reads[0])
    ):
        raise ScheduleError(
            f"{plan.name} must have the shape and dtype of {producer.name} and no updates, and "
            "read it only at its own indices, outside any reduction"
        )
    if plan.at != plans[producer].at or any(
        x.store or x.packed or x.on_demand for x in (plan, plans[producer])
    ):
        raise ScheduleError(
            f"{plan.name} and {producer.name} must be computed at the same loop, without store_at, "
            "precompute or on_demand: apply compute_at first"
        )
    if any(split.tail == "shift" for split in plan.nests[0].splits.values()):
        raise ScheduleError(f"tail='shift' would update elements of {plan.name} twice")
    if plan.scope is not None:
        raise ScheduleError(f"{plan.name} has no buffer: apply set_scope to {producer.name}")


def _get_mark(plans: Plans, loop: Loop) -> str | None:
    return get_nest(plans, loop).marks.get(loop)


def _check_compute_at(plans: Plans, stage: Stage, at: Loop) -> None:
    """Raise ScheduleError if `stage` cannot be computed at the loop `at`."""
    nest, owner, name = get_nest(plans, at), plans[at.stage], plans[stage].name
    if at in nest.tensorized_loops:
        raise ScheduleError(f"{name} cannot be computed inside the tensorized {at}", nest, [at])
    if nest.marks.get(at) == "vectorize":
        raise ScheduleError(
            f"{name} cannot be computed inside the vectorized loop {at}", nest, [at]
        )
    for consumer in find_consumers(plans, stage):
        if consumer is not at.stage and at not in iterate_enclosing_loops(
            plans, plans[consumer].at
        ):
            reason = (
                f"{plans[consumer].name} reads {name} outside {at}: "
                "apply compute_at to that consumer first"
            )
            raise ScheduleError(reason, nest, [at])
    for definition, reads in enumerate(owner.reads):
        if definition != at.definition and any(get_tensor(expr) is stage for expr in reads):
            raise ScheduleError(f"another definition of {owner.name} also reads {name}", nest, [at])
    if (
        nest.reduction_loops
        and nest.position[at] >= nest.register_level
        and stage in owner.epilogue_producers
    ):
        raise ScheduleError(f"{name} is read after the reduction, outside {at}", nest, [at])
    is_inside_skip_zeros = any(
        nest.marks.get(loop) == "skip_zeros" for loop in nest.order[: nest.position[at] + 1]
    )
    if (
        is_inside_skip_zeros
        and nest.mask is not None
        and any(get_tensor(read) is stage for read in find_reads([nest.mask]))
    ):
        raise ScheduleError(
            f"{name} must be computed before the skip_zeros loop, whose mask reads {name}",
            nest,
            [at],
        )


def find_demand_condition(plans: Plans, stage: Stage) -> Expr:
    """Return the condition under which the `on_demand` stage `stage` is read.

    Raise ScheduleError unless it has exactly one read, with a condition that is already computed.
    """
    at, name = plans[stage].at, plans[stage].name
    if at is None or at.definition or find_consumers(plans, stage) != [at.stage]:
        raise ScheduleError(f"{name} must first be computed at a loop of its only consumer")
    body = plans[at.stage].body

    selects = [
        expr
        for expr in iterate_nodes([body])
        if expr.op is Op.WHERE and is_read_of(expr.args[1], stage)
    ]
    use_count = sum(
        is_read_of(arg, stage) for expr in iterate_nodes([body]) for arg in expr.args
    ) + is_read_of(body, stage)
    if len(selects) != 1 or use_count != 1:
        raise ScheduleError(f"{name} must be read once, as tir.where(condition, {name}[...], ...)")
    condition = selects[0].args[0]
    for expr in iterate_nodes([condition]):
        tensor = get_tensor(expr) if expr.op is Op.READ else None
        producer = plans.get(tensor) if isinstance(tensor, Stage) else None
        is_computed_later = (
            producer is not None
            and producer.at != at
            and at in iterate_enclosing_loops(plans, producer.at)
        )
        if is_computed_later or expr.op is Op.REDUCE:
            raise ScheduleError(
                f"the condition {condition} is not available at {at}, where {name} is computed"
            )
    return condition
