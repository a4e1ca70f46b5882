"""Recurrent layers, as loops over time. One matmul projects the inputs of all time steps.

Each tensor has a leading axis for the directions that share a loop. A step's product with the
recurrent weights and its gate arithmetic are one kernel, which `schedules` calls a gated matmul.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import tir
from relay_like import ops
from relay_like.frontend.decompose.arithmetic import Unary
from relay_like.frontend.decompose.control_flow import scan
from relay_like.frontend.decompose.movement import (
    flip,
    move_axis,
    split,
    split_evenly,
    stack,
    unsqueeze,
)
from relay_like.frontend.decompose.tables import make_index_table
from relay_like.ir.expr import Call, Constant, Expr, list_nodes, var
from relay_like.ops import add, multiply, subtract
from relay_like.ops.axes import broadcast_index
from relay_like.ops.elementwise import Pointwise
from tir import Size, sizes

# Directions share a loop, which halves its calls, if a step is this short. In separate loops, the
# cache holds the weights of only one direction.
MAX_SHARED_STEP_PRODUCTS = 1 << 15

# Maps the products, one for each gate, and further operands to results, element by element.
GateFunction = Callable[[Sequence[Expr], Sequence[Expr]], Sequence[Expr]]
# Takes a vector [directions, batch, depth], a gate function and its operands. Returns the
# function's results, concatenated along the last axis.
GatedProduct = Callable[[Expr, GateFunction, Sequence[Expr]], Expr]
# Maps a step's projected input and the state to the next state. A state is [directions, batch,
# features]: the hidden state, followed by an LSTM's cell state.
Cell = Callable[[Expr, Expr], Expr]


def make_gated_product(weight: Expr, gate_count: int) -> GatedProduct:
    """Return the product with `weight`, [directions, `gate_count` * hidden, depth]."""
    direction_count, row_count, depth = weight.shape
    hidden_size = row_count // gate_count
    gate_weights = ops.reshape(weight, (direction_count, gate_count, hidden_size, depth))

    def compute_product(x: Expr, compute_gates: GateFunction, operands: Sequence[Expr]) -> Expr:
        shape = (*x.shape[:2], hidden_size)
        for operand in operands:
            ops.broadcast_to(operand, shape)  # Raises an error if the shapes are incompatible.
        ops.matmul(x, ops.transpose(weight, (0, 2, 1)))  # The same for `x` and `weight`.

        def define_stage(x: tir.Tensor, w: tir.Tensor, *others: tir.Tensor) -> tir.Stage:
            k = tir.axis("k", depth)
            gates = tir.compute(
                "gates",
                (*shape[:2], gate_count, hidden_size),
                lambda d, b, g, j: tir.sum(x[d, b, k] * w[d, g, j, k], k),
            )
            result_count = len(_trace_gates(compute_gates, gates, others, (0, 0, 0)))
            return tir.compute(
                "state",
                (*shape[:2], result_count, hidden_size),
                lambda d, b, r, j: tir.choose(
                    r, _trace_gates(compute_gates, gates, others, (d, b, j))
                ),
            )

        results = ops.custom("gated_matmul", define_stage, x, gate_weights, *operands)
        return ops.reshape(results, (*shape[:2], results.shape[2] * hidden_size))

    return compute_product


def _trace_gates(
    compute_gates: GateFunction,
    gates: tir.Tensor,
    operands: Sequence[tir.Tensor],
    index: Sequence[tir.Expr | int],
) -> list[tir.Expr]:
    """Return the results of `compute_gates` at `index`, which is (direction, batch, feature)."""
    direction, row, feature = index
    gate_count = sizes.to_static(gates.shape[2], "the gate count")
    reads = [gates[direction, row, gate, feature] for gate in range(gate_count)]
    reads += [x[broadcast_index(index, x.shape)] for x in operands]
    leaves = [var(f"x{k}", (), read.dtype) for k, read in enumerate(reads)]
    results = compute_gates(leaves[:gate_count], leaves[gate_count:])
    values: dict[Expr, tir.Expr] = dict(zip(leaves, reads, strict=True))
    for node in list_nodes(results):
        if isinstance(node, Constant):
            values[node] = tir.const(node.value.item(), node.dtype)
        elif isinstance(node, Call):
            assert isinstance(node.op, Pointwise)
            values[node] = node.op.compute_scalar(*(values[arg] for arg in node.args))
    return [values[result] for result in results]


def make_rnn_cell(weight: Expr, activation: Unary) -> Cell:
    """Return the step function of an Elman RNN."""
    product = make_gated_product(weight, 1)
    return lambda x, hidden: product(hidden, lambda h, x: [activation(add(h[0], x[0]))], [x])


def split_gru_biases(input_bias: Expr, recurrent_bias: Expr) -> tuple[Expr, Expr]:
    """Return the bias of a GRU's projected input, and the `candidate_bias` of `make_gru_cell`."""
    size = recurrent_bias.shape[1] // 3
    gate_bias, candidate_bias = split(recurrent_bias, [2 * size, size], 1)
    return add(input_bias, ops.pad(gate_bias, [(0, 0), (0, size)])), unsqueeze(candidate_bias, [1])


