"""If, Loop and Scan at run time, compiled and compared with ONNX Runtime."""

import numpy as np
import pytest

import relay_like
from loopwright_runtime import UserError
from relay_like import Dim
from tests.support.relay_like.onnx_models import make_random_array, parse_model, run_onnxruntime
from tests.support.tolerance import assert_close

X = make_random_array(2, 3)
UNBOUNDED = np.array(2**63 - 1)


def check_runs(text, runs, opset=18, **options):
    """Compare the library with ONNX Runtime on each feed of `runs`, and return the model."""
    proto = parse_model(text, opset)
    mod, params = relay_like.from_onnx(proto, **options)
    model = relay_like.build(mod, params).load(threads=1)
    for feeds in runs:
        feeds = {name: np.asarray(value) for name, value in feeds.items()}
        expected = run_onnxruntime(proto, feeds)
        assert_close(model.run(feeds), expected)
        assert_close(relay_like.evaluate(mod, params, feeds), expected)
    return model


def get_import_error(text, **options):
    with pytest.raises(UserError) as error:
        relay_like.from_onnx(parse_model(text), **options)
    return str(error.value)


def test_nested_branches_capture_values_and_return_different_shapes():
    text = """(float[n, 3] x, bool[1] a, bool b) => (y, z) {
        doubled = Add(x, x)
        p, q = If(a) <
            then_branch = t () => (r, s) {
                r = If(b) <then_branch = tt () => (u) { u = Concat<axis=0>(doubled, x) },
                           else_branch = te () => (v) { v = Transpose(doubled) }>
                s = Neg(r) },
            else_branch = e () => (r, s) { r = ReduceSum(x) s = Exp(r) }>
        y = Mul(p, q)
        z = Shape(y)
    }"""
    runs = [
        {"x": make_random_array(n, 3), "a": [a], "b": b}
        for n, a, b in [(2, True, True), (5, True, False), (1, True, True), (4, False, True)]
    ]
    check_runs(text, runs, dims={"n": Dim(1, 5)})


def test_condition_on_a_range_is_decided_by_each_run():
    text = """(float[n] x) => (y) <int64 four = {4}> {
        size = Size(x)
        is_short = Less(size, four)
        parts = If(is_short) <
            then_branch = t () => (r) { m = Neg(x) r = SequenceConstruct(m, x) },
            else_branch = e () => (r) { m = Relu(x) r = SequenceConstruct(x, m) }>
        y = ConcatFromSequence<axis=0>(parts)
    }"""
    check_runs(text, [{"x": make_random_array(n)} for n in (1, 3, 4, 9)], dims={"n": Dim(1, 9)})


BRANCHES = """(float[2, 3] x, bool c) => (y) <int64[1] five = {5}> {
    y = If(c) <then_branch = t () => (r) { r = THEN }, else_branch = e () => (r) { r = Neg(x) }>
}"""


def test_branch_for_other_input_shapes_fails_only_when_selected(caplog):
    model = check_runs(BRANCHES.replace("THEN", "Reshape(x, five)"), [{"x": X, "c": False}])
    assert "then_branch" in caplog.text
    with pytest.raises(UserError, match=r"then_branch of an If is invalid.*element count"):
        model.run({"x": X, "c": np.array(True)})


@pytest.mark.parametrize(
    ("node", "message"),
    [
        ("ReduceSum<keepdims=0>(x)", "same dtypes and ranks"),
        ("SequenceConstruct(x)", "sequence lengths"),
        ("local.Unknown(x)", "local::Unknown"),
    ],
)
def test_incompatible_branches_are_rejected(node, message):
    assert message in get_import_error(BRANCHES.replace("THEN", node))


EARLY_EXIT = """(float[2, 3] x, int64 count, bool start, float limit) => (y, totals) {
    y, totals = Loop(count, start, x) <body = b (int64 i, bool c, v) => (go, next, total) {
        step = Cast<to=1>(i)
        magnitude = Abs(v)
        next = Add(magnitude, step)
        total = ReduceSum<keepdims=0>(next)
        go = Less(total, limit)
    }>
}"""


