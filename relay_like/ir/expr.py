"""The graph IR: immutable, statically typed expressions, compared by identity."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from typing import Any, ClassVar

import numpy as np
from numpy.typing import ArrayLike, NDArray

import tir
from loopwright_runtime import UserError
from relay_like.ir.errors import check_equal_extents
from relay_like.ir.printer import FunctionPrinter, quote_name
from tir import Size, sizes
from tir.ir import traversal
from tir.ir.dtypes import INTEGERS, get_limits
from tir.ir.layout import Shape
from tir.ir.sizes import Symbol

Array = NDArray[Any]

DTYPES = (
    *("bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"),
    *("bfloat16", "float16", "float32", "float64"),
)
MAX_ELEMENTS = 2**40
COMPARISON_HINT = (
    "`==` and `!=` compare graph nodes by identity, so use ops.equal or ops.not_equal "
    "to compare their elements"
)
_serial_numbers = itertools.count()


def allocate_serial_number() -> int:
    """Return a number that exceeds the `serial_number` of every existing call and symbol."""
    return next(_serial_numbers)


def to_shape(extents: Iterable[Size]) -> Shape:
    """Normalize `extents`, so that equal shapes print and hash identically."""
    values = tuple(extents)
    try:
        return tuple(map(sizes.to_size, values))
    except TypeError:
        raise UserError(
            f"expected integers or Dims, such as (Dim(1, 64), 8), got {values}"
        ) from None


def format_shape(shape: Shape) -> str:
    """Return `shape` with the ranges of its symbols, for an error message."""
    return str(shape) if sizes.is_static(shape) else f"{shape} with {sizes.format_ranges(shape)}"


@dataclass(frozen=True)
class TensorType:
    shape: Shape
    dtype: str

    def __post_init__(self) -> None:
        object.__setattr__(self, "shape", to_shape(self.shape))
        if self.dtype not in DTYPES:
            raise UserError(
                f"dtype {self.dtype!r} is not supported; use one of {', '.join(DTYPES)}"
            )
        if any(sizes.get_min(extent) < 0 for extent in self.shape):
            raise UserError(
                f"shape {format_shape(self.shape)} has a negative extent; all must be at least 0"
            )
        if sizes.compute_product(sizes.get_max(x) or 1 for x in self.shape) > MAX_ELEMENTS and (
            sizes.get_max(sizes.compute_product(x or 1 for x in self.shape)) > MAX_ELEMENTS
        ):
            raise UserError(
                f"shape {format_shape(self.shape)} exceeds the limit of 2**40 elements in a tensor"
            )

    def __str__(self) -> str:
        return f"Tensor[({', '.join(map(str, self.shape))}), {self.dtype}]"


@dataclass(frozen=True)
class TupleType(TensorType):
    """The type of a call with several results. Only projections consume such a call."""

    elements: tuple[TensorType, ...] = ()

    @staticmethod
    def of(elements: Iterable[TensorType]) -> TupleType:
        return TupleType((), "bool", tuple(elements))

    def __str__(self) -> str:
        return f"({', '.join(map(str, self.elements))})"


@dataclass(frozen=True)
class Op:
    """An operator. Its fields are its attributes; `infer_type` and `lower` define it."""

    is_foldable: ClassVar[bool] = True  # Whether constant operands make the result a constant.

    @property
    def bodies(self) -> tuple[Function, ...]:
        """The closed functions that a control-flow operator runs."""
        return ()

    @property
    def bound_symbols(self) -> tuple[Symbol, ...]:
        """The symbols that the operator defines inside its `bodies`."""
        return ()

    def with_bodies(self, bodies: Sequence[Function]) -> Op:
        """Return this operator with its `bodies` replaced by functions of the same types."""
        return self

    @property
    def name(self) -> str:
        """The name in log keys and library descriptions. Built-in operators set it explicitly."""
        snake_case = "".join("_" + c.lower() if c.isupper() else c for c in type(self).__name__)
        return snake_case.lstrip("_")

    @property
    def attributes(self) -> dict[str, object]:
        values = ((f, getattr(self, f.name)) for f in fields(self) if f.repr)
        return {f.name: x for f, x in values if not (f.metadata.get("quiet") and x == f.default)}

    def infer_type(self, *args: TensorType) -> TensorType:
        """Return the result type for the operand types `args`, or raise UserError."""
        raise NotImplementedError

    def lower(self, result: TensorType, *args: tir.Tensor) -> tir.Stage:
        """Return the unscheduled stage that computes a tensor of type `result` from `args`."""
        raise NotImplementedError

    def __call__(self, *args: Expr) -> Call:
        return Call(self, args)

    def check_condition(self, condition: object, message: str) -> None:
        """Raise a UserError with the operator's name and `message` if `condition` is false."""
        if not condition:
            raise UserError(f"{self.name}: {message}")

    def check_equal_extents(self, left: Shape, right: Shape, message: str) -> None:
        """Raise a UserError with `message` unless `left` and `right` are proven equal."""
        check_equal_extents(left, right, f"{self.name}: {message}")