def make_gru_cell(
    weight: Expr,
    candidate_bias: Expr | None,
    activations: Sequence[Unary],
    order: str,
) -> Cell:
    """Return the step function of a GRU.

    `order` is the order of the update ("z") and reset ("r") gates in `weight`. The candidate is
    last. With `candidate_bias`, [directions, 1, hidden], the reset gate scales the sum of that bias
    and the candidate's product. Without it, the gate scales the hidden state before the product.
    """
    activate_gate, activate_candidate = activations
    hidden_size = weight.shape[2]

    def compute_gates(products: Sequence[Expr], x: Sequence[Expr]) -> tuple[Expr, Expr]:
        gates = {name: activate_gate(add(products[k], x[k])) for k, name in enumerate(order)}
        return gates["z"], gates["r"]

    def interpolate_state(update: Expr, hidden: Expr, preactivation: Expr) -> list[Expr]:
        candidate = activate_candidate(preactivation)
        return [add(candidate, multiply(update, subtract(hidden, candidate)))]

    def compute_state(products: Sequence[Expr], operands: Sequence[Expr]) -> list[Expr]:
        *x, hidden, bias = operands
        update, reset = compute_gates(products, x)
        return interpolate_state(update, hidden, add(multiply(reset, add(products[2], bias)), x[2]))

    def reset_hidden(products: Sequence[Expr], operands: Sequence[Expr]) -> list[Expr]:
        update, reset = compute_gates(products, operands)
        return [update, multiply(reset, operands[2])]

    def add_candidate(products: Sequence[Expr], operands: Sequence[Expr]) -> list[Expr]:
        update, hidden, x = operands
        return interpolate_state(update, hidden, add(products[0], x))

    def compute_step(x: Expr, hidden: Expr) -> Expr:
        inputs = split_evenly(x, 3)
        if candidate_bias is not None:
            product = make_gated_product(weight, 3)
            return product(hidden, compute_state, [*inputs, hidden, candidate_bias])
        gate_weight, candidate_weight = split(weight, [2 * hidden_size, hidden_size], 1)
        gated = make_gated_product(gate_weight, 2)(hidden, reset_hidden, [*inputs[:2], hidden])
        update, masked_hidden = split_evenly(gated, 2)
        product = make_gated_product(candidate_weight, 1)
        return product(masked_hidden, add_candidate, [update, hidden, inputs[2]])

    return compute_step


def make_lstm_cell(
    product: GatedProduct,
    activations: Sequence[Unary],
    order: str,
    peepholes: Expr | None = None,
    is_coupled: bool = False,
    projection: Expr | None = None,
) -> Cell:
    """Return the step function of an LSTM.

    `order` is the order of the input, output, forget and cell gates in `product`, such as "iofc".
    `peepholes` is [directions, 1, 3 * hidden], and `projection` is [directions, size, hidden].
    """
    activate_gate, activate_candidate, activate_output = activations

    def compute_state(products: Sequence[Expr], operands: Sequence[Expr]) -> list[Expr]:
        preactivations = dict(
            zip(order, map(add, products, operands[:4], strict=True), strict=True)
        )
        cell, peephole_weights = operands[4], dict(zip("iof", operands[5:], strict=False))

        def compute_gate(name: str, cell: Expr) -> Expr:
            if not peephole_weights:
                return activate_gate(preactivations[name])
            return activate_gate(add(preactivations[name], multiply(peephole_weights[name], cell)))

        input_gate = compute_gate("i", cell)
        forget_gate = subtract(1, input_gate) if is_coupled else compute_gate("f", cell)
        candidate = activate_candidate(preactivations["c"])
        cell = add(multiply(forget_gate, cell), multiply(input_gate, candidate))
        return [multiply(compute_gate("o", cell), activate_output(cell)), cell]

    def compute_step(x: Expr, state: Expr) -> Expr:
        cell_size = x.shape[2] // 4
        hidden, cell = split(state, [state.shape[2] - cell_size, cell_size], 2)
        peephole_weights = [] if peepholes is None else split_evenly(peepholes, 3)
        state = product(hidden, compute_state, [*split_evenly(x, 4), cell, *peephole_weights])
        if projection is None:
            return state
        hidden, cell = split_evenly(state, 2)
        return ops.concat([make_gated_product(projection, 1)(hidden, lambda h, _: h, []), cell], 2)

    return compute_step


