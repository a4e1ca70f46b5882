"""`build`, and its separately callable steps: `plan`, `choose` and `assemble`."""

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import closing
from dataclasses import dataclass, replace
from functools import cached_property

import schedules
import tir
from loopwright_runtime import UserError
from loopwright_runtime.cpu import count_usable_cores
from loopwright_runtime.errors import check_integer
from loopwright_runtime.files import PathLike
from loopwright_runtime.native import MAX_THREADS
from relay_like import passes
from relay_like.backend.analysis.density import estimate_densities, measure_densities
from relay_like.backend.compilation.cache import Cache
from relay_like.backend.compilation.canonical import CanonicalWorkload
from relay_like.backend.compilation.linking import CompiledVariant, link_program
from relay_like.backend.compilation.placement import describe_placement
from relay_like.backend.fingerprint import COMPILER_FINGERPRINT
from relay_like.backend.lowering.program import lower_to_program
from relay_like.backend.passes import run_program_passes
from relay_like.backend.passes.apply_tuning_log import (
    BuildPlan,
    TuningOutcome,
    TuningStatus,
    apply_tuning_log,
    collect_user_schedules,
)
from relay_like.backend.program.ir import Program
from relay_like.ir.expr import Array, Module
from relay_like.ir.verify import verify
from relay_like.params import bind_params
from relay_like.passes.offload.partition import partition_graph
from relay_like.passes.precision.policy import attach_precision_report, select_arithmetic
from relay_like.shapes import find_internal_symbols
from schedules import Algorithm, Workload
from schedules.ranking import ALGORITHMS
from schedules.tuning_log.records import read_log
from schedules.variants import Condition, choose_variants
from schedules.weight_layouts import WeightLayouts
from schedules.workloads.keys import get_workload_kind
from tir import CompiledKernel, Target
from tir.analysis.fingerprint import compute_fingerprint
from tir.ir.sizes import Bindings
from tir.linker.library import Library
from tir.workers import run_jobs

Samples = Iterable[Mapping[str, Array]]
Progress = Callable[[str, int, int], None]  # (step name, completed count, total count)

DEFAULT_BOARD_THREADS = 4  # For a named CPU without -num-cores: the same on every host.
MIN_KERNELS_PER_PROCESS = 6  # Fewer kernels do not amortize the startup of a process.
MAX_PROCESSES = 8
_BUILT_IN_ALGORITHMS = frozenset(ALGORITHMS.values())


def ignore_progress(step: str, done: int, total: int) -> None:
    pass


@dataclass(frozen=True)
class Options:
    """The validated settings of a build. `disabled` contains the names of the disabled passes."""

    target: Target
    threads: int
    disabled: frozenset[str]
    precision: str = "fp32"

    @staticmethod
    def of(
        target: Target | str = "llvm",
        threads: int | None = None,
        disabled_passes: Iterable[str] = (),
        precision: str = "fp32",
    ) -> Options:
        """Validate the user's arguments, and apply the defaults."""
        parsed = Target.parse(target)
        select_arithmetic(parsed, precision)
        if threads is None:
            core_count = (
                min(count_usable_cores(), MAX_THREADS)
                if parsed.is_native
                else DEFAULT_BOARD_THREADS
            )
            threads = parsed.cores or core_count
        count = check_integer("threads", threads, 1, MAX_THREADS)
        return Options(parsed, count, passes.validate_pass_names(disabled_passes), precision)


