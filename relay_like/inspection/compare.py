"""Find the first kernel or pass at which a build diverges from the unscheduled reference."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np

from loopwright_runtime import RANDOM_STATE, Model, UserError
from loopwright_runtime.errors import check_integer
from relay_like.backend.memory import align_size
from relay_like.backend.program.interpreter import Memory
from relay_like.backend.program.ir import Program
from relay_like.backend.program.kernel import Buffer, Kernel
from relay_like.backend.program.specialization import specialize_program
from relay_like.builder import Progress, assemble, ignore_progress
from relay_like.inspection.explain import Explanation
from relay_like.inspection.isolated_kernels import IsolatedKernels
from relay_like.inspection.tolerance import (
    compute_absolute_tolerance,
    compute_max_magnitude,
    get_relative_tolerance,
)
from relay_like.interpreter import Evaluator, evaluate_call, trace_module
from relay_like.ir.expr import Array, Call, Constant, Expr, Module, list_postorder
from relay_like.params import validate_feeds
from relay_like.passes.precision.quantized_values import is_quantized
from relay_like.shapes import bind_symbols
from tir.ir.sizes import Bindings
from tir.linker.library import Library
from tir.linker.program import Address, TensorType, find_calls

Feeds = Mapping[str, Array]

UNSHARED_ENTRY_NAME = "unshared"
# The relative error allowed for a pass that rounds a whole network to 8 or 16 bits.
REDUCED_PRECISION_TOLERANCE = 0.1
_QUANTILE_COUNT = 33  # Quantiles summarize a tensor independently of its layout.


@dataclass(frozen=True)
class Difference:
    """The element with the largest `error`, relative to the largest expected magnitude.

    If the shapes differ, `error` is infinite, and `got` and `expected` are the element counts.
    """

    error: float
    differs: bool
    at: tuple[int, ...] = ()
    got: float = 0.0
    expected: float = 0.0

    @staticmethod
    def from_arrays(actual: Array, expected: Array, relative_tolerance: float) -> Difference:
        if actual.shape != expected.shape:
            return Difference(np.inf, True, (), actual.size, expected.size)
        is_equal = (actual == expected) | ((actual != actual) & (expected != expected))
        if is_equal.all():
            return Difference(0.0, False)
        with np.errstate(all="ignore"):
            reference, scale = expected.astype(np.float64), compute_max_magnitude(expected) or 1.0
            distances = np.abs(actual.astype(np.float64) - reference)
            errors = distances / np.maximum(
                np.abs(reference), scale
            )  # Scale a huge value by itself.
            errors = np.where(is_equal, -1, np.where(np.isnan(errors), np.inf, errors))
        index = tuple(map(int, np.unravel_index(errors.argmax(), errors.shape)))
        tolerance = compute_absolute_tolerance(expected, relative_tolerance) / scale
        error = float(errors[index])
        differs = not tolerance or error > tolerance
        return Difference(error, differs, index, float(actual[index]), float(expected[index]))


@dataclass(frozen=True)
class Fault:
    """The cause of a mismatch.

    `kind` is "kernel", "pass" or "memory". `name` is the kernel's index or the pass's name.
    """

    kind: str
    name: str
    sources: tuple[str, ...]
    difference: Difference


@dataclass(frozen=True)
class Comparison:
    """The difference of each kernel and each output from its reference, and the first fault.

    `outputs` includes the next value of each state. `skipped_kernels` lists the indices of the
    kernels that were not checked, because their branch or loop did not run or they were empty.
    """

    kernels: tuple[Difference, ...]
    outputs: Mapping[str, Difference]
    fault: Fault | None
    skipped_kernels: tuple[int, ...] = ()


def compare(
    explanation: Explanation,
    feeds: Feeds,
    *,
    relative_tolerance: float | None = None,
    seed: int = 0,
    load: Callable[[Library, int], Model] = Library.load,
    progress: Progress = ignore_progress,
) -> Comparison:
    """Compile `explanation`, run it on `feeds`, and compare each kernel with its reference.

    Each kernel's reference is computed from the kernel's actual inputs, so errors do not propagate.
    `relative_tolerance` is the allowed error; its default depends on each kernel's dtypes.
    A model with state is checked in its second run on `feeds`, if it can run twice.
    """
    program = explanation.build_plan.program
    options, source = explanation.options, explanation.source
    validate_feeds(program.mod, feeds)
    run = _Run(
        feeds, _compute_second_state(source, feeds), check_integer("seed", seed, 0, 2**64 - 1)
    )
    library = assemble(program, explanation.build_plan.choices, options, progress)
    is_sequence = not program.states and all(isinstance(x, Kernel) for x in program.steps)
    check_kernels = _check_kernel_sequence if is_sequence else _check_isolated_kernels
    outputs, unshared, differences = check_kernels(
        library, program, run, relative_tolerance, lambda x: load(x, options.threads)
    )
    kernels = {}
    for index, difference in differences:
        kernels[index] = difference
        progress("compare", len(kernels), len(program.kernels))
    progress("reference", 0, 1)
    if relative_tolerance is None and (options.precision != "fp32" or is_quantized(source)):
        relative_tolerance = REDUCED_PRECISION_TOLERANCE
    output_differences = _compare_arrays(outputs, run.evaluate_graph(source), relative_tolerance)
    faults = [
        Fault("kernel", str(index), program.kernels[index].sources, difference)
        for index, difference in sorted(kernels.items())
        if difference.differs
    ]
    arena_difference = _get_largest_difference(
        _compare_arrays(outputs, unshared, relative_tolerance)
    )
    if arena_difference.differs:
        faults.append(Fault("memory", "arena", (), arena_difference))
    fault = faults[0] if faults else None
    if fault is None and _get_largest_difference(output_differences).differs:
        fault = _find_faulty_pass(explanation, run, relative_tolerance)
    states = (x.var.name for x in source.main.states if x.var.name != RANDOM_STATE)
    names = (*source.main.output_names, *(f"{name} (state)" for name in states))
    indices = range(len(program.kernels))
    return Comparison(
        tuple(kernels.get(index, Difference(0.0, False)) for index in indices),
        dict(zip(names, output_differences, strict=True)),
        fault,
        tuple(index for index in indices if index not in kernels),
    )


@dataclass(frozen=True)
class _Run:
    """The inputs of one run, and the state and seed before it."""

    feeds: Feeds
    state: Feeds
    seed: int

    def execute(self, model: Model | Evaluator) -> list[Array]:
        """Return the outputs of `model`, then the next value of each state."""
        model.set_state(self.state)
        model.set_seed(self.seed)
        return [*model.run(self.feeds), *model.get_state().values()]

    def evaluate_graph(self, graph: Module) -> list[Array]:
        return self.execute(Evaluator(graph))


def _compute_second_state(source: Module, feeds: Feeds) -> Feeds:
    """Return the state after a run on `feeds`, since an empty or zero state would hide faults.

    Return the initial state, which is empty, if `feeds` are invalid for a second run.
    """
    if any(state.var.name != RANDOM_STATE for state in source.main.states):
        evaluator = Evaluator(source)
        evaluator.run(feeds)
        state = evaluator.get_state()
        with suppress(UserError):
            evaluator.run(feeds)
            return state
    return {}


# The outputs of a run, those of a run without arena reuse, and the difference of each kernel.
type _KernelCheck = tuple[list[Array], list[Array], Iterable[tuple[int, Difference]]]


def _check_kernel_sequence(
    library: Library,
    program: Program,
    run: _Run,
    relative_tolerance: float | None,
    load: Callable[[Library], Model],
) -> _KernelCheck:
    inputs, bindings = validate_feeds(program.mod, run.feeds), bind_symbols(program.mod, run.feeds)
    program = specialize_program(program, bindings)
    library, offsets = _add_unshared_entry(library, program)
    with load(library) as model:
        outputs = model.run(run.feeds)
        *unshared, arena = model.run(run.feeds, entry=UNSHARED_ENTRY_NAME)
    memory = Memory()
    memory.bind_arrays(program.outputs, unshared)
    memory.bind_arena(arena, offsets)
    differences = _compare_kernels(program, bindings, inputs, memory, relative_tolerance)
    return outputs, unshared, enumerate(differences)


def _check_isolated_kernels(
    library: Library,
    program: Program,
    run: _Run,
    relative_tolerance: float | None,
    load: Callable[[Library], Model],
) -> _KernelCheck:
    state = {**run.state, RANDOM_STATE: np.array([run.seed, 0], np.uint64)}
    isolated = IsolatedKernels(library, program, run.feeds, state)
    with load(isolated.library) as model:
        outputs, results = run.execute(model), isolated.run_kernels(model)
    differences = []
    for index, (_, inputs, expected, _) in isolated.executions.items():
        tolerance = relative_tolerance
        if tolerance is None:
            tolerance = get_relative_tolerance(x.dtype.name for x in (*inputs, *expected))
        difference = _get_largest_difference(_compare_arrays(results[index], expected, tolerance))
        differences.append((index, difference))
    return outputs, outputs, differences


def _add_unshared_entry(library: Library, program: Program) -> tuple[Library, dict[Buffer, int]]:
    """Add an entry point to `library` that returns every temporary in one extra output.

    Return the new library, and the byte offset of each temporary of `program` in that output.
    `program` is static, so the entry point is valid only for the sizes that it was specialized to.
    """
    (main,) = library.entries
    offsets: dict[Buffer, int] = {}
    total, calls = 0, []
    for call_index, call in enumerate(find_calls(main.calls)):
        kernel, args = program.kernels[call.info.get("kernel", call_index)], list(call.args)
        if not kernel.output_size:
            continue
        for index, location in enumerate(kernel.arguments):
            if (buffer := location.buffer).space == "arena":
                if buffer not in offsets:
                    offsets[buffer], total = total, total + align_size(buffer.nbytes)
                offset = offsets[buffer] + location.layout.offset * buffer.itemsize
                args[index] = Address("output", len(main.outputs), offset)
        calls.append(replace(call, args=tuple(args)))
    outputs = [*main.outputs, TensorType("temporaries", (total,), "uint8")]
    entry = replace(main, name=UNSHARED_ENTRY_NAME, outputs=outputs, calls=calls, arena_bytes=0)
    return replace(library, entries=[main, entry]), offsets


def _compare_kernels(
    program: Program,
    bindings: Bindings,
    inputs: Mapping[Expr, Array],
    memory: Memory,
    relative_tolerance: float | None,
) -> Iterator[Difference]:
    """Yield the difference between each kernel's results in `memory` and its graph nodes.

    The reference is the graph rather than the workload, so that lowering is checked too.
    """
    known = dict(inputs)
    for kernel in program.kernels:
        values: dict[Expr, Array] = {}
        for node in list_postorder(kernel.results, lambda node: () if node in known else node.args):
            if node in known or not isinstance(node, Call):
                values[node] = node.value if isinstance(node, Constant) else known[node]
            else:
                values[node] = evaluate_call(node, [values[arg] for arg in node.args], bindings)
        tolerance = (
            get_relative_tolerance(node.dtype for node in values)
            if relative_tolerance is None
            else relative_tolerance
        )
        actual = list(map(memory.get_array, kernel.outputs))
        known.update(zip(kernel.results, actual, strict=True))
        yield _get_largest_difference(
            _compare_arrays(actual, [values[node] for node in kernel.results], tolerance)
        )


def _compare_arrays(
    actual: Sequence[Array], expected: Sequence[Array], relative_tolerance: float | None
) -> list[Difference]:
    return [
        Difference.from_arrays(
            a,
            b,
            get_relative_tolerance([b.dtype.name])
            if relative_tolerance is None
            else relative_tolerance,
        )
        for a, b in zip(actual, expected, strict=True)
    ]


def _get_largest_difference(differences: Sequence[Difference]) -> Difference:
    return max(differences, key=lambda x: (x.differs, x.error), default=Difference(0.0, False))


def _find_faulty_pass(
    explanation: Explanation, run: _Run, relative_tolerance: float | None
) -> Fault | None:
    """Return the first pass that changes the outputs of `run`. Skip unchanged graphs."""
    expected = run.evaluate_graph(explanation.source)
    for (_, before), (name, after) in pairwise(explanation.graphs()):
        if after.main.roots != before.main.roots:
            actual = run.evaluate_graph(after)
            difference = _get_largest_difference(
                _compare_arrays(actual, expected, relative_tolerance)
            )
            if difference.differs:
                sources = _find_first_changed_sources(before, after, run.feeds, relative_tolerance)
                return Fault("pass", name, sources, difference)
            expected = actual
    return None


def _find_first_changed_sources(
    before: Module, after: Module, feeds: Feeds, relative_tolerance: float | None
) -> tuple[str, ...]:
    """Return the sources of the first node in `after` that differs from its nodes in `before`."""

    def compute_quantiles(graph: Module) -> dict[str, tuple[Call, Array]]:
        last: dict[str, tuple[Call, Array]] = {}
        for node, value in trace_module(graph, feeds):
            if isinstance(node, Call) and value.size and not node.is_constant:
                ranks = np.linspace(0, value.size - 1, _QUANTILE_COUNT).astype(int)
                last |= dict.fromkeys(node.sources, (node, np.sort(value, axis=None)[ranks]))
        return last

    old = compute_quantiles(before)
    for node, values in compute_quantiles(after).values():
        earlier = [old[name][1] for name in node.sources if name in old]
        differences = _compare_arrays([values] * len(earlier), earlier, relative_tolerance)
        if differences and all(difference.differs for difference in differences):
            return node.sources
    return ()
