"""Branches, loops and data-dependent sizes, compiled and interpreted."""

import numpy as np
import pytest

import relay_like
from loopwright_runtime import UserError
from relay_like import Dim, Module, const, ops, var
from relay_like.backend.program.steps import Loop, list_kernels
from relay_like.interpreter import Evaluator
from tests.support.relay_like.graph_helpers import make_values, make_weight, plan_program
from tests.support.tolerance import assert_close


@pytest.fixture(params=["library", "interpreter"])
def load(request):
    def load_module(mod):
        plan_program(mod)
        return relay_like.build(mod).load() if request.param == "library" else Evaluator(mod)

    return load_module


def make_halving_module(max_stacked):
    x = var("x", ())

    def halve_value(index, carried):
        half = ops.multiply(carried[0], const(0.5))
        return [half], [half], ops.greater(half, const(1.0))

    finals, stacked = ops.loop(halve_value, [x], None, ops.greater(x, const(1.0)), max_stacked)
    return Module.of([x], [*finals, *stacked])


def test_early_exit_determines_the_stacked_length(load):
    model = load(make_halving_module(4))
    for x, final, stacked in [(1, 1, []), (2, 1, [1]), (16, 1, [8, 4, 2, 1])]:
        outputs = model.run({"x": np.array(x, np.float32)})
        assert [output.tolist() for output in outputs] == [final, stacked]
    with pytest.raises(UserError, match=r"iteration count of a loop.*4.*max_dynamic_size"):
        model.run({"x": np.array(17, np.float32)})


def test_carried_values_swap_and_persist_without_iterations(load):
    x, a, b = var("x", (Dim(0, 9),)), var("a", (3,)), var("b", (3,))
    finals, _ = ops.loop(lambda index, pair: (pair[::-1], [], None), [a, b], x.shape[0])
    model = load(Module.of([x, a, b], finals))
    pair = [make_values((3,), seed) for seed in (1, 2)]
    for count in (0, 1, 2, 9):
        outputs = model.run({"x": np.zeros(count, np.float32), "a": pair[0], "b": pair[1]})
        assert_close(outputs, pair[:: -1 if count % 2 else 1])


def test_only_the_chosen_branch_runs(load):
    x, index, is_valid = var("x", (3,)), var("index", (1,), "int64"), var("is_valid", (), "bool")
    results = ops.cond(is_valid, lambda: [ops.take(x, index, 0)], lambda: [const([-1.0])])
    model = load(Module.of([x, index, is_valid], results))
    feeds = {"x": np.arange(3, dtype=np.float32), "index": np.array([7])}
    assert model.run(feeds | {"is_valid": np.array(False)})[0] == -1
    assert model.run(feeds | {"is_valid": np.array(True), "index": np.array([2])})[0] == 2


def test_concat_operand_computed_before_its_offset_is_known(load):
    x = var("x", (2, 3))
    doubled = ops.add(x, x)
    count = ops.define_size(ops.cast(ops.reduce_max(doubled), "int64"), 0, 8, "the column count")
    columns = ops.broadcast_to(ops.arange(count, "float32"), (2, count))
    model = load(Module.of([x], ops.concat([columns, doubled], 1)))
    for value in (0, 2, 4):
        array = np.full((2, 3), value, np.float32)
        expected = np.hstack([np.tile(np.arange(2 * value, dtype=np.float32), (2, 1)), 2 * array])
        assert_close(model.run({"x": array}), [expected])
    with pytest.raises(UserError, match="the column count is 10, outside the range 0 to 8"):
        model.run({"x": np.full((2, 3), 5, np.float32)})


def test_require_unifies_extents_at_run_time(load):
    a, b = var("a", (Dim(1, 5),)), var("b", (Dim(1, 9),))
    model = load(Module.of([a, b], ops.add(a, ops.require(b, [], "{b} differs", a.shape))))
    assert model.run({"a": np.ones(2, "f"), "b": np.ones(2, "f")})[0].tolist() == [2, 2]
    with pytest.raises(UserError, match=r"\{b\} differs: \(3\) != \(2\)"):
        model.run({"a": np.ones(2, "f"), "b": np.ones(3, "f")})