def build(
    mod: Module,
    params: Mapping[str, Array] | None = None,
    target: Target | str = "llvm",
    *,
    tuning_log: PathLike | None = None,
    strict: bool = False,
    precision: str = "fp32",
    samples: Samples | None = None,
    disabled_passes: Iterable[str] = (),
    threads: int | None = None,
    progress: Progress | None = None,
    weight_layouts: WeightLayouts | None = None,
) -> Library:
    """Compile `mod` and its weights `params` into one library. The `target` "llvm" is this CPU.

    `samples` are typical inputs, on which each activation's fraction of zeros is measured.
    `threads` is the thread count to schedule for; the library runs with any count. With `strict`, a
    kernel that `tuning_log` does not cover is an error. Builds that share a `weight_layouts` object
    prefer to pack equal weights identically, so that `share_with` can share them.
    """
    bound = bind_params(mod, params)
    options = Options.of(target, threads, disabled_passes, precision)
    report_progress = progress or ignore_progress
    report_progress("optimise", 0, 1)
    build_plan = plan_build(bound, options, tuning_log, strict, samples)
    if weight_layouts is not None:
        build_plan = _reuse_weight_layouts(build_plan, weight_layouts, options)
    report_progress("optimise", 1, 1)
    library = assemble(build_plan.program, build_plan.choices, options, report_progress)
    library = library if tuning_log is None else build_plan.annotate_library(library)
    if geometry := options.target.accelerator:
        placement = describe_placement(build_plan.program, geometry)
        return replace(library, info={**library.info, "placement": placement})
    return attach_precision_report(library, bound, build_plan.program.mod, precision)


def _reuse_weight_layouts(
    build_plan: BuildPlan, weight_layouts: WeightLayouts, options: Options
) -> BuildPlan:
    """Adapt the untuned kernels of `build_plan` to `weight_layouts`, and record all choices."""
    kernels = zip(build_plan.program.kernels, build_plan.statuses, strict=True)
    untuned = {kernel.workload for kernel, x in kernels if x.outcome is TuningOutcome.DEFAULT}
    settings = options.target, options.threads, options.disabled
    choices = {
        workload: weight_layouts.adapt_choice(workload, x, *settings) if workload in untuned else x
        for workload, x in build_plan.choices.items()
    }
    weight_layouts.record_choices(choices)
    return BuildPlan(build_plan.program, choices, build_plan.statuses)


def plan_build(
    bound: Module,
    options: Options,
    tuning_log: PathLike | None = None,
    strict: bool = False,
    samples: Samples | None = None,
) -> BuildPlan:
    """Return the program for module `bound` and its kernel configurations, without compiling."""
    log = None if tuning_log is None else read_log(tuning_log)
    if strict and log is None:
        raise UserError("a strict build needs a tuning log: pass tuning_log, or disable strict")
    program = plan(bound, None, options, samples)
    if log is not None:
        return apply_tuning_log(
            program, log, options.target, options.threads, options.disabled, strict
        )
    status = TuningStatus(TuningOutcome.DEFAULT, "default: no tuning log")
    return BuildPlan(program, choose(program, options), (status,) * len(program.kernels))


def plan(
    mod: Module,
    params: Mapping[str, Array] | None,
    options: Options,
    samples: Samples | None = None,
) -> Program:
    """Return the optimized kernel program for `mod` and `params`."""
    *_, (_, program) = trace_planning(mod, params, options, samples)
    return program


def trace_planning(
    mod: Module,
    params: Mapping[str, Array] | None,
    options: Options,
    samples: Samples | None = None,
) -> Iterator[tuple[str, Program]]:
    """Optimize `mod`, and yield the step's name and the program after lowering and each pass."""
    bound = bind_params(mod, params)
    verify(bound)
    if options.target.accelerator:  # before other passes rearrange the integer arithmetic
        bound = partition_graph(bound, options.target.accelerator)
    graph = passes.optimize_graph(
        bound, options.disabled, select_arithmetic(options.target, options.precision)
    )
    densities = estimate_densities(graph) if samples is None else measure_densities(graph, samples)
    program = lower_to_program(graph, densities, options.disabled)
    yield "lower", program
    yield from run_program_passes(program, options.target, options.disabled)


def choose(program: Program, options: Options) -> dict[Workload, Algorithm]:
    """Return the default configuration of each workload of `program`, in order of first use."""
    user_schedules = collect_user_schedules(program)
    return {
        workload: user_schedules.get(workload)
        or schedules.choose_default_configuration(
            workload, options.target, options.threads, options.disabled
        )
        for workload in dict.fromkeys(kernel.workload for kernel in program.kernels)
    }


