"""Tensor intrinsics and memory scopes: what a hardware operation computes, and on which memory."""

import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from loopwright_runtime import UserError
from loopwright_runtime.errors import check_integer
from tir.ir import scalar
from tir.ir.dtypes import INDEX
from tir.ir.expr import Expr
from tir.ir.kinds import Op
from tir.ir.sizes import Dim, is_static
from tir.ir.stage import Placeholder, Stage, Tensor, find_reads, find_reduction, get_tensor

ANY_STRIDE = Dim(0, 2**31 - 1, name="any_stride")
_COMMUTATIVE_OPS = frozenset((Op.ADD, Op.MUL, Op.MIN, Op.MAX, Op.AND, Op.OR, Op.XOR))


@dataclass(frozen=True)
class MemoryScope:
    """A memory of `capacity_bytes`. Unless it `is_addressable`, only intrinsics can access it."""

    name: str
    capacity_bytes: int
    is_addressable: bool = True

    def __post_init__(self) -> None:
        check_integer("capacity_bytes", self.capacity_bytes, 1, 2**62)


class Intrinsic:
    """An operation that computes the stage `definition` from the placeholders that it reads.

    The strides of the placeholders and of `definition` are the required layouts; `ANY_STRIDE`
    accepts any stride. A placeholder of shape () is passed by value. If `definition` is a
    reduction, the operation accumulates into its result, which `reset` initializes in a scope that
    is not addressable.

    `emit` is the body of an LLVM function, or a value for an accelerator's code generator.
    `scopes` maps tensor names to their memory scopes; the other tensors are in addressable memory.
    The result overwrites the operand named `in_place`. An operand named in `padded` may be entirely
    out of bounds, where its value is 0.
    """

    def __init__(
        self,
        name: str,
        definition: Stage,
        emit: object,
        scopes: Mapping[str, MemoryScope] | None = None,
        in_place: str | None = None,
        padded: Collection[str] = (),
        reset: Intrinsic | None = None,
        required_feature: str | None = None,
    ) -> None:
        self.name, self.definition, self.emit = name, definition, emit
        self.scopes, self.in_place = scopes or {}, in_place
        self.padded = (padded,) if isinstance(padded, str) else tuple(padded)
        self.reset, self.required_feature = reset, required_feature
        if problem := self._find_declaration_error():
            raise UserError(f"intrinsic {name!r}: {problem}")

    def __repr__(self) -> str:
        return self.name

    @cached_property
    def reads(self) -> tuple[Expr, ...]:
        """The read of each operand, in order of use."""
        return tuple(find_reads([self.definition.body]))

    @cached_property
    def operands(self) -> tuple[Tensor, ...]:
        return tuple(map(get_tensor, self.reads))

    def _find_declaration_error(self) -> str | None:
        definition = self.definition
        if not isinstance(definition, Stage) or definition.updates:
            return "definition must be a stage from tir.compute, without updates"
        if find_reduction(definition.body) not in {None, definition.body}:
            return "definition has an epilogue around its reduction: remove the epilogue"
        names = [tensor.name for tensor in (definition, *self.operands)]
        if not all(isinstance(x, Placeholder) for x in self.operands):
            return "definition reads another stage: read only placeholders"
        if len(set(names)) < len(names) or not all(
            re.fullmatch(r"[A-Za-z_]\w*", name, re.ASCII) for name in names
        ):
            return f"the tensors {names} must have distinct identifiers as names, and one read each"
        axes = list_axes(definition)
        if not axes or not is_static([axis.extent for axis in axes]):
            return "definition must have at least one axis, and only static extents"
        if not isinstance(self.scopes, Mapping) or not all(
            isinstance(scope, MemoryScope) for scope in self.scopes.values()
        ):
            return f"scopes must map tensor names to tir.MemoryScope objects, got {self.scopes!r}"
        if not isinstance(self.reset, Intrinsic | None):
            return f"reset must be a tir.Intrinsic, got {self.reset!r}"
        if definition.name in (self.in_place, *self.padded):
            return f"in_place and padded must name operands, but {definition.name!r} is the result"
        referenced = (*self.scopes, *self.padded, *filter(None, [self.in_place]))
        if unknown := [name for name in referenced if name not in names]:
            return f"no tensor is named {unknown[0]!r}: the names are {names}"
        return None


