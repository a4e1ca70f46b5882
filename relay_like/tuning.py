"""The interface that a tuner uses: extract a model's tasks, evaluate them, and link a candidate.

`autotune` imports no other module of `relay_like`.
"""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import islice

import tir
from relay_like.backend.analysis.density import MAX_SAMPLES
from relay_like.backend.compilation.linking import CompiledVariant, link_program
from relay_like.backend.fingerprint import compute_source_fingerprint
from relay_like.backend.passes.apply_tuning_log import LOGGER, collect_user_schedules
from relay_like.backend.program.interpreter import KernelValues, evaluate_workload, sample_program
from relay_like.backend.program.ir import Program
from relay_like.backend.program.specialization import specialize_program
from relay_like.backend.program.steps import count_executions
from relay_like.builder import Options, Samples, plan, select_variant
from relay_like.inspection.tolerance import compute_absolute_tolerance, get_relative_tolerance
from relay_like.ir.expr import Array, Module, TensorType
from relay_like.params import bind_params, validate_feeds
from relay_like.shapes import get_typical_bindings
from schedules import Algorithm, Workload
from schedules.workloads.keys import compute_workload_key
from tir import CompiledKernel, sizes
from tir.linker.library import Library

__all__ = [
    "LOGGER",
    "KernelValues",
    "ModelTasks",
    "Module",
    "Options",
    "Samples",
    "WorkloadTask",
    "bind_params",
    "compute_absolute_tolerance",
    "compute_source_fingerprint",
    "evaluate_workload",
    "extract_tasks",
    "get_relative_tolerance",
    "select_variant",
]


@dataclass(frozen=True)
class WorkloadTask:
    """A distinct `workload` of a model.

    `key` identifies it in a tuning log; workloads that differ only in their densities or
    quantization scales share a key. `use_count` is the number of times that kernels with that key
    run, at the typical sizes. `is_in_loop` is true if any of them runs more than once.
    `user_schedule` is the fixed schedule of a user-defined operator, which must not be tuned.
    """

    workload: Workload
    key: str
    use_count: int
    user_schedule: Algorithm | None
    is_in_loop: bool = False


@dataclass(frozen=True, eq=False)
class ModelTasks:
    """The `tasks` of `program` by workload, in order of first use.

    `sample_feeds` holds the inputs of the first sample in order, or None without samples.
    """

    program: Program
    options: Options
    tasks: Mapping[Workload, WorkloadTask]
    sample_feeds: Sequence[Array] | None

    @property
    def input_types(self) -> list[TensorType]:
        return [param.type for param in self.program.mod.main.params]

    @property
    def kernel_workloads(self) -> list[Workload]:
        """The workload of each kernel, in execution order."""
        return [kernel.workload for kernel in self.program.kernels]

    @property
    def execution_counts(self) -> list[int]:
        """The number of times that each kernel runs at the typical sizes, and at least 1."""
        return _count_typical_executions(self.program)

    @property
    def weight_bytes(self) -> int:
        """The total size of the constants, before packing."""
        buffers = {x.buffer for kernel in self.program.kernels for x in kernel.inputs}
        return sum(buffer.nbytes for buffer in buffers if buffer.space == "weights")

    def trace_kernels(self, feeds: Sequence[Array]) -> Iterator[KernelValues]:
        """Interpret the model on `feeds`, and yield each kernel's inputs and reference results.

        `feeds` have the typical sizes, and so does the state. A kernel in a loop is yielded for its
        first iterations, and one in a branch only if that is taken.
        """
        typical = specialize_program(self.program, get_typical_bindings(self.program.mod))
        kernels = dict(zip(typical.kernels, self.program.kernels, strict=True))
        for values in sample_program(typical, feeds):
            yield values._replace(kernel=kernels[values.kernel])

    def link_library(
        self, choices: Mapping[Workload, Algorithm], compiled: Mapping[Workload, CompiledKernel]
    ) -> Library:
        """Link the model from each workload's configuration in `choices` and `compiled` code.

        The library has one call per kernel, and its inputs and state have the typical sizes only.
        """
        options = self.options
        variants = {w: [CompiledVariant((), choices[w], code)] for w, code in compiled.items()}
        library = link_program(self.program, variants, options.target, options.threads)
        (entry,) = tir.substitute_sizes(library.entries, get_typical_bindings(self.program.mod))
        states = [replace(state, next_shape=state.shape) for state in entry.states]
        return replace(library, entries=[replace(entry, states=states)])


def extract_tasks(
    mod: Module,
    params: Mapping[str, Array] | None,
    options: Options,
    samples: Samples | None = None,
) -> ModelTasks:
    """Return the tasks for the kernels that `build` generates from the same arguments."""
    bound = bind_params(mod, params)
    if isinstance(samples, Iterable) and not isinstance(samples, Mapping | str):
        samples = list(islice(samples, MAX_SAMPLES))
    program = plan(bound, None, options, samples)
    feeds = list(validate_feeds(bound, next(iter(samples))).values()) if samples else None
    workloads = [kernel.workload for kernel in program.kernels]
    keys = {workload: compute_workload_key(workload) for workload in dict.fromkeys(workloads)}
    use_counts: Counter[str] = Counter()
    looped_keys = set()
    for workload, count in zip(workloads, _count_typical_executions(program), strict=True):
        use_counts[keys[workload]] += count
        if count > 1:
            looped_keys.add(keys[workload])
    user_schedules = collect_user_schedules(program)
    tasks = {
        workload: WorkloadTask(
            workload, key, use_counts[key], user_schedules.get(workload), key in looped_keys
        )
        for workload, key in keys.items()
    }
    return ModelTasks(program, options, tasks, feeds)


def _count_typical_executions(program: Program) -> list[int]:
    return [max(sizes.get_typical(count), 1) for count in count_executions(program.steps)]