def test_loop_exits_by_its_count_or_its_condition():
    runs = [
        {"x": X, "count": count, "start": start, "limit": np.float32(limit)}
        for count, start, limit in [
            (UNBOUNDED, True, 100),
            (3, True, 1e9),
            (10, True, 1e9),
            (5, False, 9),
            (0, True, 9),
            (-2, True, 9),
        ]
    ]
    model = check_runs(EARLY_EXIT, runs[:3], max_dynamic_size=10)
    for feeds in runs[3:]:  # ONNX Runtime gives an empty scan output no usable shape.
        y, totals = model.run({name: np.asarray(value) for name, value in feeds.items()})
        assert_close([y, totals], [X, np.zeros(0, "float32")])
    with pytest.raises(UserError, match=r"10.*max_dynamic_size"):
        model.run({"x": X, "count": 11, "start": np.array(True), "limit": 1e9})


GROWING = """(float[2, 3] x, int64 count) => (y, z, last) {
    keys, values, z = Loop(count, "", x, x, x)
        <body = b (int64 i, bool c, k, v, w) => (go, next_k, next_v, next_w) {
        go = Identity(c)
        products = Mul(k, v)
        zero = Constant<value_ints=[0]>()
        row = ReduceMean(products, zero)
        negated = Neg(row)
        next_k = Concat<axis=0>(k, row)
        next_v = Concat<axis=0>(v, negated)
        next_w = Concat<axis=1>(w, x)
    }>
    y = Add(keys, values)
    index = Constant<value_int=-1>()
    last = Gather(keys, index)
}"""


def test_carried_values_grow_up_to_the_bound():
    model = check_runs(GROWING, [{"x": X, "count": n} for n in (0, 1, 4)], max_dynamic_size=15)
    with pytest.raises(UserError, match="max_dynamic_size"):
        model.run({"x": X, "count": 5})


def test_long_constant_loop_is_unrolled_only_to_keep_static_shapes():
    constant = GROWING.replace(", int64 count) => (y, z, last)", ") => (y, z, last) <COUNT>")
    model = check_runs(constant.replace("COUNT", "int64 count = {17}"), [{"x": X}])
    assert model.outputs[0].shape == (19, 3)
    text = """(float[2, 3] x) => (y, all) <int64 count = {12000}, bool yes = {1}> {
        y, all = Loop(count, yes, x) <body = b (int64 i, bool c, v) => (go, next, seen) {
            go = Identity(c) next = Neg(v) seen = Identity(v) }>
    }"""
    mod, params = relay_like.from_onnx(parse_model(text))
    model = relay_like.build(mod, params).load(threads=1)
    assert model.outputs[1].shape == (12000, 2, 3)
    assert len(model.kernels()) < 10
    assert_close(model.run({"x": X}), [X, np.tile([X, -X], (6000, 1, 1))])


def test_nested_loops_with_a_branch_append_to_a_sequence():
    text = """(float[n, 3] x) => (y, length, first)
        <bool yes = {1}, float zero = {0}, int64 k = {0}> {
        rows = SplitToSequence<keepdims=0>(x)
        count = SequenceLength(rows)
        empty = SequenceEmpty()
        results = Loop(count, yes, empty) <body = outer (int64 i, bool c, list) => (go, longer) {
            go = Identity(c)
            row = SequenceAt(rows, i)
            total = Loop(i, "", row) <body = inner (int64 j, bool d, v) => (more, next) {
                more = Identity(d)
                other = Gather(x, j)
                sum = ReduceSum<keepdims=0>(other)
                is_positive = Greater(sum, zero)
                next = If(is_positive) <then_branch = t () => (r) { r = Add(v, other) },
                                        else_branch = e () => (r) { r = Mul(v, row) }>
            }>
            long = SequenceInsert(list, total)
            longer = SequenceInsert(long, row)
        }>
        y = ConcatFromSequence<axis=0>(results)
        length = SequenceLength(results)
        first = SequenceAt(results, k)
    }"""
    check_runs(text, [{"x": make_random_array(n, 3)} for n in (1, 6)], dims={"n": Dim(1, 6)})
    erasing = text.replace("SequenceInsert(long, row)", "SequenceErase(long)")
    assert "may only append" in get_import_error(erasing, dims={"n": Dim(1, 6)})


