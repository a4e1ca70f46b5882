"""The iteration state of a loop nest as lowering enters its loops, outermost first."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace

from tir.ir import index, scalar, sizes, symbolic_bounds
from tir.ir.expr import Expr
from tir.ir.sizes import Size
from tir.lowering.intervals import Interval
from tir.scheduling.loops import Loop, Nest, Split


@dataclass(frozen=True)
class IterationState:
    nest: Nest
    prefix: str  # makes loop variables unique in the kernel
    ranges: Mapping[Loop, Interval]  # the part of each axis to cover
    opened: Mapping[Loop, tuple[Expr, Expr]] = field(default_factory=dict)  # variable and extent
    peeled: Mapping[Loop, Expr] = field(default_factory=dict)  # extents that a branch has fixed
    fixed_steps: Mapping[Loop, int] = field(default_factory=dict)  # loops fixed to one step
    clamps_padding: bool = True  # whether a padded tile's padding repeats the last iteration

    def open_loop(self, loop: Loop) -> IterationState:
        extent = self.get_extent(loop)
        variable = index.make_variable(f"{self.prefix}.{loop.name}", _get_size_or_max(extent))
        return replace(self, opened={**self.opened, loop: (variable, extent)})

    def open_all_loops(self) -> IterationState:
        state = self
        for loop in self.nest.order:
            if loop not in state.opened:
                state = state.open_loop(loop)
        return state

    def get_extent(self, loop: Loop) -> Expr:
        if loop in self.peeled:
            return self.peeled[loop]
        if loop in self.ranges:
            return self.ranges[loop].extent
        if parts := self.nest.fusions.get(loop):
            return self.get_extent(parts[0]) * sizes.compute_product(
                self._get_fused_extents(parts[1:])
            )
        split = self.nest.split_from[loop]
        parent_extent = self.get_extent(split.parent)
        if loop == split.parent.outer:
            return index.ceildiv(parent_extent, split.factor)
        if self._has_clamped_extent(split):
            return index.minimum(split.factor, self._get_remaining_extent(split))
        return index.minimum(split.factor, parent_extent.hi)

    def get_max_trip_count(self, loop: Loop) -> Size:
        """Return an upper bound of `loop`'s trip count that is independent of other loops."""
        split = self.nest.split_from.get(loop)
        if split and loop == split.parent.inner and isinstance(split.factor, sizes.SymbolicSize):
            return split.factor
        variable, extent = self.opened[loop]
        if extent.is_symbolic and extent.free_variables:  # such as a part of a run-time block
            return sizes.clamp(symbolic_bounds.choose_upper_bound(extent), 1, variable.hi + 1)
        return variable.extent

    def _get_fused_extents(self, parts: Iterable[Loop]) -> list[Size]:
        return [_get_size_or_max(self.get_extent(part)) or 1 for part in parts]

    def _get_remaining_extent(self, split: Split) -> Expr:
        parent_extent = self.get_extent(split.parent)
        if (parent_extent % split.factor) is index.const(0):
            return index.to_index(split.factor)
        return parent_extent - self.get_value(split.parent.outer) * split.factor

    def _has_shifted_tail(self, split: Split) -> bool:
        return split.tail == "shift" and self.get_extent(split.parent).lo >= split.factor

    def _has_clamped_extent(self, split: Split) -> bool:
        nested = (
            split.parent in self.nest.nested_splits and split.parent not in self.nest.padded_splits
        )
        return nested and not self._has_shifted_tail(split)

    def get_value(self, loop: Loop) -> Expr:
        if loop in self.opened:
            return index.add(self.opened[loop][0], 0)
        if fused_loop := self.nest.fused_into.get(loop):
            parts = self.nest.fusions[fused_loop]
            return index.unravel_index(self.get_value(fused_loop), self._get_fused_extents(parts))[
                parts.index(loop)
            ]
        split = self.nest.splits[loop]
        if self._has_shifted_tail(split):
            start = index.minimum(
                self.get_value(loop.outer) * split.factor, self.get_extent(loop) - split.factor
            )
            return start + self.get_value(loop.inner)
        if loop in self.nest.padded_splits and self.clamps_padding:
            return index.minimum(self._get_unclamped_value(split), self.get_extent(loop) - 1)
        return self._get_unclamped_value(split)

    def _get_unclamped_value(self, split: Split) -> Expr:
        return self.get_value(split.parent.outer) * split.factor + self.get_value(
            split.parent.inner
        )

    def _is_known(self, loop: Loop) -> bool:
        return self.nest.find_leaves(loop) <= self.opened.keys()

    def get_axis_values(self) -> dict[Expr, Expr]:
        """Return the value of each axis whose loops are all open."""
        axes = self.nest.axes.items()
        return {
            a: self.ranges[loop].lo + self.get_value(loop)
            for loop, a in axes
            if self._is_known(loop)
        }

    def build_guard(self, padding: bool = False) -> Expr:
        """Return the bounds checks that the extents of the open loops do not already imply.

        With `padding`, padded tiles may run past their extent.
        """
        conditions = [
            index.equal(self.get_value(x), n)
            for x, n in self.fixed_steps.items()
            if x in self.opened
        ]
        for loop, split in self.nest.splits.items():
            exempt = padding and loop in self.nest.padded_splits
            if self._is_known(loop) and not (
                exempt or self._has_clamped_extent(split) or self._has_shifted_tail(split)
            ):
                conditions.append(self._get_unclamped_value(split) < self.get_extent(loop))
        for fused_loop, parts in self.nest.fusions.items():
            if self._is_known(fused_loop):
                conditions += [self.get_value(part) < self.get_extent(part) for part in parts[1:]]
        return scalar.make_conjunction(conditions)

    def peel_tail(self) -> tuple[Expr, IterationState, IterationState] | None:
        """Return the full-tile condition and both branch states, if a tail can be peeled here."""
        for loop, split in self.nest.splits.items():
            is_pending = split.tail == "peel" and loop.inner not in self.peeled
            if is_pending and self._is_known(loop.outer) and self._has_clamped_extent(split):
                if self.get_extent(loop.inner).is_const:
                    continue
                parent_extent, remaining = self.get_extent(loop), self._get_remaining_extent(split)
                tail = (
                    parent_extent % split.factor
                    if parent_extent.is_const
                    else index.minimum(remaining, split.factor - 1)
                )
                full, last = (
                    replace(self, peeled={**self.peeled, loop.inner: extent})
                    for extent in (index.to_index(split.factor), tail)
                )
                return remaining >= split.factor, full, last
        return None

    def get_variable_ranges(self, loops: Iterable[Loop]) -> dict[Expr, Interval]:
        """Return the interval of each variable of the open `loops` when all of them vary."""
        extents = dict(self.opened[loop] for loop in loops)
        return {
            variable: Interval.from_extent(extent)
            if extent.free_variables.isdisjoint(extents)
            else Interval.from_extent(index.const(extent.hi))._replace(is_safe=False)
            for variable, extent in extents.items()
        }


def _get_size_or_max(extent: Expr) -> Size:
    """Return `extent` as a size if it is a nonnegative run-time size, otherwise its upper bound."""
    size = index.to_size(extent) if extent.lo >= 0 else None
    return max(extent.hi, 0) if size is None else size
