"""Symbol names, inferred constraints and errors for inputs with ranges of sizes."""

import numpy as np
import pytest

import relay_like
from loopwright_runtime import UserError
from relay_like import Dim, from_onnx
from relay_like.shapes import find_module_symbols
from tests.support.relay_like.onnx_models import make_random_array, parse_model
from tests.support.tolerance import assert_close
from tir import sizes

TWO_INPUTS = "(float[batch, n] a, float[batch, ?] b) => (y) { y = Concat<axis=1>(a, b) }"
SUM = "(float[n] a, float[m] b) => (y) { y = Add(a, b) }"
SKIP_CONNECTION = """(float[1, 1, n] x) => (y) {{
    pooled = MaxPool<kernel_shape=[{0}], strides=[{0}]>(x)
    scales = Constant<value_floats=[1.0, 1.0, {0}.0]>() up = Resize(pooled, , scales)
    y = Add(x, up) }}"""


def import_module(text, **options):
    return from_onnx(parse_model(text), **options)[0]


def get_import_error(text, **options):
    with pytest.raises(UserError) as caught:
        import_module(text, **options)
    return str(caught.value)


def format_inputs(module):
    shapes = [param.shape for param in module.main.params]
    ranges = sizes.format_ranges(symbol.size for symbol in find_module_symbols(module))
    return f"{' '.join(map(str, shapes))} with {ranges}"


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        (
            {"shape": {"b": (Dim(1, 4), Dim(0, 9))}, "dims": {"n": Dim(2, 5)}},
            "(batch, n) (batch, b_dim1) with batch in 1..4, n in 2..5, b_dim1 in 0..9",
        ),
        (
            {"shape": {"a": (Dim(1, 4), 3), "b": (Dim(1, 4), 2)}},
            "(batch, 3) (batch, 2) with batch in 1..4",
        ),
        (
            {"shape": {"a": (Dim(1, 4, name="rows"), 3), "b": (Dim(1, 4), 2)}},
            "(rows, 3) (rows, 2) with rows in 1..4",
        ),
        (
            {"shape": {"a": (2, width := Dim(1, 4)), "b": (2, 2 * width)}},
            "(2, n) (2, 2 * n) with n in 1..4",
        ),
    ],
)
def test_symbols_are_named_and_shared(options, expected, caplog):
    assert format_inputs(import_module(TWO_INPUTS, **options)) == expected
    assert not caplog.messages


def test_unbound_dimension_error_shows_how_to_give_a_range():
    message = get_import_error(TWO_INPUTS)
    for part in ("'batch': Dim(1, 512)", "--dim 'batch=1..512'", "--shape 'a=1..512x1..512'"):
        assert part in message


def test_range_overrides_a_fixed_batch_size():
    text = "(float[1, 6, 1] x) => (y) { t = Constant<value_ints=[1, 6]>() y = Reshape(x, t) }"
    module, x = import_module(text, shape={"x": (Dim(1, 4), 6, 1)}), make_random_array(3, 6, 1)
    assert_close(relay_like.evaluate(module, None, {"x": x}), [x[..., 0]])
    message = get_import_error(text, shape={"x": (1, 6, Dim(1, 4))})
    assert "(Reshape): the target shape is the constant (1, 6)" in message
    assert "x_dim2 in 1..4" in message


def test_symbols_are_tied_over_their_common_range(caplog):
    module = import_module(SUM, dims={"n": Dim(1, 8), "m": Dim(3, 20)})
    assert format_inputs(module) == "(n,) (n,) with n in 3..8"
    assert "node 'y' (Add) requires m = n" in caplog.text


