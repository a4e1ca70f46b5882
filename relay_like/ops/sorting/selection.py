"""Stages that select and sort the smallest keys of each row, by the cheapest of four methods."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import tir
from relay_like.ops.axes import replace_item
from relay_like.ops.movement import make_loop_axes
from relay_like.ops.views import Index
from tir import Size, sizes
from tir.ir.layout import Shape
from tir.ir.scalar import TRUE

KeyReader = Callable[[Index, tir.Expr], tir.Expr]

MAX_KEY = 2**63 - 1
MAX_MINIMUM_COUNT = 8  # Each repeated minimum is a separate stage.
MAX_RANKED_LENGTH = 512  # Ranking is quadratic, so this bounds its time at any run-time length.
MAX_FILTER_DEPTH = 2  # Each level doubles the number of stages.
MIN_BLOCK_LENGTH, MAX_BLOCK_LENGTH = 2, 64
DIGIT_BIT_COUNTS = range(4, 12)
# Estimated cycles for each key, or for each pair of keys, reduction, or bucket.
SCAN_CYCLES, PAIR_CYCLES, REDUCTION_CYCLES, GATHER_CYCLES = 0.5, 0.2, 10, 3
DIGIT_CYCLES, BUCKET_CYCLES, FILTER_CYCLES = 9, 2, 100


@dataclass(frozen=True)
class KeyRows:
    """Rows of `length` nonnegative integers of `bit_count` bits, given by `read(row, index)`."""

    row_shape: Shape
    axis: int  # Where a stage puts the index among the row axes.
    length: Size
    read: KeyReader
    bit_count: int

    def derive(self, length: Size, read: KeyReader, bit_count: int | None = None) -> KeyRows:
        return replace(self, length=length, read=read, bit_count=bit_count or self.bit_count)

    def make_index[Item](self, row: Sequence[Item], index: Item) -> tuple[Item, ...]:
        return (*row[: self.axis], index, *row[self.axis :])

    def define_stage(self, name: str) -> tir.Stage:
        return tir.compute(
            name,
            self.make_index(self.row_shape, self.length),
            lambda *i: self.read(replace_item(i, self.axis), i[self.axis]),
        )

    def read_stage(self, stage: tir.Stage) -> KeyRows:
        """Return the rows that `stage` stores."""
        padded = stage.padded()
        return self.derive(stage.shape[self.axis], lambda row, i: padded[self.make_index(row, i)])

    def store(self, name: str) -> KeyRows:
        return self.read_stage(self.define_stage(name))


@dataclass(frozen=True)
class _Method:
    cycles: float
    select: Callable[[KeyRows, Size], KeyRows]


def select_smallest_keys(keys: KeyRows, count: Size, sorted_bit_count: int) -> KeyRows:
    """Return the `count` smallest of the distinct int64 `keys` of each row, in ascending order.

    The lowest `sorted_bit_count` bits of `keys` must already be in ascending order.
    """
    depth = MAX_FILTER_DEPTH if isinstance(count, int) else 1  # Nested sizes compile slowly.
    method = _choose_method(keys.length, count, keys.bit_count, sorted_bit_count, depth)
    return method.select(keys, count)


def _choose_method(
    length: Size, count: Size, bit_count: int, sorted_bit_count: int, depth: int
) -> _Method:
    typical_length = _estimate_size(length)
    methods = [
        _Method(
            math.ceil((bit_count - sorted_bit_count) / digit_bit_count)
            * (DIGIT_CYCLES * typical_length + BUCKET_CYCLES * 2**digit_bit_count),
            partial(_sort_by_digits, sorted_bit_count, digit_bit_count),
        )
        for digit_bit_count in DIGIT_BIT_COUNTS
    ]
    if sizes.get_max(length) <= MAX_RANKED_LENGTH:
        cycles = typical_length * (PAIR_CYCLES * typical_length + GATHER_CYCLES)
        methods.append(_Method(cycles, _sort_by_ranks))
    if sizes.get_max(count) <= MAX_MINIMUM_COUNT:
        cycles = sizes.get_max(count) * (SCAN_CYCLES * typical_length + REDUCTION_CYCLES)
        methods.append(_Method(cycles, _select_by_minima))
    typical_count = _estimate_size(count)
    if count != length and sizes.get_max(count) >= sizes.get_max(length):
        typical_count = min(typical_count, math.isqrt(typical_length))  # Its bound says nothing.
    block_length = min(math.isqrt(typical_length // typical_count), MAX_BLOCK_LENGTH)
    if depth and block_length >= MIN_BLOCK_LENGTH:
        block_count, selected_count, candidate_count = _count_blocks(length, count, block_length)
        first = _choose_method(block_count, selected_count, bit_count, 0, depth - 1)
        second = _choose_method(candidate_count, count, bit_count, sorted_bit_count, depth - 1)
        cycles = SCAN_CYCLES * typical_length + FILTER_CYCLES
        cycles += GATHER_CYCLES * (typical_length / block_length + typical_count * block_length)
        cycles += first.cycles + second.cycles * min(1, typical_count / _estimate_size(count))
        methods.append(_Method(cycles, partial(_select_by_blocks, block_length, first, second)))
    return min(methods, key=lambda method: method.cycles)


def _estimate_size(size: Size) -> int:
    return max(sizes.get_typical(size), math.isqrt(sizes.get_max(size)), 1)


def _count_blocks(length: Size, count: Size, block_length: int) -> tuple[Size, Size, Size]:
    """Return the number of blocks, of selected blocks, and of keys in those or in no block."""
    block_count = sizes.maximum(length // block_length, 0)
    selected_count = sizes.minimum(count, block_count)
    candidate_count = selected_count * block_length + length % block_length
    return block_count, selected_count, sizes.maximum(candidate_count, 0)


def _select_by_blocks(
    block_length: int, first: _Method, second: _Method, keys: KeyRows, count: Size
) -> KeyRows:
    """Select by `second` among the `count` blocks with the smallest minima, which `first` selects.

    Block b has the keys b, b + block_count, and so on, so the minima vectorize across blocks.
    """
    block_count, selected_count, candidate_count = _count_blocks(keys.length, count, block_length)
    offset = tir.axis("offset", block_length)
    minima = keys.derive(
        block_count,
        lambda row, block: tir.reduce("min", keys.read(row, offset * block_count + block), offset),
    ).store("minima")
    smallest = first.select(minima, selected_count)
    last_rank = tir.to_index(selected_count - 1)
    blocks = _list_keys_up_to(minima, lambda row: smallest.read(row, last_rank), selected_count)
    # The candidates keep their order. The last ones are in no block, and are not overwritten.
    skipped_count = (block_count - selected_count) * block_length
    candidates = keys.derive(candidate_count, lambda row, i: keys.read(row, i + skipped_count))
    row, rank = make_loop_axes(keys.row_shape), tir.axis("rank", selected_count)
    block = tir.clamped_index(blocks.read(row, rank), block_count)
    stage = candidates.define_stage("candidates").update(
        (*row, offset, rank),
        keys.make_index(row, offset * selected_count + rank),
        keys.read(row, offset * block_count + block),
    )
    return second.select(keys.read_stage(stage), count)


def _list_keys_up_to(
    keys: KeyRows, read_limit: Callable[[Index], tir.Expr], count: Size
) -> KeyRows:
    """Return the ascending indices of the `count` keys that are at most their row's limit."""
    stage = tir.compute("blocks", (*keys.row_shape, count + 1), lambda *_: tir.const(0, "int64"))
    row, index = make_loop_axes(keys.row_shape), tir.axis("key", keys.length)
    is_selected = keys.read(row, index) <= read_limit(row)
    counter = (*row, tir.to_index(count))
    stage = _store_through_counter(
        stage, (*row, index), counter, 1, tir.cast(index, "int64"), is_selected
    )
    return keys.derive(count, lambda row, i: stage.padded()[(*row, i)])


