"""Tune a model, with one task for each distinct kernel."""

import math
import random
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import Executor
from contextlib import suppress
from dataclasses import replace
from functools import cache, partial

import numpy as np

import schedules
import tir
from autotune.driver import TuningRun, open_tuning_run
from autotune.measurement.device import Device
from autotune.phases.end_to_end import Network, measure_end_to_end
from autotune.phases.simulation import SimulationPhase
from autotune.report import Progress, Report
from autotune.session import Session
from autotune.tasks.reference import (
    make_random_input,
    make_reference_data,
    make_typical_operands,
    resize_cyclically,
)
from autotune.tasks.size_probes import VariantSelector, make_size_probes
from autotune.tasks.task import Configuration, ReferenceData, Task, is_float
from loopwright_runtime import UserError
from loopwright_runtime.arrays import Array
from loopwright_runtime.files import PathLike
from relay_like.tuning import (
    ModelTasks,
    Module,
    Options,
    Samples,
    bind_params,
    extract_tasks,
    select_variant,
)
from schedules import Algorithm, Machine, Workload
from schedules.tuning_log.legacy_records import upgrade_record
from schedules.tuning_log.records import Cpu, Record
from schedules.tuning_log.replay import load_configuration
from schedules.tuning_log.selection import group_by_workload, list_unconfirmed_trials, rank_records
from schedules.workloads.keys import get_densities, get_workload_kind
from tir import Target, sizes
from tir.ir.sizes import Symbol

_SIMULATION_FRACTION = 0.7  # of the remaining budget, at most, for offloaded kernels
_MAX_VARIANT_PARENTS = 64  # per task; the fastest configuration is seldom ranked lower


def tune(
    mod: Module,
    params: Mapping[str, Array] | None = None,
    target: Target | str | None = None,
    *,
    log: PathLike,
    seconds: float = 300,
    threads: int | None = None,
    device: Device | None = None,
    executor: Executor | None = None,
    precision: str = "fp32",
    samples: Samples | None = None,
    disabled_passes: Iterable[str] = (),
    timeout: float = 10,
    analytic: bool = True,
    progress: Callable[[Progress], None] | None = None,
) -> Report:
    """Tune `mod` for `seconds`, appending to the `log` that `build(..., tuning_log=log)` replays.

    `target` and `threads` default to the device's own, and `device` to this machine. `timeout`
    limits each trial. `analytic=False` is for testing the search: each kernel starts from its
    worst-ranked schedule, and the ranking is not used otherwise.
    """
    bound = bind_params(mod, params)  # reports invalid arguments before the log is created
    with open_tuning_run(log, target, threads, seconds, timeout, device, executor, progress) as run:
        settings = run.settings
        options = Options.of(settings.target, settings.threads, disabled_passes, precision)
        settings.progress(Progress("reference", 0, 1.0, settings.end - time.monotonic()))
        model = extract_tasks(bound, None, options, samples)
        run = replace(run, logged_records=_upgrade_records(run.logged_records, model))
        deadline = settings.end + timeout / 8
        network = prepare_network(model, deadline, analytic, run.logged_records)
        tasks = list(dict.fromkeys(network.tasks.values()))
        skipped_keys = {task.key for task in model.tasks.values()} - {task.key for task in tasks}
        skipped_reasons = dict.fromkeys(
            sorted(skipped_keys), "the time budget expired before the reference output was computed"
        )
        if settings.target.accelerator:
            offloaded = [x for w, x in network.tasks.items() if isinstance(w, schedules.Offloaded)]
            return _tune_with_accelerator(run, tasks, offloaded, skipped_reasons)
        session = run.tune_tasks(tasks, network.estimate_seconds(seconds))
        comparison = measure_end_to_end(session, network) if tasks else None
        return replace(session.make_report(skipped_reasons), model=comparison)