class Expr:
    """A tensor-valued node."""

    type: TensorType
    args: tuple[Expr, ...]
    is_constant: bool  # Whether it depends only on constants, and on no run-time size.
    __array_ufunc__: ClassVar[None] = None

    @property
    def shape(self) -> Shape:
        return self.type.shape

    @property
    def dtype(self) -> str:
        return self.type.dtype

    @property
    def ndim(self) -> int:
        return len(self.type.shape)

    @property
    def size(self) -> Size:
        return sizes.compute_product(self.type.shape)

    @property
    def static_shape(self) -> tuple[int, ...]:
        """The shape as ints. Raises a UserError if an extent is symbolic."""
        return sizes.to_static_shape(self.shape, f"each extent of shape {self.shape}")


@dataclass(frozen=True, eq=False)
class Var(Expr):
    """An input of the model, or a weight whose value is in `params`."""

    name: str
    type: TensorType
    args: tuple[Expr, ...] = field(default=(), init=False, repr=False)
    is_constant: bool = field(default=False, init=False, repr=False)


@dataclass(frozen=True, eq=False)
class Constant(Expr):
    """An immutable array, which may be strided."""

    value: Array = field(repr=False)
    type: TensorType = field(init=False)
    args: tuple[Expr, ...] = field(default=(), init=False, repr=False)
    is_constant: bool = field(default=True, init=False, repr=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "type", TensorType(self.value.shape, self.value.dtype.name))

    @property
    def shape(self) -> tuple[int, ...]:
        return self.value.shape

    @property
    def size(self) -> int:
        return self.value.size


@dataclass(frozen=True, eq=False)
class Call(Expr):
    """An application of `op` to `args`. `sources` names its nodes in the imported model."""

    op: Op
    args: tuple[Expr, ...] = field(repr=False)
    sources: tuple[str, ...] = ()
    type: TensorType = field(init=False)
    is_constant: bool = field(init=False, repr=False)
    serial_number: int = field(init=False, repr=False, default_factory=allocate_serial_number)

    def __post_init__(self) -> None:
        check_operands(self.op.name, self.args)
        object.__setattr__(self, "type", self.op.infer_type(*(arg.type for arg in self.args)))
        is_constant = all(x.is_constant for x in self.args) and not (self.op.bodies or self.symbols)
        is_constant &= self.op.is_foldable
        object.__setattr__(self, "is_constant", is_constant)

    @cached_property
    def symbols(self) -> tuple[Symbol, ...]:
        """The symbols in the operator's attributes, including those that are free in its bodies."""
        return tir.find_size_symbols(self.op)


def check_operands(operator: str, args: Iterable[object]) -> None:
    """Raise a UserError that names `operator` unless each of `args` is an expression."""
    for arg in args:
        if not isinstance(arg, Expr):
            fix = (
                COMPARISON_HINT
                if isinstance(arg, bool)
                else "create the operand with relay_like.var or relay_like.const"
            )
            raise UserError(f"{operator}: an operand is a {type(arg).__name__}; {fix}")


@dataclass(frozen=True, eq=False)
class SizeDefinition:
    """Binds `symbol` to the int64 scalar `value`. A value outside the symbol's range is an error.

    The error names the size by `description`, and ends with `fix`.
    """

    symbol: Symbol
    value: Expr
    description: str
    fix: str = ""


@dataclass(frozen=True, eq=False)
class ComputedSymbol(Symbol):
    """A symbol that carries its definition, until the function that uses it collects it."""

    value: Expr = field(repr=False)
    description: str
    fix: str
    serial_number: int


@dataclass(frozen=True, eq=False)
class State:
    """A variable that takes `next_value` after each run. It starts at `initial`, or at zeros."""

    var: Var
    next_value: Expr
    initial: Array | None = field(default=None, repr=False)


