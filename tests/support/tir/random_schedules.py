"""Random scheduling steps, mostly in an order that makes them legal."""

import contextlib
from dataclasses import fields, is_dataclass

import tir
from tests.support.tir.random_stages import BYTE_DOT_PRODUCT
from tir.lowering.bounds import get_axis_ranges, get_full_box
from tir.lowering.iteration import IterationState
from tir.scheduling.stage_schedule import (
    find_consumers,
    find_required_stages,
    iterate_enclosing_loops,
)

TAILS = ("guard", "peel", "shift", "pad")
SCOPE = tir.MemoryScope("local", 1 << 30)
MAX_UNROLLED_COPIES = 24  # limits LLVM compile time


def is_same_structure(a, b):
    """Return whether the plans `a` and `b` are equal, comparing expressions by identity."""
    if a is b or isinstance(a, tir.Expr | tir.Tensor) or type(a) is not type(b):
        return a is b
    if isinstance(a, dict):
        return a.keys() == b.keys() and all(is_same_structure(a[key], b[key]) for key in a)
    if isinstance(a, tuple):
        return len(a) == len(b) and all(map(is_same_structure, a, b, strict=True))
    if is_dataclass(a):
        return all(is_same_structure(getattr(a, f.name), getattr(b, f.name)) for f in fields(a))
    return a == b


