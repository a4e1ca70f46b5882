"""The expression node that stages and loop nests share.

Nodes are interned: equal expressions are one object, so `is` compares structure, and a traversal
visits each shared subexpression once. Build them through `tir.ir.scalar` and `tir.ir.index`, whose
constructors check types and simplify.

`==` builds a comparison node. Sets and dicts still find expressions by identity, because distinct
nodes have distinct hashes. `in`, `index` and `==` on a sequence of expressions raise a UserError.
"""

import zlib
from collections.abc import Callable, Iterable, Iterator
from operator import attrgetter
from typing import Any
from weakref import WeakValueDictionary

from loopwright_runtime import UserError
from tir.ir.kinds import Op
from tir.ir.sizes import Size, SymbolicSize
from tir.ir.traversal import iterate_postorder

_interned: WeakValueDictionary[tuple[Any, ...], Expr] = WeakValueDictionary()
VARIABLE_OPS = frozenset((Op.VAR, Op.AXIS, Op.LANE))
_IS_SYMBOLIC = attrgetter("is_symbolic")
_BINDING_OPS = frozenset((Op.REDUCE, Op.ACROSS))


class OperatorHooks:
    """The functions that implement `Expr`'s Python operators and `repr`.

    The modules that define them import this module, so `tir/ir/__init__.py` assigns them.
    """

    apply: Callable[..., Expr]
    floordiv: Callable[[Expr, Size], Expr]
    mod: Callable[[Expr, Size], Expr]
    format_expression: Callable[[Expr], str]


operator_hooks = OperatorHooks()


class Expr:
    """One operation of kind `op` on `args`. `Op` lists the accessors that each kind has."""

    __slots__ = (
        "__weakref__",
        "_payload",
        "args",
        "dtype",
        "free_variables",
        "hi",
        "is_symbolic",
        "lo",
        "op",
        "sort_key",
    )

    op: Op
    args: tuple[Expr, ...]
    dtype: str
    _payload: Any  # the data that is not an expression, such as a value, a name or a tensor
    lo: int  # inclusive bounds, for an index
    hi: int
    free_variables: frozenset[Expr]
    is_symbolic: bool  # whether it uses a run-time size, or a variable whose extent is one
    sort_key: int  # orders the terms of a sum identically in every process

    def __reduce__(self) -> tuple[Any, ...]:
        return make_node, self.get_fields()

    def __repr__(self) -> str:
        return operator_hooks.format_expression(self)

    def __bool__(self) -> bool:
        raise UserError(
            f"`{self}` has no truth value until the kernel runs: use tir.where, and & | ~ for "
            "and, or, not"
        )

    @property
    def is_const(self) -> bool:
        return self.op is Op.CONST

    @property
    def value(self) -> Any:
        """The value of a CONST: a bool, int or float, according to `dtype`."""
        assert self.op is Op.CONST
        return float.fromhex(self._payload) if type(self._payload) is str else self._payload

    @property
    def name(self) -> str:
        """The name of a VAR, AXIS or LANE."""
        assert self.op in VARIABLE_OPS
        name: str = self._payload[0] if type(self._payload) is tuple else self._payload
        return name

    @property
    def extent(self) -> Size:
        """The number of valid values of a VAR or AXIS, or of a CHECKED or CLAMPED index."""
        if self.op is Op.VAR and not self.is_symbolic:
            return self.hi + 1
        assert self.op in (Op.VAR, Op.AXIS, Op.CHECKED, Op.CLAMPED)
        extent: Size = self._payload[1] if self.op in VARIABLE_OPS else self._payload
        return extent

    @property
    def size(self) -> SymbolicSize:
        """The value of a SIZE."""
        assert self.op is Op.SIZE
        size: SymbolicSize = self._payload
        return size

    @property
    def coefficients(self) -> tuple[int, ...]:
        """The coefficient of each argument of a LINEAR index."""
        assert self.op is Op.LINEAR
        coefficients: tuple[int, ...] = self._payload[0]
        return coefficients

    @property
    def constant_term(self) -> int:
        """The constant term of a LINEAR index."""
        assert self.op is Op.LINEAR
        constant_term: int = self._payload[1]
        return constant_term

    @property
    def divisor(self) -> int:
        """The divisor of a FLOORDIV or MOD."""
        assert self.op is Op.FLOORDIV or self.op is Op.MOD
        divisor: int = self._payload
        return divisor

    @property
    def combiner(self) -> Op:
        """The binary operation of a REDUCE or ACROSS."""
        assert self.op in _BINDING_OPS
        combiner: Op = self._payload
        return combiner

    def get_payload(self, op: Op) -> Any:
        """Return the payload of this node, which must be of kind `op`.

        This is for the typed accessors of payloads whose class a higher-level module defines.
        """
        assert self.op is op
        return self._payload

    def get_fields(self) -> tuple[object, ...]:
        """Return the arguments of `make_node` that identify this node."""
        return self.op, self.args, self.dtype, self._payload, self.lo, self.hi

    def replace_args(self, args: tuple[Expr, ...]) -> Expr:
        """Return this node with `args` as its arguments, without checks or simplification."""
        return make_node(self.op, args, self.dtype, self._payload, self.lo, self.hi)

    def __add__(self, other: Operand) -> Expr:
        return operator_hooks.apply(Op.ADD, self, other)

    def __radd__(self, other: Operand) -> Expr:
        return operator_hooks.apply(Op.ADD, other, self)

    def __sub__(self, other: Operand) -> Expr:
        return operator_hooks.apply(Op.SUB, self, other)

    def __rsub__(self, other: Operand) -> Expr:
        return operator_hooks.apply(Op.SUB, other, self)

    def __mul__(self, other: Operand) -> Expr:
        return operator_hooks.apply(Op.MUL, self, other)

    def __rmul__(self, other: Operand) -> Expr:
        return operator_hooks.apply(Op.MUL, other, self)

    def __truediv__(self, other: Operand) -> Expr:
        return operator_hooks.apply(Op.DIV, self, other)

    def __rtruediv__(self, other: Operand) -> Expr:
        return operator_hooks.apply(Op.DIV, other, self)

    def __floordiv__(self, divisor: Size) -> Expr:
        return operator_hooks.floordiv(self, divisor)

    def __mod__(self, divisor: Size) -> Expr:
        return operator_hooks.mod(self, divisor)

    def __neg__(self) -> Expr:
        return operator_hooks.apply(Op.NEG, self)

    def __lt__(self, other: Operand) -> Expr:
        return operator_hooks.apply(Op.LT, self, other)

    def __le__(self, other: Operand) -> Expr:
        return operator_hooks.apply(Op.LE, self, other)

    def __gt__(self, other: Operand) -> Expr:
        return operator_hooks.apply(Op.LT, other, self)

    def __ge__(self, other: Operand) -> Expr:
        return operator_hooks.apply(Op.LE, other, self)

    def __eq__(self, other: Operand) -> Expr:  # type: ignore[override]
        return operator_hooks.apply(Op.EQ, self, other)

    def __ne__(self, other: Operand) -> Expr:  # type: ignore[override]
        return operator_hooks.apply(Op.NE, self, other)

    __hash__ = object.__hash__

    def __and__(self, other: Operand) -> Expr:
        return operator_hooks.apply(Op.AND, self, other)

    def __or__(self, other: Operand) -> Expr:
        return operator_hooks.apply(Op.OR, self, other)

    def __xor__(self, other: Operand) -> Expr:
        return operator_hooks.apply(Op.XOR, self, other)

    def __invert__(self) -> Expr:
        return operator_hooks.apply(Op.NOT, self)