def list_axes(definition: Stage) -> tuple[Expr, ...]:
    """Return the axes of `definition`, and then those of its reduction."""
    reduction = find_reduction(definition.body)
    return (*definition.axes, *(() if reduction is None else reduction.args[1:]))


class MismatchError(Exception):
    """The difference between an expression and an intrinsic's definition."""


Match = dict[Tensor, Expr]  # the subexpression for each operand


def match_definition(
    definition: Stage, actual: Expr, variables: Sequence[Expr] | None
) -> list[Match]:
    """Return each way in which `actual` matches `definition`, or raise MismatchError.

    `actual` is an element, or the term of a reduction. `variables` has its variable for each of
    `list_axes(definition)`; if it is None, indices are not compared. There are several matches if
    the operands of a commutative operation are interchangeable.
    """
    is_reduction = definition.body.op is Op.REDUCE
    pattern = definition.body.args[0] if is_reduction else definition.body
    renaming = None
    if variables is not None:
        renaming = dict(zip(list_axes(definition), variables, strict=True))
    unifier = _Unifier(renaming)
    if matches := list(unifier.unify_expressions(pattern, actual, {})):
        return matches
    summary = (
        f"sums {pattern}, but the term is {actual}"
        if is_reduction and definition.body.combiner is Op.ADD
        else f"computes {pattern}, but the stage computes {actual}"
    )
    raise MismatchError(f"{summary}: {unifier.differences[0]}")


class _Unifier:
    def __init__(self, renaming: Mapping[Expr, Expr] | None) -> None:
        self.renaming = renaming
        self.differences: list[str] = []

    def unify_expressions(self, pattern: Expr, actual: Expr, match: Match) -> Iterator[Match]:
        """Yield each extension of `match` that makes `pattern` equal to `actual`."""
        if difference := self._find_difference(pattern, actual, match):
            self.differences.append(difference)
        elif pattern.op is Op.READ:
            yield match | {get_tensor(pattern): actual}
        elif pattern.dtype == INDEX:
            yield match
        else:
            is_commutative = pattern.op in _COMMUTATIVE_OPS
            for arguments in (actual.args, actual.args[::-1])[: 1 + is_commutative]:
                matches = [match]
                for pair in zip(pattern.args, arguments, strict=True):
                    matches = [y for x in matches for y in self.unify_expressions(*pair, x)]
                yield from matches

    def _find_difference(self, pattern: Expr, actual: Expr, match: Match) -> str | None:
        """Compare the nodes `pattern` and `actual`, but not their arguments."""
        if pattern.dtype != actual.dtype:
            return f"{actual} is {actual.dtype}, where {pattern} is {pattern.dtype}"
        if pattern.op is Op.READ:
            operand, variables = get_tensor(pattern), (self.renaming or {}).values()
            if operand.shape and actual.op not in (Op.READ, Op.LOAD):
                return f"{actual} is not a read of memory, as {pattern} is"
            if not operand.shape and not actual.free_variables.isdisjoint(variables):
                return f"{actual} varies inside the loops, but {operand.name} is a scalar"
            if match.get(operand, actual) is not actual:
                return f"{operand.name} would be both {match[operand]} and {actual}"
            return None
        if pattern.dtype == INDEX:
            is_equal = (
                self.renaming is None
                or scalar.substitute_variables(pattern, self.renaming) is actual
            )
        elif pattern.args:
            is_equal = pattern.op is actual.op and len(pattern.args) == len(actual.args)
        else:
            is_equal = pattern is actual
        return None if is_equal else f"{actual} differs from {pattern}"
