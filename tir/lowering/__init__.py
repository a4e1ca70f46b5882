"""Lower a schedule to loop IR that is ready for code generation."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

from tir.analysis.specialization import find_size_symbols
from tir.ir import sizes
from tir.ir.sizes import Symbol, format_ranges
from tir.ir.stage import Stage, Tensor
from tir.loop_ir.memory_scopes import find_scope_violation
from tir.loop_ir.stmt import Block, Function
from tir.lowering.bounds import get_full_box
from tir.lowering.nests import build_nests
from tir.lowering.scope import Storage
from tir.lowering.transforms.approximate_math import expand_functions
from tir.lowering.transforms.expand_accumulation import expand_accumulation
from tir.lowering.transforms.hoist_conditions import hoist_conditions
from tir.lowering.transforms.implied_conditions import fold_implied_conditions
from tir.lowering.transforms.unroll import unroll_loops
from tir.lowering.transforms.vectorize import vectorize_loops
from tir.scheduling.errors import ScheduleError
from tir.scheduling.schedule import Schedule
from tir.scheduling.stage_schedule import find_required_stages


@dataclass(frozen=True)
class LoweredKernel:
    """A kernel's loop IR. Both functions take the inputs, the outputs, then `packed`'s buffers."""

    run: Function
    pack: Function | None
    packed: tuple[Stage, ...]

    def __str__(self) -> str:
        pack = "" if self.pack is None else f"{self.pack}\n\n".replace("kernel", "pack", 1)
        return pack + str(self.run)


def lower(schedule: Schedule) -> LoweredKernel:
    """Return the loop nests of `schedule`, with loops annotated but not unrolled or vectorized."""
    plans, names = schedule.plans, schedule.names
    run_stages = find_required_stages(plans, schedule.outputs, through_packed=False)
    producers = dict.fromkeys(
        producer for stage in run_stages for producer in plans[stage].producers
    )
    packed = tuple(s for s in producers if isinstance(s, Stage) and plans[s].packed)
    for stage in packed:
        if symbols := find_size_symbols(stage):
            raise ScheduleError(
                f"{names[stage]} depends on {format_ranges(x.size for x in symbols)}, but "
                "precompute requires static sizes"
            )
    argument_storage: dict[Tensor, Storage] = {}
    argument_storage.update({t: Storage.from_tensor(t, names[t], "input") for t in schedule.inputs})
    argument_storage.update(
        {t: Storage.from_tensor(t, names[t], "output") for t in schedule.outputs}
    )
    argument_storage.update(
        {
            t: Storage.from_layout(names[t], t.dtype, "packed", plans[t].layout, get_full_box(t))
            for t in packed
        }
    )
    arguments = tuple(storage.buffer for storage in argument_storage.values())
    run = Function(
        arguments, build_nests(plans, run_stages, argument_storage), _find_symbols(schedule)
    )
    # `pack` treats an output that a packed stage reads as a temporary.
    pack_storage = {
        t: storage for t, storage in argument_storage.items() if t not in schedule.outputs
    }
    pack = Function(
        arguments, build_nests(plans, find_required_stages(plans, packed), pack_storage)
    )
    if any(plan.scope for plan in plans.values()) and (
        violation := find_scope_violation(run.body + pack.body)
    ):
        raise ScheduleError(violation)
    return LoweredKernel(run, pack if packed else None, packed)


def _find_symbols(schedule: Schedule) -> tuple[Symbol, ...]:
    """Return the symbols of the run-time sizes that `schedule` uses."""
    tensors = [*schedule.inputs, *schedule.plans]
    # Unlike a stage, its plan includes the stages that were inlined into it.
    roots = [plan.body for plan in schedule.plans.values()]
    updates = (update for plan in schedule.plans.values() for update in plan.updates)
    roots += (expr for update in updates for expr in (*update.expressions, *update.axes))
    is_static = all(sizes.is_static((*tensor.shape, *tensor.strides)) for tensor in tensors)
    if is_static and not any(expr.is_symbolic for expr in roots):
        return ()
    return find_size_symbols(tensors)


def list_passes(fuse: bool) -> Sequence[tuple[str, Callable[[Block], Block]]]:
    """Return the passes in order. With `fuse=False` no FMA is used, so every CPU rounds equally."""
    return (
        ("functions", partial(expand_functions, fuse=fuse)),  # before unrolling copies them
        ("hoist", hoist_conditions),  # before unrolling copies them
        ("unroll", unroll_loops),
        ("conditions", fold_implied_conditions),  # after unrolling, which separates the accesses
        ("vectorize", vectorize_loops),  # after unrolling, which fixes the lengths of tails
        ("accumulate", partial(expand_accumulation, fuse=fuse)),  # after sums across lanes
    )


def run_passes(function: Function, fuse: bool) -> Function:
    """Return `function` after all the passes of `list_passes(fuse)`."""
    body = function.body
    for _, apply in list_passes(fuse):
        body = apply(body)
    return replace(function, body=body)