@dataclass(frozen=True, eq=False)
class Function:
    """A function from `params`, the inputs and weights, to named `outputs`.

    Each of `size_definitions` uses only the symbols of earlier ones. Only `main` has `states`.
    """

    params: tuple[Var, ...]
    outputs: tuple[Expr, ...]
    output_names: tuple[str, ...]
    size_definitions: tuple[SizeDefinition, ...] = ()
    states: tuple[State, ...] = ()

    @property
    def variables(self) -> tuple[Var, ...]:
        """The parameters, followed by the state variables."""
        return (*self.params, *(state.var for state in self.states))

    @property
    def roots(self) -> tuple[Expr, ...]:
        """The values of the size definitions, the outputs and the next states, in that order."""
        return (
            *(definition.value for definition in self.size_definitions),
            *self.outputs,
            *(state.next_value for state in self.states),
        )

    def with_roots(self, roots: Iterable[Expr]) -> Function:
        """Return this function with each of its `roots` replaced."""
        values = iter(roots)
        return replace(
            self,
            size_definitions=tuple(replace(x, value=next(values)) for x in self.size_definitions),
            outputs=tuple(next(values) for _ in self.outputs),
            states=tuple(replace(x, next_value=next(values)) for x in self.states),
        )


@dataclass(frozen=True, eq=False)
class Module:
    main: Function

    @staticmethod
    def of(
        params: Iterable[Var],
        outputs: Expr | Iterable[Expr],
        output_names: Iterable[str] | None = None,
    ) -> Module:
        """Create a module that computes `outputs` from `params`."""
        results = (outputs,) if isinstance(outputs, Expr) else tuple(outputs)
        if output_names is None:
            output_names = (f"output_{k}" for k in range(len(results)))
        definitions = collect_size_definitions(results)
        return Module(Function(tuple(params), results, tuple(output_names), definitions))

    def with_roots(self, roots: Iterable[Expr], params: Iterable[Var] | None = None) -> Module:
        """Return this module with new `roots`, and optionally new `params`."""
        main = self.main.with_roots(roots)
        return Module(main if params is None else replace(main, params=tuple(params)))

    def with_outputs(self, outputs: Iterable[Expr]) -> Module:
        """Return this module with other `outputs`, which are computed from its nodes."""
        results = tuple(outputs)
        names = tuple(f"output_{k}" for k in range(len(results)))
        return Module(replace(self.main, outputs=results, output_names=names))

    def __str__(self) -> str:
        return _format_function("main", self.main)


def _format_function(name: str, function: Function) -> str:
    """Return the text of `function`, preceded by that of each body that it runs."""
    printer, variables = FunctionPrinter(name), function.variables
    definitions, body_texts = list(function.size_definitions), list[str]()
    for node in list_nodes((*variables, *function.roots)):
        if isinstance(node, Var):
            printer.add_variable(node, node.name)
        elif isinstance(node, Constant):
            printer.add_constant(node, node.value, str(node.type))
        elif isinstance(node, Call):
            op, body_names = node.op, []
            for body in op.bodies:
                body_names.append(f"{name}.body{len(body_texts)}")
                body_texts.append(_format_function(body_names[-1], body))
            attributes = op.attributes | ({"bodies": body_names} if body_names else {})
            printer.add_call(node, op.name, node.args, attributes, str(node.type), node.sources)
        while definitions and printer.has_node(definitions[0].value):
            definition = definitions.pop(0)
            ranges = sizes.format_ranges([definition.symbol.size])
            printer.add_assignment(f"size {ranges}", definition.value)
    for state in function.states:
        printer.add_assignment(f"next %{quote_name(state.var.name)}", state.next_value)
    text = printer.format_function(
        [(x, str(x.type)) for x in variables],
        [(x, str(x.type)) for x in function.outputs],
        sizes.format_ranges(extent for x in variables for extent in x.shape),
    )
    return "\n".join([*body_texts, text])


def list_dependencies(node: Expr) -> tuple[Expr, ...]:
    """Return the operands of `node`, and the values of the computed symbols in its attributes."""
    symbols = node.symbols if isinstance(node, Call) else ()
    return (*node.args, *(x.value for x in symbols if isinstance(x, ComputedSymbol)))