@pytest.mark.parametrize("length", [3, 40, Dim(1, 50)], ids=["unrolled", "static", "dynamic"])
def test_scan_follows_its_axes_and_directions(length):
    text = """(float[2, n] x, float[n, 2] w, float[2] h) => (last, y, z) {
        last, y, z = Scan<num_scan_inputs=2, scan_input_axes=[-1, 0], scan_input_directions=[1, 0],
                          scan_output_axes=[1, 0], scan_output_directions=[0, 1],
            body = b (float[2] s, float[2] a, float[2] c) => (float[2] t, float[2] p, float[2] q) {
                m = Mul(s, a) u = Add(m, c) t = Tanh(u) p = Identity(s) q = Sub(t, h) }>(h, x, w)
    }"""
    runs = [
        {"x": make_random_array(2, n), "w": make_random_array(n, 2), "h": X[0, :2]}
        for n in ([length] if isinstance(length, int) else [1, 50])
    ]
    check_runs(text, runs, dims={"n": length})


def test_loop_concatenates_tensors_of_varying_lengths():
    """PyTorch exports `repeat_interleave` in this form."""
    text = """(float[2, n] x, int64[n] counts) => (y) <bool yes = {1}, int64[1] two = {2}> {
        length = Shape(counts)
        ones = ConstantOfShape<value = int64[1] {1}>(length)
        columns = SplitToSequence<axis=1>(x, ones)
        repeats = SplitToSequence(counts, ones)
        empty = SequenceEmpty()
        parts = Loop(length, yes, empty) <body = b (int64 i, bool c, list) => (go, longer) {
            go = Identity(c)
            column = SequenceAt(columns, i)
            count = SequenceAt(repeats, i)
            shape = Concat<axis=0>(two, count)
            repeated = Expand(column, shape)
            longer = SequenceInsert(list, repeated)
        }>
        y = ConcatFromSequence<axis=-1>(parts)
    }"""
    runs = [{"x": make_random_array(2, len(x)), "counts": x} for x in ([3], [2, 0, 1, 5])]
    check_runs(text, runs, dims={"n": Dim(1, 6)}, max_dynamic_size=20)


@pytest.mark.parametrize(
    ("condition", "node"),
    [
        ("c = Greater(count, two)", "k = Constant<value_ints=[3]>() r, indices = TopK(x, k)"),
        ("c = Greater(count, two)", "r = MaxPool<kernel_shape=[3]>(x)"),
        ("other = Size(w) c = Equal(count, other)", "r = Add(x, w)"),
        (
            "odd = Mod(count, two) c = Less(odd, one)",
            "pairs = Constant<value_ints=[1, -1, 2]>() r = Reshape(x, pairs)",
        ),
    ],
)
def test_branch_is_valid_only_for_the_sizes_that_select_it(condition, node):
    text = f"""(float[1, 1, n] x, float[1, 1, m] w) => (y) {{
        one = Constant<value_int=1>()
        two = Constant<value_int=2>()
        count = Size(x)
        {condition}
        y = If(c) <then_branch = t () => (r) {{ {node} }},
                   else_branch = e () => (r) {{ r = Neg(x) }}>
    }}"""
    runs = [{"x": make_random_array(1, 1, n), "w": make_random_array(1, 1, 4)} for n in range(1, 5)]
    check_runs(text, runs, dims={"n": Dim(1, 9), "m": Dim(1, 9)})


def test_kernel_uses_the_loop_index_only_as_a_reduction_extent():
    text = """(int64 n) => (sums) {
        sums = Loop(n, "") <body = body (int64 i, bool go) => (bool again, float total) {
            again = Identity(go)
            zero = Constant<value_int=0>()
            one = Constant<value_int=1>()
            integers = Range(zero, i, one)
            floats = Cast<to=1>(integers)
            total = ReduceSum<keepdims=0>(floats)
        }>
    }"""
    check_runs(text, [{"n": 40}])
