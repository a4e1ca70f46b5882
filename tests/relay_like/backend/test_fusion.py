import numpy as np

from relay_like import Module, ops, var
from relay_like.backend.fusion.groups import MAX_FUSED_CALLS
from tests.support.relay_like.graph_helpers import (
    check_graph,
    get_kernel_names,
    make_values,
    make_weight,
    plan_program,
)


def make_dense_layer(x, seed=1):
    return ops.matmul(x, make_weight(x.shape[-1], 8, seed=seed))


def test_sum_of_two_anchors_fuses_into_later_anchor():
    x = var("x", (4, 8))
    y = ops.relu(ops.add(ops.tanh(make_dense_layer(x)), make_dense_layer(x, 2)))
    assert get_kernel_names(check_graph([x], y)) == ["matmul tanh", "matmul add max"]


def test_activation_fuses_across_reshapes():
    x = var("x", (6, 8))
    y = ops.reshape(make_dense_layer(x), (2, 3, 8))
    gelu = ops.multiply(ops.multiply(y, 0.5), ops.add(ops.erf(ops.divide(y, 2**0.5)), 1))
    (name,) = get_kernel_names(check_graph([x], gelu))
    assert name.startswith("matmul")


def test_rejected_fusion_reports_reason():
    x = var("x", (4, 8))
    y = make_dense_layer(x)
    program = check_graph([x], [ops.relu(y), make_dense_layer(y)])
    assert [rejection.reason for rejection in program.refusals] == [
        "matmul also reads the result, and requires a buffer"
    ]


def test_broadcast_producer_is_not_fused():
    x, row = var("x", (4, 8)), var("row", (8,))
    assert get_kernel_names(check_graph([x, row], ops.add(x, ops.exp(row)))) == ["exp", "add"]


def test_fusion_respects_max_fused_calls():
    x = y = var("x", (4,))
    for _ in range(2 * MAX_FUSED_CALLS + 1):
        y = ops.tanh(y)
    assert [len(k.operators) for k in check_graph([x], y).kernels] == [
        1,
        MAX_FUSED_CALLS,
        MAX_FUSED_CALLS,
    ]


def test_results_are_written_into_concats_and_outputs():
    x = var("x", (4, 8))
    inner = ops.concat([make_dense_layer(x), ops.exp(x)], 1)
    y = ops.reshape(ops.concat([inner, ops.relu(inner)], 0), (2, -1))
    program = check_graph([x], y)
    assert get_kernel_names(program) == ["matmul", "exp", "max"]
    assert {k.outputs[0].buffer.space for k in program.kernels} == {"output"}


def test_duplicate_empty_and_identity_outputs_are_written():
    x = var("x", (4, 8))
    y, empty = make_dense_layer(x), ops.slice_axis(x, 0, 0, 0)
    outputs = [
        y,
        y,
        x,
        make_weight(3),
        empty,
        ops.reduce_sum(empty, 0),
        ops.concat([empty, y, y], 0),
    ]
    for disabled in ((), ("fold_constants", "simplify")):
        check_graph([x], outputs, disabled=disabled)


def test_density_is_estimated_or_measured_from_samples():
    x = var("x", (10, 8))
    active = ops.clip(x, 0, 6)
    mod = Module.of(
        [x],
        [
            make_dense_layer(x),
            make_dense_layer(active),
            make_dense_layer(ops.concat([active, x], 1)),
        ],
    )

    def get_densities(samples):
        workloads = [kernel.workload for kernel in plan_program(mod, samples=samples).kernels]
        return [workload.density for workload in workloads if hasattr(workload, "density")]

    assert get_densities(None) == [1.0, 0.5, 0.75]
    sample = np.abs(make_values(x.shape)) * np.where(np.arange(10) < 2, 1, -1)[:, None]
    assert get_densities([{"x": sample.astype("float32")}]) == [1.0, 0.2, 0.6]


def test_relocated_concat_operand_is_not_copied_back():
    x = var("x", (2, 6, 5, 4))
    padded = ops.pad(x, [(0, 0), (0, 0), (1, 1), (0, 1)])
    y = ops.concat([padded, ops.conv(padded, make_weight(6, 6, 3, 3), pads=[(1, 1)] * 2)], 0)
    program = check_graph([x], y, disabled=["fold_pads", "drop_transposes"])
    assert get_kernel_names(program) == ["pad", "copy", "conv", "copy"]
    assert len(program.kernels[-1].outputs) == 1
