"""The loop IR: statements over flat buffers."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

from tir.intrinsic import Intrinsic, MemoryScope
from tir.ir import dtypes, scalar
from tir.ir.expr import Expr, make_node
from tir.ir.kinds import Op
from tir.ir.sizes import Symbol, format_ranges

BufferKind = Literal["input", "output", "packed", "local", "tile"]
LoopKind = Literal["serial", "vectorize", "unroll", "parallel"]


@dataclass(frozen=True, eq=False, repr=False)
class Buffer:
    """A flat array. Inputs and outputs may be accessed only at their own elements.

    Other kinds have trailing padding, so a vector load may read past its last active lane. A tile
    also has space for the inactive lanes of each vector, so a store may write them.
    """

    name: str
    dtype: str
    size: int
    kind: BufferKind
    scope: MemoryScope | None = None
    copy_count: int = 1  # 2 if it is double-buffered

    def __repr__(self) -> str:
        copies = f" x {self.copy_count}" if self.copy_count > 1 else ""
        scope = "" if self.scope is None else f"{copies} in {self.scope.name}"
        return f"{self.name}: {self.dtype}[{self.size}]{scope}"

    @property
    def bytes(self) -> int:
        return self.size * dtypes.get_itemsize(self.dtype)

    @property
    def has_slack(self) -> bool:
        return self.kind not in ("input", "output")

    def make_load(
        self, offset: Expr, when: Expr = scalar.TRUE, otherwise: Expr | None = None
    ) -> Expr:
        """Return a load of the element at `offset`.

        Where `when` is false, memory is not accessed and the value is `otherwise`, by default 0.
        """
        default = scalar.const(0, self.dtype) if otherwise is None else otherwise
        if when is scalar.FALSE:
            return default
        return make_node(Op.LOAD, (offset, when, default), self.dtype, self)


def get_buffer(load: Expr) -> Buffer:
    """Return the buffer that the LOAD node `load` accesses."""
    buffer: Buffer = load.get_payload(Op.LOAD)
    return buffer


@dataclass(frozen=True)
class Store:
    """`buffer[offset] = value` in the lanes of `mask`; with `combine`, a compound assignment."""

    buffer: Buffer
    offset: Expr
    value: Expr
    mask: Expr = scalar.TRUE
    combine: Op | None = None


@dataclass(frozen=True)
class IntrinsicCall:
    """A call of `intrinsic`, whose result starts at `buffer[offset]`.

    Each of `operands` is a scalar, or the load of a tensor's first element. `strides` has the
    strides that the intrinsic leaves unconstrained, the result's first.
    """

    intrinsic: Intrinsic
    buffer: Buffer
    offset: Expr
    operands: tuple[Expr, ...]
    strides: tuple[Expr, ...]


@dataclass(frozen=True)
class PrefetchHint:
    """A prefetch of the line at `buffer[offset]` into cache `level`. It never faults."""

    buffer: Buffer
    offset: Expr
    level: int


@dataclass(frozen=True)
class For:
    """A loop of `var` over range(`extent`)."""

    var: Expr
    extent: Expr
    kind: LoopKind
    body: Block


@dataclass(frozen=True)
class ForSetBits:
    """A loop of `var` over the indices of the set bits of `mask`, lowest first."""

    var: Expr
    mask: Expr
    body: Block


@dataclass(frozen=True)
class If:
    condition: Expr
    body: Block
    otherwise: Block = ()


@dataclass(frozen=True)
class Allocate:
    """A scope in which `buffers` are allocated."""

    buffers: tuple[Buffer, ...]
    body: Block


Stmt = Store | IntrinsicCall | PrefetchHint | For | ForSetBits | If | Allocate
Block = tuple[Stmt, ...]


@dataclass(frozen=True)
class Function:
    """A kernel. It takes a pointer for each of `arguments`, then the value of each of `symbols`."""

    arguments: tuple[Buffer, ...]
    body: Block
    symbols: tuple[Symbol, ...] = ()

    def __str__(self) -> str:
        parameters = [*map(repr, self.arguments), *(format_ranges([x.size]) for x in self.symbols)]
        header = f"def kernel({', '.join(parameters)}):"
        return "\n".join([header, *_format_block(self.body, 1)])


def make_allocate(buffers: Sequence[Buffer], body: Block) -> Block:
    return (Allocate(tuple(buffers), body),) if buffers else body


def make_branch(condition: Expr, body: Block, otherwise: Block = ()) -> Block:
    """Return an `If`, or only the selected block if `condition` is constant."""
    if condition.is_const:
        return body if condition.value else otherwise
    return (If(condition, body, otherwise),) if body or otherwise else ()


_EXPRESSION_FIELDS: dict[type, tuple[str, ...]] = {
    Store: ("offset", "value", "mask"),
    PrefetchHint: ("offset",),
    For: ("extent",),
    ForSetBits: ("mask",),
    If: ("condition",),
    Allocate: (),
}


def get_expressions(stmt: Stmt) -> list[Expr]:
    """Return the expressions of `stmt` itself, excluding those of nested statements."""
    if isinstance(stmt, IntrinsicCall):
        return [stmt.offset, *stmt.operands, *stmt.strides]
    return [getattr(stmt, name) for name in _EXPRESSION_FIELDS[type(stmt)]]


def map_expressions(stmt: Stmt, transform: Callable[[Expr], Expr]) -> Stmt:
    """Apply `transform` to the expressions of `stmt`, excluding those of nested statements."""
    if isinstance(stmt, IntrinsicCall):
        operands, strides = (tuple(map(transform, x)) for x in (stmt.operands, stmt.strides))
        return replace(stmt, offset=transform(stmt.offset), operands=operands, strides=strides)
    names = _EXPRESSION_FIELDS[type(stmt)]
    fields: dict[str, Any] = {name: transform(getattr(stmt, name)) for name in names}
    return replace(stmt, **fields)


def map_bodies(stmt: Stmt, transform: Callable[[Block], Block]) -> Block:
    """Apply `transform` to each nested block of `stmt`, and fold a constant branch."""
    if isinstance(stmt, If):
        if stmt.condition.is_const:
            return transform(stmt.body if stmt.condition.value else stmt.otherwise)
        return make_branch(stmt.condition, transform(stmt.body), transform(stmt.otherwise))
    if isinstance(stmt, Store | IntrinsicCall | PrefetchHint):
        return (stmt,)
    return (replace(stmt, body=transform(stmt.body)),)


def transform_block(block: Block, rule: Callable[[Stmt], Block]) -> Block:
    """Apply `rule` to every statement in `block`, after its nested statements."""
    statements = (
        s for stmt in block for s in map_bodies(stmt, lambda body: transform_block(body, rule))
    )
    return tuple(result for stmt in statements for result in rule(stmt))


def iterate_statements(block: Iterable[Stmt]) -> Iterator[Stmt]:
    """Yield every statement in `block`, including nested statements, in preorder."""
    for stmt in block:
        yield stmt
        yield from iterate_statements(getattr(stmt, "body", ()))
        yield from iterate_statements(getattr(stmt, "otherwise", ()))


def _format_block(block: Block, depth: int) -> Iterator[str]:
    indent = "  " * depth
    for stmt in block:
        match stmt:
            case Store(buffer, offset, value, mask, combine):
                guard = "" if mask is scalar.TRUE else f" if {mask}"
                operator = "+" if combine == Op.ADD else combine or ""
                yield f"{indent}{buffer.name}[{offset}{guard}] {operator}= {value}"
            case IntrinsicCall(intrinsic, buffer, offset, operands, strides):
                arguments = ", ".join(map(str, (f"{buffer.name}[{offset}]", *operands, *strides)))
                yield f"{indent}{intrinsic.name}({arguments})"
            case PrefetchHint(buffer, offset, level):
                yield f"{indent}prefetch {buffer.name}[{offset}] to L{level}"
            case Allocate(buffers, body):
                yield from (f"{indent}allocate {buffer!r}" for buffer in buffers)
                yield from _format_block(body, depth)
            case For(var, extent, kind, body):
                yield f"{indent}for {var} < {extent}:" + ("" if kind == "serial" else f"  # {kind}")
                yield from _format_block(body, depth + 1)
            case ForSetBits(var, mask, body):
                yield f"{indent}for {var} in bits({mask}):"
                yield from _format_block(body, depth + 1)
            case If(condition, body, otherwise):
                yield f"{indent}if {condition}:"
                yield from _format_block(body, depth + 1)
                if otherwise:
                    yield f"{indent}else:"
                    yield from _format_block(otherwise, depth + 1)
