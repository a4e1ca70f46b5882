"""Build a `skip_zeros` loop: compute its nonzero masks and iterate over their set bits."""

from collections.abc import Callable
from dataclasses import replace

from tir.ir import index, scalar
from tir.ir.kinds import Op
from tir.loop_ir.stmt import Block, Buffer, ForSetBits, Store, make_allocate, make_branch
from tir.lowering.iteration import IterationState
from tir.lowering.reductions.nest import LoopBuilder
from tir.lowering.scope import Scope
from tir.scheduling.loops import Loop

_ZERO = index.const(0)


def build_set_bit_loops(
    build_loops: LoopBuilder,
    loop: Loop,
    state: IterationState,
    scope: Scope,
    build_body: Callable[[IterationState], Block],
) -> Block:
    """Build `loop` over only its nonzero iterations. Paired rows run common iterations together."""
    pair, opened = state.nest.paired, state.open_loop(loop)
    step = opened.opened[loop][0]
    if pair is None or opened.open_all_loops().get_extent(pair).hi < 2:
        mask_buffer, compute_mask = _build_nonzero_mask(build_loops, loop, state, scope, "nonzero")
        return make_allocate(
            [mask_buffer],
            (*compute_mask, ForSetBits(step, mask_buffer.make_load(_ZERO), build_body(opened))),
        )
    (first, compute_first), (second, compute_second) = (
        _build_nonzero_mask(
            build_loops, loop, replace(state, fixed_steps={pair: row}), scope, f"nonzero{row}"
        )
        for row in (0, 1)
    )
    common_bits = scalar.apply(Op.AND, first.make_load(_ZERO), second.make_load(_ZERO))
    single_row_loops = (
        ForSetBits(
            step,
            scalar.apply(Op.XOR, mask_buffer.make_load(_ZERO), common_bits),
            build_body(replace(opened, fixed_steps={pair: row})),
        )
        for row, mask_buffer in enumerate((first, second))
    )
    paired_loop = ForSetBits(step, common_bits, build_body(opened))
    return make_allocate(
        [first, second], (*compute_first, *compute_second, paired_loop, *single_row_loops)
    )


def _build_nonzero_mask(
    build_loops: LoopBuilder, loop: Loop, state: IterationState, scope: Scope, name: str
) -> tuple[Buffer, Block]:
    """Return a buffer, and statements that fill it with the union of the row masks in `loop`."""
    nest, mask = state.nest, state.nest.mask
    assert mask is not None
    mask_buffer = Buffer(f"{state.prefix}.{name}", mask.dtype, 1, "local")
    rows = {
        x
        for root, axis in nest.axes.items()
        if axis in mask.free_variables
        for x in nest.find_leaves(root)
    }
    inner = [x for x in nest.order[nest.position[loop] + 1 :] if x in rows]

    def build_mask_update(state: IterationState, scope: Scope) -> Block:
        bits = scope.lower_expression(mask, state.get_axis_values())
        return make_branch(
            state.build_guard(padding=True), (Store(mask_buffer, _ZERO, bits, combine=Op.OR),)
        )

    at_start = replace(state, opened={**state.opened, loop: (_ZERO, index.const(1))})
    clear = Store(mask_buffer, _ZERO, scalar.const(0, mask.dtype))
    return mask_buffer, (clear, *build_loops(inner, at_start, scope, build_mask_update, False))
