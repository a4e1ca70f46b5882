"""ONNX models with state, control flow and data-dependent shapes."""

from onnx import numpy_helper

from tests.support.relay_like.onnx_models import make_random_array, parse_model

LSTM_STATE = {"h_in": "h_out", "c_in": "c_out"}


def _add_weights(model, **shapes):
    for name, shape in shapes.items():
        model.graph.initializer.append(numpy_helper.from_array(make_random_array(*shape) / 4, name))
    return model


def make_lstm_model():
    text = """(float[steps, 1, 8] x, float[1, 1, 16] h_in, float[1, 1, 16] c_in)
        => (float[steps, 1, 1, 16] y, float[1, 1, 16] h_out, float[1, 1, 16] c_out) {
        y, h_out, c_out = LSTM<hidden_size = 16>(x, w, r, b, , h_in, c_in)
    }"""
    return _add_weights(parse_model(text), w=(1, 64, 8), r=(1, 64, 16), b=(1, 128))


def make_filter_model():
    """Return a model that projects the rows of `x` that start with a positive value.

    `use_first` selects the weights. The rows are appended to `past`, whose column sums are `total`.
    """
    text = """(float[12, 8] x, bool use_first, float[length, 8] past)
        => (float[?, 8] y, float[1, 8] total, float[?, 8] present) {
        zero = Constant<value_int = 0>()
        threshold = Constant<value_float = 0.0>()
        axes = Constant<value_ints = [0]>()
        first_column = Gather<axis = 1>(x, zero)
        is_positive = Greater(first_column, threshold)
        projected = If(use_first) <
            then_branch = first() => (float[12, 8] a) { a = MatMul(x, w) },
            else_branch = second() => (float[12, 8] b) { c = MatMul(x, v) b = Tanh(c) }>
        rows = Compress<axis = 0>(projected, is_positive)
        y = MatMul(rows, w)
        present = Concat<axis = 0>(past, y)
        total = ReduceSum(present, axes)
    }"""
    return _add_weights(parse_model(text), w=(8, 8), v=(8, 8))
