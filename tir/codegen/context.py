"""The per-function state that the expression and memory emitters share."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import contextmanager

from tir.codegen.ir_writer import (
    IRWriter,
    Value,
    make_vector,
)
from tir.ir import index, scalar
from tir.ir.expr import Expr, iterate_nodes
from tir.ir.kinds import Op
from tir.loop_ir.stmt import Buffer, get_buffer
from tir.lowering.transforms.vectorize import get_vector_width
from tir.target import Target


class EmitterContext(ABC):
    """The pointers, variables and cached values of the function being emitted."""

    def __init__(self, out: IRWriter, target: Target, written: frozenset[Buffer]) -> None:
        self.out, self.target, self.written = out, target, written
        self.pointers: dict[Buffer, Value] = {}
        self.private: set[Buffer] = set()  # on this function's stack
        self.variables: dict[Expr, Value] = {}  # outermost first
        self._cache: dict[Hashable, Value] = {}
        self._loads: dict[Expr, frozenset[Buffer]] = {}
        self._stores: dict[Buffer, int] = {}

    @abstractmethod
    def emit_expression(self, expr: Expr) -> Value:
        """Emit `expr`, or return its cached value."""

    @contextmanager
    def enter_scope(self) -> Iterator[None]:
        """On exit, discard the values and variables of a block that may not have executed."""
        cache_size, variables = len(self._cache), len(self.variables)
        yield
        while len(self._cache) > cache_size:
            self._cache.popitem()
        while len(self.variables) > variables:
            self.variables.popitem()

    def invalidate_loads(self, buffers: Iterable[Buffer]) -> None:
        for buffer in buffers:
            self._stores[buffer] = self._stores.get(buffer, 0) + 1

    def get_memory_version(self, expr: Expr) -> int:
        """Return a counter that increases whenever memory that `expr` reads may have changed."""
        if expr not in self._loads:
            for part in iterate_nodes([expr], lambda e: e not in self._loads):
                is_mutable = part.op is Op.LOAD and get_buffer(part) in self.written
                own_buffers = (get_buffer(part),) if is_mutable else ()
                self._loads[part] = frozenset(own_buffers).union(
                    *[self._loads[arg] for arg in part.args]
                )
        return sum([self._stores.get(buffer, 0) for buffer in self._loads[expr]])

    def get_or_emit(self, key: Hashable, emit: Callable[[], Value]) -> Value:
        """Return the cached value for `key`, calling `emit` if there is none."""
        value = self._cache.get(key)
        if value is None:
            value = self._cache[key] = emit()
        return value

    def get_loop_depth(self, expr: Expr) -> int:
        """Return the depth of the innermost loop that `expr` depends on; lanes are innermost."""
        depths = {variable: depth for depth, variable in enumerate(self.variables)}
        return max(
            (len(depths) if v.op is Op.LANE else depths[v] for v in expr.free_variables), default=-1
        )

    def split_by_loop_depth(self, offset: Expr) -> list[Expr]:
        """Split `offset` into one term per loop depth, outermost first, then the constant."""
        parts, constant = index.get_terms(offset)
        levels: dict[int, list[tuple[Expr, int]]] = {}
        for atom, scale in parts.items():
            levels.setdefault(self.get_loop_depth(atom), []).append((atom, scale))
        return [
            *(index.make_linear(levels[level]) for level in sorted(levels)),
            index.const(constant),
        ]

    def emit_mask(self, condition: Expr, lane: Expr) -> Value:
        """Emit `condition` for each value of `lane`, and false in the vector's padding lanes."""
        width = get_vector_width(lane.hi + 1)
        active_lanes = make_vector("i1", [n <= lane.hi for n in range(width)])
        return (
            active_lanes
            if condition is scalar.TRUE
            else self.out.emit_binary("and", self.emit_vector(condition, width), active_lanes)
        )

    def emit_vector(self, expr: Expr, width: int) -> Value:
        """Emit `expr`, broadcast to `width` lanes if it is scalar."""
        value = self.emit_expression(expr)
        return (
            value
            if value.width == width
            else self.get_or_emit((value, width), lambda: self.out.emit_splat(value, width))
        )