@pytest.mark.parametrize("is_inferred", [False, True])
def test_mask_length_is_the_sum_of_other_inputs_lengths(is_inferred):
    text = """(float[total] mask, float[past] cache, float[n] x) => (y) {
        keys = Concat<axis=0>(cache, x) y = Add(keys, mask) }"""
    past, length = Dim(0, 8), Dim(1, 4)
    total = Dim(1, 12) if is_inferred else past + length
    module = import_module(text, dims={"total": total, "past": past, "n": length})
    assert format_inputs(module) == "(n + past,) (past,) (n,) with n in 1..4, past in 0..8"
    model = relay_like.build(module).load(threads=1)
    for past_length, new_length in ((0, 1), (3, 2), (8, 4)):
        cache, x = make_random_array(past_length), make_random_array(new_length)
        feeds = {"mask": make_random_array(past_length + new_length), "cache": cache, "x": x}
        assert_close(model.run(feeds), [np.concatenate([cache, x]) + feeds["mask"]])
    with pytest.raises(UserError, match=r"'mask' has size 5, expected n \+ past = 12"):
        model.run(feeds | {"mask": make_random_array(5)})


@pytest.mark.parametrize(("multiple", "quotients"), [(2, "5..25"), (3, "4..16"), (10, "1..5")])
def test_symbol_becomes_a_multiple(multiple, quotients, caplog):
    module = import_module(SKIP_CONNECTION.format(multiple), dims={"n": Dim(10, 50)})
    name = f"n_div_{multiple}"
    assert format_inputs(module) == f"(1, 1, {multiple} * {name}) with {name} in {quotients}"
    assert f"requires n = {multiple} * {name}" in caplog.text
    with pytest.raises(UserError, match=name):
        relay_like.evaluate(module, None, {"x": np.zeros((1, 1, 31), "float32")})


def test_symbol_becomes_a_multiple_with_an_offset():
    text = """(float[1, 1, n] x) => (y) {
        pooled = MaxPool<kernel_shape=[1], strides=[4]>(x)
        w = Constant<value=float[1, 1, 1] {2}>() up = ConvTranspose<strides=[4]>(pooled, w)
        y = Add(x, up) }"""
    module = import_module(text, dims={"n": Dim(1, 50)})
    assert format_inputs(module) == "(1, 1, 4 * n_div_4 + 1) with n_div_4 in 0..12"


@pytest.mark.parametrize(
    ("text", "dims", "parts"),
    [
        (SUM, {"n": Dim(1, 8), "m": 4}, ["(Add)", "n and 4 must be equal"]),
        (SUM, {"n": Dim(1, 3), "m": Dim(5, 9)}, ["(Add)", "n in 1..3, m in 5..9"]),
        (SUM, {"n": Dim(1, 3) * Dim(1, 3), "m": 1}, ["no input shape determines Dim(1, 3)"]),
        (
            "(float[b, 1, n] x) => (y) { y = MaxPool<kernel_shape=[9]>(x) }",
            {"b": Dim(1, 4), "n": Dim(1, 64)},
            ["(MaxPool)", "with the minimum of n raised to 8."],
        ),
        (
            """(float[n] x) => (y) { table = Constant<value_floats=[1.0, 2.0, 3.0, 4.0, 5.0]>()
            zero = Constant<value_ints=[0]>() s = Shape(x) positions = Slice(table, zero, s)
            y = Add(x, positions) }""",
            {"n": Dim(1, 64)},
            ["(Add)", "with the maximum of n lowered to 5."],
        ),
        (
            "(float[n, 1, 2] x) => (y) { y = Squeeze(x) }",
            {"n": Dim(1, 64)},
            ["(Squeeze)", "the rank depends on axis 0", "minimum of n raised to 2."],
        ),
        (
            """(float[n] x) => (y) { s = Size(x) k = Constant<value_int=4>() c = Less(s, k)
            y = If(c) <then_branch = a () => (float[] p) { p = Neg(x) },
                       else_branch = b () => (float[] q) { q = ReduceSum<keepdims=0>(x) }> }""",
            {"n": Dim(1, 64)},
            ["(If)", "same dtypes and ranks", "minimum of n raised to 4."],
        ),
    ],
)
def test_unsupported_range_is_rejected(text, dims, parts):
    message = get_import_error(text, dims=dims)
    assert all(part in message for part in parts), message
