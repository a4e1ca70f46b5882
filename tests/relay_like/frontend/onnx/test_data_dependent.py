"""Data-dependent shapes and run-time shape arguments, against ONNX Runtime."""

import numpy as np
import pytest

import relay_like
from loopwright_runtime import UserError
from relay_like import Dim
from tests.support.relay_like.onnx_models import make_random_array, parse_model, run_onnxruntime
from tests.support.tolerance import assert_close

INT64_MAX = 2**63 - 1


def check_model(text, requests, opset=18, **options):
    """Compare one library with ONNX Runtime on each feeds of `requests`, and return the model."""
    model = parse_model(text, opset)
    mod, params = relay_like.from_onnx(model, **options)

    loaded = relay_like.build(mod, params).load(2)
    for feeds in requests:
        arrays = {name: np.asarray(value) for name, value in feeds.items()}
        assert_close(loaded.run(arrays), run_onnxruntime(model, arrays))
    return loaded


def make_boxes(shape, extent=100, seed=0):
    corners = np.random.default_rng(seed).uniform(0, extent, (*shape, 2))
    lengths = np.random.default_rng(seed + 1).uniform(5, 30, (*shape, 2))
    return np.concatenate([corners, corners + lengths], -1).astype("float32")


def test_masks_select_and_assign_elements():
    text = """(float[n, 5] x, float limit) => (int64[2, ?] coordinates, float[?] selected,
            float[n, 5] assigned, float[?, 5] rows, float total) {
        mask = Less(x, limit)
        coordinates = NonZero(mask)
        indices = Transpose(coordinates)
        selected = GatherND(x, indices)
        updates = Exp(selected)
        assigned = ScatterND(x, indices, updates)
        zero = Constant<value_int=0>()
        row_mask = Gather<axis=1>(mask, zero)
        rows = Compress<axis=0>(x, row_mask)
        total = ReduceSum<keepdims=0>(selected)
    }"""
    requests = [
        {"x": make_random_array(n, 5), "limit": np.float32(limit)}
        for n in (0, 1, 13, 300)
        for limit in (-9, -2, 0, 9)
    ]
    check_model(text, requests, dims={"n": Dim(0, 300)})


@pytest.mark.parametrize("attributes", ["sorted=1", "sorted=0", "axis=0", "axis=1, sorted=0"])
def test_unique_matches_onnxruntime(attributes):
    shape = "[?, ?]" if "axis" in attributes else "[?]"
    text = f"""(int64[n, 3] x) => (int64{shape} y, int64[?] a, int64[?] b, int64[?] c) {{
        y, a, b, c = Unique<{attributes}>(x)
    }}"""
    requests = [{"x": np.random.default_rng(n).integers(-1, 2, (n, 3))} for n in (1, 2, 40)]
    check_model(text, requests, dims={"n": Dim(1, 40)})


def test_slices_clamp_run_time_limits():
    text = """(float[n, 6] x, int64[1] start, int64[1] end, int64[1] axis, int64[1] step)
            => (float[?, 6] forward, float[?, 6] backward, float[?, ?] general) {
        zero = Constant<value_ints=[0]>()
        minus_two = Constant<value_ints=[-2]>()
        forward = Slice(x, start, end)
        backward = Slice(x, start, end, zero, minus_two)
        general = Slice(x, start, end, axis, step)
    }"""
    limits = [-INT64_MAX, -7, -1, 0, 2, 50]
    requests = [
        {
            "x": make_random_array(n, 6),
            "start": [start],
            "end": [end],
            "axis": [axis],
            "step": [step],
        }
        for n, axis, step in [(1, 0, 1), (9, -1, -1), (9, 0, 3)]
        for start in limits
        for end in limits
    ]
    check_model(text, requests, dims={"n": Dim(1, 9)})


