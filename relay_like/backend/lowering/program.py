"""Lower a graph to a program: steps in execution order, with a location for each argument."""

from collections import Counter, deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import schedules
import tir
from relay_like.backend.analysis.density import estimate_densities
from relay_like.backend.analysis.integer_sums import count_sum_bits
from relay_like.backend.analysis.sensitivity import find_winograd_rejections
from relay_like.backend.fusion.attention import fuse_attention
from relay_like.backend.fusion.groups import Group, fuse_operators
from relay_like.backend.lowering.states import allocate_state
from relay_like.backend.lowering.storage import (
    assign_destinations,
    compute_concat_regions,
    make_constant_location,
)
from relay_like.backend.lowering.workloads import make_copy_kernel, make_group_kernel
from relay_like.backend.program.ir import FusionRejection, Program
from relay_like.backend.program.kernel import Kernel, Location
from relay_like.backend.program.steps import (
    Branch,
    Loop,
    Overwrite,
    SizeCheck,
    SizeLoad,
    Step,
    list_accessed_buffers,
)
from relay_like.ir.expr import (
    Call,
    Constant,
    Expr,
    Function,
    Module,
    SizeDefinition,
    find_consumers,
    list_nodes,
)
from relay_like.ops.control.bodies import ControlOp, Projection, project_results
from relay_like.ops.control.loops import While
from relay_like.ops.control.run_time_sizes import Enlarge, Require, UpdateSlice
from relay_like.ops.generators import SizeTensor
from relay_like.ops.movement import Concat
from relay_like.ops.nn import Conv, Windowed
from relay_like.ops.views import View
from relay_like.patterns import match_op
from relay_like.shapes import find_module_symbols
from schedules.layout_costs import MAX_PLANAR_CHANNELS
from tir.ir.layout import Layout
from tir.ir.sizes import Symbol

MAX_COPIES_PER_KERNEL = 16


def lower_to_program(
    mod: Module, densities: Mapping[Expr, float], disabled: frozenset[str] = frozenset()
) -> Program:
    """Fuse and lower the optimized graph `mod`. `densities` maps nodes to nonzero fractions."""
    main = mod.main
    inputs = [Location.for_node(x, "input", index) for index, x in enumerate(main.params)]
    outputs = [Location.for_node(x, "output", index) for index, x in enumerate(main.outputs)]
    states = tuple(
        allocate_state(state, index, "write_in_place" not in disabled)
        for index, state in enumerate(main.states)
    )
    arguments, results = list(inputs), []
    for state, storage in zip(main.states, states, strict=True):
        arguments.append(storage.make_location(storage.buffer, state.var.shape))
        next_value = state.next_value
        results.append((next_value, storage.make_location(storage.next_buffer, next_value.shape)))
    is_single_sample = all(param.shape[:1] in ((), (1,)) for param in main.params)
    scope = _Scope(disabled, is_single_sample, frozenset(find_module_symbols(mod)), (), [])
    builder = _FunctionBuilder(mod, arguments, scope, densities)
    steps = builder.lower_function([*results, *zip(main.outputs, outputs, strict=True)])
    input_buffers, output_buffers = (tuple(x.buffer for x in xs) for xs in (inputs, outputs))
    program = Program(mod, input_buffers, output_buffers, steps, (), states)
    inlined = _find_inlined_size_tensors(program)
    program = program.replace_kernels({k: None for k in program.kernels if k.results[0] in inlined})
    return replace(program, refusals=tuple(x for x in scope.rejections if x.call not in inlined))


def _find_inlined_size_tensors(program: Program) -> set[Expr]:
    """Return the size tensors that no step reads, because every consumer inlines them."""
    access_counts = Counter(list_accessed_buffers(program.steps))
    size_kernels = [kernel for kernel in program.kernels if match_op(kernel.results[0], SizeTensor)]
    stored = {
        kernel.results[0]
        for kernel in size_kernels
        for x in kernel.outputs
        if x.buffer.space != "arena" or access_counts[x.buffer] > 1 or kernel.is_copy
    }
    return {kernel.results[0] for kernel in size_kernels} - stored


def _find_defined_part(node: Expr, destination: Location) -> tuple[Expr, Location]:
    """Return the node to copy, and its location, in order to store `node` at `destination`."""
    if not match_op(node, Enlarge):
        return node, destination
    (x,) = node.args
    return x, destination.with_layout(destination.layout.slice([0] * x.ndim, [1] * x.ndim, x.shape))


def _get_source_names(node: Expr) -> tuple[str, ...]:
    return node.sources if isinstance(node, Call) else ()


@dataclass(frozen=True)
class _Scope:
    """What a function inherits: the build's settings, the defined `symbols`, and default `sources`.

    All functions append their rejected fusions to `rejections`.
    """

    disabled: frozenset[str]
    is_single_sample: bool
    symbols: frozenset[Symbol]
    sources: tuple[str, ...]
    rejections: list[FusionRejection]


