"""RNN, GRU and LSTM."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from loopwright_runtime import UserError
from relay_like import ops
from relay_like.frontend.decompose import movement, recurrent
from relay_like.frontend.decompose.linear import apply_linear
from relay_like.frontend.decompose.values import full
from relay_like.frontend.pytorch.converter import Converter, NodeContext
from relay_like.ir.expr import Expr


class _CellWeights(NamedTuple):
    """The weights that a step function reads, each with a leading axis of directions."""

    recurrent: Expr
    candidate_bias: Expr | None  # of a GRU
    projection: Expr | None  # of an LSTM with a `proj_size`


def _make_layer(
    make_cell: Callable[[_CellWeights], recurrent.Cell],
    weights: Sequence[Sequence[Expr]],
    has_biases: bool,
) -> recurrent.Layer:
    """Return the layer that has the `weights` of each direction."""
    r, *optional = (movement.stack(group) for group in list(zip(*weights, strict=True))[1:])
    biases = optional[:2] if has_biases else [full(r.shape[:2], 0, r.dtype)] * 2
    bias: Expr = ops.add(*biases)
    candidate_bias = None
    if make_cell is _make_gru_cell:
        bias, candidate_bias = recurrent.split_gru_biases(*biases)
    projection = optional[-1] if len(optional) % 2 else None

    def make_directions_cell(directions: range) -> recurrent.Cell:
        return make_cell(
            _CellWeights(
                recurrent.select_directions(r, directions),
                candidate_bias and recurrent.select_directions(candidate_bias, directions),
                projection and recurrent.select_directions(projection, directions),
            )
        )

    return recurrent.Layer(
        [False, True][: len(weights)],
        lambda k, x: apply_linear(x, weights[k][0], movement.select(bias, 0, k)),
        make_directions_cell,
        weights[0][1].size,
    )


def _make_recurrent_converter(make_cell: Callable[[_CellWeights], recurrent.Cell]) -> Converter:
    def convert_recurrent(
        context: NodeContext,
        x: Expr,
        initial: Expr | Sequence[Expr],
        weights: Sequence[Expr],
        *arguments: Any,
    ) -> list[Expr]:
        has_biases, layer_count, dropout, train, bidirectional, batch_first = arguments
        if train and dropout:
            raise UserError(
                f"the layer is in training mode with dropout={dropout}; export the model after "
                "model.eval()"
            )
        states = [initial] if isinstance(initial, Expr) else initial
        direction_count = 1 + bidirectional
        weights_per_cell = len(weights) // (layer_count * direction_count)
        x, final_states = movement.move_axis(x, int(batch_first), 0), []
        for first in range(0, layer_count * direction_count, direction_count):
            cells = range(first, first + direction_count)
            cell_weights = [weights[k * weights_per_cell :][:weights_per_cell] for k in cells]
            y, final_state = recurrent.apply_layer(
                _make_layer(make_cell, cell_weights, has_biases),
                x,
                [recurrent.select_directions(state, cells) for state in states],
            )
            x = ops.reshape(y, (*y.shape[:2], y.shape[2] * y.shape[3]))
            final_states.append(final_state)
        y = movement.move_axis(x, 0, int(batch_first))
        return [y, *(ops.concat(parts, 0) for parts in zip(*final_states, strict=True))]

    return convert_recurrent


def _make_gru_cell(weights: _CellWeights) -> recurrent.Cell:
    activations = (ops.sigmoid, ops.tanh)
    return recurrent.make_gru_cell(weights.recurrent, weights.candidate_bias, activations, "rz")


def _make_lstm_cell(weights: _CellWeights) -> recurrent.Cell:
    product = recurrent.make_gated_product(weights.recurrent, 4)
    activations = (ops.sigmoid, ops.tanh, ops.tanh)
    return recurrent.make_lstm_cell(product, activations, "ifco", projection=weights.projection)


CONVERTERS: dict[str, Converter] = {
    "gru.input": _make_recurrent_converter(_make_gru_cell),
    "lstm.input": _make_recurrent_converter(_make_lstm_cell),
    "rnn_relu.input": _make_recurrent_converter(
        lambda weights: recurrent.make_rnn_cell(weights.recurrent, ops.relu)
    ),
    "rnn_tanh.input": _make_recurrent_converter(
        lambda weights: recurrent.make_rnn_cell(weights.recurrent, ops.tanh)
    ),
}
