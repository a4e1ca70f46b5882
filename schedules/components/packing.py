"""Pack weights into the order in which register tiles read them."""

from tir import Schedule, Stage, Tensor


def pack_weights(
    s: Schedule, weights: Stage, width: int, outer_axis_count: int = 0, column_axis: int = -1
) -> Schedule:
    """Store `weights` in blocks of `width` elements of `column_axis`, with that axis innermost.

    The first `outer_axis_count` axes stay outside the blocks.
    """
    axes = list(s.loops(weights))
    k = axes.pop(column_axis)
    order = (*axes[:outer_axis_count], k.outer, *axes[outer_axis_count:], k.inner)
    return s.storage(weights, *order, split={k: width})


def cache_packed_weights(
    s: Schedule, weight: Tensor, consumer: Stage, width: int, is_constant: bool
) -> Schedule:
    """Make `consumer` read a copy of `weight` that is packed in blocks of `width` columns.

    If `is_constant`, the copy is computed at build time.
    """
    name = f"{consumer.name}_weights"
    s = s.cache_read(weight, consumer, name)
    s = pack_weights(s, s.tensor(name), width)
    return s.precompute(s.tensor(name)) if is_constant else s