def test_shape_arguments_are_run_time_tensors():
    text = """(float[4, 6] x, int64[2] shape, int64[3] target, int64[2] lengths, int64[4] pads,
            int64[1] k) => (float[?, ?] filled, float[?, ?] tiled, float[?, ?, ?] reshaped,
            float[?, ?] left, float[?, ?] right, float[?, ?] padded, float[?, ?] repeated,
            float[4, ?] top, int64[4, ?] indices, float[4, ?, ?] encoded, float[?, 4, 6] expanded) {
        filled = ConstantOfShape(shape)
        tiled = Tile(x, shape)
        reshaped = Reshape(x, target)
        left, right = Split<axis=1>(x, lengths)
        padded = Pad(x, pads)
        repeated = Pad<mode="edge">(x, pads)
        top, indices = TopK(x, k)
        values = Constant<value_floats=[0.0, 1.0]>()
        encoded = OneHot(indices, k, values)
        ones = Constant<value_ints=[1, 1]>()
        expanded_shape = Concat<axis=0>(k, ones)
        expanded = Expand(x, expanded_shape)
    }"""
    names = ("shape", "target", "lengths", "pads", "k")
    rows = [
        ([2, 3], [2, -1, 3], [1, 5], [1, 0, 2, 3], [6]),
        ([0, 1], [0, 0, 1], [6, 0], [-1, 2, 1, -3], [1]),
    ]
    requests = [dict(zip(names, row, strict=True), x=make_random_array(4, 6)) for row in rows]
    model = check_model(text, requests)
    valid = {name: np.asarray(value) for name, value in requests[0].items()}
    for name, value, message in [
        ("shape", [-1, 2], "element 0 of .* is -1"),
        ("target", [5, 2, 2], "different element count"),
        ("lengths", [1, 4], "must sum to the size"),
        ("k", [7], "k is 7, outside the range 0 to 6"),
    ]:
        with pytest.raises(UserError, match=message):
            model.run(valid | {name: np.array(value)})


def test_resize_takes_run_time_sizes_and_scales():
    text = """(float[1, 2, 5, 7] x, int64[2] size, float[2] scale)
            => (float[1, 2, ?, ?] linear, float[1, 2, ?, ?] nearest) {
        leading = Shape<end=2>(x)
        sizes = Concat<axis=0>(leading, size)
        linear = Resize<mode="linear">(x, "", "", sizes)
        ones = Constant<value_floats=[1.0, 1.0]>()
        scales = Concat<axis=0>(ones, scale)
        nearest = Resize(x, "", scales)
    }"""
    requests = [
        {"x": make_random_array(1, 2, 5, 7), "size": size, "scale": np.float32(scale)}
        for size, scale in [([9, 4], [2, 0.6]), ([1, 30], [1, 3.3])]
    ]
    check_model(text, requests)


RANGE = "(int64 a, int64 b, int64 step) => (int64[?] y) { y = Range(a, b, step) }"


def test_exceeding_max_dynamic_size_is_an_error():
    rows = [(0, 10, 1), (3, 3, 1), (5, -4, -2), (5, 1, 2), (-9, 20, 3)]
    requests = [dict(zip(("a", "b", "step"), row, strict=True)) for row in rows]
    model = check_model(RANGE, requests, max_dynamic_size=10)
    with pytest.raises(
        UserError, match=r"range is 11, outside the range 0 to 10.*max_dynamic_size"
    ):
        model.run({"a": np.array(0), "b": np.array(11), "step": np.array(1)})


@pytest.mark.parametrize("value", [0, -1, 2.5, 2**31, "8"])
def test_invalid_max_dynamic_size_is_rejected(value):
    with pytest.raises(UserError, match="must be an integer from 1"):
        relay_like.from_onnx(parse_model(RANGE), max_dynamic_size=value)


def test_a_bound_in_the_graph_overrides_max_dynamic_size():
    text = """(bool[50] mask) => (int64[?] y) {
        flags = Cast<to=7>(mask)
        count = ReduceSum<keepdims=0>(flags)
        zero = Constant<value_int=0>()
        one = Constant<value_int=1>()
        y = Range(zero, count, one)
    }"""
    check_model(text, [{"mask": np.ones(50, bool)}], max_dynamic_size=4)


def test_unequal_data_dependent_extents_are_an_error():
    text = """(float[8] x, bool[8] a, bool[8] b) => (float[?] y) {
        left = Compress(x, a)
        right = Compress(x, b)
        y = Add(left, right)
    }"""
    x, indices = make_random_array(8), np.arange(8)
    model = check_model(text, [{"x": x, "a": indices < 3, "b": indices > 4}])
    with pytest.raises(UserError, match=r"\(Add\) needs operands of matching shapes.*\(2\)"):
        model.run({"x": x, "a": indices < 3, "b": indices > 5})