class _FunctionBuilder:
    """Lowers the main function of `mod`, whose variables are stored at `arguments`."""

    def __init__(
        self,
        mod: Module,
        arguments: Sequence[Location],
        scope: _Scope,
        densities: Mapping[Expr, float],
    ) -> None:
        self.mod, self.scope, self.densities = mod, scope, densities
        self.steps: list[Step] = []
        self.locations: dict[Expr, Location] = dict(zip(mod.main.variables, arguments, strict=True))
        # The locations that still contain a node after it, or its base tensor, was relocated.
        self.previous_locations: dict[Expr, list[Location]] = {}
        self.winograd_rejections = find_winograd_rejections(mod)
        self.groups: dict[Expr, Group] = {}
        self.destinations: dict[Expr, Location] = {}

    def lower_function(self, results: Sequence[tuple[Expr, Location]]) -> tuple[Step, ...]:
        """Return the steps that store each node of `results` at its location."""
        mod, disabled = self.mod, self.scope.disabled
        groups, rejections = fuse_operators(mod, "fuse" not in disabled)
        if "fuse" not in disabled:
            groups, attention_rejections = fuse_attention(mod, groups)
            rejections += attention_rejections
        self.scope.rejections.extend(rejections)
        self.groups = {group.root: group for group in groups}
        if "write_in_place" not in disabled:
            self.destinations = assign_destinations(mod, self.groups, results)
        order, definitions = list_nodes(mod.main.roots), deque(mod.main.size_definitions)
        consumers, visited = find_consumers(order), set[Expr]()
        for node in order:
            visited.add(node)
            if isinstance(node, Call) and isinstance(node.op, ControlOp):
                self.add_control_flow(node, consumers[node])
            elif isinstance(node, Call) and node not in self.locations:
                self.add_call(node)
            while definitions and definitions[0].value in visited:
                self.add_size_load(definitions.popleft())
        for node, destination in results:
            is_state = destination.buffer.space == "next_state"
            self.add_copy_kernels([(node, destination)], _get_source_names(node), is_state)
        return tuple(self.steps)

    def choose_destination(self, node: Expr) -> Location:
        """Return the assigned destination of `node` if its symbols are defined, or a temporary."""
        destination = self.destinations.get(node)
        if destination and self.scope.symbols.issuperset(tir.find_size_symbols(destination.layout)):
            return destination
        return Location.for_node(node)

    def add_call(self, call: Call) -> None:
        op, destination = call.op, self.choose_destination(call)
        if call in self.groups:
            self.add_compute_kernel(self.groups[call], destination)
        elif call.size == 0:
            self.locations[call] = destination
        elif isinstance(op, View):
            self.add_view(call, op, self.choose_destination(call.args[0]))
        elif isinstance(op, Concat):
            self.add_copy_kernels(compute_concat_regions(call, op.axis, destination), call.sources)
            self.locations[call] = destination
        elif isinstance(op, Require):
            self.steps.append(SizeCheck(op.condition, op.message, op.values))
            source = self.get_location(call.args[0])
            self.locations[call] = source.with_layout(replace(source.layout, shape=op.shape))
        elif isinstance(op, Enlarge):
            self.add_copy_kernels([_find_defined_part(call, destination)], call.sources)
            self.locations[call] = destination
        elif isinstance(op, UpdateSlice):
            x, update = call.args
            self.add_copy_kernels([(x, destination)], call.sources, is_coalescible=True)
            region = destination.layout.slice(op.starts, [1] * x.ndim, update.shape)
            self.add_overwrite(update, destination.with_layout(region), call.sources)
            self.locations[call] = destination

    def add_size_load(self, definition: SizeDefinition) -> None:
        source = self.get_location(definition.value)
        self.steps.append(
            SizeLoad(definition.symbol, source, definition.description, definition.fix)
        )
        self.scope = replace(self.scope, symbols=self.scope.symbols | {definition.symbol})

    def add_overwrite(self, node: Expr, region: Location, sources: Sequence[str]) -> None:
        if node.size:
            self.steps.append(Overwrite(region))
            self.add_copy_kernels([(node, region)], sources)

    def add_control_flow(self, call: Call, projections: Sequence[Call]) -> None:
        """Append the branch or loop `call`, and assign the locations of its `projections`."""
        op = call.op
        results = [Location.for_node(x) for x in project_results(call)]
        carried_count = op.carried_count if isinstance(op, While) else 0
        indices = {x: x.op.index for x in projections if isinstance(x.op, Projection)}
        for projection, index in indices.items():
            if index >= carried_count:
                results[index] = self.choose_destination(projection)
        operands = list(map(self.get_location, call.args))
        if isinstance(op, While):
            self.add_loop(call, op, operands, results)
        else:
            blocks = (self.lower_body(call, body, operands[1:], results) for body in op.bodies)
            self.steps.append(Branch(operands[0], *blocks))
        self.locations |= {projection: results[index] for projection, index in indices.items()}

    def add_loop(
        self, call: Call, op: While, operands: Sequence[Location], results: Sequence[Location]
    ) -> None:
        """Append a loop whose carried values, and then stacked outputs, are at `results`."""
        count, outputs = op.carried_count, op.body.outputs
        carried = results[:count]
        self.add_copy_kernels(
            list(map(_find_defined_part, call.args[:count], carried, strict=True)), call.sources
        )
        destinations = [Location.for_node(x) for x in outputs[:count]]
        for stacked in results[count:]:
            (_, *shape), (stride, *strides) = stacked.layout.shape, stacked.layout.strides
            offset = stacked.layout.offset + op.index.size * stride
            destinations.append(stacked.with_layout(Layout(tuple(shape), tuple(strides), offset)))
        steps = list(self.lower_body(call, op.body, [*carried, *operands[count:]], destinations))
        for node, source, destination in zip(outputs, destinations, carried, strict=False):
            if node.size:
                source = source.with_layout(replace(source.layout, shape=destination.layout.shape))
                copy = make_copy_kernel([(node, source, destination)], call.sources)
                steps += [Overwrite(destination), replace(copy, is_coalescible=True)]
        predicate = carried[-1] if op.has_predicate else None
        self.steps.append(Loop(op.index, op.trip_count, predicate, tuple(steps)))

    def lower_body(
        self,
        call: Call,
        body: Function,
        arguments: Sequence[Location],
        destinations: Sequence[Location],
    ) -> tuple[Step, ...]:
        symbols = self.scope.symbols.union(call.op.bound_symbols)
        scope = replace(self.scope, symbols=symbols, sources=call.sources or self.scope.sources)
        mod = Module(body)
        results = [
            (node, x.with_layout(replace(x.layout, shape=node.shape)))
            for node, x in zip(body.outputs, destinations, strict=True)
        ]
        builder = _FunctionBuilder(mod, arguments, scope, estimate_densities(mod))
        return builder.lower_function(results)

    def add_kernel(self, kernel: Kernel) -> None:
        self.steps.append(replace(kernel, sources=kernel.sources or self.scope.sources))

    def is_stored_at(self, node: Expr, location: Location) -> bool:
        return location in (self.get_location(node), *self.previous_locations.get(node, ()))

    def get_location(self, node: Expr) -> Location:
        if isinstance(node, Constant) and node not in self.locations:
            self.locations[node] = make_constant_location(node.value)
        return self.locations[node]

    def add_compute_kernel(self, group: Group, destination: Location) -> None:
        """Append the kernel that computes `group` into `destination`."""
        anchor, density = group.anchor, 1.0
        if anchor is not None:
            data = anchor.args[0]
            density = self.densities.get(data, 1.0)
            if (
                isinstance(anchor.op, Windowed)
                and not self.get_location(data).layout.has_unit_stride
            ):
                is_dense = isinstance(anchor.op, Conv) and anchor.op.groups == 1
                if not (is_dense and data.shape[-1] <= MAX_PLANAR_CHANNELS):
                    self._relocate_node(data, Location.for_node(data), anchor.sources)
        kernel = make_group_kernel(group, destination, self.get_location, density)
        workload = kernel.workload
        if anchor in self.winograd_rejections and isinstance(workload, schedules.Conv):
            workload = replace(workload, winograd_rejection=self.winograd_rejections[anchor])
        elif isinstance(workload, schedules.Conv) and anchor is not None:
            workload = replace(workload, sum_bits=count_sum_bits(anchor))
        elif isinstance(workload, schedules.Matmul):
            workload = replace(workload, is_single_sample=self.scope.is_single_sample)
        self.add_kernel(replace(kernel, workload=workload))
        self.locations[group.root] = destination

    def add_view(self, call: Call, op: View, destination: Location) -> None:
        """Assign the location of the view `call`.

        If strides cannot express `op`, copy the operand first: to `destination` if `op` can be
        expressed on its layout, and otherwise to a dense temporary.
        """
        (x,) = call.args
        if op.transform_layout(self.get_location(x).layout) is None:
            self._relocate_node(
                x,
                destination if op.transform_layout(destination.layout) else Location.for_node(x),
                call.sources,
            )
        layout = op.transform_layout(self.get_location(x).layout)
        assert layout is not None
        self.locations[call] = self.get_location(x).with_layout(layout)
        self.previous_locations[call] = [
            previous.with_layout(previous_layout)
            for previous in self.previous_locations.get(x, ())
            if (previous_layout := op.transform_layout(previous.layout))
        ]

    def add_copy_kernels(
        self,
        destinations: Sequence[tuple[Expr, Location]],
        sources: Sequence[str],
        is_coalescible: bool = False,
    ) -> None:
        """Copy each node of `destinations` to its location, unless it is already stored there."""
        moves = [
            (x, self.get_location(x), destination)
            for x, destination in destinations
            if x.size and not self.is_stored_at(x, destination)
        ]
        for first in range(0, len(moves), MAX_COPIES_PER_KERNEL):
            copy = make_copy_kernel(moves[first : first + MAX_COPIES_PER_KERNEL], sources)
            self.add_kernel(replace(copy, is_coalescible=is_coalescible))

    def _relocate_node(self, node: Expr, destination: Location, sources: Sequence[str]) -> None:
        self.add_copy_kernels([(node, destination)], sources)
        self.previous_locations.setdefault(node, []).append(self.get_location(node))
        self.locations[node] = destination
