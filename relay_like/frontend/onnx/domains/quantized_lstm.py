"""The LSTM that ONNX Runtime's dynamic quantizer emits."""

from collections.abc import Sequence

from loopwright_runtime import UserError
from relay_like import ops
from relay_like.frontend.decompose import recurrent
from relay_like.frontend.decompose.movement import select, split_evenly, squeeze, unsqueeze
from relay_like.frontend.onnx.converter import Converter
from relay_like.frontend.onnx.converters.quantized import (
    convert_dynamic_quantize,
    convert_matmul_integer,
)
from relay_like.frontend.onnx.converters.recurrent import convert_lstm_layer, sum_biases
from relay_like.ir.expr import Expr


def _multiply_quantized(x: Expr, operands: Sequence[Expr], direction: int) -> Expr:
    """Multiply the quantized `x` by a direction of `operands`: weight, scale and zero point."""
    weight, scale, zero_point = (select(operand, 0, direction) for operand in operands)
    quantized, x_scale, x_zero_point = convert_dynamic_quantize(x)
    product = convert_matmul_integer(quantized, weight, x_zero_point, zero_point)
    return ops.multiply(ops.cast(product, "float32"), ops.multiply(x_scale, scale))


def convert_dynamic_quantize_lstm(
    x: Expr,
    w: Expr,
    r: Expr,
    b: Expr | None = None,
    lengths: Expr | None = None,
    hidden: Expr | None = None,
    cell: Expr | None = None,
    peepholes: Expr | None = None,
    *parameters: Expr,
    direction: str = "forward",
    activations: Sequence[str] | None = None,
    activation_alpha: Sequence[float] = (),
    activation_beta: Sequence[float] = (),
    clip: float | None = None,
    hidden_size: int | None = None,
    input_forget: int = 0,
) -> list[Expr]:
    """The input is quantized once, and the hidden state in each step."""
    if len(parameters) != 4 or None in parameters:
        raise UserError("W_scale, W_zero_point, R_scale and R_zero_point must be inputs 8 to 11")
    w_scale, w_zero_point, r_scale, r_zero_point = parameters
    bias = sum_biases(b)

    def project(direction: int, x: Expr) -> Expr:
        product = _multiply_quantized(x, (w, w_scale, w_zero_point), direction)
        return product if bias is None else ops.add(product, select(bias, 0, direction))

    def make_product(directions: range) -> recurrent.GatedProduct:
        def compute_product(
            x: Expr, compute_gates: recurrent.GateFunction, operands: Sequence[Expr]
        ) -> Expr:
            (direction,) = directions
            product = _multiply_quantized(squeeze(x, [0]), (r, r_scale, r_zero_point), direction)
            return ops.concat(compute_gates(split_evenly(unsqueeze(product, [0]), 4), operands), 2)

        return compute_product

    return convert_lstm_layer(
        project,
        make_product,
        x,
        ops.transpose(r, (0, 2, 1)),
        lengths,
        [hidden, cell],
        peepholes,
        input_forget,
        direction=direction,
        activations=activations,
        activation_alpha=activation_alpha,
        activation_beta=activation_beta,
        clip=clip,
    )


CONVERTERS: dict[str, Converter] = {"DynamicQuantizeLSTM": convert_dynamic_quantize_lstm}
