"""The `Schedule` class. Each primitive returns a new schedule or raises ScheduleError."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Concatenate, ParamSpec

from loopwright_runtime import UserError
from tir.instructions import INSTRUCTIONS, DotProduct
from tir.intrinsic import Intrinsic, MemoryScope
from tir.ir.index import Index
from tir.ir.printer import assign_unique_names
from tir.ir.sizes import Size
from tir.ir.stage import (
    Placeholder,
    Stage,
    Tensor,
    get_tensor,
    sort_topologically,
)
from tir.scheduling import legality, loop_transforms, ranges, sparsity, stage_transforms, tensorize
from tir.scheduling.errors import ScheduleError
from tir.scheduling.loops import Loop, Mark, Nest, Prefetch, Tail
from tir.scheduling.stage_schedule import Plan, Plans, find_ancestors, get_nest, match_float16_term

P = ParamSpec("P")


@dataclass(frozen=True)
class Step:
    """One call of a scheduling primitive, with its arguments."""

    primitive: str
    args: tuple[Any, ...]
    options: Mapping[str, Any]

    def format_call(self, format_argument: Callable[[Any], str] = repr) -> str:
        """Format this step as a Python call, applying `format_argument` to each argument."""
        arguments = [
            *map(format_argument, self.args),
            *(f"{name}={format_argument(value)}" for name, value in self.options.items()),
        ]
        return f"{self.primitive}({', '.join(arguments)})"

    def __str__(self) -> str:
        return self.format_call(lambda arg: arg.name if isinstance(arg, Tensor) else repr(arg))


def define_primitive(
    name: str,
) -> Callable[
    [Callable[Concatenate[Schedule, P], Plans]], Callable[Concatenate[Schedule, P], Schedule]
]:
    """Return a decorator that turns a transform of the plans into a `Schedule` primitive.

    The primitive checks the legality of the result, and records a step called `name`.
    """

    def wrap_primitive(
        transform: Callable[Concatenate[Schedule, P], Plans],
    ) -> Callable[Concatenate[Schedule, P], Schedule]:
        @functools.wraps(transform)
        def apply_primitive(self: Schedule, /, *args: P.args, **options: P.kwargs) -> Schedule:
            step = Step(name, args, options)
            try:
                plans = transform(self, *args, **options)
                for stage, plan in plans.items():
                    old_nests = self.plans[stage].nests if stage in self.plans else ()
                    for definition, nest in enumerate(plan.nests):
                        has_new_updates = (
                            definition and plan.updates is not self.plans[stage].updates
                        )
                        if old_nests and (nest is not old_nests[definition] or has_new_updates):
                            legality.check_nest(plans, stage, definition)
                legality.check_placement(plans)
            except ScheduleError as error:
                error.step = step
                raise
            names = dict(self.names)
            names.update((stage, plan.name) for stage, plan in plans.items())
            return Schedule(self.inputs, self.outputs, plans, names, (*self.steps, step))

        return apply_primitive

    return wrap_primitive


def schedule(inputs: Sequence[Placeholder], outputs: Sequence[Stage]) -> Schedule:
    """Return the default schedule that computes `outputs` from `inputs`.

    Stages run in topological order, each with its loops in the order of its axes.
    """
    tensors = sort_topologically([*inputs, *outputs])
    if len(set(inputs)) < len(inputs) or not all(
        isinstance(tensor, Placeholder) for tensor in inputs
    ):
        raise UserError(f"inputs={list(inputs)}: each must be a placeholder, listed once")
    if missing := [
        tensor for tensor in tensors if not isinstance(tensor, Stage) and tensor not in inputs
    ]:
        raise UserError(f"the outputs read {missing[0]!r}, which is not among the inputs")
    if len(set(outputs)) < len(outputs) or not all(isinstance(tensor, Stage) for tensor in outputs):
        raise UserError(
            f"outputs={list(outputs)}: each must be a distinct stage; copy an input or a repeated "
            "output with tir.compute"
        )
    names = assign_unique_names(tensors)
    plans = {
        tensor: Plan.from_stage(tensor, names[tensor])
        for tensor in tensors
        if isinstance(tensor, Stage)
    }
    return Schedule(tuple(inputs), tuple(outputs), plans, names, ())


@dataclass(frozen=True, eq=False)
class Schedule:
    """An immutable schedule, created by `tir.schedule`.

    Its `str` is the Python code that rebuilds it from the default schedule `s`.
    """

    inputs: tuple[Placeholder, ...]
    outputs: tuple[Stage, ...]
    plans: Plans
    names: Mapping[Tensor, str]
    steps: tuple[Step, ...]

    def __str__(self) -> str:
        return "\n".join(f"s = s.{step.format_call(self._format_argument)}" for step in self.steps)

    def __getstate__(self) -> dict[str, Any]:
        """Pickle `names` first: it lists producers first, which limits the recursion depth."""
        return {"names": self.names, **vars(self)}

    def _format_argument(self, value: Any) -> str:
        if isinstance(value, Loop):
            update = f", {value.definition}" if value.definition else ""
            return f"s.loop({self.names[value.stage]!r}, {value.name!r}{update})"
        if isinstance(value, Tensor):
            return f"s.tensor({self.names[value]!r})"
        if isinstance(value, DotProduct):
            return f"tir.instructions.INSTRUCTIONS[{INSTRUCTIONS.index(value)}]"
        if isinstance(value, MemoryScope):
            return f"tir.{value!r}"
        if isinstance(value, Mapping):
            return (
                f"{{{', '.join(f'{self._format_argument(k)}: {v!r}' for k, v in value.items())}}}"
            )
        return repr(value)

    def tensor(self, name: str) -> Any:
        """Return the input or stage called `name`."""
        for tensor, tensor_name in self.names.items():
            if tensor_name == name:
                return tensor
        raise ScheduleError(
            f"no tensor is named {name!r}: the names are {list(self.names.values())}"
        )

    def loop(self, stage: str, name: str, update: int = 0) -> Loop:
        """Return the loop `name` of `stage`, in its body or its `update`-th update."""
        return Loop(self.tensor(stage), update, name)

    def loops(self, stage: Stage, update: int = 0) -> tuple[Loop, ...]:
        """Return the loops of the body of `stage`, or its `update`-th update, outermost first."""
        nests = self._get_plan(stage).nests
        if not 0 <= update < len(nests):
            raise ScheduleError(
                f"update={update} is out of range: {stage.name} has {len(nests) - 1} updates"
            )
        return nests[update].order

    def _get_plan(self, stage: Stage) -> Plan:
        if stage not in self.plans:
            raise ScheduleError(f"{stage!r} is an input, was inlined, or is not in this kernel")
        return self.plans[stage]

    def _get_intermediate_plan(self, stage: Stage) -> Plan:
        if stage in self.outputs:
            raise ScheduleError(
                f"{stage.name} is an output and must be stored in full in the caller's buffer"
            )
        return self._get_plan(stage)

    def _get_nest(self, *loops: Loop) -> Nest:
        """Return the nest of `loops`, which must be distinct, current loops of one definition."""
        if non_loops := [loop for loop in loops if not isinstance(loop, Loop)]:
            raise ScheduleError(f"{non_loops[0]!r} is not a loop: get loops from `loops(stage)`")
        if not loops or len({loop[:2] for loop in loops}) > 1 or len(set(loops)) < len(loops):
            raise ScheduleError(
                f"expected one or more distinct loops of a single definition, got {list(loops)}"
            )
        current_loops = self.loops(loops[0].stage, loops[0].definition)
        nest = get_nest(self.plans, loops[0])
        for loop in loops:
            if loop not in current_loops:
                raise ScheduleError(
                    f"{loop} is stale or does not exist: the current loops are", nest
                )
        return nest

    def _get_replaceable_nest(self, *loops: Loop) -> Nest:
        """Return the nest of `loops`. Raise ScheduleError if an earlier step refers to them."""
        nest = self._get_nest(*loops)
        referenced = {*nest.marks, *nest.rfactor_loops, nest.tile, nest.paired}
        referenced.update(nest.tensorized_loops)
        referenced.update(
            loop for prefetch in nest.prefetches for loop in (prefetch.loop, prefetch.at)
        )
        referenced.update(loop for plan in self.plans.values() for loop in (plan.at, plan.store))
        if offending_loops := [loop for loop in loops if loop in referenced]:
            raise ScheduleError(
                f"an earlier step refers to {offending_loops[0]}: split and fuse first",
                nest,
                offending_loops,
            )
        return nest

    def _replace_plan(self, stage: Stage, **changes: Any) -> Plans:
        return {**self.plans, stage: replace(self._get_plan(stage), **changes)}

    def _replace_nest(self, loop: Loop, nest: Nest) -> Plans:
        nests = list(self.plans[loop.stage].nests)
        nests[loop.definition] = nest
        return self._replace_plan(loop.stage, nests=tuple(nests))

    def _mark_loops(self, loops: Sequence[Loop], mark: Mark) -> Plans:
        nest = loop_transforms.mark_loops(self._get_nest(*loops), loops, mark)
        return self._replace_nest(loops[0], nest)

    @define_primitive("split")
    def split(self, loop: Loop, factor: Size, tail: Tail = "guard") -> Plans:
        """Replace `loop` with `loop.outer` and `loop.inner`, which has `factor` iterations.

        If `factor` does not divide the extent, `tail` selects how the last tile runs. "guard"
        reduces its trip count. "peel" emits separate code for it. "shift" moves it back to end at
        the extent. "pad" accumulates a full tile and stores only the in-bounds part. With
        "guard", `factor` may be a run-time size.
        """
        return self._replace_nest(
            loop, loop_transforms.split(self._get_replaceable_nest(loop), loop, factor, tail)
        )

    @define_primitive("fuse")
    def fuse(self, *loops: Loop) -> Plans:
        """Replace the adjacent `loops` with one loop, `tir.fused(*loops)`."""
        nest = loop_transforms.fuse(self._get_replaceable_nest(*loops), loops)
        return self._replace_nest(loops[0], nest)

    @define_primitive("reorder")
    def reorder(self, *loops: Loop) -> Plans:
        """Permute `loops` into the given order, among the levels that they occupy."""
        nest = loop_transforms.reorder(self._get_nest(*loops), loops)
        return self._replace_nest(loops[0], nest)

    @define_primitive("vectorize")
    def vectorize(self, loop: Loop) -> Plans:
        """Map the iterations of `loop`, which must be innermost, to vector lanes."""
        return self._mark_loops([loop], "vectorize")

    @define_primitive("unroll")
    def unroll(self, *loops: Loop) -> Plans:
        """Fully unroll each of `loops`."""
        return self._mark_loops(loops, "unroll")

    @define_primitive("parallel")
    def parallel(self, loop: Loop) -> Plans:
        """Partition `loop` among threads. Stages computed inside it are thread-private."""
        return self._mark_loops([loop], "parallel")

    @define_primitive("rfactor")
    def rfactor(self, *loops: Loop) -> Plans:
        """Keep one partial result per iteration of the reduction `loops`, combined at the end."""
        nest = loop_transforms.rfactor(self._get_nest(*loops), loops)
        return self._replace_nest(loops[0], nest)

    @define_primitive("cache_write")
    def cache_write(self, loop: Loop, narrow: bool = False) -> Plans:
        """Accumulate in one tile per iteration of `loop`, in registers if it is unrolled.

        If reduction loops remain outside, each of their panels is summed in a reinitialized tile
        and added to a buffer of partial sums. The epilogue runs after the last panel. With
        `narrow`, the tile sums widened float16 products in float16, one panel at a time.
        """
        nest = self._get_nest(loop)
        if not nest.reduction_loops:
            raise ScheduleError(f"{loop.stage.name} has no reduction to accumulate", nest, [loop])
        if narrow and (
            nest.rfactor_loops or match_float16_term(self.plans[loop.stage].body) is None
        ):
            raise ScheduleError(
                "narrow=True requires a sum of widened float16 products, without rfactor"
            )
        return self._replace_nest(loop, replace(nest, tile=loop, is_float16_tile=narrow))

    @define_primitive("tensorize")
    def tensorize(self, loop: Loop, instruction: Intrinsic) -> Plans:
        """Replace `loop` and the loops inside it with `instruction`, whose definition they match.

        A dot product replaces only `loop`, so the loops inside it can be vectorized.
        """
        self._get_replaceable_nest(loop)
        return tensorize.tensorize(self.plans, loop, instruction)

    @define_primitive("set_scope")
    def set_scope(self, stage: Stage, scope: MemoryScope, double_buffer: bool = False) -> Plans:
        """Allocate the buffer of `stage` in `scope`. Lowering checks the capacity and the accesses.

        With `double_buffer`, it takes twice the space, and an accelerator alternates between the
        copies, so that it can fill one while it uses the other.
        """
        self._get_intermediate_plan(stage)
        if not isinstance(scope, MemoryScope):
            raise ScheduleError(f"expected a tir.MemoryScope, got {scope!r}")
        return self._replace_plan(stage, scope=scope, is_double_buffered=bool(double_buffer))

    @define_primitive("reuse_buffer")
    def reuse_buffer(self, stage: Stage, producer: Stage) -> Plans:
        """Compute `stage` in place, in the buffer of `producer`, which it reads element-wise."""
        self._get_intermediate_plan(stage)
        self._get_intermediate_plan(producer)
        return self._replace_plan(stage, reused=producer)

    @define_primitive("prefetch")
    def prefetch(
        self,
        tensor: Tensor,
        loop: Loop,
        at: Loop | None = None,
        distance: int = 1,
        level: int = 2,
        indices: Sequence[Index] | None = None,
    ) -> Plans:
        """Prefetch the block of `tensor` `distance` blocks after the one that `loop` reads.

        The prefetches target cache `level`, and are distributed over the iterations of the inner
        loop `at`. With `indices`, which are in terms of the nest's axes, each iteration of `at`
        instead prefetches `tensor[indices]` for its inner loops. `tensor` may then be any argument.
        """
        nest = self._get_nest(*{loop, at or loop})
        elements = None if indices is None else tensor[indices].args
        if elements and not all(x.free_variables <= {*nest.axes.values()} for x in elements):
            raise ScheduleError(f"indices={indices} must use only the axes of {loop.stage.name}")
        if indices is None and not any(
            get_tensor(read) is tensor for read in self.plans[loop.stage].reads[loop.definition]
        ):
            raise ScheduleError(f"the nest of {loop} does not read {tensor.name}", nest)
        if level not in (1, 2, 3):
            raise ScheduleError(f"level must be 1, 2 or 3, got {level}")
        new_prefetch = Prefetch(tensor, loop, at or loop, distance, level, elements)
        return self._replace_nest(loop, replace(nest, prefetches=(*nest.prefetches, new_prefetch)))

    @define_primitive("skip_zeros")
    def skip_zeros(
        self, loop: Loop, tensor: Tensor, mask: str = "mask", pair: Loop | None = None
    ) -> Plans:
        """Skip the iterations of a sum of products in which `tensor` is zero across the tile.

        `loop` is the inner loop of the reduction over the last axis of `tensor`, split by 8, 16, 32
        or 64. The nonzero masks are a new stage called `mask`, which can be scheduled.

        `pair` is a loop over two rows of the tile, and should be unrolled. The rows then run
        together where both are nonzero, and separately where only one row is nonzero.
        """
        self._get_nest(loop, *filter(None, [pair]))
        return sparsity.skip_zeros(self.plans, loop, tensor, self._check_name_unused(mask), pair)

    @define_primitive("inline")
    def inline(self, stage: Stage) -> Plans:
        """Substitute `stage` into its consumers. A reduction's consumer becomes its epilogue."""
        self._get_intermediate_plan(stage)
        return stage_transforms.inline(self.plans, stage)

    @define_primitive("cache_read")
    def cache_read(self, tensor: Tensor, reader: Stage, name: str) -> Plans:
        """Make the stage `reader` read `tensor` from a copy, a new stage called `name`."""
        self._get_plan(reader)
        return stage_transforms.cache_read(
            self.plans, tensor, reader, self._check_name_unused(name)
        )

    @define_primitive("compute_at")
    def compute_at(self, stage: Stage, loop: Loop) -> Plans:
        """Compute `stage` inside `loop`, limited to the region that each iteration reads."""
        self._get_nest(loop)
        if self._get_intermediate_plan(stage).packed:
            raise ScheduleError(f"{stage.name} is precomputed and cannot be computed at {loop}")
        if stage not in find_ancestors(self.plans, loop.stage):
            raise ScheduleError(f"{loop.stage.name} does not depend on {stage.name}")
        return self._replace_plan(stage, at=loop)

    @define_primitive("trim")
    def trim(self, loop: Loop) -> Plans:
        """Run the reduction axis `loop` only over the range in which its terms are selected.

        The term must be `where(bounds, x, identity)`, where `bounds` compares the axis with indices
        that are constant in each region of the stage. Producers compute only that range.
        """
        self._get_replaceable_nest(loop)
        return ranges.trim(self.plans, loop)

    @define_primitive("widen")
    def widen(self, loop: Loop) -> Plans:
        """Compute all of the axis `loop`, even where consumers read a part, so it has no tail."""
        nest = self._get_nest(loop)
        if loop.definition or loop not in nest.axes or loop in nest.reduction_loops:
            raise ScheduleError(f"{loop} must be an unsplit axis of the stage", nest, [loop])
        return self._replace_nest(loop, replace(nest, widened=nest.widened | {loop}))

    @define_primitive("store_at")
    def store_at(self, stage: Stage, loop: Loop) -> Plans:
        """Allocate the buffer of `stage` at the enclosing loop `loop`.

        If `loop` directly encloses the `compute_at` loop and the region slides along one axis, the
        buffer is a ring buffer, and each iteration computes only the new elements.
        """
        self._get_nest(loop)
        self._get_intermediate_plan(stage)
        return self._replace_plan(stage, store=loop)

    @define_primitive("storage")
    def storage(
        self,
        stage: Stage,
        *order: Loop,
        split: Mapping[Loop, int] | None = None,
        pad: Mapping[Loop, int] | None = None,
    ) -> Plans:
        """Store `stage` with its axes in `order`, outermost first.

        An axis in `split` appears as `axis.outer` and `axis.inner`, and is rounded up to a multiple
        of its block size. `pad` adds elements to the stride of a dimension.
        """
        nest = self._get_intermediate_plan(stage).nests[0]
        return self._replace_plan(
            stage, layout=stage_transforms.make_layout(nest, order, split or {}, pad or {})
        )

    @define_primitive("precompute")
    def precompute(self, stage: Stage) -> Plans:
        """Move `stage`, which must depend only on constants, to the run-once `pack` function."""
        if self._get_intermediate_plan(stage).at is not None:
            raise ScheduleError(f"{stage.name} has a compute_at loop and cannot be precomputed")
        for ancestor in find_ancestors(self.plans, stage):
            if isinstance(ancestor, Placeholder) and not ancestor.constant:
                raise ScheduleError(f"{stage.name} reads {ancestor.name}, which is not constant")
        return self._replace_plan(stage, packed=True)

    @define_primitive("on_demand")
    def on_demand(self, stage: Stage) -> Plans:
        """Compute `stage` only when the `tir.where` branch that reads it is selected.

        The condition must be invariant inside the `compute_at` loop of `stage`.
        """
        return self._replace_plan(stage, on_demand=True)

    def _check_name_unused(self, name: str) -> str:
        if name in self.names.values():
            raise ScheduleError(f"a tensor is already named {name!r}: use a unique name")
        return name
