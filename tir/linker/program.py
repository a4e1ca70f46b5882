"""The contents of a library: compiled kernels, and entry points that call them in order."""

from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Literal, NamedTuple

from loopwright_runtime import RANDOM_STATE, Dimension, TensorSpec, UserError
from tir.ir import sizes
from tir.ir.sizes import Bindings, Size, Symbol


@dataclass(frozen=True)
class ObjectCode:
    """An ELF object defining the `lw_kernel` (native/program.h) `symbol`, and its scratch sizes."""

    symbol: str
    code: bytes = field(repr=False)
    shared_bytes: int = 0
    thread_bytes: int = 0


@dataclass(frozen=True)
class Address:
    """A kernel's argument: `offset` bytes into the arena, the weights, or tensor `index`.

    The arena, the weights and states start on a cache line. Inputs and outputs are aligned only for
    their elements. In the space "size", the argument is the value of `offset` itself. For a state
    that is updated in place, "state" and "next_state" are the same buffer.
    """

    space: Literal["input", "output", "arena", "weights", "size", "state", "next_state"]
    index: int = 0
    offset: Size = 0


@dataclass(frozen=True)
class Call:
    """A call of the kernel `symbol`, which is skipped if any size in `condition` is below 1.

    `info` is JSON for the description and run-time errors.
    """

    symbol: str
    args: tuple[Address, ...]
    info: Mapping[str, Any] = field(default_factory=dict)
    condition: tuple[Size, ...] = ()


@dataclass(frozen=True)
class LoadSize:
    """Read the int64 at `address` into `symbol`, which later steps may then use.

    Outside the symbol's range, the run fails with "`description` is V, outside the range MIN to
    MAX: `fix`".
    """

    symbol: Symbol
    address: Address
    description: str
    fix: str = ""


@dataclass(frozen=True)
class Check:
    """Fail the run unless every size in `condition` is at least 1.

    `message` is a format string with one `{}` for each of `values`.
    """

    condition: tuple[Size, ...]
    message: str
    values: tuple[Size, ...] = ()


@dataclass(frozen=True)
class Branch:
    """Run `then_steps` if the byte at `predicate` is nonzero, and otherwise `else_steps`.

    A symbol that either sequence defines is valid only in that sequence.
    """

    predicate: Address
    then_steps: Sequence[Step]
    else_steps: Sequence[Step]


@dataclass(frozen=True)
class Loop:
    """Run `steps` while `index` is below `trip_count` and the byte at `predicate` is nonzero.

    `index` starts at 0, and `predicate` may depend on it. An iteration whose index would exceed
    `index.max` fails the run with an error that names `description` and `fix`. After the loop,
    `count` is the number of iterations. A symbol that `steps` define is valid only in the loop.
    """

    index: Symbol
    trip_count: Size | None
    predicate: Address | None
    steps: Sequence[Step]
    count: Symbol | None = None
    description: str = ""
    fix: str = ""


@dataclass(frozen=True)
class Checkpoint:
    """Save a region of a state that the next steps overwrite. A run that fails restores it.

    A checkpoint must not be inside a `Loop`.
    """

    address: Address
    shape: tuple[Size, ...]
    byte_strides: tuple[Size, ...]
    itemsize: int


type Step = Call | LoadSize | Check | Branch | Loop | Checkpoint


@dataclass(frozen=True)
class StateTensor:
    """A tensor that a context keeps between runs, with the dense strides of `storage_shape`.

    An axis of `shape` is an int or a symbol. A symbol that no input determines starts at its
    minimum, and takes the same axis of `next_shape` after each successful run. Unless
    `is_in_place`, the next value is written to a second buffer, and the buffers then swap.
    `initial_offset` locates the dense initial value in the weights, or is None for zeros. That
    value is broadcast along each axis that an input determines.
    """

    name: str
    shape: tuple[Size, ...]
    dtype: str
    next_shape: tuple[Size, ...]
    storage_shape: tuple[int, ...]
    is_in_place: bool
    initial_offset: int | None = None


