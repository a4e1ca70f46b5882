"""The steps of a kernel program: kernels, and the tree of control flow around them."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

from relay_like.backend.program.kernel import Buffer, Kernel, Location
from tir import Size, sizes
from tir.ir.layout import Shape
from tir.ir.sizes import Symbol


@dataclass(frozen=True, eq=False)
class SizeLoad:
    """Defines `symbol` as the int64 at `source`. `description` and `fix` form the range error."""

    symbol: Symbol
    source: Location
    description: str
    fix: str


@dataclass(frozen=True, eq=False)
class SizeCheck:
    """Fails with `message`, formatted with `values`, if a size of `condition` is below 1."""

    condition: Shape
    message: str
    values: Shape


@dataclass(frozen=True, eq=False)
class Overwrite:
    """Declares that the next kernel writes `region` again. No access may move across this step."""

    region: Location


@dataclass(frozen=True, eq=False)
class Branch:
    predicate: Location
    then_steps: tuple[Step, ...]
    else_steps: tuple[Step, ...]


@dataclass(frozen=True, eq=False)
class Loop:
    """Runs `steps` while `index` is below `trip_count` and `predicate` is true, if they are set."""

    index: Symbol
    trip_count: Size | None
    predicate: Location | None
    steps: tuple[Step, ...]


type Step = Kernel | SizeLoad | SizeCheck | Overwrite | Branch | Loop


def get_blocks(step: Step) -> tuple[tuple[Step, ...], ...]:
    """Return the sequences of steps that are nested directly in `step`."""
    if isinstance(step, Branch):
        return step.then_steps, step.else_steps
    return (step.steps,) if isinstance(step, Loop) else ()


def walk_steps(steps: Iterable[Step]) -> Iterator[Step]:
    """Yield each of `steps`, followed by the steps nested in it."""
    for step in steps:
        yield step
        for block in get_blocks(step):
            yield from walk_steps(block)


def list_kernels(steps: Iterable[Step]) -> tuple[Kernel, ...]:
    return tuple(step for step in walk_steps(steps) if isinstance(step, Kernel))


def count_executions(steps: Iterable[Step], factor: Size = 1) -> Iterator[Size]:
    """Yield how often each of `list_kernels(steps)` runs if its branches are taken.

    The count of a loop that can exit early is an estimate: an expression of its index.
    """
    for step in steps:
        if isinstance(step, Kernel):
            yield factor
        iteration_count: Size = 1
        if isinstance(step, Loop):
            iteration_count = step.index.size + 1
            if step.trip_count is not None:
                limit = sizes.maximum(step.trip_count, 0)
                iteration_count = sizes.minimum(iteration_count, limit) if step.predicate else limit
        for block in get_blocks(step):
            yield from count_executions(block, factor * iteration_count)


def get_accesses(step: Step) -> tuple[Location, ...]:
    """Return the locations that `step` reads or writes, excluding those of its nested steps."""
    match step:
        case Kernel():
            return step.arguments
        case SizeLoad():
            return (step.source,)
        case Branch(predicate=Location() as predicate) | Loop(predicate=Location() as predicate):
            return (predicate,)
    return ()


def list_accessed_buffers(steps: Iterable[Step]) -> list[Buffer]:
    """Return the buffer of each access by `steps` and their nested steps, with repetitions."""
    return [x.buffer for step in walk_steps(steps) for x in get_accesses(step)]


def rewrite_steps(
    steps: Iterable[Step], rewrite: Callable[[Step], Step | None]
) -> tuple[Step, ...]:
    """Apply `rewrite` to every step, nested steps first. It returns None to delete a step."""

    def rewrite_step(step: Step) -> Step | None:
        blocks = [rewrite_steps(block, rewrite) for block in get_blocks(step)]
        if isinstance(step, Branch):
            step = Branch(step.predicate, *blocks)
        elif isinstance(step, Loop):
            step = replace(step, steps=blocks[0])
        return rewrite(step)

    return tuple(filter(None, map(rewrite_step, steps)))


def map_locations(step: Step, transform: Callable[[Location], Location]) -> Step:
    """Return `step` with `transform` applied to its locations, but not to its nested steps."""
    match step:
        case Kernel():
            inputs, outputs = (tuple(map(transform, x)) for x in (step.inputs, step.outputs))
            return replace(step, inputs=inputs, outputs=outputs)
        case SizeLoad():
            return replace(step, source=transform(step.source))
        case Overwrite():
            return Overwrite(transform(step.region))
        case Branch(predicate=Location() as predicate) | Loop(predicate=Location() as predicate):
            return replace(step, predicate=transform(predicate))
    return step


def list_segments(steps: Sequence[Step]) -> list[list[Kernel]]:
    """Return the maximal runs of consecutive kernels. A pass may move accesses within a run."""
    segments: list[list[Kernel]] = [[]]
    for step in steps:
        if isinstance(step, Kernel):
            segments[-1].append(step)
        else:
            segments += [*(x for block in get_blocks(step) for x in list_segments(block)), []]
    return list(filter(None, segments))