def test_slice_outside_the_tensor_is_an_error(load):
    x, start = var("x", (5,)), var("start", (), "int64")
    block = ops.dynamic_slice(x, [ops.define_size(start, -9, 9, "start")], [2])
    model, array = load(Module.of([x, start], block)), np.arange(5, dtype=np.float32)
    assert model.run({"x": array, "start": np.array(3)})[0].tolist() == [3, 4]
    for value in (-1, 4):
        with pytest.raises(UserError, match=f"2 elements at index {value} do not fit axis 0"):
            model.run({"x": array, "start": np.array(value)})


def make_recurrence():
    x, weight = var("x", (Dim(1, 50), 16)), make_weight(16, 16)

    def update_hidden(index, carried):
        row = ops.dynamic_slice(x, (index, 0), (1, 16))
        hidden = ops.tanh(ops.add(ops.matmul(carried[0], weight), row))
        return [hidden], [hidden], None

    _, stacked = ops.loop(update_hidden, [const(np.zeros((1, 16), "float32"))], x.shape[0])
    return Module.of([x], stacked)


def test_weights_in_a_body_are_constants():
    (loop,) = (step for step in plan_program(make_recurrence()).steps if isinstance(step, Loop))
    (matmul,) = (kernel for kernel in list_kernels(loop.steps) if not kernel.is_copy)
    assert matmul.workload.inputs[1].constant


def test_equal_modules_give_equal_libraries(tmp_path):
    for name in ("first", "second"):
        (tmp_path / name).mkdir()
        relay_like.build(make_recurrence()).export_library(tmp_path / name / "m.so")
    assert (tmp_path / "first/m.so").read_bytes() == (tmp_path / "second/m.so").read_bytes()


def test_carried_slice_update_does_not_copy_the_tensor():
    x = var("x", (8, 4))

    def double_row(index, carried):
        row = ops.dynamic_slice(carried[0], (index, 0), (1, 4))
        return [ops.update_slice(carried[0], ops.add(row, row), (index, 0))], [], None

    program = plan_program(Module.of([x], ops.loop(double_row, [x], 8)[0]))
    (loop,) = (step for step in program.steps if isinstance(step, Loop))
    assert [kernel.output_size for kernel in list_kernels(loop.steps)] == [4, 4]


def test_program_text_shows_control_flow():
    lines = [line.split()[0] for line in str(plan_program(make_halving_module(4))).splitlines()]
    assert {"for", "size", "overwrite"} <= set(lines)


@pytest.mark.parametrize(
    ("build_nodes", "message"),
    [
        (lambda x: ops.cond(x, lambda: [x], lambda: [x]), "expected a bool scalar"),
        (lambda x: ops.cond(const(True), lambda: [x], lambda: [x, x]), "expected equal types"),
        (lambda x: ops.loop(lambda i, c: (c, [], None), [x]), "pass a trip_count"),
        (lambda x: ops.loop(lambda i, c: ([], [], None), [x], 2), "0 carried values, expected 1"),
        (lambda x: ops.loop(lambda i, c: ([ops.concat(c * 2, 0)], [], None), [x], 2), "becomes"),
        (lambda x: ops.loop(lambda i, c: (c, [ops.arange(i)], None), [x], 5), "varies between"),
        (lambda x: ops.loop(lambda i, c: (c, c, const(True)), [x]), "pass max_stacked"),
        (lambda x: ops.update_slice(x, x, [1]), "2 elements at index 1 do not fit"),
        (lambda x: ops.define_size(x, 0, 9, "size"), "expected one integer"),
    ],
)
def test_invalid_control_flow_is_rejected(build_nodes, message):
    with pytest.raises(UserError, match=message):
        build_nodes(var("x", (2,)))