@dataclass(frozen=True)
class TensorType:
    """An input or output tensor whose shape may be symbolic."""

    name: str
    shape: tuple[Size, ...]
    dtype: str


class SymbolSource(NamedTuple):
    """The input axis that determines a symbol: its size is `scale * symbol + offset`."""

    name: str
    input_index: int
    axis: int
    scale: int
    offset: int


@dataclass(frozen=True)
class EntryPoint:
    """An entry point; "main" runs the model.

    Each has a separate, zero-initialized arena. `arena_bytes` covers all sizes in range. Only
    "main" may have `states`.
    """

    name: str
    inputs: Sequence[TensorType | TensorSpec]
    outputs: Sequence[TensorType | TensorSpec]
    calls: Sequence[Step]
    arena_bytes: int = 0
    states: Sequence[StateTensor] = ()

    @cached_property
    def symbols(self) -> Mapping[Symbol, SymbolSource]:
        """The symbols that the input shapes determine. Inputs only repeat the size of a state."""
        return {
            symbol: source
            for symbol, source in find_symbol_sources(self.inputs).items()
            if self.state_symbols.get(symbol, symbol.size) == symbol.size
        }

    @cached_property
    def state_symbols(self) -> Mapping[Symbol, Size]:
        """The symbols in the shapes of `states`, each with its value after a run."""
        next_values: dict[Symbol, Size] = {}
        for state in self.states:
            for size, next_size in zip(get_shape(state), state.next_shape, strict=True):
                for symbol in sizes.find_symbols([size]):
                    next_values.setdefault(symbol, sizes.to_size(next_size))
        return next_values

    @cached_property
    def symbol_names(self) -> Mapping[Symbol, str]:
        """The name of each symbol that an input, a state or a step defines."""
        names = {symbol: source.name for symbol, source in self.symbols.items()}
        defaults = [
            (symbol, f"{state.name}_axis{axis}")
            for state in self.states
            for axis, size in enumerate(get_shape(state))
            for symbol in sizes.find_symbols([size])
        ]
        defined = (x for step in walk_steps(self.calls) for x in get_defined_symbols(step))
        defaults += [(symbol, f"size{index}") for index, symbol in enumerate(defined)]
        for symbol, default in defaults:
            names.setdefault(symbol, default if symbol.is_anonymous else symbol.name)
        return names

    @cached_property
    def bounded_outputs(self) -> tuple[int, ...]:
        """The indices of the outputs whose shapes depend on the data or the state."""
        return tuple(
            index
            for index, tensor in enumerate(self.outputs)
            if not self.symbols.keys() >= set(sizes.find_symbols(get_shape(tensor)))
        )

    @property
    def has_random_state(self) -> bool:
        return any(state.name == RANDOM_STATE for state in self.states)

    @cached_property
    def state_specs(self) -> tuple[TensorSpec, ...]:
        """The states that a caller can read and write."""
        return tuple(self._make_spec(x) for x in self.states if x.name != RANDOM_STATE)

    @cached_property
    def input_specs(self) -> tuple[TensorSpec, ...]:
        """The inputs. Their typical shapes are valid for the initial state."""
        initial = {x: x.min for x in self.state_symbols if x not in self.symbols}
        return tuple(self._make_spec(tensor, initial) for tensor in self.inputs)

    @cached_property
    def output_specs(self) -> tuple[TensorSpec, ...]:
        return tuple(map(self._make_spec, self.outputs))

    def format_size(self, size: Size) -> str:
        """Return `size` as text, with each anonymous symbol named after its input axis."""
        return sizes.format_size(size, lambda symbol: self.symbol_names[symbol])

    def check_symbols(self) -> None:
        """Raise UserError if a size has a symbol that no input, state or step determines."""
        used = [size for tensor in (*self.inputs, *self.outputs) for size in get_shape(tensor)]
        defined: set[Symbol] = set()
        for step in walk_steps(self.calls):
            used += [address.offset for address in get_addresses(step)]
            used += step.condition if isinstance(step, Call | Check) else ()
            defined.update(get_defined_symbols(step))
        symbols = [*sizes.find_symbols(used), *self.state_symbols]
        check_symbols_determined([x for x in symbols if x not in defined], self.symbol_names)

    def _make_spec(
        self, tensor: TensorType | TensorSpec | StateTensor, typical: Bindings | None = None
    ) -> TensorSpec:
        shape = tuple(
            Dimension(
                self.format_size(size),
                max(sizes.get_min(size), 0),
                sizes.get_max(size),
                sizes.get_typical(sizes.substitute_symbols(size, typical) if typical else size),
            )
            if isinstance(size, sizes.SymbolicSize)
            else size
            for size in get_shape(tensor)
        )
        return TensorSpec(tensor.name, shape, tensor.dtype)


