import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from tir.ir.layout import Layout


@st.composite
def draw_array_and_shape(draw):
    factors = draw(st.lists(st.integers(1, 3), min_size=1, max_size=5))
    memory = np.arange(np.prod(factors) * 2 ** len(factors)).reshape([2 * n for n in factors])
    spans = [draw(st.sampled_from([slice(None), slice(n), slice(None, None, -2)])) for n in factors]
    array = memory[tuple(spans)].transpose(draw(st.permutations(range(len(factors)))))
    extents = draw(st.just(array.shape) | st.permutations(array.shape))
    cuts = sorted(draw(st.lists(st.integers(0, len(extents)), max_size=4)))
    return array, tuple(int(part.prod()) for part in np.split(np.array(extents), cuts))


@given(draw_array_and_shape())
def test_reshape_is_view_exactly_when_numpy_reshape_is(case):
    array, shape = case
    strides = tuple(stride // array.itemsize for stride in array.strides)
    layout = Layout(array.shape, strides, int(array.flat[0])).reshape(shape)
    expected = array.reshape(shape)
    assert (layout is not None) == np.shares_memory(expected, array)
    if layout is not None:
        steps = (np.arange(n) * s for n, s in zip(layout.shape, layout.strides, strict=True))
        np.testing.assert_array_equal(sum(np.ix_(*steps), layout.offset), expected)


@given(draw_array_and_shape())
def test_span_and_array_view_match_numpy(case):
    array, _ = case  # Each element's value is its position in memory.
    strides = tuple(stride // array.itemsize for stride in array.strides)
    layout = Layout(array.shape, strides, int(array.flat[0]))
    assert layout.span == range(array.min(), array.max() + 1)
    np.testing.assert_array_equal(layout.make_array_view(np.arange(layout.span.stop)), array)
