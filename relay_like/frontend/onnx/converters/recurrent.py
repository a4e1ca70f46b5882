"""RNN, GRU and LSTM."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from loopwright_runtime import UserError
from relay_like import ops
from relay_like.frontend.decompose import arithmetic, recurrent
from relay_like.frontend.decompose.arithmetic import Unary
from relay_like.frontend.decompose.linear import apply_linear
from relay_like.frontend.decompose.movement import move_axis, select, split_evenly, unsqueeze
from relay_like.frontend.decompose.values import full, is_float, select_option
from relay_like.frontend.onnx.converter import Converter
from relay_like.ir.expr import Expr

# Each activation, with the defaults of the alpha and beta that it takes.
_ACTIVATIONS: dict[str, tuple[Callable[..., Expr], tuple[float, ...]]] = {
    "affine": (lambda x, alpha, beta: ops.add(ops.multiply(x, alpha), beta), (1, 0)),
    "elu": (arithmetic.elu, (1,)),
    "hardsigmoid": (arithmetic.hard_sigmoid, (0.2, 0.5)),
    "leakyrelu": (arithmetic.leaky_relu, (0.01,)),
    "relu": (ops.relu, ()),
    "scaledtanh": (lambda x, a, b: ops.multiply(ops.tanh(ops.multiply(x, b)), a), (1, 1)),
    "sigmoid": (ops.sigmoid, ()),
    "softplus": (arithmetic.softplus, ()),
    "softsign": (arithmetic.softsign, ()),
    "tanh": (ops.tanh, ()),
    "thresholdedrelu": (arithmetic.thresholded_relu, (1,)),
}
_DIRECTIONS = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}

# Creates the step function of a range of directions, from its activations.
CellFactory = Callable[[range, Sequence[Unary]], recurrent.Cell]


def _apply_activation(
    function: Callable[..., Expr], parameters: Sequence[float], limit: float | None, x: Expr
) -> Expr:
    return function(x if limit is None else ops.clip(x, -limit, limit), *parameters)


def convert_layer(
    project: Callable[[int, Expr], Expr],
    make_cell: CellFactory,
    default_activations: list[str],
    x: Expr,
    r: Expr,
    lengths: Expr | None,
    initial: Sequence[Expr | None],
    *,
    direction: str,
    activations: Sequence[str] | None = None,
    activation_alpha: Sequence[float] = (),
    activation_beta: Sequence[float] = (),
    clip: float | None = None,
    hidden_size: int | None = None,  # Redundant with the weight shape.
    layout: int = 0,
) -> list[Expr]:
    """Convert a layer with the recurrent weights `r`. See `recurrent.Layer` for `project`."""
    is_reversed, count = (
        select_option(_DIRECTIONS, direction, "direction"),
        len(default_activations),
    )
    names = list(activations or default_activations * len(is_reversed))
    if r.shape[0] != len(is_reversed) or len(names) < count * len(is_reversed):
        raise UserError(
            f"direction={direction!r} needs weights for {len(is_reversed)} directions and "
            f"{count} activations for each, but R has shape {r.shape} and activations={names}"
        )
    iterators, specs = (iter(activation_alpha), iter(activation_beta)), []
    for k, name in enumerate(names):
        function, defaults = select_option(_ACTIVATIONS, name.lower(), "activation")
        parameters = [
            next(iterator, default) for iterator, default in zip(iterators, defaults, strict=False)
        ]
        specs.append(
            (function, parameters, None if k % count == 2 else clip)
        )  # Not the cell state.
    functions = [functools.partial(_apply_activation, *spec) for spec in specs]
    is_uniform = specs[:count] == specs[-count:] and is_float(r)
    layer = recurrent.Layer(
        is_reversed,
        project,
        lambda directions: make_cell(directions, functions[directions.start * count :][:count]),
        r.size // len(is_reversed) if is_uniform else None,
    )
    x = move_axis(x, layout, 0)
    zeros = full((len(is_reversed), x.shape[1], r.shape[2]), 0, x.dtype)
    states = [zeros if state is None else move_axis(state, layout, 0) for state in initial]
    y, final_states = recurrent.apply_layer(layer, x, states, lengths)
    y = ops.transpose(y, (1, 0, 2, 3) if layout else (0, 2, 1, 3))
    return [y, *(move_axis(state, 0, layout) for state in final_states)]


def sum_biases(b: Expr | None) -> Expr | None:
    """Return the sum of the input and recurrent biases, which `b` concatenates."""
    return None if b is None else ops.add(*split_evenly(b, 2))


def _make_projection(w: Expr, bias: Expr | None) -> Callable[[int, Expr], Expr]:
    return lambda k, x: apply_linear(x, select(w, 0, k), bias and select(bias, 0, k))


def convert_rnn(
    x: Expr,
    w: Expr,
    r: Expr,
    b: Expr | None = None,
    lengths: Expr | None = None,
    hidden: Expr | None = None,
    **attributes: Any,
) -> list[Expr]:
    def make_cell(directions: range, activations: Sequence[Unary]) -> recurrent.Cell:
        return recurrent.make_rnn_cell(recurrent.select_directions(r, directions), activations[0])

    project = _make_projection(w, sum_biases(b))
    return convert_layer(project, make_cell, ["Tanh"], x, r, lengths, [hidden], **attributes)


def convert_gru(
    x: Expr,
    w: Expr,
    r: Expr,
    b: Expr | None = None,
    lengths: Expr | None = None,
    hidden: Expr | None = None,
    *,
    linear_before_reset: int,
    **attributes: Any,
) -> list[Expr]:
    bias, candidate_bias = sum_biases(b), None
    if linear_before_reset:
        b = full((r.shape[0], 2 * r.shape[1]), 0, r.dtype) if b is None else b
        bias, candidate_bias = recurrent.split_gru_biases(*split_evenly(b, 2))

    def make_cell(directions: range, activations: Sequence[Unary]) -> recurrent.Cell:
        return recurrent.make_gru_cell(
            recurrent.select_directions(r, directions),
            candidate_bias and recurrent.select_directions(candidate_bias, directions),
            activations,
            "zr",
        )

    project, defaults = _make_projection(w, bias), ["Sigmoid", "Tanh"]
    return convert_layer(project, make_cell, defaults, x, r, lengths, [hidden], **attributes)


def convert_lstm_layer(
    project: Callable[[int, Expr], Expr],
    make_product: Callable[[range], recurrent.GatedProduct],
    x: Expr,
    r: Expr,
    lengths: Expr | None,
    initial: Sequence[Expr | None],
    peepholes: Expr | None,
    input_forget: int,
    **attributes: Any,
) -> list[Expr]:
    """Convert an LSTM whose products with `r` come from `make_product`."""

    def make_cell(directions: range, activations: Sequence[Unary]) -> recurrent.Cell:
        weights = peepholes and recurrent.select_directions(unsqueeze(peepholes, [1]), directions)
        return recurrent.make_lstm_cell(
            make_product(directions), activations, "iofc", weights, bool(input_forget)
        )

    defaults = ["Sigmoid", "Tanh", "Tanh"]
    return convert_layer(project, make_cell, defaults, x, r, lengths, initial, **attributes)


def convert_lstm(
    x: Expr,
    w: Expr,
    r: Expr,
    b: Expr | None = None,
    lengths: Expr | None = None,
    hidden: Expr | None = None,
    cell: Expr | None = None,
    peepholes: Expr | None = None,
    **attributes: Any,
) -> list[Expr]:
    def make_product(directions: range) -> recurrent.GatedProduct:
        return recurrent.make_gated_product(recurrent.select_directions(r, directions), 4)

    project = _make_projection(w, sum_biases(b))
    return convert_lstm_layer(
        project, make_product, x, r, lengths, [hidden, cell], peepholes, **attributes
    )


CONVERTERS: dict[str, Converter] = {"GRU": convert_gru, "LSTM": convert_lstm, "RNN": convert_rnn}