def _tune_with_accelerator(
    run: TuningRun,
    tasks: Sequence[Task],
    offloaded: Sequence[Task],
    skipped_reasons: Mapping[str, str],
) -> Report:
    """Tune the `offloaded` tasks, and then the other `tasks`.

    The whole model is not timed, because its time would be mostly the simulator's.
    """
    session = Session(run.settings, run.device, run.compiler, (), ())
    simulation = SimulationPhase(session, offloaded, run.logged_records)
    now = time.monotonic()
    simulation.run_search(now + _SIMULATION_FRACTION * (run.settings.end - now))
    session = run.tune_tasks([task for task in tasks if task not in offloaded])
    return simulation.extend_report(session.make_report(skipped_reasons))


def _upgrade_records(records: Iterable[Record], model: ModelTasks) -> list[Record]:
    """Return the `records` for the tasks of `model`, converted to the current knobs."""
    workloads = {task.key: task.workload for task in model.tasks.values()}
    return [upgrade_record(r, workloads[r.workload]) for r in records if r.workload in workloads]


def prepare_network(
    model: ModelTasks,
    deadline: float = math.inf,
    analytic: bool = True,
    logged_records: Sequence[Record] = (),
) -> Network:
    """Compute the search space and reference data of each task of `model`.

    Tasks that the interpreter has not reached by `deadline` are omitted. If `model` has no
    sample, its inputs are pseudo-random. A sample is cropped or repeated to the typical sizes.
    """
    shapes = [tuple(map(sizes.get_typical, x.shape)) for x in model.input_types]
    if model.sample_feeds is not None:
        feeds = list(map(resize_cyclically, model.sample_feeds, shapes, strict=True))
        return _trace_network(model, feeds, deadline, analytic, logged_records)
    generator = np.random.default_rng(0)
    feeds = [
        make_random_input(shape, x.dtype, generator)
        for shape, x in zip(shapes, model.input_types, strict=True)
    ]
    try:
        return _trace_network(model, feeds, deadline, analytic, logged_records)
    except UserError:  # an index is out of range; 0 is valid for every table
        feeds = [feed if is_float(feed) else np.zeros_like(feed) for feed in feeds]
    try:
        return _trace_network(model, feeds, deadline, analytic, logged_records)
    except UserError as error:
        raise UserError(
            f"the model does not run on pseudo-random input ({error}): provide `samples`"
        ) from None


def _trace_network(
    model: ModelTasks,
    feeds: Sequence[Array],
    deadline: float,
    analytic: bool,
    logged_records: Sequence[Record],
) -> Network:
    """Interpret `model` on `feeds`, creating a task at the first kernel with each key."""
    options = model.options
    keys = {workload: task.key for workload, task in model.tasks.items()}
    task_count = len(set(keys.values()))
    tasks: dict[str, Task] = {}
    untuned: dict[Workload, Configuration] = {}
    context = Cpu.from_target(options.target), options.threads
    records = group_by_workload(r for r in logged_records if (r.target, r.threads) == context)

    def list_search_space(workload: Workload) -> list[Configuration]:
        algorithm = model.tasks[workload].user_schedule
        if algorithm is None:
            return _list_configurations(
                workload, options, analytic, records.get(keys[workload], ())
            )
        make_schedule = partial(
            schedules.make_schedule, workload, algorithm, options.target, options.threads
        )
        return [
            Configuration(algorithm.name, {}, make_schedule, is_default=True, is_picklable=False)
        ]

    def add_task(workload: Workload, inputs: Sequence[Array], results: Sequence[Array]) -> None:
        data, task = make_reference_data(workload, inputs, results), model.tasks[workload]
        configurations = list_search_space(workload)
        features = _extract_task_features(workload, data)
        if task.is_in_loop:  # Its weights stay in the cache from one iteration to the next.
            data = replace(data, weights=())
        probes = make_size_probes(workload, inputs, _make_variant_selector(workload, options))
        tasks[task.key] = Task(
            task.key,
            configurations,
            data,
            task.use_count,
            get_densities(workload),
            features,
            probes,
        )
        untuned[workload] = configurations[0]

    for kernel, inputs, results, bindings in model.trace_kernels(feeds):
        workload = kernel.workload
        if keys[workload] not in tasks:
            if not bindings.keys().isdisjoint(tir.find_size_symbols(workload)):
                inputs, results = make_typical_operands(workload, inputs)
            add_task(workload, inputs, results)
        if len(tasks) == task_count or time.monotonic() > deadline:
            break
    for workload, key in keys.items():  # These are in branches and loops that `feeds` skip.
        if key not in tasks and time.monotonic() <= deadline:
            zeros = [np.zeros(view.typical_shape, view.dtype) for view in workload.inputs]
            add_task(workload, *make_typical_operands(workload, zeros))
    if len(tasks) == task_count:  # otherwise there is no time to measure the whole model either
        untuned |= {w: list_search_space(w)[0] for w in keys if w not in untuned}
    return Network(
        model, feeds, untuned, {w: tasks[key] for w, key in keys.items() if key in tasks}
    )