class RandomSchedule:
    """A generator that applies random legal steps to `kernel`, and stores them in `schedule`."""

    def __init__(self, rng, kernel):
        self.rng, self.schedule, self.unrolled_copy_count = (
            rng,
            tir.schedule(kernel.inputs, kernel.outputs),
            1,
        )
        self.try_steps([self.inline, self.cache_read], rng.choice([0, 1, 2]))
        for stage in reversed(find_required_stages(self.schedule.plans, self.schedule.outputs)):
            self.try_steps([self.precompute], rng.random() < 0.4, stage)
            for _ in range(3 * (rng.random() < 0.85)):
                self.try_steps([self.compute_at], self.schedule.plans[stage].at is None, stage)
            self.try_steps([self.store_at], rng.random() < 0.7, stage)
            self.try_steps([self.on_demand], 1, stage)
            self.try_steps([self.storage], rng.random() < 0.4, stage)
            self.try_steps([self.trim], 1, stage)
            self.try_steps([self.tensorize], rng.random() < 0.9, stage)
            self.try_steps([self.skip_zeros], rng.random() < 0.5, stage)
            loop_steps = [self.split] * 3 + [self.reorder] * 2 + [self.fuse]
            self.try_steps(loop_steps, rng.choice([0, 1, 2, 3, 4, 6, 9]), stage)
            self.try_steps([self.cache_write], rng.random() < 0.5, stage)
        mark_steps = [self.vectorize] * 3 + [self.unroll, self.parallel, self.cache_write] * 2
        mark_steps += [self.rfactor, self.rfactor, self.prefetch]
        self.try_steps(mark_steps, rng.randint(1, 3) * (2 + len(self.schedule.plans)))
        late_steps = [self.inline, self.cache_read, self.compute_at, self.store_at, self.skip_zeros]
        self.try_steps([*late_steps, *loop_steps, *mark_steps, self.on_demand], rng.randint(0, 6))
        self.try_steps([self.widen, self.set_scope], rng.randint(0, 2))
        for stage in list(self.schedule.plans):
            self.try_steps([self.reuse_buffer], 1, stage)

    def try_steps(self, steps, count, stage=None):
        """Apply `count` random choices from `steps` to `stage`, ignoring the illegal ones."""
        for _ in range(count):
            target_stage = stage or self.rng.choice(list(self.schedule.plans))
            with contextlib.suppress(tir.ScheduleError):
                changed = self.rng.choice(steps)(target_stage)
                if changed and not is_same_structure(changed.plans, self.schedule.plans):
                    self.schedule = changed

    def choose_nest_loops(self, stage):
        return self.schedule.loops(stage, self.rng.randint(0, len(stage.updates)))

    def choose_loop(self, stage):
        return self.rng.choice(self.choose_nest_loops(stage))

    def choose_producer(self, stage):
        return self.rng.choice(self.schedule.plans[stage].producers or [stage])

    def split(self, stage):
        factor = self.rng.choice([1, 2, 2, 2, 3, 3, 3, 4, 4, 5, 8, 16])
        if (symbols := tir.ir.sizes.find_symbols(stage.shape)) and self.rng.random() < 0.2:
            run_time_factor = self.rng.choice(symbols).size % factor + 1
            return self.schedule.split(self.choose_loop(stage), run_time_factor)
        return self.schedule.split(self.choose_loop(stage), factor, self.rng.choice(TAILS))

    def reorder(self, stage):
        loops = self.choose_nest_loops(stage)
        return self.schedule.reorder(
            *self.rng.sample(loops, self.rng.randint(min(2, len(loops)), len(loops)))
        )

    def fuse(self, stage):
        loops = self.choose_nest_loops(stage)
        start = self.rng.randrange(max(len(loops) - 1, 1))
        return self.schedule.fuse(*loops[start : start + self.rng.choice([2, 2, 3])])

    def vectorize(self, stage):
        return self.schedule.vectorize(self.choose_nest_loops(stage)[-1])

    def unroll(self, stage):
        loop = self.choose_loop(stage)
        nest = self.schedule.plans[stage].nests[loop.definition]
        state = IterationState(
            nest, "", get_axis_ranges(nest, stage, get_full_box(stage))
        ).open_all_loops()
        trip_count = state.opened[loop][1].hi
        if self.unrolled_copy_count * trip_count <= MAX_UNROLLED_COPIES:
            self.unrolled_copy_count *= trip_count
            return self.schedule.unroll(loop)

    def parallel(self, stage):
        return self.schedule.parallel(self.choose_loop(stage))

    def rfactor(self, stage):
        reduction_loops = [
            x
            for x in self.schedule.loops(stage)
            if x in self.schedule.plans[stage].nests[0].reduction_loops
        ]
        return self.schedule.rfactor(self.rng.choice(reduction_loops or self.schedule.loops(stage)))

    def cache_write(self, stage):
        narrow = stage.dtype == "float16" and self.rng.random() < 0.7
        return self.schedule.cache_write(self.choose_loop(stage), narrow)

    def tensorize(self, stage):
        return self.schedule.tensorize(
            self.schedule.loop(self.schedule.names[stage], "byte"), BYTE_DOT_PRODUCT
        )

    def prefetch(self, stage):
        loops = self.choose_nest_loops(stage)
        outer, inner = sorted(self.rng.choices(range(len(loops)), k=2))
        return self.schedule.prefetch(
            self.choose_producer(stage), loops[outer], loops[inner], self.rng.randint(1, 9)
        )

    def skip_zeros(self, stage):
        k = self.schedule.loop(self.schedule.names[stage], "k")
        s = self.schedule.split(k, self.rng.choice([8, 8, 16, 64]), self.rng.choice(TAILS[:2]))
        pair = None
        if self.rng.random() < 0.5:
            rows = self.rng.choice(s.loops(stage))
            s, pair = s.split(rows, 2, self.rng.choice(TAILS)), rows.inner
            s = s.reorder(*(loop for loop in s.loops(stage) if loop != pair), pair)
        source = next(iter(s.plans[stage].producers), stage)
        return s.skip_zeros(k.inner, source, f"mask{len(s.names)}", pair)

    def inline(self, stage):
        return self.schedule.inline(stage)

    def cache_read(self, stage):
        return self.schedule.cache_read(
            self.choose_producer(stage), stage, f"copy{len(self.schedule.names)}"
        )

    def compute_at(self, stage):
        if consumers := find_consumers(self.schedule.plans, stage):
            consumer = self.rng.choice(consumers)
            enclosing_loops = [
                *self.choose_nest_loops(consumer),
                *iterate_enclosing_loops(self.schedule.plans, self.schedule.plans[consumer].at),
            ]
            consumer_location = (
                [self.schedule.plans[consumer].at] * 6 if self.schedule.plans[consumer].at else []
            )
            return self.schedule.compute_at(
                stage, self.rng.choice(enclosing_loops + consumer_location)
            )

    def store_at(self, stage):
        if enclosing_loops := list(
            iterate_enclosing_loops(self.schedule.plans, self.schedule.plans[stage].at)
        ):
            return self.schedule.store_at(
                stage, self.rng.choice(enclosing_loops + enclosing_loops[1:2] * 8)
            )

    def storage(self, stage):
        axes = [self.schedule.loop(self.schedule.names[stage], repr(axis)) for axis in stage.axes]
        split = {x: self.rng.choice([2, 3, 4, 8]) for x in axes if self.rng.random() < 0.3}
        order = [part for x in axes for part in ((x.outer, x.inner) if x in split else (x,))]
        self.rng.shuffle(order)
        pad = {x: self.rng.randint(1, 3) for x in order if self.rng.random() < 0.2}
        return self.schedule.storage(stage, *order, split=split, pad=pad)

    def trim(self, stage):
        return self.schedule.trim(self.schedule.loops(stage)[-1]) if stage.axes else None

    def widen(self, stage):
        return self.schedule.widen(self.choose_loop(stage))

    def set_scope(self, stage):
        return self.schedule.set_scope(stage, SCOPE, double_buffer=self.rng.random() < 0.5)

    def reuse_buffer(self, stage):
        return self.schedule.reuse_buffer(stage, self.choose_producer(stage))

    def precompute(self, stage):
        return self.schedule.precompute(stage)

    def on_demand(self, stage):
        return self.schedule.on_demand(stage)