@dataclass(frozen=True)
class Layer:
    """A recurrent layer with one entry of `is_reversed` for each direction.

    `project` maps a direction's index and rows of the input to the operands of the gates, with the
    biases added. `make_cell` returns the step function of a range of directions. `weight_count` is
    the element count of one direction's recurrent weights, or None if the directions have different
    step functions.
    """

    is_reversed: Sequence[bool]
    project: Callable[[int, Expr], Expr]
    make_cell: Callable[[range], Cell]
    weight_count: Size | None


def select_directions(x: Expr, directions: range) -> Expr:
    return ops.slice_axis(x, 0, directions.start, directions.stop)


def apply_layer(
    layer: Layer, x: Expr, initial: Sequence[Expr], lengths: Expr | None = None
) -> tuple[Expr, list[Expr]]:
    """Apply `layer` to `x`, [time, batch, features], from the `initial` hidden and cell states.

    Return all hidden states, [time, batch, directions, hidden], and the final states. A state is
    [directions, batch, size]. Beyond its entry in `lengths`, a sequence keeps its state and outputs
    zeros.
    """
    (length, batch, feature_count), direction_count = x.shape, len(layer.is_reversed)
    is_shared = layer.weight_count is not None and sizes.is_at_most(
        direction_count * layer.weight_count * sizes.get_typical(batch), MAX_SHARED_STEP_PRODUCTS
    )
    group_size = direction_count if is_shared else 1
    is_active = None
    if lengths is not None:
        times = ops.reshape(ops.cast(make_index_table(length), lengths.dtype), (length, 1, 1))
        is_active = ops.less(times, ops.reshape(lengths, (batch, 1)))

    def orient(sequence: Expr, direction: int) -> Expr:
        return flip(sequence, [0]) if layer.is_reversed[direction] else sequence

    def project(direction: int) -> Expr:
        # Reversing the result would need a copy only to stack it with the other direction's.
        source = orient(x, direction) if group_size > 1 else x
        rows = layer.project(direction, ops.reshape(source, (length * batch, feature_count)))
        projected = ops.reshape(rows, (length, batch, rows.shape[1]))
        return projected if group_size > 1 else orient(projected, direction)

    sequences, final_states = [], []
    for first in range(0, direction_count, group_size):
        directions = range(first, first + group_size)
        hidden_states, final_state = _scan_cell(
            layer.make_cell(directions),
            stack([project(k) for k in directions]),
            None if is_active is None else stack([orient(is_active, k) for k in directions]),
            ops.concat([select_directions(state, directions) for state in initial], 2),
            initial[0].shape[2],
        )
        for direction, sequence in zip(
            directions, split_evenly(hidden_states, group_size, 1), strict=True
        ):
            sequences.append(orient(ops.transpose(sequence, (0, 2, 1, 3)), direction))
        final_states.append(final_state)
    y = ops.concat(sequences, 2)
    y = y if is_active is None else ops.where(unsqueeze(is_active, [3]), y, 0)
    return y, split(ops.concat(final_states, 0), [state.shape[2] for state in initial], 2)


def _scan_cell(
    cell: Cell, projected: Expr, is_active: Expr | None, initial: Expr, hidden_size: Size
) -> tuple[Expr, Expr]:
    """Apply `cell` along axis 1 of `projected`, and return the hidden states and the last state."""

    def compute_step(
        carried: Sequence[Expr], inputs: Sequence[Expr]
    ) -> tuple[Sequence[Expr], Sequence[Expr]]:
        state = cell(inputs[0], carried[0])
        state = state if is_active is None else ops.where(inputs[1], state, carried[0])
        return [state], [ops.slice_axis(state, 2, 0, hidden_size)]

    sequences = [move_axis(x, 1, 0) for x in (projected, is_active) if x is not None]
    (state,), (hidden_states,) = scan(compute_step, [initial], sequences)
    return hidden_states, state
