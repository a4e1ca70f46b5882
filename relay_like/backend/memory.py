"""Plan memory: temporaries share one arena according to their lifetimes."""

from bisect import bisect_left, insort
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate

from relay_like.backend.program.kernel import Buffer, Kernel
from relay_like.backend.program.steps import (
    Loop,
    Step,
    get_accesses,
    list_accessed_buffers,
    list_kernels,
    walk_steps,
)
from schedules import Algorithm, BlockMatmul, Conv, Matmul, Workload
from tir import sizes
from tir.target import CACHE_LINE


@dataclass(frozen=True)
class Block:
    """A byte range of the arena, allocated from kernel `first` to kernel `last` inclusive."""

    offset: int
    size: int
    first: int
    last: int


@dataclass(frozen=True, eq=False)
class MemoryPlan:
    blocks: Mapping[Buffer, Block]
    arena_bytes: int


def align_size(size: int) -> int:
    """Round `size` up to a multiple of the cache line size."""
    return -(-size // CACHE_LINE) * CACHE_LINE


def plan_memory(
    steps: Sequence[Step], choices: Mapping[Workload, Algorithm] | None = None
) -> MemoryPlan:
    """Allocate the temporaries of `steps` in one pass, with a best-fit policy.

    Outputs do not overlap inputs, with one exception. If its configuration in `choices` allows, a
    kernel writes its result over a residual of which it is the last consumer, since it has just
    loaded those cache lines. Dynamic buffers are allocated at their maximum sizes, in slots.
    """
    kernels, buffers_by_kernel = list_kernels(steps), _list_live_buffers(steps)
    loop_buffers = _extend_over_loops(steps, buffers_by_kernel)
    last_uses = {
        buffer: index for index, buffers in enumerate(buffers_by_kernel) for buffer in buffers
    }
    blocks: dict[Buffer, Block] = {}
    is_static = sizes.is_static(buffer.size for buffer in last_uses)
    arena = _Arena() if is_static else _SlotArena()
    for index, buffers in enumerate(buffers_by_kernel):
        for old, new in _find_reusable_buffers(kernels[index], choices) if choices else ():
            if last_uses[old] == index and new not in blocks and old not in loop_buffers:
                blocks[new] = replace(blocks[old], first=index, last=last_uses[new])
                blocks[old] = replace(blocks[old], last=index - 1)
                del buffers[old]
        for buffer in buffers:
            if buffer not in blocks:
                size = align_size(max(buffer.nbytes, 1))
                blocks[buffer] = Block(arena.allocate_block(size), size, index, last_uses[buffer])
        for buffer in buffers:
            if last_uses[buffer] == index:
                arena.free_block(blocks[buffer].offset, blocks[buffer].offset + blocks[buffer].size)
    return arena.make_plan(blocks)


def _list_live_buffers(steps: Sequence[Step]) -> list[dict[Buffer, None]]:
    """Return the temporaries that each kernel accesses, or the steps up to the next one."""
    buffers_by_kernel: list[dict[Buffer, None]] = []
    for step in walk_steps(steps):
        if isinstance(step, Kernel):
            buffers_by_kernel.append({})
        for location in get_accesses(step):
            if location.buffer.space == "arena":
                buffers_by_kernel[-1][location.buffer] = None
    return buffers_by_kernel


def _extend_over_loops(
    steps: Sequence[Step], buffers_by_kernel: Sequence[dict[Buffer, None]]
) -> set[Buffer]:
    """Make each temporary used inside and outside a loop live in all of it. Return those."""
    access_counts = Counter(list_accessed_buffers(steps))
    extended: set[Buffer] = set()
    index = 0
    for step in walk_steps(steps):
        index += isinstance(step, Kernel)
        if isinstance(step, Loop) and (kernel_count := len(list_kernels(step.steps))):
            for buffer, count in Counter(list_accessed_buffers(step.steps)).items():
                if buffer.space == "arena" and count < access_counts[buffer]:
                    extended.add(buffer)
                    buffers_by_kernel[index][buffer] = None
                    buffers_by_kernel[index + kernel_count - 1][buffer] = None
    return extended


def plan_variant_memory(
    steps: Sequence[Step], variants: Mapping[Workload, Sequence[Algorithm]]
) -> MemoryPlan:
    """Return a plan for `steps` that is valid for each of a workload's `variants`."""
    most_restrictive = {
        workload: min(configurations, key=lambda x: x.may_overwrite_operands)
        for workload, configurations in variants.items()
    }
    return plan_memory(steps, most_restrictive)


def _find_reusable_buffers(
    kernel: Kernel, choices: Mapping[Workload, Algorithm]
) -> Iterator[tuple[Buffer, Buffer]]:
    """Yield (operand, result) for each epilogue-only temporary with the result's layout."""
    workload = kernel.workload
    if not (
        isinstance(workload, Conv | Matmul | BlockMatmul)
        and choices[workload].may_overwrite_operands
    ):
        return
    (out,), input_buffers = kernel.outputs, [x.buffer for x in kernel.inputs]
    operands = workload.epilogue.operands
    for operand, view in zip(
        kernel.inputs[len(input_buffers) - len(operands) :], operands, strict=True
    ):
        old, new = operand.buffer, out.buffer
        shape = (old.size, old.itemsize, operand.layout.offset, view.strides)
        fits = shape == (new.size, new.itemsize, out.layout.offset, workload.out.strides)
        if fits and old.space == new.space == "arena" and input_buffers.count(old) == 1:
            yield old, new


class _SlotArena:
    """Allocates each block at the start of a slot, which grows to hold its largest block.

    A run with small inputs uses only the start of each block, so it touches one short range per
    slot, and reuses that range while it is cached. Until `make_plan`, offsets are slot indices.
    """

    def __init__(self) -> None:
        self._slot_sizes: list[int] = []
        self._free_slots: list[int] = []  # The most recently freed is first.

    def allocate_block(self, size: int) -> int:
        if not self._free_slots:
            self._free_slots.append(len(self._slot_sizes))
            self._slot_sizes.append(size)
        slot = min(
            self._free_slots,
            key=lambda slot: (self._slot_sizes[slot] < size, abs(self._slot_sizes[slot] - size)),
        )
        self._free_slots.remove(slot)
        self._slot_sizes[slot] = max(self._slot_sizes[slot], size)
        return slot

    def free_block(self, start: int, end: int) -> None:
        self._free_slots.insert(0, start)

    def make_plan(self, blocks: Mapping[Buffer, Block]) -> MemoryPlan:
        offsets = [0, *accumulate(self._slot_sizes)]
        relocated = {x: replace(block, offset=offsets[block.offset]) for x, block in blocks.items()}
        return MemoryPlan(relocated, offsets[-1])


class _Arena:
    def __init__(self) -> None:
        self.size = 0
        self._gaps: list[tuple[int, int]] = []  # (length, start), sorted.
        self._gap_ends: dict[int, int] = {}  # Gap start -> gap end.
        self._gap_starts: dict[int, int] = {}  # Gap end -> gap start.

    def allocate_block(self, size: int) -> int:
        gap_index = bisect_left(self._gaps, (size, 0))
        fits = gap_index < len(self._gaps)
        start = self._gaps[gap_index][1] if fits else self._gap_starts.get(self.size, self.size)
        if start in self._gap_ends and (end := self._remove_gap(start)) > start + size:
            self.free_block(start + size, end)
        self.size = max(self.size, start + size)
        return start

    def free_block(self, start: int, end: int) -> None:
        if start in self._gap_starts:
            start = self._gap_starts[start]
            self._remove_gap(start)
        if end in self._gap_ends:
            end = self._remove_gap(end)
        self._gap_ends[start], self._gap_starts[end] = end, start
        insort(self._gaps, (end - start, start))

    def make_plan(self, blocks: Mapping[Buffer, Block]) -> MemoryPlan:
        return MemoryPlan(blocks, self.size)

    def _remove_gap(self, start: int) -> int:
        end = self._gap_ends.pop(start)
        del self._gap_starts[end], self._gaps[bisect_left(self._gaps, (end - start, start))]
        return end