def list_variants(
    workload: Workload, choice: Algorithm, options: Options
) -> list[tuple[Condition, Algorithm]]:
    """Return the (condition, configuration) pairs of `workload`, with `choice` at typical sizes."""
    if type(choice) not in _BUILT_IN_ALGORITHMS:
        return [((), choice)]
    return choose_variants(workload, choice, options.target, options.threads, options.disabled)


def select_variant(
    workload: Workload, choice: Algorithm, options: Options, bindings: Bindings
) -> tuple[Condition, Algorithm]:
    """Return the pair of `list_variants` whose condition holds for the sizes `bindings`."""
    return next(
        (condition, configuration)
        for condition, configuration in list_variants(workload, choice, options)
        if all(size >= 1 for size in tir.substitute_sizes(condition, bindings))
    )


def assemble(
    program: Program,
    choices: Mapping[Workload, Algorithm],
    options: Options,
    progress: Progress = ignore_progress,
) -> Library:
    """Compile the uncached kernels of `program` with `choices`, pack the weights and link."""
    cache = Cache.from_environment()
    computed_symbols = set(find_internal_symbols(program.mod))
    forms = {
        workload: CanonicalWorkload.from_workload(workload, computed_symbols)
        for workload in dict.fromkeys(kernel.workload for kernel in program.kernels)
    }

    @functools.cache
    def list_jobs(workload: Workload, choice: Algorithm) -> list[_CompileJob]:
        variants = list_variants(workload, choice, options)
        return [_CompileJob(workload, *variant, options, cache) for variant in variants]

    jobs_by_workload = {w: list_jobs(form.workload, choices[w]) for w, form in forms.items()}
    jobs = list(dict.fromkeys(itertools.chain.from_iterable(jobs_by_workload.values())))
    available = {job: code for job in jobs if (code := job.read_cached_kernel())}
    progress("cache", len(available), len(jobs))
    if missing := [job for job in jobs if job not in available]:
        process_count = min(
            count_usable_cores(), len(missing) // MIN_KERNELS_PER_PROCESS, MAX_PROCESSES
        )
        with closing(run_jobs(_compile_kernel, missing, worker_count=process_count - 1)) as results:
            for index, code in results:
                available[missing[index]] = code
                progress("compile", len(available), len(jobs))
        cache.evict_entries()
    variants = {
        workload: [
            form.restore_symbols(CompiledVariant(job.condition, job.choice, available[job]))
            for job in jobs_by_workload[workload]
        ]
        for workload, form in forms.items()
    }
    return link_program(
        program,
        variants,
        options.target,
        options.threads,
        lambda done: progress("pack", done, len(program.kernels)),
    )


@dataclass(frozen=True, eq=False)
class _CompileJob:
    workload: Workload
    condition: Condition
    choice: Algorithm
    options: Options
    cache: Cache

    @cached_property
    def symbol(self) -> str:
        """A name derived from the kernel's content, so that other models can share its code."""
        digest = compute_fingerprint(
            (self.workload, self.choice.name, sorted(self.choice.knobs.items()))
        )
        return f"{get_workload_kind(self.workload)}_{digest[:24]}"

    @property
    def cache_key(self) -> str | None:
        """The cache key, or None for an external algorithm, whose source is not fingerprinted."""
        if type(self.choice) not in _BUILT_IN_ALGORITHMS:
            return None
        host = Target.parse("llvm")  # The code that packs the weights runs on the host.
        return compute_fingerprint(
            (COMPILER_FINGERPRINT, self.symbol, self.options.target, self.options.threads, host)
        )

    def read_cached_kernel(self) -> CompiledKernel | None:
        return self.cache.read_entry(key) if (key := self.cache_key) else None


def _compile_kernel(job: _CompileJob) -> CompiledKernel:
    target = job.options.target
    schedule = schedules.make_schedule(job.workload, job.choice, target, job.options.threads)
    code = tir.compile(schedule, target, job.symbol)
    if key := job.cache_key:  # Computed here: a worker may have loaded newer sources.
        job.cache.write_entry(key, code)
    return code
