"""Tune a user's `tir` kernel, given a function from knobs to a schedule and the knobs' values."""

import itertools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import Executor
from functools import partial
from typing import Any

import numpy as np

import tir
from autotune.driver import open_tuning_run
from autotune.measurement.device import Device
from autotune.report import Progress, Report
from autotune.tasks.size_probes import make_size_probes
from autotune.tasks.task import Configuration, ReferenceData, Task
from loopwright_runtime import UserError
from loopwright_runtime.arrays import Array
from loopwright_runtime.files import PathLike
from loopwright_runtime.measurement.random_inputs import make_random_array
from relay_like.tuning import LOGGER, Options, evaluate_workload
from schedules import Stages
from schedules.tuning_log.records import Cpu, read_log
from schedules.tuning_log.replay import find_record
from schedules.workloads.keys import compute_workload_key
from tir import Schedule, ScheduleError, Target

Template = Callable[..., Schedule]
Space = Mapping[str, Iterable[int | float | bool | str]]

MAX_CONFIGURATIONS = 100_000


def tune_kernel(
    template: Template,
    space: Space,
    target: Target | str | None = None,
    *,
    log: PathLike,
    seconds: float = 60,
    inputs: Sequence[Array] | None = None,
    threads: int | None = None,
    device: Device | None = None,
    executor: Executor | None = None,
    timeout: float = 10,
    progress: Callable[[Progress], None] | None = None,
) -> Report:
    """Search `template(**knobs)` over every combination of the values in `space`.

    The default configuration is the first legal combination. Every other combination must produce
    the results that the default's stages define. `inputs` has one array per input of the schedule
    (default: pseudo-random). A dynamic kernel is tuned at its typical sizes, which `inputs` must
    have.
    """
    configurations, workload = _enumerate_configurations(template, space)
    typical = tir.specialize_to_typical(workload)
    if inputs is None:
        generator = np.random.default_rng(0)
        inputs = [make_random_array(x.typical_shape, x.dtype, generator) for x in typical.inputs]
    if not isinstance(inputs, list | tuple) or len(inputs) != len(workload.inputs):
        raise UserError(
            f"`inputs` must be a list with an array for each of {workload.placeholders}"
        )
    arrays = [np.asarray(value) for value in inputs]
    with open_tuning_run(log, target, threads, seconds, timeout, device, executor, progress) as run:
        values = arrays, evaluate_workload(typical, arrays)
        data = ReferenceData.from_arrays((typical.inputs, typical.outputs), values, workload.flops)
        probes = make_size_probes(workload, arrays)
        task = Task(compute_workload_key(workload), configurations, data, probes=probes)
        return run.tune_tasks([task]).make_report({})


def best_knobs(
    template: Template,
    space: Space,
    target: Target | str = "llvm",
    *,
    log: PathLike,
    threads: int | None = None,
) -> dict[str, Any]:
    """Return the fastest knobs for `template` in `log`. Raise UserError if it has no record."""
    configurations, workload = _enumerate_configurations(template, space)
    by_text, options = (
        {configuration.text: configuration for configuration in configurations},
        Options.of(target, threads),
    )
    tuning_log, key = read_log(log), compute_workload_key(workload)
    lookup = find_record(
        [
            r
            for r in tuning_log.records
            if (r.workload, r.algorithm) == (key, configurations[0].algorithm)
        ],
        Cpu.from_target(options.target),
        options.threads,
        lambda record: (
            None
            if record.configuration_text in by_text
            else f"{record.configuration_text} is not in the search space"
        ),
    )
    if tuning_log.warning:
        LOGGER.warning("%s", tuning_log.warning)
    if lookup.record is None:
        raise UserError(
            f"{key} is not tuned in {tuning_log.name!r}: {lookup.note}. Run tune_kernel first"
        )
    if not lookup.is_exact:
        LOGGER.warning("%s is %s", key, lookup.note)
    return dict(by_text[lookup.record.configuration_text].knobs)


def _enumerate_configurations(
    template: Template, space: Space
) -> tuple[list[Configuration], Stages]:
    """Return the configurations of `space` and the workload of the first legal configuration.

    Configurations before the first legal configuration are omitted.
    """
    if not callable(template) or not isinstance(space, Mapping):
        raise UserError(
            "`template` must be a function that returns a schedule, and `space` a mapping such "
            f"as {{'tile': [4, 8, 16]}}, not {type(template).__name__} and {type(space).__name__}"
        )
    values = {name: _parse_knob_values(name, knob_values) for name, knob_values in space.items()}
    if math.prod(map(len, values.values())) > MAX_CONFIGURATIONS:
        raise UserError(f"`space` has over {MAX_CONFIGURATIONS} combinations: remove knob values")
    name = getattr(template, "__name__", "kernel")
    combinations = [
        dict(zip(values, combination, strict=True))
        for combination in itertools.product(*values.values())
    ]
    schedule_errors = []
    for first_index, knobs in enumerate(combinations):
        try:
            schedule = template(**knobs)
        except ScheduleError as error:
            schedule_errors.append(error)
            continue
        except TypeError as error:
            raise UserError(f"cannot call {name} with the knobs {knobs}: {error}") from error
        if not isinstance(schedule, Schedule):
            raise UserError(f"{name} must return a tir.Schedule, not a {type(schedule).__name__}")
        configurations = [
            Configuration(
                name,
                combination,
                partial(template, **combination),
                is_default=combination is knobs,
                is_picklable=False,
            )
            for combination in combinations[first_index:]
        ]
        return configurations, Stages(schedule.inputs, schedule.outputs)
    raise UserError(
        f"all {len(combinations)} schedules of {name} are invalid. First error: "
        f"{schedule_errors[0]}"
    )


def _parse_knob_values(name: str, values: object) -> list[Any]:
    is_list = isinstance(values, Iterable) and not isinstance(values, str)
    items = list(itertools.islice(values, MAX_CONFIGURATIONS + 1)) if is_list else []  # type: ignore[call-overload]
    scalars = [value.item() if isinstance(value, np.generic) else value for value in items]
    if not scalars or not all(type(value) in (int, float, bool, str) for value in scalars):
        raise UserError(f"the knob {name!r} requires a non-empty list of numbers, bools or strings")
    return list(dict.fromkeys(scalars))
