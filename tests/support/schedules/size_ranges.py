"""Check a dynamic schedule at both ends of its ranges and at random sizes between them."""

import numpy as np

import tir
from tests.support.schedules.harness import view_memory
from tests.support.tir.harness import HOST, run_schedule


def sample_bindings(symbols, random_count=4):
    """Return bindings with all `symbols` or one of them at each end, and random bindings."""
    rng = np.random.default_rng(0)

    def sample():
        return {x: int(rng.integers(max(x.min, 1), x.max + 1)) for x in symbols}

    samples = [{x: getattr(x, end) for x in symbols} for end in ("min", "typical", "max")]
    samples += [sample() | {x: x.min} for x in symbols]
    samples += [{x: min(x.min + step, x.max) for x in symbols} for step in (1, 2)]
    return samples + [sample() for _ in range(random_count)]


def assert_matches_interpreter(schedule, workload, target=HOST, tolerance=1e-5):
    """Assert that `schedule` computes the definition of `workload` at sampled sizes."""
    compiled, rng = tir.compile(schedule, target), np.random.default_rng(0)
    for bindings in sample_bindings(tir.find_size_symbols(workload)):
        inputs, (output,) = tir.substitute_sizes(workload, bindings).make_definition()
        memory = [(rng.standard_normal(x.span) * 2).clip(-4, 4).astype(x.dtype) for x in inputs]
        (expected,) = tir.evaluate([output], _view_arguments(inputs, inputs, memory))

        # A schedule may merge or reorder the axes of its arguments.
        views, (out_view,) = tir.substitute_sizes((schedule.inputs, schedule.outputs), bindings)
        feeds = _view_arguments(schedule.inputs, views, memory)
        out_memory = np.zeros(output.span, output.dtype)
        (view_memory(out_memory, out_view)[...],) = run_schedule(
            schedule, feeds, target, compiled, bindings
        )
        scale = np.abs(expected[np.isfinite(expected)]).max(initial=0)
        max_error = tolerance * scale if expected.dtype.kind == "f" else 0
        actual = view_memory(out_memory, output)
        np.testing.assert_allclose(actual, expected, 0, max_error, err_msg=str(bindings))


def _view_arguments(tensors, views, memory):
    return dict(zip(tensors, map(view_memory, memory, views, strict=True), strict=True))