def _store_through_counter(
    stage: tir.Stage,
    axes: Sequence[tir.Expr],
    counter: Index,
    increment: int,
    value: tir.Expr,
    condition: tir.Expr = TRUE,
) -> tir.Stage:
    """Store `value` at the last index that `stage[counter]` holds, then add `increment` to that."""
    step, extent, position = tir.axis("step", 2), stage.shape[-1], stage.padded()[counter]
    target = tir.choose(step, [tir.clamped_index(position, extent), counter[-1]])
    return stage.update(
        (*axes, step),
        (*counter[:-1], target),
        tir.choose(step, [value, position + increment]),
        condition & (target < extent),
    )


def _select_by_minima(keys: KeyRows, count: Size) -> KeyRows:
    """Select each key as the smallest of those above the preceding one."""
    index = tir.axis("key", keys.length)
    minima: list[tir.Stage] = []

    def compute_minimum(*row: tir.Expr) -> tir.Expr:
        key = keys.read(row, index)
        if not minima:
            return tir.reduce("min", key, index)
        # This offset wraps the keys up to the preceding minimum around, to above all the others.
        offset = MAX_KEY - minima[-1][row]
        return tir.reduce("min", key + offset, index) - offset

    for _ in range(sizes.get_max(count)):
        minima.append(tir.compute("minimum", keys.row_shape, compute_minimum))
    return keys.derive(count, lambda row, i: tir.choose(i, [x[row] for x in minima]))