Operand = Expr | int | float | bool | SymbolicSize


def make_node(
    op: Op, args: tuple[Expr, ...], dtype: str, payload: object = None, lo: int = 0, hi: int = 0
) -> Expr:
    """Return the interned node with these fields, without checks or simplification."""
    key = op, args, dtype, payload, lo, hi
    node = _interned.get(key)
    if node is not None:
        return node
    node = Expr()
    node.op, node.args, node.dtype, node._payload, node.lo, node.hi = key
    extent = payload[-1] if type(payload) is tuple else payload
    node.is_symbolic = isinstance(extent, SymbolicSize) or True in map(_IS_SYMBOLIC, args)
    if op in VARIABLE_OPS:
        node.free_variables = frozenset((node,))
    elif len(args) == 1:
        node.free_variables = args[0].free_variables
    else:
        node.free_variables = frozenset().union(*[arg.free_variables for arg in args])
    if op in _BINDING_OPS:
        node.free_variables -= frozenset(args[1:])
    label = zlib.crc32((op + repr(payload)).encode(errors="replace"))
    node.sort_key = hash((label, hi, *[arg.sort_key for arg in args]))
    return _interned.setdefault(key, node)


def iterate_nodes(
    roots: Iterable[Expr], enter: Callable[[Expr], bool] | None = None
) -> Iterator[Expr]:
    """Yield each distinct node under `roots` once, after its arguments.

    A node for which `enter` returns False is neither yielded nor descended into.
    """
    if enter is None:
        return iterate_postorder(roots, attrgetter("args"))
    return iterate_postorder(filter(enter, roots), lambda expr: filter(enter, expr.args))
