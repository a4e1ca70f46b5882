"""The state of one import: the bound of its data-dependent sizes, and their definitions."""

import contextlib
import itertools
from collections.abc import Callable, Hashable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass, field, replace

from loopwright_runtime import UserError
from relay_like.ir.expr import Call, Constant, Expr, list_postorder
from tir import Size, sizes
from tir.ir.dtypes import is_integral
from tir.ir.sizes import Bindings

DEFAULT_MAX_DYNAMIC_SIZE = 2**14
MAX_DEFAULT_ELEMENTS = 2**28  # Of a tensor whose extents have the default bound.
MAX_COMPARED_ELEMENTS = 64  # Larger constants are compared by identity.


@dataclass
class _Scope:
    max_dynamic_size: int | None
    defined_sizes: dict[Hashable, Size] = field(default_factory=dict)
    value_numbers: dict[Expr, int] = field(default_factory=dict)
    numbers_by_structure: dict[Hashable, int] = field(default_factory=dict)
    random_streams: Iterator[int] = field(default_factory=itertools.count)
    unrolled_iterations: tuple[int, ...] = ()  # The index in each enclosing unrolled loop.
    branch_sizes: Bindings = field(default_factory=dict)


_SCOPE: ContextVar[_Scope] = ContextVar("scope")


@contextlib.contextmanager
def open_import_scope(max_dynamic_size: int | None) -> Iterator[None]:
    """Bound the data-dependent sizes defined in this context by `max_dynamic_size`."""
    if max_dynamic_size is not None and not (
        is_integral(max_dynamic_size) and 1 <= max_dynamic_size <= sizes.MAX_DIMENSION
    ):
        raise UserError(
            f"max_dynamic_size={max_dynamic_size!r} must be an integer from 1 to "
            f"{sizes.MAX_DIMENSION}"
        )
    with _SCOPE.set(_Scope(max_dynamic_size and int(max_dynamic_size))):
        yield


@contextlib.contextmanager
def open_body_scope() -> Iterator[None]:
    """Forget the sizes that are memoized in this context, since they belong to a branch or loop."""
    scope = _SCOPE.get()
    with _SCOPE.set(replace(scope, defined_sizes=dict(scope.defined_sizes))):
        yield


@contextlib.contextmanager
def open_iteration_scope(index: int) -> Iterator[None]:
    """Record that this context converts iteration `index` of an unrolled loop."""
    scope = _SCOPE.get()
    with _SCOPE.set(replace(scope, unrolled_iterations=(*scope.unrolled_iterations, index))):
        yield


def get_unrolled_iterations() -> tuple[int, ...]:
    return _SCOPE.get().unrolled_iterations


@contextlib.contextmanager
def open_branch_scope(bindings: Bindings) -> Iterator[None]:
    """Record that in this context, each symbol of `bindings` equals a size of the branch."""
    scope = _SCOPE.get()
    outer = {x: sizes.substitute_symbols(size, bindings) for x, size in scope.branch_sizes.items()}
    with _SCOPE.set(replace(scope, branch_sizes={**outer, **bindings})):
        yield


def get_branch_sizes() -> Bindings:
    return _SCOPE.get().branch_sizes


def get_max_dynamic_size(extent_count: int = 1, other_elements: Size = 1) -> int:
    """Return the bound of a size that the graph does not bound.

    The default is lower where a tensor with `extent_count` such extents, and `other_elements` as
    the product of the rest, would exceed MAX_DEFAULT_ELEMENTS.
    """
    if requested := _SCOPE.get().max_dynamic_size:
        return requested
    budget = MAX_DEFAULT_ELEMENTS / max(sizes.get_max(other_elements), 1)
    return max(min(DEFAULT_MAX_DYNAMIC_SIZE, int(budget ** (1 / max(extent_count, 1)))), 1)


def get_value_number(x: Expr) -> int:
    """Return a number that is equal for the expressions with the same structure as `x`."""
    scope = _SCOPE.get()
    numbers, known = scope.value_numbers, scope.numbers_by_structure
    for node in list_postorder([x], lambda node: () if node in numbers else node.args):
        if node in numbers:
            continue
        structure: Hashable = node
        if isinstance(node, Call):
            structure = node.op, tuple(numbers[arg] for arg in node.args)
        elif isinstance(node, Constant) and node.size <= MAX_COMPARED_ELEMENTS:
            structure = node.type, node.value.tobytes()
        numbers[node] = known.setdefault(structure, len(known))
    return numbers[x]


def find_defined_size(value: Expr) -> Size | None:
    """Return the size that `memoize_size` recorded for the scalar `value`, or None."""
    return _SCOPE.get().defined_sizes.get(get_value_number(value))


def memoize_size(value: Expr, define: Callable[[], Size]) -> Size:
    """Return the size that equals the scalar `value`, calling `define` on the first request."""
    defined_sizes, number = _SCOPE.get().defined_sizes, get_value_number(value)
    if number not in defined_sizes:
        defined_sizes[number] = define()
    return defined_sizes[number]


def allocate_random_stream() -> int:
    """Return a stream number that no other random operator of this import has."""
    return next(_SCOPE.get().random_streams)
