"""Allocate the buffers of a model's states."""

from relay_like.backend.program.ir import StateStorage
from relay_like.backend.program.kernel import Buffer
from relay_like.ir.expr import State
from relay_like.ops.movement import Concat
from relay_like.patterns import match_op
from tir import sizes


def allocate_state(state: State, index: int, may_append_in_place: bool) -> StateStorage:
    """Return the storage of `state`, which holds its largest current and next values.

    If the next value only appends to the state, it shares the buffer: the current elements do not
    change, and a failed run does not commit the new extent.
    """
    extents = zip(state.var.shape, state.next_value.shape, strict=True)
    shape = tuple(max(map(sizes.get_max, pair)) for pair in extents)
    buffer, next_buffer = (
        Buffer(space, sizes.compute_product(shape), state.var.dtype, index)
        for space in ("state", "next_state")
    )
    first_part = state.next_value
    while match_op(first_part, Concat):
        first_part = first_part.args[0]
    is_in_place = may_append_in_place and first_part is state.var
    return StateStorage(buffer, buffer if is_in_place else next_buffer, shape)
