"""Replace a tensorized loop nest with a call, after checking its operands' layouts and scopes."""

from collections.abc import Mapping, Sequence

from tir.intrinsic import Intrinsic, Match, MismatchError, list_axes, match_definition
from tir.ir import index, scalar
from tir.ir.expr import Expr
from tir.ir.stage import Tensor
from tir.loop_ir.stmt import Block, For, If, IntrinsicCall, Store, get_buffer, make_branch
from tir.scheduling.errors import ScheduleError
from tir.scheduling.loops import Nest


def build_intrinsic_call(nest: Nest, block: Block) -> Block:
    """Return the call that replaces `block`, the tensorized loops of `nest`."""
    assert nest.tensorization is not None
    loops, intrinsic = nest.tensorization
    try:
        return _match_block(intrinsic, block)
    except MismatchError as error:
        raise ScheduleError(f"{intrinsic.name} {error}", nest, loops) from None


def _match_block(intrinsic: Intrinsic, block: Block) -> Block:
    definition = intrinsic.definition
    axes = list_axes(definition)
    variables: list[Expr] = []
    guard = scalar.TRUE
    while block and not isinstance(stmt := block[0], Store):
        if isinstance(stmt, For):
            axis = axes[len(variables)]
            if stmt.extent is not index.to_index(axis.extent):
                raise MismatchError(
                    f"requires a loop of extent {axis.extent} for {axis}, but {stmt.var} has "
                    f"extent {stmt.extent}: pad the tensor to a multiple of {axis.extent}"
                )
            variables.append(stmt.var)
        else:
            assert isinstance(stmt, If)
            if stmt.otherwise or not stmt.condition.free_variables.isdisjoint(variables):
                raise MismatchError(f"runs every iteration, but the nest tests {stmt.condition}")
            guard &= stmt.condition
        block = stmt.body
    if not block:
        return ()
    (store,) = block
    assert isinstance(store, Store)
    renaming, errors = dict(zip(axes, variables, strict=True)), []
    for match in match_definition(definition, store.value, variables):
        try:
            return make_branch(guard, (_make_call(intrinsic, store, match, renaming),))
        except MismatchError as error:
            errors.append(error)
    raise errors[0]


def _make_call(
    intrinsic: Intrinsic, store: Store, match: Match, renaming: Mapping[Expr, Expr]
) -> IntrinsicCall:
    definition = intrinsic.definition
    result, strides = _match_access(
        intrinsic, definition, definition.axes, store.buffer.make_load(store.offset), renaming
    )
    operands = []
    for tensor, read in zip(intrinsic.operands, intrinsic.reads, strict=True):
        operand = match[tensor]
        if tensor.shape:
            operand, free_strides = _match_access(intrinsic, tensor, read.args, operand, renaming)
            strides += free_strides
        if tensor.name == intrinsic.in_place and operand is not result:
            raise MismatchError(
                f"overwrites its operand {tensor.name}, but the nest reads {operand} and writes "
                f"{result}: use reuse_buffer"
            )
        operands.append(operand)
    return IntrinsicCall(intrinsic, store.buffer, result.args[0], tuple(operands), tuple(strides))


def _match_access(
    intrinsic: Intrinsic,
    tensor: Tensor,
    indices: Sequence[Expr],
    load: Expr,
    renaming: Mapping[Expr, Expr],
) -> tuple[Expr, list[Expr]]:
    """Match `load` as `tensor[indices]`. Return its first element and its free strides."""
    buffer, (offset, condition, pad_value) = get_buffer(load), load.args
    scope, actual_scope = intrinsic.scopes.get(tensor.name), buffer.scope
    is_addressable = actual_scope is None or actual_scope.is_addressable
    if actual_scope != scope and not (scope is None and is_addressable):
        expected, actual = (
            f"scope {x.name}" if x else "main memory" for x in (scope, actual_scope)
        )
        raise MismatchError(
            f"requires {tensor.name} in {expected}, but {buffer.name} is in {actual}: use "
            "cache_read and set_scope"
        )
    if condition is not scalar.TRUE and not (
        tensor.name in intrinsic.padded
        and pad_value is scalar.const(0, load.dtype)
        and condition.free_variables.isdisjoint(renaming.values())
    ):
        raise MismatchError(f"cannot pad its operand {tensor.name}, but the nest reads {load}")
    origin = dict.fromkeys(renaming.values(), index.const(0))
    indices = [scalar.substitute_variables(x, renaming) for x in indices]
    relative_offset = offset - scalar.substitute_variables(offset, origin)
    expected_offset, free_strides = index.const(0), []
    for position, declared in zip(indices, tensor.strides, strict=True):
        stride = index.to_index(declared)
        if not isinstance(declared, int):
            step = {position: index.const(1)} if position in origin else {}
            stride = scalar.substitute_variables(relative_offset, origin | step)
            free_strides.append(stride)
        expected_offset += position * stride
    base = offset - expected_offset
    if not base.free_variables.isdisjoint(origin):
        raise MismatchError(
            f"requires {tensor.name} at the relative offsets {expected_offset}, but {buffer.name} "
            f"is accessed at {relative_offset}: change its layout with storage"
        )
    return buffer.make_load(base, condition), free_strides