def collect_size_definitions(
    roots: Iterable[Expr], min_serial_number: int = 0
) -> tuple[SizeDefinition, ...]:
    """Return the definitions of the computed symbols that `roots` use, in order of creation.

    Calls and symbols created before `min_serial_number` belong to an enclosing function.
    """

    def is_local(node: Expr) -> bool:
        return isinstance(node, Call) and node.serial_number >= min_serial_number

    nodes = list_postorder(roots, lambda node: list_dependencies(node) if is_local(node) else ())
    symbols = {
        symbol.serial_number: symbol
        for node in nodes
        if isinstance(node, Call) and is_local(node)
        for symbol in node.symbols
        if isinstance(symbol, ComputedSymbol) and symbol.serial_number >= min_serial_number
    }
    return tuple(
        SizeDefinition(x, x.value, x.description, x.fix) for _, x in sorted(symbols.items())
    )


def var(name: str, shape: Sequence[Size], dtype: str = "float32") -> Var:
    """Create an input variable with `name`, `shape` and `dtype`. An extent may be a `Dim`."""
    return Var(name, TensorType(tuple(shape), dtype))


def const(value: ArrayLike, dtype: str | None = None) -> Constant:
    """Create a constant from `value`. Python floats become float32 unless `dtype` is set."""
    if dtype in INTEGERS and not isinstance(value, np.ndarray):
        lowest, highest = get_limits(dtype)
        for element in np.asarray(value, object).flat:
            if not lowest <= element <= highest:
                raise UserError(
                    f"{dtype} cannot represent {element}: the range is {lowest} to {highest}, so "
                    "use a wider dtype"
                )
    array = np.asarray(value, dtype)
    if dtype is None and array.dtype == np.float64 and not hasattr(value, "dtype"):
        array = array.astype(np.float32)
    return Constant(array.astype(array.dtype.newbyteorder("="), copy=False))


def list_postorder[Node](
    roots: Iterable[Node], children: Callable[[Node], Sequence[Node]]
) -> list[Node]:
    """Return the nodes reachable from `roots` through `children`, in postorder."""
    return list(traversal.iterate_postorder(roots, children))


def list_nodes(roots: Iterable[Expr]) -> list[Expr]:
    """Return the expressions reachable from `roots`, operands first."""
    return list_postorder(roots, lambda node: node.args)


def find_consumers(order: Iterable[Expr]) -> defaultdict[Expr, list[Call]]:
    """Map each node to the distinct calls in `order` that consume it."""
    consumers: defaultdict[Expr, list[Call]] = defaultdict(list)
    for node in order:
        if isinstance(node, Call):
            for arg in dict.fromkeys(node.args):
                consumers[arg].append(node)
    return consumers


def replace_args(call: Call, args: Iterable[Expr]) -> Call:
    """Return `call` with the operands `args`, or `call` itself if they are unchanged."""
    operands = tuple(args)
    return call if operands == call.args else Call(call.op, operands, call.sources)


def substitute_nodes(roots: Sequence[Expr], replacements: Mapping[Expr, Expr]) -> tuple[Expr, ...]:
    """Return `roots` with each key of `replacements` replaced by its value."""
    rewritten = dict(replacements)
    for node in list_postorder(roots, lambda node: () if node in replacements else node.args):
        if isinstance(node, Call) and node not in rewritten:
            rewritten[node] = replace_args(node, (rewritten.get(arg, arg) for arg in node.args))
    return tuple(rewritten.get(root, root) for root in roots)


def list_functions(function: Function) -> list[Function]:
    """Return `function`, followed by the bodies that it runs at any depth."""
    calls = (node for node in list_nodes(function.roots) if isinstance(node, Call))
    bodies = (body for call in calls for body in call.op.bodies)
    return [function, *(nested for body in bodies for nested in list_functions(body))]


def tag_sources(roots: Sequence[Expr], sources: Sequence[str]) -> tuple[Expr, ...]:
    """Set `sources` on each untagged call of `roots`, stopping at tagged calls. Return `roots`.

    The calls keep their identity, because computed symbols refer to them. Only reports read tags.
    """

    def is_untagged(node: Expr) -> bool:
        return isinstance(node, Call) and not node.sources

    for node in list_postorder(roots, lambda x: list_dependencies(x) if is_untagged(x) else ()):
        if is_untagged(node):
            object.__setattr__(node, "sources", tuple(sources))
    return tuple(roots)