def _make_variant_selector(workload: Workload, options: Options) -> VariantSelector:
    """Return a function from size bindings and a configuration to the variant that runs."""

    @cache
    def make_configuration(choice: Algorithm) -> Configuration:
        make_schedule = partial(
            schedules.make_schedule, workload, choice, options.target, options.threads
        )
        return Configuration(choice.name, choice.knobs, make_schedule)

    def select_configuration(bindings: Mapping[Symbol, int], tuned: Configuration) -> Configuration:
        choice = schedules.parse_configuration(tuned.algorithm, tuned.knobs)
        _, variant = select_variant(workload, choice, options, bindings)
        return tuned if variant == choice else make_configuration(variant)

    return select_configuration


def _list_configurations(
    workload: Workload, options: Options, analytic: bool, records: Sequence[Record]
) -> list[Configuration]:
    """Return the search space of `workload`, starting with its baseline.

    The space contains the ranked configurations, variants of the highest-ranked configurations, and
    the best configuration in `records` if it is not already included.
    """
    target, threads = options.target, options.threads
    ranking = schedules.rank_configurations(workload, target, threads, options.disabled)
    cycles = {choice: estimated_cycles for estimated_cycles, choice in ranking}
    choices = list(cycles)
    if not analytic:
        *others, worst = choices
        choices, cycles = [worst, *random.Random(0).sample(others, len(others))], {}

    def make_configuration(choice: Algorithm, parent: int | None = None) -> Configuration:
        make_schedule = partial(schedules.make_schedule, workload, choice, target, threads)
        estimated_cycles = cycles.get(choice if parent is None else choices[parent])
        is_default = analytic and choice is choices[0]
        return Configuration(
            choice.name, choice.knobs, make_schedule, estimated_cycles, is_default, parent=parent
        )

    variants = (
        make_configuration(variant, index)
        for index, choice in enumerate(choices[:_MAX_VARIANT_PARENTS])
        for variant in choice.generate_variants(workload, Machine(target, threads))
    )
    configurations = [*map(make_configuration, choices), *variants]
    known_texts = {configuration.text for configuration in configurations}
    for record in list_unconfirmed_trials(records)[:1] or rank_records(records)[:1]:
        if record.configuration_text not in known_texts:
            with suppress(UserError):  # an illegal record is not replayed either
                choice = load_configuration(record, workload, target, options.disabled)
                if analytic:
                    cycles[choice] = choice.cycles(workload, Machine(target, threads))
                configurations.append(make_configuration(choice))
    return configurations


def _extract_task_features(workload: Workload, data: ReferenceData) -> dict[str, float]:
    out, first_inputs = workload.outputs[0], workload.inputs[:1]
    columns = out.typical_shape[-1] if out.shape else 1
    return {
        f"kind={get_workload_kind(workload)}": 1.0,
        "task flops": workload.flops,
        "task rows": out.typical_size / max(columns, 1),
        "task columns": columns,
        "task depth": workload.flops / max(out.typical_size, 1),
        "task data": sum(view.typical_size for view in first_inputs),
        "task weights": sum(data.inputs[index].spec.nbytes for index in data.weights),
        "task density": min(get_densities(workload), default=1.0),
    }