@pytest.mark.parametrize("is_centered", [0, 1])
def test_suppression_handles_images_and_classes(is_centered):
    text = f"""(float[2, n, 4] boxes, float[2, 3, n] scores, int64[1] count, float[1] overlap,
            float[1] lowest) => (int64[?, 3] y) {{
        y = NonMaxSuppression<center_point_box={is_centered}>(boxes, scores, count, overlap, lowest)
    }}"""
    requests = [
        {
            "boxes": make_boxes((2, n))[..., order],
            "scores": make_random_array(2, 3, n).round(1),  # with ties
            "count": [count],
            "overlap": np.float32([overlap]),
            "lowest": np.float32([minimum]),
        }
        for n, order in [(1, [0, 1, 2, 3]), (33, [2, 1, 0, 3]), (400, [0, 1, 2, 3])]
        for count, overlap, minimum in [(INT64_MAX, 0.3, -9), (5, 0, 0.5), (0, 1, 0), (9, 0.5, 9)]
    ]
    check_model(text, requests, dims={"n": Dim(1, 400)})


@pytest.mark.parametrize("count", [20, INT64_MAX])
def test_suppression_handles_classes_that_offsets_separate(count):
    text = f"""(float[1, n, 4] boxes, float[1, 1, n] scores) => (int64[?, 3] y) {{
        count = Constant<value_ints=[{count}]>()
        overlap = Constant<value_floats=[0.2]>()
        y = NonMaxSuppression(boxes, scores, count, overlap)
    }}"""
    labels = np.random.default_rng(0).integers(0, 6, 500).astype("float32")
    requests = [
        {
            "boxes": make_boxes((1, n)) + 131 * offsets[:n, None],
            "scores": make_random_array(1, 1, n),
        }
        for n in (0, 1, 500)
        for offsets in (labels, np.sort(labels))
    ]
    check_model(text, requests, dims={"n": Dim(0, 500)})


@pytest.mark.parametrize(
    "attributes",
    [
        'mode="avg"',
        'mode="max", spatial_scale=0.5',
        'coordinate_transformation_mode="output_half_pixel"',
        "sampling_ratio=2",
    ],
)
def test_roi_align_matches_onnxruntime(attributes):
    text = f"""(float[2, 11, 20, 24] x, float[n, 4] boxes, int64[n] images)
            => (float[n, 11, 3, 2] y) {{
        y = RoiAlign<output_height=3, output_width=2, {attributes}>(x, boxes, images)
    }}"""
    boxes = make_boxes((9,), 15) - 4
    boxes[0] = 3  # An empty region has no samples.
    requests = [
        {"x": make_random_array(2, 11, 20, 24), "boxes": boxes[:n], "images": np.arange(n) % 2}
        for n in (1, 9)
    ]
    check_model(text, requests, dims={"n": Dim(1, 9)})


def test_suppression_widens_its_search_when_the_best_boxes_coincide():
    text = """(float[1, 900, 4] boxes, float[1, 1, 900] scores) => (int64[?, 3] y) {
        count = Constant<value_ints=[4]>()
        overlap = Constant<value_floats=[0.5]>()
        y = NonMaxSuppression(boxes, scores, count, overlap)
    }"""
    scores, requests = make_random_array(1, 1, 900), []
    for limit in (1, -2, -9):
        boxes = make_boxes((1, 900))
        boxes[scores[0] > limit] = boxes[0, 0]
        requests.append({"boxes": boxes, "scores": scores})
    check_model(text, requests)


def test_a_run_time_reshape_keeps_the_bound_of_its_operand():
    text = """(float[1000, 1000] x, int64[4] shape) => (float[?, ?, ?, ?] y) {
        reshaped = Reshape(x, shape)
        y = Neg(reshaped)
    }"""
    shapes = ([10, 100, -1, 4], [1, 1, 1, 10**6])
    check_model(text, [{"x": make_random_array(1000, 1000), "shape": shape} for shape in shapes])


def test_kernels_that_differ_only_in_their_sizes_are_compiled_once():
    def count_compiled_kernels(class_count):
        nodes = "".join(
            f"t{k} = Constant<value_float={k}.5>() m{k} = Less(x, t{k}) y{k} = Compress(x, m{k}) "
            for k in range(class_count)
        )
        parts = ", ".join(f"y{k}" for k in range(class_count))
        model = parse_model(
            f"(float[40] x) => (float[?] y) {{ {nodes} y = Concat<axis=0>({parts}) }}"
        )
        library = relay_like.build(*relay_like.from_onnx(model))
        feeds = {"x": np.arange(40, dtype="float32")}
        assert_close(library.load().run(feeds), run_onnxruntime(model, feeds))
        return len(library.objects)

    assert count_compiled_kernels(12) - count_compiled_kernels(4) == 8  # One for each threshold.
