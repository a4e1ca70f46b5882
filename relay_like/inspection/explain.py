"""Report the decisions of a build, without compiling."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import schedules
import tir
from loopwright_runtime.errors import check_integer
from loopwright_runtime.files import PathLike
from relay_like import passes
from relay_like.backend.compilation.description import (
    describe_kernels,
    describe_sizes,
    describe_variant,
)
from relay_like.backend.compilation.placement import describe_placement
from relay_like.backend.memory import MemoryPlan, plan_variant_memory
from relay_like.backend.passes.apply_tuning_log import BuildPlan
from relay_like.backend.program.kernel import Kernel
from relay_like.builder import Options, Samples, list_variants, plan_build, select_variant
from relay_like.ir.expr import Array, Module
from relay_like.params import bind_params
from relay_like.passes.offload.partition import partition_graph
from relay_like.passes.precision.policy import select_arithmetic
from relay_like.shapes import bind_symbols, find_internal_symbols, get_typical_bindings
from schedules import Algorithm, Attention, Conv, FusedLayers, Stages, Workload
from schedules.variants import Condition
from tir import sizes
from tir.ir.sizes import Symbol

IMPORT_STEP_NAME, PARTITION_STEP_NAME = "import", "partition"


@dataclass(frozen=True, eq=False)
class Explanation:
    """The options and plan of one build. `source` is the model with its weights bound.

    `bindings` maps each symbol of a dynamic model to a value, initially its typical value.
    """

    source: Module
    options: Options
    build_plan: BuildPlan
    bindings: Mapping[Symbol, int]

    def graphs(self) -> Iterator[tuple[str, Module]]:
        """Yield the imported graph and each pass's result. Repeats are named like "simplify:2"."""
        yield IMPORT_STEP_NAME, self.source
        source = self.source
        if geometry := self.options.target.accelerator:
            source = partition_graph(source, geometry)
            yield PARTITION_STEP_NAME, source
        arithmetic = select_arithmetic(self.options.target, self.options.precision)
        names = []
        for name, graph in passes.steps(source, self.options.disabled, arithmetic):
            names.append(name)
            yield name if names.count(name) == 1 else f"{name}:{names.count(name)}", graph

    @property
    def placement(self) -> list[dict[str, Any]]:
        """The device of each kernel and the reason, or [] if the target has no accelerator."""
        geometry, program = self.options.target.accelerator, self.build_plan.program
        return describe_placement(program, geometry) if geometry else []

    def format_program(self) -> str:
        """Return the text of the kernel program, after all program passes."""
        return str(self.build_plan.program)

    @cached_property
    def memory(self) -> MemoryPlan:
        configurations = {w: [x for _, x in pairs] for w, pairs in self._variants.items()}
        return plan_variant_memory(self.build_plan.program.steps, configurations)

    @property
    def variants(self) -> list[dict[str, Any]]:
        """The variants of each multi-variant kernel, with their run-time conditions."""
        return [
            {"kernel": index, **describe_variant(*variant)}
            for index, kernel in enumerate(self.build_plan.program.kernels)
            if len(variants := self._variants[kernel.workload]) > 1
            for variant in variants
        ]

    @cached_property
    def _variants(self) -> dict[Workload, list[tuple[Condition, Algorithm]]]:
        choices = self.build_plan.choices
        return {w: list_variants(w, choice, self.options) for w, choice in choices.items()}

    @cached_property
    def kernels(self) -> list[dict[str, Any]]:
        """The entries of `Model.kernels`, with each kernel's fusion reason and tuning note.

        A dynamic kernel has one entry, for the variant that runs at the sizes `bindings`.
        """
        kernels = self.build_plan.program.kernels
        descriptions = describe_kernels(kernels, self._active_choices, self.memory)
        return [
            {
                "number": index,
                **info,
                **describe_sizes(kernel, lambda x: sizes.substitute_symbols(x, self._all_bindings)),
                "fusion": _describe_fusion(kernel),
                "tuning": self.build_plan.notes[index],
            }
            for index, (kernel, info) in enumerate(zip(kernels, descriptions, strict=True))
        ]

    @cached_property
    def _all_bindings(self) -> dict[Symbol, int]:
        """`bindings`, and the typical value of each symbol that a run computes."""
        internal = find_internal_symbols(self.build_plan.program.mod)
        return {**{symbol: symbol.typical for symbol in internal}, **self.bindings}

    @cached_property
    def _active_choices(self) -> dict[Workload, Algorithm]:
        return {
            workload: select_variant(workload, choice, self.options, self._all_bindings)[1]
            for workload, choice in self.build_plan.choices.items()
        }

    def bind_sizes(self, feeds: Mapping[str, Array]) -> Explanation:
        """Return the explanation of the same build at the sizes of the inputs `feeds`."""
        return replace(self, bindings=bind_symbols(self.source, feeds))

    @property
    def refusals(self) -> list[dict[str, Any]]:
        """The calls that are stored instead of fused into a consumer, each with the reason."""
        return [
            {"operator": x.call.op.name, "sources": list(x.call.sources), "reason": x.reason}
            for x in self.build_plan.program.refusals
        ]

    @property
    def winograd_rejections(self) -> list[dict[str, Any]]:
        """The convolutions for which Winograd is not accurate enough, each with the reason."""
        return [
            {"kernel": index, "reason": layer.winograd_rejection}
            for index, kernel in enumerate(self.build_plan.program.kernels)
            for layer in getattr(kernel.workload, "layers", (kernel.workload,))
            if isinstance(layer, Conv) and layer.winograd_rejection
        ]

    def make_schedule(self, kernel_index: int) -> tir.Schedule:
        workload, options = self._get_kernel(kernel_index).workload, self.options
        choice = self._active_choices[workload]
        return schedules.make_schedule(workload, choice, options.target, options.threads)

    def code(self, kernel_index: int) -> dict[str, str]:
        """Return the definition, schedule, loops and assembly of kernel `kernel_index`."""
        schedule = self.make_schedule(kernel_index)
        return {
            "definition": tir.show_stages(
                self._get_kernel(kernel_index).workload.make_definition().outputs
            ),
            "schedule": str(schedule),
            "loops": str(tir.lower(schedule)),
            "assembly": tir.assembly(schedule, self.options.target),
        }

    def estimate_cycles(self, kernel_index: int) -> dict[str, float]:
        """Return each applicable algorithm's lowest modeled cycle count for `kernel_index`."""
        target, threads = self.options.target, self.options.threads
        best: dict[str, float] = {}
        for cycles, configuration in schedules.rank_configurations(
            self._get_kernel(kernel_index).workload, target, threads, self.options.disabled
        ):
            best.setdefault(configuration.name, cycles)
        return best

    def _get_kernel(self, kernel_index: int) -> Kernel:
        kernels = self.build_plan.program.kernels
        return kernels[check_integer("the kernel index", kernel_index, 0, len(kernels) - 1)]


def explain(
    mod: Module,
    params: Mapping[str, Array] | None = None,
    target: tir.Target | str = "llvm",
    *,
    tuning_log: PathLike | None = None,
    strict: bool = False,
    precision: str = "fp32",
    samples: Samples | None = None,
    disabled_passes: Iterable[str] = (),
    threads: int | None = None,
) -> Explanation:
    """Return the decisions that `build` makes for the same arguments."""
    source = bind_params(mod, params)
    options = Options.of(target, threads, disabled_passes, precision)
    build_plan = plan_build(source, options, tuning_log, strict, samples)
    return Explanation(source, options, build_plan, get_typical_bindings(source))


def _describe_fusion(kernel: Kernel) -> str | None:
    if kernel.is_copy:
        return "a copy, since strides cannot give this layout and no producer can write it"
    if len(kernel.operators) == 1:
        return None
    if isinstance(kernel.workload, FusedLayers):
        return "layers run row by row, so the images between them stay in cache"
    if isinstance(kernel.workload, Attention):
        return "attention runs in blocks, so the scores stay in cache"
    if isinstance(kernel.workload, Stages):
        return "no other kernel reads the values between these calls"
    return "element-wise calls run in the anchor's epilogue, since nothing else reads its result"
