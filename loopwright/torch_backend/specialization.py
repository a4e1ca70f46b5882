"""One trace of a graph, compiled for fixed input shapes or for ranges of them."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import compress
from typing import Any

import sympy
import torch
from torch import Tensor
from torch.export import ExportedProgram
from torch.fx import GraphModule
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols
from torch.fx.node import map_arg

from loopwright.torch_backend import mutations
from loopwright.torch_backend.native import NativeProgram, Settings
from loopwright.torch_backend.partition import (
    Run,
    find_unsupported_nodes,
    make_fallback,
    partition_program,
)
from loopwright.torch_backend.ranges import Slot
from loopwright.torch_backend.results import ResultLayouts
from loopwright.torch_backend.signature import Signature
from loopwright_runtime import UserError
from relay_like.frontend.pytorch.export import decompose_program, export_module
from relay_like.frontend.pytorch.guards import (
    Shapes,
    collect_guards,
    get_input_examples,
    narrow_ranges,
    tie_dimensions,
)
from tir.ir.sizes import MAX_DIMENSION, Symbol

CompilePartition = Callable[[GraphModule, frozenset[int]], Run]


class Specialization:
    """`graph`, traced with `args`. The slots in `symbols` may vary, and all other sizes are fixed.

    `weights` holds the indices of the arguments to compile as constants, and `is_varying` is false
    for those whose types the caller keeps fixed. If there are unsupported operators,
    `compile_partition` compiles the subgraphs between them. If `compile_partition` is None,
    unsupported operators are an error.
    """

    def __init__(
        self,
        graph: GraphModule,
        args: Sequence[Any],
        symbols: Mapping[Slot, Symbol],
        weights: frozenset[int],
        is_varying: Sequence[bool],
        settings: Settings,
        compile_partition: CompilePartition | None,
    ) -> None:
        self._bound = bound = _BoundGraph(graph, args, symbols, is_varying).eval()
        tensors = bound.select_tensors(*args)
        _check_supported(graph, tensors)
        # Strides determine whether `reshape` and `contiguous` return an alias or a copy.
        examples = tuple(torch.empty_strided(x.shape, x.stride(), dtype=x.dtype) for x in tensors)
        dynamic_axes = [list(axes) for axes in bound.tensor_symbols]
        with torch.no_grad():
            traced = export_module(bound, (examples, {}), dynamic_axes)
            program = decompose_program(traced)
        self._mutated = mutated = mutations.find_mutated_inputs(traced, program, tensors)
        weights = frozenset(n for n, index in enumerate(bound.positions) if index in weights)
        weights -= set(mutated)
        self._program: NativeProgram | Run
        if compile_partition and find_unsupported_nodes(program.graph):
            _check_static_results(program)
            shapes = bound.declare_shapes(program, examples, is_bounded=False)
            self._signature = Signature(program, shapes)
            self._program = partition_program(program, weights, compile_partition)
        else:
            shapes = bound.declare_shapes(program, examples, is_bounded=True)
            guards = [guard for guard in collect_guards(program) if not isinstance(guard, sympy.Ne)]
            shapes = narrow_ranges(program, shapes, guards)
            self._signature = Signature(program, shapes)
            self._program = NativeProgram(
                program, shapes, bound.forward, weights, mutated, settings
            )
        self._results = self._record_layouts(tensors)
        match = self._signature.match_inputs(tensors)
        if match is None:
            raise UserError(
                "the guards of the traced graph exclude the sizes that it was traced at"
            )
        if symbols:
            results: Any = map_arg(traced.graph.output_node().args[0], lambda x: x.meta["val"])
            self._results.generalize_layouts(results, self._signature.translator, match[0])

    def compile_library(self, args: Sequence[Any]) -> None:
        """Build the library immediately, so that a failure raises instead of causing a fallback."""
        if isinstance(self._program, NativeProgram):
            self._program.compile_model(self._bound.select_tensors(*args))

    def bind_arguments(self, args: Sequence[Any]) -> Run | None:
        """Return a function for arguments with the sizes of `args`, or None on a mismatch."""
        if not self._bound.matches_arguments(args):
            return None
        select_tensors, program = self._bound.select_tensors, self._program
        tensors = select_tensors(*args)
        if (match := self._signature.match_inputs(tensors)) is None:
            return None
        evaluate, inexact_inputs = match
        if any(map(self._results.is_input_aliased, inexact_inputs)):
            results = self._record_layouts(tensors)
        else:
            results = self._results.specialize_layouts(evaluate)
        if isinstance(program, NativeProgram):
            shapes = {x: tuple(map(evaluate, x)) for x in set(program.output_shapes)}
            output_shapes = [shapes[shape] for shape in program.output_shapes]
            run = partial(program.run, results, output_shapes)
        else:
            run = partial(self._run_partitions, program, results)
        if not self._mutated:
            return lambda *args: run(*select_tensors(*args))
        detector = mutations.AliasDetector(tensors, self._mutated)
        run_eagerly = make_fallback(self._bound.forward, mutations.ALIASING_REASON)

        def run_unless_aliased(*args: Any) -> Any:
            tensors = select_tensors(*args)
            return (run_eagerly if detector.has_aliases(tensors) else run)(*tensors)

        return run_unless_aliased

    def _run_partitions(self, program: Run, results: ResultLayouts, *tensors: Tensor) -> Any:
        outputs, count = program(*tensors), len(self._mutated)
        values = results.apply_layouts(tensors, outputs[count:], are_new=False)
        mutations.write_values([tensors[index] for index in self._mutated], outputs[:count])
        return values

    def _record_layouts(self, tensors: Sequence[Tensor]) -> ResultLayouts:
        mutated = [tensors[index] for index in self._mutated]
        with torch.random.fork_rng(devices=[]), mutations.restore_values(mutated):
            return ResultLayouts(self._bound.forward, tensors)


class _BoundGraph(torch.nn.Module):
    """A graph as a function of tensors, with its other arguments bound.

    A symbolic int argument is read from the shape of a tensor. If no tensor argument has that
    symbol in its shape, an empty tensor with such a shape is appended.
    """

    def __init__(
        self,
        graph: GraphModule,
        args: Sequence[Any],
        symbols: Mapping[Slot, Symbol],
        is_varying: Sequence[bool],
    ) -> None:
        super().__init__()
        self.run, self.symbols, self.is_varying = graph.forward, symbols, is_varying
        self.is_tensor = [isinstance(arg, Tensor) for arg in args]
        self.positions = list(compress(range(len(args)), self.is_tensor))
        self.fixed = [None if isinstance(arg, Tensor) else arg for arg in args]
        self.kinds = self._describe_arguments(args)
        self.tensor_symbols: list[dict[int, Symbol]] = [{} for _ in self.positions]  # by axis
        self.sources: dict[Symbol, Slot] = {}  # These index the tensors, not the arguments.
        self.carried_arguments: list[int] = []
        for (index, axis), symbol in sorted(symbols.items(), key=lambda item: item[0].axis is None):
            if axis is not None:
                self.tensor_symbols[self.positions.index(index)][axis] = symbol
                self.sources.setdefault(symbol, Slot(self.positions.index(index), axis))
            elif symbol not in self.sources:
                self.sources[symbol] = Slot(len(self.tensor_symbols), 0)
                self.tensor_symbols.append({0: symbol})
                self.carried_arguments.append(index)

    def _describe_arguments(self, args: Sequence[Any]) -> list[object]:
        return [
            (arg.dtype, arg.is_cpu, arg.layout, arg.is_nested, arg.ndim)
            if isinstance(arg, Tensor)
            else (type(arg) if (index, None) in self.symbols else repr(arg))
            for index, arg in compress(enumerate(args), self.is_varying)
        ]

    def matches_arguments(self, args: Sequence[Any]) -> bool:
        """Return whether `args` have the bound values and types, and one value for each symbol."""
        values: dict[str, int] = {}
        return self._describe_arguments(args) == self.kinds and all(
            0 <= (value := slot.get_value(args)) == values.setdefault(symbol.name, value)
            for slot, symbol in self.symbols.items()
        )

    def select_tensors(self, *args: Any) -> tuple[Tensor, ...]:
        carriers = (torch.empty(args[index], 0, device="cpu") for index in self.carried_arguments)
        return (*compress(args, self.is_tensor), *carriers)

    def declare_shapes(
        self, program: ExportedProgram, examples: Sequence[Tensor], is_bounded: bool
    ) -> Shapes:
        """Return the input shapes of `program`, which is this graph traced with `examples`."""
        shapes = {}
        inputs = zip(get_input_examples(program), examples, self.tensor_symbols, strict=True)
        for name, example, symbols in inputs:
            if not is_bounded:  # The partitions have their own bounds.
                symbols = {axis: replace(x, max=MAX_DIMENSION) for axis, x in symbols.items()}
            shapes[name] = tuple(
                symbols[axis].size if axis in symbols else size
                for axis, size in enumerate(example.shape)
            )
        return tie_dimensions(program, shapes)

    def forward(self, *tensors: Tensor) -> Any:
        args = list(self.fixed)
        for index, tensor in zip(self.positions, tensors, strict=False):
            args[index] = tensor
        for slot, symbol in self.symbols.items():
            value = self.sources[symbol].get_value(tensors)
            if slot.axis is None:
                args[slot.argument] = value
            elif slot.get_value(args) != value:  # The comparison makes the tracer unify the two.
                raise UserError(f"argument {slot.argument} does not have the size {value}")
        return self.run(*args)


def _check_supported(graph: GraphModule, tensors: Sequence[Tensor]) -> None:
    if torch.is_autocast_enabled("cpu"):
        raise UserError("CPU autocast is enabled")
    for tensor in tensors:
        is_ordinary = type(tensor) in (torch.Tensor, torch.nn.Parameter) and not tensor.is_nested
        if not (is_ordinary and tensor.is_cpu and tensor.layout is torch.strided):
            raise UserError("an input is not a dense CPU torch.Tensor or Parameter")
    if any("as_strided" in str(node.target) for node in graph.graph.nodes):
        raise UserError("as_strided depends on the memory layout, which compilation changes")
    for node in graph.graph.find_nodes(op="call_module"):
        if graph.get_submodule(str(node.target)).state_dict():
            raise UserError(f"Dynamo did not trace {node.target}, so its weights cannot be checked")


def _check_static_results(program: ExportedProgram) -> None:
    for node in program.graph.output_node().all_input_nodes:
        value = node.meta.get("val")
        if isinstance(value, Tensor) and free_unbacked_symbols(value):
            raise UserError("the size or offset of a result depends on the data")