def _sort_by_ranks(keys: KeyRows, count: Size) -> KeyRows:
    """Move each key to its rank, which is the number of smaller keys."""
    keys, other = keys.store("keys"), tir.axis("other", keys.length)
    ranks = keys.derive(
        keys.length,
        lambda row, i: tir.sum(tir.cast(keys.read(row, other) < keys.read(row, i), "int64"), other),
    ).store("ranks")
    row, index = make_loop_axes(keys.row_shape), tir.axis("key", keys.length)
    # An extra element receives the keys that are not selected.
    stage = keys.derive(count + 1, lambda row, i: tir.const(0, "int64")).define_stage("sorted")
    target = keys.make_index(row, tir.clamped_index(ranks.read(row, index), count + 1))
    stage = stage.update((*row, index), target, keys.read(row, index))
    return replace(keys.read_stage(stage), length=count)


def _sort_by_digits(first_bit: int, digit_bit_count: int, keys: KeyRows, count: Size) -> KeyRows:
    """Radix-sort `keys` by their bits from `first_bit` up, least significant digit first.

    One stage holds the buckets of every pass, and two copies of the keys, which the passes
    alternate between. A bucket counts its keys, and then points at the last free element for them.
    """
    pass_count = math.ceil((keys.bit_count - first_bit) / digit_bit_count)
    bucket_count, length = 1 << digit_bit_count, keys.length
    start = pass_count * bucket_count
    extent = start + 2 * length
    row, index = make_loop_axes(keys.row_shape), tir.axis("key", length)
    digit, bucket = tir.axis("digit", pass_count), tir.axis("bucket", bucket_count - 1)

    def read_slot(slot: tir.Expr) -> tir.Expr:
        return stage.padded()[(*row, slot)]

    def find_bucket(key: tir.Expr) -> tir.Expr:
        shift = tir.cast(digit * digit_bit_count + first_bit, "int64")
        value = tir.apply("shr", key, shift) & bucket_count - 1
        return digit * bucket_count + tir.clamped_index(value, bucket_count)

    stage = tir.compute("radix", (*keys.row_shape, extent), lambda *_: tir.const(0, "int64"))
    stage = stage.update((*row, index), (*row, start + index), keys.read(row, index))
    before_destination = tir.cast((digit + 1) % 2 * length + start - 1, "int64")
    stage = stage.update((*row, digit), (*row, digit * bucket_count), before_destination)
    slot = find_bucket(read_slot(start + index))
    stage = stage.update((*row, index, digit), (*row, slot), read_slot(slot) + 1)
    slot = digit * bucket_count + bucket
    stage = stage.update(
        (*row, bucket, digit), (*row, slot + 1), read_slot(slot) + read_slot(slot + 1)
    )
    key = read_slot(digit % 2 * length + start + length - 1 - index)
    stage = _store_through_counter(stage, (*row, digit, index), (*row, find_bucket(key)), -1, key)
    first_sorted = start + pass_count % 2 * length
    return keys.derive(count, lambda row, i: stage.padded()[(*row, first_sorted + i)])