def walk_steps(steps: Sequence[Step]) -> Iterator[Step]:
    """Yield `steps` and the steps nested in them, in program order."""
    for step in steps:
        yield step
        if isinstance(step, Branch):
            yield from walk_steps([*step.then_steps, *step.else_steps])
        elif isinstance(step, Loop):
            yield from walk_steps(step.steps)


def find_calls(steps: Sequence[Step]) -> list[Call]:
    """Return the calls in `steps` and in their branches and loops, in program order."""
    return [step for step in walk_steps(steps) if isinstance(step, Call)]


def map_calls(steps: Sequence[Step], transform: Callable[[Call], Call]) -> list[Step]:
    """Return `steps` with `transform` applied to each call, in program order."""

    def map_step(step: Step) -> Step:
        match step:
            case Call():
                return transform(step)
            case Branch(predicate, then_steps, else_steps):
                return Branch(
                    predicate, *(map_calls(x, transform) for x in (then_steps, else_steps))
                )
            case Loop():
                return replace(step, steps=map_calls(step.steps, transform))
        return step

    return list(map(map_step, steps))


def get_addresses(step: Step) -> tuple[Address, ...]:
    """Return the addresses of `step` itself, without those of its nested steps."""
    match step:
        case Call(args=args):
            return args
        case LoadSize(address=address) | Checkpoint(address=address):
            return (address,)
        case Branch(predicate=predicate) | Loop(predicate=Address() as predicate):
            return (predicate,)
    return ()


def get_defined_symbols(step: Step) -> tuple[Symbol, ...]:
    """Return the symbols that `step` itself defines."""
    if isinstance(step, Loop):
        return (step.index,) if step.count is None else (step.index, step.count)
    return (step.symbol,) if isinstance(step, LoadSize) else ()


def get_shape(tensor: TensorType | TensorSpec | StateTensor) -> tuple[Size, ...]:
    """Return the shape of `tensor` in normal form. A `TensorSpec` must be static."""
    return tuple(map(sizes.to_size, tensor.shape))


def find_symbol_sources(inputs: Sequence[TensorType | TensorSpec]) -> dict[Symbol, SymbolSource]:
    """Return each symbol that an axis of `inputs` determines, with the first such axis."""
    sources: dict[Symbol, SymbolSource] = {}
    for input_index, tensor in enumerate(inputs):
        for axis, size in enumerate(get_shape(tensor)):
            match sizes.split_linear_size(size):
                case (symbol, scale, offset) if symbol not in sources:
                    name = f"{tensor.name}_axis{axis}" if symbol.is_anonymous else symbol.name
                    sources[symbol] = SymbolSource(name, input_index, axis, scale, offset)
    return sources


def check_symbols_determined(symbols: Sequence[Symbol], sources: Container[Symbol]) -> None:
    """Raise UserError unless each of `symbols` is in `sources` and has a distinct name."""
    first_by_name: dict[str, Symbol] = {}
    for symbol in symbols:
        if (first := first_by_name.setdefault(symbol.name, symbol)) != symbol:
            raise UserError(
                f"two dimensions named {symbol.name!r} differ in min, max or typical, "
                f"{(first.min, first.max, first.typical)} and "
                f"{(symbol.min, symbol.max, symbol.typical)}: use one Dim for both, or two names"
            )
    sizes.check_symbols_solvable(symbols, sources)
